"""A real GPU backend, with its own buffers and rounding. `scripts/check-platform vulkan` supplies one in software."""

from contextlib import ExitStack
from unittest.mock import Mock, patch

import numpy as np
import pytest

from localspec.api.loading import load_model
from localspec.backend import devices, trial
from localspec.contracts.backend import Chunk
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from localspec.measure.comparison import compare
from localspec.measure.prompts import Prompt
from scripts.allocations import allocations
from tests.backend.test_context import TOKENS, walk_random_trees
from tests.support.contexts import NATIVE, all_logits
from tests.support.fakes import FLAT, Client, run, steady_planner
from tests.support.tiny_heads import Pair, planted_counts, recited
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.skipif(not devices.gpus(), reason="llama.cpp finds no GPU")
each_offload = pytest.mark.parametrize("gpu_layers", [-1, 2], ids=["full", "partial"])
# Of the logits' spread. A wrong cell, position or layer changes them by about all of it.
ROUNDING = 0.2
PROMPT = Prompt("test", [{"role": "user", "content": "Tell me of the tides."}])


@pytest.fixture
def load(caplog):
    with ExitStack() as resources, patch.object(trial, "_try", return_value=None):
        defaults = {"draft": None, "lookup": False, "ctx_size": 512, "threads": 1}
        yield lambda model, **options: load_model(LoadOptions(model=model, **defaults | options), resources)
    assert [record.message for record in caplog.get_records("call") if "Drafting by" in record.message] == []


def assert_close(logits, expected):
    assert np.abs(logits - expected).max() < ROUNDING * expected.std()


@each_offload
@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_logits_are_the_cpus_within_rounding(load, tmp_path, architecture, gpu_layers):
    path = write_model(tmp_path / "m.gguf", architecture, weights="q8_0")
    expected = all_logits(load(path, gpu_layers=0).engine.target, TOKENS[:66], 1)
    engine, info, *_ = load(path, gpu_layers=gpu_layers)
    assert (info.layers.get("CPU", 0), info.identical_to_plain) == (0 if gpu_layers < 0 else 1, False)
    for width in 1, 5, 33:
        assert_close(all_logits(engine.target, TOKENS[:66], width), expected)
    assert engine.target.matrices_on_our_kernels() == (7 if NATIVE and gpu_layers > 0 else 0)


def test_experts_on_the_cpu_beside_the_rest_on_the_gpu(load, tmp_path):
    path = write_model(tmp_path / "m.gguf", experts=4, weights="q8_0")
    expected = all_logits(load(path, gpu_layers=0).engine.target, TOKENS[:66], 1)
    engine, info, *_ = load(path, n_cpu_moe=1)
    assert ("CPU" in info.layers, info.cpu_expert_layers) == (False, 1)
    for width in 1, 33:  # rounding can choose another expert for a few tokens
        assert np.median(np.abs(all_logits(engine.target, TOKENS[:66], width) - expected)) < 0.03 * expected.std()


@each_offload
@pytest.mark.parametrize("temperature", [0, 0.9])
def test_with_a_draft_model_every_token_is_the_targets_choice(load, tiny, tiny_draft, gpu_layers, temperature):
    engine, info, *_ = load(tiny, draft=tiny_draft, gpu_layers=gpu_layers, draft_gpu_layers=-1)
    assert "CPU" not in info.draft_layers
    result = compare(engine, PROMPT, Settings(temperature=temperature, draft_tokens=3, max_tokens=32), 0)
    assert 0 < result.accepted < result.drafted
    assert result.outcome in ("same", "rounding")


@each_offload
def test_each_node_of_a_tree_gets_its_paths_logits(load, tmp_path, gpu_layers):
    path = write_model(tmp_path / "m.gguf", weights="q8_0")
    on_the_cpu = load(path, gpu_layers=0).engine.target
    for tokens, row in walk_random_trees(load(path, gpu_layers=gpu_layers, parallel=2).engine.target):
        assert_close(row, all_logits(on_the_cpu, tokens, 32)[-1])


def test_the_planner_sends_siblings_and_keeps_one(load, tiny, tiny_draft, monkeypatch):
    engine = load(tiny, draft=tiny_draft).engine
    engine.planner = steady_planner(FLAT)
    engine.frozen_planner = None
    monkeypatch.setattr(engine.target, "commit", Mock(wraps=engine.target.commit))
    assert compare(engine, PROMPT, Settings(temperature=0, max_tokens=48), 0).outcome in ("same", "rounding")
    paths = [call.args[1] for call in engine.target.commit.call_args_list]
    assert any(path != list(range(len(path))) for path in paths)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_rewinding_leaves_no_trace(load, tmp_path, architecture):
    context = load(write_model(tmp_path / "m.gguf", architecture, weights="q8_0")).engine.target
    expected = all_logits(context, TOKENS[:41], 33)[40]
    context.rewind(0, ())
    for tokens in TOKENS[:33], TOKENS[33:40] + TOKENS[100:126], TOKENS[200:233]:
        context.forward([Chunk(0, tokens, 1)])
    cached = context.rewind(0, TOKENS[:41])
    assert_close(context.forward([Chunk(0, TOKENS[cached:41], 1)])[0].logits[0], expected)


@each_offload
@pytest.mark.parametrize("kind", ["MTP", "assistant", "EAGLE-3", "DFlash"])
def test_a_head_drafts_what_is_planted(load, tmp_path, kind, gpu_layers):
    pair = Pair(kind, tmp_path)
    engine, info, *_ = load(pair.target_path, draft=pair.head_path, gpu_layers=gpu_layers)
    assert "CPU" not in info.draft_layers
    reply = run(engine, recited(0, 12), temperature=0, draft_tokens=2, max_tokens=24)
    assert reply.text == recited(12, 24)
    assert (reply.timings.drafted, reply.timings.accepted) == planted_counts(12, 24, 2)


def test_requests_at_once_keep_their_own_texts(load, tmp_path):
    pair = Pair("EAGLE-3", tmp_path)
    client = Client(load(pair.target_path, draft=pair.head_path, parallel=2).engine)
    requests = {at: client.submit(recited(at, 10), temperature=0, draft_tokens=2, max_tokens=12) for at in (0, 45)}
    for at, request in requests.items():
        assert client.reply(request).text == recited(at + 10, 12)


def test_a_small_budget_offloads_in_part_and_the_gpu_holds_no_more(load, tmp_path):
    path = write_model(tmp_path / "m.gguf", layers=24, weights="q8_0")
    name = devices.gpus()[0].name
    budget = load(path).info.estimated_bytes[name] * 0.7
    options = LoadOptions(model=path, draft=None, lookup=False, ctx_size=512, threads=1, max_vram=budget / 1e9)
    with allocations() as allocated, ExitStack() as resources:
        engine, info, *_ = load_model(options, resources)
        assert run(engine, "ab", max_tokens=2).usage.completion_tokens == 2
    assert 0 < info.layers[name] < 25
    assert 0.5 * budget < allocated[name] <= budget
