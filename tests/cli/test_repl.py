"""The conversation, in a real terminal."""

import json
import os
from contextlib import contextmanager

import pytest

from tests.support.processes import COMMAND, DEADLINE

pexpect = pytest.importorskip("pexpect")


class Terminal:
    def __init__(self, process, folder):
        self.process = process
        self._folder = folder

    def type(self, keys, until):
        self.process.expect_exact("\x1b[?2004h")  # the line editor is listening
        self.process.send(keys)
        self.process.expect_exact(until)
        return self.process.before

    def saved(self):
        self.type("/save chat.json\r", "Saved ")
        return json.loads((self._folder / "chat.json").read_text())["messages"]


@contextmanager
def chatting(folder, *arguments):
    environment = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "LOCALSPEC_HOME": str(folder / "home")}
    arguments = [*COMMAND[1:], "chat", "--temperature", "0", *map(str, arguments)]
    with pexpect.spawn(COMMAND[0], arguments, DEADLINE, cwd=folder, env=environment, encoding="utf-8") as process:
        terminal = Terminal(process, folder)
        yield terminal
        process.expect_exact("\x1b[?2004h")
        process.sendeof()
        assert "Traceback" not in process.read()
        assert process.wait() == 0


def said(messages, role):
    return [message["content"] for message in messages if message["role"] == role]


def test_commands(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with chatting(tmp_path, tiny, "--max-tokens", 30) as terminal:
        assert "/load FILE" in terminal.type("/help\r", "Ctrl-C stops a reply")
        terminal.type("/system Be kind.\r", "System message: Be kind.")
        terminal.type("hello\r", "tokens/s")
        first = terminal.saved()
        assert [message["role"] for message in first] == ["system", "user", "assistant"]
        terminal.type("/clear\r", "cleared")
        terminal.type("/LOAD 'chat.json'\r", "Loaded 2 messages")
        terminal.type("/load notes.txt\r", "notes.txt is not a chat")
        terminal.type("/save notes.txt\r", "exists and is not a saved chat")
        terminal.type("/save absent/chat.json\r", "Cannot write absent/chat.json")
        terminal.type("/svae\r", "no command /svae")
        assert terminal.saved() == first
        terminal.type("/clear\r", "cleared")
        assert terminal.saved() == first[:1]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_editing_pasting_and_history_between_runs(tiny, tmp_path):
    with chatting(tmp_path, tiny, "--max-tokens", 30) as terminal:
        terminal.type("world\x01hello \r", "tokens/s")
        terminal.type("\x1b[200~one\r\ntwo\x1b[201~\r", "tokens/s")
        assert said(terminal.saved(), "user") == ["hello world", "one\ntwo"]
    with chatting(tmp_path, tiny, "--max-tokens", 30) as terminal:
        terminal.type("", ">")
        terminal.process.send("\x12hello")  # Ctrl-R searches
        terminal.process.expect_exact("world")
        terminal.process.send("\r\r")
        terminal.process.expect_exact("tokens/s")
        assert said(terminal.saved(), "user") == ["hello world"]


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(smol_135m, tmp_path):
    never_ending = ("--logit-bias", "2=-100", "--logit-bias", "0=-100")
    with chatting(tmp_path, smol_135m, *never_ending) as terminal:
        terminal.type("What is the capital of France?\r", "Paris")
        terminal.process.sendintr()
        terminal.process.expect_exact("Stopped.")
        assert "Paris" in said(terminal.saved(), "assistant")[0]
        terminal.type("What is the capital of Italy?\r", "Rome")
        terminal.process.sendintr()
        terminal.process.expect_exact("Stopped.")
        assert len(terminal.saved()) == 4


def test_the_oldest_turns_go_with_a_notice(tiny, tmp_path):
    with chatting(tmp_path, tiny, "--ctx-size", 256, "--max-tokens", 10) as terminal:
        terminal.type("x" * 100 + "\r", "tokens/s")
        assert "no longer sees the oldest 2 messages" in terminal.type("y" * 100 + "\r", "tokens/s")
        terminal.type("z" * 300 + "\r", "the context holds 256")
        assert said(terminal.saved(), "user") == ["x" * 100, "y" * 100]
