"""Runs the routes under uvicorn."""

import asyncio
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from localspec.server.engine_client import EngineClient

_SHUTDOWN_SECONDS = 3


def run(listener: socket.socket, engine: EngineClient, app: ASGIApp) -> None:
    config = uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off")
    _Server(config, engine).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: EngineClient) -> None:
        super().__init__(config)
        self._engine = engine
        self._wake: Callable[[], object] = lambda: None
        config.timeout_graceful_shutdown = _SHUTDOWN_SECONDS

    async def main_loop(self) -> None:
        """Sleeps until a signal. uvicorn's own wakes ten times a second, which an idle laptop would pay for."""
        loop = asyncio.get_running_loop()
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
