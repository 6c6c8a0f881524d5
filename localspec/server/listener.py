"""Opens a port, or says why it cannot be opened."""

import errno
import socket

from localspec.errors import LocalspecError
from localspec.system import files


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
    return listener
