"""Sliding-window layers keep only their window when the whole context would not fit."""

import re

import numpy as np
import pytest

from localspec.backend import native
from localspec.backend.devices import Device
from localspec.backend.fit import Budget, plan
from localspec.backend.header import read_header
from localspec.backend.windows import window_layers
from localspec.data.options import LoadOptions
from tests.support.contexts import needs_kernels
from tests.support.engines import logprobs
from tests.support.fakes import Client, run
from tests.support.tiny_models import write_model

SIZE = 2**16
CELL_BYTES = 512  # of one layer
PLENTY = 10**12


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gemma") / "gemma.gguf", "gemma3", context=SIZE)


def planned(path, ram=PLENTY, gpus=(), **options):
    return plan(LoadOptions(ctx_size=SIZE, **options), Budget(gpus, ram, ram), read_header(path), None)


def test_windows_are_short_only_if_that_gains_something(gemma):
    whole = planned(gemma)
    short = planned(gemma, whole.ram - 1)
    assert (whole.target.has_short_windows, short.target.has_short_windows) == (False, True)
    assert whole.ram - short.ram == (SIZE - 256) * CELL_BYTES
    needed = planned(gemma, gpus=[Device(name="GPU", description="GPU", free_bytes=PLENTY)]).vram["GPU"]
    on_gpu = planned(gemma, gpus=[Device(name="GPU", description="GPU", free_bytes=needed - 1)]).target
    assert (on_gpu.gpu_layers, on_gpu.has_short_windows) == (3, True)


@pytest.mark.parametrize(("pattern", "expected"), [(3, [0, 1, 3]), ([False, True, True, False], [1, 2])])
def test_the_window_layers_are_llama_cpps(engine_for, tmp_path, capfd, monkeypatch, pattern, expected):
    settings = {"attention.sliding_window_pattern": pattern}
    path = write_model(tmp_path / "m.gguf", "gemma3", layers=4, context=SIZE, settings=settings)
    assert window_layers(read_header(path)) == expected
    monkeypatch.setattr(native, "_VERBOSE", True)
    engine_for(path, ctx_size=SIZE, max_ram=(planned(path).ram - 1000) / 1e9)
    caches = re.findall(r"\( *(\d+) cells, +(\d+) layers", capfd.readouterr().err)
    assert caches == [(str(SIZE), str(4 - len(expected))), ("256", str(len(expected)))]


@needs_kernels
def test_replies_are_the_same_with_short_windows(engine_for, gemma):
    ram = planned(gemma, parallel=3).ram / 1e9
    short = engine_for(gemma, ctx_size=SIZE, max_ram=0.9 * ram, parallel=3)
    assert short.target.weights.placement.has_short_windows
    whole = engine_for(gemma, ctx_size=2048)
    text = tuple(np.random.default_rng(0).integers(3, 30, 900).tolist())
    options = {"temperature": 0, "max_tokens": 150, "logprobs": 0, "lookup_history": False}
    client = Client(short)
    prompts = [text, text[:890], text[:300], (*text[:600], 40), text[100:], text]
    requests = [client.submit(prompt, **options, draft_tokens=4) for prompt in prompts]
    replies = list(map(client.reply, requests))
    for reply, prompt in zip(replies, prompts, strict=True):
        assert logprobs(reply) == logprobs(run(whole, prompt, **options, draft_tokens=0))
    assert 0 < sum(reply.timings.accepted for reply in replies) < sum(reply.timings.drafted for reply in replies)
    first = run(short, text[200:], **options)
    next_turn = run(short, (*text[200:], *first.tokens[:-3], 41), **options)
    assert next_turn.usage.cached_tokens == 700 + 147
