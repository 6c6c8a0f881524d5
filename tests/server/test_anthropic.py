import anthropic
import httpx
import pytest

from tests.support.agent import ANSWER, CALLS, THOUGHT, TOOLS

HI = [{"role": "user", "content": "hi"}]
ITS_TOOLS = [{"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]} for tool in TOOLS]
LETTERS = {"grammar": "root ::= [c-z]+"}


def client_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)


def test_thinking_text_and_tool_use_whole_and_streamed(agent):
    client = client_of(agent)
    request = {
        "model": "any",
        "messages": HI,
        "tools": [*ITS_TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
    }
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    with client.messages.stream(**request, max_tokens=50) as stream:
        start = next(iter(stream))
        assert start.message.usage.input_tokens == client.messages.count_tokens(**request).input_tokens > 100
        streamed = stream.get_final_message()
    for message in streamed, client.messages.create(**request, max_tokens=50):
        thinking, text, *uses = message.content
        assert (message.model, message.stop_reason, thinking.thinking, text.text) == (
            "agent",
            "tool_use",
            THOUGHT,
            ANSWER,
        )
        assert ([(use.name, use.input) for use in uses], message.usage.output_tokens) == (CALLS, 8)
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "x" * 500}]} for use in uses
    ]
    request["messages"] = [*HI, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert client.messages.count_tokens(**request).input_tokens > message.usage.input_tokens + 1100


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "clock"}])
def test_a_tool_can_be_required(server, choice):
    choice |= {"disable_parallel_tool_use": True}
    message = client_of(server).messages.create(
        model="any", max_tokens=200, messages=HI, tools=ITS_TOOLS[1:], tool_choice=choice
    )
    assert [block.name for block in message.content] == ["clock"]


def test_a_prefill_is_continued_and_the_matched_stop_is_named(server):
    def create(messages=HI, **fields):
        return client_of(server).messages.create(
            model="any", max_tokens=30, messages=messages, extra_body=LETTERS, **fields
        )

    text = create().content[0].text
    assert create([*HI, {"role": "assistant", "content": text[:10]}]).content[0].text[:20] == text[10:]
    stopped = create(stop_sequences=["!!", stop := text[12:15]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == text.partition(stop)[0]


def test_what_claude_code_sends(server):
    def send(number):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}]
        system += [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        body = {"model": "claude-x", "max_tokens": 2, "system": system, "metadata": {"user_id": "u"}}
        body["messages"] = [*HI, {"role": "system", "content": "A reminder."}, *HI]
        return httpx.post(f"{server.url}/v1/messages?beta=true", json=body, headers={"anthropic-beta": "x"}).json()

    send(1)
    assert send(2)["timings"]["prompt_n"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"type": "image", "source": {}}], "'image' is not supported"),
        (7, "messages.0.content"),
        ("x" * 3000, "prompt is too long"),
    ],
    ids=["image", "number", "long"],
)
def test_errors_have_anthropics_shape(server, content, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as caught:
        client_of(server).messages.create(model="any", max_tokens=1, messages=[{"role": "user", "content": content}])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
