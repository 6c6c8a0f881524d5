"""A prompter for any template, without a model behind it, and small parts of conversations."""

import json
import re
from collections import defaultdict
from contextlib import contextmanager

from localspec.backend.vocabulary import vocabulary_of
from localspec.chat.prompter import Prompter
from localspec.chat.template import ChatTemplate
from localspec.contracts.text import continuation
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from tests.support.tiny_models import write_model

HI = {"role": "user", "content": "hi"}
_LOOKS_SPECIAL = re.compile(r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]")


def tool(name, properties=None, required=(), **more):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "description": f"About {name}", "parameters": parameters}}


def call(name, arguments, identifier="call_1"):
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def calling(*calls, text="", **more):
    return {"role": "assistant", "content": text, "tool_calls": list(calls), **more}


def result(text, identifier="call_1"):
    return {"role": "tool", "content": text, "tool_call_id": identifier}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def parsed(parser, pieces, is_cut=False):
    """The thinking, the text and the calls. The pieces of each call must join into it."""
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish(is_cut=is_cut)
    calls = [part.tool_call for part in parts if part.tool_call]
    texts = defaultdict(list)
    for part in parts:
        if part.call_text:
            texts[part.call_text.id].append(part.call_text.arguments)
    assert [json.loads("".join(texts[each.id])) for each in calls] == [each.arguments for each in calls]
    thinking = "".join(part.thinking for part in parts)
    return thinking, "".join(part.text for part in parts), [(each.name, each.arguments) for each in calls]


class Chat:
    def __init__(self, source, vocabulary):
        self.vocabulary = vocabulary
        self.template = ChatTemplate(source, "a test", vocabulary.bos_text, vocabulary.eos_text)
        self.prompter = Prompter(vocabulary, self.template, 2**17)

    def prepare(self, messages=(HI,), continues=False, **settings):
        return self.prompter.prepare(Request(as_messages(messages), Settings(**settings), continues=continues))

    def tokens(self, messages=(HI,), continues=False, **settings):
        return self.prompter.tokens(Request(as_messages(messages), Settings(**settings), continues=continues))

    def prompt(self, messages=(HI,), **settings):
        return b"".join(self.vocabulary.pieces[token] for token in self.tokens(messages, **settings)).decode()

    def parse(self, reply, messages=(HI,), is_cut=False, **settings):
        """The result must be the same whole, by characters, and in pieces of other sizes."""
        results = [
            parsed(self.prepare(messages, **settings).parser, _cut(reply, size), is_cut)
            for size in (len(reply), 1, 3, 7)
        ]
        assert results[1:] == results[:1] * 3
        return results[0]

    def allows(self, reply, messages=(HI,), **settings):
        """Whether the constraint takes the reply, and lets it end there."""
        end = next(filter(self.vocabulary.is_end, range(self.vocabulary.size)))
        return self.prepare(messages, **settings).constraint.allows([*continuation(self.vocabulary, reply), end])


def _cut(text, size):
    return [text[at : at + size] for at in range(0, len(text), size or 1)]


@contextmanager
def chat_with(source, folder, controls=None, added=(), end=None, keys=None):
    """By default, what looks like a control token in the template is one. `end` is one that ends a reply."""
    controls = sorted({*(_LOOKS_SPECIAL.findall(source) if controls is None else controls), *([end] if end else [])})
    words = [word for word in ("▁", *controls, *added) if word != "</s>"]
    keys = (keys or {}) | ({"tokenizer.ggml.eot_token_id": 259 + words.index(end)} if end in words else {})
    path = write_model(
        folder / "chat.gguf",
        words=words,
        controls=controls,
        added=added,
        add_bos=False,
        weights="f32",
        layers=1,
        keys=keys,
    )
    with vocabulary_of(path) as vocabulary:
        yield Chat(source, vocabulary)
