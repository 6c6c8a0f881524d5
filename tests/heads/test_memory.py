"""The memory fit counts heads and snapshots."""

import pytest

from localspec.backend.fit import GB, Budget, plan
from localspec.backend.header import read_header
from localspec.backend.heads import read_draft
from localspec.backend.memory import Footprint
from localspec.backend.placement import Placement
from localspec.backend.snapshots import snapshot_count
from localspec.data.options import LoadOptions
from localspec.errors import ModelError
from tests.backend.test_fit import card
from tests.support.contexts import open_context

PLENTY = 1000 * GB
# Of the tiny hybrid's two recurrent layers: three inputs of the convolution, and four heads' states.
STATE_BYTES = 2 * 4 * (3 * 256 + 4 * 32 * 32)


def planned(pair, *, with_head=True, ram=PLENTY, vram=None, **options):
    target = read_header(pair.target_path)
    budget = Budget([] if vram is None else [card(vram)], ram, ram)
    head = read_draft(pair.head_path, target) if with_head else None
    return plan(LoadOptions(**{"ctx_size": 1024} | options), budget, target, head)


@pytest.mark.parametrize(
    ("kind", "cache_width"), [("MTP", 256), ("MTP blocks", 768), ("assistant", 0), ("EAGLE-3", 256), ("DFlash", 512)]
)
def test_a_heads_weights_and_cache_are_counted(pair_of, kind, cache_width):
    pair = pair_of(kind)
    header = read_header(pair.head_path, may_be_a_head=True)
    own = [tensor for name, tensor in header.tensors.items() if header.is_only_a_head or name.startswith("blk.4.")]

    def added(ctx_size):
        return planned(pair, ctx_size=ctx_size).ram - planned(pair, with_head=False, ctx_size=ctx_size).ram

    assert added(256) > sum(tensor.size for tensor in own)
    # A cell takes its keys and values, a waiting state at most, and a column of the head's attention mask.
    for_a_cell = (added(2048) - added(1024)) / 1024
    assert 2 * cache_width <= for_a_cell <= 2 * cache_width + 4 * 256 + 2 * 512


@pytest.mark.parametrize("kind", ["MTP", "DFlash"])
def test_with_no_room_a_head_is_left_out_unless_it_was_named(pair_of, caplog, kind):
    pair = pair_of(kind)
    ram = planned(pair, with_head=False).ram
    assert planned(pair, ram=ram).draft is None
    assert caplog.text.count("no room for the draft") == 1
    with pytest.raises(ModelError, match="--draft none"):
        planned(pair, ram=ram, draft=pair.head_path)


def test_a_head_follows_the_target_to_the_gpu_whole_or_not_at_all(pair_of):
    pair = pair_of("DFlash")
    both = planned(pair, vram=PLENTY)
    assert (both.target.gpu_layers, both.draft.gpu_layers) == (5, 3)
    tight = planned(pair, vram=both.vram["GPU"] - 1)
    assert (tight.target.gpu_layers, tight.draft.gpu_layers) == (5, 0)
    assert tight.ram > both.ram
    assert planned(pair, vram=PLENTY, draft_gpu_layers=0).draft.gpu_layers == 0


@pytest.mark.parametrize("sequences", [1, 3])
def test_every_snapshot_that_llama_cpp_keeps_is_counted(pair_of, sequences):
    path = pair_of("DFlash").target_path
    header = read_header(path)
    with open_context(path, "off", sequences=sequences) as context:
        snapshots = context.snapshots
    assert snapshots == snapshot_count(header, Placement(), sequences) >= 2
    needs = [Footprint(header, takes_drafts=takes).need(Placement(), 512, sequences, "f16") for takes in (True, False)]
    assert needs[0].ram - needs[1].ram == snapshots * sequences * STATE_BYTES
