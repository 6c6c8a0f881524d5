"""Work and memory, below each limit and past it. Work is counted in calls, never timed."""

import cProfile
import json
import pstats
import tracemalloc
from functools import partial

import pytest

import localspec
from localspec import InvalidInputError
from localspec.cli.chat.conversation import Conversation
from localspec.data import checks
from localspec.data.request import Settings
from localspec.drafters.lookup import History, Lookup
from localspec.measure.prompts import read_prompts
from localspec.server.protocols import anthropic, ollama, openai, openai_completions, responses
from tests.support.contexts import open_context
from tests.support.engines import engine_of
from tests.support.fakes import FakeBackend, fake_engine, run
from tests.support.tiny_models import write_model

HI = {"role": "user", "content": "hi"}


def cost(work):
    """The calls that it makes, and its peak bytes."""
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile:
            work()
        return pstats.Stats(profile).total_calls, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def turns(count):
    return [{"role": ("user", "assistant")[at % 2], "content": f"turn {at}"} for at in range(count + 1)]


def tools(count):
    return [{"type": "function", "function": {"name": f"f{at}"}} for at in range(count)]


@pytest.fixture(scope="module")
def model(tiny):
    with localspec.load(tiny, draft=None, ctx_size=2048) as loaded:
        yield loaded


def translating(protocol, body):
    return partial(protocol, body, Settings(), "name")


def looking_up(size):
    def work():
        history = History()
        history.add([at * at % 97 for at in range(10 * size)])
        lookup = Lookup(history)
        tokens = [at % 89 for at in range(10 * size)]
        for at in range(size):
            tokens.append(at % 83)
            lookup.candidate(tokens, [])

    return work


def answering(size):
    engine = fake_engine(FakeBackend(context_size=20 * size))
    return partial(run, engine, "abc" * size, max_tokens=size, seed=1, temperature=2)


GROWING = {
    "chat": lambda size: translating(openai.ChatCompletion, {"messages": turns(size)}),
    "anthropic": lambda size: translating(anthropic.Messages, {"messages": turns(size)}),
    "ollama": lambda size: translating(ollama.Chat, {"messages": turns(size)}),
    "responses": lambda size: translating(responses.Responses, {"input": turns(size)}),
    "lookup": looking_up,
    "prompt and reply": answering,
}


@pytest.mark.parametrize("name", [*GROWING, "template"])
def test_ten_times_the_input_takes_about_ten_times_the_work_and_memory(model, name):
    make = GROWING.get(name, lambda size: partial(model.count_tokens, turns(size)))
    make(10)()
    (calls, peak) = cost(make(200))
    (more_calls, higher_peak) = cost(make(2000))
    assert more_calls < 13 * calls
    assert higher_peak < 15 * peak


def written(folder, text):
    (folder / "file").write_text(text)
    return folder / "file"


PAST_A_LIMIT = {
    "objects": lambda *_: partial(checks.check_json_size, "it", "[" + "{}," * 600_000),
    "values": lambda *_: partial(checks.check_json_size, "it", '["\\"",' + "1," * 3 * 10**6),
    "saved chat": lambda _, folder: partial(Conversation.load, written(folder, "[" + "{}," * 10**6 + "1]")),
    "prompt list": lambda _, folder: partial(read_prompts, written(folder, "[" + "{}," * 10**6 + "1]")),
    "a million bad messages": lambda *_: translating(openai.ChatCompletion, {"messages": [1] * 10**6}),
    "a million bad tokens": lambda *_: translating(openai_completions.Completion, {"prompt": [None] * 10**6}),
    "a bad bias": lambda *_: translating(
        openai.ChatCompletion, {"messages": [HI], "logit_bias": dict.fromkeys(map("x{}".format, range(10**5)), 1)}
    ),
    "messages": lambda model, _: partial(model.chat, [HI] * 10**6),
    "characters": lambda model, _: partial(model.chat, "a" * 10**7),
    "tokens": lambda model, _: partial(model.chat, "龘" * 130_000),
    "tools": lambda model, _: partial(model.chat, "hi", tools=tools(1000)),
    "stops": lambda model, _: partial(model.chat, "hi", stop=["a"] * 10**6),
    "grammar": lambda model, _: partial(model.chat, "hi", grammar="a" * 10**7),
    "schema": lambda model, _: partial(model.chat, "hi", json_schema={"title": "a" * 10**7}),
    "nesting": lambda model, _: partial(model.chat, "hi", json_schema=json.loads('{"a":' * 300 + "1" + "}" * 300)),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit_the_refusal_takes_little_work_and_memory(model, tmp_path, name):
    work = PAST_A_LIMIT[name](model, tmp_path)

    def refused():
        with pytest.raises(InvalidInputError):
            work()

    calls, peak = cost(refused)
    assert calls < 20_000
    assert peak < 100 * 10**6


def test_brackets_and_commas_inside_strings_do_not_count():
    checks.check_json_size("it", text := json.dumps(['\\"{,' * 2_100_000, "\\"]))
    with pytest.raises(InvalidInputError, match="500,000 objects"):
        checks.check_json_size("it", text + "[" * 500_001)


def test_a_long_conversation_is_tokenized_in_parts_with_the_same_tokens(model):
    vocabulary = engine_of(model).tokenizer
    text = " a b</s> ab\n" * 1000
    assert len(vocabulary._parts(text)) > 5
    assert vocabulary.tokenize(text, is_prompt=False) == vocabulary._tokenize(text)


def test_a_very_long_word_does_not_overflow_the_tokenizers_stack(smol_135m, tmp_path):
    # The same tokens under another model's name, whose splitter is a recursive regular expression.
    (tmp_path / "m.gguf").write_bytes(
        smol_135m.read_bytes().replace(b"\6\0\0\0\0\0\0\0smollm", b"\6\0\0\0\0\0\0\0falcon")
    )
    with open_context(tmp_path / "m.gguf") as context:
        vocabulary = context.weights.vocabulary
        for text in "." * 200_000, "1" * 200_000, "a" * 200_000:
            assert b"".join(map(vocabulary.piece, vocabulary.tokenize(text))) == text.encode()


@pytest.mark.parametrize("expression", ["'a' * 10 ** 10", "[0] * 2000000000", "9 ** 99 ** 9"])
def test_a_template_cannot_ask_for_huge_values(tmp_path, expression):
    path = write_model(tmp_path / "m.gguf", template=f"{{{{ messages }}}}{{{{ {expression} }}}}")
    with localspec.load(path, draft=None) as loaded, pytest.raises(InvalidInputError, match="too large"):
        loaded.chat("hi")
