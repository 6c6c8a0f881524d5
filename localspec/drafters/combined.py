"""Builds a draft a token at a time from lookup and the draft model, for as long as the planner says it pays.

Lookup is free, so it is always asked. The model is asked only where lookup is unsure, and then reads whatever
lookup has added in one batch.
"""

from collections.abc import Callable

from localspec.drafters.alternatives import Alternatives
from localspec.drafters.correction import Correction
from localspec.drafters.lookup import Lookup
from localspec.drafters.model import DraftModel
from localspec.speculation.job import Job
from localspec.speculation.planner import Backlog
from localspec.speculation.types import Draft, Guess, Logits

# With a forced length, lookup's guess is taken without asking the model from this chance up.
_SURE_ENOUGH = 0.75


class CombinedDrafter:
    """One request's drafter. `forced` is a draft length that replaces the planner's."""

    def __init__(
        self, lookup: Lookup | None, model: DraftModel | None, forced: int | None, is_end: Callable[[int], bool]
    ) -> None:
        self._lookup = lookup
        self._model = model
        self._forced = forced
        self._is_end = is_end
        self._backlog = Backlog()
        self._correction = Correction()

    def learn(self, logits: Logits) -> None:
        if self._forced == 0 or not (self._lookup or self._model):
            return
        logits = logits.copy()  # the target's next evaluation overwrites them
        self._correction.learn(logits)
        if self._lookup:
            self._lookup.learn(logits)

    def draft(self, job: Job, most: int, width: int, most_alternatives: int = 0) -> Draft:
        draft = Draft()
        reach = 1.0
        # Whether one is sent depends on later samples, and decides how the token after it is drawn.
        would_bias = job.rule.needs_every_sample and not job.sampler.is_greedy
        others = Alternatives(job, 0 if would_bias or self._forced is not None else most_alternatives)
        while len(draft.tokens) < (most if self._forced is None else min(most, self._forced)):
            # Likelier alternatives have the first claim on a batch's cheap places.
            ahead = width + len(draft.tokens) + others.likelier_than(reach / 2)
            least = others.least_chance(reach, ahead)
            forced = _forced_by_grammar(job, draft)
            guesses = [forced] if forced else self._guesses(job, draft, reach, ahead, least)
            if not guesses or not _is_allowed(job, draft, guess := guesses[0]):
                break
            if least < 1:
                others.add(draft, reach, guesses, self._is_end)
            # The target's own token would end the text just as soon.
            reach *= 0 if self._is_end(guess.token) else job.planner.chance(guess)
            pays = job.planner.gain(reach, width + len(draft.tokens) + others.likelier_than(reach), len(job.tokens)) > 0
            if not (pays or self._forced or self._must_send(job, guess)):
                break
            draft.append(guess)
            if job.sampler.constraint and self._is_end(guess.token):
                break
        others.fill(draft, most, width)
        return draft

    def _guesses(self, job: Job, draft: Draft, reach: float, width: int, least: float) -> list[Guess]:
        """Each drafter's for the next place, the best first."""
        planner = job.planner
        offset = len(draft.tokens)
        found = self._lookup.guess(job.tokens, draft.tokens) if self._lookup else None
        found = found if found and _is_allowed(job, draft, found) else None
        if found:
            draft.considered.append((offset, found))
        guess = self._model_guess(job, draft, reach, width, found, least)
        if not guess:
            return [found] if found else []
        draft.considered.append((offset, guess))
        planner.note_model_guess(guess)
        if found and found.token != guess.token and not self._must_send(job, guess):
            # What the model says is evidence against lookup's guess too.
            is_runner_up = any(other.token == found.token for other in guess.runners_up)
            kind = (found.prior > 0.5, guess.kind, is_runner_up)
            prior = planner.chance(found) * (1 - guess.prior)
            disputed = Guess(found.token, found.source, kind, prior)
            draft.considered.append((offset, disputed))
            return sorted([guess, disputed], key=planner.chance, reverse=True)
        is_predicted = found and found.source == "prediction" and found.token == guess.token
        return [guess._replace(source="prediction") if is_predicted else guess]

    def _model_guess(
        self, job: Job, draft: Draft, reach: float, width: int, found: Guess | None, least: float
    ) -> Guess | None:
        model = self._model
        if not model or not model.has_room_for(job, draft.tokens):
            return None
        unread = model.unread(job, draft.tokens)
        chance = job.planner.chance(found) if found else 0
        if not (chance < _SURE_ENOUGH if self._forced else self._is_worth_asking(job, unread, reach, width, chance)):
            return None
        if unread > model.batch_size:
            # One batch a round, so that every stream keeps moving.
            if not draft.tokens:
                model.read_a_batch(job)
            return None
        self._backlog = Backlog()
        return model.guess(job, draft.tokens, found, self._correction, least)

    def _is_worth_asking(self, job: Job, unread: int, reach: float, width: int, chance_without: float) -> bool:
        planner = job.planner
        context = len(job.tokens)
        surplus = planner.model_surplus(reach, width, context, chance_without)
        seconds = planner.catching_up_seconds(unread, context)
        if surplus > 0 and self._backlog.is_worth_reading(surplus, seconds, job.remaining):
            return True
        return reach == 1 and width <= 2 and not chance_without and planner.should_probe(unread, context)

    @staticmethod
    def _must_send(job: Job, guess: Guess) -> bool:
        return job.rule.needs_every_sample and guess.drawn_from is not None and not job.sampler.is_greedy


def _forced_by_grammar(job: Job, draft: Draft) -> Guess | None:
    token = job.sampler.constraint.forced(draft.tokens) if job.sampler.constraint else None
    return None if token is None else Guess(token, "grammar", "grammar", 1)


def _is_allowed(job: Job, draft: Draft, guess: Guess) -> bool:
    """A sampled guess was drawn from the allowed tokens."""
    constraint = job.sampler.constraint
    return not constraint or guess.drawn_from is not None or constraint.allows([*draft.tokens, guess.token])
