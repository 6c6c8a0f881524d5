import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

import localspec
from localspec import ContextOverflowError, InvalidInputError, LocalspecError
from tests.support.contexts import needs_kernels
from tests.support.engines import engine_of
from tests.support.tiny_models import write_model


@pytest.fixture(scope="module")
def model(tiny, tiny_draft):
    with localspec.load(tiny, draft=tiny_draft, ctx_size=256, gpu_layers=0, max_tokens=20, seed=1) as loaded:
        yield loaded


def test_a_stream_ends_with_the_reply_that_chat_gives(model):
    *pieces, last = model.stream([{"role": "user", "content": "hi"}])
    reply = model.chat("hi")
    assert "".join(event.text for event in pieces) == last.reply.text == reply.text
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 20)
    assert reply.usage.prompt_tokens == model.count_tokens("hi")


def test_a_dropped_stream_stops_its_work(model):
    stream = model.stream("hi", max_tokens=None)
    next(stream)
    stream.close()
    model.stream("never read", max_tokens=None)
    assert model.chat("hi", max_tokens=1).usage.completion_tokens == 1
    assert not engine_of(model).is_busy


def test_overlapping_requests_equal_their_solo_runs(model):
    prompts = [f"prompt {number}" for number in range(8)]
    solo = [model.chat(prompt).text for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert [reply.text for reply in pool.map(model.chat, prompts)] == solo
    unfinished = model.stream(prompts[0])
    start = next(unfinished).text
    assert model.chat(prompts[1]).text == solo[1]
    assert start + "".join(event.text for event in unfinished) == solo[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be a number from 0"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"seed": True}, "seed must be"),
        ({"draft_tokens": 33}, "'auto' or a whole number from 0 to 32"),
        ({"accept": "lenient"}, "one of exact, rejection"),
        ({"stop": [1]}, "stop must be"),
        ({"logit_bias": {9999: 1}}, "ids end at 261"),
        ({"logit_bias": {"5": 1}}, "a token id"),
        ({"temprature": 1}, "Did you mean temperature"),
    ],
)
def test_a_bad_option_raises_at_the_call(model, options, message):
    with pytest.raises(InvalidInputError, match=message):
        model.stream("hi", **options)


@pytest.mark.parametrize("messages", [[], None, ["hi"], [{"role": "user"}], {"role": "user", "content": "hi"}])
def test_bad_messages(model, messages):
    with pytest.raises(InvalidInputError, match="messages"):
        model.chat(messages)


@pytest.mark.parametrize(("length", "size"), [(255, "256 tokens"), (10**7, "10,000,000 characters")])
def test_a_prompt_longer_than_the_context(model, length, size):
    with pytest.raises(ContextOverflowError, match=f"is 256 tokens.* has {size}.*--ctx-size"):
        model.complete("x" * length)


def test_a_grammar_as_windows_saves_it_and_one_that_nothing_satisfies(model):
    assert model.chat("hi", grammar='\ufeffroot ::= word\r\n\r\nword ::= "yes"\r\n').text == "yes"
    with pytest.raises(InvalidInputError, match="no text can satisfy it"):
        model.chat("hi", grammar='root ::= root "a"')


def test_a_closed_model_says_so(tiny):
    closed = localspec.load(tiny)
    stream = closed.stream("hi")
    closed.close()
    closed.close()
    for use in lambda: closed.chat("hi"), lambda: next(stream):
        with pytest.raises(LocalspecError, match="closed"):
            use()


@pytest.mark.parametrize(("trained", "expected"), [(512, 512), (100_000, 8192)])
def test_the_context_defaults_to_the_trained_one_up_to_a_limit(tmp_path, trained, expected):
    with localspec.load(write_model(tmp_path / "m.gguf", context=trained)) as loaded:
        assert loaded.info.context_size == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_overrides_the_models(tiny, tmp_path, encoding):
    (tmp_path / "t.jinja").write_text("\né\n{{ messages[0].content }}\n\n  \n", encoding, newline="\r\n")
    with localspec.load(tiny, chat_template=tmp_path / "t.jinja") as loaded:
        assert engine_of(loaded).prompter.template.render([{"role": "user", "content": "hi"}]) == "é\nhi"


def test_a_model_with_no_template_uses_chatml_and_says_so(tmp_path, caplog):
    with caplog.at_level(logging.WARNING), localspec.load(write_model(tmp_path / "m.gguf", template=None)) as loaded:
        assert (
            engine_of(loaded)
            .prompter.template.render([{"role": "user", "content": "hi"}])
            .startswith("<|im_start|>user")
        )
    assert "has no chat template" in caplog.text


@needs_kernels
def test_the_promise_of_identical_text_is_made_only_on_our_kernels(model, tiny, tmp_path):
    assert model.info.identical_to_plain
    with localspec.load(tiny, kernel="off", gpu_layers=0) as stock:
        assert "turned off" in stock.info.rounding_caveat
    with localspec.load(write_model(tmp_path / "m.gguf", weights="tq2_0"), gpu_layers=0) as uncovered:
        assert "do not cover tq2_0" in uncovered.info.rounding_caveat
