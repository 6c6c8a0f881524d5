"""Starts the server."""

import ipaddress
import logging
from collections.abc import Callable
from contextlib import closing

from localspec.events import ModelInfo
from localspec.options import LoadOptions, ServerOptions
from localspec.request import Settings
from localspec.server.listener import listen
from localspec.server.worker import Worker

log = logging.getLogger("localspec")


def serve(
    options: LoadOptions, defaults: Settings, server: ServerOptions, on_ready: Callable[[ModelInfo], None]
) -> None:
    """Runs until interrupted. The port is taken first, so that a clash is reported before any download."""
    with listen(server.host, server.port) as listener, closing(Worker(options, server.idle_seconds)) as worker:
        # These imports are slow, so they overlap with the engine's own start.
        from localspec.hub.pair import model_files

        worker.load(model_files(options))  # downloads happen in this process, where Ctrl-C reaches them

        from localspec.server import app, event_loop

        on_ready(worker.wait_until_loaded())
        routes = app.create_app(worker, defaults, server)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback and not server.api_key:
            log.warning("Anyone who can reach %s can use this server. --api-key guards it.", address)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        log.info("Listening on %s/v1 (chat page: %s)", url, url)
        event_loop.run(listener, worker, routes)
