"""Runs a statement in a new process, and kills that at a chosen line of localspec's own code."""

import os
import random
import signal
import subprocess
import sys

_CHILD = """
import os, signal, sys
{imports}
lines, last = 0, int(sys.argv[1])
def count(frame, event, _):
    global lines
    lines += event == "line"
    if lines == last:
        os.kill(os.getpid(), signal.SIGKILL)
    return count
sys.settrace(lambda frame, *_: count if os.path.basename(frame.f_code.co_filename) in {files!r} else None)
{statement}
print(lines)
"""


def kills(imports, statement, files, reset, times, env=()):
    """Yields after each kill. Half fall at random, and half among the last lines, where files get their names."""

    def run(last):
        reset()
        command = [sys.executable, "-c", _CHILD.format(imports=imports, statement=statement, files=files), str(last)]
        return subprocess.run(command, env=os.environ | dict(env), capture_output=True, text=True)

    whole = run(-1)
    assert whole.returncode == 0, whole.stderr
    total = int(whole.stdout.split()[-1])
    rng = random.Random(0)
    late = rng.sample(range(max(total - 60, 1), total), times // 2)
    killed = 0
    for last in [*late, *rng.sample(range(1, total), times // 2)]:
        killed += run(last).returncode == -signal.SIGKILL  # a download's loop does not always take as many turns
        yield
    assert killed >= times // 2
