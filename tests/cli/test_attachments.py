import shlex
from pathlib import Path

import pytest

from localspec import InvalidInputError
from localspec.cli.chat.attachments import dragged_paths, named_files, question_of, read_attachment, typed_paths
from tests.cli.test_conversation import PICTURE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "a.md").write_text("\n \n  é\n```\ncode\n```\n\n", encoding, newline="\r\n")
    question = question_of("Why?", [read_attachment(tmp_path / "a.md")])
    assert question == {"role": "user", "content": "a.md:\n````\n  é\n```\ncode\n```\n````\n\nWhy?"}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.pdf", b"%PDF\xe2\xe3", "Only plain text and images"),
        ("a.txt", b" \n", "is empty"),
        ("a.PNG", b"text", "is not a PNG"),
        ("a.heic", b"\0\0\0\x18ftypheic", "Convert it"),
    ],
)
def test_a_file_that_cannot_be_attached(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidInputError, match=message):
        read_attachment(tmp_path / name)


@pytest.mark.parametrize(
    "written",
    [
        lambda path: shlex.quote(str(path)).replace("'\"'\"'", "'\\''"),
        lambda path: shlex.quote(str(path)),
        lambda path: f'"{path}"',
        lambda path: "".join(f"\\{each}" if each in " '()" else each for each in str(path)),
        Path.as_uri,
    ],
    ids=["GNOME", "shlex", "Windows", "macOS", "URL"],
)
def test_a_path_as_each_terminal_drops_it(tmp_path, written):
    path = tmp_path / "Zoë's cat (1).GIF"
    path.write_bytes(PICTURE)
    assert dragged_paths(f"{written(path)} {written(path)} ") == [path, path]
    assert named_files(f"What's in {written(path)}?", images=True, marked=False) == ("What's in ?", [path])


def test_only_marked_text_files_that_exist_are_taken_from_a_message(machine):
    Path("my notes.txt").write_text("a")
    Path("b.txt").write_text("b")
    text = r"Ask @ann of b.txt, a@b.txt and @my\ notes.txt. @models absent.png"
    taken = text.replace(r"@my\ ", "my "), [Path("my notes.txt")]
    assert named_files(text, images=True, marked=True) == taken
    assert named_files(text, images=True, marked=False) == (text, [])
    assert typed_paths("my notes.txt") == [Path("my notes.txt")]
    assert typed_paths("'my notes.txt' b.txt") == [Path("my notes.txt"), Path("b.txt")]
    assert dragged_paths("b.txt") == dragged_paths("~a\0") == dragged_paths("/" + "a" * 9000) == []
