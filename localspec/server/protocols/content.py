"""A message's content as text. What is not text leaves a note, since a client sends its whole history on every turn."""

import json
from typing import Any

from localspec.errors import InvalidInputError
from localspec.server.protocols.base import Json, Many

Content = str | Many[Json | str] | Json | None

_MEDIA = ("image", "audio", "video", "file", "document")
_LABELS = ("title", "filename", "tool_name", "name")
_MAX_LABEL = 100


def text_of(content: Any, separator: str = "\n") -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return separator.join(map(text_of, content))
    inside = _text_inside(content) if isinstance(content, dict) else None
    if inside is not None:
        return text_of(inside)
    if not isinstance(content, dict) or not isinstance(content.get("type"), str):
        return json.dumps(content, ensure_ascii=False)
    return note(content["type"], next((content[key] for key in _LABELS if isinstance(content.get(key), str)), ""))


def note(kind: str, label: str = "") -> str:
    return f"[{f'{kind[:_MAX_LABEL]} {label[:_MAX_LABEL]}'.strip()}: left out, as only text can be read]"


def refuse_media(content: Content) -> None:
    """For the newest message of a request without tools, where a person is there to be told."""
    for part in content if isinstance(content, list) else ():
        kind = str(part.get("type")) if isinstance(part, dict) and _text_inside(part) is None else ""
        if any(word in kind for word in _MEDIA):
            raise unsupported(kind)


def unsupported(kind: str) -> InvalidInputError:
    return InvalidInputError(f"Content of type {kind[:40]!r} is not supported. Send text only.")


def _text_inside(part: Json) -> Any:
    """Where OpenAI's parts, Anthropic's documents and results, and MCP's resources keep it. None if it has none."""
    is_a_part = "type" in part or len(part) == 1  # and not a tool's own data
    for holder in (part, part.get("source"), part.get("resource")) if is_a_part else ():
        if isinstance(holder, dict):
            for key in "text", "refusal", "content", *(["data"] if holder.get("type") == "text" else []):
                if holder.get(key) is not None:
                    return holder[key]
    return "" if str(part.get("type")).endswith("text") else None
