"""Faults that other engines have had with speculation. The server's own are in server/test_lifecycle.py.

A model that drafts for itself has every draft accepted, which puts ends, stops and limits inside a run.
"""

import json
from collections import Counter

import jsonschema
import numpy as np
import pytest

import localspec
from localspec.data.messages import as_messages
from localspec.data.options import LoadOptions
from localspec.data.request import Request, Settings
from tests.support.contexts import all_logits, needs_kernels, open_context
from tests.support.engines import draft_model_of, engine_of, record_batches
from tests.support.tiny_models import BOS, TEMPLATE, write_model

pytestmark = needs_kernels

PROMPTS = [f"Prompt {number}: {'ab ' * number}" for number in range(20)]
TEST_OPTIONS = {"gpu_layers": 0, "temperature": 0, "lookup_history": False}


def load(target, draft, **options):
    return localspec.load(target, draft=draft, **{**TEST_OPTIONS, **options})


def outcome(reply):
    return reply.text, reply.finish_reason, reply.usage.completion_tokens


def is_mixed(*replies):
    return 0 < sum(reply.timings.accepted for reply in replies) < sum(reply.timings.drafted for reply in replies)


def like_plain(write, prompt, length, **options):
    reply = write(prompt, draft_tokens=length, **options)
    assert outcome(reply) == outcome(write(prompt, draft_tokens=0, **options))
    return reply


@pytest.fixture(scope="module")
def pair(tiny, tiny_draft):
    with load(tiny, tiny_draft) as model:
        yield model


@pytest.fixture(scope="module")
def self_drafting(smol_135m):
    with load(smol_135m, smol_135m, ctx_size=512, lookup=False) as model:
        yield model


@pytest.mark.parametrize("weights", ["f32", "f16", "q4_0", "q4_K"])
def test_01_greedy_text_equals_plain(tmp_path, tiny_draft, weights):
    with load(write_model(tmp_path / "m.gguf", weights=weights), tiny_draft) as model:
        for length in 1, 4, 8:
            assert is_mixed(*(like_plain(model.complete, prompt, length, max_tokens=20) for prompt in PROMPTS))


# Rounding between batch widths moves this model's logits by a few tenths. A wrong cache moves them by several units.
MAX_MARGIN = 0.75


def worst_margin(model, path):
    """How far below the best the model rates any drafted reply's token, when it runs one token at a time."""
    margins = []
    with open_context(path, "off") as context:
        for number, length in enumerate([1, 4, 8] * 7):
            prompt = f"Story {number}. Once upon a time"
            start = engine_of(model).prompter.tokenize(prompt)
            reply = written_tokens(model, prompt, draft_tokens=length, max_tokens=24)
            logits = all_logits(context, start + reply[:-1], 1)[len(start) - 1 :]
            margins.append((logits.max(1) - logits[np.arange(len(reply)), reply]).max())
    return max(margins)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_01_on_stock_kernels_text_forks_only_where_rounding_can_decide(smol_135m, monkeypatch, is_faulty):
    with load(smol_135m, smol_135m, kernel="off", ctx_size=256, lookup=False) as model:
        assert not model.info.identical_to_plain
        target = engine_of(model).target
        forward = target.forward

        def with_one_wrong_cell(chunks):
            (chunk,) = chunks
            return forward([chunk._replace(draft=[*chunk.draft[:-1], 300])] if len(chunk.draft) == 4 else chunks)

        if is_faulty:
            monkeypatch.setattr(target, "forward", with_one_wrong_cell)
        assert (worst_margin(model, smol_135m) > MAX_MARGIN) == is_faulty


def written_tokens(model, prompt, **options):
    return list(model.complete(prompt, **options).tokens)


@pytest.mark.parametrize("accept", ["exact", "rejection"])
def test_02_frequencies_match_plain(pair, accept):
    options = {"temperature": 1, "top_k": 3, "top_p": 1, "min_p": 0, "max_tokens": 3}
    plain = [written_tokens(pair, "ab", draft_tokens=0, seed=1000 + seed, **options) for seed in range(500)]
    drafted = [written_tokens(pair, "ab", draft_tokens=2, seed=seed, accept=accept, **options) for seed in range(500)]
    for position in range(3):
        first, second = (Counter(tokens[position] for tokens in runs) for runs in (plain, drafted))
        cells = len(first | second)
        chi_squared = sum((first[token] - second[token]) ** 2 / count for token, count in (first + second).items())
        assert cells >= 3
        assert chi_squared < cells + 5 * (2 * cells) ** 0.5


def test_03_drafting_from_a_poor_match_all_but_stops(tiny, tmp_path, monkeypatch):
    with load(tiny, write_model(tmp_path / "stranger.gguf", seed=5)) as model:
        passes = record_batches(draft_model_of(engine_of(model)).cache, monkeypatch)
        reply = model.complete("ab", temperature=1.5, seed=1, max_tokens=600)
    assert reply.usage.completion_tokens == 600
    assert len(passes) < 60


def test_04_a_named_draft_is_used_or_refused_with_a_reason(smol_360m, smol_135m, tmp_path):
    # Without lookup, whatever is drafted came from the model. The timings decide when the planner first tries it.
    with localspec.load(smol_360m, draft=smol_135m, lookup=False) as model:
        assert model.info.draft_path == smol_135m
        replies = (model.complete("1, 2, 3, 4, 5, 6, 7,", temperature=0, max_tokens=40) for _ in range(100))
        assert any(reply.timings.drafted for reply in replies)
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    with pytest.raises(localspec.ModelError, match=r"broken\.gguf is truncated"):
        localspec.load(smol_360m, draft=tmp_path / "broken.gguf")


@pytest.mark.parametrize("text", ["the cat sat on the mat. ", "déjà vu à côté, ", "你好世界。", "🌍🌍"])
def test_05_another_tokenizer_is_bridged_through_text(smol_135m, distilgpt2, text):
    with load(smol_135m, distilgpt2, lookup=False, ctx_size=1024) as model:
        assert model.info.is_bridged
        repeated = like_plain(model.complete, (text * 12).strip(), 4, max_tokens=40)
        assert repeated.text.count(text.strip()) >= 2
        assert repeated.timings.accepted >= 20
        options = {"temperature": 1, "seed": 1, "max_tokens": 60}
        assert is_mixed(repeated, like_plain(model.complete, f"{text} Translated, this means:", 4, **options))


def test_05_bridging_survives_bytes_that_are_not_text(tiny, tmp_path):
    other = write_model(tmp_path / "other.gguf", noise=0.15, words=("▁x", "▁y", "xy"), context=256)
    with load(tiny, other, lookup=False) as model:
        assert model.info.is_bridged
        assert is_mixed(like_plain(model.complete, "ab a b", 3, max_tokens=400))


def test_06_special_tokens_may_differ(tiny, tmp_path):
    with load(tiny, write_model(tmp_path / "m.gguf", words=("▁a",), padding=2)) as model:
        assert not model.info.is_bridged


@pytest.mark.parametrize("other", [{"padding": 128}, {"architecture": "qwen3"}], ids=["padded", "architecture"])
@pytest.mark.parametrize("is_target", [True, False])
def test_06_the_same_tokens_make_a_pair(tiny, tmp_path, other, is_target):
    models = write_model(tmp_path / "m.gguf", **other), tiny
    with load(*(models if is_target else reversed(models))) as model:
        assert like_plain(model.complete, "ab", 4, temperature=2, seed=1, max_tokens=100).timings.drafted > 0


def test_07_text_ends_at_the_end_token_wherever_it_falls(self_drafting):
    questions = ["Say hi.", "What is 2+2?", "Name one colour.", "What is the capital of France?", "Is ice cold?"]
    replies = [like_plain(self_drafting.chat, question, 8, max_tokens=200) for question in questions]
    ended = [reply for reply in replies if reply.finish_reason == "stop"]
    assert len({reply.usage.completion_tokens % 9 for reply in ended}) >= 3
    assert not any("<|im_" in reply.text for reply in ended)


def test_08_the_earlier_of_a_stop_and_a_cap_wins_inside_a_run(self_drafting):
    replies = [like_plain(self_drafting.complete, "1, 2, 3,", 8, stop="7", max_tokens=cap) for cap in range(1, 21)]
    assert [reply.finish_reason for reply in replies] == ["length"] * 10 + ["stop"] * 10
    assert replies[-1].text == " 4, 5, 6, "


def test_09_a_draft_is_trimmed_at_the_contexts_end(tiny):
    with load(tiny, tiny, ctx_size=256, lookup=False) as model:
        model.complete("x" * 249, draft_tokens=16)  # so that both caches hold the prompt
        reply = like_plain(model.complete, "x" * 249, 16)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.finish_reason) == (250, 6, "length")
        assert reply.timings.drafted == 5  # the last token is the target's own
        assert model.complete("ab", max_tokens=30, draft_tokens=16).usage.completion_tokens == 30


def test_10_the_draft_has_the_shorter_context(tiny, tmp_path, capfd):
    with load(tiny, write_model(tmp_path / "short.gguf", noise=0.15, context=256), lookup=False) as model:
        reply = like_plain(model.complete, "x" * 200, 4, max_tokens=300, temperature=1, seed=1)
        assert reply.usage.completion_tokens == 300
        assert is_mixed(reply)
        assert like_plain(model.complete, "y" * 400, 4, max_tokens=10).usage.completion_tokens == 10
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["repeat_penalty", "presence_penalty", "frequency_penalty", "logit_bias"])
def test_11_penalties_and_bias_count_only_what_was_sent(real_pair, name, monkeypatch):
    # What earlier tests taught the planner would decide whether the draft model is asked at all.
    engine = engine_of(real_pair)
    monkeypatch.setattr(engine, "planner", engine.variant().planner)
    prompt = "the cat " * 12 + "the"
    (cat, end) = engine.prompter.tokenize(" cat<|im_end|>")
    endless = {"logit_bias": {end: -100}}
    penalty = endless | {name: {end: -100, cat: -100} if name == "logit_bias" else 6}
    unpenalized = real_pair.complete(prompt, max_tokens=30, **endless)
    reply = like_plain(real_pair.complete, prompt, 4, max_tokens=30, **penalty)
    assert is_mixed(reply)
    assert reply.text != unpenalized.text
    if name == "logit_bias":
        assert " cat" in unpenalized.text
        assert cat not in written_tokens(real_pair, prompt, draft_tokens=4, max_tokens=30, **penalty)


@pytest.mark.parametrize("kernel", ["auto", "off"])
def test_14_a_seed_repeats(tiny, tiny_draft, kernel):
    with load(tiny, tiny_draft, kernel=kernel, lookup_history=True) as model:
        first, other, again = (model.complete("ab", temperature=1, seed=seed, max_tokens=60) for seed in (7, 8, 7))
        assert first.text == again.text != other.text
        assert model.complete("ab", temperature=1, max_tokens=60).text != first.text
        if model.info.identical_to_plain:
            for length in 0, 1, 4, 9:
                assert (
                    model.complete("ab", temperature=1, seed=7, max_tokens=60, draft_tokens=length).text == first.text
                )


def test_15_a_character_split_between_tokens_streams_whole(smol_135m, tmp_path):
    (tmp_path / "raw.jinja").write_text("{{ messages[0].content }}")
    with load(smol_135m, smol_135m, ctx_size=512, chat_template=tmp_path / "raw.jinja") as model:
        for cap in range(20, 30):  # so that some replies are cut inside a character
            options = {"max_tokens": cap, "draft_tokens": 3}
            text = "".join(event.text for event in model.stream("🦜 龘 é\n" * 8, **options))
            assert text == model.chat("🦜 龘 é\n" * 8, **options).text
            assert text.startswith("🦜 龘 é\n🦜")
            assert "\ufffd" not in text


@pytest.mark.parametrize("start", ["{{ bos_token }}", ""])
def test_16_one_bos(tmp_path, start):
    with load(write_model(tmp_path / "m.gguf", template=start + TEMPLATE), None) as model:
        for prompt in as_messages("hi"), "hi", "<s>hi":
            tokens = engine_of(model).prompter.tokens(Request(prompt, Settings()))
            assert tokens[0] == BOS
            assert tokens.count(BOS) == 1


def test_16_no_bos_for_a_model_that_uses_none(tmp_path):
    with load(write_model(tmp_path / "m.gguf", add_bos=False), None) as model:
        assert BOS not in engine_of(model).prompter.tokens(Request(as_messages("hi"), Settings()))


ARCHITECTURES = {
    "sliding window": {"architecture": "gemma3"},
    "experts": {"experts": 4},
    "recurrent": {"architecture": "mamba"},
    "hybrid": {"architecture": "lfm2"},
    "hybrid with a window": {"architecture": "lfm2", "settings": {"attention.sliding_window": 24}, "weights": "f32"},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_19_20_every_kind_of_cache_rewinds_as_target_and_as_draft(tmp_path, kind):
    target = write_model(tmp_path / "target.gguf", **ARCHITECTURES[kind])
    with load(target, write_model(tmp_path / "draft.gguf", noise=0.1, **ARCHITECTURES[kind])) as model:
        assert model.info.identical_to_plain or kind == "hybrid with a window"
        for prompt in "ab " * 100, "ab " * 100 + "and a second chat", "another":
            assert is_mixed(like_plain(model.chat, prompt, 4, max_tokens=120))
    # A draft whose own state went wrong would stop agreeing with itself. Planted wrong draft tokens force it back.
    with load(target, target, lookup=False) as model:
        plain = model.complete("ab", max_tokens=150, draft_tokens=0)
        drafter = draft_model_of(engine_of(model))
        propose = drafter.propose
        checks = []

        def sometimes_wrong(tips):
            (tip,) = tips
            ((candidate,),) = proposals = propose(tips)
            at = len(tip.request.tokens) - plain.usage.prompt_tokens
            if tuple(tip.path) == plain.tokens[at : at + len(tip.path)]:
                checks.append(candidate.token == plain.tokens[at + len(tip.path)])
                candidate.token = 3 if len(checks) % 7 == 3 else candidate.token
            return proposals

        drafter.propose = sometimes_wrong
        assert model.complete("ab", max_tokens=150, draft_tokens=4).tokens == plain.tokens
        assert len(checks) > 50
        assert all(checks)


@pytest.mark.parametrize("architecture", ["mamba", "lfm2"])
def test_20_a_recurrent_model_keeps_most_of_a_prompt_that_it_has_read(tmp_path, architecture):
    with load(write_model(tmp_path / "m.gguf", architecture), None) as model:
        first, again = (model.complete("x" * 700, max_tokens=20) for _ in range(2))
        assert first.text == again.text
        assert again.usage.cached_tokens >= 500


def test_12_a_schema_holds_whatever_is_drafted(real_pair):
    line = {"type": "string", "maxLength": 30}
    properties = {"lines_of_the_poem": {"type": "array", "items": line, "minItems": 2, "maxItems": 3}}
    properties["stars_out_of_five"] = {"type": "integer", "minimum": 1, "maximum": 5}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    for options in {}, {"temperature": 1, "seed": 1}, {"prediction": "Roses are red,\nviolets are blue"}:
        reply = like_plain(real_pair.chat, "Write a poem.", 4, json_schema=schema, **options)
        jsonschema.validate(json.loads(reply.text), schema)
        assert is_mixed(reply)
    events = real_pair.stream("Write a poem.", json_schema=schema, draft_tokens=4)
    assert sum(event.source == "grammar" for event in events) >= 8


def test_23_a_second_turn_prefills_only_what_is_new_even_after_other_requests(tmp_path, monkeypatch):
    target, draft = (write_model(tmp_path / f"{noise}.gguf", noise=noise, context=8192) for noise in (0, 0.15))
    options = LoadOptions(model=target, draft=draft, gpu_layers=0, parallel=4, spare_sequences=2, lookup=False)
    with localspec.Model(
        options, Settings(temperature=0, max_tokens=20, draft_tokens=2, grammar="root ::= [c-z]+")
    ) as model:
        messages = [{"role": "user", "content": "xyzw" * 1000}]
        model.chat(messages, max_tokens=50)  # enough steps for the draft model's prefill
        first = model.chat(messages)
        for number in range(9):
            model.chat(f"{number}: give this chat a title. " + "xyzw" * 250)
        engine = engine_of(model)
        passes = [record_batches(backend, monkeypatch) for backend in (engine.target, draft_model_of(engine).cache)]
        messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "more"}]
        assert model.chat(messages, max_tokens=4).usage.cached_tokens >= first.usage.prompt_tokens > 4000
        for batches in passes:
            assert 0 < sum(chunk.width for chunks in batches for chunk in chunks) < 60


@pytest.mark.parametrize("kind", ["plain", *ARCHITECTURES][:-1])
def test_17_overlapping_requests_share_batches_and_a_full_cache_and_equal_their_solo_runs(tmp_path, kind, monkeypatch):
    models = [write_model(tmp_path / f"{n}.gguf", noise=n, **ARCHITECTURES.get(kind, {})) for n in (0, 0.1)]
    requests = [("ab " * 30 + "x" * 9 * at, {"seed": at, "draft_tokens": at % 4, "max_tokens": 150}) for at in range(7)]
    with load(*models, temperature=1, ctx_size=512) as model:
        solo = [model.chat(prompt, **options).tokens for prompt, options in requests]
    with load(*models, temperature=1, ctx_size=512, parallel=4) as model:
        batches = record_batches(engine_of(model).target, monkeypatch)
        streams = [model.stream(prompt, **options) for prompt, options in requests]
        assert [list(stream)[-1].reply.tokens for stream in streams] == solo
        assert max(map(len, batches)) >= 3
