"""What agents send, and what they look for in an answer."""

import json
from contextlib import contextmanager

import anthropic
import httpx
import ollama
import openai
import pytest

from localspec.data.request import Settings
from localspec.server.protocols.anthropic import Messages
from localspec.server.protocols.ollama import Chat
from localspec.server.protocols.openai import ChatCompletion
from localspec.server.protocols.responses import Responses
from tests.support import templates as names
from tests.support.chats import HI, assistant, call, calling, result, tool, user
from tests.support.processes import serving
from tests.support.templates import templates
from tests.support.tiny_models import write_model

LONG = [f"part {number:02} of it, " for number in range(27)]
NAME = "mcp__notes__write"
SCRIPTS = {
    names.QWEN_2_5: [f'<tool_call>\n{{"name": "{NAME}", "arguments": {{"input": "', *LONG, '"}}\n</tool_call>'],
    names.QWEN_CODER: [f"<tool_call>\n<function={NAME}>\n<parameter=input>\n", *LONG, "\n</parameter>\n</function>"],
}
TOOL = tool(NAME, {"input": {"type": "string"}})
PARAMETERS = TOOL["function"]["parameters"]
ARGUMENTS = {"input": "".join(LONG)}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD" * 500}}


@contextmanager
def clients(*arguments):
    with serving(*arguments, "--gpu-layers", 0) as server:
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
        server.ollama = ollama.Client(server.url)
        yield server


@pytest.fixture(scope="module", params=SCRIPTS)
def writer(request, tmp_path_factory):
    """Its model makes one call, with a string of over 400 characters."""
    path = tmp_path_factory.mktemp("writer") / "writer.gguf"
    write_model(path, template=templates()[request.param], script=SCRIPTS[request.param], context=4096)
    with clients(path) as server:
        yield server


def request_of(translation, body):
    return translation({"model": "any", **body}, Settings(), "any").requests[0]


def test_32_chat_completions_stream_a_calls_arguments(writer):
    with writer.openai.chat.completions.stream(model="any", messages=[HI], tools=[TOOL]) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (made,) = stream.get_final_completion().choices[0].message.tool_calls
    assert len(pieces) > len(LONG)
    assert (made.function.name, json.loads("".join(pieces))) == (NAME, ARGUMENTS)


def test_32_messages_stream_a_calls_arguments(writer):
    tools = [{"name": NAME, "input_schema": PARAMETERS}]
    with writer.anthropic.messages.stream(model="any", messages=[HI], tools=tools, max_tokens=99) as stream:
        assert sum(event.type == "input_json" for event in stream) > len(LONG)
        (made,) = stream.get_final_message().content
    assert (made.name, made.input) == (NAME, ARGUMENTS)


def test_28_32_responses_stream_the_call_of_a_function_in_a_namespace(writer):
    function = {"type": "function", "name": "write", "parameters": PARAMETERS}
    request = {
        "model": "any",
        "input": [HI],
        "tools": [{"type": "namespace", "name": "mcp__notes__", "tools": [function]}],
    }
    with writer.openai.responses.stream(**request) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        streamed = stream.get_final_response()
    assert len(pieces) > len(LONG)
    for response in streamed, writer.openai.responses.create(**request):
        (made,) = response.output
        assert (made.namespace, made.name, made.arguments) == ("mcp__notes__", "write", "".join(pieces))
    history = [HI, made.model_dump(), {"type": "function_call_output", "call_id": made.call_id, "output": "Saved."}]
    _, turn, answer = request_of(Responses, request | {"input": history}).prompt
    assert (turn["tool_calls"][0]["function"], answer["content"]) == ({"name": NAME, "arguments": ARGUMENTS}, "Saved.")


def test_a_custom_tool_takes_one_text(writer):
    request = {"model": "any", "input": [HI], "tools": [{"type": "custom", "name": NAME}]}
    done = [
        event.item
        for event in writer.openai.responses.create(**request, stream=True)
        if event.type.endswith("item.done")
    ]
    for (made,) in done, writer.openai.responses.create(**request).output:
        assert (made.type, made.name, made.input) == ("custom_tool_call", NAME, ARGUMENTS["input"])
    history = [HI, made.model_dump(), {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Saved."}]
    _, turn, answer = request_of(Responses, request | {"input": history}).prompt
    assert (turn["tool_calls"][0]["function"]["arguments"], answer["content"]) == (ARGUMENTS, "Saved.")


def test_a_call_that_the_limit_cuts_is_the_same_streamed_and_not_and_can_be_sent_back(writer):
    request = {"model": "any", "messages": [HI], "tools": [TOOL], "max_tokens": 3}
    choice = writer.openai.chat.completions.create(**request).choices[0]
    deltas = [chunk.choices[0].delta for chunk in writer.openai.chat.completions.create(**request, stream=True)]
    arguments = "".join(each.function.arguments for delta in deltas for each in delta.tool_calls or ())
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    assert choice.message.tool_calls[0].function.arguments == arguments == '{"input": "' + "".join(LONG[:2])
    assert writer.openai.chat.completions.create(
        **request | {"messages": [HI, choice.message, result("Bad JSON")]}
    ).choices
    request["tools"] = [{"name": NAME, "input_schema": PARAMETERS}]
    with writer.anthropic.messages.stream(**request) as stream:
        for message in stream.get_final_message(), writer.anthropic.messages.create(**request):
            assert (message.stop_reason, [block.input for block in message.content]) == ("max_tokens", [{}])
    response = writer.openai.responses.create(model="any", input="hi", tools=[TOOL], max_output_tokens=3)
    assert [(item.status, item.arguments) for item in response.output] == [("incomplete", arguments)]
    message = writer.ollama.chat("any", [HI], tools=[TOOL], options={"num_predict": 3}).message
    assert (message.content, message.tool_calls) == ("", None)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_25_26_a_schema_that_cannot_be_enforced_is_loosened(client, choice):
    path = {"type": "string", "pattern": "^(?!\\.\\.)[a-z./]+$", "enum": ["a", "b"]}
    tools = [tool("read", {"path": path}, ["path"]), tool("set", {"map": {"propertyNames": {"type": "string"}}})]
    named = {"type": "function", "function": {"name": "read"}}
    reply = client.chat.completions.create(
        model="any", messages=[HI], tools=tools, max_tokens=99, tool_choice="auto" if choice == "auto" else named
    )
    calls = reply.choices[0].message.tool_calls or ()
    assert [json.loads(made.function.arguments)["path"] in "ab" for made in calls] == [True] * (choice != "auto")


def test_28_a_required_call_names_its_namespace(client):
    tools = [{"type": "namespace", "name": "crm", "description": "", "tools": [{"type": "function", "name": "find"}]}]
    for choice in "required", {"type": "function", "name": "find"}:
        response = client.responses.create(
            model="any", input="hi", tools=tools, tool_choice=choice, parallel_tool_calls=False
        )
        assert [(item.namespace, item.name) for item in response.output] == [("crm", "find")]


def test_27_blocks_that_are_not_text_leave_a_note(server):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A document."}}
    blocks = [{"type": "text", "text": "A picture:"}, IMAGE, document, {"type": "tool_reference", "tool_name": "Edit"}]
    search = {"type": "web_search_tool_result", "content": {"type": "web_search_tool_result_error"}}
    messages = [
        user([IMAGE]),
        assistant(
            [search, {"type": "new_kind", "text": {}}, {"type": "tool_use", "id": "1", "name": "look", "input": []}]
        ),
        user([{"type": "tool_result", "tool_use_id": "1", "content": blocks}]),
    ]
    assert server.http.post("/v1/messages", json={"messages": messages, "max_tokens": 1}).status_code == 200
    note = "left out, as only text can be read]"
    first, _, last = request_of(Messages, {"messages": messages}).prompt
    assert first["content"] == f"[image: {note}"
    assert last["content"] == f"A picture:\n[image: {note}\nA document.\n[tool_reference Edit: {note}"


HISTORIES = {
    "/v1/chat/completions": {
        "messages": [
            user([{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "file", "file": {}}]),
            calling({"id": "1", "function": {"name": "", "arguments": '{"a": NaN}'}}, call("f", {"a": "\ud83e"})),
            result({"rows": 3}, "1"),
            {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "[" * 1000}},
            {"role": "function", "name": "f", "content": "Half a parrot: \ud83e, a backslash: \\ud83e"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": True}}],
    },
    "/v1/responses": {
        "input": [
            user([{"type": "input_image", "image_url": "data:,"}]),
            {"type": "reasoning", "summary": [], "encrypted_content": "x"},
            {"type": "web_search_call", "action": {"query": "x"}},
            {"type": "local_shell_call", "call_id": "1", "action": {"command": ["ls"]}},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
            {"type": "tool_search_call", "call_id": "2", "arguments": {}},
            {"type": "tool_search_output", "call_id": "2", "tools": [{"type": "function", "name": "found"}]},
            {"type": "compaction", "encrypted_content": "x"},
        ],
    },
    "/api/chat": {
        "messages": [user("Look.") | {"images": ["QUJD"]}, assistant("No."), user("\udd9c")],
        "stream": False,
    },
}


@pytest.mark.parametrize("path", HISTORIES)
def test_no_history_is_refused(server, path):
    body = json.dumps({**HISTORIES[path], "max_tokens": 1})
    assert server.http.post(path, content=body).status_code == 200


def test_half_a_character_becomes_the_replacement_and_a_whole_one_stays(server):
    tokens = server.http.post("/tokenize", content=rb'{"content": "\ud83e-\ud83e\udd9c-\\ud83e-\\\udd9c"}').json()
    assert server.http.post("/detokenize", json=tokens).json()["content"] == "\ufffd-🦜-\\ud83e-\\\ufffd"


@pytest.mark.parametrize(
    ("translation", "fields", "effort", "budget"),
    [
        (ChatCompletion, {"reasoning_effort": "low", "thinking_budget_tokens": 7}, "low", 7),
        (ChatCompletion, {"reasoning": {"effort": "high", "max_tokens": 7}}, "high", 7),
        (Responses, {"reasoning": {"effort": "medium"}, "thinking_budget": -1}, "medium", None),
        (Chat, {"think": "high", "options": {"thinking_budget": 0}}, "high", 0),
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, None, 1024),
        (Messages, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max", None),
    ],
)
def test_33_each_protocols_effort_and_budget(translation, fields, effort, budget):
    settings = request_of(translation, {"messages": [HI], "input": "hi", **fields}).settings
    assert (settings.think, settings.reasoning_effort, settings.thinking_budget) == (True, effort, budget)


def test_40_a_text_part_names_its_languages():
    languages = {"source_lang_code": "de", "target_lang_code": "fr"}
    request = request_of(ChatCompletion, {"messages": [user([{"type": "text", "text": "Hallo", **languages}])]})
    assert (request.prompt[0]["content"], request.settings.chat_template_kwargs) == ("Hallo", languages)


def test_35_an_ollama_models_system_message_and_parameters_are_its_defaults(machine):
    root = machine / ".ollama/models"
    write_model(root / "blobs/sha256-model", script=["One", " two", " three", " four"])
    (root / "blobs/sha256-system").write_text("x" * 100)
    (root / "blobs/sha256-params").write_text(json.dumps({"stop": [" three"], "top_p": "high", "num_ctx": 9}))
    for name, kinds in ("base", ["model"]), ("made", ["model", "system", "params"]):
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{kind}"} for kind in kinds]
        manifest = root / "manifests/registry.ollama.ai/library" / name / "latest"
        manifest.parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"layers": layers}))
    with clients("made") as server:
        usual = server.ollama.chat("any", [HI])
        own = server.ollama.chat("any", [{"role": "system", "content": "x"}, HI], options={"stop": [" four"]})
    assert (usual.model, usual.message.content, own.message.content) == ("made:latest", "One two", "One two three")
    assert usual.prompt_eval_count - own.prompt_eval_count == 99


def test_36_a_context_carries_one_turn_into_the_next(server):
    client = ollama.Client(server.url)
    options = {"num_predict": 5}
    first = client.generate("any", "hi", system="Be brief.", options=options)
    assert (
        list(client.generate("any", "hi", system="Be brief.", options=options, stream=True))[-1].context
        == first.context
    )
    second = client.generate("any", "More.", context=first.context, options=options)
    messages = [{"role": "system", "content": "Be brief."}, HI, assistant(first.response), user("More.")]
    chat = client.chat("any", messages, options=options)
    assert (second.response, second.prompt_eval_count) == (chat.message.content, chat.prompt_eval_count)
    assert client.generate("any", "hi", system="Be brief.", context=[9000], options=options).response == first.response


def test_38_an_overflow_is_told_as_each_agent_expects(server, client):
    long = [user("x" * 3000)]
    for path in "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat":
        response = server.http.post(path, json={"messages": long, "input": long})
        assert response.status_code == 400
        assert "This model's maximum context length is 2048 tokens" in response.text
        assert ("prompt is too long" if path == "/v1/messages" else "context") in response.text
    *_, last = client.responses.create(model="any", input=long, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_47_a_silent_stream_of_responses_gets_events(endless):
    body = {"input": "x" * 200_000, "stream": True}
    with (
        serving(endless, "--gpu-layers", 0, "--ctx-size", 2**18, "--ping-interval", 0.05) as server,
        httpx.stream("POST", f"{server.url}/v1/responses", json=body, timeout=120) as response,
    ):
        lines = filter(None, response.iter_lines())
        events = [json.loads(line[5:]) for line in (next(lines) for _ in range(12)) if not line.startswith("event: ")]
    assert [event["type"] for event in events] == ["response.created", *["response.in_progress"] * 5]
    assert [event["sequence_number"] for event in events] == list(range(6))
