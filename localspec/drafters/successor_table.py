"""What the target found likely after each token and each pair of tokens, recycled from its verifications.

The idea is Token Recycling's (Luo et al., 2024). The table holds users' text, so it stays in memory.
"""

import math
from collections import OrderedDict
from operator import itemgetter
from typing import NamedTuple

from localspec.contracts.backend import Logits

_MAX_CONTEXTS = 1 << 15
_MAX_SUCCESSORS = 6
_NEAR_GAP = 3  # below the best logit
_MAX_NEAR_TOKENS = 32
# An entry is a mean of its first observations, and then follows the latest.
_MIN_NEW_SHARE = 0.15


class Entry(NamedTuple):
    observations: int
    probabilities: dict[int, float]


class SuccessorTable:
    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[int, ...], Entry] = OrderedDict()  # the latest last

    def get(self, context: tuple[int, ...]) -> Entry | None:
        return self._entries.get(context)

    def learn(self, previous: int, token: int, logits: Logits) -> None:
        """`logits` are the target's after the two tokens."""
        if likely := _likely_tokens(logits):
            self._blend((token,), likely)
            self._blend((previous, token), likely)

    def _blend(self, context: tuple[int, ...], likely: dict[int, float]) -> None:
        old = self._entries.pop(context, None)
        if not old:
            self._entries[context] = Entry(1, likely)
            if len(self._entries) > _MAX_CONTEXTS:
                self._entries.popitem(last=False)
            return
        share = max(1 / (old.observations + 1), _MIN_NEW_SHARE)
        blended = {token: (1 - share) * probability for token, probability in old.probabilities.items()}
        for token, probability in likely.items():
            blended[token] = blended.get(token, 0) + share * probability
        self._entries[context] = Entry(old.observations + 1, _likeliest(blended))


def _likely_tokens(logits: Logits) -> dict[int, float]:
    """Nothing where the target has no favourites."""
    best = logits.item(logits.argmax())
    (near,) = (logits > best - _NEAR_GAP).nonzero()
    if len(near) > _MAX_NEAR_TOKENS:
        return {}
    weights = {token: math.exp(logits.item(token) - best) for token in near.tolist()}
    total = sum(weights.values())
    return _likeliest({token: weight / total for token, weight in weights.items()})


def _likeliest(probabilities: dict[int, float]) -> dict[int, float]:
    if len(probabilities) <= _MAX_SUCCESSORS:
        return probabilities
    return dict(sorted(probabilities.items(), key=itemgetter(1), reverse=True)[:_MAX_SUCCESSORS])
