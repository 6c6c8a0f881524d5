"""Drafts the text as it went on the last time it ended this way."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from localspec.contracts.backend import Logits
from localspec.contracts.text import Tokenizer
from localspec.data.events import Source
from localspec.drafters.suffix_index import END_OF_TEXT, History, SuffixIndex
from localspec.speculation.drafter import Drafter, Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate
from localspec.speculation.verify import AcceptedPath

_PREDICTED_CHARACTERS_PER_TOKEN = 16
_MAX_MATCH_LENGTH = 48
# Match lengths are told apart at these steps, and each step starts from a prior acceptance probability.
_LENGTH_STEPS = (1, 2, 3, 4, 6, 10, 20, 48)
_PRIORS = (0.1, 0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.92, 0.98)
# A match this long is a copy. After an edit, the copy is likely to resume near where it left off.
_COPY_LENGTH = 6
_NEAR = 8
_NEAR_BONUS = 3
_COPY_MEMORY = 12
_SURE_LENGTH = 20
# What counts for a token, in log odds: the logs of its best score and of its matches' number, being in the request's
# own text, and the target's logit for it one token earlier, since a model tends to rate what it will soon write.
_FOR_SCORE = 1.7
_FOR_NUMBER = 0.5
_FOR_OWN_TEXT = 1.0
_FOR_LOGIT = 0.23
# How far that logit is below the best is told apart at these steps, each with a power for the prior.
_GAP_STEPS = (9, 15)
_GAP_POWERS = (0.75, 1.1, 1.5)
_WIDEST_GAP = 25


class LookupDrafter(Drafter["Lookup"]):
    """With `uses_text` off it serves only requests that bring a prediction."""

    name = "lookup"

    def __init__(self, tokenizer: Tokenizer, context_size: int, *, uses_text: bool = True) -> None:
        self.uses_text = uses_text
        self.uses_logits = True
        self._tokenizer = tokenizer
        self._context_size = context_size
        self._history = History()

    def prepare(self, request: RequestState) -> "Lookup | None":
        settings = request.settings
        if not (self.uses_text or settings.prediction):
            return None
        # What no reply could reach is left out, which can only cost speed.
        text = settings.prediction[: _PREDICTED_CHARACTERS_PER_TOKEN * self._context_size]
        prediction = self._tokenizer.tokenize(text, is_prompt=False) if text else ()
        # A lossy rule could let another request's text into this one's.
        uses_history = settings.lookup_history and not settings.is_lossy and not request.runs_alone
        lookup = Lookup(self._history if uses_history else None, prediction, self.uses_text)
        lookup.index(request.tokens)
        return lookup

    def propose(self, tips: Sequence[Tip]) -> list[list[Candidate]]:
        proposals = []
        for tip in tips:
            lookup = self.state_of(tip.request)
            if not tip.path:
                lookup.note_logits(tip.request.last_logits if self.uses_logits else None)
            candidate = lookup.candidate(tip.request.tokens, tip.path)
            proposals.append([candidate] if candidate else [])
        return proposals

    def observe(self, paths: Sequence[AcceptedPath]) -> None:
        for path in paths:
            request = path.request
            if request.is_finished and not request.error and self.uses_text and request.settings.lookup_history:
                self._history.add(request.tokens[request.prompt_length :])


class _Match(NamedTuple):
    score: int
    rank: int  # among equal scores: the request's own text first, then the place nearest to a copy, or the latest
    length: int
    token: int
    distance: int | None  # back from the end, in the request's own text
    resumes_copy: bool


class Lookup:
    """One request's lookup. With `uses_text` off it searches the prediction alone.

    A prediction is indexed as if it came before the prompt, and the reply starts out as a copy of it. So it is
    found again after a difference just as any copied text is.
    """

    def __init__(self, history: History | None = None, prediction: Sequence[int] = (), uses_text: bool = True) -> None:
        self._own = SuffixIndex()
        self._history = history if uses_text else None
        self._uses_text = uses_text
        self._own.extend([*prediction, END_OF_TEXT] if prediction else [])
        self._prompt_at = len(self._own.tokens)
        self._copy_distance = 0
        self._copy_seen_at = -_COPY_MEMORY
        self._logits: Logits | None = None
        self._best_logit: float | None = None

    def note_logits(self, logits: Logits | None) -> None:
        """The target's, for the last committed token."""
        self._logits = logits
        self._best_logit = None

    def index(self, tokens: Sequence[int]) -> None:
        """`tokens` only ever grows."""
        self._own.extend(tokens[len(self._own.tokens) - self._prompt_at :], is_searched=self._uses_text)

    def candidate(self, tokens: Sequence[int], path: Sequence[int]) -> Candidate | None:
        """For what follows the request's tokens and the draft so far."""
        end = self._prompt_at + len(tokens) + len(path)
        if self._prompt_at and self._copy_seen_at < 0:
            # The prefill has given the reply's first token, unless all of the prompt was cached.
            self._copy_distance = end - len(path) - (self._logits is not None)
            self._copy_seen_at = end
        if not path:
            self.index(tokens)
        matches = self._matches([*tokens[-_MAX_MATCH_LENGTH:], *path][-_MAX_MATCH_LENGTH:], end)
        if not matches:
            return None
        by_token: dict[int, list[_Match]] = {}
        for match in matches:
            by_token.setdefault(match.token, []).append(match)
        best = max(matches if len(by_token) == 1 else max(by_token.values(), key=self._merit))
        if best.length >= _COPY_LENGTH and best.distance:
            self._copy_distance = best.distance
            self._copy_seen_at = end
        is_disputed = any(match.score >= best.score - 1 and match.token != best.token for match in matches)
        support = 0 if is_disputed else min(len(set(by_token[best.token])), 2)
        step = bisect_right(_LENGTH_STEPS, best.length)
        resumes = best.resumes_copy and best.length < _COPY_LENGTH
        gap = bisect_right(_GAP_STEPS, self._gap(best.token)) if best.length < _COPY_LENGTH else None
        prior = _PRIORS[step] ** ((1.3, 1, 0.7)[support] * (1 if gap is None else _GAP_POWERS[gap]))
        source: Source = "prediction" if best.distance and end - best.distance < self._prompt_at else "lookup"
        kind = (source, step, support, resumes, best.distance is None, gap)
        return Candidate(best.token, source, kind, max(prior, 0.5) if resumes and step else prior)

    def _merit(self, of_one_token: list[_Match]) -> tuple[float, int]:
        best = max(of_one_token)
        is_own = any(match.distance for match in of_one_token)
        merit = _FOR_SCORE * math.log(best.score + 0.5) + _FOR_NUMBER * math.log(len(of_one_token))
        return merit + _FOR_OWN_TEXT * is_own - _FOR_LOGIT * self._gap(best.token), best.rank

    def _gap(self, token: int) -> float:
        if self._logits is None:
            return _GAP_STEPS[0]
        if self._best_logit is None:
            self._best_logit = self._logits.item(self._logits.argmax())
        return min(self._best_logit - self._logits.item(token), _WIDEST_GAP)

    def _matches(self, tail: list[int], end: int) -> list[_Match]:
        matches: list[_Match] = []
        for index in self._history.indexes if self._history else ():
            for place in index.places(tail):
                length = index.match_length(place, tail)
                matches.append(_Match(length, place - len(index.tokens), length, index.tokens[place], None, False))
        own = self._own
        places = own.places(tail)
        copying = end - self._copy_seen_at < _COPY_MEMORY
        in_step = end - self._copy_distance
        if copying and 0 <= in_step < len(own.tokens) and in_step not in places:
            places = [in_step, *places]
        for place in places:
            is_predicted = place < self._prompt_at
            if own.tokens[place] == END_OF_TEXT or not (is_predicted or self._uses_text):
                continue
            length = own.match_length(place, tail)
            near = copying and abs(place - in_step) <= _NEAR
            if is_predicted and length == place:  # right from its very start
                length = max(length, _SURE_LENGTH)
            score = length + _NEAR_BONUS * near * (length > 0)
            rank = 2 * end - abs(place - in_step) if near else place
            matches.append(_Match(score, rank, length, own.tokens[place], end - place, near))
        return matches
