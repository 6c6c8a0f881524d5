"""Opens the disk cache for a loaded model."""

import os
from pathlib import Path

from localspec.api.saved_sequences import SavedSequences
from localspec.backend.context import Context
from localspec.backend.header import parts_of
from localspec.backend.native import llama
from localspec.backend.placement import kernel_library
from localspec.data.options import LoadOptions
from localspec.engine.disk_cache import DiskCache
from localspec.system import files


def open_disk_cache(options: LoadOptions, target: Context, projector: Path | None) -> DiskCache | None:
    """llama.cpp restores any state of the right shape, so entries are keyed by all that their numbers depend on."""
    if not options.disk_cache:
        return None
    weights = target.weights
    placement = weights.placement
    paths = [*parts_of(weights.path), *(lora.header.path for lora in weights.adapters.loras)]
    paths += [Path(llama.llama_cpp._lib._name), *([kernel_library().path] if placement.isa else [])]
    # Such a model has other rotations once the context is longer than it was first trained for.
    depends_on_the_size = any(name.endswith("rope_factors_long.weight") for name in weights.header.tensors)
    identity = (
        list(map(_state_of, [*paths, *([projector] if projector else [])])),
        [lora.scale for lora in weights.adapters.loras],
        options.cache_type,
        placement.isa,
        [(device.name, layers) for device, layers in placement.offload],
        target.context_size if depends_on_the_size else None,
    )
    return DiskCache(target, SavedSequences(identity, int(options.disk_cache * 10**9)))


def _state_of(path: Path) -> tuple[str, int, int, int]:
    with files.storage_errors(path):
        state = path.stat()
    return os.path.realpath(path), state.st_size, state.st_mtime_ns, state.st_ctime_ns
