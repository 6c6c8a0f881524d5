import json
from contextlib import closing

import numpy as np
import pytest

import localspec
from localspec.backend import placement
from localspec.backend.native import ggml
from localspec.kernels import choice, library, self_test
from localspec.kernels.graph import Graph
from localspec.kernels.library import KernelsUnavailableError, Library, Session, built_library
from tests.support.contexts import needs_kernels

pytestmark = needs_kernels


@pytest.fixture
def fresh_choice():
    caches = placement.kernel_library, placement._instruction_set
    yield [cache.cache_clear() for cache in caches]
    for cache in caches:
        cache.cache_clear()


def test_the_self_test_passes(session):
    assert self_test.check(session.library, session.isa) is None


@pytest.mark.parametrize("swapped", [(2, 3), (9, 14)], ids=["operations", "types"])
def test_the_self_test_notices_wrong_ids(swapped):
    wrong, (first, second) = Library(built_library(), ggml), swapped
    wrong.ids[first], wrong.ids[second] = wrong.ids[second], wrong.ids[first]
    with pytest.raises(KernelsUnavailableError):
        self_test.check(wrong, "avx2")


def test_an_untimed_instruction_set_must_win_a_timing_which_is_kept(emulated_library, home, monkeypatch):
    assert self_test.time_product(emulated_library, "avx512") > 0
    for times, winner in ({"avx512": 1, "avx2": 2, None: 3}, "avx512"), ({"avx512": 4, "avx2": 2, None: 3}, "avx2"):
        monkeypatch.setattr(self_test, "time_product", lambda _, isa, times=times: times[isa])
        assert choice.choose(emulated_library, "auto") == winner
        monkeypatch.setattr(self_test, "time_product", None)
        assert choice.choose(emulated_library, "auto") == winner
        assert json.loads((home / "kernel-timing.json").read_text())["version"] == 1
        (home / "kernel-timing.json").write_text("{damaged")


def test_without_the_kernels_it_runs_on_stock_and_says_why(tiny, fresh_choice, monkeypatch):
    monkeypatch.setattr(library.kernels, "__path__", [])
    with localspec.load(tiny, gpu_layers=0) as model:
        assert model.chat("hi", max_tokens=3).usage.completion_tokens == 3
        assert model.info.kernel is None
        assert "were not built" in model.info.rounding_caveat
    with pytest.raises(localspec.InvalidInputError, match="avx2 kernels cannot run: they were not built"):
        localspec.load(tiny, kernel="avx2")


def test_a_named_kernel_that_cannot_run_is_an_error(tiny):
    with pytest.raises(localspec.InvalidInputError, match="has no neon"):
        localspec.load(tiny, kernel="neon")


def test_ggml_reading_a_cache_in_our_layout_is_a_failure_not_garbage():
    with Graph(ggml) as graph, closing(Session(placement.kernel_library(), "avx2", 1)) as session:
        keys, values = (graph.cache(np.ones((16, 1, 64)), np.arange(16), 16) for _ in range(2))
        queries, mask = graph.floats(np.ones((1, 1, 64))), graph.floats(np.zeros((1, 16)), "f16")
        graph.run(ggml.flash_attn_ext(graph.context, queries, keys, values, mask, 1, 0, 0), (64,), session)
        assert not session.failure()
        graph.run(ggml.mul_mat(graph.context, keys, queries), (16,), session)
        assert "uses its cache" in session.failure()
