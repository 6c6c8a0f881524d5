"""The server's log: a line for each request, written so that a reader who stalls holds up nothing."""

import json
import logging
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler

from localspec.data.events import Reply

log = logging.getLogger("localspec")

_MAX_WAITING_LINES = 1000
_FLUSH_SECONDS = 2


class _Dropping(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


@contextmanager
def written_in_the_background() -> Iterator[None]:
    """A pipe that nobody reads blocks its writer, and so does a console in which text is selected."""
    lines: queue.Queue[logging.LogRecord | None] = queue.Queue(_MAX_WAITING_LINES)
    handlers = log.handlers

    def write() -> None:
        while record := lines.get():
            for handler in handlers:
                with suppress(OSError):
                    handler.emit(record)

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    log.handlers = [_Dropping(lines)]
    try:
        yield
    finally:
        with suppress(queue.Full):
            lines.put(None, timeout=_FLUSH_SECONDS)
            writer.join(_FLUSH_SECONDS)
        log.handlers = handlers


def note(path: str, model_name: str, outcome: str) -> None:
    log.info("%s | %s | %s", path, model_name.replace("\n", " "), outcome)


def of_prompt(text: str) -> str:
    """On one line, so that a prompt cannot pass for the log's own words."""
    return f"prompt: {json.dumps(text, ensure_ascii=False)}"


def of_replies(replies: Sequence[Reply], seconds: float) -> str:
    prompt_tokens = sum(reply.usage.prompt_tokens for reply in replies)
    cached_tokens = sum(reply.usage.cached_tokens for reply in replies)
    written = sum(reply.usage.completion_tokens for reply in replies)
    speed = sum(reply.timings.tokens_per_second for reply in replies) / len(replies)
    drafted = sum(reply.timings.drafted for reply in replies)
    accepted = sum(reply.timings.accepted for reply in replies)
    acceptance = f"{accepted} of {drafted} drafts accepted" + (f" ({accepted / drafted:.0%})" if drafted else "")
    return (
        f"{prompt_tokens} prompt tokens, {cached_tokens} cached | {written} tokens at {speed:.1f} tokens/s | "
        f"{acceptance} | {seconds:.2f} s"
    )


def of_vectors(count: int, prompt_tokens: int, seconds: float, working_seconds: float) -> str:
    speed = prompt_tokens / max(working_seconds, 1e-6)
    return f"{count} input{'s' * (count != 1)} | {prompt_tokens} tokens at {speed:.0f} tokens/s | {seconds:.2f} s"
