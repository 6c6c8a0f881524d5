"""Formats and constraints through a whole model, drafted and not."""

import json

import jsonschema
import pytest

import localspec
from tests.support import agent
from tests.support import templates as names
from tests.support.chats import HI, tool
from tests.support.processes import localspec as command
from tests.support.replies import CALLS, TOOLS
from tests.support.templates import templates
from tests.support.tiny_models import EOS, TEMPLATE, write_model

SMALL = {"colour": {"type": "string", "enum": ["red", "blue"]}, "on": {"type": "boolean"}, "z": {"type": "null"}}
RANDOM = {"temperature": 20, "top_p": 1, "min_p": 0}
THINKING = TEMPLATE + "{% if enable_thinking is not false %}<think>{% endif %}"


def loaded(path, **options):
    """It drafts for itself."""
    return localspec.load(path, draft=path, gpu_layers=0, threads=1, lookup_history=False, **options)


def same_drafted_or_not(model, **options):
    reply = model.chat("hi", draft_tokens=5, **options)
    assert reply.tokens == model.chat("hi", draft_tokens=0, **options).tokens
    assert reply.timings.accepted > len(reply.tokens) / 3
    return reply


@pytest.mark.parametrize("name", [*CALLS, "Kimi-K3", "thinkingmachines-Inkling", "meetkai-functionary-medium-v3.2"])
def test_a_model_that_must_call_writes_valid_calls_whatever_is_drafted(tmp_path, name):
    controls = ["<|tool_call>", "<tool_call|>", '<|"|>', "[TOOL_CALLS]", "<|channel|>", "<|tool_call_start|>"]
    path = write_model(
        tmp_path / "m.gguf", template=templates()[name], words=["▁", *controls], controls=controls, context=8192
    )
    tools = [tool("first", SMALL, ["on"]), tool("second", SMALL, ["on"])]
    options = {"tools": tools, "logit_bias": {EOS: 5}, "think": False, "thinking_budget": 3, **RANDOM}
    with loaded(path) as model:
        for seed, choice in enumerate(["required"] * 3 + [{"type": "function", "function": {"name": "second"}}]):
            reply = same_drafted_or_not(model, seed=seed, tool_choice=choice, **options)
            assert (reply.finish_reason, reply.text, reply.unfinished_call) == ("tool_calls", "", None)
            for made in reply.tool_calls:
                jsonschema.validate(made.arguments, tools[0]["function"]["parameters"])
        assert [made.name for made in reply.tool_calls] == ["second"]


@pytest.mark.parametrize("budget", [0, 1, 12])
@pytest.mark.parametrize("schema", [None, {"enum": [12, 34]}], ids=["free", "held"])
def test_a_thought_is_closed_when_its_budget_is_spent(tmp_path, budget, schema):
    letters = dict.fromkeys(range(100, 120), 100)
    with loaded(write_model(tmp_path / "m.gguf", template=THINKING)) as model:
        options = {"json_schema": schema, "logit_bias": letters, "max_tokens": 40, "seed": 1}
        reply = same_drafted_or_not(model, thinking_budget=budget, **options)
        assert reply.thinking == model.chat("hi", **options).thinking[:budget]
        assert len(reply.thinking) == budget
        assert json.loads(reply.text) in (12, 34) if schema else reply.text.isalpha()


def test_a_budget_waits_for_a_whole_character_and_opens_the_answers_channel(chat_for):
    chat = chat_for(names.GPT_OSS)
    constraint = chat.prepare(thinking_budget=2).constraint
    tokens = chat.prompter.tokenize("<|channel|>analysis<|message|>a龘", is_prompt=False)
    assert constraint.allows(tokens)
    while (token := constraint.forced(tokens)) is not None:
        assert constraint.allowed(tokens).nonzero()[0].tolist() == [token]
        tokens.append(token)
    text = b"".join(map(chat.vocabulary.piece, tokens)).decode()
    assert text.endswith("a龘<|end|><|start|>assistant<|channel|>final<|message|>")


def test_a_budget_leaves_a_short_thought_and_a_call_inside_one_alone(chat_for):
    chat = chat_for(names.QWEN_3_5)
    assert chat.allows("Hmm.</think>" + "An answer. " * 9, thinking_budget=20)
    assert chat.allows("Hmm." + CALLS[names.QWEN_CODER], thinking_budget=20, tools=TOOLS)
    assert not chat.allows("Hmm. " * 9, thinking_budget=20)
    assert not chat.allows("Hmm.</think><think>" + "Hmm. " * 3, thinking_budget=20)


def test_a_draft_past_what_the_grammar_can_follow_changes_nothing(tmp_path):
    words = " | ".join(f'"w{at}"' for at in range(2100))
    grammar = f'root ::= "It is" (" Paris." | " zq: " ({words}) | " x" endless)\nendless ::= "x" endless'
    path = write_model(tmp_path / "m.gguf", words=["▁"])
    with localspec.load(path, draft=None, gpu_layers=0, temperature=0, logit_bias={3 + ord("P"): 100}) as model:
        for prediction in "It is zq: w7", "It is xxxxxxxx":
            reply = model.chat("hi", grammar=grammar, prediction=prediction, draft_tokens=16)
            assert (reply.text, reply.usage.completion_tokens) == ("It is Paris.", 13)


def test_a_call_that_the_limit_cuts_is_given_as_far_as_it_got(tmp_path):
    path = write_model(tmp_path / "m.gguf", template=agent.TEMPLATE, script=agent.SCRIPT, controls=agent.SCRIPT[:1])
    with loaded(path, tools=agent.TOOLS) as model:
        assert model.chat("hi", max_tokens=5).text == agent.ANSWER
        reply = model.chat("hi", stop='"days')
    assert (reply.text, reply.tool_calls, reply.unfinished_call.name) == (agent.ANSWER, (), "weather")
    assert reply.unfinished_call.arguments == '{"city": "Orléans"'


def test_45_a_files_second_template_is_used_with_tools_and_only_then(tmp_path):
    keys = {"tokenizer.chat_template.tool_use": "x" * 1000 + agent.TEMPLATE}
    path = write_model(tmp_path / "m.gguf", keys=keys)
    with loaded(path, max_tokens=1) as model:
        options = [{}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": TOOLS}]
        assert [model.chat([HI], **each).usage.prompt_tokens > 1000 for each in options] == [False, False, True]
    assert (
        "Chat format         learnt from the template; no thinking; calls after <tool_call>, with JSON arguments"
        in (command("doctor", write_model(tmp_path / "qwen.gguf", template=templates()[names.QWEN_2_5])).stdout)
    )


def test_46_a_suppressed_token_is_never_written(tmp_path, tiny):
    with loaded(tiny, temperature=0, max_tokens=30) as model:
        wanted = model.chat("hi").tokens[:5]
    path = write_model(tmp_path / "m.gguf", keys={"tokenizer.ggml.suppress_tokens": list(wanted)})
    with localspec.load(path, draft=tiny, gpu_layers=0, temperature=0, max_tokens=30) as model:
        assert not set(same_drafted_or_not(model).tokens) & set(wanted)
        assert not set(model.complete("user: hi\nassistant:").tokens) & set(wanted)


def test_46_a_files_sampling_keys_are_the_defaults(tmp_path):
    keys = {"general.sampling.top_k": 1, "general.sampling.temp": 50.0, "general.sampling.top_p": 7.0}
    path = write_model(tmp_path / "m.gguf", keys=keys)
    options = {"max_tokens": 12, "seed": 1}
    with loaded(path, **options) as model:
        greedy = model.chat("hi", temperature=0).text
        assert model.chat("hi").text == greedy
        sampled = model.chat("hi", top_k=40).text
        assert greedy != sampled == model.chat("hi", top_k=40, temperature=50).text
    flags = ["chat", path, "-p", "hi", "--max-tokens", 12, "--seed", 1, "--json"]
    assert [json.loads(command(*flags, *more).stdout)["text"] for more in ([], ["--top-k", 40])] == [greedy, sampled]
