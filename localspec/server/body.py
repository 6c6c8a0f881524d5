"""Reads a request's JSON body, without holding up the streams that the event loop is serving."""

import asyncio
from collections.abc import Callable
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
_MAX_INLINE_BYTES = 2**16
_Result = TypeVar("_Result")


class BodyReader:
    def __init__(self) -> None:
        # One large body at a time, since each can take many times its size in memory.
        self._thread = ThreadPoolExecutor(1)

    async def read(self, request: Request, translate: Callable[[Any], _Result]) -> _Result:
        body = await _receive(request)
        if len(body) <= _MAX_INLINE_BYTES:
            return translate(_parse(body))
        return await asyncio.wrap_future(self._thread.submit(lambda: translate(_parse(body))))


async def _receive(request: Request) -> bytes:
    body = bytearray()
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    return bytes(body)


def _parse(body: bytes) -> Any:
    text = files.decode(body, "The body")
    check_json_size("The body", text)
    try:
        return pydantic_core.from_json(without_lone_surrogates(text), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidInputError(f"The body is not valid JSON: {error}.") from error
