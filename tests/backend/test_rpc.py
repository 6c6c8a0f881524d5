"""Two real workers on loopback stand in for GPUs, so offload is tested on any machine."""

import json
import socket
import subprocess
import sys
import threading

import httpx
import numpy as np
import pytest

import localspec
from localspec.backend import devices, rpc
from tests.conftest import ROOT
from tests.support.contexts import NATIVE, all_logits
from tests.support.engines import engine_of
from tests.support.processes import DEADLINE, serving, working
from tests.support.processes import localspec as run
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.skipif(not rpc.is_built(), reason="llama.cpp was built without RPC")
without_gpu = pytest.mark.skipif(bool(devices.gpus()), reason="a local GPU would take a share of the layers")
TOKENS = list(range(3, 200))


@pytest.fixture(scope="module")
def workers():
    with working() as first, working() as second:
        assert "no authentication" in first.said
        yield f"{first.url},{second.url}"
    assert first.returncode == 0


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep") / "deep.gguf", layers=7, weights="f16")


@without_gpu
@pytest.mark.parametrize(("gpu_layers", "counts"), [(None, [4, 4]), (4, [4, 2, 2])], ids=["full", "partial"])
def test_offloaded_layers_give_the_same_logits(deep, tiny_draft, workers, gpu_layers, counts):
    with localspec.load(deep, draft=None) as local:
        expected = all_logits(engine_of(local).target, TOKENS, 5)
    with localspec.load(deep, draft=tiny_draft, rpc=workers, gpu_layers=gpu_layers) as model:
        assert (list(model.info.layers.values()), model.info.draft_layers) == (counts, {"CPU": 3})
        assert not model.info.identical_to_plain
        for width in 1, 5, 33:
            assert np.abs(all_logits(engine_of(model).target, TOKENS, width) - expected).max() < 0.1


@without_gpu
def test_our_kernels_take_the_layers_left_on_the_cpu(tiny, workers):
    with localspec.load(tiny, rpc=workers, gpu_layers=2) as model:
        assert engine_of(model).target.matrices_on_our_kernels() == (7 if NATIVE else 0)


@without_gpu
def test_experts_kept_on_the_cpu_run_on_our_kernels_and_give_the_same_logits(tmp_path, workers):
    path = write_model(tmp_path / "m.gguf", layers=3, experts=4, weights="q8_0")
    with localspec.load(path, draft=None) as local:
        expected = all_logits(engine_of(local).target, TOKENS, 5)
    with localspec.load(path, draft=None, rpc=workers, n_cpu_moe=2) as model:
        target = engine_of(model).target
        assert ("CPU" in model.info.layers, model.info.cpu_expert_layers) == (False, 2)
        assert target.matrices_on_our_kernels() == (6 if NATIVE else 0)
        for width in 1, 5, 33:
            assert np.median(np.abs(all_logits(target, TOKENS, width) - expected)) < 0.03 * expected.std()


@without_gpu
def test_doctor_shows_the_devices_and_a_small_budget_offloads_in_part(deep, workers):
    full = json.loads(run("doctor", deep, "--json", "--rpc", workers).stdout)
    assert [device["description"] for device in full["devices"]] == workers.split(",")
    limit = (full["estimated_bytes"]["RPC0"] * 0.5) / 1e9
    partial = json.loads(run("doctor", deep, "--json", "--rpc", workers, "--max-vram", limit).stdout)
    assert 0 < partial["layers"]["CPU"] < 8
    assert partial["estimated_bytes"]["RPC0"] <= limit * 1e9


def test_check_gpu_passes(smol_360m, smol_135m, workers):
    arguments = [smol_360m, "--draft", smol_135m, "--rpc", workers, "--max-tokens", "12", "--llama-server", ""]
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/gpu_checks.py", *arguments], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.count("ok    memory on"), result.stdout.count("ok    forced")) == (0, 4, 2)


@pytest.mark.parametrize(
    ("answer", "message"),
    [(None, "cannot be reached"), (b"HTTP/1.1 400", "not a worker"), (b"", "one client at a time")],
)
def test_what_is_not_a_free_worker_is_an_error_before_loading(tiny, monkeypatch, answer, message):
    def reply():
        with other.accept()[0] as connection:
            connection.sendall(answer)

    monkeypatch.setattr(rpc, "_ANSWER_SECONDS", 0.2 if answer == b"" else DEADLINE)
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        if answer is not None:
            other.listen()
        if answer:
            threading.Thread(target=reply, daemon=True).start()
        with pytest.raises(localspec.ModelError, match=message):
            localspec.load(tiny, rpc=[f"127.0.0.1:{other.getsockname()[1]}"])


@pytest.mark.parametrize("endpoint", ["host", "host:0", "host:99999", "[::1]:50052", 5])
def test_a_malformed_address(tiny, endpoint):
    with pytest.raises(localspec.InvalidInputError, match="HOST:PORT"):
        localspec.load(tiny, rpc=endpoint)


def test_a_server_outlives_a_lost_worker(tiny):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
    with working() as worker, serving(tiny, "--rpc", worker.url) as server:
        assert httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=DEADLINE).status_code == 200
        worker.kill()
        assert httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=DEADLINE).status_code == 503
        assert server.poll() is None
