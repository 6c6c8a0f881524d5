"""Placement, budgets and thread counts on machines that the tests do not run on, from those machines' figures.

- Metal's working sets are the `recommendedMaxWorkingSetSize` lines of published llama.cpp logs.
- Apple's core counts are from published `sysctl hw` output, and Intel's lists from the kernel's intel-hybrid.txt and
  a published one of a Core i5-1235U. Which threads share a core follows Linux's usual numbering.
- What is available on a busy Mac, and the PCs' memory, are assumed. The models are headers in Llama 3's shapes.
"""

import ctypes
import math
import os
import platform
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from localspec import ModelError
from localspec.backend import cores, devices
from localspec.backend.fit import GB, Budget, plan
from localspec.backend.header import Header, Tensor, _Array
from localspec.data.options import LoadOptions
from tests.support.contexts import needs_kernels

GIB = 2**30
WORKING_SETS = {16: 11_453_250_000, 32: int(21845.34 * 2**20), 64: 49152 * 2**20}  # by GiB of RAM


def llama(layers, width, feed_forward, keys):
    shapes = {"token_embd": (width, 128256), "output": (width, 128256)}
    block = {"attn_q": (width, width), "attn_k": (width, keys), "attn_v": (width, keys), "attn_output": (width, width)}
    block |= {"ffn_gate": (width, feed_forward), "ffn_up": (width, feed_forward), "ffn_down": (feed_forward, width)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    metadata = {"general.architecture": "llama", "tokenizer.ggml.tokens": _Array(8, 128256, 0, 0)}
    metadata |= {"llama.block_count": layers, "llama.embedding_length": width, "llama.context_length": 131072}
    tensors = {f"{name}.weight": Tensor(shape, "q4_k", math.prod(shape) * 9 // 16) for name, shape in shapes.items()}
    return Header(Path("llama.gguf"), metadata, tensors)


LLAMA_1B = llama(16, 2048, 8192, 512)
LLAMA_8B = llama(32, 4096, 14336, 1024)
LLAMA_70B = llama(80, 8192, 28672, 1024)


@pytest.fixture
def laptop(monkeypatch, tmp_path):
    """Answers for psutil and for ggml's one GPU, and plans from them as loading does."""

    def planned(system, gigabytes, available, gpu_bytes, target, draft=None, *, gpu_type=1, **options):
        def memory(_handle, free, total):
            for pointer in free, total:
                ctypes.cast(pointer, ctypes.POINTER(ctypes.c_size_t))[0] = gpu_bytes

        gpu = SimpleNamespace(
            backend_dev_count=lambda: 1,
            backend_dev_get=lambda _: 1,
            backend_dev_type=lambda _: gpu_type,
            backend_dev_backend_reg=lambda _: 1,
            backend_dev_name=lambda _: b"GPU0",
            backend_dev_description=lambda _: b"The GPU",
            backend_dev_memory=memory,
        )
        monkeypatch.setattr(devices, "ggml", gpu)
        monkeypatch.setattr(devices, "_CONTROL_GROUPS", tmp_path)
        monkeypatch.setattr(devices, "_is_apple_silicon", lambda: system == "mac")
        monkeypatch.setattr(psutil, "MACOS", system == "mac")
        ram = SimpleNamespace(total=gigabytes * GIB, available=available)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
        chosen = LoadOptions(**options)
        return plan(chosen, Budget.measure(chosen, devices.gpus()), target, draft)

    return planned


@pytest.mark.parametrize("available", [2 * GB, 11 * GB])
def test_a_busy_mac_gets_what_an_idle_one_gets(laptop, caplog, available):
    chosen = laptop("mac", 16, available, WORKING_SETS[16], LLAMA_8B, LLAMA_1B)
    assert (chosen.target.gpu_layers, chosen.draft.gpu_layers, chosen.context_size) == (33, 17, 8192)
    assert (chosen.target.isa, caplog.text) == (None, "")


def test_a_model_may_fill_the_working_set_and_no_more(laptop, caplog):
    chosen = laptop("mac", 64, 5 * GB, WORKING_SETS[64], LLAMA_70B, ctx_size=32768)
    assert (chosen.target.gpu_layers, caplog.text) == (81, "")
    assert 0.95 * WORKING_SETS[64] < chosen.vram["GPU0"] < WORKING_SETS[64]
    longer = laptop("mac", 64, 20 * GB, WORKING_SETS[64], LLAMA_70B, ctx_size=40960)
    assert longer.target.gpu_layers < 81
    assert longer.vram["GPU0"] < WORKING_SETS[64]


def test_a_mac_refuses_what_its_ram_cannot_hold(laptop):
    with pytest.raises(ModelError, match=r"would need 4\d.* of RAM, and 34.* is free"):
        laptop("mac", 32, 25 * GB, WORKING_SETS[32], LLAMA_70B)


def test_max_ram_counts_metals_share(laptop):
    chosen = laptop("mac", 16, 11 * GB, WORKING_SETS[16], LLAMA_8B, max_ram=5.5)
    assert chosen.context_size < 8192
    assert chosen.vram["GPU0"] < chosen.ram <= 5.5 * GB


def test_a_pcs_integrated_gpu_gets_only_what_is_available(laptop):
    chosen = laptop("pc", 16, int(5.5 * GB), 8 * GIB, LLAMA_8B, gpu_type=2)
    assert chosen.context_size < 8192
    assert chosen.ram <= 5.5 * GB


@needs_kernels
def test_beside_a_gpu_our_kernels_need_room_for_a_second_copy(laptop, caplog):
    roomy = laptop("pc", 64, 50 * GB, 4 * GIB, LLAMA_8B)
    stock = laptop("pc", 64, 50 * GB, 4 * GIB, LLAMA_8B, kernel="off")
    block_bytes = sum(tensor.size for name, tensor in LLAMA_8B.tensors.items() if name.startswith("blk.0."))
    assert roomy.target.isa
    assert roomy.ram - stock.ram == (33 - roomy.target.gpu_layers) * block_bytes > 0
    assert caplog.text == ""
    tight = laptop("pc", 8, roomy.ram - 1, 4 * GIB, LLAMA_8B)
    assert (tight.target.isa, tight.ram, tight.context_size) == (None, stock.ram, 8192)
    assert "second copy" in tight.target.why_not_our_kernels
    named = laptop("pc", 8, stock.ram, 4 * GIB, LLAMA_8B, kernel=roomy.target.isa, gpu_layers=roomy.target.gpu_layers)
    assert named.target.isa == roomy.target.isa
    assert "from the disk" in caplog.text


def test_windows_without_performance_counters_has_no_swap(monkeypatch, tmp_path):
    def swap_memory():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(devices, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "MACOS", False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GB, available=9 * GB))
    monkeypatch.setattr(psutil, "swap_memory", swap_memory)
    assert devices.free_ram() == (9 * GB, 9 * GB)


def threads_with(monkeypatch, tmp_path, physical, allowed):
    monkeypatch.setattr(devices, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: physical)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    return devices.default_threads()


@pytest.mark.parametrize(
    ("levels", "physical", "expected"),
    [
        pytest.param({"Performance": 8, "Efficiency": 2}, 10, 8, id="M1 Pro"),
        pytest.param({"Performance": 4, "Efficiency": 6}, 10, 4, id="M4"),
        pytest.param({"Super": 6, "Performance": 12}, 18, 18, id="no efficiency cores"),
        pytest.param({}, 8, 8, id="no levels"),
    ],
)
def test_a_mac_leaves_out_its_efficiency_cores(monkeypatch, tmp_path, levels, physical, expected):
    values = {"hw.nperflevels": len(levels).to_bytes(4, sys.byteorder)} if levels else {}
    for level, (name, count) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{level}.physicalcpu"] = count.to_bytes(4, sys.byteorder)
    monkeypatch.setattr(psutil, "MACOS", True)
    monkeypatch.setattr(cores, "_sysctl", lambda name: values.get(name, b""))
    assert threads_with(monkeypatch, tmp_path, physical, range(physical)) == expected


@pytest.mark.skipif(platform.system() != "Darwin", reason="only macOS has sysctlbyname")
def test_sysctl_is_read_rightly():
    assert (cores._number("hw.physicalcpu"), cores._sysctl("hw.unheard_of")) == (psutil.cpu_count(logical=False), b"")


@pytest.mark.parametrize(
    ("performance", "physical", "allowed", "expected"),
    [
        pytest.param("0-15", 16, range(24), 8, id="8 and 8 cores"),
        pytest.param("0-3", 10, range(12), 2, id="i5-1235U"),
        pytest.param("0-15", 16, [0, 1, 2, 20], 2, id="pinned to some of each"),
        pytest.param("0-15", 16, range(16, 22), 6, id="pinned to efficiency cores"),
    ],
)
def test_intel_on_linux_leaves_out_its_efficiency_cores(
    monkeypatch, tmp_path, performance, physical, allowed, expected
):
    texts = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu & ~1}-{cpu | 1}" for cpu in range(16)}
    for name, text in (texts | {"cpu_core/cpus": performance}).items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(psutil, "MACOS", False)
    monkeypatch.setattr(cores, "_DEVICES", tmp_path)
    assert threads_with(monkeypatch, tmp_path, physical, allowed) == expected
