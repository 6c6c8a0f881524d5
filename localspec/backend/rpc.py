"""llama.cpp's RPC backend: using other machines' devices, and serving this one's."""

import ctypes
import socket
import struct
from collections.abc import Sequence
from typing import Any

from localspec.backend.devices import Device
from localspec.backend.native import ggml, logged_errors, reinstall_command
from localspec.errors import ModelError
from localspec.system.files import reason

_ANSWER_SECONDS = 5
# The greeting's command, its size, and an empty list of capabilities. The answer is its size, then a version.
_HELLO = struct.pack("<BQ24x", 14, 24)
_ANSWER = struct.Struct("<QBB26x")
_PROTOCOL = (10, 0)


def is_built() -> bool:
    return bool(ggml.backend_reg_by_name(b"RPC"))


def connect(endpoint: str) -> list[Device]:
    """A worker's devices. They are not registered with llama.cpp, so only the model that is given them uses them."""
    add_server = _function("add_server", ctypes.c_void_p, ctypes.c_char_p)
    _greet(endpoint)
    if not (worker := add_server(endpoint.encode())):
        raise ModelError(f"The worker at {endpoint} offers no device ({logged_errors()}). Start it again.")
    handles = (ggml.backend_reg_dev_get(worker, index) for index in range(ggml.backend_reg_dev_count(worker)))
    return [Device.behind(handle, is_remote=True) for handle in handles]


def require() -> None:
    if not is_built():
        raise ModelError(f"This llama.cpp was built without RPC. Rebuild it with: {reinstall_command('--rpc')}")


def serve(address: str, port: int, served: Sequence[Device], threads: int) -> None:
    """Returns only on a failure, and cannot be interrupted."""
    size = ctypes.c_size_t
    start = _function("start_server", None, ctypes.c_char_p, ctypes.c_char_p, size, size, ctypes.c_void_p)
    handles = (ctypes.c_void_p * len(served))(*(device.handle for device in served))
    start(f"{address}:{port}".encode(), None, threads, len(served), handles)


def _function(name: str, *signature: Any) -> Any:
    require()
    address = ggml.backend_reg_get_proc_address(ggml.backend_reg_by_name(b"RPC"), f"ggml_backend_rpc_{name}".encode())
    return ctypes.CFUNCTYPE(*signature)(address)


def _greet(endpoint: str) -> None:
    """llama.cpp would wait for ever on a worker that is busy, or on a program that is not one."""
    host, _, port = endpoint.partition(":")
    with socket.socket() as connection:
        connection.settimeout(_ANSWER_SECONDS)
        try:
            connection.connect((host, int(port)))
        except (OSError, UnicodeError) as error:
            raise ModelError(
                f"The worker at {endpoint} cannot be reached: {reason(error)}. "
                "Run `localspec worker --host ADDRESS` there, or leave it out of --rpc."
            ) from error
        try:
            connection.sendall(_HELLO)
            with connection.makefile("rb") as answers:
                size, major, minor = _ANSWER.unpack(answers.read(_ANSWER.size))
        except TimeoutError as error:
            raise ModelError(
                f"{endpoint} does not answer. A worker serves one client at a time: stop the other, or check the port."
            ) from error
        except (OSError, struct.error):
            size = major = minor = 0
    if size != _ANSWER.size - 8 or major != _PROTOCOL[0] or minor > _PROTOCOL[1]:
        raise ModelError(f"{endpoint} is not a worker of this version. Run the same localspec on both machines.")
