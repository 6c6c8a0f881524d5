"""Runs the routes under uvicorn."""

import asyncio
import signal
import socket
from typing import Any, Protocol

import uvicorn
from starlette.types import ASGIApp

from localspec.server.listener import is_a_shortage

_SHUTDOWN_SECONDS = 3


class Closable(Protocol):
    def close(self) -> None: ...


def run(listener: socket.socket, engines: Closable, app: ASGIApp) -> None:
    config = uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off", loop="asyncio")
    _Server(config, engines).run([listener])


def _log_unless_reported(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not is_a_shortage(context.get("exception")):  # the listener says so, once
        loop.default_exception_handler(context)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engines: Closable) -> None:
        super().__init__(config)
        self._engines = engines
        config.timeout_graceful_shutdown = _SHUTDOWN_SECONDS

    async def main_loop(self) -> None:
        """Sleeps until a signal. uvicorn's own wakes ten times a second, which an idle laptop would pay for."""
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_log_unless_reported)
        # Any thread may catch a signal, but its handler runs only once this one wakes.
        reader, writer = socket.socketpair()
        with reader, writer:
            reader.setblocking(False)
            writer.setblocking(False)
            earlier = signal.set_wakeup_fd(writer.fileno())
            try:
                while not self.should_exit:
                    await loop.sock_recv(reader, 1)
            finally:
                signal.set_wakeup_fd(earlier)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engines.close()  # which answers the open requests with an error, so that none is waited for
        await super().shutdown(sockets)
