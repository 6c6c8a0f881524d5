"""The routes."""

import base64
import hashlib
import re
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Scope

from localspec.data.options import ServerOptions
from localspec.data.request import Settings
from localspec.errors import InvalidInputError, LocalspecError
from localspec.server.body import BodyReader
from localspec.server.engine_client import EngineClient
from localspec.server.generation import Generation
from localspec.server.guard import Guard
from localspec.server.ipc import Tokenize, Tokens
from localspec.server.metrics import Metrics
from localspec.server.protocols import (
    anthropic,
    llama_server,
    ollama,
    ollama_models,
    openai,
    openai_completions,
    responses,
)
from localspec.server.protocols.base import Translation, json_response, status_of

_EMBEDDING_PATHS = ("/v1/embeddings", "/embeddings", "/api/embed", "/api/embeddings")
Handler = Callable[[Request], Awaitable[Response]]


def create_app(engine: EngineClient, defaults: Settings, options: ServerOptions) -> ASGIApp:
    defaults = defaults.over(engine.loaded.defaults)
    bodies = BodyReader()
    metrics = Metrics()
    card = ollama_models.Card(engine.loaded)
    page = _page()

    def generating(translate: Callable[[Any, Settings, str], Translation]) -> Handler:
        async def generate(request: Request) -> Response:
            translation = await bodies.read(request, lambda body: translate(body, defaults, engine.loaded.info.name))
            if not translation.requests:
                return json_response(translation.whole([]))
            return Generation(engine, translation, options.ping_seconds, metrics.count)

        return generate

    def asking(translate: Callable[[Any, Settings], tuple[Tokenize, Callable[[Any], object]]]) -> Handler:
        async def ask(request: Request) -> Response:
            question, shape = await bodies.read(request, lambda body: translate(body, defaults))
            with engine.exchange(question) as exchange:
                return json_response(shape((await exchange.answer(Tokens)).pieces))

        return ask

    def giving(make: Callable[[], object]) -> Handler:
        async def give(_: Request) -> Response:
            return made if isinstance(made := make(), Response) else json_response(made)

        return give

    async def health(_: Request) -> Response:
        await engine.check_health()
        return json_response({"status": "ok"})

    def no_embeddings() -> object:
        raise InvalidInputError("Embeddings are not supported: this server only writes text. Use another for them.")

    async def refuse(request: Request, error: Exception) -> Response:
        return _refusal(request.scope, error)

    gets: dict[str, Callable[[], object]] = {
        "/": lambda: HTMLResponse(*page),
        "/props": lambda: llama_server.properties(engine.loaded, defaults, engine.parallel),
        "/metrics": lambda: PlainTextResponse(metrics.text(engine.open_requests)),
        "/api/tags": lambda: {"models": [card.tag()]},
        "/api/ps": lambda: {"models": [card.running(engine.loaded.info)] if engine.state == "ready" else []},
        "/api/version": ollama_models.version,
    }
    posts = {
        "/v1/messages": generating(anthropic.Messages),
        "/v1/messages/count_tokens": asking(anthropic.count_tokens),
        "/api/chat": generating(ollama.Chat),
        "/api/generate": generating(ollama.Generate),
        "/api/show": giving(card.show),
        "/tokenize": asking(llama_server.tokenize),
        "/detokenize": asking(llama_server.detokenize),
        **dict.fromkeys(_EMBEDDING_PATHS, giving(no_embeddings)),
    }
    for prefix in "/v1", "":  # people often leave it out of the base URL
        gets[f"{prefix}/models"] = lambda: {"object": "list", "data": [openai.model(engine.loaded.info, card.modified)]}
        gets[f"{prefix}/models/{{name:path}}"] = lambda: openai.model(engine.loaded.info, card.modified)
        posts[f"{prefix}/chat/completions"] = generating(openai.ChatCompletion)
        posts[f"{prefix}/completions"] = generating(openai_completions.Completion)
        posts[f"{prefix}/responses"] = generating(responses.Responses)
    routes = [Route("/health", health), *(Route(path, giving(make)) for path, make in gets.items())]
    routes += [Route(path, handler, methods=["POST"]) for path, handler in posts.items()]
    app = Starlette(routes=routes, exception_handlers={LocalspecError: refuse, HTTPException: refuse})
    return Guard(app, options, _refusal)


def _refusal(scope: Scope, error: Exception) -> Response:
    """In the shape of the protocol that the path belongs to."""
    path = scope["path"]
    status = status_of(error)
    shape = anthropic if path.startswith("/v1/messages") else ollama if path.startswith("/api/") else openai
    headers = {"Retry-After": "2"} if status in (429, 503) else getattr(error, "headers", None)
    return json_response(shape.error_body(error), status, headers)


def _page() -> tuple[str, int, dict[str, str]]:
    """With a policy that lets only its own script and style run, and lets them reach only this server."""
    html = resources.files("localspec.server").joinpath("page.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'"
    for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    return html, 200, {"Content-Security-Policy": policy}
