"""Fuzzers for our own parsers. Each yields a check, which makes an input from a `random.Random` and asserts what must
hold for it. The check returns whether the input was a good one."""

import json
import pickle
import re
import struct
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress

import pydantic_core

from localspec import InvalidInputError, ModelError
from localspec.backend.header import read_header
from localspec.chat.formats.markup import atoms
from localspec.cli.chat.conversation import Conversation
from localspec.contracts.text import continuation
from localspec.data.checks import checked_object
from tests.cli.test_conversation import SAVED, SAVED_2
from tests.support.chats import chat_with, parsed
from tests.support.replies import CALLS, TOOLS
from tests.support.templates import templates
from tests.support.tiny_models import EOS, TEMPLATE, write_model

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
    "🦜",
]
ODD += [*"\"'\\{}[]()<>,:/|*?#^- \n"]


def spoil(rng, text, pieces=()):
    """With a few stretches replaced, and sometimes cut short."""
    for _ in range(rng.randrange(4)):
        at = rng.randint(0, len(text))
        letter = chr(rng.randrange(0xD000))
        text = text[:at] + rng.choice(rng.choice([ODD, [letter, ""], pieces or ODD])) + text[at + rng.randrange(10) :]
    return text[: rng.randint(0, len(text))] if rng.random() < 0.1 else text


@contextmanager
def header(folder):
    path = write_model(folder / "model.gguf", layers=1)
    whole = path.read_bytes()
    end = whole.rindex(b".weight") + 48
    tokens = range(whole.index(b"<0x01>"), whole.index(b"<0xFF>"))
    places = [at for at in range(end) if at not in tokens or at % 16 == 0]

    def check(rng):
        damaged = bytearray(whole[: end + 8])
        for _ in range(rng.randint(1, 3)):
            number = rng.choice([0, 1, 9, 255, 2**31 - 1, 2**32 - 1, 2**63, 2**64 - 1, rng.getrandbits(64)])
            patch = struct.pack("<Q", number)[: rng.choice([1, 4, 8])]
            at = rng.choice(places)
            damaged[at : at + len(patch)] = patch
        with path.open("r+b") as file:
            file.write(damaged)
        try:
            read = read_header(path, skim=rng.random() < 0.3)
            read.array("tokenizer.ggml.tokens")
        except ModelError as error:
            assert path.name in str(error)
            return False
        assert all(tensor.size <= len(whole) for tensor in read.tensors.values())
        assert read.weight_bytes and read.quantization
        return True

    yield check


def _expression(rng, rules, depth):
    """As GBNF, and as a regular expression."""
    kind = rng.choice(["text", "set", *["rule"] * bool(rules), *["sequence", "choice", "repetition"] * bool(depth)])
    if kind == "text":
        text = "".join(rng.choices('ab"\né', k=rng.randrange(3)))
        return json.dumps(text), f"(?:{re.escape(text)})"
    if kind == "set":
        return rng.choice([("[ab]", "[ab]"), ("[^a]", "[^a]"), (".", "."), ("[\\n-a]", "[\n-a]")])
    if kind == "rule":
        return rng.choice(list(rules.items()))
    if kind == "repetition":
        grammar, pattern = _expression(rng, rules, depth - 1)
        count = rng.choice(["*", "+", "?", "{2}", "{0,2}", "{1,}", "{0}"])
        return grammar + count, f"(?:{pattern}{count})"
    grammars, patterns = zip(*(_expression(rng, rules, depth - 1) for _ in range(rng.randint(1, 3))), strict=True)
    return f"({(' | ' if kind == 'choice' else ' ').join(grammars)})", f"(?:{'|'[: kind == 'choice'].join(patterns)})"


def _follow(rng, drafted, plain, tokens):
    """Looks along any drafts leave one constraint just like another that never looks."""
    for _ in range(8):
        for look in rng.choices([drafted.allowed, drafted.allows, drafted.forced], k=3):
            look(rng.choices(tokens, k=rng.randint(1, 4)))
        masks = []
        for constraint in drafted, plain:
            with suppress(InvalidInputError):
                masks.append(constraint.allowed(()).nonzero()[0].tolist())
        if not masks:
            return
        assert masks[:1] == masks[1:]
        token = rng.choice(masks[0])
        if token == EOS:
            return
        drafted.commit(token)
        plain.commit(token)


@contextmanager
def gbnf(folder):
    """Python's regular expressions say what a grammar without recursion takes."""

    def check(rng):
        rules = {}
        lines = []
        for name in "a-rule", "aRule", "root":
            grammar, pattern = _expression(rng, rules, 2)
            lines.append(f"{name} ::= {grammar}")
            rules[name] = pattern
        grammar = "\n".join(lines)
        if rng.random() < 0.4:
            grammar = spoil(rng, grammar, ["root", "::=", "\nroot ::= "]) or "?"
            try:
                constraints = [chat.prepare(grammar=grammar).constraint for _ in range(2)]
            except InvalidInputError as error:
                assert "not valid GBNF" in str(error) or "cannot be followed" in str(error) or "limit" in str(error)
                return False
            _follow(rng, *constraints, [*continuation(chat.vocabulary, 'ab"\né'), EOS, 10**6])
            return True
        for _ in range(12):
            text = "".join(rng.choices('aab"\né', k=rng.randrange(5)))
            assert chat.allows(text, grammar=grammar) == bool(re.fullmatch(rules["root"], text, re.DOTALL)), (
                grammar,
                text,
            )
        return True

    with chat_with(TEMPLATE, folder) as chat:
        yield check


@contextmanager
def replies(folder):
    """How a reply is cut changes nothing, and whatever is sent of a call can be parsed, stored and sent back."""

    def check(rng):
        name = rng.choice(list(CALLS))
        start = rng.choice(["", "So. ", "<think>Hmm.</think>", "<think>Hmm. "])
        reply = spoil(rng, start + CALLS[name] * rng.randint(1, 2), [*atoms(CALLS[name]), "<think>", "</think>"])
        is_cut = rng.random() < 0.3
        places = sorted(rng.randint(0, len(reply)) for _ in range(rng.randrange(40)))
        pieces = [reply[first:last] for first, last in zip([0, *places], [*places, len(reply)], strict=True)]
        parsers = [chats[name].prepare(tools=TOOLS).parser for _ in range(3)]
        assert parsed(parsers[0], [reply], is_cut) == parsed(parsers[1], pieces, is_cut), (name, reply)
        parts = parsers[2].feed(reply) + parsers[2].finish(is_cut=is_cut)
        assert pickle.loads(pickle.dumps(parts)) == parts
        sent = defaultdict(str)
        for part in parts:
            if piece := part.call_text:
                sent[piece.id] += piece.arguments
                assert isinstance(pydantic_core.from_json(sent[piece.id], allow_partial=True), dict)
            assert not part.tool_call or checked_object("it", part.tool_call.arguments) == part.tool_call.arguments
        return any(part.tool_call for part in parts)

    with ExitStack() as stack:
        chats = {name: stack.enter_context(chat_with(templates()[name], folder / name)) for name in CALLS}
        yield check


@contextmanager
def saved_chats(folder):
    def check(rng):
        (folder / "chat.json").write_text(spoil(rng, rng.choice([SAVED, SAVED_2])), rng.choice(["utf-8", "utf-16"]))
        try:
            conversation = Conversation.load(folder / "chat.json")
        except InvalidInputError:
            return False
        conversation.save(folder / "again.json")
        assert vars(Conversation.load(folder / "again.json")) == vars(conversation)
        return True

    yield check


TARGETS = {target.__name__: target for target in (header, gbnf, replies, saved_chats)}
