"""One reply in progress, as a round sees it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from localspec.data.events import Source
from localspec.errors import LocalspecError
from localspec.speculation.accept import Rule
from localspec.speculation.planner import Planner
from localspec.speculation.relaxed import Relaxation
from localspec.speculation.sampling import Sampler
from localspec.speculation.types import Distribution, Draft, Guess, Logits


class Drafter(Protocol):
    def draft(self, job: "Job", most: int, width: int, most_alternatives: int = 0) -> Draft:
        """Up to `most` guesses in all at what follows the job's tokens, for a batch of `width` tokens without them."""

    def learn(self, logits: Logits) -> None:
        """The target's, for the last token that a round committed."""


# For measurements: a position's offset in its draft, the guess, the target's logits and distribution, and the token.
Observer = Callable[[int, Guess | None, Logits, Distribution, int], None]


@dataclass(kw_only=True, eq=False)
class Job:
    sequence: int
    tokens: list[int]  # the prompt, then every committed token
    cached: int  # how many of them the target's cache holds
    remaining: int  # tokens that may still be written
    sampler: Sampler
    rule: Rule
    drafter: Drafter
    planner: Planner
    # Is told of each committed token, with its logits, and says whether the text ends there.
    write: Callable[["Job", Source, Logits], bool]
    relaxation: Relaxation | None = None
    observer: Observer | None = None
    stopped: bool = False
    error: LocalspecError | None = None
    drafted: Counter[Source] = field(default_factory=Counter)
    accepted: Counter[Source] = field(default_factory=Counter)

    @property
    def finished(self) -> bool:
        return self.stopped or self.remaining == 0 or self.error is not None

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached

    def commit(self, token: int, source: Source, logits: Logits) -> None:
        self.tokens.append(token)
        self.sampler.commit(token)
        if self.relaxation:
            self.relaxation.commit(token)
        self.remaining -= 1
        self.accepted[source] += source != "target"
        self.stopped = self.write(self, source, logits)
