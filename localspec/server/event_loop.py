"""Runs the routes under uvicorn."""

import asyncio
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from localspec.server.engine_client import EngineClient
from localspec.server.listener import is_a_shortage

_SHUTDOWN_SECONDS = 3


def run(listener: socket.socket, engine: EngineClient, app: ASGIApp) -> None:
    config = uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off", loop="asyncio")
    _Server(config, engine).run([listener])


def _log_unless_reported(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not is_a_shortage(context.get("exception")):  # the listener says so, once
        loop.default_exception_handler(context)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: EngineClient) -> None:
        super().__init__(config)
        self._engine = engine
        self._wake: Callable[[], object] = lambda: None
        config.timeout_graceful_shutdown = _SHUTDOWN_SECONDS

    async def main_loop(self) -> None:
        """Sleeps until a signal. uvicorn's own wakes ten times a second, which an idle laptop would pay for."""
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_log_unless_reported)
        signalled = asyncio.Event()
        self._wake = lambda: loop.is_closed() or loop.call_soon_threadsafe(signalled.set)
        if not self.should_exit:
            await signalled.wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._wake()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.close()  # which answers the open requests with an error, so that none is waited for
        await super().shutdown(sockets)
