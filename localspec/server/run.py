"""Starts the server."""

import errno
import ipaddress
import logging
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from localspec import files
from localspec.errors import LocalspecError
from localspec.events import ModelInfo
from localspec.hub.names import resolve, resolve_draft
from localspec.options import LoadOptions
from localspec.request import Settings
from localspec.server.worker import Worker

log = logging.getLogger("localspec")


def serve(
    options: LoadOptions, defaults: Settings, host: str, port: int, on_ready: Callable[[ModelInfo], None]
) -> None:
    """Runs until interrupted. The port is taken first, so that a clash is reported before any download."""
    with _listen(host, port) as listener:
        # Downloads happen here, where Ctrl-C reaches them.
        target = resolve(options.model)
        options = replace(options, model=target, draft=resolve_draft(options.draft, options.model, target))
        with closing(Worker(options)) as worker:
            from localspec.server import event_loop  # slow to import, so it overlaps with loading

            on_ready(worker.wait_until_loaded())
            address, port = listener.getsockname()[:2]
            if not ipaddress.ip_address(address).is_loopback:
                log.warning("Anyone who can reach %s can use this server: it has no authentication.", address)
            log.info("Listening on http://%s:%s/v1", f"[{address}]" if ":" in address else address, port)
            event_loop.run(listener, worker, defaults)


def _listen(host: str, port: int) -> socket.socket:
    try:
        # Where a name such as localhost has both kinds of address, more clients try IPv4.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LocalspecError(f"Port {port} is in use. Stop what is using it, or pass another --port.") from error
        why = files.reason(error).partition(" (while")[0]
        raise LocalspecError(f"Cannot listen on {host}, port {port}: {why}. Check --host and --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
