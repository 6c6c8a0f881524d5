"""Packs scripts/check-gpu, with llama.cpp's source and the Python packages, for a machine with no network."""

import argparse
import json
import sys
import tarfile
import tempfile
from pathlib import Path

from scripts.platforms import tools

_NAME = "localspec-gpu"
_MAX_BYTES = 64 * 2**20
_CHECKOUT = ("localspec", "scripts", "tests", "CMakeLists.txt", "pyproject.toml", "LICENSE")
_LLAMA_CPP = (
    "CMakeLists.txt",
    "LICENSE",
    "cmake",
    "common",
    "ggml",
    "include",
    "licenses",
    "scripts",
    "src",
    "tools",
    "ui",
    "vendor",
)


def _without_leftovers(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith(("__pycache__", "localspec_kernels.so")) else member


def main() -> None:
    parser = argparse.ArgumentParser(prog="check-gpu --bundle", description=__doc__)
    parser.add_argument("--python", default="3.12", metavar="VERSION", help="the other machine's")
    parser.add_argument("--system", default="x86_64-manylinux_2_31", help="as uv's --python-platform names it")
    parser.add_argument("--output", type=Path, default=tools.ROOT / "build" / f"{_NAME}.tar.gz")
    options = parser.parse_args()
    tools.WORK.mkdir(parents=True, exist_ok=True)
    llama_cpp = tools.binding_source() / "vendor/llama.cpp"
    with tempfile.TemporaryDirectory(dir=options.output.parent) as name:
        carried = Path(name, "carried")
        tools.install_dependencies(carried / "packages", options.system, options.python, ["hypothesis", "pytest"])
        (carried / "bundle.json").write_text(json.dumps({"python": options.python}))
        members = {f"carried/llama.cpp/{part}": llama_cpp / part for part in _LLAMA_CPP}
        members |= {"carried": carried, **{part: tools.ROOT / part for part in _CHECKOUT}}
        partial = Path(name, "bundle")
        with tarfile.open(partial, "w:gz", compresslevel=6) as bundle:
            for member, path in members.items():
                bundle.add(path, f"{_NAME}/{member}", filter=_without_leftovers)
        if (size := partial.stat().st_size) > _MAX_BYTES:
            sys.exit(f"The bundle would be {size / 2**20:.0f} MiB, which is over the limit of {_MAX_BYTES >> 20}.")
        partial.replace(options.output)
    print(f"Wrote {options.output} ({size / 2**20:.0f} MiB). Unpack it there, and run {_NAME}/scripts/check-gpu.")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"Error: {error}")
