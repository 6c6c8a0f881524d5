"""From a draft model's logits to candidates, each with a kind and a prior acceptance probability."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.contracts.backend import Logits
from localspec.speculation.drafter import Tip
from localspec.speculation.sampling import Distribution
from localspec.speculation.tree import Candidate

_CONFIDENCE_STEPS = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98)
_SIBLING_STEPS = (0.03, 0.06, 0.1, 0.16, 0.25)
_MAX_SIBLINGS = 3
# Tokens further than this below the best logit are too unlikely to be worth any work.
_NEGLIGIBLE_GAP = 7
_FEW_TOKENS = 64  # for which Python is quicker than NumPy, with caches that a pass has emptied

Shift = Callable[[NDArray[np.intp]], Logits | None]


def candidates_from(tip: Tip, logits: Logits, shift: Shift | None = None) -> list[Candidate]:
    """Samples as the target will, and adds the siblings that may pay. `shift` gives a correction for some tokens."""
    request = tip.request
    sampler = request.sampler
    logits = sampler.adjusted(logits, tip.path)
    likeliest = int(logits.argmax())
    best = logits.item(likeliest)
    if not math.isfinite(best):
        return []  # only the target has the tokens that are allowed
    (tokens,) = (logits >= best - _NEGLIGIBLE_GAP * max(sampler.settings.temperature, 1)).nonzero()
    if len(tokens) == 1:
        ranked = [(likeliest, 1.0)]
        distribution = Distribution.certain(likeliest)
    elif sampler.is_greedy:
        ranked = _ranked(tip, logits, tokens, shift)
        distribution = Distribution.certain(ranked[0][0])
    else:
        places, probabilities = sampler.distribution(_shifted(logits, tokens, shift))
        distribution = Distribution(tokens[places], probabilities)
        noisy = sampler.noisy(distribution, len(tip.path), request.rule.draft_stream(len(tip.path)))
        ranked = _likeliest(distribution.tokens, noisy, tip.min_sibling_probability / 2)
    (token, confidence), *others = ranked
    first = rated(tip, token, confidence)
    first.drawn_from = distribution
    if request.relaxation and request.relaxation.needs_draft_logits:
        first.logits = logits.copy()
    return [first, *[sibling(tip, token, confidence) for token, confidence in others]]


def rated(tip: Tip, token: int, confidence: float) -> Candidate:
    """Two drafters that agree are more often right, so the rival counts."""
    rival = tip.rival
    prior = 0.15 + 0.8 * confidence
    agreement = None
    if rival:
        agreement = rival.token == token, rival.prior > 0.5
        prior = 1 - (1 - prior) * (1 - rival.prior) if rival.token == token else prior * (1 - rival.prior / 2)
    kind = "draft", bisect_right(_CONFIDENCE_STEPS, confidence), agreement, tip.request.sampler.is_greedy
    return Candidate(token, "draft", kind, prior)


def top_probability(logits: Logits, likeliest: int) -> float:
    best = logits.item(likeliest)
    return float(1 / np.exp(logits[logits >= best - _NEGLIGIBLE_GAP] - best).sum())


def likeliest_tokens(tip: Tip, logits: Logits, shift: Shift | None = None) -> list[tuple[int, float]]:
    """The best and those that may pay as its siblings, with their probabilities. For ids that are not the target's."""
    best = logits.item(logits.argmax())
    if not math.isfinite(best):
        return []
    return _ranked(tip, logits, (logits >= best - _NEGLIGIBLE_GAP).nonzero()[0], shift)


def _ranked(tip: Tip, logits: Logits, tokens: NDArray[np.intp], shift: Shift | None) -> list[tuple[int, float]]:
    scores = _shifted(logits, tokens, shift)
    scores -= scores.item(scores.argmax())
    return _likeliest(tokens, np.exp(scores, out=scores), tip.min_sibling_probability / 2)


def _shifted(logits: Logits, tokens: NDArray[np.intp], shift: Shift | None) -> Logits:
    scores = logits.take(tokens)
    if shift and (correction := shift(tokens)) is not None:
        scores += correction
    return scores


def _likeliest(tokens: NDArray[np.intp], weights: NDArray[Any], min_share: float) -> list[tuple[int, float]]:
    """The first, and the next few that have `min_share` of the weight, with their shares. It uses up the weights."""
    total = math.fsum(weights.tolist()) if len(weights) <= _FEW_TOKENS else float(weights.sum())
    left = 1.0
    found: list[tuple[int, float]] = []
    while not found or (left > min_share and len(found) <= _MAX_SIBLINGS):
        at = weights.argmax()
        share = weights.item(at) / total
        if found and share <= min_share:
            break
        found.append((tokens.item(at), share))
        weights[at] = 0
        left -= share
    return found


def sibling(tip: Tip, token: int, confidence: float) -> Candidate:
    is_unlikely = bool(tip.rival and tip.rival.prior > 0.5)
    kind = "sibling", bisect_right(_SIBLING_STEPS, confidence), is_unlikely, tip.request.sampler.is_greedy
    return Candidate(token, "draft", kind, (0.02 + 0.8 * confidence) / (2 if is_unlikely else 1))
