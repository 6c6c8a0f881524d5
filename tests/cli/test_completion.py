import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import COMMAND, localspec


@pytest.fixture
def offered(machine, tmp_path):
    if os.name == "nt" or not shutil.which("bash"):
        pytest.skip("needs bash")
    (program := tmp_path / "localspec").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    program.chmod(0o755)

    def complete(*words):
        line = f"COMP_WORDS=(localspec {shlex.join(words)}); COMP_CWORD={len(words)}"
        script = (
            f'eval "$(localspec completion bash)"; {line}; _localspec_completion localspec; echo "${{COMPREPLY[@]}}"'
        )
        environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True).stdout.split()

    return complete


def test_bash_completes_commands_options_and_models(offered):
    for name in "smooth", "smo; touch owned":
        Path("models", f"{name}.gguf").touch()
    assert offered("se") == ["serve"]
    assert offered("chat", "--ctx") == ["--ctx-size"]
    assert offered("chat", "--cache-type", "q") == ["q8_0"]
    assert offered("chat", "--draft", "non") == ["none"]
    assert [name for name in offered("chat", "smo") if not name.startswith("smol")] == ["smooth"]


@pytest.mark.parametrize(("shell", "sign"), [("zsh", "#compdef localspec"), ("fish", "--command localspec")])
def test_other_shells_get_their_scripts(shell, sign):
    assert sign in localspec("completion", shell).stdout
