"""Whatever our own parsers are given, they give a result that can be used, or one of our errors."""

import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from localspec import LocalspecError
from localspec.chat.stops import StopScanner
from localspec.hub import catalog, names, reference
from localspec.measure.prompts import read_prompts
from tests.support.fuzzers import TARGETS, spoil

fuzzing = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize("name", TARGETS)
def test_a_quick_run_of_each_fuzzer(tmp_path, name):
    """scripts/fuzz.py makes long ones."""
    with TARGETS[name](tmp_path) as check:
        outcomes = Counter(check(random.Random(seed)) for seed in range(400))
    assert min(outcomes[True], outcomes[False]) > 20  # or the inputs are all too good, or all too bad


def spoiled(text):
    return st.randoms(use_true_random=False).map(lambda rng: spoil(rng, text))


NAMES = ["smollm2", "qwen3:8b", "org/repo:Q4_K_M", "~/m.gguf", "https://hf.co/org/repo/blob/main/a%2Fb.gguf?x=1#y"]


@fuzzing
@given(name=st.sampled_from(NAMES).flatmap(spoiled) | st.text())
@example(name="hf.co/org/repo/blob/%2e%2e/..%2F..%2Fm.gguf")
def test_a_model_name_leads_into_the_store_or_to_a_message(machine, monkeypatch, name):
    monkeypatch.setattr(names, "pull", lambda entry, **_: entry.path)
    monkeypatch.setattr(names, "pull_reference", lambda wanted, **_: catalog.repository_store() / wanted.repository)
    with suppress(LocalspecError):
        path = names.resolve(name)
        assert path.is_file() or catalog.store().resolve() in path.resolve().parents
    with suppress(LocalspecError):
        assert not (wanted := reference.parse(name)) or reference.choose(wanted, ["m-Q4_K_M.gguf"]) == ["m-Q4_K_M.gguf"]


@fuzzing
@given(pieces=st.lists(st.text(max_size=4)), data=st.data())
def test_no_stop_is_ever_sent_and_no_text_before_it_is_lost(pieces, data):
    text = "".join(pieces)
    inside = st.tuples(st.integers(0, len(text)), st.integers(1, 6)).map(lambda span: text[span[0] :][: span[1]])
    stops = data.draw(st.lists((inside | st.text(max_size=3)).filter(bool), max_size=4))
    scanner = StopScanner(stops)
    sent = ""
    for piece in pieces:
        sent += scanner.scan(piece)[0]
        if scanner.found:
            break
    assert not any(stop in sent for stop in stops)
    assert text.startswith(sent + scanner.found) if scanner.found else sent + scanner.held == text


@fuzzing
@given(
    text=st.sampled_from(['[{"prompt": "a", "kind": "b"}, "c"]', '{"turns": ["a"]}\n{"text": "b"}', 'a\n"b"']).flatmap(
        spoiled
    )
)
def test_a_prompt_list_gives_messages_or_is_refused(machine, text):
    Path("prompts").write_text(text, "utf-8")
    with suppress(LocalspecError):
        assert all(isinstance(prompt.messages[0]["content"], str) for prompt in read_prompts(Path("prompts")))
