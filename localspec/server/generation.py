"""Carries one request to the engine and its answer back, whole or as a stream."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from localspec.data.events import Reply
from localspec.errors import ContextOverflowError, LocalspecError
from localspec.server import ipc, request_log
from localspec.server.answers import Answer
from localspec.server.engine_client import Exchange
from localspec.server.offers import Offer
from localspec.server.options import ServerOptions
from localspec.server.pool import Pool
from localspec.server.protocols.base import Translation, json_response


class Generation(Answer):
    def __init__(
        self,
        pool: Pool,
        offer: Offer,
        translation: Translation,
        options: ServerOptions,
        on_reply: Callable[[Reply], None],
    ) -> None:
        super().__init__(pool, offer)
        self._translation = translation
        self._ping_seconds = options.ping_seconds
        self._logs_prompts = options.logs_prompts
        self._on_reply = on_reply
        self._replies: dict[int, Reply] = {}

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        translation = self._translation
        if not translation.requests:
            await self._load_or_unload(translation.terms)
            await json_response(translation.whole([]))(scope, receive, send)
            return
        async with self._pool.engine_for(self._offer, translation.terms) as engine:
            translation.load_seconds = self._seconds
            with engine.exchange(ipc.Generate(translation.requests, translation.files, self._logs_prompts)) as exchange:
                ending = await self._all_but_the_end(exchange, scope, send)
        # Only now, so that a client that has its answer finds the model idle.
        if isinstance(ending, Response):
            await ending(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": ending.encode()})

    async def _all_but_the_end(self, exchange: Exchange, scope: Scope, send: Send) -> Response | str:
        """Returns the whole response, or the rest of a stream that it has begun."""
        translation = self._translation
        try:
            accepted = await exchange.answer(ipc.Accepted)
        except ContextOverflowError as error:
            if not (translation.is_streamed and translation.streams_an_overflow):
                raise
            self._note_failure(error)
            return Response(translation.opening(0) + translation.failure(error), media_type=translation.stream_type)
        for prompt in accepted.prompts:
            request_log.note(scope["path"], self._offer.name, request_log.of_prompt(prompt))
        count = len(accepted.prompt_lengths)
        if not translation.is_streamed:
            while len(self._replies) < count:
                await self._next_step(exchange)
            return json_response(translation.whole(self._finish()))
        headers = [(b"content-type", translation.stream_type.encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        text = translation.opening(accepted.prompt_lengths[0])
        try:
            while len(self._replies) < count:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                text = await self._text_or_ping(exchange, count)
            return text + translation.closing(self._finish())
        except LocalspecError as error:
            self._note_failure(error)
            return translation.failure(error)

    async def _text_or_ping(self, exchange: Exchange, count: int) -> str:
        if self._ping_seconds is None:
            return await self._next_text(exchange, count)
        # Not wait_for, which before Python 3.12 can lose an answer that comes just as it gives up.
        waiting = asyncio.ensure_future(self._next_text(exchange, count))
        try:
            await asyncio.wait([waiting], timeout=self._ping_seconds)
            return waiting.result() if waiting.done() else self._translation.ping()
        finally:
            waiting.cancel()

    async def _next_text(self, exchange: Exchange, count: int) -> str:
        """A step may give the client nothing, and then the stream is still silent."""
        text = ""
        while not text and len(self._replies) < count:
            text = await self._next_step(exchange)
        return text

    async def _next_step(self, exchange: Exchange) -> str:
        events = (await exchange.answer(ipc.Events)).events
        for index, event in events:
            if event.reply:
                self._replies[index] = event.reply
                self._on_reply(event.reply)
        is_streamed = self._translation.is_streamed
        return "".join(self._translation.chunks(index, event) for index, event in events) if is_streamed else ""

    def _finish(self) -> list[Reply]:
        replies = [reply for _, reply in sorted(self._replies.items())]
        self._outcome = request_log.of_replies(replies, self._seconds)
        return replies
