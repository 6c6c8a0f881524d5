"""Schemathesis, on a description of the routes that is made from the protocols' own models."""

import pytest
import schemathesis
from hypothesis import HealthCheck, settings
from pydantic import TypeAdapter
from pydantic.json_schema import models_json_schema
from schemathesis.checks import not_a_server_error

from localspec.data.request import Settings
from localspec.server.protocols import (
    anthropic,
    base,
    llama_completions,
    llama_server,
    ollama,
    openai,
    openai_completions,
    responses,
)
from tests.support.processes import DEADLINE, serving

BODIES = {
    "/v1/chat/completions": openai._ChatBody,
    "/v1/completions": openai_completions._Body,
    "/v1/responses": responses._Body,
    "/v1/messages": anthropic._Body,
    "/v1/messages/count_tokens": anthropic._Body,
    "/api/chat": ollama._ChatBody,
    "/api/generate": ollama._GenerateBody,
    "/completion": llama_completions._CompletionBody,
    "/infill": llama_completions._InfillBody,
    "/apply-template": openai._ChatBody,
    "/tokenize": llama_server._Tokenize,
    "/detokenize": llama_server._Detokenize,
}


def description():
    models = [(model, "validation") for model in BODIES.values()]
    references, shared = models_json_schema(models, ref_template="#/components/schemas/{model}")
    options = TypeAdapter(Settings).json_schema()["properties"]
    paths = {}
    answers = {"default": {"description": "Any answer"}}
    for path, model in BODIES.items():
        body = shared["$defs"][references[model, "validation"]["$ref"].rpartition("/")[2]]
        body = {**body, "properties": {name: options[name] for name in base._SETTINGS} | body["properties"]}
        content = {"required": True, "content": {"application/json": {"schema": body}}}
        paths[path] = {"post": {"requestBody": content, "responses": answers}}
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    paths["/v1/models/{name}"] = {"get": {"parameters": [name], "responses": answers}}
    info = {"title": "localspec", "version": "1"}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": shared["$defs"]}}


schema = schemathesis.openapi.from_dict(description())
schema.config.phases.coverage.enabled = False  # thousands of cases for each route, which `st run` is better for


@pytest.fixture(scope="module")
def short_context(tiny):
    with serving(tiny, "--gpu-layers", 0, "--ctx-size", 96) as process:
        yield process


@schema.parametrize()
@settings(max_examples=40, derandomize=True, suppress_health_check=list(HealthCheck))
def test_no_request_gets_a_server_error(short_context, case):
    case.call_and_validate(base_url=short_context.url, checks=[not_a_server_error], timeout=DEADLINE)
