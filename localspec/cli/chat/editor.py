"""The line editor: its keys, its history, and the keyboard while a reply is written."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from localspec.cli.chat.attachments import dragged_paths
from localspec.cli.chat.completer import ChatCompleter
from localspec.system import files

_QUOTED = re.compile(r'(?:/(?:set\s+)?system\s+)?"""(.*)', re.DOTALL | re.IGNORECASE)


class _History(FileHistory):
    """A store that cannot be read or written must not end the chat."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self._path = files.home() / "history"
        self._is_wanted = is_wanted
        super().__init__(self._path)

    def load_history_strings(self) -> Iterator[str]:
        with suppress(OSError):
            yield from super().load_history_strings()

    def store_string(self, string: str) -> None:
        if self._is_wanted():
            with suppress(OSError, UnicodeError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch(0o600)
                super().store_string(string)


def line_editor(keeps_history: Callable[[], bool]) -> PromptSession[str]:
    is_typing = has_focus(DEFAULT_BUFFER)  # and not searching
    keys = KeyBindings()
    keys.add("escape", "enter")(_new_line)
    keys.add("enter", filter=is_typing & Condition(_is_in_quotes))(_new_line)
    keys.add("c-g", filter=is_typing)(_open_in_an_editor)
    keys.add(Keys.BracketedPaste, filter=is_typing)(_paste)
    return PromptSession(
        "> ",
        history=_History(keeps_history),
        key_bindings=keys,
        completer=ChatCompleter(),
        complete_while_typing=False,
        prompt_continuation="  ",
        tempfile_suffix=".md",
        output=create_output(sys.stderr),
    )


@contextmanager
def without_echo() -> Iterator[None]:
    """Keys that are typed during a reply would move the cursor under its redrawn lines. The next prompt gets them."""
    if sys.platform == "win32":  # its console echoes only while it is read
        yield
        return
    import termios

    before = termios.tcgetattr(sys.stdin)
    silent = [*before[:3], before[3] & ~termios.ECHO, *before[4:]]
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, silent)
        yield
    finally:
        with suppress(termios.error):  # the terminal is gone
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _is_in_quotes() -> bool:
    quoted = _QUOTED.fullmatch(get_app().current_buffer.text)
    return quoted is not None and '"""' not in quoted[1]


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def _open_in_an_editor(event: KeyPressEvent) -> None:
    event.current_buffer.open_in_editor()


def _paste(event: KeyPressEvent) -> None:
    """A terminal pastes the path of a file that is dragged in. In a message it gets its @, which can be deleted."""
    buffer = event.current_buffer
    text = event.data.replace("\r\n", "\n").replace("\r", "\n")
    before = buffer.document.text_before_cursor
    if not before.startswith("/") and not before.endswith("@") and (paths := dragged_paths(text)):
        marked = "".join(f"@{_quoted(str(path))} " for path in paths)
        text = marked if not before or before[-1].isspace() else f" {marked}"
    buffer.insert_text(text)


def _quoted(name: str) -> str:
    return "'" + name.replace("'", "'\\''") + "'" if re.search(r"\s|\W$", name) else name
