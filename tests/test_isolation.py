"""One caller's trouble stays its own, in a program that uses the Python API."""

import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import localspec
from localspec.backend import context, trial
from localspec.backend.header import read_header
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from tests.support.engines import draft_model_of, engine_of
from tests.support.processes import DEADLINE
from tests.support.tiny_models import write_model

on_posix = pytest.mark.skipif(os.name != "posix", reason="it forks or sends signals")
OPTIONS = {"gpu_layers": 0, "temperature": 0, "max_tokens": 40}

FORKING = """
import os, sys, localspec
model = localspec.load(sys.argv[1], threads=2, gpu_layers=0, temperature=0, max_tokens=9)
before = model.chat("hi").text
if not os.fork():
    for use in lambda: model.chat("hi"), lambda: model.count_tokens("hi"), lambda: localspec.load(sys.argv[1]):
        try:
            use()
        except localspec.LocalspecError as error:
            print("a fork" in str(error), flush=True)
    model.close()
    sys.exit()
print(os.wait()[1], model.chat("hi").text == before)
"""


@on_posix
def test_a_forked_child_is_told_why_it_cannot_go_on_and_the_parent_can(tiny):
    result = subprocess.run([sys.executable, "-c", FORKING, tiny], capture_output=True, text=True, timeout=DEADLINE)
    assert result.stdout.split() == ["True", "True", "True", "0", "True"]


@on_posix
def test_ctrl_c_in_a_shared_step_ends_only_the_main_threads_call(tiny, monkeypatch):
    with localspec.load(tiny, parallel=2, **OPTIONS) as model:
        solo = model.chat("other").text
        target = engine_of(model).target
        forward = target.forward

        def interrupted(chunks):
            if len(chunks) == 2:
                signal.raise_signal(signal.SIGINT)
            return forward(chunks)

        monkeypatch.setattr(target, "forward", interrupted)
        other = model.stream("other")
        with pytest.raises(KeyboardInterrupt):
            model.chat("main")
        with ThreadPoolExecutor() as pool:
            assert pool.submit(list, other).result()[-1].reply.text == solo


def test_a_slow_preparation_holds_up_no_other_thread(tiny, monkeypatch):
    with localspec.load(tiny, parallel=2, **OPTIONS) as model, ThreadPoolExecutor() as pool:
        prompter = engine_of(model).prompter
        prepare = prompter.prepare
        begun = threading.Event()
        other_is_done = threading.Event()

        def slow(request):
            if request.prompt == "slow":
                begun.set()
                assert other_is_done.wait(DEADLINE)
            return prepare(request)

        monkeypatch.setattr(prompter, "prepare", slow)
        waiting = pool.submit(model.complete, "slow")
        begun.wait()
        model.complete("quick")
        other_is_done.set()
        assert waiting.result().usage.completion_tokens == 40


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_seed_on_stock_kernels_costs_other_conversations_nothing(smol_135m, temperature):
    options = LoadOptions(model=smol_135m, draft=None, kernel="off", gpu_layers=0, parallel=2, spare_sequences=2)
    with localspec.Model(options, Settings(temperature=temperature, max_tokens=40)) as model:
        seeded = model.complete("Once upon a time", seed=1)
        conversation = "Tell me of the sea, and of all that lives in it. " * 8
        first = model.complete(conversation, max_tokens=1)
        again = model.complete("Once upon a time", seed=1)
        assert model.complete(conversation, max_tokens=1).usage.cached_tokens == first.usage.prompt_tokens - 1
        # A greedy request gains nothing from running alone, so it uses the cache like any other.
        assert again.text == seeded.text if temperature else again.usage.cached_tokens > 0


def test_a_draft_model_that_fails_to_run_costs_one_notice(tiny, tiny_draft, monkeypatch, caplog):
    with localspec.load(tiny, draft=tiny_draft, **OPTIONS) as model, caplog.at_level(logging.WARNING):
        plain = model.chat("hi", draft_tokens=0).text
        failing = draft_model_of(engine_of(model)).cache.handle
        decode = context.llama.llama_decode
        monkeypatch.setattr(context.llama, "llama_decode", lambda at, batch: -2 if at == failing else decode(at, batch))
        assert [model.chat("hi", draft_tokens=4, lookup_history=False).text for _ in range(2)] == [plain, plain]
    assert caplog.text.count("Drafting by the draft model failed") == 1


def with_a_trial_that(code, monkeypatch):
    """The child runs `code` as it begins to load."""
    start = "import sys; sys.path[:] = sys.argv[3:]; import os, signal; from localspec.backend import trial; "
    load = f"load = trial.Weights; trial.Weights = lambda *a, **k: ({code}, load(*a, **k))[1]; "
    monkeypatch.setattr(trial, "_CHILD", f"{start}{load}trial._run(*sys.argv[1:3])")


@on_posix
def test_a_killed_trial_blames_the_memory_and_not_the_file(tiny, home, monkeypatch):
    with_a_trial_that("os.kill(os.getpid(), signal.SIGKILL)", monkeypatch)
    with pytest.raises(localspec.ModelError, match="out of memory") as raised:
        trial.check(read_header(tiny))
    assert "damaged" not in str(raised.value)


@on_posix
def test_a_stuck_trial_is_given_up_and_the_model_runs(tiny, home, monkeypatch, caplog):
    with_a_trial_that("os.kill(os.getpid(), signal.SIGSTOP)", monkeypatch)
    monkeypatch.setattr(trial, "_MIN_SECONDS", 3)
    with localspec.load(tiny, draft=None, **OPTIONS) as model:
        assert model.chat("hi").usage.completion_tokens == 40
    assert "given up" in caplog.text


def test_a_file_is_tried_with_each_cache_type_and_a_crash_blames_the_type(tmp_path, home, monkeypatch):
    path = write_model(tmp_path / "m.gguf")
    with_a_trial_that("sys.argv[2] == 'q8_0' and os.abort()", monkeypatch)
    localspec.load(path, draft=None).close()
    with pytest.raises(localspec.ModelError, match=r"with a q8_0 cache .* Use --cache-type f16"):
        localspec.load(path, draft=None, cache_type="q8_0")
