"""From logits to a token.

A token is sampled by adding Gumbel noise to the log-probabilities and taking the largest. The noise is a hash of
the seed, the position in the reply and the token id. So a seed gives one text whatever was drafted, and a draft
model that uses the same noise tends to pick the same token.
"""

import math
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from localspec.contracts.backend import Logits
from localspec.contracts.text import Constraint
from localspec.data.request import Settings
from localspec.errors import InvalidInputError, LocalspecError, ModelError

# How far back `repeat_penalty` looks, prompt included, as in llama.cpp.
REPEAT_WINDOW = 64
# Independent draws for one position and token.
SAMPLE_STREAM = 0
ACCEPT_STREAM = 1
RESIDUAL_STREAM = 2
FIRST_DRAFT_STREAM = 3
_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_MIX_1 = 0xBF58476D1CE4E5B9
_MIX_2 = 0x94D049BB133111EB
_BLOCK = 64
_FEW_TOKENS = 16  # for which Python is quicker than NumPy
_LOWEST = np.finfo(np.float32).min


_CERTAINTY = np.ones(1)


class Distribution(NamedTuple):
    """The tokens that can be sampled, and their probabilities."""

    tokens: NDArray[np.intp]
    probabilities: NDArray[np.float64]

    @classmethod
    def certain(cls, token: int) -> "Distribution":
        return cls(np.array([token]), _CERTAINTY)

    def probability_of(self, token: int) -> float:
        return float(self.probabilities[self.tokens == token].sum())


class Sampler:
    """One reply's sampling. `ahead` is always the drafted tokens that follow what has been committed."""

    def __init__(
        self, settings: Settings, prompt: Sequence[int], constraint: Constraint | None = None, choice: int = 0
    ) -> None:
        """Several replies to one request differ by their `choice`."""
        self.settings = settings
        self.constraint = constraint
        self.is_greedy = settings.temperature == 0 or settings.top_k == 1
        self._key = _mix(secrets.randbits(64) if settings.seed is None else settings.seed)
        if choice:
            self._key = _mix(self._key ^ _mix(choice))
        self._position = 0
        self._temperature = max(settings.temperature, 1e-30)
        # A little more than min-p allows, so that rounding cannot decide.
        self._min_p_gap = math.log(settings.min_p or 1) - 0.01
        self._recent = list(prompt[-REPEAT_WINDOW:])
        self._counts: Counter[int] = Counter()
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._bias = np.array(list(settings.logit_bias.values()), np.float32)

    def commit(self, token: int) -> None:
        self._position += 1
        self._recent = [*self._recent[1 - REPEAT_WINDOW :], token]
        self._counts[token] += 1
        if self.constraint:
            self.constraint.commit(token)

    def adjusted(self, logits: Logits, ahead: Sequence[int] = ()) -> Logits:
        """The logits after penalties, bias and grammar."""
        logits = self._penalized(logits, ahead)
        allowed = self.constraint.allowed(ahead) if self.constraint else None
        return logits if allowed is None else np.where(allowed[: len(logits)], logits, np.float32(-np.inf))

    def _penalized(self, logits: Logits, ahead: Sequence[int]) -> Logits:
        settings = self.settings
        counts_matter = settings.presence_penalty or settings.frequency_penalty
        if settings.repeat_penalty == 1 and not counts_matter and not settings.logit_bias:
            return logits
        # A draft model's vocabulary may be the shorter one, hence the bounds checks.
        logits = logits.copy()
        size = len(logits)
        if settings.repeat_penalty != 1:
            seen = [token for token in {*[*self._recent, *ahead][-REPEAT_WINDOW:]} if token < size]
            logits[seen] *= np.where(logits[seen] > 0, 1 / settings.repeat_penalty, settings.repeat_penalty)
        if counts_matter:
            counts = self._counts + Counter(ahead) if ahead else self._counts
            used = np.fromiter(counts, np.intp)
            times = np.fromiter(counts.values(), np.float32)
            logits[used[used < size]] -= settings.presence_penalty + settings.frequency_penalty * times[used < size]
        logits[self._biased[self._biased < size]] += self._bias[self._biased < size]
        return logits

    def distribution(self, adjusted: Logits) -> Distribution:
        """Top-k, top-p, min-p, then temperature: llama.cpp's order."""
        settings = self.settings
        best = int(adjusted.argmax())
        top = float(adjusted[best])
        if not math.isfinite(top):
            raise self._no_token(top)
        if self.is_greedy:
            return Distribution.certain(best)
        if settings.min_p and (few := self._left_by_min_p(adjusted, top)):
            return few
        if 0 < settings.top_k < len(adjusted):
            tokens = top_k(adjusted, settings.top_k)
            gaps = np.subtract(adjusted[tokens], top, dtype=np.float64)
        else:
            tokens = np.arange(len(adjusted))
            gaps = np.subtract(adjusted, top, dtype=np.float64)
        if settings.top_p < 1:
            kept = _top_p(np.exp(gaps), settings.top_p)
            tokens = tokens[kept]
            gaps = gaps[kept]
        if settings.min_p > 0:
            likely = gaps >= np.log(settings.min_p)
            tokens = tokens[likely]
            gaps = gaps[likely]
        gaps /= self._temperature
        weights = np.exp(gaps, out=gaps)
        weights /= weights.sum()
        return Distribution(tokens, weights)

    def _no_token(self, top: float) -> LocalspecError:
        if top == -math.inf and -math.inf in self.settings.logit_bias.values():
            return InvalidInputError("logit_bias bans all the tokens that may come next. Ban fewer.")
        return ModelError(f"The model's best logit is {top}: its weights are damaged, or overflow on this hardware.")

    def _left_by_min_p(self, adjusted: Logits, top: float) -> Distribution | None:
        """The usual case, which needs no look at the rest: a few tokens, of which top-k and top-p cut none."""
        settings = self.settings
        (tokens,) = (adjusted >= top + self._min_p_gap).nonzero()
        if len(tokens) == 1:
            return Distribution.certain(tokens.item())
        if len(tokens) > min(_FEW_TOKENS, settings.top_k or _FEW_TOKENS):
            return None
        ranked = sorted((top - adjusted.item(token), token) for token in tokens.tolist())
        ranked = [(below, token) for below, token in ranked if -below >= math.log(settings.min_p)]
        shares = [math.exp(-below) for below, _ in ranked]
        # The rest would only add to the total of which top-p keeps a share.
        if sum(shares[:-1]) >= settings.top_p * sum(shares):
            return None
        weights = [math.exp(-below / self._temperature) for below, _ in ranked]
        total = sum(weights)
        return Distribution(np.array([token for _, token in ranked]), np.array([weight / total for weight in weights]))

    def noisy(self, distribution: Distribution, depth: int = 0, stream: int = SAMPLE_STREAM) -> NDArray[np.float64]:
        """Each probability times e to the Gumbel noise, `depth` tokens ahead. The largest is the sample."""
        noise = self.uniform(distribution.tokens, depth, stream)
        np.negative(np.log(noise, out=noise), out=noise)
        return np.divide(distribution.probabilities, noise, out=noise)

    def sample(self, distribution: Distribution, depth: int = 0, stream: int = SAMPLE_STREAM) -> int:
        if len(distribution.tokens) == 1:
            return int(distribution.tokens[0])
        return int(distribution.tokens[self.noisy(distribution, depth, stream).argmax()])

    def uniform(self, tokens: NDArray[np.intp], depth: int, stream: int) -> NDArray[np.float64]:
        """A number strictly between 0 and 1 for each token: SplitMix64, indexed by token id."""
        key = _mix(_mix(self._key + self._position + depth) + stream)
        if len(tokens) <= _FEW_TOKENS:
            return np.array([((_mix((token - 1) * _GOLDEN + key) >> 12) + 0.5) / 2**52 for token in tokens.tolist()])
        # In place, since a new array of a whole vocabulary costs more than the arithmetic on it.
        bits = tokens.astype(np.uint64)
        bits *= np.uint64(_GOLDEN)
        bits += np.uint64(key)
        shifted = np.empty_like(bits)
        for shift, factor in (30, _MIX_1), (27, _MIX_2):
            bits ^= np.right_shift(bits, np.uint64(shift), out=shifted)
            bits *= np.uint64(factor)
        bits ^= np.right_shift(bits, np.uint64(31), out=shifted)
        bits >>= np.uint64(12)
        numbers = shifted.view(np.float64)
        np.add(bits.view(np.int64), 0.5, out=numbers)
        numbers *= 2.0**-52
        return numbers


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def softmax(logits: Logits) -> Logits:
    return np.exp(log_softmax(logits))


def _mix(value: int) -> int:
    value = (value + _GOLDEN) & _MASK
    value = (value ^ value >> 30) * _MIX_1 & _MASK
    value = (value ^ value >> 27) * _MIX_2 & _MASK
    return value ^ value >> 31


def top_k(logits: Logits, k: int) -> NDArray[np.intp]:
    """The k likeliest tokens, likeliest first. The k-th best of the blocks' maxima bounds them, so few are sorted."""
    blocks = len(logits) // _BLOCK
    pool = logits[: blocks * _BLOCK].reshape(_BLOCK, blocks).max(0) if blocks >= k else logits
    (tokens,) = (logits >= max(np.partition(pool, -k)[-k], _LOWEST)).nonzero()  # not banned ones
    return tokens.take((-logits[tokens]).argsort(kind="stable")[:k])


def _top_p(weights: NDArray[np.float64], share: float) -> NDArray[np.intp]:
    """The fewest of the likeliest entries that reach `share` of the total."""
    total = weights.sum()
    # Entries under this floor add up to less than what is cut anyway, so they need no sorting.
    (order,) = (weights >= total * (1 - share) / len(weights) / 2).nonzero()
    order = order[(-weights[order]).argsort(kind="stable")]
    kept: NDArray[np.intp] = order[: weights[order].cumsum().searchsorted(share * total) + 1]
    return kept
