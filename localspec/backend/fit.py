"""Chooses the context and the offload from what is free, before anything is loaded. The target has first claim."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from localspec.backend import devices, rpc
from localspec.backend.devices import Device
from localspec.backend.experts import expert_bytes
from localspec.backend.header import Header
from localspec.backend.heads import HeadSpec
from localspec.backend.memory import Footprint, Need
from localspec.backend.placement import Offload, Placement, layer_count, place, second_copy_bytes
from localspec.backend.windows import window_layers
from localspec.data.options import MAX_DEFAULT_CONTEXT, MIN_CONTEXT, LoadOptions
from localspec.errors import ModelError
from localspec.system.files import size_text

log = logging.getLogger("localspec")

GB = 10**9
# A default context gives way this far to get the whole target onto the GPU, and this far to fit at all.
_MIN_CONTEXT_FOR_SPEED = 4096
_MIN_DEFAULT_CONTEXT = 1024
_CONTEXT_STEP = 256
# Left on each device for its driver's own buffers, and for the desktop.
_DEVICE_MARGIN = 512 * 2**20


def offered_devices(options: LoadOptions) -> list[Device]:
    """Workers first, since llama.cpp gives the first device the first layers."""
    return [device for endpoint in options.workers for device in rpc.connect(endpoint)] + devices.gpus()


@dataclass(frozen=True)
class Budget:
    devices: Sequence[Device]
    ram: int
    ram_with_swap: int

    @classmethod
    def measure(cls, options: LoadOptions, found: Sequence[Device]) -> "Budget":
        limit = None if options.max_vram is None else int(options.max_vram * GB)
        usable = [replace(at, free_bytes=at.free_bytes - _DEVICE_MARGIN if limit is None else limit) for at in found]
        ram = devices.usable_ram(found) if options.max_ram is None else (int(options.max_ram * GB),) * 2
        return cls(usable, *ram)


@dataclass(frozen=True)
class Plan:
    context_size: int
    target: Placement
    draft: Placement | None
    draft_context_size: int
    ram: int  # what the host needs, with the GPUs that share its memory
    vram: dict[str, int]  # by device name


def plan(
    options: LoadOptions, budget: Budget, target: Header, draft: Header | HeadSpec | None, *, extra_ram: int = 0
) -> Plan:
    """The plan may leave out a draft that was not named. `extra_ram` is for a projector and adapters."""
    fitter = _Fitter(options, budget, target, draft, extra_ram)
    wanted = options.ctx_size or _trained_context(target, MAX_DEFAULT_CONTEXT)
    shortest = options.ctx_size or min(wanted, _MIN_DEFAULT_CONTEXT)
    chosen = fitter.longest(shortest, fitter.on_gpu_if_shorter(wanted), budget.ram)
    if window_layers(target) and not isinstance(draft, HeadSpec):  # a head may read the target's cache
        short = _Fitter(options, budget, target, draft, extra_ram, has_short_windows=True)
        other = short.longest(shortest, short.on_gpu_if_shorter(wanted), budget.ram)
        if not chosen or _merit(other) > _merit(chosen):
            fitter = short
            chosen = other
    if not chosen and draft and options.draft == "auto":
        log.warning("There is no room for the draft %s beside the model, so it is left out.", _name_of(draft))
        return plan(options, budget, target, None, extra_ram=extra_ram)
    if not chosen and (chosen := fitter.longest(shortest, shortest, budget.ram_with_swap)):
        log.warning(
            "This needs %s of RAM and %s is free, so it may swap.", size_text(chosen.ram), size_text(budget.ram)
        )
    if not chosen:
        raise fitter.refusal(shortest)
    chosen = fitter.with_second_copies(chosen)
    if fitter.has_short_windows:
        chosen = replace(chosen, target=replace(chosen.target, has_short_windows=True))
        log.info("To fit in memory, sliding-window layers keep only their window. Going far back reads a prompt again.")
    if chosen.context_size < wanted:
        log.warning("The context is %s tokens, to fit in memory. --ctx-size sets it.", f"{chosen.context_size:,}")
    if budget.devices and not chosen.target.offload and fitter.asked_layers != 0:
        log.warning("Not one layer fits on %s, so the model runs on the CPU.", budget.devices[-1].description)
    return chosen


def _merit(plan: Plan | None) -> tuple[int, ...]:
    return (plan.target.gpu_layers, -plan.target.cpu_expert_layers, plan.context_size) if plan else ()


def _trained_context(header: Header, max_size: int) -> int:
    return max(min(header.number("context_length") or max_size, max_size), MIN_CONTEXT)


def _name_of(draft: Header | HeadSpec) -> str:
    if isinstance(draft, Header):
        return draft.path.name
    return "head" if draft.is_in_the_target else draft.header.path.name


def _without_a_second_copy(header: Header, kernel: str, offload: Offload, cpu_expert_layers: int = 0) -> Placement:
    placement = place(header, kernel, offload, cpu_expert_layers)
    if not second_copy_bytes(header, placement):
        return placement
    return replace(placement, isa=None, why_not_our_kernels="RAM has no room for ours to keep a second copy of weights")


class _Fitter:
    def __init__(
        self,
        options: LoadOptions,
        budget: Budget,
        target: Header,
        draft: Header | HeadSpec | None,
        extra_ram: int,
        *,
        has_short_windows: bool = False,
    ) -> None:
        self.has_short_windows = has_short_windows
        self._extra_ram = extra_ram
        self._options = options
        self._budget = budget
        self._target = target
        self._draft = draft
        self._footprints = {id(target): Footprint(target)}
        if isinstance(draft, HeadSpec):
            footprint = Footprint(draft.header, takes_drafts=draft.is_in_the_target, head=draft)
            self._footprints[id(draft.header)] = footprint
        elif draft:
            self._footprints[id(draft)] = Footprint(draft, takes_drafts=False)
        self._free = {device.name: device.free_bytes for device in budget.devices}
        self._has_experts = expert_bytes(target) > 0
        is_kernel_named = options.kernel not in ("auto", "off")
        self.asked_layers = 0 if options.gpu_layers is None and is_kernel_named else options.gpu_layers

    def on_gpu_if_shorter(self, context_size: int) -> int:
        """A shorter default context, if that is what it takes to offload every layer."""
        if self._options.ctx_size or not self._budget.devices or self.asked_layers is not None:
            return context_size
        sizes = range(context_size, min(context_size, _MIN_CONTEXT_FOR_SPEED) - 1, -_CONTEXT_STEP)
        everything = self._spread(layer_count(self._target), self._budget.devices)
        experts = self._options.n_cpu_moe or 0
        return next((size for size in sizes if self._fits(self._target, everything, size, {}, experts)), context_size)

    def longest(self, shortest: int, longest: int, ram: int) -> Plan | None:
        sizes = [*range(longest, shortest, -_CONTEXT_STEP), shortest]
        first = bisect_left(sizes, True, key=lambda size: not self._shortfall(self._at(size), ram))
        return self._at(sizes[first]) if first < len(sizes) else None

    def with_second_copies(self, plan: Plan) -> Plan:
        """Adds them to the plan. Without room our kernels give way, since a prompt gains far more from the GPU."""
        copies = second_copy_bytes(self._target, plan.target)
        if isinstance(self._draft, Header) and plan.draft:
            copies += second_copy_bytes(self._draft, plan.draft)
        if not copies or plan.ram + copies <= self._budget.ram:
            return replace(plan, ram=plan.ram + copies)
        if self._options.kernel == "auto":
            stock = self._at(plan.context_size, _without_a_second_copy)
            if not self._shortfall(stock, max(plan.ram, self._budget.ram)):
                return stock
        log.warning("RAM is short, so a long prompt may read %s of weights from the disk again.", size_text(copies))
        return plan

    def refusal(self, context_size: int) -> ModelError:
        options = self._options
        ram = self._budget.ram_with_swap
        failed = self._at(context_size)
        ways = []
        if shorter := self.longest(min(context_size, _CONTEXT_STEP), context_size, ram):
            ways.append(f"--ctx-size {shorter.context_size}")
        alone = _Fitter(
            options, self._budget, self._target, None, self._extra_ram, has_short_windows=self.has_short_windows
        )
        if self._draft and alone.longest(context_size, context_size, ram):
            ways.append("--draft none")
        if failed.ram <= ram:
            ways.append("fewer --gpu-layers" + " or --draft-gpu-layers" * bool(options.draft_gpu_layers))
        ways += ["a smaller quantization", "more machines (--rpc)"]
        with_draft = f" and the draft {_name_of(self._draft)}" if self._draft else ""
        return ModelError(
            f"With a context of {context_size:,} tokens, {self._target.path.name}{with_draft} would need "
            f"{self._shortfall(failed, ram)}. Try {', or '.join(ways)}. "
            f"--max-{'ram' if failed.ram > ram else 'vram'} GB overrides what is free."
        )

    def _shortfall(self, plan: Plan, ram: int) -> str | None:
        if plan.ram > ram:
            return f"{size_text(plan.ram)} of RAM, and {size_text(ram)} is free"
        for name, size in plan.vram.items():
            if size > self._free[name]:
                return f"{size_text(size)} on {name}, and {size_text(self._free[name])} is free"
        return None

    def _at(self, context_size: int, place: Callable[..., Placement] = place) -> Plan:
        vram: dict[str, int] = {}
        experts = self._cpu_expert_layers(context_size)
        offload = self._offload(self._target, self.asked_layers, context_size, self._budget.devices, vram, experts)
        target = place(self._target, self._options.kernel, offload, experts if offload else 0)
        draft = None
        draft_size = 0
        ram = self._extra_ram + self._claim(self._target, target, context_size, vram)
        if isinstance(self._draft, HeadSpec):
            draft = target
            draft_size = context_size
            if not self._draft.is_in_the_target:
                offload = self._head_offload(self._draft.header, target, context_size, vram)
                draft = replace(target, offload=offload, cpu_expert_layers=0)
                ram += self._claim(self._draft.header, draft, context_size, vram)
        elif self._draft:
            draft_size = _trained_context(self._draft, context_size)
            asked = self._options.draft_gpu_layers
            asked = 0 if asked is None and self.asked_layers == 0 else asked
            local = [device for device in self._budget.devices if not device.is_remote]
            # A draft takes many small steps, each of which would wait for every device that it is on.
            roomiest = sorted(local, key=lambda device: device.free_bytes - vram.get(device.name, 0))[-1:]
            offload = self._offload(self._draft, asked, draft_size, roomiest, vram)
            if asked is None and Placement(offload).gpu_layers < layer_count(self._draft):
                offload = ()
            draft = place(
                self._draft, "auto" if offload and self._options.kernel != "off" else self._options.kernel, offload
            )
            ram += self._claim(self._draft, draft, draft_size, vram)
        return Plan(context_size, target, draft, draft_size, ram, vram)

    def _cpu_expert_layers(self, context_size: int) -> int:
        """The fewest with which all the rest fits on the GPUs. Experts gain least there, as a token reads few."""
        blocks = self._target.number("block_count") if self._has_experts else 0
        if self._options.n_cpu_moe is not None:
            return min(self._options.n_cpu_moe, blocks)
        gpus = self._budget.devices
        # Each such layer would cross the network twice, or free memory that the CPU then takes.
        if self.asked_layers is not None or any(gpu.is_remote or gpu.shares_ram for gpu in gpus):
            return 0
        everything = self._spread(layer_count(self._target), gpus)
        fitting = (count for count in range(blocks) if self._fits(self._target, everything, context_size, {}, count))
        return next(fitting, blocks)

    def _head_offload(self, header: Header, target: Placement, context_size: int, taken: dict[str, int]) -> Offload:
        """All of it goes to the device with the target's output, which it may borrow, or none of it does."""
        offload = [(device, layer_count(header)) for device, _ in target.offload[-1:]]
        asked = self._options.draft_gpu_layers
        return offload if asked or (asked is None and self._fits(header, offload, context_size, taken)) else ()

    def _offload(
        self,
        header: Header,
        asked: int | None,
        context_size: int,
        among: Sequence[Device],
        taken: dict[str, int],
        experts: int = 0,
    ) -> Offload:
        max_layers = layer_count(header) if among else 0
        if asked is not None:
            return self._spread(max_layers if asked < 0 else min(asked, max_layers), among)
        choices = (self._spread(layers, among) for layers in range(max_layers, 0, -1))
        return next((offload for offload in choices if self._fits(header, offload, context_size, taken, experts)), ())

    def _spread(self, layers: int, among: Sequence[Device]) -> Offload:
        """In proportion to the devices' free memory."""
        shares = [max(device.free_bytes, 1) for device in among]
        ends = [round(layers * sum(shares[:count]) / sum(shares)) if count else 0 for count in range(len(among) + 1)]
        return [(at, end - start) for at, start, end in zip(among, ends, ends[1:], strict=False) if end > start]

    def _fits(
        self, header: Header, offload: Offload, context_size: int, taken: dict[str, int], experts: int = 0
    ) -> bool:
        sizes = self._need(header, Placement(offload, cpu_expert_layers=experts), context_size).devices
        return all(size + taken.get(at.name, 0) <= at.free_bytes for (at, _), size in zip(offload, sizes, strict=True))

    def _claim(self, header: Header, placement: Placement, context_size: int, vram: dict[str, int]) -> int:
        """Adds the model's share of each device to `vram`, and returns the RAM that it takes."""
        need = self._need(header, placement, context_size)
        ram = need.ram
        for (device, _), size in zip(placement.offload, need.devices, strict=True):
            vram[device.name] = vram.get(device.name, 0) + size
            ram += size * device.shares_ram
        return ram

    def _need(self, header: Header, placement: Placement, context_size: int) -> Need:
        cache_type = self._options.cache_type if header is self._target else "f16"
        placement = replace(placement, has_short_windows=self.has_short_windows and header is self._target)
        return self._footprints[id(header)].need(placement, context_size, self._options.sequences, cache_type)
