import json
import re
from typing import Literal

import httpx
import openai
import pydantic
import pytest

import localspec
from localspec.server.body import MAX_BODY_BYTES
from tests.support.agent import ANSWER, CALLS, THOUGHT, TOOLS

HI = [{"role": "user", "content": "hi"}]


def post(server, **fields):
    body = {"messages": HI, "max_tokens": 20, **fields}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120)


def test_health_and_models_on_loopback(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    assert httpx.get(f"{server.url}/health").json() == {"status": "ok"}
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_a_reply_is_the_python_apis_with_usage_and_timings(client, tiny):
    with localspec.load(tiny, gpu_layers=0) as model:
        expected = model.chat(HI, temperature=0.9, seed=3, top_k=5, max_tokens=30, draft_tokens=0)
    reply = client.chat.completions.create(
        model="any", messages=HI, temperature=0.9, seed=3, max_tokens=30, extra_body={"top_k": 5, "draft_tokens": 3}
    )
    assert (reply.model, reply.choices[0].message.content) == ("tiny", expected.text)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.usage.prompt_tokens, 30)
    timings = reply.model_extra["timings"]
    assert 0 < timings["draft_n_accepted"] < timings["draft_n"]
    assert timings["cache_n"] + timings["prompt_n"] == reply.usage.prompt_tokens


def test_a_stream_joins_into_the_whole_reply(client):
    request = {"model": "default", "messages": HI, "max_completion_tokens": 25}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.completion_tokens, last.model_extra["timings"]["predicted_n"]) == ([], 25, 25)
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_a_prediction_changes_only_the_counts(client):
    # Tokens 102 to 105 are the letters c to f.
    request = {"model": "default", "messages": HI, "max_tokens": 60, "temperature": 5, "seed": 1}
    request |= {"logit_bias": dict.fromkeys(map(str, range(102, 106)), 100), "extra_body": {"draft_tokens": 4}}
    text = client.chat.completions.create(**request).choices[0].message.content
    parts = [{"type": "text", "text": text[:30]}, {"type": "text", "text": "xx" + text[30:]}]
    reply = client.chat.completions.create(**request, prediction={"type": "content", "content": parts})
    details = reply.usage.completion_tokens_details
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (text, 60)
    assert details.accepted_prediction_tokens > 30
    assert details.rejected_prediction_tokens > 0


def test_a_stream_has_no_usage_unless_asked_and_ends_in_done(server):
    text = post(server, stream=True).text
    assert '"usage"' not in text
    assert '"timings"' in text
    assert text.endswith("data: [DONE]\n\n")


def test_text_parts_nulls_and_unknown_fields_change_nothing(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    reply = post(server, messages=parts, stop=None, seed=-1, user="someone", tools=[])
    assert reply.json()["choices"] == post(server).json()["choices"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "hi"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"temperature": "hot"}, "temperature"),
        ({"draft_tokens": 99}, "draft_tokens"),
        ({"logit_bias": {"5000": 1}}, "5000"),
        ({"n": 17}, "n: "),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, "colour"),
        ({"response_format": {"type": "json_schema"}}, "with a schema"),
        ({"json_schema": {"enum": ["x" * 2**20]}}, "over the limit of 1,048,576"),
        ({"json_schema": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "nested over the limit of 64"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"tools": [{"function": {}}]}, "tools[0]"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "asks for f"),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_400_with_its_cause(server, fields, message, stream):
    response = post(server, stream=stream, **fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_prompt_past_the_context(client):
    with pytest.raises(openai.BadRequestError, match="2,048") as caught:
        client.chat.completions.create(model="default", messages=[{"role": "user", "content": "x" * 3000}], stream=True)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 400), (b"\xff", 400), (b"[" * 100_000, 400), (b" " * (MAX_BODY_BYTES + 1), 413)],
    ids=["cut", "binary", "deep", "huge"],
)
def test_a_bad_body(server, body, status):
    response = httpx.post(f"{server.url}/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


def test_an_unknown_route_is_an_openai_error(server):
    response = httpx.get(f"{server.url}/v1/moderations")
    assert (response.status_code, list(response.json())) == (404, ["error"])


def test_22_a_cap_and_streamed_usage(client):
    request = {"model": "default", "messages": HI, "max_completion_tokens": 5}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (whole.usage.completion_tokens, chunks[-1].choices[0].finish_reason) == (5, "length")
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (whole.usage.prompt_tokens, whole.usage.total_tokens)


def test_13_logprobs_are_the_targets_for_every_token(client):
    request = {"model": "default", "messages": HI, "max_tokens": 20, "logprobs": True, "top_logprobs": 3}
    plain, drafted = (client.chat.completions.create(**request, extra_body={"draft_tokens": n}) for n in (0, 4))
    entries = drafted.choices[0].logprobs.content
    assert drafted.model_extra["timings"]["draft_n_accepted"] > 0
    assert (len(entries), entries) == (20, plain.choices[0].logprobs.content)
    for entry in entries:
        best, second, third = (top.logprob for top in entry.top_logprobs)
        assert 0 > entry.logprob == best >= second >= third
    chunks = client.chat.completions.create(**request, stream=True)
    assert [e for chunk in chunks if chunk.choices[0].logprobs for e in chunk.choices[0].logprobs.content] == entries


def test_n_choices_differ_repeat_and_count_the_prompt_once(client):
    request = {"model": "default", "messages": HI, "max_tokens": 12, "temperature": 2, "seed": 5}
    lone = client.chat.completions.create(**request)
    several = client.chat.completions.create(**request, n=6)
    texts = [choice.message.content for choice in several.choices]
    assert (len(set(texts)), texts[0]) == (6, lone.choices[0].message.content)
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (lone.usage.prompt_tokens, 72)
    with client.chat.completions.stream(**request, n=6) as stream:
        assert [choice.message.content for choice in stream.until_done().current_completion_snapshot.choices] == texts


def test_a_schema_through_the_clients_parser(server, client):
    class Answer(pydantic.BaseModel):
        is_sure: bool
        colour: Literal["red", "green"]

    reply = client.chat.completions.parse(model="default", messages=HI, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed, Answer)
    assert post(server, response_format={"type": "json_object"}).json()["choices"][0]["message"]["content"][0] == "{"


def test_21_streamed_parallel_calls_with_thinking(agent):
    client = openai.OpenAI(base_url=f"{agent.url}/v1", api_key="unused")
    request = {"model": "default", "messages": HI, "tools": TOOLS}
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**request, stream=True)]
    assert [call.index for delta in deltas for call in delta.tool_calls or () if call.id] == [0, 1]
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for choice in streamed.choices[0], client.chat.completions.create(**request).choices[0]:
        message = choice.message
        assert (choice.finish_reason, message.content, message.reasoning_content) == ("tool_calls", ANSWER, THOUGHT)
        assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in message.tool_calls]
    again = client.chat.completions.create(
        **request | {"messages": [*HI, message, *results]}, parallel_tool_calls=False
    )
    assert len(again.choices[0].message.tool_calls) == 1
    assert not client.chat.completions.create(**request, tool_choice="none").choices[0].message.tool_calls


def test_a_named_or_allowed_tool_is_the_one_called(client):
    named = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in named, allowed:
        request = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        (call,) = client.chat.completions.create(model="default", messages=HI, **request).choices[0].message.tool_calls
        assert call.function.name == "clock"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_text_completions_take_no_template(server, client, tiny):
    with localspec.load(tiny, gpu_layers=0) as model:
        expected = model.complete("ab", temperature=0, max_tokens=9)
    request = {"model": "default", "max_tokens": 9}
    tokens = httpx.post(f"{server.url}/tokenize", json={"content": "ab", "add_special": True}).json()["tokens"]
    whole = client.completions.create(**request, prompt=tokens, logprobs=2).choices[0]
    assert (whole.text, len(whole.logprobs.token_logprobs)) == (expected.text, 9)
    chunks = client.completions.create(**request, prompt="ab", stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "ab" + expected.text
    batch = client.completions.create(**request, prompt=["x", "ab"], n=2)
    assert [choice.text == expected.text for choice in batch.choices] == [False, False, True, True]
    for bad, message in ({"prompt": "a", "suffix": "b"}, "no fill-in-the-middle"), ({"prompt": [999]}, "0 to 261"):
        with pytest.raises(openai.BadRequestError, match=message):
            client.completions.create(**request, **bad)


def test_responses_whole_and_streamed_as_codex_asks(agent):
    client = openai.OpenAI(base_url=f"{agent.url}/v1", api_key="unused")
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS] + [
        {"type": "web_search"},
        {"type": "namespace", "name": "n", "tools": []},
    ]
    items = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
    ]
    request = {"model": "default", "instructions": "You are an agent.", "input": items, "tools": tools}
    with client.responses.stream(**request) as stream:
        kinds = [event.type.removeprefix("response.") for event in stream]
        streamed = stream.get_final_response()
    assert (
        kinds.index("output_item.added")
        < kinds.index("output_text.delta")
        < kinds.index("function_call_arguments.done")
    )
    assert (kinds.count("output_item.added"), kinds.count("output_item.done"), kinds[-1]) == (4, 4, "completed")
    for response in streamed, client.responses.create(**request):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == (THOUGHT, ANSWER)
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "sunny"} for call in calls]
    later = client.responses.create(**request | {"input": [*items, *response.output, *results]}, max_output_tokens=2)
    assert (later.status, later.usage.input_tokens_details.cached_tokens > 100) == ("incomplete", True)
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        client.responses.create(**request, previous_response_id=response.id)


def test_llama_servers_routes(server):
    def counter(name):
        return float(re.search(rf"^llamacpp:{name} (.*)", httpx.get(f"{server.url}/metrics").text, re.MULTILINE)[1])

    tokens = httpx.post(f"{server.url}/tokenize", json={"content": "ab aé</s>"}).json()["tokens"]
    assert httpx.post(f"{server.url}/detokenize", json={"tokens": tokens}).json() == {"content": "ab aé</s>"}
    props = httpx.get(f"{server.url}/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (2048, 4)
    before = counter("spec_decode_num_draft_tokens_total")
    drafted = post(server, draft_tokens=3).json()["timings"]["draft_n"]
    assert counter("spec_decode_num_draft_tokens_total") - before == drafted > 0


def test_a_lossy_reply_says_so(server):
    assert "lossy" not in post(server, accept="rejection").json()
    lossy = post(server, accept="top-k:50", draft_tokens=4, max_tokens=60).json()["lossy"]
    assert (lossy["rule"], lossy["relaxed_tokens"] > 0) == ("top-k:50", True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_file_that_windows_saved(server, encoding):
    body = '\r\n{"tokens":\r\n[261]}\r\n'.encode(encoding)
    assert server.http.post("/detokenize", content=body).json() == {"content": "ab"}
