"""Turns a job's committed tokens into events."""

import codecs
import time
from collections import deque
from typing import Any

import numpy as np

from localspec.chat.prompter import Prepared
from localspec.chat.splitter import Part
from localspec.chat.stops import StopScanner
from localspec.contracts.text import Tokenizer
from localspec.data.events import Event, FinishReason, Logprob, Reply, Source, Timings, Usage
from localspec.data.request import Settings
from localspec.speculation.job import Job
from localspec.speculation.sampling import log_softmax, top_k
from localspec.speculation.types import Logits


class ReplyWriter:
    def __init__(self, tokenizer: Tokenizer, prepared: Prepared, settings: Settings, events: deque[Event]) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._events = events
        # A token can end inside a character, which then waits for the next token.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = StopScanner(prepared.stops)
        self._splitter = prepared.splitter
        self._parts: list[Part] = []
        self._logprobs: list[Logprob] = []
        self._logprobs_sent = self._count = self._thinking_tokens = self.cached_tokens = 0
        self._has_called = False
        self._started_at = self._first_token_at = time.perf_counter()

    def write(self, job: Job, source: Source, logits: Logits) -> bool:
        """Returns whether the text ends here."""
        token = job.tokens[-1]
        self._count = self._count + 1
        if self._count == 1:
            self._first_token_at = time.perf_counter()
        if self._tokenizer.is_end(token):
            return True
        if self._settings.logprobs is not None:
            self._logprobs.append(self._logprob(token, log_softmax(logits), self._settings.logprobs))
        text, stopped = self._scanner.scan(self._decoder.decode(self._tokenizer.piece(token)))
        self._send(job, self._splitter.feed(text), source)
        return stopped or self._has_made_its_one_call()

    def finish(self, job: Job) -> None:
        self._send(job, [*self._splitter.feed(self._scanner.held), *self._splitter.finish()], "target")
        writing = time.perf_counter() - self._first_token_at
        usage = Usage(
            prompt_tokens=len(job.tokens) - self._count,
            cached_tokens=self.cached_tokens,
            completion_tokens=self._count,
            accepted_prediction_tokens=job.accepted["prediction"],
            rejected_prediction_tokens=job.drafted["prediction"] - job.accepted["prediction"],
            thinking_tokens=self._thinking_tokens,
            relaxed_tokens=job.relaxation.admitted if job.relaxation else 0,
        )
        timings = Timings(
            prompt_seconds=self._first_token_at - self._started_at,
            writing_seconds=writing,
            tokens_per_second=(self._count - 1) / writing if writing else 0,
            drafted=job.drafted.total(),
            accepted=job.accepted.total(),
        )
        ending: FinishReason = "tool_calls" if self._has_called else "stop"
        reply = Reply(
            text="".join(part.text for part in self._parts),
            finish_reason=ending if job.stopped else "length",
            usage=usage,
            timings=timings,
            tokens=tuple(job.tokens[usage.prompt_tokens :]),
            thinking="".join(part.thinking for part in self._parts),
            tool_calls=tuple(part.tool_call for part in self._parts if part.tool_call),
            logprobs=tuple(self._logprobs),
            stop_text=self._scanner.found if self._scanner.found in self._settings.stop else None,
            lossy_rule=self._settings.accept if self._settings.is_lossy else None,
        )
        self._events.append(Event(reply=reply, logprobs=self._unsent_logprobs()))

    def _send(self, job: Job, parts: list[Part], source: Source) -> None:
        for part in parts:
            if self._has_made_its_one_call():
                return
            self._parts.append(part)
            self._thinking_tokens = self._count if part.thinking else self._thinking_tokens
            self._has_called |= part.tool_call is not None
            counts: dict[str, Any] = {"drafted": job.drafted.total(), "accepted": job.accepted.total()}
            self._events.append(Event(**part._asdict(), **counts, source=source, logprobs=self._unsent_logprobs()))

    def _has_made_its_one_call(self) -> bool:
        return self._has_called and not self._settings.parallel_tool_calls

    def _unsent_logprobs(self) -> tuple[Logprob, ...]:
        unsent = self._logprobs[self._logprobs_sent :]
        self._logprobs_sent = len(self._logprobs)
        return tuple(unsent)

    def _logprob(self, token: int, logprobs: Logits, alternatives: int) -> Logprob:
        likeliest = top_k(logprobs, min(alternatives, len(logprobs))) if alternatives else ()
        top = tuple(self._logprob(int(other), logprobs, 0) for other in likeliest if np.isfinite(logprobs[other]))
        return Logprob(token=token, piece=self._tokenizer.piece(token), logprob=float(logprobs[token]), top=top)
