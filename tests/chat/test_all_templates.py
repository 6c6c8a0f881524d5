"""Every template that llama.cpp ships. The replies are written by the template, not by what was learnt from it."""

import json
import os

import pytest

from localspec import InvalidInputError
from tests.support.chats import assistant, call, calling, chat_with, result, system, tool, user
from tests.support.templates import templates

CANNOT_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts": "a music model's, which takes only tags and lyrics",
    "Zyphra-ZONOS3-Mini-tts": "a speech model's, which needs llama.cpp's own functions for speech",
    "hexgrad-Kokoro-82M-tts": "the same",
    "n4ze3m-tiny-voca-tts": "the same",
}
# These never write a call, so the models' form is spelled out in test_replies.py.
WRITE_NO_CALLS = {
    "HuggingFaceTB-SmolLM3-3B",
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "Qwen3-ASR",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "google-gemma-2-2b-it",
    "google-translategemma-4b-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}
WRITE_ONE_CALL = ("GigaChat", "openai-gpt-oss")
# What ends a reply, for one model or another.
ENDS = """<|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|return|> <|call|> <|calls|> <|tool_response> <turn|> <end_of_turn>
<|END_OF_TURN_TOKEN|> <|end_of_text|> <seed:eos> <|ifm|im_end|> <|end_of_msg|> <end_of_sentence> [e~[ <SPECIAL_12> <sep>
<|role_end|> </assistant> <|content_model_end_sampling|> <｜end▁of▁sentence｜>
<|START_OF_TURN_TOKEN|> </s>""".split()  # noqa: SIM905
OWN_ENDS = {
    "GigaChat3.1-10B-A1.8B": "<|message_sep|>",
    "microsoft-Phi-3.5-mini-instruct": "<|end|>",
    "tencent-Hy3": "<｜hy_eos:opensource｜>",
    "unsloth-Apriel-1.5": "<|end|>",
}
COMMAND_R_PLUS = "CohereForAI-c4ai-command-r-plus-tool_use"
LANGUAGES = {"chat_template_kwargs": {"source_lang_code": "de", "target_lang_code": "en"}}
CODE = 'if a < b:\n    say("é", {x: 1}) </tool_call>'
ARGUMENTS = {"code": CODE, "count": 2, "deep": {"list": [1.5, "a"]}, "digits": "12", "on": True}
SIMPLE_ARGUMENTS = {"code": "a < b", "count": 7351, "digits": "12"}
PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "deep": {"type": "object", "properties": {"list": {"type": "array"}}},
    "digits": {"type": "string"},
    "on": {"type": "boolean"},
}
TOOLS = [tool("run", PROPERTIES), tool("run_all")]
QUESTION = user("The question.")
TOOL_USE = [
    calling(call("run", {"code": "teal"}, "toolu_1"), call("run", {"code": "plum"}, "toolu_2"), text="Looking."),
    result("Result 1.", "toolu_1"),
    result("Result 2.", "toolu_2"),
]
HISTORIES = {
    "plain": [system("Rule one."), QUESTION, assistant("An answer é"), user("A second {{ question }}")],
    "two rules": [system("Rule one."), system("Rule two."), QUESTION],
    "later rule": [system("Rule one."), QUESTION, assistant("An answer"), system("Rule two."), user("More.")],
    "results": [system("Rule one."), QUESTION, *TOOL_USE],
    "a user after results": [system("Rule one."), QUESTION, *TOOL_USE, user("More.")],
    "a rule after results": [QUESTION, *TOOL_USE, system("Rule two.")],
    "an answer after results": [QUESTION, *TOOL_USE, assistant("An answer"), user("More.")],
    "no result": [QUESTION, TOOL_USE[0], user("More.")],
    "no call": [QUESTION, assistant("An answer"), TOOL_USE[1], user("More.")],
    "the assistant first": [system("Rule one."), assistant("A greeting"), QUESTION],
    "an empty answer": [QUESTION, assistant(""), user("More.")],
    "two questions": [QUESTION, user("More.")],
}


@pytest.fixture(scope="module", params=sorted(templates().keys() - CANNOT_CHAT))
def chat(request, tmp_path_factory):
    source = templates()[request.param]
    # llama.cpp takes <|end|> for an end unless the vocabulary has the tokens that end these models' replies.
    unused = "{# <|flush|> #}" if "<|calls|>" in source else ""
    end = OWN_ENDS.get(request.param) or next((end for end in ENDS if end in source), None)
    with chat_with(unused + source, tmp_path_factory.mktemp("chat"), end=end) as made:
        made.name = request.param
        yield made


@pytest.mark.parametrize("name", CANNOT_CHAT)
def test_a_template_that_cannot_chat_says_so(name, tmp_path):
    with chat_with(templates()[name], tmp_path) as chat, pytest.raises(InvalidInputError, match="chat template"):
        chat.prompt()


def test_every_message_call_and_result_is_in_the_prompt_which_ends_in_an_open_turn(chat):
    for name, messages in HISTORIES.items():
        for tools in TOOLS, []:
            prompt = chat.prompt(messages, tools=tools, think=True, **LANGUAGES)
            calls = [each for message in messages for each in message.get("tool_calls", ())]
            texts = [message["content"] for message in messages if "tool_calls" not in message]
            texts += [json.loads(each["function"]["arguments"])["code"] for each in calls]
            assert ("About run_all" in prompt) == bool(tools), name
            assert [text for text in texts if text and prompt.count(text) != 1] == [], name
            assert is_open(chat, prompt, messages, tools), name


def is_open(chat, prompt, messages, tools):
    """It ends as a first prompt does, or else the template goes straight on with an answer."""
    opening = chat.prompt([QUESTION], tools=tools, think=True, **LANGUAGES).rpartition(QUESTION["content"])[2]
    if prompt.endswith(opening[-10:]):
        return True
    longer = chat.prompt([*messages, assistant("Next."), QUESTION], tools=tools, think=True, **LANGUAGES)
    return f"{prompt[-12:]}Next." in longer or (
        prompt.endswith(("think>", "think>\n")) and "\n\n<think>" in prompt[-12:]
    )


def written_by_the_template(chat, text, thought, calls):
    """The reply, and the settings of a prompt that it follows. None if the template cannot write such a turn."""
    for as_text in False, True:
        turn = {"role": "assistant", "content": text, "reasoning_content": thought}
        turn |= {"thinking": thought, "reasoning": thought} if thought else {}
        if calls:
            turn["tool_calls"] = [call(name, arguments, f"abcdefgh{at}") for at, (name, arguments) in enumerate(calls)]
            for each, (_, arguments) in zip(turn["tool_calls"], calls, strict=True):
                each["function"] |= {} if as_text else {"arguments": arguments}
        variables = {"tools": [tool("run"), tool("run_all")], "enable_thinking": True, "functions": "", "datetime": ""}
        try:
            whole = chat.template.render([QUESTION, turn], variables, is_open=False)
        except InvalidInputError:
            continue
        return following(chat, whole.rpartition(QUESTION["content"])[2], bool(thought) and thought in whole)
    return None


def following(chat, whole, has_thought):
    for think in (True,) if has_thought else (True, False):
        settings = {"tools": TOOLS, "think": think, **LANGUAGES}
        opening = chat.prompt([QUESTION], **settings).rpartition(QUESTION["content"])[2]
        if whole.startswith(opening) and (has_thought or "think" not in opening.lower()[-24:]):
            break
    if chat.name == COMMAND_R_PLUS:  # it puts an instruction before the open turn
        opening = whole[: whole.index("<|CHATBOT_TOKEN|>")] + "<|CHATBOT_TOKEN|>"
    # A prompt may end in an empty thought that an earlier turn lacks, or the other way round.
    shared = os.path.commonprefix([whole, opening])  # noqa: RUF071 - these are not paths
    if shared != opening and shared.rfind("<") > shared.rfind(">"):
        shared = shared[: shared.rfind("<")]
    reply = whole[len(shared) :]
    for end in OWN_ENDS.get(chat.name, "</s>"), *ENDS:
        reply = reply.partition(end)[0]
    return reply, settings


REPLIES = {
    "text": ("An answer.", "", []),
    "thought and text": ("An answer.", "A thought.", []),
    "a call": ("", "", [("run", ARGUMENTS)]),
    "no arguments": ("", "", [("run_all", {})]),
    "thought and call": ("", "A thought.", [("run", {"count": 3})]),
    "everything": ("Looking.", "A thought.", [("run", ARGUMENTS), ("run_all", {})]),
    "two calls": ("", "", [("run", {"digits": "1"}), ("run", {"digits": "2"})]),
}


AWKWARD_SCHEMAS = [
    {"type": ["string", "null"]},
    {"$ref": "#/$defs/Node"},
    {"$ref": "#/nowhere"},
    {"anyOf": [{"type": "array"}, {"const": 1}], "default": None},
    {"type": "object", "additionalProperties": {"type": "string"}, "propertyNames": {"pattern": "^a"}},
    {"type": "string", "pattern": "^(?!\\.\\.)[a-z./]+$", "format": "path", "description": None},
    {"type": "array", "items": [{"type": "int"}], "required": True, "enum": 7},
    {"type": "object", "properties": 3, "description": {"a": 1}},
    {"allOf": [{"type": "string"}, {"type": "integer"}]},
    True,
    "string",
]


def test_no_schema_of_a_tool_is_refused(chat):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}, "all": {"$ref": "#"}}}
    tools = [
        tool(f"odd_{at}", {"key": each}, ["key"], **{"$defs": {"Node": node}})
        for at, each in enumerate(AWKWARD_SCHEMAS)
    ]
    tools.append({"type": "function", "function": {"name": "odd_last", "parameters": {"description": "No type"}}})
    prepared = chat.prepare([QUESTION, *TOOL_USE], tools=tools, tool_choice="required", **LANGUAGES)
    prompt = b"".join(chat.vocabulary.pieces[token] for token in prepared.tokens).decode()
    assert [each["function"]["name"] for each in tools if each["function"]["name"] not in prompt] == []
    assert prepared.constraint.allowed(()).any()


def test_a_reply_as_the_template_writes_it_parses_back(chat):
    seen_calls = 0
    for name, (text, thought, calls) in REPLIES.items():
        thought = "" if chat.name == "Qwen3-ASR" else thought  # it has no thinking, and puts a language there
        written = written_by_the_template(chat, text, thought, calls)
        if not written:
            continue
        reply, settings = written
        kept = calls[:1] if chat.name.startswith(WRITE_ONE_CALL) else calls
        kept = kept if "run" in reply else []  # some drop the calls that follow text
        expected = (thought if thought in reply else "", text if text in reply else "", kept)
        thinking, answer, parsed_calls = chat.parse(reply, [QUESTION], **settings)
        assert (thinking, answer.strip(), parsed_calls) == expected, (name, reply)
        seen_calls += len(kept)
    assert bool(seen_calls) == (chat.name not in WRITE_NO_CALLS)


def test_the_grammar_takes_a_call_as_the_template_writes_it_and_holds_its_types(chat):
    reply, settings = written_by_the_template(chat, "", "A thought.", [("run", SIMPLE_ARGUMENTS)]) or ("", {})
    if chat.name in WRITE_NO_CALLS:
        assert "7351" not in reply
        return
    # A grammar keeps JSON on one line, and offers no empty text before a call.
    reply = reply.replace(
        json.dumps(SIMPLE_ARGUMENTS, indent=4).replace("\n", "\n        "), json.dumps(SIMPLE_ARGUMENTS)
    )
    reply = reply.replace("<|content_text|><|end_message|><|message_model|>", "").rstrip()
    assert chat.allows(reply, [QUESTION], tool_choice="required", **settings), reply
    assert not chat.allows(reply.replace("7351", "many"), [QUESTION], tool_choice="required", **settings)
