"""Second choices, for the places in a batch that cost less than they are likely to bring.

They take no drafting: the drafters have ranked them anyway. One that is accepted gives one token more.
"""

from collections.abc import Callable
from operator import itemgetter

from localspec.speculation.job import Job
from localspec.speculation.types import Draft, Guess


class Alternatives:
    """One draft's candidates, of which up to `most` are sent."""

    def __init__(self, job: Job, most: int) -> None:
        self._planner = job.planner
        self._context = len(job.tokens)
        self._most = most
        self._candidates: list[tuple[float, int, Guess]] = []  # the chance of being accepted, and the offset

    def least_chance(self, reach: float, width: int) -> float:
        """What one needs at a place that is reached with chance `reach`. It is 1 or more if none would pay."""
        return self._planner.least_for_an_alternative(width, self._context) / reach if self._most and reach else 1

    def add(self, draft: Draft, reach: float, guesses: list[Guess], is_end: Callable[[int], bool]) -> None:
        """All but the best of the guesses for the draft's next place, and their runners-up."""
        offset = len(draft.tokens)
        tokens = {guess.token for guess in guesses}
        runners_up = [other for guess in guesses for other in guess.runners_up if other.token not in tokens]
        draft.considered += [(offset, guess) for guess in runners_up]
        for guess in *guesses[1:], *runners_up:
            if not is_end(guess.token):
                self._candidates.append((reach * self._planner.chance(guess), offset, guess))

    def likelier_than(self, chance: float) -> int:
        return min(sum(candidate[0] > chance for candidate in self._candidates), self._most)

    def fill(self, draft: Draft, most: int, width: int) -> None:
        """Adds those that pay, up to `most` guesses in all, for a batch that has `width` tokens without the draft."""
        for chance, offset, guess in sorted(self._candidates, key=itemgetter(0), reverse=True):
            if len(draft.alternatives) == self._most or draft.size == most:
                return
            if chance <= self._planner.least_for_an_alternative(width + draft.size, self._context):
                return
            draft.alternatives.append((offset, guess))
