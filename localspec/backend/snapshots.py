"""How many snapshots of its recurrent state a target keeps, so that a rejected draft costs no second pass."""

import sys

from localspec.backend.architectures import WITH_ROLLBACK
from localspec.backend.header import Header
from localspec.backend.placement import Placement

# Those whose delta rule our kernels take, and whose snapshots are then only a log (kernels/src/states.h).
_LOGGED = ("qwen35", "qwen35moe")
_MIN_SNAPSHOTS = 2
_MAX_SNAPSHOTS = 8
_MAX_SHARE_OF_THE_WEIGHTS = 0.25
_FLOAT = 4


def snapshot_count(header: Header, placement: Placement, sequences: int) -> int:
    if header.architecture not in WITH_ROLLBACK:
        return 0
    if _are_logged(header, placement):
        return _MAX_SNAPSHOTS
    one_each = sequences * sum(state_bytes(header, layer) for layer in range(header.layers))
    affordable = int(_MAX_SHARE_OF_THE_WEIGHTS * header.weight_bytes / max(one_each, 1))
    return min(max(affordable, _MIN_SNAPSHOTS), _MAX_SNAPSHOTS)


def resident_states(header: Header, placement: Placement, sequences: int) -> float:
    """How many states' worth of memory each sequence takes."""
    count = snapshot_count(header, placement, sequences)
    # A log holds one state, and the convolution's small snapshots are real.
    return 2 + count / 16 if count and _are_logged(header, placement) else 1 + count


def state_bytes(header: Header, layer: int) -> int:
    """What a recurrent layer keeps for a sequence: its convolution's last inputs, and its own state."""
    tensors = {name: header.tensors.get(f"blk.{layer}.{name}.weight") for name in ("ssm_conv1d", "shortconv.conv")}
    convolution = tensors["ssm_conv1d"] or tensors["shortconv.conv"]
    floats = (convolution.shape[0] - 1) * convolution.shape[-1] if convolution and convolution.shape else 0
    if tensors["ssm_conv1d"]:
        floats += header.number("ssm.state_size") * header.number("ssm.inner_size")
    if f"blk.{layer}.time_mix_key.weight" in header.tensors:
        floats += header.number("embedding_length") * (header.number("wkv.head_size") + 2)
    return _FLOAT * floats


def _are_logged(header: Header, placement: Placement) -> bool:
    """Elsewhere than on Linux, llama.cpp clears the rows that a log leaves unused, which makes them resident."""
    return header.architecture in _LOGGED and bool(placement.isa) and not placement.offload and sys.platform == "linux"
