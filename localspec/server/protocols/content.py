"""A message's content as text and images.

What cannot be read leaves a note, since a client sends its whole history on every turn.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

from localspec.data.images import IMAGE_PLACE, MAX_IMAGES, Image, from_base64
from localspec.errors import InvalidInputError
from localspec.server.protocols.base import Json, Many

Content = str | Many[Json | str] | Json | None

_MEDIA = ("image", "audio", "video", "file", "document")
_IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")
_ROLES_WITH_IMAGES = ("user", "tool")
_LABELS = ("title", "filename", "tool_name", "name")
_MAX_LABEL = 100


class ContentReader:
    """For one request. Only it may fill a message's `images`, where a client's string would be taken for a path."""

    def __init__(self, reads_images: bool) -> None:
        self._reads_images = reads_images
        self._tried = 0

    def message(self, role: str, content: Any, *, is_newest: bool = False) -> Json:
        """`is_newest` is for the last message of a request without tools, where a person is there to be told."""
        images: list[Image] = []

        def place_of(part: Json) -> str | None:
            kind = str(part.get("type"))
            if self._reads_images and role in _ROLES_WITH_IMAGES and kind in _IMAGE_TYPES:
                image = self._image(part, is_newest)
                images.extend(filter(None, [image]))
                return IMAGE_PLACE if image else "[image: left out, as its data could not be read]"
            if is_newest and role == "user" and any(word in kind for word in _MEDIA):
                raise unsupported(kind, self._reads_images)
            return None

        text = _joined(content, "\n", place_of)
        return {"role": role, "content": text, "images": images}

    def _image(self, part: Json, is_newest: bool) -> Image | None:
        self._tried += 1
        if self._tried > MAX_IMAGES:
            raise InvalidInputError(f"The conversation is over the limit of {MAX_IMAGES} images. Leave some out.")
        try:
            return from_base64(f"Image {self._tried}", _image_data(part))
        except InvalidInputError:
            if is_newest:
                raise
            return None


def text_of(content: Any, separator: str = "\n") -> str:
    return _joined(content, separator, lambda _: None)


def _joined(content: Any, separator: str, place_of: Callable[[Json], str | None]) -> str:
    """`place_of` may give what stands for a part that has no text."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        texts = [_joined(part, "\n", place_of) for part in content]
        # An image sets itself apart.
        gaps = ["" if IMAGE_PLACE in pair else separator for pair in itertools.pairwise(texts)]
        return "".join(text + gap for text, gap in itertools.zip_longest(texts, gaps, fillvalue=""))
    inside = _text_inside(content) if isinstance(content, dict) else None
    if inside is not None:
        return _joined(inside, "\n", place_of)
    if not isinstance(content, dict) or not isinstance(content.get("type"), str):
        return json.dumps(content, ensure_ascii=False)
    label = next((content[key] for key in _LABELS if isinstance(content.get(key), str)), "")
    return place_of(content) or note(content["type"], label)


def _image_data(part: Json) -> str:
    """Where OpenAI's two APIs, Anthropic's and MCP keep it."""
    holder = part.get("image_url") or part.get("source") or part
    data = (holder.get("url") or holder.get("data")) if isinstance(holder, dict) else holder
    if not isinstance(data, str):
        raise InvalidInputError("An image has no data, and this server stores no files. Send its data in base64.")
    return data


def note(kind: str, label: str = "") -> str:
    return f"[{f'{kind[:_MAX_LABEL]} {label[:_MAX_LABEL]}'.strip()}: left out, as only text can be read]"


def unsupported(kind: str, reads_images: bool) -> InvalidInputError:
    refusal = f"Content of type {kind[:40]!r} is not supported"
    if "image" in kind and not reads_images:
        return InvalidInputError(
            f"{refusal} by this model. Use a vision model, with its projector beside it or named by --mmproj."
        )
    return InvalidInputError(f"{refusal}. Send text{' and images' * reads_images} only.")


def _text_inside(part: Json) -> Any:
    """Where OpenAI's parts, Anthropic's documents and results, and MCP's resources keep it. None if it has none."""
    is_a_part = "type" in part or len(part) == 1  # and not a tool's own data
    for holder in (part, part.get("source"), part.get("resource")) if is_a_part else ():
        if isinstance(holder, dict):
            for key in "text", "refusal", "content", *(["data"] if holder.get("type") == "text" else []):
                if holder.get(key) is not None:
                    return holder[key]
    return "" if str(part.get("type")).endswith("text") else None
