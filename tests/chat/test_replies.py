"""What models write, beyond what their templates show."""

import json

import pytest

from tests.support import templates as names
from tests.support.chats import HI, assistant, parsed, tool
from tests.support.replies import CALLS, SETTINGS, TOOLS
from tests.test_limits import cost

F = [("f", {"n": 1})]
XML_CALL = "<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"


@pytest.mark.parametrize("name", CALLS)
def test_48_a_call_in_the_models_own_form(chat_for, name):
    expected = ("", "", [("f", {"n": 1, "t": "TEXT"})])
    assert chat_for(name).parse(CALLS[name], **SETTINGS) == expected


@pytest.mark.parametrize("name", CALLS)
def test_a_grammar_takes_the_same_call(chat_for, name):
    reply = CALLS[name].removeprefix("<|python_tag|>")
    assert chat_for(name).allows(reply, tool_choice="required", **SETTINGS)
    any_keys = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    assert chat_for(name).allows(
        reply.replace('"false"', '"true"'), tool_choice="required", tools=any_keys, think=False
    )


@pytest.mark.parametrize("name", CALLS)
def test_32_arguments_are_sent_while_they_are_written(chat_for, name):
    parser = chat_for(name).prepare(**SETTINGS).parser
    before, _, after = CALLS[name].partition("TEXT")
    sent = "".join(part.call_text.arguments for part in parser.feed(before))
    for word in ["word "] * 80:
        sent += "".join(part.call_text.arguments for part in parser.feed(word))
    assert sent.rstrip() == '{"n": 1, "t": "' + "word " * 79 + "word"
    parts = parser.feed(after) + parser.finish()
    sent += "".join(part.call_text.arguments for part in parts if part.call_text)
    assert json.loads(sent) == parts[-1].tool_call.arguments == {"n": 1, "t": "word " * 80}


@pytest.mark.parametrize("name", CALLS)
def test_no_markup_is_left_wherever_the_limit_cuts_a_call(chat_for, name):
    start = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant" if name == names.GPT_OSS else "So.\n"
    for length in range(2, len(CALLS[name]) + 1):
        parser = chat_for(name).prepare(**SETTINGS).parser
        thinking, text, calls = parsed(parser, start + CALLS[name][:length], is_cut=True)
        assert (thinking, text.strip()) == ("", "So."), CALLS[name][:length]
        assert calls in ([], [("f", {"n": 1, "t": "TEXT"})])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>Four.", ("Hmm.", "Four.", [])),
        (f'{ANALYSIS} to=functions.f<|channel|>commentary json<|message|>{{"n": 1}}', ("Hmm.", "", F)),
        (f'{ANALYSIS}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"n": 1}}', ("Hmm.", "", F)),
        ('<|channel|>analysis to=functions.f<|message|>{"n": 1}', ("", "", F)),
        (
            "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant<|channel|>commentary to=functions.f "
            'json<|message|>{"n": 1}',
            ("", "Looking.", F),
        ),
        ('<|channel|>final <|constrain|>JSON<|message|>{"n": 1}', ("", '{"n": 1}', [])),
        ("<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "", [])),
        (f"{ANALYSIS}{ANALYSIS}<|channel|>final<|message|>Four.<|end|>", ("Hmm.\nHmm.", "Four.", [])),
    ],
)
def test_29_gpt_oss_channels(chat_for, reply, expected):
    assert chat_for(names.GPT_OSS).parse(reply, tools=TOOLS) == expected


def test_30_a_call_without_its_opener_is_one_and_a_mention_is_not(chat_for):
    chat = chat_for(names.QWEN_CODER)
    assert chat.parse(f"I will look.\n\n{XML_CALL}", tools=TOOLS) == ("", "I will look.", F)
    for prose in "Write <function=f> to call it.", "It starts with <function=f>", XML_CALL.replace("=f", "=other"):
        assert chat.parse(prose, tools=TOOLS) == ("", prose, [])


def test_31_a_call_inside_a_thought_counts_if_the_reply_ends_with_it(chat_for):
    chat = chat_for(names.QWEN_3_5)
    call = f"<tool_call>\n{XML_CALL}"
    assert chat.parse(f"Hmm.\n{call}", tools=TOOLS) == ("Hmm.", "", F)
    assert chat.parse(f"Hmm.\n{call}\n{call}\n</think>\n", tools=TOOLS) == ("Hmm.", "", F * 2)
    assert chat.parse(f"Say {call} then.\n</think>\n\nNo.", tools=TOOLS) == (f"Say {call} then.", "No.", [])
    assert chat.parse(f"Say {call}\n</think>\n\n{call}", tools=TOOLS) == (f"Say {call}", "", F)


@pytest.mark.parametrize(
    ("reply", "thinking"),
    [("<|channel>thought\nHmm.\n<channel|>Four.", "Hmm."), ("<channel|>Four.", ""), ("Four.<channel|>", "")],
)
def test_42_gemmas_channel_markers_with_thinking_off(chat_for, reply, thinking):
    assert chat_for(names.GEMMA_4).parse(reply, think=False) == (thinking, "Four.", [])


@pytest.mark.parametrize("reply", ["<think>\nHmm.\n</think>\n\nFour.", " [THINK]Hmm.[/THINK]Four."])
def test_thinking_whose_tags_the_template_does_not_name(chat_for, reply):
    assert chat_for(names.QWEN_2_5).parse(reply) == ("Hmm.", "Four.", [])


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        (names.GRANITE_3, "<think>Hmm.</think><response>Four.</response>", ("Hmm.", "Four.", [])),
        (names.GRANITE_3, '<|tool_call|>[{"arguments": {"n": 1}, "name": "f"}]', ("", "", F)),
        (names.GRANITE_3, "<tool_call>[]", ("", "", [])),
        (names.GRANITE_3, '[{"name": "f", "arguments": {"n": 1}}]', ("", "", F)),
        (names.LLAMA_3, '{"name": "f", "parameters": {"n": 1}}; {"name": "f"}', ("", "", [*F, ("f", {})])),
        (names.LLAMA_3, '{"type": "function", "function": {"name": "f", "parameters": {"n": 1}}}', ("", "", F)),
        (names.MISTRAL_NEMO, '[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]f[ARGS]{}', ("", "", [*F, ("f", {})])),
        (names.QWEN_3, '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}', ("", "", F)),
        (names.QWEN_3, "<tool_call>{'name': 'f', 'arguments': {n: 1,}</tool_call>", ("", "", F)),
        (names.QWEN_3, 'A<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>\n[B]', ("", "A\n[B]", F)),
        (
            names.LFM,
            "<|tool_call_start|>[f(t='it's', n=None)]<|tool_call_end|>",
            ("", "", [("f", {"t": "it's", "n": None})]),
        ),
        ("meetkai-functionary-medium-v3.2", 'all\n>>> 1 + 1\n2>>>f\n{"n": 1}', ("", ">>> 1 + 1\n2", F)),
        (
            "unsloth-Apriel-1.5",
            "Here are my reasoning steps:\nHmm.\n[BEGIN FINAL RESPONSE]\nFour.\n[END FINAL RESPONSE]\n",
            ("Hmm.", "Four.", []),
        ),
    ],
)
def test_other_habits_of_models(chat_for, name, reply, expected):
    assert chat_for(name).parse(reply, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (names.LLAMA_3, '{"name": "Ada", "born": 1815}'),
        (names.LLAMA_3, '[1, 2] {"name": "f"}'),
        (names.QWEN_3, "Put it between <tool_call> and </tool_call>, after </think>.\n"),
        (names.QWEN_3, "<tool_call>" + "[" * 5000 + "</tool_call>"),
        (names.QWEN_3, '<tool_call>{"tool": 1} is wrong.'),
        ("GLM-4.6", "Put it between <tool_call> and </tool_call>."),
        (names.QWEN_2_5, "  a < b, and <think> is a tag <"),
    ],
    ids=range(7),
)
def test_what_is_not_markup_stays_text(chat_for, name, text):
    assert chat_for(name).parse(text, **SETTINGS) == ("", text, [])


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"\ud83e\udd9c \ud83e \u00e9\x41 \d\/"', "🦜 \ufffd éA \\d/"),
        ('"two\nlines"', "two\nlines"),
        ("[1e999, NaN, -1.50, True]", ["1e999", "NaN", -1.5, True]),
    ],
)
def test_values_that_strict_json_refuses(chat_for, written, value):
    reply = f'<tool_call>{{"name": "f", "arguments": {{"t": {written}}}}}</tool_call>'
    assert chat_for(names.QWEN_3).parse(reply, tools=TOOLS)[2] == [("f", {"t": value})]


def test_unquoted_values_take_their_types_from_the_schema_through_references(chat_for):
    definitions = {"Code": {"type": "string"}, "Size": {"allOf": [{"type": "integer"}]}}
    maybe = {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]}
    properties = {
        "a": {"$ref": "#/$defs/Code"},
        "b": {"$ref": "#/$defs/Size"},
        "c": maybe,
        "d": maybe,
        "e": {"type": "integer"},
    }
    written = {"a": "12", "b": "12", "c": "None", "d": "12", "e": "many", "unknown": "[1]"}
    members = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in written.items())
    reply = f"<tool_call>\n<function=f>\n{members}</function>\n</tool_call>"
    calls = chat_for(names.QWEN_CODER).parse(reply, tools=[tool("f", properties, **{"$defs": definitions})])[2]
    assert calls == [("f", {"a": "12", "b": 12, "c": None, "d": "12", "e": "many", "unknown": [1]})]


def test_a_call_that_goes_wrong_after_its_start_ends_the_reply(chat_for):
    parser = chat_for(names.QWEN_3).prepare(tools=TOOLS).parser
    parts = parser.feed('<tool_call>{"name": "f", "arguments": {"n": one}}</tool_call> Done.')
    assert (parser.is_broken, [part.call_text.arguments for part in parts + parser.finish()]) == (True, ['{"n": '])


@pytest.mark.parametrize("name", [names.QWEN_3, names.GPT_OSS, "CohereForAI-c4ai-command-r7b-12-2024-tool_use"])
def test_thinking_comes_before_a_held_answer_in_which_nothing_is_markup(chat_for, name):
    answer = '"<think> <|end|> <tool_call>{"'
    reply = {
        names.QWEN_3: "<think>\nHmm.\n</think>\n\n",
        names.GPT_OSS: f"{ANALYSIS}<|channel|>final<|message|>",
    }.get(name, "<|START_THINKING|>Hmm.<|END_THINKING|><|START_RESPONSE|>") + answer
    settings = {"json_schema": {"type": "string"}, "think": True}
    assert chat_for(name).allows(reply, **settings)
    assert chat_for(name).parse(reply, **settings) == ("Hmm.", answer, [])
    assert name == names.GPT_OSS or not chat_for(name).allows(reply, **settings | {"think": False})


def test_a_continued_answer_goes_on_as_text(chat_for):
    chat = chat_for(names.GPT_OSS)
    messages = [HI, assistant("It is")]
    assert chat.prompt(messages, continues=True).endswith("<|start|>assistant<|channel|>final<|message|>It is")
    assert chat.parse(" four.<|end|>", messages, continues=True) == ("", " four.", [])


@pytest.mark.parametrize("name", [names.GEMMA_2, names.GRANITE_3])
def test_a_model_that_strays_has_its_text_left_free_and_a_call_held_once_begun(chat_for, name):
    good = "So: " + CALLS[name].replace("<|tool_call|>", "<tool_call>")
    replies = "Just <b>text</b>", good, good.replace('"f"', '"other"'), good[:20]
    assert [chat_for(name).allows(reply, tools=TOOLS) for reply in replies] == [True, True, False, False]


LONG_REPLIES = {
    "text": lambda size: "a <b> [c] " * size,
    "space": lambda size: "a" + " \n" * 5 * size,
    "a string": lambda size: CALLS[names.QWEN_3].replace("TEXT", "a\\n</tool_call>" * size),
    "calls": lambda size: CALLS[names.QWEN_3] * (size // 5),
    "false starts": lambda size: '<tool_call>{"a' * size,
    "calls in a thought": lambda size: "<think>" + f"{CALLS[names.QWEN_3]} or " * (size // 5),
    "arguments first": lambda size: '<tool_call>{"arguments": {"t": "' + "some text " * size + '"}, "name": "f"}',
}


@pytest.mark.parametrize("name", LONG_REPLIES)
def test_each_token_costs_the_same_however_long_the_reply_is(chat_for, name):
    def reading(size):
        parser = chat_for(names.QWEN_3).prepare(tools=TOOLS).parser
        reply = LONG_REPLIES[name](size)
        return cost(lambda: parsed(parser, (reply[at : at + 4] for at in range(0, len(reply), 4))))

    reading(10)
    calls, peak = reading(50)
    more_calls, higher_peak = reading(500)
    assert more_calls < 11 * calls
    assert higher_peak < 15 * peak
