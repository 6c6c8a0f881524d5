"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Scope

from localspec.data.events import Task
from localspec.data.request import Settings
from localspec.errors import InvalidInputError, LocalspecError
from localspec.server import ipc, management, page, request_log
from localspec.server.answers import Question, Vectors
from localspec.server.body import BodyReader
from localspec.server.generation import Generation
from localspec.server.guard import Guard
from localspec.server.library import MAX_NAME_LENGTH, AllModels, Library, UnknownModelError
from localspec.server.metrics import Metrics
from localspec.server.offers import Offer, Terms
from localspec.server.options import ServerOptions
from localspec.server.pool import Pool
from localspec.server.protocols import (
    anthropic,
    embeddings,
    llama_completions,
    llama_server,
    ollama,
    ollama_models,
    openai,
    openai_completions,
    responses,
)
from localspec.server.protocols.base import Translation, json_response, status_of

Handler = Callable[[Request], Awaitable[Response]]


def create_app(library: Library, pool: Pool, options: ServerOptions) -> ASGIApp:
    server = _Handlers(library, pool, options)
    gets = {
        "/health": server.health,
        "/props": server.properties,
        "/metrics": server.metrics,
        "/api/tags": server.tags,
        "/api/ps": server.running,
        "/api/version": server.version,
    }
    posts = {
        "/v1/messages": server.generating(anthropic.Messages),
        "/v1/messages/count_tokens": server.asking(anthropic.count_tokens, "generate"),
        "/api/chat": server.generating(ollama.Chat),
        "/api/generate": server.generating(ollama.Generate),
        "/api/embed": server.pooling(embeddings.Ollama, "embed"),
        "/api/embeddings": server.pooling(embeddings.OldOllama, "embed"),
        "/api/show": server.show,
        "/api/pull": server.pull,
        "/completion": server.generating(llama_completions.Completion),
        "/infill": server.generating(llama_completions.Infill),
        "/embedding": server.pooling(embeddings.LlamaServer, "embed"),
        "/apply-template": server.asking(llama_server.apply_template, "generate"),
        "/tokenize": server.asking(llama_server.tokenize, None),
        "/detokenize": server.asking(llama_server.detokenize, None),
    }
    for prefix in "/v1", "":  # people often leave it out of the base URL
        gets[f"{prefix}/models"] = server.models
        gets[f"{prefix}/models/{{name:path}}"] = server.model
        posts[f"{prefix}/chat/completions"] = server.generating(openai.ChatCompletion)
        posts[f"{prefix}/completions"] = server.generating(openai_completions.Completion)
        posts[f"{prefix}/responses"] = server.generating(responses.Responses)
        posts[f"{prefix}/embeddings"] = server.pooling(embeddings.OpenAi, "embed")
        posts[f"{prefix}/rerank"] = posts[f"{prefix}/reranking"] = server.pooling(embeddings.Rerank, "rerank")
    pages = page.routes()
    routes = [Route(path, handler, methods=["POST"]) for path, handler in posts.items()]
    routes += [Route(path, handler) for path, handler in gets.items()]
    routes += [Route("/api/delete", server.delete, methods=["DELETE"]), *pages]

    async def refuse(request: Request, error: Exception) -> Response:
        return _refusal(request.scope, error)

    app = Starlette(routes=routes, exception_handlers={LocalspecError: refuse, HTTPException: refuse})
    return Guard(app, options, {"/health", *(route.path for route in pages)}, _refusal)


class _Handlers:
    def __init__(self, library: Library, pool: Pool, options: ServerOptions) -> None:
        self._library = library
        self._pool = pool
        self._options = options
        self._bodies = BodyReader(lambda: library.any_reads_images)
        self._metrics = Metrics()
        self._pulls: set[management.Pull] = set()

    def generating(self, translate: Callable[[Any, Settings, str, bool], Translation]) -> Handler:
        def respond(body: Any, offer: Offer) -> Response:
            translation = translate(body, offer.settings, offer.name, offer.reads_images)
            if translation.requests:  # Ollama's clients load and unload every kind of model through these routes
                self._library.check(offer, "generate")
            return Generation(self._pool, offer, translation, self._options, self._metrics.count)

        return self._for_a_model(respond, "generate")

    def asking(
        self,
        translate: Callable[[Any, Offer], tuple[ipc.Tokenize | ipc.Render, Callable[[Any], object]]],
        task: Task | None,
    ) -> Handler:
        def respond(body: Any, offer: Offer) -> Response:
            self._library.check(offer, task)
            return Question(self._pool, offer, *translate(body, offer))

        return self._for_a_model(respond, task)

    def pooling(self, translate: Callable[[Any, str], embeddings.Pooling], task: Task) -> Handler:
        def respond(body: Any, offer: Offer) -> Response:
            self._library.check(offer, task)
            return Vectors(self._pool, offer, translate(body, offer.name))

        return self._for_a_model(respond, task)

    def _for_a_model(self, respond: Callable[[Any, Offer], Response], task: Task | None) -> Handler:
        """A request is translated before its model is loaded, so that a bad one unloads no other."""

        async def handle(request: Request) -> Response:
            picked = "-"

            async def responder(body: Any) -> Callable[[], Response]:
                nonlocal picked
                offer = await self._library.pick(_name_in(body), task)
                picked = offer.name
                return partial(respond, body, offer)

            try:
                return await self._bodies.read(request, responder)
            except (LocalspecError, HTTPException) as error:
                request_log.note(request.scope["path"], picked, f"{status_of(error)} invalid input")
                raise

        return handle

    async def health(self, _: Request) -> Response:
        await self._pool.check_health()
        return json_response({"status": "ok"})

    async def properties(self, request: Request) -> Response:
        offer = await self._library.pick(request.query_params.get("model", ""))
        loaded = self._loaded(offer) or offer.loaded
        if not loaded:
            async with self._pool.engine_for(offer, Terms()) as engine:
                loaded = engine.loaded
        return json_response(llama_server.properties(loaded, offer))

    async def metrics(self, _: Request) -> Response:
        return PlainTextResponse(self._metrics.text(self._pool.open_requests))

    async def models(self, _: Request) -> Response:
        offers = await self._library.offers()
        return json_response({"object": "list", "data": [openai.model(each, self._loaded(each)) for each in offers]})

    async def model(self, request: Request) -> Response:
        offer = await self._library.pick(request.path_params["name"])
        return json_response(openai.model(offer, self._loaded(offer)))

    async def tags(self, _: Request) -> Response:
        return json_response({"models": list(map(ollama_models.tag, await self._library.offers()))})

    async def running(self, _: Request) -> Response:
        return json_response({"models": list(map(ollama_models.running, self._pool.running()))})

    async def version(self, _: Request) -> Response:
        return json_response(ollama_models.version())

    async def show(self, request: Request) -> Response:
        library = self._library
        name = _name_in(await self._bodies.value(request)) if isinstance(library, AllModels) else ""
        # `ollama run` takes this as its cue to pull the model.
        if isinstance(library, AllModels) and management.is_pullable(name) and not await library.named(name):
            raise UnknownModelError(f"The model {name!r} was not found. Pull it first.")
        offer = await library.pick(name)
        return json_response(ollama_models.show(offer, self._loaded(offer)))

    async def pull(self, request: Request) -> Response:
        library = self._managed()
        body = await self._bodies.value(request)
        return management.Pull(library, _required_name(body), body.get("stream") is not False, self._pulls)

    async def delete(self, request: Request) -> Response:
        return await management.delete(self._managed(), self._pool, _required_name(await self._bodies.value(request)))

    def _managed(self) -> AllModels:
        if not isinstance(self._library, AllModels):
            raise InvalidInputError("This server serves one model. Start it with --all to pull and delete models.")
        return self._library

    def _loaded(self, offer: Offer) -> ipc.Loaded | None:
        """If it is running."""
        return next((model.loaded for model in self._pool.running() if model.offer.name == offer.name), None)


def _name_in(body: Any) -> str:
    """Ollama's older clients call it name."""
    name = (body.get("model") or body.get("name")) if isinstance(body, dict) else None
    return name[:MAX_NAME_LENGTH] if isinstance(name, str) else ""


def _required_name(body: Any) -> str:
    if name := _name_in(body).strip():
        return name
    raise InvalidInputError("model is missing. Give the model's name.")


def _refusal(scope: Scope, error: Exception) -> Response:
    """In the shape of the protocol that the path belongs to."""
    path = scope["path"]
    status = status_of(error)
    shape = anthropic if path.startswith("/v1/messages") else ollama if path.startswith("/api/") else openai
    headers = {"Retry-After": "2"} if status in (429, 503) else getattr(error, "headers", None)
    return json_response(shape.error_body(error), status, headers)
