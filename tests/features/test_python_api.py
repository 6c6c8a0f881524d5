import asyncio
import base64
import functools
import subprocess
import sys
import threading
from contextlib import aclosing
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

import localspec
from localspec import ContextOverflowError, InvalidInputError, LocalspecError
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from tests.support.engines import engine_of, record_batches
from tests.support.tiny_embedders import WIDTH, write_embedder
from tests.support.tiny_models import write_model
from tests.support.tiny_vision import picture

SMALL = {"draft": None, "threads": 1, "gpu_layers": 0, "temperature": 0}
CALL = ("<tool_call>", '\n{"name":', ' "weather", "arguments":', ' {"city":', ' "Oslo"}', "}\n", "</tool_call>")


@pytest.fixture(scope="module")
def model(tiny):
    with localspec.load(tiny, parallel=2, max_tokens=20, **SMALL) as model:
        yield model


def weather(city: Annotated[str, pydantic.Field(description="Its English name")], unit: Literal["C", "F"] = "C"):
    """Gives the weather.

    Only today's."""
    return {"city": city, "degrees": 3, "unit": unit}


def test_a_function_is_a_tool_and_the_reply_and_result_go_back_as_they_came(tmp_path):
    with localspec.load(write_model(tmp_path / "m.gguf", script=CALL), **SMALL) as model:
        question = {"role": "user", "content": "Is it cold?"}
        reply = model.chat([question], tools=[weather])
        (call,) = reply.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": weather(**call.arguments)}
        by_hand = {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
        assert as_messages([reply]) == as_messages([by_hand])
        assert model.chat([question, reply, result], tools=[weather]).tool_calls
        request = Request(as_messages([question, reply, result]), Settings(tools=[weather]))
        prompt = engine_of(model).prompter.rendered(request)
    assert '"arguments": {"city": "Oslo"}' in prompt
    assert '{"city":"Oslo","degrees":3,"unit":"C"}' in prompt
    (tool,) = request.settings.tools
    assert tool["function"]["description"] == "Gives the weather.\n\nOnly today's."
    assert tool["function"]["parameters"]["required"] == ["city"]
    assert tool["function"]["parameters"]["properties"] == {
        "city": {"description": "Its English name", "type": "string"},
        "unit": {"default": "C", "enum": ["C", "F"], "type": "string"},
    }


class Pet(pydantic.BaseModel):
    """An animal."""

    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=2, le=4)

    def feed(self, grams: int): ...


def test_methods_classes_and_partials_are_tools():
    tools = Settings(tools=[Pet(kind="cat", legs=4).feed, Pet, functools.partial(weather, unit="F")]).tools
    found = {tool["function"]["name"]: tool["function"]["parameters"]["required"] for tool in tools}
    assert found == {"feed": ["grams"], "Pet": ["kind", "legs"], "weather": ["city"]}


def positional(a: int, /): ...


def opaque(a: threading.Thread): ...


def misspelt(a: "Nowhere"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (lambda: 1, "no name"),
        (positional, "by name"),
        (opaque, "no JSON Schema"),
        (misspelt, "no JSON"),
        (len, "tools"),
    ],
)
def test_a_function_that_cannot_be_described_is_refused(model, tool, message):
    with pytest.raises(InvalidInputError, match=message):
        model.chat("Hi", tools=[tool])


@pytest.mark.parametrize("kind", [Pet, tuple[Pet, bool]])
def test_a_type_holds_the_answer(model, kind):
    reply = model.chat("Hi", json_schema=kind, max_tokens=400)
    assert pydantic.TypeAdapter(kind).validate_json(reply.text)


def test_content_may_be_openais_parts():
    url = "data:image/png;base64," + base64.b64encode(picture()).decode()
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]
    expected = {"role": "user", "content": "See\n\ufffc", "images": [picture()]}
    assert as_messages([{"role": "user", "content": parts}]) == as_messages([expected])
    with pytest.raises(InvalidInputError, match=r"content\[0\] must be a part"):
        as_messages([{"role": "user", "content": [{"type": "audio"}]}])


@pytest.mark.parametrize("name", ["model", "real_pair"])
def test_tokens_go_there_and_back(request, name):
    model = request.getfixturevalue(name)
    for text in "", "ab", "naïve,日本語🙂\n", "</s>x<|im_end|>", "x" * 300_000:
        assert model.detokenize(model.tokenize(text)) == text
    assert model.detokenize(np.array(model.tokenize("🙂")[:1])) == "\ufffd"
    for bad in [-1], [10**9], [1.5], "ab", b"ab", None:
        with pytest.raises(InvalidInputError, match="token ids from 0"):
            model.detokenize(bad)


def test_a_space_that_the_tokenizer_adds_is_taken_off_again(tmp_path):
    path = write_model(tmp_path / "m.gguf", words=("▁", "▁a"), keys={"tokenizer.ggml.add_space_prefix": True})
    with localspec.load(path, **SMALL) as model:
        for text in "a a", " a", "a</s>a":
            assert model.detokenize(model.tokenize(text)) == text


def test_complete_streams_and_takes_tokens(model):
    reply = model.complete("ab")
    events = list(model.complete("ab", stream=True))
    assert len(events) > 2
    assert "".join(event.text for event in events) == events[-1].reply.text == reply.text
    assert model.complete([1, *model.tokenize("ab")]).tokens == reply.tokens


def test_many_async_requests_get_their_own_replies_and_the_loop_runs_meanwhile(model):
    async def main():
        replies = asyncio.gather(*(model.achat(f"Hi {n}") for n in range(12)))
        turns = 0
        while not replies.done():
            turns += 1
            await asyncio.sleep(0.001)
        assert turns > 1
        return await replies, [event async for event in model.astream("Hi 0")]

    replies, events = asyncio.run(main())
    assert [reply.tokens for reply in replies] == [model.chat(f"Hi {n}").tokens for n in range(12)]
    assert "".join(event.text for event in events) == replies[0].text
    with pytest.raises(ContextOverflowError):
        asyncio.run(model.achat("x" * 5000))


@pytest.mark.parametrize("how", ["cancel in the prefill", "close the stream"])
def test_an_async_request_stops_after_the_current_step(model, monkeypatch, how):
    target = engine_of(model).target
    batches = record_batches(target, monkeypatch)
    forward = target.forward
    is_held, may_go_on = threading.Event(), threading.Event()

    def held_on_the_third(chunks):
        if len(batches) == 2:
            is_held.set()
            may_go_on.wait(60)
        return forward(chunks)

    monkeypatch.setattr(target, "forward", held_on_the_third)

    async def main():
        if how == "close the stream":
            async with aclosing(model.astream("Go", max_tokens=999, draft_tokens=0, logit_bias={100: 99})) as events:
                await anext(events)
                await asyncio.to_thread(is_held.wait, 60)
        else:
            task = asyncio.create_task(model.achat("y" * 1900))
            await asyncio.to_thread(is_held.wait, 60)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        may_go_on.set()
        assert (await model.achat("Next", max_tokens=1)).tokens

    asyncio.run(main())
    assert len(batches) == 4


def test_closing_the_model_ends_its_async_streams(tiny):
    async def main():
        with localspec.load(tiny, **SMALL) as model:
            events = model.astream("Hi")
        with pytest.raises(LocalspecError, match="closed"):
            await anext(events)

    asyncio.run(main())


def test_embed_and_rerank(model, tmp_path):
    with localspec.load(write_embedder(tmp_path / "e.gguf"), threads=1) as embedder:
        assert embedder.info.task == "embed"
        first, second = embedder.embed(["a cat", "a dog"])
        assert len(first) == WIDTH
        assert embedder.embed("a dog") == pytest.approx(second, abs=1e-3)
        assert embedder.embed([]) == []
        assert len(embedder.embed("a " * 999, dimensions=3, truncate=True)) == 3
        assert embedder.detokenize(embedder.tokenize("A cat")) == "a cat"
        with pytest.raises(InvalidInputError, match="writes no text"):
            embedder.chat("Hi")
    with pytest.raises(LocalspecError, match="closed"):
        embedder.embed("a")
    with localspec.load(write_embedder(tmp_path / "r.gguf", reranks=True), threads=1) as reranker:
        assert reranker.rerank("q", ["a", "b"])[::-1] == pytest.approx(reranker.rerank("q", ["b", "a"]), abs=0.01)
    with pytest.raises(InvalidInputError, match="is a chat model"):
        model.embed("a")


@pytest.mark.parametrize(
    ("name", "ours"),
    [("n_ctx", "ctx_size"), ("n_gpu_layers", "gpu_layers"), ("model_path", "model first"), ("treads", "mean threads")],
)
def test_another_librarys_option_gets_ours_before_anything_is_loaded(name, ours):
    with pytest.raises(InvalidInputError, match=f"^{name} .*{ours}"):
        localspec.load(**{name: 1})


def test_another_librarys_request_gets_ours(model):
    for name, ours in ("stream", "model.stream"), ("response_format", "json_schema"), ("ctx_size", "option of load"):
        with pytest.raises(InvalidInputError, match=ours):
            model.chat("Hi", **{name: 1})
    with pytest.raises(AttributeError, match="Use chat or stream"):
        model.create_chat_completion([])


@pytest.mark.parametrize("is_busy", [False, True])
def test_on_a_mac_a_model_left_open_is_freed_at_exit(tiny, is_busy):
    program = f"""
import threading, localspec
from localspec.api import lifetime
lifetime.FREES_AT_EXIT = True
model = localspec.load({str(tiny)!r}, **{SMALL!r})
model._lifetime._resources.callback(print, "freed")
started = threading.Event()
def talk():
    while True:
        for _ in model.stream("Hi"):
            started.set()
if {is_busy}:
    threading.Thread(target=talk, daemon=True).start()
    started.wait()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout.strip(), result.stderr) == (0, "freed", "")
