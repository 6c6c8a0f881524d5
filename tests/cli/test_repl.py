"""The conversation, in a real terminal."""

import json
import os
import shlex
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
    options = {"cwd": folder, "env": environment, "encoding": "utf-8", "dimensions": (40, 250)}
    with pexpect.spawn(COMMAND[0], arguments, DEADLINE, **options) as process:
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


def test_triple_quotes_hold_several_lines(tiny, tmp_path):
    with chatting(tmp_path, tiny, "--max-tokens", 3) as terminal:
        terminal.type('/set system """Be\rkind."""\r', "System message: Be")
        terminal.type('"""\r/one\r\r  two\r"""\r', "tokens/s")
        assert [message["content"] for message in terminal.saved()[:2]] == ["Be\nkind.", "/one\n\n  two"]


def test_a_file_dragged_into_a_message_is_attached_and_a_typed_path_is_not(tiny, tmp_path):
    path = tmp_path / "Zoë's notes.txt"
    path.write_text("secret")
    with chatting(tmp_path, tiny, "--max-tokens", 3) as terminal:
        terminal.type(f"Read\x1b[200~{shlex.quote(str(path))} \x1b[201~aloud\r", "tokens/s")
        terminal.type(f"Where is {shlex.quote(str(path))}\r", "tokens/s")
        first, second = said(terminal.saved(), "user")
    assert first == f"{path.name}:\n```\nsecret\n```\n\nRead {path.name} aloud"
    assert "secret" not in second


def test_nothing_is_stored_unasked_and_the_history_can_be_stopped(tiny, tmp_path):
    with chatting(tmp_path, tiny, "--max-tokens", 3) as terminal:
        terminal.type("public\r", "tokens/s")
        terminal.type("/set nohistory\r", "not stored")
        terminal.type("private\r", "tokens/s")
    stored = {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert [name for name, data in stored.items() if b"public" in data] == ["history"]
    assert [name for name, data in stored.items() if b"private" in data] == []


def test_a_bare_save_keeps_the_chat_for_continue(tiny, tmp_path):
    with chatting(tmp_path, tiny, "--max-tokens", 3) as terminal:
        terminal.type("one\r", "tokens/s")
        terminal.type("/save\r", "localspec chat --continue")
        terminal.type("two\r", "tokens/s")
    with chatting(tmp_path, "--continue") as terminal:
        terminal.process.expect_exact("> two")
        terminal.process.expect_exact("Going on with the 4 messages")
        terminal.type("/clear\r", "The earlier conversation stays in")
        terminal.type("/set max_tokens 3\r", "is 3")
        terminal.type("three\r", "tokens/s")
    chats = [json.loads(path.read_text())["messages"] for path in (tmp_path / "home/chats").iterdir()]
    assert sorted(said(messages, "user") for messages in chats) == [["one", "two"], ["three"]]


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
