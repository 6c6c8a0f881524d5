"""Reads a request's JSON body, without holding up the streams that the event loop is serving."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from localspec.data.checks import check_json_size, without_lone_surrogates
from localspec.errors import InvalidInputError
from localspec.system import files

MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20
_MAX_INLINE_BYTES = 2**16
_Result = TypeVar("_Result")


class BodyReader:
    def __init__(self, takes_images: Callable[[], bool]) -> None:
        self._takes_images = takes_images
        # One large body at a time, since each can take many times its size in memory.
        self._thread = ThreadPoolExecutor(1)
        self._turn = asyncio.Lock()

    async def read(self, request: Request, translator: Callable[[Any], Awaitable[Callable[[], _Result]]]) -> _Result:
        """`translator` may wait, as to learn which model is meant. What it returns does the work."""
        raw = await self._receive(request)
        if len(raw) <= _MAX_INLINE_BYTES:
            return (await translator(_parse(raw)))()
        async with self._turn:
            value = await asyncio.wrap_future(self._thread.submit(_parse, raw))
            return await asyncio.wrap_future(self._thread.submit(await translator(value)))

    async def value(self, request: Request) -> Any:
        """Of a body that holds little but a name."""
        raw = await self._receive(request)
        if len(raw) > _MAX_INLINE_BYTES:
            raise HTTPException(413, f"The body is over this route's limit of {_MAX_INLINE_BYTES >> 10} KiB.")
        return _parse(raw or b"{}")

    async def _receive(self, request: Request) -> bytes:
        body = bytearray()
        with suppress(ClientDisconnect):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    limit = MAX_BODY_BYTES_WITH_IMAGES if self._takes_images() else MAX_BODY_BYTES
                    if len(body) > limit:
                        raise HTTPException(413, f"The body is over the limit of {limit >> 20} MiB.")
        return bytes(body)


def _parse(body: bytes) -> Any:
    text = files.decode(body, "The body")
    check_json_size("The body", text)
    try:
        return pydantic_core.from_json(without_lone_surrogates(text), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidInputError(f"The body is not valid JSON: {error}.") from error
