"""Loads a draft head of any kind beside its target."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from localspec.backend.context import Context
from localspec.backend.devices import ThreadPool
from localspec.backend.head_blocks import BlockContext
from localspec.backend.head_chains import AssistantContext, ChainContext, EagleContext, MtpBlocksContext
from localspec.backend.heads import HeadSpec
from localspec.backend.model import Weights
from localspec.backend.placement import Placement
from localspec.contracts.backend import Chunk, HiddenStates

_CONTEXTS: dict[str, type[ChainContext | BlockContext]] = {
    "dflash": BlockContext,
    "eagle3": EagleContext,
    "gemma4-assistant": AssistantContext,
}


def open_head(
    spec: HeadSpec,
    placement: Placement,
    target: Context,
    threads: ThreadPool,
    sequences: int,
    resources: ExitStack,
    *,
    in_place: bool = False,
) -> ChainContext | BlockContext:
    """Keep it open for as long as the target runs, even if it fails: the kernels that they share remember it."""
    weights = target.weights
    if not spec.is_in_the_target:
        weights = resources.enter_context(closing(Weights(spec.header, placement, in_place=in_place, with_mtp=True)))
    context = _CONTEXTS.get(spec.header.architecture, MtpBlocksContext if len(spec.blocks) > 1 else ChainContext)
    return resources.enter_context(closing(context(spec, weights, target, threads, sequences)))


@contextmanager
def rehearsal(spec: HeadSpec, target: Context) -> Iterator[HiddenStates]:
    """Readies an empty target for a head's `rehearse`, and gives the states for it."""
    target.tap(spec.taps)
    try:
        ((_, hidden),) = target.forward([Chunk(0, [0], 1)])
        assert hidden is not None
        yield hidden
    except BaseException:
        target.tap(())
        raise
    finally:
        target.rewind(0, ())
