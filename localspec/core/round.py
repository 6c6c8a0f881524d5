"""The round: draft, verify, accept, rewind. Plain decoding is a round with an empty draft."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from localspec.core.job import Job
from localspec.core.types import Backend, Draft, Feed, Logits
from localspec.errors import LocalspecError
from localspec.request import MOST_DRAFT_TOKENS

# While any job is writing, prompts get this part of a batch, so that its stream keeps moving.
_PROMPT_PART_BESIDE_STREAMS = 4


def run_round(target: Backend, jobs: Sequence[Job], clock: Callable[[], float] = time.perf_counter) -> None:
    """Advances every job in one evaluation: by a chunk of its prompt, or by at least one new token."""
    readers, writers = [job for job in jobs if job.unread > 1], [job for job in jobs if job.unread == 1]
    prompt_room = target.batch_size // (_PROMPT_PART_BESIDE_STREAMS if writers else 1)
    feeds = [_read(job, max(prompt_room // len(readers), 1)) for job in readers]
    drafts = [Draft() for _ in readers]

    # Each draft is planned knowing how full the batch already is.
    read, width = sum(len(feed.tokens) for feed in feeds), len(writers)
    spare_cells = target.context_size - sum(len(job.tokens) for job in jobs)
    room = min(target.batch_size - read - width, spare_cells) // max(len(writers), 1)
    for job in writers:
        # The target adds a token of its own, so a draft never needs to reach the limit or the context's end.
        drafts.append(draft := _draft(job, min(MOST_DRAFT_TOKENS, room, job.remaining - 1), read + width))
        feeds.append(Feed(job.sequence, [job.tokens[-1], *draft.tokens], 1 + len(draft.tokens), len(draft.tokens)))
        width += len(draft.tokens)

    start = clock()
    all_logits = target.evaluate(feeds)
    seconds, context = clock() - start, max(job.cached for job in jobs)
    for costs in {job.planner.target for job in jobs}:
        costs.observe(read + width, context, seconds)

    for job, draft, logits in zip([*readers, *writers], drafts, all_logits, strict=True):
        if len(logits) and not job.error:
            before = len(job.tokens)
            with _failing_alone(job):
                _accept(job, draft, logits)
                job.drafter.learn(logits[len(job.tokens) - before - 1])
                job.planner.note_round(draft, job.tokens[before:], before, max(width, 1), max(len(writers), 1))
        job.cached = target.rewind(job.sequence, job.tokens)


def _read(job: Job, room: int) -> Feed:
    return Feed(job.sequence, job.tokens[job.cached : job.cached + room], rows=int(job.unread <= room))


def _draft(job: Job, most: int, width: int) -> Draft:
    draft = Draft()
    with _failing_alone(job):
        draft = job.drafter.draft(job, most, width)
    job.drafted.update(guess.source for guess in draft.guesses)
    return draft


def _accept(job: Job, draft: Draft, logits: Logits) -> None:
    """Commits tokens one by one, as plain decoding would, for as long as the draft foresaw them."""
    for offset, (row, guess) in enumerate(zip(logits, [*draft.guesses, None], strict=True)):
        adjusted = job.sampler.adjusted(row)
        distribution = job.sampler.distribution(adjusted)
        token = job.rule.choose(job.sampler, distribution, guess)
        if guess and token != guess.token and job.relaxation and job.relaxation.admits(adjusted, guess, token):
            token = guess.token
        if job.observer:
            job.observer(offset, guess, adjusted, distribution, token)
        if guess is None or token != guess.token:
            job.commit(token, "target", adjusted)
            return
        job.commit(token, guess.source, adjusted)
        if job.finished:
            return


@contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    """One request's grammar or bias must not end the others in its batch."""
    try:
        yield
    except LocalspecError as error:
        job.error = error
