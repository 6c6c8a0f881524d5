"""A request in progress, and a batch of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from localspec.contracts.backend import Logits
from localspec.contracts.images import ImageBlock, PlacedBlock, without_images
from localspec.data.events import Event, Source
from localspec.data.request import Settings
from localspec.errors import LocalspecError
from localspec.speculation.accept import Rule
from localspec.speculation.planner import Planner
from localspec.speculation.relaxed import Relaxation
from localspec.speculation.sampling import Sampler


class ReplyBuilder(Protocol):
    """Turns a request's tokens into events, and finds where its text ends."""

    is_stopped: bool

    def start(self, cached_tokens: int) -> None:
        """For the request's first turn in a batch. Later calls change nothing."""

    def add(self, request: "RequestState", source: Source, logits: Logits) -> list[Event]:
        """For the request's last token."""

    def finish(self, request: "RequestState") -> list[Event]:
        """The last of these carries the reply."""


@dataclass(kw_only=True, eq=False, slots=True)
class RequestState:
    settings: Settings
    tokens: list[int]  # the prompt, then every committed token
    images: Sequence[PlacedBlock] = ()  # where `tokens` has placeholders
    cells: list[int] = field(init=False)  # `tokens` as the target's cache knows them, with ids for the images' rows
    prompt_length: int
    remaining: int  # tokens that may still be generated
    sampler: Sampler
    rule: Rule
    planner: Planner
    reply: ReplyBuilder
    is_end: Callable[[int], bool]
    relaxation: Relaxation | None = None
    # Where logits depend on the batch, a seed repeats its text only if no timing or other request shapes its batches.
    runs_alone: bool = False
    # The drafters that work for it, in the order that they are asked, each with what it keeps for this request.
    drafters: dict[Any, Any] = field(default_factory=dict)

    sequence: int = 0
    cached: int = 0  # how many of the tokens the target's KV cache holds
    save_points: Sequence[int] = ()  # the lengths at which its prefill pauses for the disk cache, in order
    # The target's, from which the last token was sampled. They lie in its buffer, so they last until its next pass.
    last_logits: Logits | None = None
    draft_seconds: float = 0  # what drafting has cost in this step
    drafted: Counter[Source] = field(default_factory=Counter)
    accepted: Counter[Source] = field(default_factory=Counter)
    is_cancelled: bool = False
    error: LocalspecError | None = None

    def __post_init__(self) -> None:
        self.cells = self.tokens.copy() if self.images else self.tokens
        for image in self.images:
            self.cells[image.start : image.end] = image.block.cells

    @property
    def text_tokens(self) -> list[int]:
        """For a draft model, which cannot see."""
        return without_images(self.tokens, self.images)

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def is_finished(self) -> bool:
        return self.remaining == 0 or self.reply.is_stopped or self.error is not None

    def commit(self, token: int) -> None:
        self.tokens.append(token)
        if self.images:
            self.cells.append(token)
        self.sampler.commit(token)
        if self.relaxation:
            self.relaxation.commit(token)
        self.remaining -= 1


class Batch(NamedTuple):
    """What one step runs. Only decoding requests get drafts."""

    requests: Sequence[RequestState]
    lengths: Sequence[int]  # how many of each one's uncached tokens are in it
    decoding: Sequence[RequestState]
    max_draft_tokens: int  # for each of those
    max_branches: int
    image: ImageBlock | None = None  # if it is one request's, with rows of this block
