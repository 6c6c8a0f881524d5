"""The first timings of loaded models, from which the planner's cost curves start."""

import math
import time
from collections.abc import Callable

from localspec.backend.context import Context
from localspec.backend.placement import Placement
from localspec.contracts.backend import Chunk
from localspec.speculation import costs


def model_costs(context: Context) -> costs.CostCurve:
    seconds = _seconds(lambda: context.forward([Chunk(0, [0], 1)]), lambda: context.rewind(0, ()))
    replays_from = 1 + context.snapshots if context.weights.is_recurrent else math.inf
    slopes = _slopes(context.weights.placement)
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
