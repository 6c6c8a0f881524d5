"""Ollama's /api/pull and /api/delete. They change only localspec's own store."""

import hashlib
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from localspec.errors import BusyError, InvalidInputError, LocalspecError, ModelError
from localspec.hub import reference
from localspec.hub.discover import STORE, folded
from localspec.hub.names import catalog_entry
from localspec.hub.remove import NotStoredError, remove_by_name
from localspec.server import pull_process, request_log
from localspec.server.answers import until_hang_up
from localspec.server.library import AllModels, UnknownModelError
from localspec.server.pool import Pool
from localspec.server.protocols import ollama
from localspec.server.protocols.base import Json, json_response
from localspec.server.threads import in_thread

MAX_PULLS = 4


async def delete(library: AllModels, pool: Pool, name: str) -> Response:
    if model := await library.named(name):
        if model.origin != STORE:
            way_out = "Delete its file yourself." if model.origin in ("", "./models") else f"Use {model.origin}."
            raise InvalidInputError(f"localspec did not download {model.name}, and will not delete it. {way_out}")
        if pool.is_in_use(model.name) or not await pool.unload(model.name):
            raise HTTPException(409, f"{model.name} is answering a request. Try again when it has finished.")
        # A repository's bare name stays, to be refused if it could mean several.
        wanted = reference.parse(name)
        is_bare = wanted and folded(wanted.repository) == folded(model.repository or "")
        name = name if is_bare else model.name
    try:
        await in_thread(lambda: remove_by_name(name))
    except NotStoredError as error:
        raise UnknownModelError(f"The model was not found: {error}") from error
    except (ModelError, OSError) as error:
        raise InvalidInputError(str(error)) from error
    await library.offers()
    request_log.note("/api/delete", name, "deleted")
    return json_response({})


class Pull(Response):
    """`open_pulls` is the server's own set, which it joins while it runs."""

    def __init__(self, library: AllModels, name: str, is_streamed: bool, open_pulls: set["Pull"]) -> None:
        super().__init__()
        self._library = library
        self._name = name
        self._is_streamed = is_streamed
        self._open_pulls = open_pulls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = await self._name_to_pull()
        if len(self._open_pulls) >= MAX_PULLS:
            raise BusyError(f"{MAX_PULLS} models are already being pulled. Try again when one has finished.")
        self._open_pulls.add(self)
        try:
            await until_hang_up(self._answer(name, scope, receive, send), receive)
        finally:
            self._open_pulls.remove(self)

    async def _name_to_pull(self) -> str | None:
        """None if there is nothing to fetch. Even a model that is here may lack its draft or its projector."""
        model = await self._library.named(self._name)
        if model:
            return model.name if model.origin == STORE else None
        if is_pullable(self._name):
            return self._name
        raise UnknownModelError(
            f"No model is named {self._name[:100]!r}. Give org/repo[:QUANT] of a Hugging Face repository, or a name "
            "from `localspec list --catalog`. Ollama's own registry is not used."
        )

    async def _answer(self, name: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(line: Json, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": f"{json.dumps(line)}\n".encode(), "more_body": more})

        async with aclosing(self._lines(name)) as lines:
            if not self._is_streamed:
                async for _ in lines:
                    pass
                await json_response({"status": "success"})(scope, receive, send)
                return
            headers = [(b"content-type", b"application/x-ndjson"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                async for line in lines:
                    await write(line)
                await write({"status": "success"}, more=False)
            except LocalspecError as error:
                await write(ollama.error_body(error), more=False)

    async def _lines(self, name: str | None) -> AsyncGenerator[Json, None]:
        yield {"status": "pulling manifest"}
        if name is None:
            return
        outcome = "not finished"
        try:
            async with aclosing(pull_process.pull(name)) as reports:
                async for file, completed, total in reports:
                    # Clients keep a bar for each digest, and show its start.
                    digest = hashlib.sha256(f"{name} {file}".encode(errors="replace")).hexdigest()
                    sizes = {"total": total, "completed": completed}
                    yield {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}", "file": file, **sizes}
            outcome = "pulled"
        finally:
            request_log.note("/api/pull", name, outcome)
        await self._library.offers()


def is_pullable(name: str) -> bool:
    """By the catalog or from the hub. A path is neither."""
    return bool(catalog_entry(name) or reference.parse(name))
