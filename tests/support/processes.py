"""Runs the real command."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "localspec"]
DEADLINE = 120
# Windows sends Ctrl-C to all of a console's processes, as a terminal does to a process group.
_OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if os.name == "nt" else {"start_new_session": True}
_PRESS_CTRL_C = """
import ctypes, sys
windows = ctypes.windll.kernel32
windows.FreeConsole()
assert windows.AttachConsole(int(sys.argv[1]))
windows.SetConsoleCtrlHandler(None, True)
assert windows.GenerateConsoleCtrlEvent(0, 0)
"""


def localspec(*arguments, stdin=b"", env=None, **options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        env={**os.environ, **(env or {})},
        timeout=600,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
    )
    result.stdout = (result.stdout or b"").decode()
    result.stderr = result.stderr.decode()
    assert "Traceback" not in result.stderr
    return result


@contextmanager
def in_a_console(*arguments, env=None):
    """Yields the process, which has `press_ctrl_c`."""

    def press_ctrl_c():
        if os.name == "nt":
            subprocess.run([sys.executable, "-c", _PRESS_CTRL_C, str(process.pid)], check=True, **_OWN_CONSOLE)
        else:
            os.killpg(process.pid, signal.SIGINT)

    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, env={**os.environ, **(env or {})}, **streams, **_OWN_CONSOLE) as process:
        process.press_ctrl_c = press_ctrl_c
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def listening(pattern, *arguments, prelude=""):
    """Yields the process, with the `url` that it announces. `prelude` is Python that it runs first."""
    command = [sys.executable, "-c", f"{prelude}\nfrom localspec.cli.main import main\nmain()"] if prelude else COMMAND
    with subprocess.Popen(
        [*command, *map(str, arguments), "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            process.said = ""
            while not (found := re.search(pattern, process.said)):
                line = process.stderr.readline()
                assert line, process.said
                process.said += line
            process.url = found[1]
            yield process
        finally:
            process.terminate()
            try:
                process.said += process.communicate(timeout=DEADLINE)[1]
            finally:
                process.kill()  # or one that will not end would hang the whole run
            assert "Traceback" not in process.said


def serving(*arguments, prelude=""):
    return listening(r"(http://\S+)/v1", "serve", *arguments, prelude=prelude)


def working():
    return listening(r"Serving .* on (\S+)\n", "worker", "--threads", 1)


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
