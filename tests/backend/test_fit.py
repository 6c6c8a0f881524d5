import re
import shutil
import subprocess
import sys

import psutil
import pytest

import localspec
from localspec.backend import devices
from localspec.backend.devices import Device
from localspec.backend.fit import GB, Budget, plan
from localspec.backend.header import read_header
from localspec.data.options import LoadOptions
from tests.support.tiny_models import write_model

PLENTY = 1000 * GB


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    return [read_header(write_model(folder / f"{layers}.gguf", layers=layers, context=2**17)) for layers in (24, 4)]


@pytest.fixture
def planned(models):
    def make(*gpus, ram=PLENTY, swap=0, alone=False, **options):
        budget = Budget([gpu if isinstance(gpu, Device) else card(gpu) for gpu in gpus], ram, ram + swap)
        return plan(LoadOptions(**options), budget, models[0], None if alone else models[1])

    return make


def card(free_bytes, name="GPU", **fields):
    return Device(name=name, description=name, free_bytes=free_bytes, **fields)


def layers(chosen):
    return chosen.target.gpu_layers, chosen.draft.gpu_layers, chosen.context_size


def test_the_target_has_first_claim_on_the_gpu(planned, caplog):
    both = planned(PLENTY).vram["GPU"]
    target = planned(PLENTY, alone=True).vram["GPU"]
    assert layers(planned(both)) == (25, 5, 8192)
    assert layers(planned(both - 1)) == layers(planned(target)) == (25, 0, 8192)
    assert layers(planned(target - 1)) == (25, 0, 7936)
    partial = planned(target // 3)
    assert 0 < partial.target.gpu_layers < 25
    assert layers(partial)[1:] == (0, 8192)
    assert partial.target.isa == planned().target.isa
    with pytest.raises(localspec.ModelError, match=r"MB on GPU, and .* fewer --gpu-layers"):
        planned(target // 3, ctx_size=8192, gpu_layers=partial.target.gpu_layers + 1)
    assert layers(planned(1000)) == (0, 0, 8192)
    assert "Not one layer fits on GPU" in caplog.text


def test_experts_leave_a_small_gpu_before_whole_layers_do(tmp_path):
    header = read_header(write_model(tmp_path / "m.gguf", layers=12, experts=4))

    def fitted(free_bytes, gpu=(), **options):
        budget = Budget([card(free_bytes, **dict(gpu))], PLENTY, PLENTY)
        return plan(LoadOptions(ctx_size=256, **options), budget, header, None)

    def placed(*arguments, **options):
        target = fitted(*arguments, **options).target
        return target.gpu_layers, target.cpu_expert_layers

    whole = fitted(PLENTY)
    dense = fitted(PLENTY, n_cpu_moe=99)
    experts = sum(tensor.size for name, tensor in header.tensors.items() if "_exps" in name)
    stock = fitted(PLENTY, n_cpu_moe=99, kernel="off")
    assert whole.vram["GPU"] - dense.vram["GPU"] == stock.ram - whole.ram == experts
    assert dense.ram - stock.ram == (experts if dense.target.isa else 0)
    assert (whole.target.isa, dense.target.isa) == (None, fitted(0).target.isa)
    assert placed(whole.vram["GPU"]) == (13, 0)
    assert placed(whole.vram["GPU"] - 1) == (13, 1)
    assert placed(dense.vram["GPU"]) == (13, 12)
    assert placed(dense.vram["GPU"] - 1) == (12, 12)
    assert placed(whole.vram["GPU"] - 1, n_cpu_moe=0) == placed(whole.vram["GPU"] - 1, {"is_remote": True}) == (12, 0)
    assert placed(PLENTY, gpu_layers=0, n_cpu_moe=5) == (0, 0)


def test_each_models_layers_can_be_set(planned):
    assert layers(planned(PLENTY, gpu_layers=0)) == (0, 0, 8192)
    assert layers(planned(PLENTY, gpu_layers=0, draft_gpu_layers=2)) == (0, 2, 8192)
    assert layers(planned(PLENTY, gpu_layers=99, draft_gpu_layers=0)) == (25, 0, 8192)


def test_workers_share_the_target_by_their_memory_and_never_get_the_draft(planned):
    chosen = planned(card(PLENTY, "A", is_remote=True), card(4 * PLENTY, "B", is_remote=True), draft_gpu_layers=-1)
    assert [(device.name, count) for device, count in chosen.target.offload] == [("A", 5), ("B", 20)]
    assert not chosen.draft.offload


def test_a_gpu_that_shares_ram_counts_against_it(planned):
    apart = planned(PLENTY)
    shared = planned(card(PLENTY, shares_ram=True))
    assert shared.ram == apart.ram + apart.vram["GPU"]


def test_a_projector_and_adapters_take_their_ram_from_the_context(models, planned):
    ram = planned(alone=True).ram
    chosen = plan(LoadOptions(), Budget([], ram, ram), models[0], None, extra_ram=10**7)
    assert chosen.context_size < 8192
    assert chosen.ram == planned(alone=True, ctx_size=chosen.context_size).ram + 10**7 <= ram


def test_24_a_budget_that_fits_the_target_only(planned, caplog):
    ram = planned(alone=True).ram
    shrunk = planned(ram=ram, draft="named")
    assert shrunk.draft
    assert shrunk.ram <= ram < planned(ctx_size=shrunk.context_size + 256).ram
    assert f"The context is {shrunk.context_size:,} tokens" in caplog.text
    assert planned(ram=ram, ctx_size=8192).draft is None
    with pytest.raises(
        localspec.ModelError, match=f"MB is free. Try --ctx-size {shrunk.context_size}, or --draft none"
    ):
        planned(ram=ram, ctx_size=8192, draft="named")
    assert planned(ram=ram, swap=GB, ctx_size=8192, draft="named").draft
    assert "may swap" in caplog.text


def test_24_a_model_that_cannot_fit_is_refused_before_loading(tiny):
    with pytest.raises(localspec.ModelError, match=r"would need \d+ MB of RAM, and 1 MB is free.*--max-ram"):
        localspec.load(tiny, max_ram=0.001, gpu_layers=0)


MEASURE = """
import sys, psutil, localspec, localspec.api.loading
before = psutil.Process().memory_info().rss
model = localspec.load(sys.argv[1], draft=sys.argv[2], kernel=sys.argv[3], ctx_size=1024, gpu_layers=0)
model.complete("1 2 3 4 5 6 7 8 9 " * 55, draft_tokens=8, max_tokens=20)
print(model.info.estimated_bytes["RAM"] / (psutil.Process().memory_info().rss - before))
"""


@pytest.mark.skipif(not psutil.LINUX, reason="other systems count resident memory in other ways")
@pytest.mark.parametrize("kernel", ["auto", "off"])
def test_24_the_estimate_is_within_a_tenth_of_what_a_full_context_takes(smol_360m, smol_135m, kernel):
    assert 0.9 < float(subprocess.check_output([sys.executable, "-c", MEASURE, smol_360m, smol_135m, kernel])) < 1.1


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    monkeypatch.setattr(devices, "_CONTROL_GROUPS", tmp_path)
    assert devices.free_ram() == (4000, 4000)


@pytest.mark.skipif(bool(devices.gpus()) or psutil.MACOS, reason="this machine has a GPU")
def test_a_gpu_that_the_build_cannot_use_is_not_passed_over_in_silence(tiny, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "which", lambda name: name == "nvidia-smi")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    localspec.load(tiny, gpu_layers=0).close()
    assert caplog.text == ""
    localspec.load(tiny).close()
    assert re.search(r"NVIDIA GPU is unused.* -m localspec.install", caplog.text)
