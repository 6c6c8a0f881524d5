"""`localspec worker`."""

import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

import click

from localspec.data.options import MAX_THREADS
from localspec.errors import LocalspecError
from localspec.server.listener import listen
from localspec.system.files import size_text

log = logging.getLogger("localspec")


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, metavar="H", help="The IPv4 address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=50052, show_default=True, metavar="P", help="0 for any.")
@click.option("--threads", type=click.IntRange(1, MAX_THREADS), metavar="N", help="Default: the physical cores.")
def worker(host: str, port: int, threads: int | None) -> None:
    """Lend this machine's GPUs, or else its CPU, to a localspec that names it in --rpc."""
    from localspec.backend import devices, rpc
    from localspec.backend.unused_gpu import unused_gpu

    rpc.require()
    # llama.cpp opens the port itself, and would not say why it could not.
    with listen(host, port) as trial:
        if trial.family != socket.AF_INET:
            raise LocalspecError(f"{host} is not an IPv4 address, which llama.cpp's protocol needs. Check --host.")
        address, port = trial.getsockname()
    served = devices.gpus() or [devices.cpu()]
    if advice := unused_gpu():
        log.warning("%s", advice)
    arguments = address, port, served, threads or devices.default_threads()
    serving = threading.Thread(target=rpc.serve, args=arguments, daemon=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        serving.start()
        while serving.is_alive() and not _is_listening(address, port):
            time.sleep(0.02)
        reach = "any program here" if ipaddress.ip_address(address).is_loopback else "anyone who can reach it"
        log.warning("The protocol has no authentication or encryption: %s can run code through this port.", reach)
        offered = ", ".join(f"{device.description} ({size_text(device.free_bytes)})" for device in served)
        log.info("Serving %s on %s:%s", offered, address, port)
        while serving.is_alive():
            serving.join(None if os.name != "nt" else 1)  # on Windows, Ctrl-C does not end a wait
        log.error("Error: the worker stopped listening. LOCALSPEC_DEBUG=1 shows why.")
        code = 1
    except KeyboardInterrupt:
        code = 0
    sys.stderr.flush()
    os._exit(code)  # an ordinary exit would free llama.cpp under the serving thread


def _is_listening(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1" if address == "0.0.0.0" else address, port), 1):
        return True
    return False
