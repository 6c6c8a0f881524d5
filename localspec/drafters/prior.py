"""The prior: the target's likeliest successors of each token, after one neutral prefix.

It is filled in the order of the token ids. That puts common tokens first, and reveals nothing of anyone's text.
"""

import numpy as np

from localspec.contracts.backend import Logits
from localspec.speculation.sampling import top_k

# After this, nearly any token is plausible, and there is little for the model to copy.
PREFIX = "..."
_WIDTH = 16
_ENTRY = np.dtype([("tokens", "<i4", _WIDTH), ("probabilities", "<f2", _WIDTH)])


class Prior:
    """Has an entry for each of the first `filled` token ids."""

    def __init__(self, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size
        self.filled = 0
        self._entries = np.zeros(vocabulary_size, _ENTRY)
        self._tokens = self._entries["tokens"]
        self._probabilities = self._entries["probabilities"]

    def successors(self, token: int) -> dict[int, float]:
        if token >= self.filled:
            return {}
        return dict(zip(self._tokens[token].tolist(), self._probabilities[token].tolist(), strict=True))

    def add(self, logits: Logits) -> None:
        """The target's, after the prefix and the token whose id is `filled`."""
        best = logits.max()
        tokens = top_k(logits, min(_WIDTH, len(logits))) if np.isfinite(best) else ()
        if len(tokens):
            weights = np.exp(logits - best)
            # A short entry's padding goes first, so that it cannot take token 0's place in `successors`.
            self._tokens[self.filled, -len(tokens) :] = tokens
            self._probabilities[self.filled, -len(tokens) :] = weights[tokens] / weights.sum()
        self.filled += 1

    def to_bytes(self) -> bytes:
        return self._entries[: self.filled].tobytes()

    def adopt(self, stored: bytes) -> bool:
        """Takes what `to_bytes` once gave, if that is valid and has more entries."""
        count = len(stored) // _ENTRY.itemsize
        if not self.filled < count <= self.vocabulary_size:
            return False
        entries = np.frombuffer(stored, _ENTRY, count)
        are_tokens = (entries["tokens"] >= 0) & (entries["tokens"] < self.vocabulary_size)
        are_probabilities = (entries["probabilities"] >= 0) & (entries["probabilities"] <= 1)
        if not (are_tokens & are_probabilities).all():
            return False
        self._entries[:count] = entries
        self.filled = count
        return True
