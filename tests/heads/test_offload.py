"""Real workers on loopback stand in for GPUs. A head may borrow tensors, or a KV cache, from another device."""

from contextlib import ExitStack

import pytest

from localspec.api.loading import load_model
from localspec.backend import devices, rpc
from localspec.data.options import LoadOptions
from tests.support.fakes import run
from tests.support.processes import working
from tests.support.tiny_heads import planted_counts, recited

pytestmark = [
    pytest.mark.skipif(not rpc.is_built(), reason="llama.cpp was built without RPC"),
    pytest.mark.skipif(bool(devices.gpus()), reason="a local GPU would take a share of the layers"),
]
PLACEMENTS = {
    "whole": {"gpu_layers": -1},
    "in part": {"gpu_layers": 3},
    "head on the CPU": {"gpu_layers": -1, "draft_gpu_layers": 0},
}


@pytest.fixture(scope="module")
def workers():
    with working() as first, working() as second:
        yield f"{first.url},{second.url}"


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", ["MTP", "MTP alone", "MTP blocks", "assistant", "EAGLE-3", "DFlash", "DFlash2"])
def test_an_offloaded_head_drafts_what_is_planted(pair_of, untried, workers, kind, placement):
    pair = pair_of(kind)
    options = {"draft": pair.head_path, "lookup": False, "ctx_size": 256, "threads": 1, "rpc": workers}
    with ExitStack() as resources:
        engine, info, *_ = load_model(
            LoadOptions(model=pair.target_path, **options, **PLACEMENTS[placement]), resources
        )
        is_on_the_cpu = placement == "head on the CPU" and pair.head_path != pair.target_path
        assert list(info.draft_layers) == ["CPU" if is_on_the_cpu else list(info.layers)[-1]]
        reply = run(engine, recited(0, 12), temperature=0, draft_tokens=2, max_tokens=24)
    assert reply.text == recited(12, 24)
    assert (reply.timings.drafted, reply.timings.accepted) == planted_counts(12, 24, 2)
