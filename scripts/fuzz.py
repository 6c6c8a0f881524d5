#!/usr/bin/env python3
"""Fuzzes our own parsers for as long as you like. The tests make a quick run of the same fuzzers.

A failure prints its seed, and `--seed SEED --runs 1` repeats it.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.fuzzers import TARGETS


def fuzz(name: str, first_seed: int, runs: int | None, seconds: float) -> bool:
    good = 0
    count = 0
    with tempfile.TemporaryDirectory() as folder, TARGETS[name](Path(folder)) as check:
        deadline = time.monotonic() + seconds
        for seed in itertools.islice(itertools.count(first_seed), runs):
            try:
                good += check(random.Random(seed))
            except Exception:
                traceback.print_exc()
                print(f"{name}: FAILED at seed {seed}")
                return False
            count += 1
            if time.monotonic() > deadline:
                break
    print(f"{name}: {count:,} inputs from seed {first_seed}, {good:,} of them good, and no failure")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=float, default=600, help="for each target")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first one")
    parser.add_argument("--runs", type=int, help="stop after this many inputs")
    options = parser.parse_args()
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}")
    passed = [fuzz(name, options.seed, options.runs, options.seconds) for name in options.targets or TARGETS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
