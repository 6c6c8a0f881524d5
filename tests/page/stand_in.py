"""Serves the real page, with replies that are dictated piece by piece, and starts the browser that opens it."""

import asyncio
import json
import shutil
import socket
import threading
from contextlib import contextmanager

import uvicorn
from playwright.sync_api import sync_playwright
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from localspec.data import wire
from localspec.data.events import Reply, Timings, Usage
from localspec.server import page
from localspec.server.protocols.base import server_sent

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


class StandIn:
    """Every reply is `script`. A step is text, (source, text), (source, text, field), or an Event to wait for."""

    def __init__(self):
        self.script = ["Hello."]
        self.props = {"default_generation_settings": {"n_ctx": 32768, "params": {"temperature": 0.8}}}
        self.bodies = []

    def app(self):
        routes = [
            Route("/v1/models", lambda _: JSONResponse({"data": [{"id": "stand-in", "capabilities": ["completion"]}]})),
            Route("/props", lambda _: JSONResponse(self.props)),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
        ]
        return Starlette(routes=[*routes, *page.routes()])

    async def steps(self):
        for step in self.script:
            if isinstance(step, threading.Event):
                while not step.is_set():
                    await asyncio.sleep(0.01)
            else:
                yield ("target", step) if isinstance(step, str) else step

    async def _chat(self, request):
        self.bodies.append(json.loads(await request.body()))
        return StreamingResponse(self._events(), media_type="text/event-stream")

    async def _events(self):
        count = 0
        async for source, text, *field in self.steps():
            count += 1
            yield _chunk([{"delta": {field[0] if field else "content": text}, "source": source}])
        usage = Usage(
            prompt_tokens=10,
            cached_tokens=0,
            completion_tokens=count,
            accepted_prediction_tokens=0,
            rejected_prediction_tokens=0,
        )
        timings = Timings(prompt_seconds=1, writing_seconds=1, tokens_per_second=count, drafted=0, accepted=0)
        reply = Reply(text="", finish_reason="stop", usage=usage, timings=timings)
        yield _chunk([{"delta": {}, "finish_reason": "stop"}])
        yield _chunk([], usage=wire.usage(reply), **wire.extras(reply))
        yield "data: [DONE]\n\n"


def _chunk(choices, **more):
    return server_sent({"model": "stand-in", "choices": choices, **more})


@contextmanager
def running(stand_in):
    """Yields it, with its `url`."""
    server = uvicorn.Server(uvicorn.Config(stand_in.app(), log_level="error", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stand_in.url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield stand_in
        finally:
            server.should_exit = True
            thread.join()
