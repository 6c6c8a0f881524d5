"""Runs the commands of an installation, with their output in a log and their progress on stderr."""

import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

_PROGRESS_SECONDS = 20
_LOG_LINES_SHOWN = 25
# Ninja counts its steps, and Make gives a percentage.
_PROGRESS = re.compile(r"^\s*\[ *(\d+)(?:/(\d+)|%)\]", re.MULTILINE)


class Steps:
    def __init__(self, log: Path) -> None:
        self.log = log
        # The last command's.
        self.output = ""
        self.exit_code = 0
        self._mode = "wb"

    def run(
        self, command: Sequence[str], variables: Mapping[str, str] | None = None, max_seconds: float = math.inf
    ) -> bool:
        """Says whether it worked."""
        environment = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 1), **os.environ, **(variables or {})}
        started_at = time.monotonic()
        try:
            self.log.parent.mkdir(exist_ok=True)
            with self.log.open(self._mode) as log:
                self._mode = "ab"
                start = log.tell()
                with subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                ) as process:
                    while not _ends_soon(process):
                        seconds = time.monotonic() - started_at
                        say(f"  {_progress(self._read(start))}, {seconds / 60:.1f} minutes so far")
                        if seconds > max_seconds:
                            process.kill()
            self.output = self._read(start)
        except KeyboardInterrupt:
            sys.exit("Set-up was interrupted. Run the command again to start it over.")
        except OSError as error:
            sys.exit(f"Set-up failed: {error}. Check that {self.log.parent} is writable and its disk is not full.")
        self.exit_code = process.returncode
        return not self.exit_code

    def require(self, command: Sequence[str], check: str, variables: Mapping[str, str] | None = None) -> None:
        if not self.run(command, variables):
            self.fail(check)

    def fail(self, check: str) -> NoReturn:
        say("\n".join(self.output.splitlines()[-_LOG_LINES_SHOWN:]))
        sys.exit(f"Set-up failed. Check {check}; the whole log is {self.log}.")

    def _read(self, start: int) -> str:
        return self.log.read_bytes()[start:].decode(errors="replace")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _ends_soon(process: "subprocess.Popen[bytes]") -> bool:
    try:
        process.wait(_PROGRESS_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True


def _progress(output: str) -> str:
    if not (counts := _PROGRESS.findall(output)):
        return "still working"
    done, total = counts[-1]
    return f"{100 * int(done) // int(total or 100)}% compiled"
