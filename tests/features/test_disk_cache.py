import os
import stat
import subprocess
import sys
import time

import numpy as np
import pytest

from localspec.api.saved_sequences import SavedSequences
from localspec.contracts.saving import SavedSequence
from localspec.data.messages import as_messages
from tests.features.test_lora import write_lora
from tests.support import tiny_heads
from tests.support.contexts import needs_kernels
from tests.support.engines import logprobs
from tests.support.fakes import Client, run
from tests.support.tiny_models import EOS, write_model
from tests.support.tiny_vision import picture, write_vision_model

pytestmark = pytest.mark.usefixtures("home")

PLAIN = {"temperature": 0, "max_tokens": 12, "draft_tokens": 0, "logprobs": 0}


def tokens(seed, count):
    return tuple(np.random.default_rng(seed).integers(3, 259, count).tolist())


SYSTEM = tokens(0, 400)


def stored(home):
    return sorted((home / "kv-cache").glob("*"))


@pytest.fixture(scope="module", params=["llama", "gemma3", "lfm2", "mamba", "qwen35"])
def any_model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    if request.param == "qwen35":
        return tiny_heads.target("qwen35", strength=4).write(path, "f32")
    return write_model(path, request.param, weights="f32")


def assert_same(engine, reply, expected):
    assert reply.tokens == expected.tokens
    if engine.frozen_planner:
        np.testing.assert_allclose(logprobs(reply), logprobs(expected), atol=0.02)
    else:
        assert logprobs(reply) == logprobs(expected)


@pytest.mark.parametrize("options", [{}, {"kernel": "off"}, {"cache_type": "q8_0"}], ids=str)
def test_a_prompt_survives_a_restart_with_the_same_reply(engine_for, any_model, options):
    expected = run(engine_for(any_model, **options), SYSTEM, **PLAIN)
    first = run(engine := engine_for(any_model, disk_cache=1, **options), SYSTEM, **PLAIN)
    second = run(engine_for(any_model, disk_cache=1, parallel=2, **options), SYSTEM, **PLAIN)
    if options.get("kernel"):  # llama.cpp lays out a lone sequence and several alike only if it can branch
        second = run(engine_for(any_model, disk_cache=1, **options), SYSTEM, **PLAIN)
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, len(SYSTEM) - 16)
    assert_same(engine, first, expected)
    assert_same(engine, second, expected)


def test_a_system_prompt_serves_another_question(engine_for, any_model):
    run(engine_for(any_model, disk_cache=1), (*SYSTEM, EOS, *tokens(1, 100)), **PLAIN)
    prompt = (*SYSTEM, EOS, *tokens(2, 50))
    reply = run(engine := engine_for(any_model, disk_cache=1), prompt, **PLAIN)
    assert reply.usage.cached_tokens == len(SYSTEM) + 1
    assert_same(engine, reply, run(engine_for(any_model), prompt, **PLAIN))


def test_a_model_that_cannot_rewind_learns_where_prompts_part(engine_for, tmp_path):
    path = write_model(tmp_path / "model.gguf", "gemma3")
    prompts = [SYSTEM + tokens(seed, 100) for seed in (1, 2, 3)]
    assert [run(engine_for(path, disk_cache=1), each, **PLAIN).usage.cached_tokens for each in prompts] == [0, 0, 400]


@needs_kernels
def test_scattered_cells_are_saved_and_restored_beside_running_requests(engine_for, tiny):
    def scatter(client):
        """Later tokens then take earlier cells."""
        short = client.submit(tokens(5, 200), **PLAIN | {"max_tokens": 6})
        running = client.submit(tokens(6, 20), **PLAIN | {"max_tokens": 120})
        while not short.is_finished:
            client.step()
        return running

    alone = engine_for(tiny)
    for expected_cached in 0, len(SYSTEM) - 16:
        client = Client(engine_for(tiny, disk_cache=1, parallel=3, ctx_size=640))
        running = scatter(client)
        request = client.submit(SYSTEM, **PLAIN)
        client.step()
        client.engine.scheduler.prompt_cache.clear_idle()
        assert client.reply(request).usage.cached_tokens == expected_cached
        assert logprobs(client.reply(request)) == logprobs(run(alone, SYSTEM, **PLAIN))
        assert logprobs(client.reply(running)) == logprobs(run(alone, tokens(6, 20), **PLAIN | {"max_tokens": 120}))


@needs_kernels
def test_drafts_go_on_from_a_restored_prompt(engine_for, tiny, tiny_draft):
    expected = run(engine_for(tiny, disk_cache=1), SYSTEM, **PLAIN | {"max_tokens": 60})
    engine = engine_for(tiny, draft=tiny_draft, disk_cache=1)
    reply = run(engine, SYSTEM, temperature=0, max_tokens=60, draft_tokens=4)
    assert reply.usage.cached_tokens
    assert 0 < reply.timings.accepted < reply.timings.drafted
    assert reply.tokens == expected.tokens


@needs_kernels
@pytest.mark.parametrize("architecture", ["llama", "qwen2vl"])
def test_only_the_same_image_is_restored(engine_for, tmp_path, architecture):
    path = write_vision_model(tmp_path / "model.gguf", architecture)

    def ask(seed, **options):
        message = {"role": "user", "content": "Tell me. " * 20, "images": [picture(seed, (128, 96))]}
        return run(engine_for(path, **options), as_messages([message]), **PLAIN)

    first = ask(1, disk_cache=1)
    again = ask(1, disk_cache=1)
    assert again.usage.cached_tokens == first.usage.prompt_tokens - 16
    assert logprobs(again) == logprobs(first)
    assert logprobs(ask(2, disk_cache=1)) == logprobs(ask(2)) != logprobs(first)


def test_other_weights_or_settings_miss(engine_for, tmp_path):
    path = write_model(tmp_path / "model.gguf")
    lora = write_lora(tmp_path / "lora.gguf")

    def cached(**options):
        return run(engine_for(path, disk_cache=1, **options), SYSTEM, **PLAIN).usage.cached_tokens

    settings = [{}, {"cache_type": "q8_0"}, {"lora": lora}, {"lora": [(lora, 0.5)]}]
    assert [cached(**each) for each in settings] == [0] * 4
    assert all(cached(**each, ctx_size=900) for each in settings)
    before = path.stat()
    write_model(tmp_path / "other.gguf", seed=1).replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached() == 0


def test_nothing_is_stored_unless_asked_nor_for_short_prompts(engine_for, tiny, home):
    run(engine_for(tiny), SYSTEM, **PLAIN)
    run(engine_for(tiny, disk_cache=1), SYSTEM[:200], **PLAIN)
    assert not (home / "kv-cache").exists()


def test_a_growing_conversation_is_not_saved_on_every_turn(engine_for, tiny, home):
    engine = engine_for(tiny, disk_cache=1, ctx_size=2048)
    text = tokens(1, 2000)
    for length in range(300, 2000, 50):
        run(engine, text[:length], **PLAIN | {"max_tokens": 1})
    assert 3 < len(stored(home)) < 8


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_entries_are_private(engine_for, tiny, home):
    run(engine_for(tiny, disk_cache=1), SYSTEM, **PLAIN)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home / "kv-cache", *stored(home))] == [0o700, 0o600]


def test_a_damaged_entry_is_a_miss_and_is_replaced(engine_for, tiny, home):
    expected = run(engine_for(tiny, disk_cache=1), SYSTEM, **PLAIN)
    (path,) = stored(home)
    whole = path.read_bytes()
    start_of_state = whole.index(b"\n", 20) + 1
    places = [0, 14, 30, start_of_state - 5, start_of_state + 9, len(whole) // 2, len(whole) - 9, len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    engine = engine_for(tiny, disk_cache=1)
    for damaged in *flipped, b"", whole[:100], whole[:-1], whole + b"x", whole[:15] + b"[" * 10**5, whole[:15] + b"7\n":
        engine.scheduler.prompt_cache.clear_idle()
        path.write_bytes(damaged)
        reply = run(engine, SYSTEM, **PLAIN)
        assert (reply.usage.cached_tokens, reply.tokens) == (0, expected.tokens)
        assert path.stat().st_size > len(whole) - 100


def entry(first_token, size=1000):
    return SavedSequence([first_token], [], bytearray(size), bytearray())


def test_the_least_recently_used_of_any_model_go_first(home, caplog):
    ours, theirs = SavedSequences("ours", 3500), SavedSequences("theirs", 3500)
    for age, (store, token) in enumerate([(ours, 3), (theirs, 2), (ours, 1)]):
        store.write(entry(token))
        (name,) = [name for name, cells in store.entries().items() if cells == [token]]
        os.utime(home / "kv-cache" / name, (time.time() - 10 * (age + 1),) * 2)
    assert ours.read(name) == entry(1)
    ours.write(entry(4))
    assert (sorted(ours.entries().values()), theirs.entries()) == ([[1], [3], [4]], {})
    ours.write(entry(5, 4000))
    assert len(ours.entries()) == 3
    assert "more than --disk-cache allows" in caplog.text


def test_what_is_a_month_old_or_a_killed_writers_is_removed(home):
    SavedSequences("ours", 10**6).write(entry(1))
    (home / "kv-cache/.a.partial").touch()
    for path in stored(home):
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    SavedSequences("ours", 10**6)
    assert stored(home) == []


def test_a_folder_that_cannot_be_written_costs_only_a_notice(engine_for, tiny, home, caplog):
    home.mkdir(exist_ok=True)
    (home / "kv-cache").touch()
    assert run(engine_for(tiny, disk_cache=1), SYSTEM, **PLAIN).tokens
    assert "The disk cache cannot be written" in caplog.text


def test_an_entry_outlives_a_process_that_dies_at_its_first_token(engine_for, tiny):
    program = f"""
import os, localspec
model = localspec.load({str(tiny)!r}, draft=None, threads=1, gpu_layers=0, ctx_size=1024, disk_cache=1)
next(model.stream("x" * 500))
os._exit(9)"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    assert run(engine_for(tiny, disk_cache=1), as_messages("x" * 500), **PLAIN).usage.cached_tokens > 490
