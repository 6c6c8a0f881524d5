import errno
import io

import pytest

from localspec import InvalidInputError, StorageError
from localspec.system import files

TEXT = "één\n\ntwee 🦜\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_reads_the_same_however_it_was_saved(encoding, line_end):
    raw = ("\ufeff" + TEXT.replace("\n", line_end)).encode(encoding)
    assert files.read_stream(io.BytesIO(raw), "notes") == TEXT


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ("één".encode("cp1252"), "notes is not UTF-8"),
        ("one".encode("utf-16-le"), "without a byte order mark"),
        (b"x" * (files.MAX_TEXT_BYTES + 1), "over the limit of 64 MiB"),
    ],
    ids=["legacy", "no mark", "huge"],
)
def test_ambiguous_or_huge_text_gets_a_message(raw, message):
    with pytest.raises(InvalidInputError, match=message):
        files.read_stream(io.BytesIO(raw), "notes")


@pytest.mark.parametrize(
    ("failure", "raised"), [(OSError(errno.ENOSPC, "No space"), StorageError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised):
    (tmp_path / "kept").write_text("old")
    with pytest.raises(raised), files.replacing(tmp_path / "kept") as partial:
        partial.write_text("half")
        raise failure
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "old"}
