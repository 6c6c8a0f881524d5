"""A fill-in-the-middle prompt with other files before it, laid out as llama-server does."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from localspec.data.request import Request

if TYPE_CHECKING:
    from localspec.engine.engine import Engine

_SNIPPET = "\n\n--- snippet ---\n\n"
_REPLY_TOKENS = 256  # left free if the request sets no limit


def with_files(engine: "Engine", request: Request, files: Sequence[tuple[str, str]]) -> Request:
    """`files` are names and texts. They only help, so those that do not fit are left out, the first ones first."""

    def text(words: str) -> list[int]:
        return engine.prompter.tokenize(words, is_prompt=False)

    repository, separator = engine.tokenizer.repository_markers
    start = engine.prompter.tokenize("")
    own = engine.prompter.tokens(request)[len(start) :]
    if repository >= 0:
        start += [repository, *text("myproject\n")]
    if separator >= 0:
        own = [separator, *text("filename\n"), *own]
    room = engine.target.context_size - len(start) - len(own) - (request.settings.max_tokens or _REPLY_TOKENS)
    kept: list[list[int]] = []
    for name, content in reversed(files):
        heading = [separator, *text(f"{name}\n")] if separator >= 0 else text(_SNIPPET)
        tokens = heading + engine.tokenizer.tokenize(content[: 64 * max(room, 0)], is_prompt=False)
        room -= len(tokens)
        if room < 0:
            break
        kept.append(tokens)
    before = [token for tokens in reversed(kept) for token in tokens]
    return Request((*start, *before, *own), request.settings)
