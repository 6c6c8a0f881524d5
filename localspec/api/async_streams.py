"""Runs requests in threads, for callers that have an event loop."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from localspec.api.shared_engine import SharedEngine
from localspec.data.events import Event
from localspec.data.request import Request


class AsyncStreams:
    """A reply runs ahead of its reader, so a slow one holds no thread for longer than the reply takes."""

    def __init__(self, parallel: int) -> None:
        self._threads = ThreadPoolExecutor(parallel + 1, "localspec")  # one more prepares while the others decode

    async def stream(self, shared: SharedEngine, request: Request) -> AsyncGenerator[Event, None]:
        loop = asyncio.get_running_loop()
        received: asyncio.Queue[Event | BaseException] = asyncio.Queue()
        wanted: Future[None] = Future()

        def run() -> None:
            try:
                with closing(shared.stream(request, wanted)) as events:
                    for event in events:
                        loop.call_soon_threadsafe(received.put_nowait, event)
            except BaseException as error:
                loop.call_soon_threadsafe(received.put_nowait, error)

        queued = self._threads.submit(run)
        try:
            while not isinstance(event := await received.get(), BaseException):
                yield event
                if event.reply:
                    return
            raise event
        finally:
            queued.cancel()
            wanted.cancel()
