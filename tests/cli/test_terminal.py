"""What reaches a real terminal."""

import os
import re

import pytest

from tests.support import agent
from tests.support.processes import COMMAND, DEADLINE
from tests.support.tiny_models import write_model

pexpect = pytest.importorskip("pexpect")

ATTACKS = ["\x1b]0;title\x07", "\x1b]52;c;ZXZpbA==\x07", "\x9b2J", "\x1b", "[2J", "&#27;[2J", "\x1bP+q\x1b\\"]


def shown(*arguments, columns=80, **variables):
    environment = os.environ | {"TERM": "xterm-256color", "NO_COLOR": ""} | variables
    options = {"env": environment, "encoding": "utf-8", "dimensions": (24, columns)}
    with pexpect.spawn(COMMAND[0], [*COMMAND[1:], *map(str, arguments)], DEADLINE, **options) as process:
        return process.read()


@pytest.mark.parametrize("flags", [[], ["--show-drafts"], ["--json"]])
def test_a_model_cannot_control_the_terminal(tmp_path, flags):
    script = ["<think>", f"thought{''.join(ATTACKS)}", "</think>", "start", *ATTACKS, "end"]
    path = write_model(tmp_path / f"m{ATTACKS[0]}.gguf", template=agent.TEMPLATE, script=script)
    text = shown("chat", path, "-p", "hi", *flags)
    assert all(word in text for word in ("thought", "start", "end"))
    assert not re.search(r"\x1b[]P]|\x1b\[2J|\x9b|\x07", text)


def test_no_color_and_a_narrow_window(tmp_path):
    path = write_model(tmp_path / "m.gguf", script=["# Title\n\n", "Use `code` " + "and words " * 9, "\n\n1. one"])
    colour = r"\x1b\[(?:\d+;)*(?:3\d|4\d|9\d)[;\d]*m"
    assert re.search(colour, shown("chat", path, "-p", "hi"))
    text = shown("chat", path, "-p", "hi", columns=24, NO_COLOR="1")
    assert not re.search(colour, text)
    lines = re.split(r"[\r\n]", re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", text))
    assert 0 < max(len(line) for line in lines if "words" in line) <= 24


def test_a_long_wait_shows_its_seconds():
    waits = "import sys; from localspec.system.terminal import waiting\nwith waiting('Loading'): sys.stdin.readline()"
    with pexpect.spawn(COMMAND[0], ["-c", waits], DEADLINE, encoding="utf-8") as process:
        process.expect(r"Loading\.\.\. \d+ s")
        process.sendline()
        process.expect(pexpect.EOF)
