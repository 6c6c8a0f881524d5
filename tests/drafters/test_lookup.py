import numpy as np
import pytest

from localspec.drafters import suffix_index
from localspec.drafters.lookup import Lookup
from localspec.drafters.suffix_index import History, SuffixIndex


def candidate_after(text, history=None):
    candidate = Lookup(history).candidate(list(text.encode()), [])
    return candidate and chr(candidate.token)


def test_the_longest_match_wins_over_the_latest():
    assert candidate_after("the quick fox1 a slow fox2 the quick fox") == "1"


def test_no_match_gives_no_candidate():
    assert candidate_after("abcdef") is None


def test_a_longer_match_is_surer():
    short, long = (Lookup().candidate(list(text), []) for text in (b"abcdefghX h", b"abcdefghX abcdefgh"))
    assert short.token == long.token == ord("X")
    assert short.prior < long.prior


def test_a_copy_resumes_after_a_changed_token():
    source = [*range(10), 50, 60, 70, 80, 60, 71]
    subject = Lookup()
    text = list(source)
    for token in [*range(10), 99]:
        text.append(token)
        candidate = subject.candidate(text, [])
    assert candidate.token == 60
    assert subject.candidate(text, [60]).token == 70


def test_history_supplies_earlier_replies_but_never_their_ends():
    history = History()
    history.add(b"hello world")
    history.add(b"other")
    assert candidate_after("say hello w", history) == "o"
    assert candidate_after("say hello w") is None
    assert candidate_after("world", history) is None


def test_history_is_bounded(monkeypatch):
    monkeypatch.setattr(suffix_index, "_HISTORY_TOKENS", 100)
    history = History()
    for start in range(0, 5000, 50):
        history.add(range(start, start + 50))
    assert sum(len(index.tokens) for index in history.indexes) < 400
    assert Lookup(history).candidate([4960, 4961, 4962], []).token == 4963


def test_a_repetitive_text_does_not_lengthen_the_search():
    index = SuffixIndex()
    index.extend([7] * 5000)
    assert len(index.places([7] * 10)) == 8


@pytest.mark.parametrize("expected", "XY")
def test_the_targets_last_logits_choose_between_matches(expected):
    subject = Lookup()
    logits = np.zeros(256, np.float32)
    logits[ord(expected)] = 12
    subject.note_logits(logits)
    assert chr(subject.candidate(list(b"1aX 2aY 3a"), []).token) == expected
