"""The round: draft, verify, accept, rewind. Plain decoding is a round with an empty draft."""

import time
from collections.abc import Callable, Sequence

from localspec.core.job import Job
from localspec.core.types import Backend, Draft, Feed, Logits
from localspec.request import MOST_DRAFT_TOKENS


def run_round(target: Backend, jobs: Sequence[Job], clock: Callable[[], float] = time.perf_counter) -> None:
    """Advances every job in one evaluation: by a chunk of its prompt, or by at least one new token."""
    room = target.batch_size // len(jobs)
    feeds, drafts = zip(*(_prepare(job, room) for job in jobs), strict=True)

    start = clock()
    all_logits = target.evaluate(feeds)
    width, context = sum(len(feed.tokens) for feed in feeds), max(job.cached for job in jobs)
    for costs in {job.planner.target for job in jobs}:
        costs.observe(width, context, clock() - start)

    for job, draft, logits in zip(jobs, drafts, all_logits, strict=True):
        if len(logits):
            before = len(job.tokens)
            _accept(job, draft, logits)
            job.planner.note_round(draft, job.tokens[before:], before)
        job.cached = target.rewind(job.sequence, job.tokens)


def _prepare(job: Job, room: int) -> tuple[Feed, Draft]:
    unread = len(job.tokens) - job.cached
    pending = job.tokens[job.cached : job.cached + room]
    if unread > 1:
        job.drafter.read_prompt(job, job.cached + len(pending))
        return Feed(job.sequence, pending, rows=int(unread <= room)), Draft()
    # The target adds a token of its own, so a draft never needs to reach the limit or the context's end.
    draft = job.drafter.draft(job, min(MOST_DRAFT_TOKENS, room - 1, job.remaining - 1))
    job.drafted.update(guess.source for guess in draft.guesses)
    return Feed(job.sequence, pending + draft.tokens, 1 + len(draft.tokens), len(draft.tokens)), draft


def _accept(job: Job, draft: Draft, logits: Logits) -> None:
    """Commits tokens one by one, as plain decoding would, for as long as the draft foresaw them."""
    for row, guess in zip(logits, [*draft.guesses, None], strict=True):
        token = job.rule.choose(job.sampler, job.sampler.distribution(job.sampler.adjusted(row)), guess)
        if guess is None or token != guess.token:
            job.commit(token, "target")
            return
        job.commit(token, guess.source)
        if job.finished:
            return
