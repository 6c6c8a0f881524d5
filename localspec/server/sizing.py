"""What a model will need, and what there is. It runs in the engine process, since only llama.cpp knows the devices."""

import functools
import logging
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace

from localspec.api.planning import Planned, plan_load
from localspec.backend import fit
from localspec.data.options import LoadOptions
from localspec.errors import ModelError
from localspec.server import ipc

_CONTEXT_STEP = 256


def size_up(question: ipc.Size) -> ipc.Sized:
    """The model is planned as if it were alone, so that how it runs does not depend on what ran before."""
    options = question.order.options
    models = question.order.models
    budget, capacity = _budget(question)
    if options.max_ram is not None:
        options = replace(options, max_ram=budget.ram / fit.GB)
    logging.disable(logging.WARNING)  # the load repeats those that still hold
    try:
        planned = plan_load(options, models, budget)
        if longer := _longer(planned, question, options, budget):
            planned = longer
            options = replace(options, ctx_size=longer.plan.context_size)
    finally:
        logging.disable(logging.NOTSET)
    return ipc.Sized(replace(question.order, options=options), ipc.with_its_process(planned.estimated_bytes), capacity)


def _longer(usual: Planned, question: ipc.Size, options: LoadOptions, budget: fit.Budget) -> Planned | None:
    """The longest context up to the one asked for that needs no swap, and keeps the draft and the projector."""
    without_swap = replace(budget, ram_with_swap=budget.ram)

    @functools.cache
    def planned_at(context_size: int) -> Planned | None:
        with suppress(ModelError):
            planned = plan_load(replace(options, ctx_size=context_size), question.order.models, without_swap)
            if _parts(planned) == _parts(usual):
                return planned
        return None

    sizes = range(question.context_size, usual.plan.context_size, -_CONTEXT_STEP)
    if sizes and not planned_at(sizes[0]):
        sizes = sizes[bisect_left(sizes, True, key=lambda size: planned_at(size) is not None) :]
    return planned_at(sizes[0]) if sizes else None


def _parts(planned: Planned) -> tuple[bool, bool]:
    return bool(planned.plan.draft), bool(planned.sidecars.projector)


def _budget(question: ipc.Size) -> tuple[fit.Budget, dict[str, int]]:
    """For this model, and for all of them together."""
    options = question.order.options
    free = fit.Budget.measure(options, fit.offered_devices(options))

    def without_others(place: str, size: int) -> int:
        # Mapped weights count as held and as free, and so does what a model that is loading has yet to take.
        freed = size + question.held.get(place, 0)
        return max(size, min(freed, question.ceilings.get(place, freed)))

    devices = free.devices
    if options.max_vram is None:
        devices = [replace(at, free_bytes=without_others(at.name, at.free_bytes)) for at in devices]
    ram = free.ram
    if options.max_ram is None:
        ram = without_others("RAM", ram + ipc.PROCESS_BYTES)  # this process has taken its share
    # A budget that is too small for the process itself can only have been meant for the model.
    own_ram = ram - ipc.PROCESS_BYTES if ram > 2 * ipc.PROCESS_BYTES else ram
    budget = fit.Budget(devices, own_ram, own_ram + free.ram_with_swap - free.ram)
    return budget, {"RAM": ram, **{device.name: device.free_bytes for device in devices}}
