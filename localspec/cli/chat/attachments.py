"""Files that go with a message, and the ways that people and terminals write their paths."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.request import url2pathname

from localspec.data.images import Image, as_image
from localspec.data.messages import Message
from localspec.errors import InvalidInputError
from localspec.system import files

# The last four cannot be read, and so get the advice to convert them.
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".heic", ".avif", ".tif", ".tiff")
# Terminals write a dragged file's path in single or double quotes, or with backslashes.
_WORD = re.compile(r"""(?<!\S)@?(?:'[^'\n]+'(?:(?:\\'|"'")'[^'\n]*')*|"[^"\n]+"|(?:\\ |\S)+)""")
_ABSOLUTE = re.compile(r"""['"]?(?:[/~\\]|file://|[a-zA-Z]:)""")
_MAX_DRAGGED_LENGTH = 20_000  # or each word of a pasted source file would be looked up
_PUNCTUATION = ".,;:!?)"


class Attachment(NamedTuple):
    name: str
    content: str | Image


def read_attachment(path: Path) -> Attachment:
    if is_an_image(path):
        return Attachment(path.name, as_image(str(path), path))
    try:
        text = files.read_text(path)
    except InvalidInputError as error:
        if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
            raise
        raise InvalidInputError(f"{error} Only plain text and images can be attached.") from error
    if not text.strip():
        raise InvalidInputError(f"{path} is empty, so there is nothing to attach.")
    indentation = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    return Attachment(path.name, indentation + text.strip())


def is_an_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def question_of(text: str, attachments: Sequence[Attachment]) -> Message:
    """The files come first, so that the question is the last thing that the model reads."""
    texts = [_fenced(name, content) for name, content in attachments if isinstance(content, str)]
    question = Message(role="user", content="\n\n".join(filter(None, [*texts, text])))
    if images := [content for _, content in attachments if isinstance(content, Image)]:
        question["images"] = images
    return question


def _fenced(name: str, text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("``+", text)), default=2))
    return f"{name}:\n{fence}\n{text}\n{fence}"


def typed_path(word: str) -> Path:
    """The reading that exists, or else the plainest."""
    paths = [files.expand(name.replace("\0", "")) for name in _readings(word)]
    return next(filter(os.path.exists, paths), paths[0])


def typed_paths(text: str) -> list[Path]:
    """Several, unless the text is one path with bare spaces in it."""
    whole = typed_path(text)
    words = [typed_path(word) for word in _WORD.findall(text)]
    return words if not os.path.exists(whole) and any(map(os.path.exists, words)) else [whole]  # noqa: PTH110


def dragged_paths(text: str) -> list[Path]:
    """If the text is nothing but the absolute paths of files."""
    if len(text) > _MAX_DRAGGED_LENGTH or not _ABSOLUTE.match(text):
        return []
    paths = typed_paths(text.rstrip())
    return paths if all(path.is_absolute() and os.path.isfile(path) for path in paths) else []  # noqa: PTH113


def marked_paths(text: str) -> list[Path]:
    """If the text is nothing but the paths of files, each after an @."""
    words = _WORD.findall(text)
    if not all(word.startswith("@") for word in words):
        return []
    paths = [typed_path(word[1:]) for word in words]
    return paths if all(map(os.path.isfile, paths)) else []


def named_files(text: str, *, images: bool, marked: bool) -> tuple[str, list[Path]]:
    """The files that a message names, and the message with an image's path taken out and a text's cut to its name.

    An image's path is enough. A text file must be `marked` with @, since logs and code are full of paths.
    """
    found = []

    def replaced(match: re.Match[str]) -> str:
        word = match[0].rstrip(_PUNCTUATION)
        is_marked = marked and word.startswith("@")
        if not is_marked and not (images and word.rstrip("'\"").lower().endswith(_IMAGE_SUFFIXES)):
            return match[0]
        path = typed_path(word[1:] if is_marked else word)
        if not os.path.isfile(path):  # noqa: PTH113
            return match[0]
        found.append(path)
        return ("" if is_an_image(path) else path.name) + match[0][len(word) :]

    rest = _WORD.sub(replaced, text)
    return rest.strip() if found else text, list(dict.fromkeys(found))


def _readings(word: str) -> Iterator[str]:
    if len(word) > 2 and word[0] == word[-1] and word[0] in "'\"":
        word = re.sub(r"""'(?:\\'|"'")'""", "'", word[1:-1])  # a shell's ways to write a quote inside quotes
    if word.startswith("file:///"):
        yield url2pathname(word.removeprefix("file://"))
    yield word
    yield re.sub(r"\\(\W)", r"\1", word)
