"""The round: draft, verify, accept, rewind. Plain decoding is a round with an empty draft."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from localspec.data.request import MAX_DRAFT_TOKENS
from localspec.errors import LocalspecError
from localspec.speculation.job import Job
from localspec.speculation.types import Backend, Draft, Feed, Guess, Logits

# While any job is writing, prompts get this part of a batch, so that its stream keeps moving.
_PROMPT_PART_BESIDE_STREAMS = 4


def run_round(target: Backend, jobs: Sequence[Job], clock: Callable[[], float] = time.perf_counter) -> None:
    """Advances every job in one evaluation: by a chunk of its prompt, or by at least one new token."""
    # An accepted alternative is not cached, so it is read again with the token after it.
    most_alternatives = target.most_alternatives if len(jobs) == 1 else 0
    readers = [job for job in jobs if job.unread > (2 if most_alternatives else 1)]
    writers = [job for job in jobs if job not in readers]
    prompt_room = target.batch_size // (_PROMPT_PART_BESIDE_STREAMS if writers else 1)
    feeds = [_read(job, max(prompt_room // len(readers), 1)) for job in readers]
    drafts = [Draft() for _ in readers]

    # Each draft is planned knowing how full the batch already is.
    read = sum(len(feed.tokens) for feed in feeds)
    width = sum(job.unread for job in writers)
    spare_cells = target.context_size - sum(len(job.tokens) for job in jobs)
    room = min(target.batch_size - read - width, spare_cells) // max(len(writers), 1)
    for job in writers:
        # The target adds a token of its own, so a draft never needs to reach the limit or the context's end.
        draft = _draft(job, min(MAX_DRAFT_TOKENS, room, job.remaining - 1), read + width, most_alternatives)
        drafts.append(draft)
        feeds.append(_verify(job, draft))
        width += draft.size

    start = clock()
    all_logits = target.evaluate(feeds)
    seconds = clock() - start
    context = max(job.cached for job in jobs)
    for costs in {job.planner.target for job in jobs}:
        costs.observe(read + width, context, seconds)

    for job, draft, logits in zip([*readers, *writers], drafts, all_logits, strict=True):
        if len(logits) and not job.error:
            before = len(job.tokens)
            with _failing_alone(job):
                job.drafter.learn(_accept(job, draft, logits))
                job.planner.note_round(draft, job.tokens[before:], before, max(width, 1), max(len(writers), 1))
        job.cached = target.rewind(job.sequence, job.tokens)


def _read(job: Job, room: int) -> Feed:
    return Feed(job.sequence, job.tokens[job.cached : job.cached + room], rows=int(job.unread <= room))


def _draft(job: Job, most: int, width: int, most_alternatives: int) -> Draft:
    draft = Draft()
    with _failing_alone(job):
        draft = job.drafter.draft(job, most, width, most_alternatives)
    job.drafted.update([guess.source for guess in draft.guesses] + [guess.source for _, guess in draft.alternatives])
    return draft


def _verify(job: Job, draft: Draft) -> Feed:
    tokens = job.tokens[job.cached :] + draft.tokens
    alternatives = [(job.unread + offset, guess.token) for offset, guess in draft.alternatives]
    return Feed(job.sequence, tokens, 1 + len(draft.tokens), len(draft.tokens), alternatives)


def _accept(job: Job, draft: Draft, logits: Logits) -> Logits:
    """Commits tokens one by one, as plain decoding would, while the draft foresaw them. Returns the last row used."""
    row = offset = 0
    while True:
        guess = draft.guesses[row] if row < len(draft.guesses) else None
        adjusted = job.sampler.adjusted(logits[row])
        distribution = job.sampler.distribution(adjusted)
        token = job.rule.choose(job.sampler, distribution, guess)
        if guess and token != guess.token and job.relaxation and job.relaxation.admits(adjusted, guess, token):
            token = guess.token
        if job.observer:
            job.observer(offset, guess, adjusted, distribution, token)
        foreseen = (row + 1, guess) if guess and token == guess.token else _alternative(draft, row, token)
        job.commit(token, foreseen[1].source if foreseen else "target", adjusted)
        if not foreseen or job.finished:
            last: Logits = logits[row]
            return last
        row = foreseen[0]
        offset = offset + 1


def _alternative(draft: Draft, row: int, token: int) -> tuple[int, Guess] | None:
    """The one that foresaw this row's token, after the number of its own row."""
    numbered = enumerate(draft.alternatives, 1 + len(draft.tokens))
    return next(((own, guess) for own, (offset, guess) in numbered if offset == row and guess.token == token), None)


@contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    """One request's grammar or bias must not end the others in its batch."""
    try:
        yield
    except LocalspecError as error:
        job.error = error
