"""Records a release. On its commit, run: .venv/bin/python -m tests.compatibility.record NAME"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from localspec.backend.placement import kernel_library
from localspec.kernels import choice
from tests.cli.test_repl import chatting
from tests.compatibility import outputs, routes, surface
from tests.support.processes import localspec
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny_models import write_model

RELEASES = Path(__file__).parent / "releases"


def record_store(release, folder):
    """The models are written again by the tests, so only their paths are kept."""
    home = Path(os.environ["LOCALSPEC_HOME"])
    target = write_model(folder / "tiny.gguf")
    draft = write_model(folder / "tiny-draft.gguf", noise=0.15)
    with stand_in_hub() as hub:
        hub.files["maker/tiny-GGUF/tiny-Q4_K_M.gguf"] = target.read_bytes()
        hub.files["bartowski/SmolLM2-135M-Instruct-GGUF/SmolLM2-135M-Instruct-Q8_0.gguf"] = target.read_bytes()
        for name in "maker/tiny-GGUF", "smollm2-135m":
            localspec("pull", name, env=hub.environment)
    _write(release / "models.txt", [path.relative_to(home).as_posix() for path in home.rglob("*.gguf")])
    _write(release / "json.txt", outputs.json_facts(target, draft))
    with chatting(folder, target, "--max-tokens", 8) as terminal:
        terminal.type("/system Sois brève.\r", "System message")
        terminal.type("Où est 龘?\r", "tokens/s")
        terminal.saved()
    choice._TIMED = ()  # as on a CPU whose kernels must win a timing
    choice.choose(kernel_library(), "auto")
    for path in folder / "chat.json", home / "history", home / "pairs.json", home / "kernel-timing.json":
        shutil.copy(path, release)


def _write(path, lines):
    path.write_text("".join(f"{line}\n" for line in sorted(lines)), encoding="utf-8")


def main(name):
    release = RELEASES / name
    release.mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["LOCALSPEC_HOME"] = str(folder / "home")
        _write(release / "python.txt", surface.python_facts())
        _write(release / "commands.txt", surface.command_facts())
        _write(release / "routes.txt", routes.route_facts(folder))
        _write(release / "sampling.txt", outputs.sampling_facts())
        record_store(release, folder)


if __name__ == "__main__":
    main(sys.argv[1])
