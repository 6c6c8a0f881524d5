"""Starts the server."""

import ipaddress
import logging
from collections.abc import Callable
from contextlib import closing

from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions, ServerOptions
from localspec.data.request import Settings
from localspec.server.engine_client import EngineClient
from localspec.server.listener import listen

log = logging.getLogger("localspec")


def serve(
    options: LoadOptions, defaults: Settings, server: ServerOptions, on_ready: Callable[[ModelInfo], None]
) -> None:
    """Runs until interrupted. The port is taken first, so that a clash is reported before any download."""
    with listen(server.host, server.port) as listener, closing(EngineClient(options, server.idle_seconds)) as engine:
        # These imports are slow, so they overlap with the engine's own start.
        from localspec.hub.pair import model_files

        engine.load(model_files(options))  # downloads happen in this process, where Ctrl-C reaches them

        from localspec.server import app, event_loop

        on_ready(engine.wait_until_loaded())
        routes = app.create_app(engine, defaults, server)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback and not server.api_key:
            log.warning("Anyone who can reach %s can use this server. --api-key guards it.", address)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        log.info("Listening on %s/v1 (chat page: %s)", url, url)
        event_loop.run(listener, engine, routes)
