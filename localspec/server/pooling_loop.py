"""What the engine process does with a model that embeds or reranks."""

import itertools
import queue
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from localspec.data.embeddings import EmbeddingRequest, Pooled, RerankRequest
from localspec.errors import InvalidInputError
from localspec.server import ipc
from localspec.server.outbox import Outbox, as_failure, changed_kind
from localspec.server.progress import Progress

if TYPE_CHECKING:
    from localspec.api.embedding import Embedder

_MAX_TOKENIZED_LENGTH = 2**20  # since the other requests wait meanwhile


@dataclass
class _Job:
    request: EmbeddingRequest | RerankRequest
    inputs: deque[list[int]]  # the tokens of those that are left


class PoolingLoop:
    """Requests share batches and take turns, so that a query does not wait for a whole library to be indexed."""

    def __init__(self, embedder: "Embedder", outbox: Outbox, progress: Progress) -> None:
        self.check_files = embedder.check_files
        self._embedder = embedder
        self._outbox = outbox
        self._progress = progress
        self._inbox: queue.SimpleQueue[tuple[int, ipc.Question | ipc.Cancel | ipc.Others]] = queue.SimpleQueue()
        self._jobs: dict[int, _Job] = {}  # by exchange, in the order of their turns

    def loaded(self) -> ipc.Loaded:
        tokenizer = self._embedder.tokenizer
        return ipc.Loaded(self._embedder.info, tokenizer.bos_text, tokenizer.eos_text)

    def receive(self, number: int, message: ipc.Question | ipc.Cancel | ipc.Others) -> None:
        """From the listener's thread."""
        self._inbox.put((number, message))

    def run(self) -> NoReturn:
        batches = itertools.count()
        while True:
            while not (self._inbox.empty() and self._jobs):
                number, message = self._inbox.get()
                try:
                    with self._progress.preparing(number):
                        self._take(number, message)
                except Exception as error:
                    self._outbox.send(number, ipc.Failed(as_failure(error)))
            with self._progress.pooling(next(batches)):
                self._step()

    def _take(self, number: int, message: ipc.Question | ipc.Cancel | ipc.Others) -> None:
        if isinstance(message, ipc.Embed):
            self._jobs[number] = _Job(message.request, deque(self._embedder.tokens(message.request)))
        elif isinstance(message, ipc.Tokenize):
            tokens = self._tokens(message)
            self._outbox.send(number, ipc.Tokens(tokens, [self._embedder.tokenizer.pieces[token] for token in tokens]))
        elif isinstance(message, ipc.Cancel):
            self._jobs.pop(number, None)
        elif not isinstance(message, ipc.Others):
            raise changed_kind()

    def _step(self) -> None:
        jobs = self._jobs
        batch = next(self._embedder.batches(tokens for job in jobs.values() for tokens in job.inputs))
        owners = list(itertools.islice((number for number, job in jobs.items() for _ in job.inputs), len(batch)))
        try:
            vectors = iter(self._embedder.vectors(batch, [jobs[number].request for number in owners]))
        except Exception as error:
            for number in set(owners):
                del jobs[number]
            self._outbox.end_step(dict.fromkeys(owners, as_failure(error)))
            return
        for number, turns in itertools.groupby(owners):
            job = jobs.pop(number)
            inputs = [job.inputs.popleft() for _ in turns]
            self._outbox.send(number, Pooled([next(vectors) for _ in inputs], sum(map(len, inputs))))
            if job.inputs:
                jobs[number] = job
        self._outbox.end_step({})

    def _tokens(self, message: ipc.Tokenize) -> list[int]:
        tokenizer = self._embedder.tokenizer
        prompt = message.request.prompt
        if isinstance(prompt, list):
            raise changed_kind()
        if len(prompt) > _MAX_TOKENIZED_LENGTH:
            raise InvalidInputError(f"The text is over the limit of {_MAX_TOKENIZED_LENGTH:,} characters. Split it.")
        if isinstance(prompt, str):
            opening, closing = tokenizer.framing() if message.as_prompt else ([], [])
            return [*opening, *tokenizer.tokenize(prompt, is_prompt=False), *closing]
        if not all(0 <= token < tokenizer.size for token in prompt):
            raise InvalidInputError(f"The token ids must be from 0 to {tokenizer.size - 1}.")
        return list(prompt)
