import argparse
import sys
import tempfile
from pathlib import Path

from .installer import Installer
from .steps import Steps


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m localspec.install",
        description="Replace this environment's llama.cpp with the best build that computes correctly here.",
    )
    parser.add_argument("--cpu", action="store_true", help="leave the GPU unused")
    parser.add_argument("--rpc", action="store_true", help="take only a build that can use other machines")
    parser.add_argument("--source", action="store_true", help="compile it, with any flags in CMAKE_ARGS")
    options = parser.parse_args()
    steps = Steps(Path(tempfile.mkdtemp(prefix="localspec-"), "install.log"))
    Installer(sys.executable, steps).install(cpu_only=options.cpu, needs_rpc=options.rpc, compiles=options.source)
    steps.log.unlink()
    steps.log.parent.rmdir()


if __name__ == "__main__":
    main()
