"""Makes a drafter of a draft model or a draft head."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from localspec.api import timing
from localspec.backend import trial
from localspec.backend.context import Context
from localspec.backend.devices import ThreadPool
from localspec.backend.head_blocks import BlockContext
from localspec.backend.head_opening import open_head, rehearsal
from localspec.backend.heads import HeadSpec
from localspec.backend.model import Weights
from localspec.backend.placement import Placement, layer_count
from localspec.backend.token_ids import token_difference
from localspec.data.options import LoadOptions
from localspec.drafters.bridge import BridgedDrafter
from localspec.drafters.head_block import BlockDrafter
from localspec.drafters.head_chain import ChainDrafter
from localspec.drafters.model import ModelDrafter
from localspec.drafters.shortlist import Shortlist
from localspec.errors import ModelError
from localspec.speculation.costs import CostCurve
from localspec.speculation.drafter import Drafter

log = logging.getLogger("localspec")


class Draft(NamedTuple):
    drafter: Drafter[Any]
    weights: Weights
    costs: CostCurve
    weight_bytes: float  # that a pass reads, or as many as would take as long
    layers: dict[str, int]
    head_kind: str | None = None


@contextmanager
def unless_it_fails(options: LoadOptions) -> Iterator[None]:
    """A draft that was not named must not keep the model from running."""
    try:
        yield
    except ModelError as error:
        if options.draft != "auto":
            raise
        log.warning(
            "The draft is left out, which costs only speed. %s --draft none skips it; `localspec pair` lists others.",
            error,
        )


def passes_its_trial(head: HeadSpec, options: LoadOptions) -> bool:
    """Also where a crash is watched for, since a damaged head in the target's file would fail the target's load."""
    failure = trial.head_failure(head, options.cache_type)
    with unless_it_fails(options):
        if failure:
            raise failure
    return not failure


def model_draft(draft: Context, target: Context) -> Draft:
    weights = draft.weights
    drafter: Drafter[Any] = ModelDrafter(draft, target.vocabulary_size)
    if token_difference(target.weights.header, weights.header):
        drafter = BridgedDrafter(draft, weights.vocabulary, target.weights.vocabulary)
    costs = timing.model_costs(draft)
    return Draft(drafter, weights, costs, weights.header.weight_bytes, layers_of(weights))


def head_draft(
    spec: HeadSpec, placement: Placement, target: Context, threads: ThreadPool, sequences: int, resources: ExitStack
) -> Draft:
    head = open_head(spec, placement, target, threads, sequences, resources)
    drafter = BlockDrafter(head) if isinstance(head, BlockContext) else ChainDrafter(head)
    groups = Shortlist(head.vocabulary_size, ()).groups if drafter.uses_a_shortlist else None
    with rehearsal(spec, target) as hidden:
        costs = timing.head_costs(placement, lambda: head.rehearse(hidden, groups))
    width = spec.block_size // 2 if isinstance(head, BlockContext) else 1
    weight_bytes = spec.bytes_read * costs.frozen(1).seconds(width, 0)
    # In the target's file, the head's blocks come just before the output.
    place = placement.offload[-1][0].name if placement.gpu_layers > 1 else "CPU"
    return Draft(drafter, head.weights, costs, weight_bytes, {place: len(spec.blocks)}, spec.kind)


def layers_of(weights: Weights) -> dict[str, int]:
    on_cpu = layer_count(weights.header) - weights.placement.gpu_layers
    return ({"CPU": on_cpu} if on_cpu else {}) | {device.name: count for device, count in weights.placement.offload}
