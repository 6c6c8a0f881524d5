"""Decides how far to draft.

Tokens have been arriving at some pace, so a token is worth that many seconds. A guess is sent if the chance that
it and everything before it are accepted, times that worth, exceeds what it adds to the verification.
"""

from collections import deque
from collections.abc import Hashable

from localspec.speculation.costs import CostCurve
from localspec.speculation.types import Draft, Guess, shared_prefix

_PRIOR_WEIGHT = 8
_ACCEPTANCE_MEMORY = 0.99
_PACE_MEMORY = 0.92
# What is assumed of a draft model's guesses before it has made any.
_FIRST_CHANCES = (0.3, 0.5, 0.8, 0.95)
_RECENT_CHANCES = 48
# While a wider batch is cheap, a step of the draft model also brings runners-up and a place from which to guess on.
_WORTH_OF_A_STEP = 1.25
# The share of the time spent on trying a draft model that seems not to pay.
_PROBE_SHARE = 0.01
# A reply is expected to go on for this many tokens, and as many again as it has had.
_LIKELY_REST = 64
# A rate is taken as if this many tokens with no gain had come first.
_DOUBTFUL_TOKENS = 8
# An alternative with less of a chance would not repay the Python that handles it.
_MIN_CHANCE = 0.02


class Planner:
    def __init__(self, target: CostCurve, model: CostCurve | None = None) -> None:
        self.target = target
        self.model = model
        self._outcomes: dict[Hashable, tuple[float, float]] = {}  # decaying counts of right guesses, and of all
        self._model_chances = deque(_FIRST_CHANCES, maxlen=_RECENT_CHANCES)
        self._recent_seconds = self._recent_tokens = 0.0
        self._token_seconds = target.seconds(1, 0)
        self._model_seconds = 0.0
        self._probing_seconds = 0.0  # saved up since the model last guessed

    def chance(self, guess: Guess) -> float:
        """That the guess is accepted, if all before it are."""
        right, tried = self._outcomes.get(guess.kind, (0, 0))
        return (right + _PRIOR_WEIGHT * guess.prior) / (tried + _PRIOR_WEIGHT)

    def gain(self, reach: float, width: int, context: int) -> float:
        """Seconds saved by one more token in a batch of `width`, if it is accepted with chance `reach`."""
        return reach * self._token_seconds - self.target.marginal_seconds(width, context)

    def least_for_an_alternative(self, width: int, context: int) -> float:
        """The chance from which one pays in a batch of `width`. If accepted, it also widens the next batch."""
        added = self.target.marginal_seconds(width, context)
        return max(added / (self._token_seconds - added), _MIN_CHANCE) if self._is_cheap(added) else 1

    def _is_cheap(self, added_seconds: float) -> bool:
        """Whether a place in the batch can repay an alternative, which takes one now and one in the next round."""
        return 2 * added_seconds < self._token_seconds

    def model_surplus(self, reach: float, width: int, context: int, chance_without: float) -> float:
        """Seconds that a step of the draft model saves on average, against the best that can be done without it."""
        assert self.model
        floor = self.target.marginal_seconds(width, context)
        worth = reach * self._token_seconds * (_WORTH_OF_A_STEP if self._is_cheap(floor) else 1)
        floor = max(worth * chance_without, floor) if chance_without else floor
        gains = [gain for chance in self._model_chances if (gain := worth * chance - floor) > 0]
        return sum(gains) / len(self._model_chances) - self.model.seconds(1, context)

    def catching_up_seconds(self, unread: int, context: int) -> float:
        assert self.model
        return self.model.seconds(unread, context - unread // 2) - self.model.seconds(1, context) if unread > 1 else 0

    def should_probe(self, unread: int, context: int) -> bool:
        """Whether to try a draft model that seems not to pay."""
        assert self.model
        if self._probing_seconds < self.model.seconds(unread, context):
            return False
        self._probing_seconds = 0
        for _ in range(len(self._model_chances) // 2):
            self._model_chances.popleft()  # so that a few good probes outweigh a bad past
        return True

    def note_model_evaluation(self, width: int, context: int, seconds: float, *, for_a_guess: bool) -> None:
        assert self.model
        self.model.observe(width, context, seconds)
        if for_a_guess:
            self._model_seconds += self.model.seconds(min(width, 2), context)

    def note_model_guess(self, guess: Guess) -> None:
        self._model_chances.append(self.chance(guess))
        self._probing_seconds = 0

    def note_round(self, draft: Draft, committed: list[int], context: int, width: int, jobs: int) -> None:
        """Scores every guess whose true token is now known, and updates the pace. `jobs` shared a batch of `width`."""
        # What followed an alternative says nothing of the guesses that followed another token.
        known = min(len(committed), shared_prefix(draft.tokens, committed) + 1)
        for offset, guess in draft.considered:
            if offset < known:
                right, tried = self._outcomes.get(guess.kind, (0, 0))
                right = right * _ACCEPTANCE_MEMORY + (guess.token == committed[offset])
                self._outcomes[guess.kind] = right, tried * _ACCEPTANCE_MEMORY + 1
        # The pace is kept in modelled seconds, which are smooth, and the same on every run for frozen curves.
        seconds = self.target.seconds(width, context)
        if jobs > 1:
            # A shared pass runs anyway until its last job ends, so a job that gets ahead saves its share of it only
            # if another is waiting. Otherwise it saves just what its own tokens add. This is halfway between.
            seconds = (seconds / jobs + seconds - self.target.seconds(width - 1 - draft.size, context)) / 2
        seconds += self._model_seconds
        self._model_seconds = 0
        self._probing_seconds += _PROBE_SHARE * seconds
        self._recent_seconds = self._recent_seconds * _PACE_MEMORY + seconds
        self._recent_tokens = self._recent_tokens * _PACE_MEMORY + len(committed)
        self._token_seconds = min(self._recent_seconds / self._recent_tokens, self.target.seconds(1, context))


class Backlog:
    """Decides when a draft model reads what it has missed, such as the prompt.

    That pays only over many rounds, and not at all where lookup does the work. So the model stays behind until the
    rate at which it is being missed would repay the reading within the reply's likely rest.
    """

    def __init__(self) -> None:
        self._missed_seconds = 0.0
        self._first_remaining = 0

    def is_worth_reading(self, surplus: float, seconds: float, remaining: int) -> bool:
        """`surplus` is what asking the model would save just now."""
        self._missed_seconds += surplus
        self._first_remaining = self._first_remaining or remaining
        written = self._first_remaining - remaining
        return self._missed_seconds / (written + _DOUBTFUL_TOKENS) * min(remaining, _LIKELY_REST + written) >= seconds
