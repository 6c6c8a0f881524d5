import io

import pytest
from rich.console import Console

from localspec.cli.chat import markdown_stream
from localspec.cli.chat.markdown_stream import MarkdownStream

REPLY = """# Title

Some **bold** text with List<T>, long enough to be wrapped over more than one line of a narrow terminal.

1. one
2. two

   - inner

```python
def f():

    return 1
```

| a | b |
|---|---|
| 1 | a much wider cell |

> quoted

The end.
"""


def printed(pieces, monkeypatch):
    """What stays on the screen. A console that is no terminal is not sent the lines that get redrawn."""
    monkeypatch.setattr(markdown_stream, "_REDRAW_SECONDS", 0)
    monkeypatch.setattr(markdown_stream, "_DRAWING_SHARE", 1e9)
    screen = io.StringIO()
    stream = MarkdownStream(Console(file=screen, width=40, height=20, force_terminal=False))
    for piece in pieces:
        stream.write(piece)
    stream.close()
    return [line.rstrip() for line in screen.getvalue().strip("\n").splitlines()]


@pytest.mark.parametrize("size", [1, 7, 50])
def test_streaming_leaves_what_rendering_at_once_would(size, monkeypatch):
    text = REPLY * 2
    lines = printed([text[at : at + size] for at in range(0, len(text), size)], monkeypatch)
    assert lines == printed([text], monkeypatch)
    assert "Some bold text with List<T>, long enough" in lines


def test_a_reply_cannot_control_the_terminal(monkeypatch):
    assert printed(["a\x1b[2Jb\x07 &#27;[2J \x9b"], monkeypatch) in (["a[2Jb [2J"], ["a[2Jb \ufffd[2J"])
