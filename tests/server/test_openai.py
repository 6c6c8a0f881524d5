import httpx
import openai
import pytest

import localspec
from localspec.server.app import LARGEST_BODY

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
        ({"n": 2}, "`n`"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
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
    [(b"{", 400), (b"\xff", 400), (b"[" * 100_000, 400), (b" " * (LARGEST_BODY + 1), 413)],
    ids=["cut", "binary", "deep", "huge"],
)
def test_a_bad_body(server, body, status):
    response = httpx.post(f"{server.url}/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


def test_an_unknown_route_is_an_openai_error(server):
    response = httpx.get(f"{server.url}/v1/embeddings")
    assert (response.status_code, list(response.json())) == (404, ["error"])
