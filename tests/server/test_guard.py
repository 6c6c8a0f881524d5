import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from localspec.server import page
from tests.support.processes import DEADLINE, serving


@pytest.fixture(scope="module")
def guarded(tiny):
    flags = "--api-key", "sesame", "--allow-host", "LLM.example.com", "--allow-origin", "https://chat.example.com/"
    with serving(tiny, *flags) as process:
        yield process


@pytest.mark.parametrize(
    ("header", "value", "flag"),
    [
        ("host", "localhost:8080", None),
        ("host", "[::1]:8080", None),
        ("host", "192.168.1.9", None),
        ("host", "host.docker.internal:8080", None),
        ("host", "rebound.example.com:8080", "--allow-host"),
        ("host", "localhost.example.com", "--allow-host"),
        ("host", "[", "--allow-host"),
        ("origin", "vscode-webview://abc", None),
        ("origin", "http://localhost:3000", None),
        ("origin", "https://page.example.com", "--allow-origin"),
        ("origin", "http://192.168.1.9", "--allow-origin"),
        ("origin", "http://localhost.example.com", "--allow-origin"),
        ("origin", "null", "--allow-origin"),
    ],
)
def test_web_pages_are_kept_out_and_programs_let_in(server, header, value, flag):
    response = httpx.post(f"{server.url}/tokenize", json={"content": "a"}, headers={header: value})
    assert response.status_code == (403 if flag else 200)
    assert not flag or flag in response.json()["error"]["message"]
    assert response.headers.get("access-control-allow-origin") == (value if header == "origin" and not flag else None)


def test_the_flags_let_others_in_and_a_preflight_needs_no_key(guarded):
    headers = {"host": "llm.example.com", "origin": "https://chat.example.com"}
    response = httpx.options(
        f"{guarded.url}/v1/models", headers=headers | {"access-control-request-headers": "x-api-key"}
    )
    assert (response.status_code, response.headers["access-control-allow-headers"]) == (204, "x-api-key")
    assert response.headers["access-control-allow-origin"] == headers["origin"]


def test_the_key_guards_all_but_health_and_the_page(guarded):
    def status(path, **headers):
        return httpx.get(
            guarded.url + path, headers={name.replace("_", "-"): v for name, v in headers.items()}
        ).status_code

    assert {status(path) for path in ("/", "/health", *(route.path for route in page.routes()))} == {200}
    assert {status(path) for path in ("/v1/models", "/props", "/metrics", "/api/tags", "/v1/messages", "/none")} == {
        401
    }
    assert (
        httpx.post(f"{guarded.url}/api/pull").status_code
        == httpx.delete(f"{guarded.url}/api/delete").status_code
        == 401
    )
    assert status("/props", authorization="Bearer sesame") == status("/props", x_api_key="sesame") == 200
    assert status("/props", authorization="Bearer sesam") == status("/props", x_api_key="é".encode()) == 401


NAMES = """messages role content type text tools tool_choice function name parameters arguments tool_calls input prompt
suffix system options format schema json_schema response_format stream n logprobs stop thinking think input_schema
tokens properties required enum grammar chat_template_kwargs accept logit_bias reasoning output allowed_tools"""
WORDS = st.sampled_from(
    [*NAMES.split(), "user", "assistant", "tool", "object", "tool_use", "tool_result", "function_call", ""]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)
PATHS = "/v1/chat/completions /v1/completions /v1/responses /v1/messages /api/chat /api/generate /tokenize /detokenize"


@pytest.mark.parametrize("path", PATHS.split())
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(fields=st.dictionaries(WORDS, VALUES, max_size=2), in_message=st.dictionaries(WORDS, VALUES, max_size=1))
def test_no_body_gets_a_server_error(server, path, fields, in_message):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "x", **in_message}]
    body = {"messages": messages, "input": messages, "prompt": "hi", "content": "hi", "tokens": [5], "max_tokens": 2}
    assert server.http.post(path, json=body | fields, timeout=DEADLINE).status_code in (200, 400)
