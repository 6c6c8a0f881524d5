"""Models with no llama.cpp behind them."""

import zlib

import numpy as np

from localspec.chat.prompter import Prompter
from localspec.chat.template import ChatTemplate
from localspec.data.request import Request, Settings
from localspec.engine.engine import Engine
from localspec.speculation import costs
from localspec.speculation.planner import Planner
from localspec.speculation.types import shared_prefix

LETTERS = "abcdefg."
END = LETTERS.index(".")
FLAT = (0.005,) * len(costs.OUR_KERNELS)  # a cost curve on which alternatives pay


def hashed_logits(cache, salt=0, size=8):
    """Depends on every cached token, so one wrong rewind changes the text."""
    return np.random.default_rng([zlib.crc32(bytes(cache)), salt]).standard_normal(size).astype(np.float32) * 2


def similar_logits(cache):
    return hashed_logits(cache) + hashed_logits(cache, salt=1) / 2


class FakeBackend:
    def __init__(self, logits_of=hashed_logits, context_size=200, batch_size=16, vocabulary_size=8, alternatives=0):
        self.logits_of = logits_of
        self.most_alternatives = alternatives
        self.context_size = context_size
        self.batch_size = batch_size
        self.vocabulary_size = vocabulary_size
        self.caches = {}
        self.widths = []

    def held(self, sequence):
        return self.caches.get(sequence, [])

    def room(self, sequence):
        return self.context_size - sum(map(len, self.caches.values())) + len(self.held(sequence))

    def copy(self, source, destination):
        self.caches[destination] = list(self.held(source))
        return True

    def rewind(self, sequence, tokens):
        cache = self.caches.setdefault(sequence, [])
        del cache[min(shared_prefix(cache, list(tokens)), max(len(tokens) - 1, 0)) :]
        return len(cache)

    def evaluate(self, feeds):
        self.widths.append(sum(feed.width for feed in feeds))
        assert 0 < self.widths[-1] <= self.batch_size
        results = []
        for sequence, tokens, rows, _, alternatives in feeds:
            assert all(0 <= token < self.vocabulary_size for token in [*tokens, *dict(alternatives).values()])
            assert len(alternatives) <= (self.most_alternatives if len(feeds) == 1 else 0)
            cache = self.caches.setdefault(sequence, [])
            branches = [[*cache, *tokens[:after], token] for after, token in alternatives]
            cache += tokens
            assert len(cache) + len(branches) <= self.room(sequence)
            texts = [*(cache[: len(cache) - back] for back in reversed(range(rows))), *branches]
            results.append(np.array([self.logits_of(text) for text in texts]))
        return results


class LetterTokenizer:
    def __init__(self, ends=False):
        self.ends = ends
        self.size = len(LETTERS)

    def spell_out(self, texts):
        pass

    def tokenize(self, text, is_prompt=True):
        return [LETTERS.index(letter) for letter in text]

    def piece(self, token):
        return LETTERS[token].encode()

    def is_end(self, token):
        return self.ends and token == END


def steady_planner(slopes=costs.OUR_KERNELS, draft_share=0.05):
    curve = costs.CostCurve(1, slopes)
    return Planner(curve.frozen(1), curve.frozen(draft_share))


def fake_engine(target=None, draft=None, ends=False, **fields):
    fields = {"tokenizer": LetterTokenizer(ends), "planner": steady_planner(), **fields}
    target = target or FakeBackend()
    prompter = Prompter(fields["tokenizer"], ChatTemplate("{{ messages[0].content }}", "a test"), target.context_size)
    return Engine(target=target, draft=draft, prompter=prompter, **fields)


def run(engine, prompt, **settings):
    ticket = engine.submit(Request(prompt, Settings(**settings)))
    while engine.busy:
        engine.step()
    if ticket.error:
        raise ticket.error
    reply = ticket.events[-1].reply
    assert "".join(event.text for event in ticket.events) == reply.text
    return reply
