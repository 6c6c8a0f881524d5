"""Tool calls and thinking. A real template writes each call, so the syntax under test is the model's own."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import localspec
from localspec.chat import tool_syntax
from localspec.chat.splitter import Splitter, Thinking
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from tests.chat.test_template import REAL_TEMPLATES
from tests.support import agent
from tests.support.engines import engine_of
from tests.support.tiny_models import EOS, write_model

SYNTAXES = {
    "Qwen-Qwen2.5-7B-Instruct": tool_syntax.QWEN,
    "Qwen-Qwen3-0.6B": tool_syntax.QWEN,
    "Qwen3.5-4B": tool_syntax.QWEN_XML,
    "google-gemma-2-2b-it": None,
    "google-gemma-4-31B-it": tool_syntax.GEMMA_4,
    "meta-llama-Llama-3.1-8B-Instruct": tool_syntax.LLAMA_3,
    "meta-llama-Llama-3.2-3B-Instruct": tool_syntax.LLAMA_3,
    "mistralai-Mistral-Nemo-Instruct-2407": tool_syntax.MISTRAL,
}
OWN_TEMPLATES = {
    "own": agent.TEMPLATE,
    "no tools": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
}
TEMPLATES = OWN_TEMPLATES | {path.stem: path.read_text(encoding="utf-8") for path in REAL_TEMPLATES}
HI = {"role": "user", "content": "hi"}
ARGUMENTS = {
    "code": 'if a < b:\n    say("é", {x: 1}) </tool_call>',
    "count": 2,
    "deep": {"list": [1.5, "a"]},
    "digits": "12",
    "on": True,
}
TYPES = {"code": "string", "count": "integer", "deep": "object", "digits": "string", "on": "boolean"}
SMALL = {
    "type": "object",
    "properties": {
        "colour": {"type": "string", "enum": ["red", "blue"]},
        "on": {"type": "boolean"},
        "z": {"type": "null"},
    },
    "required": ["on"],
}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


def call(name, arguments, identifier="call_1"):
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def split(splitter, pieces):
    parts = [part for piece in pieces for part in splitter.feed(piece)] + splitter.finish()
    calls = [(part.tool_call.name, part.tool_call.arguments) for part in parts if part.tool_call]
    return "".join(part.thinking for part in parts), "".join(part.text for part in parts), calls


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    controls = ["<|tool_call>", "<tool_call|>", '<|"|>', "[TOOL_CALLS]", "<|python_tag|>", "<|eot_id|>"]
    path = tmp_path_factory.mktemp("tools") / f"{request.param}.gguf"
    write_model(path, template=TEMPLATES[request.param], words=["▁", *controls], controls=controls, context=8192)
    with localspec.load(path, draft=path, gpu_layers=0, think=False, lookup_history=False) as loaded:
        yield loaded


def test_the_syntax_is_told_from_the_template():
    assert {name: tool_syntax.syntax_of(TEMPLATES[name]) for name in TEMPLATES} == {
        name: {"own": tool_syntax.QWEN, **SYNTAXES}.get(name) for name in TEMPLATES
    }


def test_what_the_template_writes_is_read_back(model):
    prompter = engine_of(model).prompter
    syntax = engine_of(model).prompter._syntax
    tools = [tool("run", {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}})]
    expected = [("run", ARGUMENTS), ("run", {"count": 3})][: 2 if syntax.separator else 1]
    turn = {"role": "assistant", "content": None, "tool_calls": [call(*each) for each in expected]}
    settings = Settings(tools=tools, think=False)
    text = prompter._render(messages := as_messages([HI, turn]), Request(messages, settings))
    start = text.rindex(
        '{"name": "run", "parameters"' if syntax.is_bare else syntax.opener,
        0,
        text.index("if a < b") + 60 * syntax.is_bare,
    )
    end = (
        text.rindex(syntax.closer) + len(syntax.closer)
        if syntax.closer
        else text.rindex("}" + syntax.brackets[1]) + 1 + len(syntax.brackets[1])
    )
    for pieces in [text[start:end]], text[start:end]:
        assert split(prompter.prepare(Request([HI], settings)).splitter, pieces) == ("", "", expected)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "second"}}], ids=["any", "named"]
)
def test_a_model_that_must_call_writes_valid_calls_whatever_is_drafted(model, choice):
    options = {"tools": [tool("first", SMALL), tool("second", SMALL)], "tool_choice": choice, "logit_bias": {EOS: 5}}
    names = set()
    for seed in range(6):
        options |= {"temperature": 20, "top_p": 1, "min_p": 0, "seed": seed}
        reply = model.chat("hi", draft_tokens=5, **options)
        assert (reply.finish_reason, reply.text) == ("tool_calls", "")
        assert reply.tokens == model.chat("hi", draft_tokens=0, **options).tokens
        assert reply.timings.accepted > len(reply.tokens) / 2
        for made in reply.tool_calls:
            jsonschema.validate(made.arguments, SMALL)
            names.add(made.name)
    assert names == ({"first", "second"} if choice == "required" else {"second"})


def test_the_grammar_takes_free_text_and_nested_values(model):
    prompter = engine_of(model).prompter
    syntax = engine_of(model).prompter._syntax
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
    settings = Settings(tools=[tool("run", schema)], tool_choice="required", think=False)
    values = json.dumps(ARGUMENTS, ensure_ascii=False)
    xml = "".join(
        f"<parameter={k}>\n{v if isinstance(v, str) else json.dumps(v)}\n</parameter>\n" for k, v in ARGUMENTS.items()
    )
    gemma = f"code:~{ARGUMENTS['code']}~,count:2,deep:{{list:[1.5,~a~]}},digits:~12~,on:true".replace("~", '<|"|>')
    text = {
        tool_syntax.QWEN: f'<tool_call>\n{{"name": "run", "arguments": {values}}}\n</tool_call>',
        tool_syntax.QWEN_XML: f"<tool_call>\n<function=run>\n{xml}</function>\n</tool_call>",
        tool_syntax.LLAMA_3: f'{{"name": "run", "parameters": {values}}}',
        tool_syntax.MISTRAL: f'[TOOL_CALLS][{{"name": "run", "arguments": {values}}}]',
        tool_syntax.GEMMA_4: f"<|tool_call>call:run{{{gemma}}}<tool_call|>",
    }[syntax]
    prepared = prompter.prepare(Request([HI], settings))
    assert prepared.constraint.allows([*prompter.tokenize(text, is_prompt=False), EOS])
    assert not prepared.constraint.allows(prompter.tokenize(text.replace("2", "two", 1), is_prompt=False))
    assert split(prepared.splitter, text) == ("", "", [("run", ARGUMENTS)])


def test_an_agents_history_reaches_the_model(model):
    calls = [call("first", {"colour": "teal"}, "toolu_1"), call("first", {"colour": "plum"}, "toolu_2")]
    messages = [
        {"role": "system", "content": "Rule one."},
        HI,
        {"role": "assistant", "content": None, "tool_calls": calls},
    ]
    messages += [{"role": "tool", "tool_call_id": f"toolu_{n}", "content": f"Result {n}."} for n in (1, 2)]
    messages += [{"role": "assistant", "content": "Done."}, {"role": "system", "content": "Rule two."}, HI]
    request = Request(as_messages(messages), Settings(tools=[tool("first", SMALL)]))
    text = engine_of(model).prompter._render(request.prompt, request)
    assert [
        word for word in ("Rule one", "teal", "plum", "Result 1", "Result 2", "Rule two", "blue") if word not in text
    ] == []


@pytest.mark.parametrize("think", [True, False])
def test_thinking_follows_the_switch_and_comes_before_a_schema(model, think):
    prompter = engine_of(model).prompter
    request = Request([HI], Settings(chat_template_kwargs={"enable_thinking": think}, json_schema={"const": 1}))
    prepared = prompter.prepare(request)
    thinking = prompter.thinking
    assert bool(thinking) == (model.info.name in ("own", "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it"))
    opener, closer = thinking or ("<think>", "</think>")
    text = f"{'' if model.info.name == 'Qwen3.5-4B' else opener}\nHmm.\n{closer}\n1"
    thinks = think and bool(thinking)
    assert prepared.constraint.allows([*prompter.tokenize(text, is_prompt=False), EOS]) == thinks
    assert split(prepared.splitter, text)[:2] == (("Hmm.", "1") if thinks else ("", text))


def test_the_general_form_leaves_text_free_and_holds_a_call_once_begun(tmp_path):
    with localspec.load(write_model(tmp_path / "m.gguf", words=["▁"])) as loaded:
        prompter = engine_of(loaded).prompter
        allows = prompter.prepare(Request([HI], Settings(tools=agent.TOOLS))).constraint.allows
        good = 'So: <tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
        texts = "Just <b>text</b>", good, good.replace("clock", "other"), good[:20]
        assert [allows([*prompter.tokenize(text, is_prompt=False), EOS]) for text in texts] == [
            True,
            True,
            False,
            False,
        ]


@pytest.mark.parametrize(
    ("syntax", "text", "calls"),
    [
        (tool_syntax.LLAMA_3, '{"name": "Ada", "born": 1815}', []),
        (tool_syntax.LLAMA_3, '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "f"}', [("f", {}), ("f", {})]),
        (tool_syntax.MISTRAL_NAMED, '[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]f[ARGS]{}', [("f", {"a": 1}), ("f", {})]),
        (tool_syntax.QWEN, '<tool_call>{"name": "f", "arguments": "{}"}', [("f", {})]),
        (tool_syntax.QWEN, '<tool_call>{"name": "f", "argum', []),
        (tool_syntax.QWEN, "<tool_call>" + "[" * 5000 + "</tool_call>", []),
    ],
    ids=["an answer", "two", "named", "unclosed", "cut", "deep"],
)
def test_what_is_not_a_call_stays_text(syntax, text, calls):
    assert split(Splitter(syntax=syntax, tools={"f": {}}), text) == ("", "" if calls else text, calls)


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call>",
    "<tool_call|>",
    "[TOOL_CALLS]",
    "<",
    " ",
    "\n",
    "a",
]
FRAGMENTS += ['{"name": "f"}', "call:f{}", "<function=f></function>", "<parameter=a>", '<|"|>', "{", "[", "]"]


@given(
    syntax=st.sampled_from([*dict.fromkeys(SYNTAXES.values())]),
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=12),
    is_thinking=st.booleans(),
)
def test_how_the_reply_is_cut_into_tokens_changes_nothing(syntax, fragments, is_thinking):
    def result(pieces):
        return split(Splitter(Thinking("<think>", "</think>"), is_thinking, syntax, {"f": {}}), pieces)

    text = "".join(fragments)
    assert result([text]) == result(fragments) == result(text)


def test_a_suffix_goes_between_the_models_own_markers(tmp_path):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    with localspec.load(write_model(tmp_path / "m.gguf", words=markers, controls=markers)) as loaded:
        tokens = engine_of(loaded).prompter.tokens(Request("x", Settings(), suffix="y"))
        assert tokens == engine_of(loaded).prompter.tokenize("<|fim_prefix|>x<|fim_suffix|>y<|fim_middle|>")
