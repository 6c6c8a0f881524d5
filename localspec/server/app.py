"""The routes."""

import asyncio
import json
import time
from collections.abc import Awaitable
from contextlib import suppress

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from localspec.errors import InvalidInputError, LocalspecError
from localspec.request import Settings
from localspec.server import openai
from localspec.server.worker import BusyError, Exchange, UnavailableError, Worker

LARGEST_BODY = 16 * 2**20
_STATUSES = ((InvalidInputError, 400), (BusyError, 429), (UnavailableError, 503), (Exception, 500))
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def create_app(worker: Worker, defaults: Settings) -> Starlette:
    started = int(time.time())

    async def health(_: Request) -> Response:
        if not worker.ready:
            raise UnavailableError("The model is being loaded again.")
        return JSONResponse({"status": "ok"})

    async def models(_: Request) -> Response:
        return JSONResponse(openai.models(worker.info.name, started))

    async def chat_completions(request: Request) -> Response:
        return _Generation(worker, openai.ChatCompletion(await _read_body(request), defaults, worker.info.name))

    async def refuse(_: Request, error: Exception) -> Response:
        return _error_response(error)

    return Starlette(
        routes=[
            Route("/health", health),
            Route("/v1/models", models),
            Route("/v1/chat/completions", chat_completions, methods=["POST"]),
        ],
        exception_handlers={LocalspecError: refuse, HTTPException: refuse},
    )


class _Generation(Response):
    """Sends no header until the engine has accepted the request, and stops the work if the client hangs up."""

    def __init__(self, worker: Worker, completion: openai.ChatCompletion) -> None:
        super().__init__()
        self._worker, self._completion = worker, completion

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._worker.exchange(self._completion.request) as exchange:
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
        await exchange.accepted()
        if self._completion.is_streamed:
            await self._stream(exchange, send)
            return
        async for events in exchange.rounds():
            if reply := events[-1].reply:
                await JSONResponse(self._completion.whole(reply))(scope, receive, send)

    async def _stream(self, exchange: Exchange, send: Send) -> None:
        def write(text: str, more: bool = True) -> Awaitable[None]:
            return send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(self._completion.opening())
        try:
            async for events in exchange.rounds():
                await write("".join(map(self._completion.chunks, events)))
        except LocalspecError as error:
            await write(openai.server_sent(openai.error_body(error, _status_of(error))))
        await write("", more=False)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > LARGEST_BODY:
                raise HTTPException(413, f"The body is over the limit of {LARGEST_BODY >> 20} MiB")
    return bytes(body).removeprefix(b"\xef\xbb\xbf")


def _status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next(status for kind, status in _STATUSES if isinstance(error, kind))


def _error_response(error: Exception) -> Response:
    status = _status_of(error)
    headers = {"Retry-After": "2"} if status in (429, 503) else getattr(error, "headers", None)
    return Response(json.dumps(openai.error_body(error, status)), status, headers, "application/json")
