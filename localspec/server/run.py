"""Starts the server."""

import ipaddress
import logging
from collections.abc import Callable
from contextlib import closing

from localspec.events import ModelInfo
from localspec.hub.pair import model_files
from localspec.options import LoadOptions
from localspec.request import Settings
from localspec.server.listener import listen
from localspec.server.worker import Worker

log = logging.getLogger("localspec")


def serve(
    options: LoadOptions, defaults: Settings, host: str, port: int, on_ready: Callable[[ModelInfo], None]
) -> None:
    """Runs until interrupted. The port is taken first, so that a clash is reported before any download."""
    # Downloads happen in this process, where Ctrl-C reaches them.
    with listen(host, port) as listener, closing(Worker(options, model_files(options))) as worker:
        from localspec.server import event_loop  # slow to import, so it overlaps with loading

        on_ready(worker.wait_until_loaded())
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who can reach %s can use this server: it has no authentication.", address)
        log.info("Listening on http://%s:%s/v1", f"[{address}]" if ":" in address else address, port)
        event_loop.run(listener, worker, defaults)
