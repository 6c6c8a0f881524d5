"""Responses that need a model's engine. None sends a header until the engine has accepted the request."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from localspec.data.embeddings import Pooled
from localspec.errors import LocalspecError
from localspec.server import ipc, request_log
from localspec.server.offers import Offer, Terms
from localspec.server.pool import Pool
from localspec.server.protocols.base import json_response, status_of
from localspec.server.protocols.embeddings import Pooling


class Answer(Response, ABC):
    """Stops the work, or the wait for the model, if the client hangs up. It leaves one line in the log."""

    def __init__(self, pool: Pool, offer: Offer) -> None:
        super().__init__()
        self._pool = pool
        self._offer = offer
        self._start = time.monotonic()
        self._outcome: str | None = "the client hung up"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await until_hang_up(self._answer(scope, receive, send), receive)
        except LocalspecError as error:
            self._note_failure(error)
            raise
        finally:
            if self._outcome:
                request_log.note(scope["path"], self._offer.name, self._outcome)

    @abstractmethod
    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._start

    def _note_failure(self, error: LocalspecError) -> None:
        # A refusal can quote the request, which the log must not hold.
        status = status_of(error)
        self._outcome = f"{status} {error if status >= 500 else error.kind.replace('_', ' ')}"

    async def _load_or_unload(self, terms: Terms) -> None:
        """For a request that brings no work."""
        if terms.keep_alive == 0:
            await self._pool.unload(self._offer.name)
        else:
            async with self._pool.engine_for(self._offer, terms):
                pass
        self._outcome = None


class Question(Answer):
    """One message to the engine, and one back."""

    def __init__(
        self, pool: Pool, offer: Offer, question: ipc.Tokenize | ipc.Render, shape: Callable[[Any], object]
    ) -> None:
        super().__init__(pool, offer)
        self._question = question
        self._shape = shape

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        expected = ipc.Tokens if isinstance(self._question, ipc.Tokenize) else ipc.Rendered
        async with self._pool.engine_for(self._offer, Terms()) as engine:
            with engine.exchange(self._question) as exchange:
                answer = await exchange.answer(expected)
                exchange.is_finished = True
        self._outcome = None  # editors count tokens as one types
        await json_response(self._shape(answer))(scope, receive, send)


class Vectors(Answer):
    def __init__(self, pool: Pool, offer: Offer, pooling: Pooling) -> None:
        super().__init__(pool, offer)
        self._pooling = pooling

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        pooling = self._pooling
        prompt_tokens = 0
        if pooling.count:
            async with self._pool.engine_for(self._offer, pooling.terms) as engine:
                load_seconds = self._seconds
                with engine.exchange(ipc.Embed(pooling.request)) as exchange:
                    count = 0
                    while count < pooling.count:
                        batch = await exchange.answer(Pooled)
                        pooling.add(batch.vectors)
                        count += len(batch.vectors)
                        prompt_tokens += batch.prompt_tokens
                    exchange.is_finished = True
            self._outcome = request_log.of_vectors(count, prompt_tokens, self._seconds, self._seconds - load_seconds)
        else:
            await self._load_or_unload(pooling.terms)
            load_seconds = self._seconds
        body = pooling.whole(prompt_tokens, load_seconds, self._seconds)
        await Response(body, media_type="application/json")(scope, receive, send)


async def until_hang_up(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    working = asyncio.ensure_future(work)
    has_hung_up = False

    async def watch() -> None:
        nonlocal has_hung_up
        while (await receive())["type"] != "http.disconnect":
            pass
        has_hung_up = True
        working.cancel()

    watching = asyncio.ensure_future(watch())
    try:
        await working
    except asyncio.CancelledError:
        if not has_hung_up:
            raise
    finally:
        watching.cancel()
