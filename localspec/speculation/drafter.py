"""What a source of draft tokens implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from localspec.contracts.backend import KvCache
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate
from localspec.speculation.verify import AcceptedPath

State = TypeVar("State")


@dataclass(slots=True)
class Tip:
    """The place where a request's draft may grow by a token."""

    request: RequestState
    path: list[int] = field(default_factory=list)  # the draft tokens that lead here
    path_probability: float = 1  # that all of them are accepted
    width: int = 1  # of the batch, without a token for this place
    min_sibling_probability: float = 1  # under this acceptance probability, only the best candidate is of use
    rival: Candidate | None = None  # the best candidate of the drafters that were asked before


class Drafter(ABC, Generic[State]):
    """Nothing that it returns or raises can change a reply: a drafter that fails is left out of that request."""

    name: str
    runs_a_model = False  # whose passes the planner's `model` costs are for
    cache: KvCache | None = None  # its own, whose sequences are copied and trimmed along with the target's
    taps: Sequence[int] = ()  # the target's layers whose hidden states `observe` needs

    @abstractmethod
    def prepare(self, request: RequestState) -> State | None:
        """What it keeps for a new request, or None to sit it out. This runs outside the decode loop, in any thread."""

    @abstractmethod
    def propose(self, tips: Sequence[Tip]) -> Sequence[Sequence[Candidate]]:
        """For each tip, its candidates for the next token, the best first. A request has one tip at most."""

    def observe(self, paths: Sequence[AcceptedPath]) -> None:
        """Is told what each of its requests got from a step, whether in prefill or in decode."""

    def state_of(self, request: RequestState) -> State:
        state: State = request.drafters[self]
        return state
