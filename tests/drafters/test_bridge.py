"""When a bridged draft model is called, and what it proposes. tests/test_field_cases.py has real tokenizers."""

from localspec.drafters.bridge import BridgedDrafter
from tests.support.fakes import (
    FLAT,
    LETTERS,
    FakeBackend,
    LetterTokenizer,
    fake_engine,
    hashed_logits,
    run,
    steady_planner,
)


class CountingTokenizer(LetterTokenizer):
    pieces = tuple(letter.encode() for letter in LETTERS)
    calls = 0

    def tokenize(self, text, is_prompt=True):
        self.calls += 1
        return super().tokenize(text, is_prompt)


class ReversedTokenizer(LetterTokenizer):
    pieces = CountingTokenizer.pieces[::-1]

    def tokenize(self, text, is_prompt=True):
        return [self.pieces.index(letter.encode()) for letter in text]


def bridged_reply(prompt, max_tokens, draft_share):
    """The draft model is the target's twin, and its pass costs that share of the target's."""
    tokenizer, draft = CountingTokenizer(), FakeBackend()
    drafters = [BridgedDrafter(draft, tokenizer, tokenizer)]
    engine = fake_engine(lookup=False, more_drafters=drafters, planner=steady_planner(draft_share=draft_share))
    settings = {"temperature": 0, "max_tokens": max_tokens}
    reply = run(engine, prompt, **settings)
    assert reply.tokens == run(fake_engine(), prompt, draft_tokens=0, **settings).tokens
    return reply, tokenizer.calls, draft.widths


def test_a_model_that_is_too_slow_costs_no_translating():
    _, calls, widths = bridged_reply("abcabd", 60, draft_share=2)
    assert widths == []
    assert calls <= 2


def test_a_model_that_pays_reads_a_long_prompt_and_drafts():
    reply, _, widths = bridged_reply("abcabd" * 10, 100, draft_share=0.05)
    assert widths[:3] == [16, 16, 16]
    assert reply.timings.accepted > 50


def test_a_long_prompt_is_not_read_for_a_short_reply():
    assert bridged_reply("abcabd" * 30, 4, draft_share=0.2)[2] == []
    assert bridged_reply("ab", 4, draft_share=0.2)[2] != []


def drafted_with_a_bias(corrects, branches):
    """The draft model has the letters in reverse order, and always overrates one."""

    def target_logits(cache):
        return hashed_logits(cache) / 2

    def draft_logits(cache):
        logits = target_logits([len(LETTERS) - 1 - token for token in cache])
        logits[2] += 2
        return logits[::-1].copy()

    bridge = BridgedDrafter(FakeBackend(draft_logits), ReversedTokenizer(), CountingTokenizer())
    bridge.correction_weight *= corrects
    target = FakeBackend(target_logits, branches=branches)
    engine = fake_engine(target, lookup=False, more_drafters=[bridge], planner=steady_planner(FLAT))
    reply = run(engine, "abc", temperature=0, max_tokens=180)
    plain = run(fake_engine(FakeBackend(target_logits)), "abc", temperature=0, max_tokens=180, draft_tokens=0)
    assert reply.tokens == plain.tokens
    return reply.timings.accepted


def test_the_targets_logits_correct_it():
    assert drafted_with_a_bias(True, 0) > 1.1 * drafted_with_a_bias(False, 0)


def test_its_next_best_tokens_are_sent_as_siblings():
    assert drafted_with_a_bias(False, 4) > 1.3 * drafted_with_a_bias(False, 0)
