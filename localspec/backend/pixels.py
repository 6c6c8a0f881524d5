"""Decodes an image into the RGB pixels that a projector takes."""

import io
import warnings

import PIL.Image
import PIL.ImageOps

from localspec.data.images import IMAGE_FORMATS
from localspec.errors import InvalidInputError

# No projector looks closer than this, and each copies the pixels as floats.
_MAX_SIDE = 4096
# A projector's resizing can round a thinner image's short side down to nothing.
_MAX_ASPECT_RATIO = 32
_BACKGROUND = "white"


def decoded(data: bytes) -> PIL.Image.Image:
    """Upright as its EXIF data says, and with what is transparent on white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data), formats=IMAGE_FORMATS))
            if image.mode.startswith("I"):  # 16 bits of grey, which converting would clip
                image = image.point(lambda value: value / 256)
            image = image.convert("RGBA")
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidInputError(f"An image is damaged ({error}). Save it again, and send that.") from None
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    min_side = -(-max(image.size) // _MAX_ASPECT_RATIO)
    canvas = PIL.Image.new("RGB", (max(image.width, min_side), max(image.height, min_side)), _BACKGROUND)
    canvas.paste(image, mask=image)
    return canvas
