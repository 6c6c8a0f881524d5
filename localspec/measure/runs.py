"""What the measurements share: fair runs, a time budget, and the timing of batches."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from localspec.contracts.backend import Backend, Chunk, Logits
from localspec.data.events import Reply
from localspec.data.request import Request, Settings
from localspec.drafters.lookup import LookupDrafter
from localspec.drafters.successors import SuccessorDrafter
from localspec.engine.engine import Engine, Observer
from localspec.measure.prompts import Prompt

REPLY_TOKENS = 64
FIXED_DRAFT_TOKENS = 4
TIMED_CONTEXT = 128
_TIMINGS = 3
Item = TypeVar("Item")


def run_cold(
    engine: Engine, prompt: Prompt, settings: Settings, turn: int = 0, observer: Observer | None = None
) -> Reply:
    """With an empty prompt cache and no lookup history. Runs of one `turn` have one seed."""
    engine.scheduler.prompt_cache.clear_idle()
    own = {"lookup_history": False, "max_tokens": settings.max_tokens or REPLY_TOKENS}
    return engine.run(Request(prompt.messages, seeded(settings, turn).updated(own)), observer)


def has_a_draft_model(engine: Engine) -> bool:
    return any(drafter.runs_a_model for drafter in engine.drafters)


def has_lookup(engine: Engine) -> bool:
    return any(isinstance(drafter, LookupDrafter) and drafter.uses_text for drafter in engine.drafters)


def without_lookup(engine: Engine) -> Engine:
    kept = [drafter for drafter in engine.drafters if not isinstance(drafter, LookupDrafter | SuccessorDrafter)]
    return engine.variant(kept)


def without_the_draft_model(engine: Engine) -> Engine:
    return engine.variant([drafter for drafter in engine.drafters if not drafter.runs_a_model])


def seeded(settings: Settings, turn: int) -> Settings:
    return settings.updated({"seed": ((settings.seed or 0) * 1_000_003 + turn) % 2**63})


def with_fixed_drafts(settings: Settings) -> Settings:
    return settings.updated({"draft_tokens": FIXED_DRAFT_TOKENS} if settings.draft_tokens == "auto" else {})


def turns(seconds: float, min_turns: int, set_ups: Sequence[Item]) -> Iterator[tuple[int, Item]]:
    """Every set-up in each turn, in an order that moves on, for as many whole turns as fit in about that time."""
    start = time.perf_counter()
    form = "Measuring: {percentage:3.0f}%|{bar}| {n:.0f} of about {total:.0f} s (--seconds)"
    with tqdm(total=max(seconds, 1), bar_format=form, disable=None, leave=False) as bar:
        for turn in itertools.count():
            for at in range(len(set_ups)):
                yield turn, set_ups[(turn + at) % len(set_ups)]
                spent = time.perf_counter() - start
                done = turn + (at + 1) / len(set_ups)
                bar.total = max(seconds, spent, spent * min_turns / done)
                bar.n = spent
                bar.refresh()
            if turn + 1 >= min_turns and spent * (1 + 0.5 / (turn + 1)) >= seconds:
                return


def speed_of(replies: Sequence[Reply]) -> float | None:
    """Tokens a second after the first token."""
    tokens = sum(reply.usage.completion_tokens - 1 for reply in replies)
    return tokens / sum(reply.timings.writing_seconds for reply in replies) if tokens else None


def ratio(first: float | None, second: float | None) -> float | None:
    return first / second if first is not None and second else None


def batch_seconds(backend: Backend, widths: Sequence[int]) -> dict[int, float]:
    """The median time to verify a batch of each width that the context allows."""
    widths = [width for width in widths if width < backend.batch_size]
    length = min(TIMED_CONTEXT, backend.context_size - max(widths))
    tokens = np.random.default_rng(0).integers(backend.vocabulary_size, size=length + max(widths)).tolist()
    prefill(backend, tokens[:length])
    timings: dict[int, list[float]] = {width: [] for width in widths}
    for width in widths * _TIMINGS:
        start = time.perf_counter()
        backend.forward([Chunk(0, tokens[length : length + width], width, speculative=width)])
        timings[width].append(time.perf_counter() - start)
        backend.rewind(0, tokens[: length + 1])
    return {width: statistics.median(seconds) for width, seconds in timings.items()}


def prefill(backend: Backend, tokens: Sequence[int]) -> None:
    """Into sequence 0, from its start."""
    backend.rewind(0, ())
    for at in range(0, len(tokens), backend.batch_size):
        backend.forward([Chunk(0, tokens[at : at + backend.batch_size], 0)])


def replay(backend: Backend, prompt: Sequence[int], reply: Sequence[int], width: int) -> Logits:
    """The logits behind each of a reply's tokens, from batches of that width."""
    prefill(backend, prompt[:-1])
    fed = [prompt[-1], *reply[:-1]]
    chunks = [fed[at : at + width] for at in range(0, len(fed), width)]
    return np.concatenate([backend.forward([Chunk(0, chunk, len(chunk))])[0].logits.copy() for chunk in chunks])
