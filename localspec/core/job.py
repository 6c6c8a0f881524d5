"""One reply in progress, as a round sees it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from localspec.core.accept import Rule
from localspec.core.planner import Planner
from localspec.core.sampling import Sampler
from localspec.core.types import Draft
from localspec.events import Source


class Drafter(Protocol):
    def read_prompt(self, job: "Job", length: int) -> None:
        """The target is about to read the prompt up to `length`; a drafter may keep up with it."""

    def draft(self, job: "Job", most: int) -> Draft:
        """Up to `most` guesses at what follows the job's tokens."""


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
    # Takes each committed token, and says whether the text ends there.
    write: Callable[[int, Source], bool]
    stopped: bool = False
    drafted: Counter[Source] = field(default_factory=Counter)
    accepted: Counter[Source] = field(default_factory=Counter)

    @property
    def finished(self) -> bool:
        return self.stopped or self.remaining == 0

    def commit(self, token: int, source: Source) -> None:
        self.tokens.append(token)
        self.sampler.commit(token)
        self.remaining -= 1
        self.accepted[source] += source != "target"
        self.stopped = self.write(token, source)
