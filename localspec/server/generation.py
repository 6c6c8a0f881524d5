"""Carries one request to the engine and its answer back, whole or as a stream."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from localspec.data.events import Reply
from localspec.errors import ContextOverflowError, LocalspecError
from localspec.server import ipc
from localspec.server.engine_client import EngineClient, Exchange
from localspec.server.protocols.base import Translation, json_response


class Generation(Response):
    """Sends no header until the engine has accepted the request, and stops the work if the client hangs up."""

    def __init__(
        self,
        engine: EngineClient,
        translation: Translation,
        ping_seconds: float | None,
        on_reply: Callable[[Reply], None],
    ) -> None:
        super().__init__()
        self._engine = engine
        self._translation = translation
        self._ping_seconds = ping_seconds
        self._on_reply = on_reply
        self._replies: dict[int, Reply] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine.exchange(ipc.Generate(self._translation.requests)) as exchange:
            answering = asyncio.ensure_future(self._answer(exchange, scope, receive, send))
            hanging_up = asyncio.ensure_future(_hang_up(receive))
            try:
                await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
                if answering.done():
                    answering.result()
            finally:
                answering.cancel()
                hanging_up.cancel()

    async def _answer(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        translation = self._translation
        try:
            prompt_lengths = (await exchange.answer(ipc.Accepted)).prompt_lengths
        except ContextOverflowError as error:
            if not (translation.is_streamed and translation.streams_an_overflow):
                raise
            events = translation.opening(0) + translation.failure(error)
            await Response(events, media_type=translation.stream_type)(scope, receive, send)
            return
        if not translation.is_streamed:
            while len(self._replies) < len(prompt_lengths):
                await self._next_step(exchange)
            await json_response(translation.whole(self._in_order()))(scope, receive, send)
            return

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        headers = [(b"content-type", translation.stream_type.encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(translation.opening(prompt_lengths[0]))
        try:
            while len(self._replies) < len(prompt_lengths):
                await write(await self._text_or_ping(exchange, len(prompt_lengths)))
            await write(translation.closing(self._in_order()), more=False)
        except LocalspecError as error:
            await write(translation.failure(error), more=False)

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

    def _in_order(self) -> list[Reply]:
        return [reply for _, reply in sorted(self._replies.items())]


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
