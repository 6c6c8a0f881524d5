import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import localspec
from localspec.backend import placement
from localspec.backend.native import ggml
from localspec.kernels import choice, library, self_test
from localspec.kernels.graph import Graph
from localspec.kernels.library import KernelsUnavailableError, Library, Session, built_library
from tests.support.contexts import NATIVE, needs_kernels

pytestmark = needs_kernels


@pytest.fixture
def fresh_choice():
    caches = placement.kernel_library, placement._instruction_set
    yield [cache.cache_clear() for cache in caches]
    for cache in caches:
        cache.cache_clear()


def test_the_self_test_passes(session):
    assert self_test.check(session.library, session.isa) is None
    assert self_test.time_product(session.library, session.isa) > 0


@pytest.mark.parametrize("swapped", [(2, 3), (9, 10), (21, 26)], ids=["products", "rows", "types"])
def test_the_self_test_notices_wrong_ids(swapped):
    wrong = Library(built_library(), ggml)
    (first, second) = swapped
    wrong.ids[first], wrong.ids[second] = wrong.ids[second], wrong.ids[first]
    with pytest.raises(KernelsUnavailableError):
        self_test.check(wrong, NATIVE)


def test_llama_cpp_is_timed_on_its_repacked_weights(monkeypatch):
    random = np.random.default_rng(0)
    values = random.standard_normal((32, 256))
    inputs = random.standard_normal((5, 256))
    with Graph(ggml) as graph:
        x = graph.floats(inputs)
        assert graph.repacked(values, "f32", x) is None
        if not (weights := graph.repacked(values, "q4_K", x)):
            pytest.skip("this llama.cpp does not repack Q4_K on this CPU")
        product = graph.run(ggml.mul_mat(graph.context, weights, x), (5, 32), None)
    assert np.abs(product - inputs @ values.T).max() < 0.1 * np.abs(product).max()
    monkeypatch.setattr(Graph, "floats", floats_only(Graph.floats))
    assert self_test.time_product(placement.kernel_library(), None) > 0


def floats_only(floats):
    def checked(graph, values, type_name="f32", name=""):
        assert type_name == "f32"
        return floats(graph, values)

    return checked


class FakeLibrary:
    path = Path(__file__)

    def __init__(self, *instruction_sets):
        self.can_run = lambda name: name.decode() in instruction_sets


@pytest.mark.parametrize(("avx512", "winner"), [(1, "avx512"), (4, "avx2")])
def test_an_untimed_instruction_set_must_win_a_timing_which_is_kept(home, monkeypatch, avx512, winner):
    monkeypatch.setattr(choice, "_TIMED", ("avx2",))
    home.mkdir()
    (home / "kernel-timing.json").write_text("{damaged")
    monkeypatch.setattr(self_test, "check", lambda *_: None)
    monkeypatch.setattr(self_test, "time_product", lambda _, isa: {"avx512": avx512, "avx2": 2, None: 3}[isa])
    assert choice.choose(FakeLibrary("avx512", "avx2"), "auto") == winner
    monkeypatch.setattr(self_test, "time_product", None)
    assert choice.choose(FakeLibrary("avx512", "avx2"), "auto") == winner
    assert json.loads((home / "kernel-timing.json").read_text())["version"] == 1


def test_the_widest_timed_instruction_set_needs_no_timing(monkeypatch):
    monkeypatch.setattr(self_test, "check", lambda *_: None)
    monkeypatch.setattr(self_test, "time_product", None)
    assert choice.choose(FakeLibrary("avx2", "avxvnni", "avx512"), "auto") == "avx512"
    assert choice.choose(FakeLibrary("avx2", "avxvnni"), "auto") == "avxvnni"


def test_an_instruction_set_that_fails_its_self_test_is_passed_over(home, monkeypatch):
    def check(_, isa):
        if isa != "avx2":
            raise KernelsUnavailableError(f"{isa} failed")

    monkeypatch.setattr(self_test, "check", check)
    monkeypatch.setattr(self_test, "time_product", lambda _, isa: {"avx512": 1, "avx2": 2, None: 3}[isa])
    assert choice.choose(FakeLibrary("avx512", "avx2"), "auto") == "avx2"
    with pytest.raises(KernelsUnavailableError, match="neon failed"):
        choice.choose(FakeLibrary("neon"), "auto")


def test_the_kernels_step_aside_when_stock_is_faster_or_the_cpu_has_none(home, monkeypatch):
    monkeypatch.setattr(self_test, "check", lambda *_: None)
    monkeypatch.setattr(self_test, "time_product", lambda _, isa: 2 if isa else 1)
    with pytest.raises(KernelsUnavailableError, match="own were faster"):
        choice.choose(FakeLibrary("neon"), "auto")
    with pytest.raises(KernelsUnavailableError, match="none of their instruction sets"):
        choice.choose(FakeLibrary(), "auto")


def test_without_the_kernels_it_runs_on_stock_and_says_why(tiny, fresh_choice, monkeypatch):
    monkeypatch.setattr(library.kernels, "__path__", [])
    with localspec.load(tiny, gpu_layers=0) as model:
        assert model.chat("hi", max_tokens=3).usage.completion_tokens == 3
        assert model.info.kernel is None
        assert "were not built" in model.info.rounding_caveat
    with pytest.raises(localspec.InvalidInputError, match="avx2 kernels cannot run: they were not built"):
        localspec.load(tiny, kernel="avx2")


def test_a_named_kernel_that_cannot_run_is_an_error(tiny):
    foreign = "avx2" if NATIVE == "neon" else "neon"
    with pytest.raises(localspec.InvalidInputError, match=f"has no {foreign}"):
        localspec.load(tiny, kernel=foreign)


def test_ggml_reading_a_cache_in_our_layout_is_a_failure_not_garbage():
    with Graph(ggml) as graph, closing(Session(placement.kernel_library(), NATIVE, 1)) as session:
        keys, values = (graph.cache(np.ones((16, 1, 64)), np.arange(16), 16) for _ in range(2))
        queries = graph.floats(np.ones((1, 1, 64)))
        mask = graph.floats(np.zeros((1, 16)), "f16")
        graph.run(ggml.flash_attn_ext(graph.context, queries, keys, values, mask, 1, 0, 0), (64,), session)
        assert not session.take_failure()
        graph.run(ggml.mul_mat(graph.context, keys, queries), (16,), session)
        assert "uses its cache" in session.take_failure()
