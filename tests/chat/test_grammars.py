"""GBNF and schemas: what they take, their limits, and looking ahead."""

import cProfile
import json
import pstats
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np
import pytest

from localspec import InvalidInputError
from localspec.backend.vocabulary import vocabulary_of
from localspec.chat.grammars import gbnf
from localspec.chat.template import CHATML
from localspec.contracts.text import continuation
from tests.support import templates as names
from tests.support.chats import Chat, tool
from tests.support.replies import CALLS
from tests.support.templates import grammars
from tests.support.tiny_models import TEMPLATE


@pytest.fixture
def chat(chat_for):
    return chat_for(TEMPLATE)


@pytest.mark.parametrize(
    ("grammar", "taken", "refused"),
    [
        ('root ::= "n" ([0-9]+)?', ["n", "n12"], ["nn"]),
        ('root ::= "n" ([0-9]*)+', ["n", "n12"], ["1"]),
        ('root ::= "n" ([0-9]{2})?', ["n", "n12"], ["n1", "n123"]),
        ('root ::= "a"+? "b"{2,}{ 0 , 1 } "c"{0}', ["", "aabbb"], ["ab", "c"]),
        ('root ::= text "."\ntext ::= [^\\n]+', ["a.b."], ["a", "."]),
        ("root ::= . .", ["\n龘"], ["a"]),
        (
            'root ::= "\\x41\\u00e9\\U0001F99C\\[\\"/\x7f" [\\x00-\\x1f\\]a-] [&&~^]',
            ['Aé🦜["/\x7f-&', 'Aé🦜["/\x7f]^'],
            ['Aé🦜["/\x7fb&'],
        ),
        ('root ::= a-b a_b aB start\na-b ::= "1"\na_b ::= "2"\naB ::= "3"\nstart ::= "4"', ["1234"], ["1111"]),
        ('# one\r\nroot ::= # two\r\n  "a" |\r\n  | "b" root\r\n', ["", "a", "bba"], ["ab"]),
        ("root ::= " + "(" * 200 + '"a"' + ' | "b")' * 200, ["a", "b"], ["ab"]),
        ('start: "a"+', ["aa"], [""]),
    ],
    ids=range(11),
)
def test_gbnf_is_followed(chat, grammar, taken, refused):
    assert [text for text in [*taken, *refused] if chat.allows(text, grammar=grammar)] == taken


def test_llama_cpps_own_grammars(chat):
    samples = {"json": '{"a": [1, "b"]}', "list": "- a\n", "chess": "1. e4 e5\n2. Nf3 Nc6\n"}
    for name, grammar in grammars().items():
        assert chat.prepare(grammar=grammar).constraint.allowed(()).any()
        assert name not in samples or chat.allows(samples[name], grammar=grammar)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('root ::= "a"\nb ::= "b', "on line 2"),
        ("root ::= missing", "no rule named 'missing'"),
        ('other ::= "a"', "no rule named 'root'"),
        ('root ::= ("a"', r"\( is not closed"),
        ('root ::= "\\q"', r"\\q is not an escape"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "a"{3,2}', "larger count"),
        ("root ::= <[5]>", "tokens cannot be named"),
    ],
)
def test_bad_gbnf_gets_its_cause(chat, grammar, message):
    with pytest.raises(InvalidInputError, match=message):
        chat.prepare(grammar=grammar)


def chain(length, link='"a" r{}'):
    return (
        "root ::= r0\n" + "".join(f"r{at} ::= {link.format(at + 1)}\n" for at in range(length)) + f'r{length} ::= "a"'
    )


def definitions(length, link):
    chained = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": chained | {f"d{length}": {"type": ["integer", "object"]}}}


def arrays(length):
    return definitions(length, lambda below: {"type": "array", "items": below})


def optional(count, **more):
    return {"type": "object", "properties": {f"p{at}": {"type": "integer"} for at in range(count)}, **more}


DOUBLING = definitions(40, lambda below: {"properties": {key: {"type": "object", **below} for key in "ab"}})


def test_conversion_takes_linear_work():
    def calls(length):
        with cProfile.Profile() as profile:
            gbnf.to_lark(chain(length))
        return pstats.Stats(profile).total_calls

    assert calls(3400) < 11 * calls(340)


def test_long_chains_are_followed(chat):
    assert chat.allows("a" * 3401, grammar=chain(3400))
    assert chat.allows("[" * 2000 + "1" + "]" * 2000, json_schema=arrays(2000))
    shared = definitions(40, lambda below: {"type": "object", "properties": dict.fromkeys("ab", below)})
    assert chat.allows('{"a": {"b": {}}}', json_schema=shared)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grammar": chain(6000)}, "5,000 levels"),
        ({"grammar": "root ::= " + "(" * 100_000}, "60,000 parts"),
        ({"grammar": chain(60, "r{0} r{0}")}, "60,000 parts"),
        ({"grammar": 'root ::= "b" | (("a"{999}){999}){999}'}, "60,000 parts"),
        ({"json_schema": arrays(3000)}, "5,000 levels"),
        ({"json_schema": optional(2001)}, "2,000 properties"),
        ({"json_schema": {"enum": list(range(5001))}}, "5,000 alternatives"),
        ({"json_schema": {"const": [0] * 90_000}}, "60,000 parts"),
        ({"grammar": "root ::= " + " | ".join(['"a" root'] * 5001)}, "5,000 alternatives"),
        ({"json_schema": DOUBLING}, "60,000 parts"),
        ({"json_schema": {"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 9}]}] * 60}}, "60,000 parts"),
        ({"json_schema": optional(1000, minProperties=1, additionalProperties=False)}, "60,000 parts"),
        ({"json_schema": {"patternProperties": {f"^a{at}$": {} for at in range(1000)}}}, "60,000 parts"),
        ({"grammar": f"start: %json {json.dumps(DOUBLING)}"}, "2 seconds and 512 MiB"),
        ({"grammar": f"start: %json {json.dumps(arrays(12_000))}"}, "2 seconds and 512 MiB"),
    ],
    ids=range(15),
)
def test_what_expands_past_a_limit_is_refused_by_its_name(chat, settings, message):
    with pytest.raises(InvalidInputError, match=message):
        chat.prepare(**settings)


@pytest.fixture(scope="module")
def smol(smol_135m):
    with vocabulary_of(smol_135m) as vocabulary:
        yield Chat(CHATML, vocabulary)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"json_schema": optional(500)}, '{"p0": 1, "p7": 22, "p499": 3}'),
        ({"json_schema": optional(1000)}, '{"p0": 1, "other": {"a": "b"}}'),
        ({"json_schema": {"items": {"enum": list(range(5000))}}}, "[1, 4999]"),
        ({"json_schema": {"items": {"enum": [f"word {at}" for at in range(20_000)]}}}, '["word 1", "word 19999"]'),
        (
            {"json_schema": {"items": {"anyOf": [optional(8) | {"required": [f"k{at}"]} for at in range(300)]}}},
            '[{"p1": 1, "k7": 2}]',
        ),
        ({"grammar": 'root ::= "(" root ")" | ' + " | ".join(f'"w{at}" "!"' for at in range(2100))}, "((w7!))"),
        (
            {"tools": [tool(f"t{at}", optional(8)["properties"]) for at in range(512)], "tool_choice": "required"},
            '<tool_call>\n{"name": "t77", "arguments": {"p3": 1}}\n</tool_call>',
        ),
    ],
    ids=["500 optional", "1,000 optional", "numbers", "words", "objects", "choices", "tools"],
)
def test_wide_schemas_are_followed_to_the_end_with_a_real_vocabulary(smol, settings, text):
    constraint = smol.prepare(**settings).constraint
    rest = text.encode()
    pieces = smol.vocabulary.pieces
    while rest:
        fitting = [token for token in constraint.allowed(()).nonzero()[0] if rest.startswith(pieces[token])]
        token = int(max(fitting, key=lambda token: len(pieces[token])))
        constraint.commit(token)
        rest = rest.removeprefix(pieces[token])
    assert constraint.allowed(())[smol.vocabulary.controls["<|im_end|>"]]


def test_a_grammar_is_converted_and_compiled_once_for_all_choices_and_threads(chat, monkeypatch):
    made = []
    for module, name in (gbnf, "to_lark"), (llguidance, "LLMatcher"):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, name=name, **k: made.append(name) or real(*a, **k))
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda _: chat.prepare(grammar='root ::= "once" | "only"').constraint, range(8))
    assert made == ["to_lark", "LLMatcher"]
    first.commit(continuation(chat.vocabulary, "o")[0])
    assert [each.forced(()) for each in others] == continuation(chat.vocabulary, "o") * 7


def test_a_look_ahead_that_fails_leaves_the_reply_alone(chat):
    """After the x, more is forced than the parser allows in one step."""
    grammar = 'root ::= "a" ("bc" | "x" endless)\nendless ::= "x" endless'
    a, b, c, x = continuation(chat.vocabulary, "abcx")
    constraint = chat.prepare(grammar=grammar).constraint
    plain = chat.prepare(grammar=grammar).constraint
    assert [constraint.allowed([a, *[x] * count]) is None for count in (0, 1, 2)] == [False, False, True]
    assert not constraint.allows([a, 10**9, b])
    assert constraint.forced([a, b]) == c
    for token in a, b, c:
        assert np.array_equal(constraint.allowed(()), plain.allowed(()))
        constraint.allowed([x, -1])
        constraint.commit(token)
        plain.commit(token)
    plain = chat.prepare(grammar=grammar).constraint
    for token in a, x, x, x:
        plain.commit(token)
    with pytest.raises(InvalidInputError, match="cannot be followed"):
        plain.allowed(())


def test_26_keywords_that_rule_nothing_out_are_not_refused(chat):
    names_of_strings = {
        "type": "object",
        "additionalProperties": {"type": "string"},
        "propertyNames": {"type": "string"},
    }
    schema = {"properties": {"map": names_of_strings, "propertyNames": {"uniqueItems": False}}}
    assert chat.allows('{"map": {"a": "b"}}', json_schema=schema)
    assert not chat.allows('{"map": {"a": 1}}', json_schema=schema)
    with pytest.raises(InvalidInputError, match="propertyNames"):
        chat.prepare(json_schema={"propertyNames": {"maxLength": 2}})


@pytest.mark.parametrize("name", [names.QWEN_3, names.QWEN_CODER, names.LFM])
def test_25_only_the_tool_whose_schema_cannot_be_enforced_is_loosened(chat_for, name):
    def parameters(text):
        return {"n": {"$ref": "#/$defs/Small"}, "t": text}

    small = {"$defs": {"Small": {"type": "integer", "maximum": 5}}}
    hard = parameters({"type": "array", "items": {"type": "string", "pattern": "^(?!\\.\\.)[a-z./]+$"}})
    tools = [
        tool("f", parameters({"type": "string"}), **small),
        tool("g", hard, **small),
        tool("h", {"a": DOUBLING}, **DOUBLING),
    ]
    settings = {"tools": tools, "tool_choice": "required", "think": False}
    assert chat_for(name).allows(CALLS[name], **settings)
    assert not chat_for(name).allows(CALLS[name].replace("1", "9"), **settings)
    loosened = CALLS[name].replace('"TEXT"', "TEXT").replace("TEXT", '["a"]')
    loosened = loosened.replace('"f"', '"g"').replace("=f>", "=g>").replace("f(", "g(")
    assert chat_for(name).allows(loosened, **settings)
    assert not chat_for(name).allows(loosened.replace("1", '"one"'), **settings)
