import json

import httpx
import ollama
import pytest

from tests.support.agent import ANSWER, CALLS, THOUGHT, TOOLS

HI = [{"role": "user", "content": "hi"}]


def test_chat_with_thinking_and_tools_whole_and_streamed(agent):
    client = ollama.Client(agent.url)
    request = {"model": "any", "messages": HI, "tools": TOOLS, "think": True}
    whole = client.chat(**request)
    lines = list(client.chat(**request, stream=True))
    for parts in [whole], lines:
        assert "".join(part.message.content for part in parts) == ANSWER
        assert "".join(part.message.thinking or "" for part in parts) == THOUGHT
        calls = [call.function for part in parts for call in part.message.tool_calls or ()]
        assert [(call.name, call.arguments) for call in calls] == CALLS
        assert (parts[-1].done, parts[-1].done_reason, parts[-1].eval_count, parts[-1].model) == (
            True,
            "stop",
            8,
            "agent",
        )
    results = [{"role": "tool", "tool_name": "weather", "content": "sunny"}]
    assert (
        client.chat(**request | {"messages": [*HI, whole.message, *results]}).prompt_eval_count
        > whole.prompt_eval_count
    )
    assert client.chat(**request | {"think": False}).prompt_eval_count > whole.prompt_eval_count


def test_generate_its_options_and_its_formats(server):
    client = ollama.Client(server.url)
    options = {"num_predict": 7, "num_ctx": 99_999, "temperature": 1, "seed": 4}
    templated = client.generate("any", "hi", options=options)
    assert (templated.eval_count, templated.done_reason) == (7, "length")
    assert templated.response == client.chat("any", HI, options=options).message.content
    assert templated.response == client.generate("any", "user: hi\nassistant:", raw=True, options=options).response
    assert json.loads(client.generate("any", "hi", format={"enum": [12, 34]}).response) in (12, 34)
    assert client.generate("any", "").done_reason == "load"


def test_it_streams_unless_told_not_to(server):
    response = httpx.post(f"{server.url}/api/chat", json={"messages": HI, "options": {"num_predict": 9}})
    *rest, last = map(json.loads, response.text.splitlines())
    assert (response.headers["content-type"], last["done"], {line["done"] for line in rest}) == (
        "application/x-ndjson",
        True,
        {False},
    )


def test_the_model_is_described(agent):
    client = ollama.Client(agent.url)
    (listed,) = client.list().models
    (running,) = client.ps().models
    shown = client.show("any")
    assert (listed.model, len(listed.digest), listed.details.family) == ("agent", 64, "llama")
    assert (running.model, running.context_length, listed.modified_at.year > 2020) == ("agent", 2048, True)
    assert (shown.modelinfo["llama.context_length"], shown.capabilities) == (2048, ["completion", "tools", "thinking"])
    assert httpx.get(f"{agent.url}/api/version").json()["version"].count(".") == 2


def test_errors_have_ollamas_shape(server):
    client = ollama.Client(server.url)
    for call, message in (
        (lambda: client.embed("any", "hi"), "Embeddings are not supported"),
        (lambda: client.generate("any", "hi", images=[b"x"]), "'image' is not supported"),
        (lambda: client.generate("any", "hi", suffix="x"), "no fill-in-the-middle"),
        (lambda: client.generate("any", "x" * 3000), "no room for a reply"),
    ):
        with pytest.raises(ollama.ResponseError) as caught:
            call()
        assert (caught.value.status_code, message in caught.value.error) == (400, True)
