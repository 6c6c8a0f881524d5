"""Makes a drafter of a loaded draft model or draft head."""

from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from localspec.api import timing
from localspec.backend.context import Context
from localspec.backend.devices import ThreadPool
from localspec.backend.head_context import HeadContext
from localspec.backend.heads import HeadSpec
from localspec.backend.model import Weights
from localspec.contracts.backend import Chunk
from localspec.contracts.head import HeadChunk
from localspec.drafters import shortlist
from localspec.drafters.bridge import BridgedDrafter
from localspec.drafters.head import HeadDrafter
from localspec.drafters.model import ModelDrafter
from localspec.hub.discover import name_of
from localspec.hub.pair import token_difference
from localspec.speculation.costs import CostCurve
from localspec.speculation.drafter import Drafter


class Draft(NamedTuple):
    name: str
    drafter: Drafter[Any]
    weights: Weights
    costs: CostCurve
    weight_bytes: int  # that a pass reads


def model_draft(draft: Context, target: Context) -> Draft:
    weights = draft.weights
    drafter: Drafter[Any] = ModelDrafter(draft, target.vocabulary_size)
    if token_difference(target.weights.header, weights.header):
        drafter = BridgedDrafter(draft, weights.vocabulary, target.weights.vocabulary)
    return Draft(name_of(weights.path), drafter, weights, timing.model_costs(draft), weights.header.weight_bytes)


def head_draft(spec: HeadSpec, target: Context, threads: ThreadPool, sequences: int, resources: ExitStack) -> Draft:
    weights = target.weights
    head = resources.enter_context(closing(HeadContext(spec, weights, target, threads, sequences)))
    drafter = HeadDrafter(head, target.vocabulary_size)
    target.tap(spec.taps)
    ((_, hidden),) = target.forward([Chunk(0, [0], 1)])
    target.rewind(0, ())
    assert hidden is not None
    chunk = HeadChunk(0, 0, [0], head.states_from(np.zeros_like(hidden)), True)
    groups = shortlist.Shortlist(head.vocabulary_size, ()).groups if drafter.uses_a_shortlist else None
    costs = timing.head_costs(weights.placement, lambda: head.forward([chunk], groups), lambda: head.truncate(0, 0))
    return Draft("its own MTP head", drafter, weights, costs, spec.bytes_read)
