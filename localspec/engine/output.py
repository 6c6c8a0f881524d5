"""Turns a request's committed tokens into events."""

import codecs
import time

import numpy as np

from localspec.chat.formats.parser import Part
from localspec.chat.prompter import Prepared
from localspec.chat.stops import StopScanner
from localspec.contracts.backend import Logits
from localspec.contracts.text import Tokenizer
from localspec.data.events import CallText, Event, FinishReason, Logprob, Reply, Source, Timings, Usage
from localspec.data.request import Settings
from localspec.speculation.request_state import RequestState
from localspec.speculation.sampling import log_softmax, top_k


class EventBuilder:
    def __init__(self, tokenizer: Tokenizer, prepared: Prepared, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        # A token can end inside a character, which then waits for the next token.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = StopScanner(prepared.stops)
        self._parser = prepared.parser
        self._parts: list[Part] = []
        self._logprobs: list[Logprob] = []
        self._logprobs_sent = 0
        self._count = 0
        self._thinking_tokens = 0
        self._cached_tokens = 0
        self._has_called = False
        self._started_at = 0.0
        self._first_token_at = 0.0
        self.is_stopped = False

    def start(self, cached_tokens: int) -> None:
        if not self._started_at:
            self._started_at = time.perf_counter()
            self._cached_tokens = cached_tokens

    def add(self, request: RequestState, source: Source, logits: Logits) -> list[Event]:
        token = request.tokens[-1]
        self._count += 1
        if self._count == 1:
            self._first_token_at = time.perf_counter()
        if request.is_end(token):
            self.is_stopped = True
            return []
        if self._settings.logprobs is not None:
            self._logprobs.append(self._logprob(token, log_softmax(logits), self._settings.logprobs))
        text, found_a_stop = self._scanner.scan(self._decoder.decode(self._tokenizer.piece(token)))
        events = self._events(request, self._parser.feed(text), source)
        self.is_stopped = found_a_stop or self._parser.is_broken or self._has_made_its_one_call()
        return events

    def finish(self, request: RequestState) -> list[Event]:
        is_cut = not self.is_stopped or self._scanner.found in self._settings.stop
        parts = [*self._parser.feed(self._scanner.held), *self._parser.finish(is_cut=is_cut)]
        events = self._events(request, parts, "target")
        decode_seconds = time.perf_counter() - self._first_token_at
        usage = Usage(
            prompt_tokens=request.prompt_length,
            cached_tokens=self._cached_tokens,
            completion_tokens=self._count,
            accepted_prediction_tokens=request.accepted["prediction"],
            rejected_prediction_tokens=request.drafted["prediction"] - request.accepted["prediction"],
            thinking_tokens=self._thinking_tokens,
            relaxed_tokens=request.relaxation.admitted if request.relaxation else 0,
        )
        timings = Timings(
            prompt_seconds=self._first_token_at - self._started_at,
            writing_seconds=decode_seconds,
            tokens_per_second=(self._count - 1) / decode_seconds if decode_seconds else 0,
            drafted=request.drafted.total(),
            accepted=request.accepted.total(),
        )
        ending: FinishReason = "tool_calls" if self._has_called else "stop"
        reply = Reply(
            text="".join(part.text for part in self._parts),
            finish_reason=ending if self.is_stopped else "length",
            usage=usage,
            timings=timings,
            tokens=tuple(request.tokens[usage.prompt_tokens :]),
            thinking="".join(part.thinking for part in self._parts),
            tool_calls=tuple(part.tool_call for part in self._parts if part.tool_call),
            logprobs=tuple(self._logprobs),
            stop_text=self._scanner.found if self._scanner.found in self._settings.stop else None,
            lossy_rule=self._settings.accept if self._settings.is_lossy else None,
            unfinished_call=self._unfinished_call(),
        )
        return [*events, Event(reply=reply, logprobs=self._unsent_logprobs())]

    def _events(self, request: RequestState, parts: list[Part], source: Source) -> list[Event]:
        events = []
        for part in parts:
            if self._has_made_its_one_call():
                break
            self._parts.append(part)
            self._thinking_tokens = self._count if part.thinking else self._thinking_tokens
            self._has_called |= part.tool_call is not None
            event = Event(
                text=part.text,
                thinking=part.thinking,
                call_text=part.call_text,
                tool_call=part.tool_call,
                source=source,
                logprobs=self._unsent_logprobs(),
                drafted=request.drafted.total(),
                accepted=request.accepted.total(),
            )
            events.append(event)
        return events

    def _unfinished_call(self) -> CallText | None:
        pieces = [part.call_text for part in self._parts if part.call_text]
        if not pieces or not self._parts[-1].call_text:
            return None
        arguments = "".join(piece.arguments for piece in pieces if piece.id == pieces[-1].id)
        return CallText(id=pieces[-1].id, name=pieces[-1].name, arguments=arguments)

    def _has_made_its_one_call(self) -> bool:
        return self._has_called and not self._settings.parallel_tool_calls

    def _unsent_logprobs(self) -> tuple[Logprob, ...]:
        unsent = self._logprobs[self._logprobs_sent :]
        self._logprobs_sent = len(self._logprobs)
        return tuple(unsent)

    def _logprob(self, token: int, logprobs: Logits, top_count: int) -> Logprob:
        likeliest = top_k(logprobs, min(top_count, len(logprobs))) if top_count else ()
        top = tuple(self._logprob(int(other), logprobs, 0) for other in likeliest if np.isfinite(logprobs[other]))
        return Logprob(token=token, piece=self._tokenizer.piece(token), logprob=float(logprobs[token]), top=top)
