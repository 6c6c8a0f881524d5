"""Runs the real command."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "localspec"]
DEADLINE = 120


def localspec(*arguments, stdin=b"", env=None, **options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        env={**os.environ, **(env or {})},
        timeout=600,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
    )
    result.stdout, result.stderr = (result.stdout or b"").decode(), result.stderr.decode()
    assert "Traceback" not in result.stderr
    return result


@contextmanager
def serving(*arguments):
    """Yields the process, with its `url`."""
    command = [*COMMAND, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"(http://\S+)/v1", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            process.url = found[1]
            yield process
        finally:
            process.terminate()
            assert "Traceback" not in process.communicate(timeout=DEADLINE)[1]


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
