"""Overlapping requests, hang-ups, and the engine's process."""

import json
import re
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from localspec.server.engine_client import MAX_OPEN_REQUESTS
from tests.support.processes import DEADLINE, localspec, serving, wait_until


def body(text="hi", **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **fields}


def ask(server, text="hi", max_tokens=10):
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body(text, max_tokens=max_tokens), timeout=DEADLINE)
    return response.json()["choices"][0]["message"]["content"]


@contextmanager
def streaming(server, **fields):
    with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body(stream=True, **fields)) as response:
        yield (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def engines_of(server):
    engines = []
    for child in psutil.Process(server.pid).children():
        with suppress(psutil.NoSuchProcess):  # one may end meanwhile
            if "spawn_main" in " ".join(child.cmdline()):
                engines.append(child)
    return engines


def engine_of(server):
    (engine,) = engines_of(server)
    return engine


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_17_a_second_request_does_not_cut_off_the_first(server):
    solo = ask(server, "hi", 1500), ask(server, "other", 50)
    with streaming(server, max_tokens=1500) as chunks, ThreadPoolExecutor() as pool:
        next(chunks)
        second = pool.submit(ask, server, "other", 50)
        first = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        assert (first, second.result()) == solo


@pytest.mark.parametrize("stream", [True, False])
def test_18_a_hang_up_stops_the_work_running_or_queued(endless, stream):
    with serving(endless, "--ctx-size", 2**19, "--parallel", 1) as server:
        expected = ask(server)

        def hang_up():
            with pytest.raises(httpx.ReadTimeout):
                httpx.post(f"{server.url}/v1/chat/completions", json=body(), timeout=1)

        if stream:
            with streaming(server) as chunks:
                next(chunks), next(chunks)
                hang_up()
        else:
            hang_up()
        wait_until(lambda: "requests_processing 0" in httpx.get(f"{server.url}/metrics").text)
        assert ask(server) == expected  # which would wait for hours behind either


def test_the_server_outlives_its_engine(endless):
    with serving(endless, "--ctx-size", 2**19) as server:
        expected = ask(server)
        with streaming(server) as chunks:
            next(chunks)
            engine_of(server).kill()
            assert "engine stopped" in list(chunks)[-1]["error"]["message"]
        wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 200)
        assert ask(server) == expected


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_the_engine_ends_with_the_server(endless, ending):
    with serving(endless, "--ctx-size", 2**19) as server, streaming(server) as chunks:
        next(chunks)
        engine = engine_of(server)
        getattr(server, ending)()
        wait_until(lambda: is_gone(engine))
        assert server.wait(DEADLINE) == 0 or ending == "kill"


def test_a_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = localspec("serve", tiny, "--port", port)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"Port {port} is in use" in result.stderr


def test_a_bad_model_ends_the_command_with_its_message(tmp_path):
    (tmp_path / "empty.gguf").touch()
    result = localspec("serve", tmp_path / "empty.gguf", "--port", 0)
    assert result.returncode == 1
    assert "empty.gguf is empty" in result.stderr


@pytest.mark.skipif(not psutil.LINUX, reason="counts each thread's context switches")
def test_an_idle_server_never_wakes(tiny):
    def activity(processes):
        threads = [psutil.Process(thread.id) for process in processes for thread in process.threads()]
        return [(thread.num_ctx_switches(), thread.cpu_times()) for thread in threads]

    def sleeps_for_two_seconds():
        before = activity(processes)
        time.sleep(2)
        return activity(processes) == before

    with serving(tiny) as server:
        ask(server)
        processes = psutil.Process(server.pid), engine_of(server)
        wait_until(sleeps_for_two_seconds)


def test_a_full_queue_gets_429_and_a_waiting_stream_gets_pings(endless):
    with serving(endless, "-c", 2**19, "-np", 1, "--ping-interval", 0.05) as server, ExitStack() as stack:
        client = stack.enter_context(httpx.Client(limits=httpx.Limits(max_connections=None), timeout=DEADLINE))
        url = f"{server.url}/v1/chat/completions"
        streams = [
            stack.enter_context(client.stream("POST", url, json=body(stream=True))) for _ in range(MAX_OPEN_REQUESTS)
        ]
        refused = client.post(url, json=body())
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "2")
        assert ": ping" in streams[-1].iter_lines()


def test_an_idle_model_is_unloaded_and_comes_back_for_the_next_request(tiny):
    with serving(tiny, "--idle-unload", 0.005) as server:
        for _ in range(2):
            wait_until(lambda: httpx.get(f"{server.url}/api/ps").json() == {"models": []})
            wait_until(lambda: not engines_of(server))
            assert httpx.get(f"{server.url}/health").status_code == 200
            with ThreadPoolExecutor() as pool:
                assert len(set(pool.map(ask, [server] * 3))) == 1


def test_reloading_backs_off_while_it_fails(tiny, tmp_path):
    path = Path(shutil.copy(tiny, tmp_path))
    with serving(path) as server:
        path.unlink()
        engine_of(server).kill()
        waits = [re.search(r"again in (\S+) s", server.stderr.readline())[1] for _ in range(3)]
        assert (waits, httpx.get(f"{server.url}/health").status_code) == (["0.5", "1", "2"], 503)
        shutil.copy(tiny, path)
        wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 200)


def test_llama_servers_flags_and_no_prompt_in_the_log(tiny, tiny_draft):
    with serving("-m", tiny, "-md", tiny_draft, "-c", 300, "-ngl", 0, "-t", 1, "-np", 2, "--jinja") as server:
        props = httpx.get(f"{server.url}/props").json()
        ask(server, "a secret")
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (300, 2)
    assert (props["draft_model"], "1 thread " in server.said, "secret" in server.said) == ("tiny-draft", True, False)
