"""Whatever our own parsers are given, they give a result that can be used, or one of our errors."""

import json
import pickle
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from localspec import LocalspecError
from localspec.chat import tool_syntax
from localspec.chat.splitter import Splitter
from localspec.chat.stops import StopScanner
from localspec.cli.conversation import Conversation
from localspec.hub import catalog, names, reference
from localspec.measure.prompts import read_prompts
from tests.cli.test_conversation import SAVED

fuzzing = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
ODD = [
    "1e999",
    "NaN",
    "9" * 5000,
    "[" * 900,
    "[" * 99 + "]" * 99,
    '"\\ud800"',
    "\0",
    "\ufeff",
    "null",
    "{}",
    "..",
    *'"\\{}[],:/\n',
]


@st.composite
def spoiled(draw, text):
    """With a few stretches replaced."""
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(ODD) | st.text(max_size=3)) + text[at + draw(st.integers(0, 9)) :]
    return text


NAMES = ["smollm2", "qwen3:8b", "org/repo:Q4_K_M", "~/m.gguf", "https://hf.co/org/repo/blob/main/a%2Fb.gguf?x=1#y"]


@fuzzing
@given(name=st.sampled_from(NAMES).flatmap(spoiled) | st.text())
@example(name="hf.co/org/repo/blob/%2e%2e/..%2F..%2Fm.gguf")
def test_a_model_name_leads_into_the_store_or_to_a_message(machine, monkeypatch, name):
    monkeypatch.setattr(names, "pull", lambda entry: entry.path)
    monkeypatch.setattr(names, "pull_reference", lambda wanted: catalog.repository_store() / wanted.repository)
    with suppress(LocalspecError):
        path = names.resolve(name)
        assert path.is_file() or catalog.store().resolve() in path.resolve().parents
    with suppress(LocalspecError):
        assert not (wanted := reference.parse(name)) or reference.choose(wanted, ["m-Q4_K_M.gguf"]) == ["m-Q4_K_M.gguf"]


CALLS = {
    tool_syntax.QWEN: '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": ["x"]}}\n</tool_call>',
    tool_syntax.QWEN_XML: "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    tool_syntax.LLAMA_3: '{"name": "f", "parameters": {"a": 1, "b": ["x"]}}',
    tool_syntax.MISTRAL: '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]',
    tool_syntax.MISTRAL_NAMED: '[TOOL_CALLS]f[ARGS]{"a": 1}',
    tool_syntax.GEMMA_4: '<|tool_call>call:f{a:1,b:[<|"|>x<|"|>]}<tool_call|>',
}


def parts_of(syntax, text):
    splitter = Splitter(syntax=syntax, tools={"f": {"properties": {"a": {"type": "integer"}}}})
    return splitter.feed(text) + splitter.finish()


@pytest.mark.parametrize("syntax", CALLS)
@settings(max_examples=200)
@given(data=st.data())
def test_a_tool_call_can_be_sent_on_or_stays_text(syntax, data):
    text = data.draw(spoiled(CALLS[syntax]) | st.sampled_from(ODD).map(lambda odd: CALLS[syntax].replace("1", odd)))
    parts = parts_of(syntax, text)
    calls = [part.tool_call for part in parts if part.tool_call]
    assert pickle.loads(pickle.dumps(calls)) == calls
    assert all(json.loads(json.dumps(call.arguments, allow_nan=False)) == call.arguments for call in calls)
    assert calls or "".join("".join(part.text for part in parts).split()) == "".join(text.split())


@pytest.mark.parametrize("syntax", CALLS)
def test_the_unspoiled_calls_read(syntax):
    assert [part.tool_call.arguments["a"] for part in parts_of(syntax, CALLS[syntax])] == [1]


@fuzzing
@given(pieces=st.lists(st.text(max_size=4)), data=st.data())
def test_no_stop_is_ever_sent_and_no_text_before_it_is_lost(pieces, data):
    text = "".join(pieces)
    inside = st.tuples(st.integers(0, len(text)), st.integers(1, 6)).map(lambda span: text[span[0] :][: span[1]])
    stops = data.draw(st.lists((inside | st.text(max_size=3)).filter(bool), max_size=4))
    scanner = StopScanner(stops)
    sent = ""
    for piece in pieces:
        sent += scanner.scan(piece)[0]
        if scanner.found:
            break
    assert not any(stop in sent for stop in stops)
    assert text.startswith(sent + scanner.found) if scanner.found else sent + scanner.held == text


@fuzzing
@given(text=spoiled(SAVED), encoding=st.sampled_from(["utf-8", "utf-16"]))
def test_a_saved_chat_is_refused_or_survives_saving_again(machine, text, encoding):
    Path("chat.json").write_text(text, encoding)
    with suppress(LocalspecError):
        conversation = Conversation.load(Path("chat.json"))
        conversation.save(Path("again.json"))
        assert Conversation.load(Path("again.json")).messages() == conversation.messages()


@fuzzing
@given(
    text=st.sampled_from(['[{"prompt": "a", "kind": "b"}, "c"]', '{"turns": ["a"]}\n{"text": "b"}', 'a\n"b"']).flatmap(
        spoiled
    )
)
def test_a_prompt_list_gives_messages_or_is_refused(machine, text):
    Path("prompts").write_text(text, "utf-8")
    with suppress(LocalspecError):
        assert all(isinstance(prompt.messages[0]["content"], str) for prompt in read_prompts(Path("prompts")))
