"""Decides how far to draft.

Tokens have been arriving at some pace, so a token is worth that many seconds. A guess is sent if the chance that
it and everything before it are accepted, times that worth, exceeds what it adds to the verification.
"""

from collections import deque
from collections.abc import Hashable, Sequence

from localspec.core.costs import CostCurve
from localspec.core.types import Draft, Guess

_PRIOR_WEIGHT = 5
_ACCEPTANCE_MEMORY, _PACE_MEMORY = 0.99, 0.92
# What is assumed of a draft model's guesses before it has made any.
_FIRST_CHANCES = (0.3, 0.5, 0.8, 0.95)
_RECENT_CHANCES = 48
# The share of the time spent on trying a draft model that seems not to pay.
_PROBE_SHARE = 0.01
_TYPICAL_REPLY = 256


class Planner:
    def __init__(self, target: CostCurve, model: CostCurve | None = None) -> None:
        self.target, self.model = target, model
        self._outcomes: dict[Hashable, tuple[float, float]] = {}  # decaying counts of right guesses, and of all
        self._model_chances = deque(_FIRST_CHANCES, maxlen=_RECENT_CHANCES)
        self._recent_seconds = self._recent_tokens = 0.0
        self._token_seconds = target.seconds(1, 0)
        self._model_seconds = 0.0
        # Seconds that not asking the model has cost, or that probing may spend. It is always tried once.
        self._credit = float("inf")

    def chance(self, guess: Guess) -> float:
        """That the guess is accepted, if all before it are."""
        right, tried = self._outcomes.get(guess.kind, (0, 0))
        return (right + _PRIOR_WEIGHT * guess.prior) / (tried + _PRIOR_WEIGHT)

    def gain(self, reach: float, width: int, context: int) -> float:
        """Seconds saved by one more token in a batch of `width`, if it is accepted with chance `reach`."""
        return reach * self._token_seconds - self.target.marginal_seconds(width, context)

    def should_ask_model(self, reach: float, width: int, context: int, unread: int, chance_without: float) -> bool:
        """Whether a step of the draft model, which has `unread` tokens to catch up on, is worth its time."""
        assert self.model
        step = self.model.seconds(1, context)
        catching_up = self.model.seconds(unread, context) - step
        surplus = self._model_gain(reach, width, context, chance_without) - step
        if surplus > 0:
            # Catching up pays over many rounds, so it is done once going without has cost as much.
            self._credit += surplus
            ask = self._credit >= catching_up
        else:
            ask = width == 1 and not chance_without and self._credit >= step + catching_up
            for _ in range(len(self._model_chances) // 2 if ask else 0):
                self._model_chances.popleft()  # so that a few good probes outweigh a bad past
        if ask:
            self._credit = 0
        return ask

    def should_model_read(self, prompt_length: int, most_tokens: int) -> bool:
        assert self.model
        saved = self._model_gain(1, 1, prompt_length, 0) - self.model.seconds(1, prompt_length)
        return saved * min(most_tokens, _TYPICAL_REPLY) > self.model.seconds(prompt_length, prompt_length // 2)

    def note_model_evaluation(self, width: int, context: int, seconds: float, *, for_a_guess: bool) -> None:
        assert self.model
        self.model.observe(width, context, seconds)
        if for_a_guess:
            self._model_seconds += self.model.seconds(min(width, 2), context)

    def note_model_guess(self, guess: Guess) -> None:
        self._model_chances.append(self.chance(guess))

    def note_round(self, draft: Draft, committed: Sequence[int], context: int, width: int, jobs: int) -> None:
        """Scores every guess whose true token is now known, and updates the pace. `jobs` shared a batch of `width`."""
        for offset, guess in draft.considered:
            if offset < len(committed):
                right, tried = self._outcomes.get(guess.kind, (0, 0))
                right = right * _ACCEPTANCE_MEMORY + (guess.token == committed[offset])
                self._outcomes[guess.kind] = right, tried * _ACCEPTANCE_MEMORY + 1
        # The pace is kept in modelled seconds, which are smooth, and the same on every run for frozen curves.
        seconds = self.target.seconds(width, context)
        if jobs > 1:
            # A shared pass runs anyway until its last job ends, so a job that gets ahead saves its share of it only
            # if another is waiting. Otherwise it saves just what its own tokens add. This is halfway between.
            seconds = (seconds / jobs + seconds - self.target.seconds(width - 1 - len(draft.tokens), context)) / 2
        seconds += self._model_seconds
        self._model_seconds = 0
        self._credit += _PROBE_SHARE * seconds
        self._recent_seconds = self._recent_seconds * _PACE_MEMORY + seconds
        self._recent_tokens = self._recent_tokens * _PACE_MEMORY + len(committed)
        self._token_seconds = min(self._recent_seconds / self._recent_tokens, self.target.seconds(1, context))

    def _model_gain(self, reach: float, width: int, context: int, chance_without: float) -> float:
        """What a model's guess adds, on average, to the best that can be done without it."""
        worth = reach * self._token_seconds
        floor = max(worth * chance_without, self.target.marginal_seconds(width, context))
        return sum(max(worth * chance - floor, 0) for chance in self._model_chances) / len(self._model_chances)
