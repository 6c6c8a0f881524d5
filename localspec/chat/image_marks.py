"""Carries a conversation's images through its template, as marks that no one can type."""

import re
from collections.abc import Sequence

from localspec.chat.special_text import new_mark
from localspec.data.images import IMAGE_PLACE, MAX_TOTAL_PIXELS, Image, as_image
from localspec.data.messages import Message
from localspec.errors import InvalidInputError

Segment = list[str] | Image  # text is in parts, as for `tokenize_parts`


class ImageMarks:
    def __init__(self, messages: Sequence[Message]) -> None:
        self.images: list[Image] = []
        self._mark = new_mark() if any("images" in message for message in messages) else ""
        self.messages = [self._marked(message) if "images" in message else message for message in messages]
        if sum(image.pixels for image in self.images) > MAX_TOTAL_PIXELS:
            raise InvalidInputError(f"The images have over {MAX_TOTAL_PIXELS:,} pixels in all. Shrink them.")

    def _marked(self, message: Message) -> Message:
        marked = message.copy()
        marks = []
        for image in marked.pop("images"):
            marks.append(f"{self._mark}_{len(self.images)}_")
            self.images.append(as_image("image", image))
        texts = message["content"].split(IMAGE_PLACE)
        if len(texts) != len(marks) + 1:
            texts = [""] * len(marks) + [message["content"]]
        marked["content"] = "".join(text + mark for text, mark in zip(texts, [*marks, ""], strict=True))
        return marked

    def segments(self, parts: list[str]) -> list[Segment]:
        """The rendered prompt, cut at its images. It starts and ends with text, which may be empty."""
        if not self.images:
            return [parts]
        segments: list[Segment] = []
        texts: list[str] = []
        for part in parts:
            for at, piece in enumerate(re.split(f"{self._mark}_([0-9]+)_", part)):
                if at % 2:
                    segments += [texts, self.images[int(piece)]]
                    texts = []
                else:
                    texts.append(piece)
        if not set(self.images) <= {segment for segment in segments if isinstance(segment, Image)}:
            raise InvalidInputError("The model's chat template leaves out an image. Put it in a user's message.")
        return [*segments, texts]
