"""The prior, as the command and idle time work it out and as the store keeps it."""

import errno
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest

import localspec
from localspec.api.loading import load_model
from localspec.api.model import Model
from localspec.api.priming import Primer
from localspec.backend.header import read_header
from localspec.contracts.backend import Chunk
from localspec.data.options import LoadOptions
from localspec.data.request import Request, Settings
from localspec.drafters.prior import PREFIX
from localspec.hub import priors
from localspec.system import files
from tests.support import processes
from tests.support.contexts import all_logits, needs_kernels, open_context
from tests.support.tiny_models import write_model

ENTRY_BYTES = 96
BATTERY = psutil.sensors_battery()
on_mains = pytest.mark.skipif(bool(BATTERY and BATTERY.power_plugged is False), reason="nothing is primed on battery")


def stored_entries(model):
    return len(priors.read(priors.path_of(read_header(model)))) // ENTRY_BYTES


@pytest.fixture
def plugged_in(monkeypatch):
    battery = SimpleNamespace(power_plugged=True)
    monkeypatch.setattr(psutil, "sensors_battery", lambda: battery)
    return battery


@pytest.mark.parametrize("kernel", ["auto", "off"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_an_entry_is_the_targets_own_distribution_and_the_cache_is_untouched(home, tmp_path, architecture, kernel):
    path = write_model(tmp_path / "m.gguf", architecture, weights="f32")
    text = list(range(10, 50))
    with open_context(path, kernel, sequences=3) as context:
        context.forward([Chunk(1, text, 1, [5, 6, 7], [-1, -1, -1])])
        context.commit(1, [2])
        primer = Primer(context)
        assert primer.room == 10
        for _ in range(3):
            primer.fill(25)
        assert primer.prior.filled == stored_entries(path) == 25
        after = context.forward([Chunk(1, [8], 1)])[0].logits[0].copy()
        assert np.allclose(after, all_logits(context, [*text, 7, 8], 8)[-1], atol=0.05)
        for token in 0, 9, 10, 24:
            logits = all_logits(context, [*context.weights.vocabulary.tokenize(PREFIX), token], 1)[-1]
            expected = np.exp(logits) / np.exp(logits).sum()
            successors = primer.prior.successors(token)
            assert logits.argmax() in successors
            assert np.allclose(list(successors.values()), expected[list(successors)], rtol=0.05, atol=1e-4)


def test_a_full_cache_is_not_primed_in(home, tiny):
    with open_context(tiny, size=256) as context:
        all_logits(context, [5] * 254, 32)
        primer = Primer(context)
        primer.fill(100)
        assert primer.prior.filled == 0
        assert context.used_cells() == 254


@needs_kernels
def test_the_command_resumes_and_then_a_first_reply_has_more_accepted_drafts(home, smol_135m):
    def first_reply():
        with localspec.load(smol_135m, draft=None, gpu_layers=0, temperature=0, max_tokens=80) as model:
            with model._shared.in_use() as engine:
                engine.planner.target = engine.planner.target.frozen(engine.planner.target.seconds(1, 0))
            return model.chat("Why do cats purr?")

    before = first_reply()
    for entries in 100, 3000:
        result = processes.localspec("prime", smol_135m, "--entries", entries)
        assert result.stdout.startswith(f"{entries:,} of 49,152 tokens are primed")
    after = first_reply()
    assert after.text == before.text
    assert after.timings.accepted > before.timings.accepted


def test_a_recurrent_model_is_refused_with_the_reason(home, tmp_path):
    result = processes.localspec("prime", write_model(tmp_path / "m.gguf", "mamba"))
    assert result.returncode == 1
    assert "has recurrent layers" in result.stderr


@pytest.mark.parametrize(
    ("damage", "entries"),
    [
        (lambda raw: raw, 9),
        (lambda raw: raw[:-1], 8),
        (lambda raw: raw.replace(b"prior 1", b"prior 2"), 0),
        (lambda raw: raw[:-ENTRY_BYTES] + b"\x7f" * ENTRY_BYTES, 0),
        (lambda raw: raw[:-2] + b"\xff\xff", 0),
        (lambda raw: raw + bytes(ENTRY_BYTES * 1000), 0),
        (lambda _: b"", 0),
    ],
)
def test_a_damaged_file_gives_its_whole_entries_or_none(home, tiny, damage, entries):
    with open_context(tiny) as context:
        primer = Primer(context)
        primer.fill(9)
        primer.path.write_bytes(damage(primer.path.read_bytes()))
        assert Primer(context).prior.filled == entries


def test_a_longer_file_from_another_process_is_kept_and_taken_up(home, tiny):
    with open_context(tiny) as context:
        behind = Primer(context)
        Primer(context).fill(9)
        behind.fill(2)
        assert behind.prior.filled == stored_entries(tiny) == 9


def test_idle_priming_waits_for_quiet_and_for_mains_power(home, tiny, plugged_in):
    clock = SimpleNamespace(now=0)
    with open_context(tiny) as context:
        primer = Primer(context, 60, lambda: clock.now)
        filled = []
        for clock.now, plugged_in.power_plugged in (59, True), (60, False), (119, True), (120, True):
            primer.fill_if_idle()
            filled.append(primer.prior.filled)
        assert filled == [0, 0, 0, 9]
        primer.note_use()
        assert primer.seconds_until_idle() == 60


def test_a_full_disk_stops_idle_priming_and_nothing_else(home, tiny, plugged_in, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "flush", full)
    with ExitStack() as resources:
        engine = load_model(LoadOptions(model=tiny, draft=None), resources).engine
        primer = Primer(engine.target, 1, iter(range(0, 10**6, 5)).__next__)
        while primer.seconds_until_idle() is not None:
            primer.fill_if_idle()
        assert "Priming has stopped" in caplog.text
        assert list((home / "priors").iterdir()) == []
        assert len(engine.run(Request("a", Settings(max_tokens=5))).tokens) == 5


def test_a_chat_primes_between_turns(home, tiny, plugged_in):
    with Model(LoadOptions(model=tiny, draft=None, prime_after=1), Settings(temperature=0, max_tokens=30)) as model:
        first = model.chat("Hello")
        processes.wait_until(lambda: stored_entries(tiny))
        second = model.chat("Hello")
    assert second.text == first.text
    assert second.usage.cached_tokens == second.usage.prompt_tokens - 1


@on_mains
def test_a_server_primes_between_requests(home, tiny):
    body = {"prompt": "Hello", "max_tokens": 30, "temperature": 0}
    with processes.serving(tiny, "--draft", "none", "--prime-after", 1) as server:
        first = httpx.post(f"{server.url}/v1/completions", json=body, timeout=processes.DEADLINE).json()
        processes.wait_until(lambda: stored_entries(tiny))
        second = httpx.post(f"{server.url}/v1/completions", json=body, timeout=processes.DEADLINE).json()
    assert second["choices"] == first["choices"]
