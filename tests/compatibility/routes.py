"""Asks a running server every route, and describes what it takes and gives as plain facts."""

import json
from contextlib import contextmanager

import httpx

from tests.support import agent
from tests.support.processes import serving
from tests.support.tiny_models import write_model

USER = [{"role": "user", "content": "hi"}]
FUNCTIONS = [tool["function"] for tool in agent.TOOLS]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "additionalProperties": False}
SHARED_FIELDS = {
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "repeat_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "seed": 1,
    "max_tokens": 3,
    "stop": ["x"],
    "draft_tokens": 2,
    "accept": "top-k:2",
    "lookup_history": False,
    "grammar": 'root ::= "a"',
    "json_schema": SCHEMA,
    "chat_template_kwargs": {"enable_thinking": False},
    "stream": False,
}
OPENAI_FIELDS = {
    "stream_options": {"include_usage": True},
    "max_completion_tokens": 3,
    "logit_bias": {"5": -100},
    "n": 2,
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
}
OLLAMA_FIELDS = {"options": {"num_predict": 3}, "format": "json", "think": False, "logprobs": True, "top_logprobs": 2}
CHAT = (
    {"messages": USER, "tools": agent.TOOLS, "logprobs": True, "token_sources": True},
    {
        **SHARED_FIELDS,
        **OPENAI_FIELDS,
        "prediction": {"type": "content", "content": "a"},
        "top_logprobs": 2,
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "reasoning_effort": "none",
        "continue_final_message": False,
    },
)
COMPLETIONS = ({"prompt": "hi"}, {**SHARED_FIELDS, **OPENAI_FIELDS, "suffix": "", "logprobs": 2, "echo": True})
RESPONSES = (
    {"input": USER, "tools": [{"type": "function", **function} for function in FUNCTIONS]},
    {
        **SHARED_FIELDS,
        "instructions": "Be kind.",
        "max_output_tokens": 3,
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "none"},
    },
)
ANTHROPIC_TOOLS = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
MESSAGES = (
    {"messages": USER, "tools": ANTHROPIC_TOOLS, "thinking": {"type": "enabled"}},
    {
        **SHARED_FIELDS,
        "system": "Be kind.",
        "stop_sequences": ["x"],
        "tool_choice": {"type": "none"},
        "output_config": {"format": {"schema": SCHEMA}},
    },
)
# By path: a body, and further fields that are each added to it.
POSTS = {
    "/v1/chat/completions": CHAT,
    "/chat/completions": (CHAT[0], {}),
    "/v1/completions": COMPLETIONS,
    "/completions": (COMPLETIONS[0], {}),
    "/v1/responses": RESPONSES,
    "/responses": (RESPONSES[0], {}),
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": (MESSAGES[0], {"system": "Be kind."}),
    "/api/chat": ({"messages": USER, "tools": agent.TOOLS}, {**SHARED_FIELDS, **OLLAMA_FIELDS}),
    "/api/generate": ({"prompt": "hi"}, {**SHARED_FIELDS, **OLLAMA_FIELDS, "suffix": "", "system": "a", "raw": True}),
    "/api/show": ({"model": "any"}, {}),
    "/tokenize": ({"content": "hi"}, {"add_special": True, "with_pieces": True}),
    "/detokenize": ({"tokens": [70]}, {}),
}
GETS = ("/health", "/props", "/v1/models", "/models", "/v1/models/any", "/api/tags", "/api/ps", "/api/version")
NO_FIELD_TAKES_THIS = [[0.5]]


def route_facts(folder):
    facts = set()
    with _client(folder) as http:
        for path in GETS:
            facts |= _answer_facts(f"GET {path}", http.get(path))
        facts.add(f"GET / gives {http.get('/').headers['content-type']}")
        metrics = [line.split()[0] for line in http.get("/metrics").text.splitlines() if not line.startswith("#")]
        facts |= {f"GET /metrics gives {name}" for name in metrics}
        for path, (body, fields) in POSTS.items():
            facts |= _post_facts(http, path, body, fields)
    return facts


@contextmanager
def _client(folder):
    path = write_model(folder / "agent.gguf", template=agent.TEMPLATE, script=agent.SCRIPT, controls=agent.SCRIPT[:1])
    with (
        serving(path, "--gpu-layers", 0, "--draft", "none", "--seed", 1, "--max-tokens", 40) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        yield http


def _post_facts(http, path, body, fields):
    facts = set()
    for stream in (False, True):
        subject = f"POST {path}{', streamed,' * stream}"
        for name, value in {"model": "any", **fields}.items():
            answer = http.post(path, json={**body, name: value, "stream": stream})
            facts.add(f"{subject} with {name} answers {answer.status_code}")
            facts |= _answer_facts(subject, answer)
    # Unknown fields are ignored, so only a refusal shows that a field is read.
    for name in {**body, **fields}:
        answer = http.post(path, json={**body, name: NO_FIELD_TAKES_THIS})
        if answer.status_code == 400:
            facts.add(f"POST {path} reads {name}")
            facts |= _answer_facts(f"POST {path}, refused,", answer)
    return facts


def _answer_facts(subject, answer):
    lines = [line.removeprefix("data: ") for line in answer.text.splitlines()]
    facts = {f"{subject} sends {line}" for line in lines if line.startswith(("event: ", "[DONE]"))}
    facts.add(f"{subject} answers {answer.status_code} as {answer.headers['content-type']}")
    for document in (json.loads(line) for line in lines if line.startswith("{")):
        facts |= {f"{subject} gives {field}" for field in fields_of(document)}
    return facts


def fields_of(value, path=""):
    """Each leaf's path and JSON type. Keys that are a model's text, or the request's echo, are left out."""
    if path.endswith((".tools", "logprobs.top_logprobs[]")):
        yield path
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from fields_of(member, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path}: list"
        for member in value:
            yield from fields_of(member, f"{path}[]")
    elif value is None:
        yield path
    else:
        yield path
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"
