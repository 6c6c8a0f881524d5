"""The first timings of loaded models, from which the planner's cost curves start."""

import math
import time
from collections.abc import Callable

from localspec.backend.context import Context
from localspec.backend.experts import expert_bytes
from localspec.backend.header import Header
from localspec.backend.placement import Placement
from localspec.contracts.backend import Chunk
from localspec.speculation import costs


def model_costs(context: Context) -> costs.CostCurve:
    seconds = _seconds(lambda: context.forward([Chunk(0, [0], 1)]), lambda: context.rewind(0, ()))
    replays_from = 1 + context.snapshots if context.weights.is_recurrent else math.inf
    slopes = _with_any_experts(_slopes(context.weights.placement), context.weights.header)
    return costs.CostCurve(seconds, slopes, replays_from=replays_from, samples=not context.takes_drafts)


def head_costs(placement: Placement, one_pass: Callable[[], object]) -> costs.CostCurve:
    return costs.CostCurve(_seconds(one_pass, lambda: None), _slopes(placement), samples=True)


def _seconds(one_pass: Callable[[], object], undo: Callable[[], object]) -> float:
    """Of a second pass. The first repacks the weights or warms the GPU."""
    for _ in range(2):
        start = time.perf_counter()
        one_pass()
        seconds = time.perf_counter() - start
        undo()
    return seconds


def _slopes(placement: Placement) -> tuple[float, ...]:
    return costs.OUR_KERNELS if placement.isa else costs.GPU if placement.gpu else costs.STOCK_CPU


def _with_any_experts(slopes: tuple[float, ...], header: Header) -> tuple[float, ...]:
    experts = expert_bytes(header)
    used_share = header.number("expert_used_count") / max(header.number("expert_count"), 1)
    if not (experts and 0 < used_share < 1):
        return slopes
    read = used_share * experts
    return costs.with_experts(slopes, used_share, read / (read + header.weight_bytes - experts))
