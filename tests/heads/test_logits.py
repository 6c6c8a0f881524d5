"""Every row of logits that a head drafts from, in a whole reply, against NumPy."""

import numpy as np
import pytest

from localspec.contracts.backend import Chunk
from localspec.drafters import head_block, head_chain
from localspec.drafters.candidates import candidates_from
from tests.heads.reference import Reference
from tests.support.fakes import Client
from tests.support.tiny_heads import BLOCK_SIZE, KINDS, recited, token_at

DEPTH = 3
TOLERANCE = 0.005  # for the KV cache's 16 bits


@pytest.fixture
def drafted_rows(monkeypatch):
    """By request: the text's length, the draft so far, and the head's logits."""
    rows = {}

    def record(tip, logits):
        rows.setdefault(tip.request, []).append((len(tip.request.tokens), list(tip.path), logits.copy()))
        return candidates_from(tip, logits)

    for module in head_block, head_chain:
        monkeypatch.setattr(module, "candidates_from", record)
    return rows


@pytest.mark.parametrize("kernel", ["auto", "off"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_heads_logits_are_right_for_two_requests_at_once(pair_of, load_pair, drafted_rows, kind, kernel):
    pair = pair_of(kind, "f32")
    client = Client(load_pair(pair, kernel=kernel, parallel=2).engine)
    # The longer prompt takes EAGLE-3 and DFlash more than one pass, and is past the sliding windows.
    prompts = recited(60, 9), recited(70, 46)
    requests = [client.submit(prompt, temperature=0, draft_tokens=DEPTH, max_tokens=14) for prompt in prompts]
    client.finish()
    block_length = {"DSpark": DEPTH, "LiliCorr": BLOCK_SIZE}.get(kind, DEPTH + 1)
    for request in requests:
        assert 0 < client.reply(request).timings.accepted < client.reply(request).timings.drafted
        assert {len(path) for _, path, _ in drafted_rows[request]} == set(range(DEPTH))
        reference = Reference(pair, request.tokens)
        for length, path, logits in drafted_rows[request]:
            np.testing.assert_allclose(logits, reference.head_logits(length, path, block_length), atol=TOLERANCE)


def test_no_state_is_lost_where_a_prompt_leaves_the_cached_one(pair_of, load_pair, drafted_rows):
    pair = pair_of("DSpark", "f32")
    client = Client(load_pair(pair).engine)
    for prompt in recited(0, 20), recited(0, 18) + recited(40, 9):
        request = client.submit(prompt, temperature=0, draft_tokens=DEPTH, max_tokens=8)
        client.finish()
    assert client.reply(request).usage.cached_tokens == 19
    length, path, logits = drafted_rows[request][0]
    np.testing.assert_allclose(logits, Reference(pair, request.tokens).head_logits(length, path, DEPTH), atol=TOLERANCE)


@pytest.mark.parametrize("kind", ["MTP", "MTP blocks", "assistant", "EAGLE-3", "EAGLE-3 narrow", "DSpark"])
def test_the_tapped_states_are_those_that_the_head_was_trained_on(pair_of, load_pair, kind):
    pair = pair_of(kind, "f32")
    engine = load_pair(pair).engine
    text = [token_at(place) for place in range(40)]
    ((_, hidden),) = engine.target.forward([Chunk(0, text, 8)])
    expected = Reference(pair, text).tapped
    np.testing.assert_allclose(hidden[-8:], expected[-8:], atol=2e-3)
