import json
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from localspec.api.loading import load_model
from localspec.contracts.backend import ChunkResult
from localspec.data.messages import as_messages
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from localspec.measure.audit import audit
from localspec.measure.prompts import Prompt, built_in
from localspec.measure.sampling_test import SamplingTest
from localspec.speculation import accept
from localspec.speculation.sampling import Distribution
from localspec.speculation.tree import Candidate
from localspec.speculation.verify import VerifiedToken
from tests.support.contexts import needs_kernels
from tests.support.fakes import FakeBackend, fake_engine, hashed_logits
from tests.support.processes import localspec

PROMPTS = [Prompt("letters", as_messages(text)) for text in ("abc", "gfe")]
SHORT = [Prompt("short", as_messages(f"Prompt {number}")) for number in range(3)]


@pytest.fixture(scope="module")
def engine(tiny, tiny_draft):
    with ExitStack() as resources:
        yield load_model(LoadOptions(model=tiny, draft=tiny_draft, gpu_layers=0, threads=1), resources)[0]


def passes(engine, rule):
    return [audit(engine, Settings(accept=rule, seed=seed), SHORT, 1000, True).data["lossless"] for seed in range(10)]


@needs_kernels
@pytest.mark.parametrize("rule", ["exact", "rejection"])
def test_lossless_rules_pass(engine, rule):
    assert all(passes(engine, rule))


@pytest.mark.parametrize("rule", ["top-k:3", "lenience:0.5"])
def test_lossy_rules_are_caught(engine, rule):
    assert sum(passes(engine, rule)) <= 1


@needs_kernels
def test_a_wrong_residual_is_caught(engine, monkeypatch):
    monkeypatch.setattr(accept, "residual", lambda target, _: target)
    assert sum(passes(engine, "rejection")) <= 1


def test_the_statistical_test_keeps_to_its_false_alarm_rate():
    rng = np.random.default_rng(0)
    peaks = []
    for _ in range(200):
        test = SamplingTest()
        for _ in range(60):
            target, draft = (Distribution(np.arange(4), rng.dirichlet(np.ones(4))) for _ in range(2))
            token = rng.choice(4, p=target.probabilities)
            test(VerifiedToken(token, 0, Candidate(0, "draft", "any", 0.5, draft), None, target))
        peaks.append(np.exp(max(test.log_evidence)))
    assert 0 < np.mean(np.array(peaks) >= 5) <= 1 / 5  # the same bound, at a level that so few audits can show


class Rounding(FakeBackend):
    def forward(self, chunks):
        noise = 0.3 * np.sin(np.arange(8) * chunks[0].width)
        return [ChunkResult(rows + noise if len(rows) else rows) for rows, _ in super().forward(chunks)]


class BadRewind(FakeBackend):
    def commit(self, sequence, path):
        super().commit(sequence, path)
        if path:
            self.cached(sequence)[-1] ^= 1


@pytest.mark.parametrize(
    ("backend", "rule", "is_identical", "outcome", "is_lossless"),
    [
        (Rounding, "exact", False, "rounding", True),
        (Rounding, "exact", True, "rounding", False),
        (Rounding, "top-k:2", False, "lossy", False),
        (BadRewind, "exact", False, "faulty", False),
    ],
)
def test_rounding_is_told_from_a_lossy_rule_and_from_a_fault(backend, rule, is_identical, outcome, is_lossless):
    engine = fake_engine(backend(), FakeBackend(lambda cache: hashed_logits(cache) + hashed_logits(cache, 1)))
    engine.tokenizer.pieces = [b"x"] * 8
    data = audit(engine, Settings(accept=rule, temperature=0), PROMPTS, 0, is_identical).data
    assert ({each["outcome"] for each in data["comparisons"]}, data["lossless"]) == ({outcome}, is_lossless)


def test_real_rounding_on_stock_kernels_passes_where_a_lossy_rule_does_not(smol_135m):
    with ExitStack() as resources:
        options = LoadOptions(model=smol_135m, draft=smol_135m, kernel="off", gpu_layers=0, ctx_size=512)
        engine = replace(load_model(options, resources)[0], frozen_planner=None)
        for rule, is_lossless in ("exact", True), ("top-k:40", False):
            assert (
                audit(engine, Settings(accept=rule, max_tokens=40), built_in(1)[:3], 1, False).data["lossless"]
                == is_lossless
            )


@needs_kernels
def test_the_command_exits_with_3_and_shows_the_margin(tiny, tiny_draft, tmp_path):
    command = "audit", tiny, "--draft", tiny_draft, "--gpu-layers", 0, "--samples", 100
    good = localspec(*command, "--json", "--report", tmp_path / "audit.html")
    assert (good.returncode, json.loads(good.stdout)["sampling"]["false_alarm_rate"]) == (0, 0.001)
    assert (tmp_path / "audit.html").read_text(encoding="utf-8").count("<img") == 2
    bad = localspec(*command, "--accept", "top-k:3")
    assert (bad.returncode, "logit margin" in bad.stdout, "NOT LOSSLESS" in bad.stdout) == (3, True, True)
