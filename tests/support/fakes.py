"""Models with no llama.cpp behind them."""

import itertools
import time
import zlib

import numpy as np

from localspec.chat.prompter import Prompter
from localspec.chat.template import ChatTemplate
from localspec.contracts.backend import ROOT, ChunkResult, shared_prefix
from localspec.data.request import Request, Settings
from localspec.drafters.lookup import LookupDrafter
from localspec.drafters.model import ModelDrafter
from localspec.engine.engine import Engine
from localspec.speculation import costs
from localspec.speculation.planner import Planner

LETTERS = "abcdefg."
END = LETTERS.index(".")
FLAT = (0.005,) * len(costs.OUR_KERNELS)  # a cost curve on which siblings pay


def hashed_logits(cache, salt=0, size=8):
    """Depends on every cached token, so one wrong rewind changes the text."""
    return np.random.default_rng([zlib.crc32(bytes(cache)), salt]).standard_normal(size).astype(np.float32) * 2


def similar_logits(cache):
    return hashed_logits(cache) + hashed_logits(cache, salt=1) / 2


class FakeBackend:
    """It names every cell, and checks its own capacity. A token's hidden state is its position and its id."""

    def __init__(self, logits_of=hashed_logits, context_size=200, batch_size=16, vocabulary_size=8, branches=0):
        self.logits_of = logits_of
        self.context_size = context_size
        self.batch_size = batch_size
        self.vocabulary_size = vocabulary_size
        self.max_branches = branches
        self.snapshots = 0
        self.taps = ()
        self.batches = []
        self._tokens = {}
        self._cells = {}
        self._cell_names = itertools.count()
        self._drafts = {}

    @property
    def widths(self):
        return [sum(chunk.width for chunk in chunks) for chunks in self.batches]

    def cached(self, sequence):
        return self._tokens.get(sequence, [])

    def used_cells(self, sequences=None):
        lists = [cells for at, cells in self._cells.items() if sequences is None or at in sequences]
        return len(lists[0]) if len(lists) == 1 else len(set().union(*lists))

    def copy(self, source, destination):
        self._tokens[destination] = list(self.cached(source))
        self._cells[destination] = list(self._cells.get(source, []))
        return True

    def rewind(self, sequence, tokens):
        length = min(shared_prefix(self.cached(sequence), list(tokens)), max(len(tokens) - 1, 0))
        del self._tokens.setdefault(sequence, [])[length:]
        del self._cells.setdefault(sequence, [])[length:]
        return length

    def tap(self, layers):
        self.taps = layers

    def forward(self, chunks):
        self.batches.append(chunks)
        width = sum(chunk.width for chunk in chunks)
        assert 0 < width <= self.batch_size
        assert self.used_cells() + width <= self.context_size
        return [self._run(chunk, self.max_branches if len(chunks) == 1 else 0) for chunk in chunks]

    def commit(self, sequence, path):
        draft, parents = self._drafts.pop(sequence)
        assert [parents[node] for node in path] == [ROOT, *path][:-1]
        self._append(sequence, [draft[node] for node in path])

    def _run(self, chunk, max_branches):
        assert all(0 <= token < self.vocabulary_size for token in [*chunk.tokens, *chunk.draft])
        assert len(chunk.parents) - len(set(chunk.parents)) <= max_branches
        self._append(chunk.sequence, chunk.tokens)
        self._drafts[chunk.sequence] = chunk.draft, chunk.parents
        cache = self.cached(chunk.sequence)
        nodes = []
        for token, parent in zip(chunk.draft, chunk.parents, strict=True):
            nodes.append([*(cache if parent == ROOT else nodes[parent]), token])
        texts = [*(cache[: len(cache) - back] for back in reversed(range(chunk.rows))), *nodes]
        states = [*enumerate(chunk.tokens, len(cache) - len(chunk.tokens)), *((len(at) - 1, at[-1]) for at in nodes)]
        hidden = np.array(states, np.float32) if self.taps else None
        return ChunkResult(np.array([self.logits_of(text) for text in texts]), hidden)

    def _append(self, sequence, tokens):
        self._tokens.setdefault(sequence, []).extend(tokens)
        self._cells.setdefault(sequence, []).extend(itertools.islice(self._cell_names, len(tokens)))


class LetterTokenizer:
    def __init__(self, ends=False):
        self.ends = ends
        self.size = len(LETTERS)
        self.controls = {}
        self.added = {}
        self.suppressed = ()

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


def fake_engine(target=None, draft=None, ends=False, lookup=True, more_drafters=(), **fields):
    fields = {"tokenizer": LetterTokenizer(ends), "planner": steady_planner(), **fields}
    target = target or FakeBackend()
    tokenizer = fields["tokenizer"]
    prompter = Prompter(tokenizer, ChatTemplate("{{ messages[0].content }}", "a test"), target.context_size)
    drafters = [LookupDrafter(tokenizer, target.context_size, uses_text=lookup), *more_drafters]
    if draft:
        drafters.append(ModelDrafter(draft, target.vocabulary_size, fields.get("clock", time.perf_counter)))
    return Engine(target=target, prompter=prompter, drafters=drafters, **fields)


class Client:
    """Gathers what an engine's steps give each request."""

    def __init__(self, engine):
        self.engine = engine
        self.events = {}
        self.errors = {}

    def submit(self, prompt, **settings):
        request = self.engine.prepare(Request(prompt, Settings(**settings)))
        self.engine.submit(request)
        self.events[request] = []
        return request

    def step(self):
        for output in self.engine.step():
            self.events[output.request] += output.events
            if output.error:
                self.errors[output.request] = output.error

    def finish(self):
        while self.engine.is_busy:
            self.step()

    def reply(self, request):
        self.finish()
        if request in self.errors:
            raise self.errors[request]
        reply = self.events[request][-1].reply
        assert "".join(event.text for event in self.events[request]) == reply.text
        return reply


def run(engine, prompt, **settings):
    client = Client(engine)
    return client.reply(client.submit(prompt, **settings))
