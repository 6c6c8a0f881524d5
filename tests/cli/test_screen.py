"""What stays on a real terminal's screen, as tmux has it."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

from tests.support import agent
from tests.support.processes import COMMAND, wait_until
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")

THOUGHTS = [f"Thought {number} takes up a part of a line. " + "\n\n" * (number % 7 == 6) for number in range(40)]
ANSWER = [f"Answer {number} does too. " for number in range(30)]
# The engine gives one event for each line on this pipe, so that the screen can be seen in the middle of a reply.
PACED = """
import sys
from localspec.cli.chat import markdown_stream, model
from localspec.cli.main import main

def paced(*arguments, reply_to=model.ChatModel.reply_to, **options):
    for event in reply_to(*arguments, **options):
        pace.readline()
        yield event

pace = open(sys.argv.pop())
model.ChatModel.reply_to = paced
markdown_stream._REDRAW_SECONDS, markdown_stream._DRAWING_SHARE = 0, 1e9
main()
"""


class Screen:
    def __init__(self, socket):
        self._socket = socket

    def tmux(self, *words):
        environment = os.environ | {"NO_COLOR": "", "TMUX": ""}
        command = ["tmux", "-u", "-S", self._socket, "-f", os.devnull, *map(str, words)]
        return subprocess.run(command, capture_output=True, check=True, env=environment, encoding="utf-8").stdout

    def words(self, dim=None):
        """With the lines that have scrolled away. `dim` picks those that are, or are not."""
        kept = []
        is_dim = False
        for at, piece in enumerate(re.split(r"\x1b\[([\d;]*)m", self.tmux("capture-pane", "-peJS", "-"))):
            if at % 2:
                for code in piece.split(";"):
                    is_dim = {"0": False, "": False, "22": False, "2": True}.get(code, is_dim)
            elif dim in (None, is_dim):
                kept.append(piece)
        return " ".join("".join(kept).split())

    def shows(self, text):
        wait_until(lambda: text in self.words())


@contextmanager
def chatting(folder, *flags):
    """Yields the screen, and a function that lets that many events through."""
    model = write_model(folder / "m.gguf", template=agent.TEMPLATE, script=["<think>", *THOUGHTS, "</think>", *ANSWER])
    os.mkfifo(folder / "pace")
    with tempfile.TemporaryDirectory() as short, (folder / "pace").open("r+b", 0) as pace:  # a socket's path is limited
        screen = Screen(f"{short}/tmux")
        command = COMMAND[0], "-c", PACED, "chat", model, "--threads", 1, *flags, folder / "pace"
        screen.tmux("new-session", "-d", "-x", 60, "-y", 12, "-c", folder, *command)
        try:
            screen.shows("or /help. >")
            yield screen, lambda count: pace.write(b"\n" * count)
        finally:
            screen.tmux("kill-server")


def joined(pieces):
    return " ".join("".join(pieces).split())


@pytest.mark.parametrize("flags", [[], ["--show-drafts"]])
def test_the_thinking_stays_dimmed_above_the_answer_whatever_is_typed_meanwhile(tmp_path, flags):
    with chatting(tmp_path, *flags) as (screen, let_through):
        screen.tmux("send-keys", "hi", "Enter")
        let_through(20)
        screen.shows("Thought 18")
        screen.tmux("send-keys", "/think", "Enter")
        let_through(100)
        screen.shows("Thinking is on.")
        assert f"> hi {joined(THOUGHTS)} {joined(ANSWER)} 73 tokens" in screen.words()
        assert joined(THOUGHTS) in screen.words(dim=True)
        assert joined(ANSWER) in screen.words(dim=False)


def test_ctrl_c_in_the_thinking_says_what_became_of_the_turn(tmp_path):
    with chatting(tmp_path) as (screen, let_through):
        screen.tmux("send-keys", "hi", "Enter")
        let_through(5)
        screen.shows("Thought 4")
        screen.tmux("send-keys", "C-c")
        screen.shows("Your message stays in the conversation")
        assert f"> hi {joined(THOUGHTS[:5])} Stopped. There is no answer" in screen.words()
        let_through(100)
        screen.tmux("send-keys", "/ret", "Tab")
        screen.shows("> /retry")
        screen.tmux("send-keys", "Enter")
        screen.shows(joined(ANSWER))
