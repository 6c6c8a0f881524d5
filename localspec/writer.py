"""Turns a job's committed tokens into events. Private."""

import codecs
import time
from collections import deque
from collections.abc import Sequence

from localspec.core.job import Job
from localspec.core.types import Tokenizer
from localspec.events import Event, Reply, Source, Timings, Usage
from localspec.text.stops import StopScanner


class ReplyWriter:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], events: deque[Event]) -> None:
        self._tokenizer, self._events = tokenizer, events
        # A token can end inside a character, which then waits for the next token.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = StopScanner(stops)
        self._pieces: list[str] = []
        self._count = 0
        self._started_at = self._first_token_at = time.perf_counter()

    def write(self, token: int, source: Source) -> bool:
        """Returns whether the text ends here."""
        self._count += 1
        if self._count == 1:
            self._first_token_at = time.perf_counter()
        if self._tokenizer.is_end(token):
            return True
        text, stopped = self._scanner.scan(self._decoder.decode(self._tokenizer.piece(token)))
        self._send(text, source)
        return stopped

    def finish(self, job: Job, cached_tokens: int) -> None:
        self._send(self._scanner.held, "target")
        writing = time.perf_counter() - self._first_token_at
        usage = Usage(
            prompt_tokens=len(job.tokens) - self._count,
            cached_tokens=cached_tokens,
            completion_tokens=self._count,
            accepted_prediction_tokens=job.accepted["prediction"],
            rejected_prediction_tokens=job.drafted["prediction"] - job.accepted["prediction"],
        )
        timings = Timings(
            prompt_seconds=self._first_token_at - self._started_at,
            writing_seconds=writing,
            tokens_per_second=(self._count - 1) / writing if writing else 0,
            drafted=job.drafted.total(),
            accepted=job.accepted.total(),
        )
        text = "".join(self._pieces)
        tokens = tuple(job.tokens[usage.prompt_tokens :])
        reply = Reply(
            text=text, finish_reason="stop" if job.stopped else "length", usage=usage, timings=timings, tokens=tokens
        )
        self._events.append(Event(reply=reply))

    def _send(self, text: str, source: Source) -> None:
        if text:
            self._pieces.append(text)
            self._events.append(Event(text=text, source=source))
