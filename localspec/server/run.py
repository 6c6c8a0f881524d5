"""Starts the server."""

import ipaddress
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from localspec.errors import UnavailableError
from localspec.server import request_log
from localspec.server.engine_client import EngineClient
from localspec.server.listener import listen
from localspec.server.options import ServerOptions

if TYPE_CHECKING:
    from localspec.server.library import Library

log = logging.getLogger("localspec")


def serve(
    options: LoadOptions, defaults: Settings, server: ServerOptions, describe: Callable[[ModelInfo, Settings], str]
) -> None:
    """Runs until interrupted. The port is taken first, so that a clash is reported before any download."""
    with listen(server.host, server.port) as listener, ExitStack() as resources:
        engine = EngineClient() if options.model or not server.offers_all else None
        if engine:
            resources.callback(engine.close, UnavailableError("The server is shutting down."))
        # These imports are slow, so they overlap with the engine's own start.
        from localspec.server.pool import Pool

        library = _library(options, defaults, server)
        pool = resources.enter_context(closing(Pool(server, describe)))
        finish_loading = pool.preload(library.default, engine) if engine and library.default else lambda: None

        from localspec.server import app, event_loop

        finish_loading()
        routes = app.create_app(library, pool, server)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback and not server.api_key:
            deeds = ", and pull and delete models" * server.offers_all
            log.warning("Anyone who can reach %s can use this server%s. --api-key guards it.", address, deeds)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        log.info("Listening on %s/v1 (chat page: %s)", url, url)
        with request_log.written_in_the_background():
            event_loop.run(listener, pool, routes)


def _library(options: LoadOptions, defaults: Settings, server: ServerOptions) -> "Library":
    """Downloads happen here, in the main thread, where Ctrl-C reaches them."""
    from localspec.hub.model_settings import configured
    from localspec.hub.pair import model_files
    from localspec.server.library import AllModels, OneModel
    from localspec.server.offers import header_of

    own = configured(options, defaults, server.given.__contains__)
    if not server.offers_all:
        return OneModel(own, model_files(own.options))
    if options.model:
        files = model_files(own.options)
        header_of(files.target)  # or one that cannot run would only be left out
        options = replace(options, model=own.options.model if files.modelfile.name else files.target)
    library = AllModels(options, defaults, server.given)
    if library.default:
        count = library.count
        log.info("Offering %s model%s. The default is %s.", count, "s" * (count > 1), library.default.name)
    else:
        log.warning("No model is installed yet. `localspec pull NAME` downloads one, also while this runs.")
    return library
