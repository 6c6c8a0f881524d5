"""/completion, /infill and /apply-template."""

import json

import pytest

from tests.server.stores import HI, serving_from
from tests.support.tiny_models import write_model

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]


def complete(server, **fields):
    return server.http.post("/completion", json={"prompt": "hi", "n_predict": 8, **fields})


def test_a_completion_whole_streamed_and_from_tokens(server):
    expected = server.http.post("/v1/completions", json={"prompt": "hi", "max_tokens": 8}).json()["choices"][0]["text"]
    whole = complete(server, return_tokens=True, n_probs=2).json()
    assert (whole["content"], whole["stop_type"], whole["truncated"]) == (expected, "limit", False)
    assert (whole["tokens_predicted"], whole["tokens_evaluated"], whole["timings"]["predicted_n"]) == (8, 3, 8)
    assert [entry["top_logprobs"][0]["id"] for entry in whole["completion_probabilities"]] == whole["tokens"]
    chunks = [json.loads(line[6:]) for line in complete(server, stream=True).text.split("\n\n")[:-1]]
    assert "".join(chunk["content"] for chunk in chunks) == expected
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    tokens = server.http.post("/tokenize", json={"content": "hi", "add_special": True}).json()["tokens"]
    assert [each["content"] for each in complete(server, prompt=["hi", tokens]).json()] == [expected] * 2
    banned = complete(server, return_tokens=True, logit_bias=[[whole["tokens"][0], False]]).json()
    assert whole["tokens"][0] not in banned["tokens"]


def test_how_a_completion_ends(server):
    ended = complete(server, grammar='root ::= "yes"').json()
    stopped = complete(server, grammar='root ::= "yes"', stop=["s"]).json()
    assert [(each["content"], each["stop_type"]) for each in (ended, stopped)] == [("yes", "eos"), ("ye", "word")]
    only_cached = complete(server, prompt="to be cached", n_predict=0).json()
    assert (only_cached["content"], only_cached["tokens_predicted"]) == ("", 0)
    assert complete(server, prompt="to be cached!").json()["tokens_cached"] == only_cached["tokens_evaluated"]


def test_the_template_is_applied(server):
    assert server.http.post("/apply-template", json={"messages": HI}).json() == {"prompt": "user: hi\nassistant:"}


@pytest.mark.parametrize(
    ("markers", "start"),
    [
        (MARKERS, "<|repo_name|>myproject\n<|file_sep|>near.py\nx=1<|file_sep|>filename\n"),
        (MARKERS[:3], "\n\n--- snippet ---\n\nx=1"),
    ],
    ids=["repository", "plain"],
)
def test_infill_puts_the_files_that_fit_before_the_prompt(tmp_path, markers, start):
    path = write_model(tmp_path / "coder.gguf", words=markers, controls=markers)
    files = [{"filename": "long.py", "text": "y" * 3000}, {"filename": "near.py", "text": "x=1"}]
    body = {"input_prefix": "f(", "prompt": "x", "input_suffix": ")", "input_extra": files, "n_predict": 4}
    with serving_from(tmp_path, path, "--log-prompts") as server:
        assert server.http.post("/infill", json=body).json()["tokens_predicted"] == 4
    logged = json.loads(server.said.partition("prompt: ")[2].partition("\n")[0])
    assert logged.replace("\u2581", " ") == f"<s>{start}<|fim_prefix|>f(x<|fim_suffix|>)<|fim_middle|>"


def test_infill_needs_its_tokens(server):
    response = server.http.post("/infill", json={"input_prefix": "a", "input_suffix": ""})
    assert (response.status_code, "no fill-in-the-middle" in response.text) == (400, True)
