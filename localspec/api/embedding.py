"""Loads and runs a model that embeds or reranks. Importing it loads llama.cpp."""

import logging
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

import numpy as np

from localspec.api.drafts import layers_of
from localspec.api.planning import plan_load
from localspec.backend import devices, fit, trial
from localspec.backend.model import Weights
from localspec.backend.pooling import PoolingContext, Tokens
from localspec.backend.pooling_inputs import PoolingInputs
from localspec.data.embeddings import EmbeddingRequest, Pooled, RerankRequest
from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions
from localspec.errors import InvalidInputError, ModelError
from localspec.hub.pair import ModelFiles
from localspec.system.terminal import waiting

log = logging.getLogger("localspec")


class Embedder:
    def __init__(self, weights: Weights, context: PoolingContext, info: ModelInfo) -> None:
        self.info = info
        self.tokenizer = weights.vocabulary
        self.check_files = weights.watch.check
        self.batches = context.batches
        self._context = context
        self._inputs = PoolingInputs(weights, context.max_tokens)

    def pool(self, request: EmbeddingRequest | RerankRequest) -> Generator[Pooled, None, None]:
        """Checks every input, and then answers them in order, a batch at a time. Use it from one thread at a time."""
        for batch in self.batches(self.tokens(request)):
            yield Pooled(self.vectors(batch, [request] * len(batch)), sum(map(len, batch)))

    def vectors(
        self, batch: Sequence[Tokens], requests: Sequence[EmbeddingRequest | RerankRequest]
    ) -> list[list[float]]:
        """For one of `batches`, with the request that each input belongs to."""
        pooled = self._context.pool(batch)
        if not np.isfinite(pooled).all():
            raise ModelError(f"{self.info.path} gave numbers that are not finite. Try another quantization.")
        vectors = []
        for vector, request in zip(pooled, requests, strict=True):
            if isinstance(request, EmbeddingRequest):
                vector = vector[: request.dimensions]
                if request.normalize:
                    vector /= max(float(np.linalg.norm(vector)), 1e-12)
            vectors.append(vector.tolist())
        return vectors

    def tokens(self, request: EmbeddingRequest | RerankRequest) -> Sequence[list[int]]:
        """Of each input, checked."""
        name = self.info.name
        if isinstance(request, RerankRequest):
            if self.info.task != "rerank":
                raise InvalidInputError(f"{name} is an embedding model, and cannot rerank. Use a reranking model.")
            return self._inputs.to_rerank(request.query, request.documents, request.truncate)
        if self.info.task != "embed":
            raise InvalidInputError(f"{name} is a reranking model, and cannot embed. Use an embedding model.")
        if (request.dimensions or 0) > self._context.width:
            raise InvalidInputError(f"dimensions is {request.dimensions}, and {name} has only {self._context.width}.")
        return [self._inputs.to_embed(f"input[{at}]", each, request.truncate) for at, each in enumerate(request.inputs)]


def load_embedder(
    options: LoadOptions, resources: ExitStack, models: ModelFiles, *, may_crash: bool = False
) -> Embedder:
    """As `loading.load_model`."""
    planned = plan_load(options, models, fit.Budget.measure(options, fit.offered_devices(options)))
    header, _, sidecars, plan = planned
    if header.task == "embed" and not header.number("pooling_type"):
        log.warning("%s does not say how to pool its tokens, so their mean is taken.", header.path.name)
    with waiting("Loading the model"):
        if not may_crash:
            trial.check(header)
        threads = resources.enter_context(closing(devices.ThreadPool(options.threads or devices.default_threads())))
        weights = resources.enter_context(closing(Weights(header, plan.target, loras=sidecars.loras)))
        context = resources.enter_context(closing(PoolingContext(weights, plan.context_size, threads)))
        context.pool([[0]])  # which repacks the weights, or warms the GPU
    info = ModelInfo(
        name=models.name,
        path=header.path,
        task=header.task,
        draft_path=None,
        lookup=False,
        context_size=context.max_tokens,
        threads=threads.size,
        gpu=weights.placement.gpu,
        kernel=weights.placement.isa,
        fallbacks=(),
        rounding_caveat=None,
        layers=layers_of(weights),
        cpu_expert_layers=weights.placement.cpu_expert_layers,
        estimated_bytes=planned.estimated_bytes,
        loras=tuple((lora.header.path, lora.scale) for lora in sidecars.loras),
    )
    return Embedder(weights, context, info)
