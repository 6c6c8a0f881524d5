"""The server, while its engine, its files and its machine let it down."""

import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from localspec.server.ipc import Activity
from localspec.server.progress import MAX_SILENCE_SECONDS, Watchdog
from tests.server.test_lifecycle import ask, body, engine_of, is_gone, streaming
from tests.support.processes import DEADLINE, serving, wait_until
from tests.support.tiny_models import TEMPLATE, write_model

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
on_posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no such signal, and locks a mapped file")


def post(server, **fields):
    return httpx.post(f"{server.url}/v1/chat/completions", json=body(**{"max_tokens": 10, **fields}), timeout=DEADLINE)


def health(server):
    return httpx.get(f"{server.url}/health", timeout=DEADLINE)


def wait_until_healthy(server):
    wait_until(lambda: health(server).status_code == 200)


LESS_SILENCE = "from localspec.server import progress; progress.MAX_SILENCE_SECONDS = 10"
LESS_TIME_TO_PREPARE = """
from localspec.server.progress import Watchdog
note = Watchdog.note_activities
def impatiently(watchdog, activities):
    shortened = {name: each._replace(patience=2) for name, each in activities.items() if "preparing" in name}
    note(watchdog, {**activities, **shortened})
Watchdog.note_activities = impatiently
"""


@on_posix
def test_a_stopped_engine_fails_the_health_check_and_is_replaced(tiny):
    with serving(tiny, prelude=LESS_SILENCE) as server:
        expected = ask(server)
        stopped = engine_of(server)
        stopped.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            checking = pool.submit(health, server)
            answer = post(server, prediction={"type": "content", "content": "more than a pipe holds " * 100_000})
        assert (answer.status_code, "no sign of life" in answer.text) == (503, True)
        assert (checking.result().status_code, "has not answered" in checking.result().text) == (503, True)
        wait_until_healthy(server)
        assert ask(server) == expected
        assert is_gone(stopped)


@on_linux
def test_a_signal_that_another_thread_catches_still_ends_the_server(tiny):
    with serving(tiny) as server:
        ask(server)
        process = psutil.Process(server.pid)
        wait_until(lambda: not [each for each in process.net_connections("tcp") if each.status != psutil.CONN_LISTEN])
        wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
        # Linux offers a signal first to the thread whose id it was sent to.
        os.kill(next(thread.id for thread in process.threads() if thread.id != server.pid), signal.SIGTERM)
        assert server.wait(DEADLINE) == 0


@on_linux
def test_an_engine_whose_listener_runs_out_of_memory_is_replaced(tiny):
    with serving(tiny) as server:
        expected = ask(server)
        engine = engine_of(server)
        limit = engine.memory_info().data + 4 * 2**20
        engine.rlimit(psutil.RLIMIT_DATA, (limit, limit))
        answer = post(server, prediction={"type": "content", "content": "a" * 15_000_000 + "🦜"})
        assert (answer.status_code, "memory" in answer.text) == (503, True)
        wait_until_healthy(server)
        assert ask(server) == expected


@on_linux
def test_a_thread_that_cannot_start_blames_the_memory(tiny):
    with serving(tiny) as server:
        ask(server)
        engine = engine_of(server)
        limit = engine.memory_info().data + 4 * 2**20
        engine.rlimit(psutil.RLIMIT_DATA, (limit, limit))
        answer = post(server, grammar='root ::= "a"')
        assert (answer.status_code, "out of memory or threads" in answer.text) == (503, True)


def ticks_until_given_up(activities_at, limit=1000):
    watchdog = Watchdog()
    for tick in range(1, limit):
        if complaint := watchdog.tick(1):
            return tick, complaint
        if (activities := activities_at(tick)) is not None:
            watchdog.note_message()
            watchdog.note_activities(activities)
    return None


def test_the_watchdog_tells_slow_work_from_a_hang():
    assert ticks_until_given_up(lambda tick: {"a step": Activity(tick // 200, 300)}) is None
    assert ticks_until_given_up(lambda tick: {f"preparing request {tick // 50}": Activity(None, 60)}) is None
    assert ticks_until_given_up(lambda _: None)[0] == MAX_SILENCE_SECONDS + 1 < 60
    stuck = ticks_until_given_up(lambda tick: {"a step": Activity(tick, 45), "loading": Activity(None, 100)})
    assert stuck == (102, "The engine was stuck in loading for 100 s.")


@pytest.fixture(scope="module")
def slow_template(tmp_path_factory):
    """A model whose template takes hours over the message "slow"."""
    slow = "{% for _ in range(99999 if messages[0].content == 'slow' else 0) %}{% for _ in range(99999) %}"
    template = slow + "{% endfor %}{% endfor %}" + TEMPLATE
    return write_model(tmp_path_factory.mktemp("slow") / "m.gguf", template=template)


@pytest.mark.parametrize(("count", "fields"), [(1, {}), (4, {"grammar": 'root ::= "a"'})], ids=["one", "grammars"])
def test_a_reply_goes_on_while_other_requests_are_being_prepared(slow_template, count, fields):
    with ThreadPoolExecutor(count) as pool, serving(slow_template, "--threads", 1) as server:
        expected = ask(server, max_tokens=30)
        preparing = [pool.submit(post, server, text="slow", **fields) for _ in range(count)]
        wait_until(lambda: f"requests_processing {count}" in httpx.get(f"{server.url}/metrics").text)
        assert ask(server, max_tokens=30) == expected
        assert health(server).status_code == 200
        assert not any(each.done() for each in preparing)


PARSING_WAITS = """
import os, time
from localspec.system import files
decode = files.decode
def slowly(data, name):
    if len(data) > 10**6:
        open({sign!r}, "w").close()
        while os.path.exists({sign!r}):
            time.sleep(0.05)
    return decode(data, name)
files.decode = slowly
"""


def test_a_reply_goes_on_while_a_large_body_is_being_parsed(tiny, tmp_path):
    sign = tmp_path / "parsing"
    with serving(tiny, prelude=PARSING_WAITS.format(sign=str(sign))) as server, ThreadPoolExecutor() as pool:
        parsing = pool.submit(post, server, unknown="a" * 10**6)
        wait_until(sign.exists)
        try:
            answer = ask(server)
        finally:
            sign.unlink()
        assert parsing.result().json()["choices"][0]["message"]["content"] == answer


def test_a_preparation_that_never_ends_is_given_up_by_its_name(slow_template):
    with serving(slow_template, prelude=LESS_TIME_TO_PREPARE) as server:
        expected = ask(server)
        answer = post(server, text="slow")
        assert (answer.status_code, "stuck in preparing request" in answer.text) == (503, True)
        wait_until_healthy(server)
        assert ask(server) == expected


def test_a_bias_that_bans_all_that_a_grammar_allows_is_the_callers_mistake(server):
    (token,) = server.http.post("/tokenize", json={"content": "z"}).json()["tokens"]
    answer = post(server, grammar='root ::= "z"', logit_bias={token: -100})
    assert answer.status_code == 400
    assert "logit_bias" in answer.text
    assert "damaged" not in answer.text


@on_linux
def test_running_out_of_files_is_said_once_and_passes(tiny):
    with serving(tiny) as server:
        expected = ask(server)
        psutil.Process(server.pid).rlimit(psutil.RLIMIT_NOFILE, (64, 64))
        with ExitStack() as connections:
            for _ in range(100):
                connections.enter_context(socket.create_connection(("127.0.0.1", urlsplit(server.url).port)))
            assert "New connections must wait" in next(line for line in server.stderr if " | " not in line)
            with pytest.raises(httpx.ReadTimeout):
                httpx.get(f"{server.url}/health", timeout=2.5)  # long enough for two more tries
        assert ask(server) == expected
    assert "New connections" not in server.said


def overwritten(path, tmp_path, **options):
    shutil.copyfile(write_model(tmp_path / "other.gguf", seed=1, **options), path)


def blanked(path):
    with path.open("r+b") as file:
        file.seek(3_000_000)
        file.write(bytes(20_000_000))


CHANGES = {
    "larger": lambda path, folder: overwritten(path, folder, weights="f32", layers=12),
    "smaller": lambda path, folder: overwritten(path, folder),
    "blanked": lambda path, _: blanked(path),
}


@on_posix
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_in_place_never_answers_with_nonsense(tmp_path, change):
    whole = write_model(tmp_path / "whole.gguf", weights="f32", layers=11)
    path = shutil.copyfile(whole, tmp_path / "m.gguf")
    with serving(path, "--draft", "none") as server:
        expected = ask(server)
        CHANGES[change](path, tmp_path)
        answer = post(server)
        assert (answer.status_code, "changed" in answer.text) == (503, True)
        if change == "blanked":
            wait_until(lambda: "not whole" in health(server).text)
        shutil.copyfile(whole, path)
        wait_until_healthy(server)
        assert ask(server) == expected


@on_posix
def test_a_file_that_is_replaced_by_a_rename_goes_on_serving(tiny, tmp_path):
    path = shutil.copyfile(tiny, tmp_path / "m.gguf")
    with serving(path) as server, streaming(server, max_tokens=300) as chunks:
        expected = ask(server)
        write_model(tmp_path / "other.gguf", seed=1).replace(path)
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert ask(server) == expected
