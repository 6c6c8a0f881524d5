"""Guesses from a small model that shares the target's tokens."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.drafters.correction import Correction
from localspec.speculation.job import Job
from localspec.speculation.types import Backend, Distribution, Feed, Guess, Logits

_CONFIDENCE_STEPS = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98)
_RUNNER_UP_STEPS = (0.03, 0.06, 0.1, 0.16, 0.25)
_MAX_RUNNERS_UP = 3
# Tokens further than this below the best logit are too unlikely to be worth any work.
_NEGLIGIBLE_GAP = 7
# Committed tokens beyond this many are read apart from the guesses after them, so that a checkpoint falls between.
_MAX_READ_WITH_GUESSES = 8


class DraftModel:
    def __init__(
        self, backend: Backend, target_vocabulary: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._backend = backend
        self._clock = clock
        # Either vocabulary may be padded, and neither model may see an id beyond its own.
        self._shared_vocabulary = min(backend.vocabulary_size, target_vocabulary)
        self._is_shorter = backend.vocabulary_size < target_vocabulary
        self.batch_size = backend.batch_size

    def has_room_for(self, job: Job, ahead: Sequence[int]) -> bool:
        return len(job.tokens) + len(ahead) <= self._backend.room(job.sequence)

    def unread(self, job: Job, ahead: Sequence[int]) -> int:
        return len(job.tokens) + len(ahead) - self._backend.rewind(job.sequence, self._translated(job, ahead))

    def read_a_batch(self, job: Job) -> None:
        """Of what it has to catch up on."""
        tokens = self._translated(job, ())
        length = min(len(self._backend.held(job.sequence)) + self.batch_size, len(tokens) - 1)
        self._evaluate(job, tokens, length, rows=0)

    def guess(
        self, job: Job, ahead: Sequence[int], rival: Guess | None, correction: Correction, least: float = 1
    ) -> Guess | None:
        """`rival` is another drafter's guess, since two that agree are more often right.

        Runners-up come with it if their chance may reach `least`.
        """
        sampler = job.sampler
        logits, for_last = self._logits(job, ahead, correction)
        logits = sampler.adjusted(logits, ahead)
        if not math.isfinite(best := logits.item(logits.argmax())):
            return None  # only the target has the tokens that are allowed
        (tokens,) = (logits >= best - _NEGLIGIBLE_GAP * max(sampler.settings.temperature, 1)).nonzero()
        scores = logits[tokens] if for_last is None else correction.applied(logits, tokens, for_last)
        if sampler.is_greedy:
            at = scores.argmax()
            distribution = Distribution.certain(tokens.item(at))
            weights = np.exp(scores - scores.item(at))
        else:
            places, probabilities = sampler.distribution(scores)
            distribution = Distribution(tokens := tokens[places], probabilities)
            weights = sampler.noisy(distribution, len(ahead))
        (token, confidence), *others = _likeliest(tokens, weights, least / 2)
        return rated(job, token, confidence, rival)._replace(
            drawn_from=distribution,
            logits=logits.copy() if job.relaxation and job.relaxation.needs_draft_logits else None,
            runners_up=tuple(_runner_up(job, token, confidence, rival) for token, confidence in others),
        )

    def _logits(self, job: Job, ahead: Sequence[int], correction: Correction) -> tuple[Logits, Logits | None]:
        """For the next place and, before a round's first guess, for the last committed token."""
        text = self._translated(job, ahead)
        for_last = None if ahead else correction.own_for_last(job.tokens)
        wanted = 1 if ahead or for_last is not None else 2
        rows = self._evaluate(job, text, len(text), wanted, len(ahead))[:, : self._shared_vocabulary]
        correction.note(job.tokens, ahead, rows[-1])
        return rows[-1], rows[0] if len(rows) == 2 else for_last

    def _evaluate(self, job: Job, tokens: list[int], length: int, rows: int, guessed: int = 0) -> Logits:
        """Reads `tokens` up to `length`. The last `guessed` of them are not committed."""
        backend = self._backend
        settled = len(tokens) - guessed
        logits = np.empty((0, 0), np.float32)
        first = backend.rewind(job.sequence, tokens)
        while first < length:
            end = min(
                first + backend.batch_size, length, settled if settled - first > _MAX_READ_WITH_GUESSES else length
            )
            wanted = min(rows, end - first) if end == length else 0
            start = self._clock()
            (logits,) = backend.evaluate([Feed(job.sequence, tokens[first:end], wanted, max(end - settled, 0))])
            job.planner.note_model_evaluation(end - first, first, self._clock() - start, for_a_guess=bool(wanted))
            first = end
        return logits

    def _translated(self, job: Job, ahead: Sequence[int]) -> list[int]:
        """The job's tokens and those ahead, as this model reads them."""
        tokens = [*job.tokens, *ahead]
        return [token if token < self._shared_vocabulary else 0 for token in tokens] if self._is_shorter else tokens


def _likeliest(tokens: NDArray[np.intp], weights: NDArray[Any], least: float) -> list[tuple[int, float]]:
    """The first and the next few that have `least` of the weight, with their shares. It uses up the weights."""
    total = float(weights.sum())
    left = 1.0
    found: list[tuple[int, float]] = []
    while not found or (left > least and len(found) <= _MAX_RUNNERS_UP):
        share = weights.item(at := weights.argmax()) / total
        if found and share <= least:
            break
        found.append((tokens.item(at), share))
        weights[at] = 0
        left = left - share
    return found


def _runner_up(job: Job, token: int, confidence: float, rival: Guess | None) -> Guess:
    is_unlikely = bool(rival and rival.prior > 0.5)
    kind = ("runner-up", bisect_right(_RUNNER_UP_STEPS, confidence), is_unlikely, job.sampler.is_greedy)
    return Guess(token, "draft", kind, (0.02 + 0.8 * confidence) / (2 if is_unlikely else 1))


def likeliest_chance(logits: Logits, likeliest: int) -> float:
    best = logits.item(likeliest)
    return float(1 / np.exp(logits[logits >= best - _NEGLIGIBLE_GAP] - best).sum())


def rated(job: Job, token: int, confidence: float, rival: Guess | None) -> Guess:
    step = bisect_right(_CONFIDENCE_STEPS, confidence)
    agreement = None if rival is None else (rival.token == token, rival.prior > 0.5)
    prior = 0.15 + 0.8 * confidence
    if rival:
        prior = 1 - (1 - prior) * (1 - rival.prior) if rival.token == token else prior * (1 - rival.prior / 2)
    return Guess(token, "draft", ("draft", step, agreement, job.sampler.is_greedy), prior)
