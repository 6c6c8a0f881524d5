"""Images in a conversation. Only their headers are read here; the backend decodes them."""

import base64
import io
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from localspec.data.checks import invalid
from localspec.errors import InvalidInputError

MAX_IMAGE_BYTES = 20_000_000
MAX_IMAGE_PIXELS = 64_000_000
# In one request.
MAX_IMAGES = 64
MAX_TOTAL_PIXELS = 800_000_000
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# Unicode's object replacement character. If a message has one for each image, the images stand there, or else first.
IMAGE_PLACE = "\ufffc"


@dataclass(frozen=True)
class Image:
    """A file's bytes. Make it with `as_image` or `from_base64`, which check them."""

    data: bytes = field(repr=False)
    pixels: int


ImageSource = Image | bytes | str | os.PathLike[str]


def as_image(name: str, source: object) -> Image:
    """A string is a path, so a server must never pass one here."""
    if isinstance(source, Image):
        return source
    if isinstance(source, str | os.PathLike):
        name = str(source)
        try:
            with Path(source).expanduser().open("rb") as file:
                source = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidInputError(f"Cannot read the image {name[:200]}: {reason}. Check the path.") from None
    if not isinstance(source, bytes):
        raise invalid(name, "an image file's path or its bytes", source)
    return Image(source, _checked_pixels(name, source))


def from_base64(name: str, text: str) -> Image:
    """Of bare base64, or a data: URL."""
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    elif "://" in text[:16]:
        raise InvalidInputError(f"{name} is a URL, and localspec fetches none. Send the image's data in base64.")
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise InvalidInputError(f"{name} is not valid base64. Send the image file's bytes in base64.") from None
    return as_image(name, data)


def _checked_pixels(name: str, data: bytes) -> int:
    import PIL.Image

    if len(data) > MAX_IMAGE_BYTES:
        raise InvalidInputError(f"{name} is over the limit of {MAX_IMAGE_BYTES:,} bytes. Send a smaller image.")
    too_large = InvalidInputError(f"{name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Send a smaller image.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            width, height = PIL.Image.open(io.BytesIO(data), formats=IMAGE_FORMATS).size
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError):
        raise InvalidInputError(f"{name} is not a PNG, JPEG, WebP, GIF or BMP image. Convert it to one.") from None
    if width * height > MAX_IMAGE_PIXELS:
        raise too_large
    return width * height
