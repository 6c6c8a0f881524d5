"""Whatever is drafted, and however a drafter fails, the outcome is plain decoding's: its reply, or its error."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec import LocalspecError
from localspec.data.request import Request, Settings
from localspec.drafters.grammar import GrammarDrafter
from localspec.speculation.drafter import Drafter
from localspec.speculation.tree import Candidate
from tests.support.contexts import needs_kernels
from tests.support.engines import engine_of
from tests.support.fakes import FLAT, steady_planner
from tests.test_field_cases import load

pytestmark = needs_kernels

FAILURES = (RuntimeError("broken"), MemoryError(), LocalspecError("broken"), IndexError())
NOT_TOKENS = (-1, 10**6, None, 2.5, "a")


class Hostile(Drafter):
    """Knows the plain reply, and leads along it so as to get deep into a grammar before it strays or fails."""

    name = "a hostile drafter"

    def __init__(self, plain_tokens, seed, failure_rate, vocabulary_size):
        self._plain = plain_tokens
        self._random = random.Random(seed)
        self._failure_rate = failure_rate
        self._size = vocabulary_size

    def prepare(self, request):
        self._fail_sometimes()
        return True

    def observe(self, paths):
        self._fail_sometimes()

    def propose(self, tips):
        self._fail_sometimes()
        return [self._candidates(tip) for tip in tips]

    def _candidates(self, tip):
        at = len(tip.request.tokens) - tip.request.prompt_length + len(tip.path)
        tokens = self._random.sample(range(self._size), 3)
        if at < len(self._plain):
            tokens[self._random.choice([0, 0, 0, 1, 2])] = self._plain[at]
        if self._random.random() < self._failure_rate:
            tokens[0] = self._random.choice(NOT_TOKENS)
        # One that claims to be sampled is not checked against the grammar.
        claim = self._random.choice([None, (np.array([tokens[0]]), np.ones(1))])
        return [Candidate(token, "draft", self._random.random(), self._random.random(), claim) for token in tokens]

    def _fail_sometimes(self):
        if self._random.random() < self._failure_rate:
            raise self._random.choice(FAILURES)


expressions = st.recursive(
    st.sampled_from(['"a"', '" b"', '"ab"', "[a-e]", "[^a]", '"é"', "[0-9]"]),
    lambda inner: st.one_of(
        st.tuples(inner, inner).map(" ".join),
        st.tuples(inner, inner).map(lambda pair: f"({' | '.join(pair)})"),
        st.tuples(inner, st.sampled_from(["*", "+", "?", "{2,3}"])).map(lambda pair: f'("x" {pair[0]}){pair[1]}'),
    ),
    max_leaves=8,
)
schemas = st.recursive(
    st.sampled_from([{"type": "integer"}, {"type": "string", "maxLength": 4}, {"enum": ["ab", "a b", None]}]),
    lambda inner: st.one_of(
        inner.map(lambda items: {"type": "array", "items": items, "minItems": 1}),
        st.dictionaries(st.sampled_from(["a", "ab", "long name"]), inner, min_size=1).map(
            lambda properties: {"type": "object", "properties": properties, "required": list(properties)[:2]}
        ),
    ),
    max_leaves=4,
)
formats = st.one_of(
    st.just({}),
    expressions.map(lambda expression: {"grammar": f"root ::= {expression}"}),
    schemas.map(lambda schema: {"json_schema": schema}),
)
sampling = st.fixed_dictionaries(
    {"seed": st.integers(0, 99), "temperature": st.sampled_from([0, 1]), "max_tokens": st.integers(1, 30)},
    optional={
        "repeat_penalty": st.floats(0.5, 2),
        "frequency_penalty": st.floats(-1, 2),
        "stop": st.lists(st.text('abx" ', min_size=1, max_size=2), max_size=2),
        "logit_bias": st.dictionaries(st.sampled_from([100, 123, 260, 261]), st.just(-np.inf)),
        "logprobs": st.just(2),
    },
)


@pytest.fixture(scope="module")
def engine(tiny):
    with load(tiny, None, threads=1) as model:
        yield engine_of(model)


def outcome(engine, options):
    try:
        reply = engine.run(Request("ab", Settings(**options)))
    except LocalspecError as error:
        return (), str(error)
    return reply.tokens, reply.text, reply.finish_reason, reply.stop_text, reply.logprobs


@settings(max_examples=150)
@given(formats, sampling, st.sampled_from(["auto", 2, 9]), st.integers(0, 999), st.sampled_from([0, 0, 0.02, 0.3]))
def test_the_outcome_is_plain_decodings(engine, form, options, length, seed, failure_rate):
    plain = outcome(engine, {**form, **options, "draft_tokens": 0})
    hostile = engine.variant([GrammarDrafter(), Hostile(plain[0], seed, failure_rate, engine.target.vocabulary_size)])
    hostile.planner = steady_planner(FLAT)
    assert outcome(hostile, {**form, **options, "draft_tokens": length}) == plain


def test_the_hostile_drafter_is_both_accepted_and_rejected(engine):
    request = Request("ab", Settings(temperature=0, max_tokens=60))
    hostile = engine.variant([Hostile(engine.run(request).tokens, 0, 0, engine.target.vocabulary_size)])
    hostile.planner = steady_planner(FLAT)
    timings = hostile.run(request).timings
    assert 10 < timings.accepted < timings.drafted
