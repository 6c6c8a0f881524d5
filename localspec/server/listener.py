"""Opens a port, or says why it cannot be opened."""

import errno
import logging
import math
import socket
import time
from typing import Any

from localspec.errors import LocalspecError
from localspec.system import files

log = logging.getLogger("localspec")

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_SECONDS_BETWEEN_NOTICES = 60


class Listener(socket.socket):
    """After a failed `accept`, asyncio pauses for a second, but first tries again for every place in the backlog."""

    _has_just_failed = False
    _noticed_at = -math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        if self._has_just_failed:
            self._has_just_failed = False
            raise BlockingIOError
        try:
            return super().accept()
        except OSError as error:
            self._has_just_failed = is_a_shortage(error)
            if self._has_just_failed and time.monotonic() - self._noticed_at > _SECONDS_BETWEEN_NOTICES:
                self._noticed_at = time.monotonic()
                log.warning("New connections must wait: %s. Close idle ones, or raise `ulimit -n`.", error.strerror)
            raise


def is_a_shortage(error: object) -> bool:
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def listen(host: str, port: int) -> socket.socket:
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
    return Listener(fileno=listener.detach())
