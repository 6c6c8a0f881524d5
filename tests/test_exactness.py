"""Real models, through the whole engine, on our kernels."""

from unittest.mock import Mock

import pytest

from tests.conftest import ROOT
from tests.support.contexts import needs_kernels
from tests.support.engines import engine_of, record_batches
from tests.support.fakes import FLAT, steady_planner

pytestmark = needs_kernels

LONG_TEXT = (ROOT / "localspec/speculation/planner.py").read_text(encoding="utf-8")[:4800]
PROMPTS = {"short": "Explain how tides work.", "past 1,000 tokens": f"{LONG_TEXT}\n\nDescribe this code at length."}


@pytest.mark.parametrize("prompt", PROMPTS.values(), ids=PROMPTS)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 11}], ids=["greedy", "seeded"])
def test_every_draft_length_gives_the_plain_text(real_pair, prompt, sampling):
    assert real_pair.info.identical_to_plain
    plain = real_pair.chat(prompt, draft_tokens=0, max_tokens=64, **sampling)
    assert plain.timings.drafted == 0
    assert plain.usage.completion_tokens > 20
    assert plain.usage.prompt_tokens > 1000 or prompt == PROMPTS["short"]
    for length in 1, 4, 9, "auto":
        reply = real_pair.chat(prompt, draft_tokens=length, max_tokens=64, **sampling)
        assert reply.text == plain.text
        assert length == "auto" or 0 < reply.timings.accepted < reply.timings.drafted


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 11}], ids=["greedy", "seeded"])
def test_siblings_give_the_plain_text_and_need_no_second_pass(real_pair, sampling, monkeypatch):
    engine = engine_of(real_pair)
    plain = real_pair.chat(PROMPTS["short"], draft_tokens=0, max_tokens=96, **sampling)
    monkeypatch.setattr(engine, "planner", steady_planner(FLAT))
    monkeypatch.setattr(engine.target, "commit", Mock(wraps=engine.target.commit))
    batches = record_batches(engine.target, monkeypatch)
    assert real_pair.chat(PROMPTS["short"], max_tokens=96, **sampling).text == plain.text
    paths = [call.args[1] for call in engine.target.commit.call_args_list]
    assert any(path != list(range(len(path))) for path in paths)
    assert {len(chunk.tokens) for (chunk,) in batches} == {1}


def test_a_second_turn_prefills_only_what_is_new_and_equals_a_fresh_run(real_pair):
    messages = [{"role": "user", "content": "Name three rivers."}]
    first = real_pair.chat(messages, max_tokens=30)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And one more?"}]
    cached = real_pair.chat(messages, max_tokens=30)
    assert cached.usage.cached_tokens >= first.usage.prompt_tokens + first.usage.completion_tokens - 1
    real_pair.complete("Something else", max_tokens=1)
    fresh = real_pair.chat(messages, max_tokens=30)
    assert (fresh.usage.cached_tokens, fresh.text) == (0, cached.text)
