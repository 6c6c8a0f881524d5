"""Builds two Linux wheels in dist/ that need no compiler and run on any CPU: localspec's, and llama-cpp-python's."""

import argparse
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from localspec.install import builds
from localspec.install.steps import say
from scripts.platforms import tools

_DIST = tools.ROOT / "dist"


def _build(source: Path, name: str, variables: Mapping[str, str]) -> None:
    say(f"Building {name}.")
    repairing = tools.pip_tool("auditwheel", "patchelf")
    kept = {"SKBUILD_BUILD_DIR": str(tools.WORK / f"wheel-{name}")}
    with tempfile.TemporaryDirectory() as folder:
        wheel = *tools.PIP, "wheel", "--verbose", "--no-deps", "--wheel-dir", folder, source
        tools.run(*wheel, variables={**variables, **kept})
        # It adds the libraries that only a compiler brings, such as OpenMP's, and tags the wheel with its glibc.
        repair = sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", _DIST, *Path(folder).glob("*.whl")
        tools.run(*repair, variables={"PYTHONPATH": str(repairing), "PATH": f"{repairing}/bin:{os.environ['PATH']}"})


def main() -> None:
    argparse.ArgumentParser(prog="build-wheels", description=__doc__).parse_args()
    if sys.platform != "linux":
        sys.exit("This is for Linux. Elsewhere, run cibuildwheel, and take the binding's own wheels.")
    tools.WORK.mkdir(parents=True, exist_ok=True)
    _build(tools.ROOT, "localspec", {"LOCALSPEC_ALL_KERNELS": "1"})
    # The binding would add its headers, and a second copy of its libraries.
    variables = {**builds.build_variables(builds.PORTABLE), "SKBUILD_WHEEL_EXCLUDE": "/include;/lib"}
    _build(tools.binding_source(), "llama-cpp-python", variables)
    print(*sorted(_DIST.glob("*.whl")), sep="\n")


if __name__ == "__main__":
    main()
