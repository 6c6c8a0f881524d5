from hypothesis import given
from hypothesis import strategies as st

from localspec.chat.stops import StopScanner


def scanned(pieces, stops):
    scanner = StopScanner(stops)
    sent = ""
    for piece in pieces:
        text, stopped = scanner.scan(piece)
        sent += text
        if stopped:
            return sent, True
    return sent + scanner.held, False


@given(st.lists(st.text("ab", max_size=5)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_ends_before_the_first_complete_stop_however_it_is_cut(pieces, stops):
    text = "".join(pieces)
    expected = text, False
    for end in reversed(range(len(text) + 1)):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, ending))], True
    assert scanned(pieces, stops) == expected


def test_only_a_possible_start_is_held_back():
    scanner = StopScanner(["END"])
    assert scanner.scan("the EN") == ("the ", False)
    assert scanner.scan("VY") == ("ENVY", False)
