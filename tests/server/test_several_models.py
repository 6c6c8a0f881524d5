"""`serve --all`: choosing, loading and unloading."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timezone

import ollama
import psutil
import pytest

from tests.server.stores import HI, answer, loaded, serving_from, write_for_ollama, write_named
from tests.server.test_lifecycle import engine_of, is_gone
from tests.support.processes import localspec, wait_until
from tests.support.tiny_embedders import write_embedder
from tests.support.tiny_models import write_model

PATHS = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/api/chat", "/completion"
ROOM_FOR_ONE = 0.19
ROOM_FOR_TWO = 0.29
SETTINGS = """
[models.ben]
alias = ["gpt-4o"]
system = "Be brief."
ctx_size = 512
"""


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    home = tmp_path_factory.mktemp("several")
    for name in "ann", "ben", "cat":
        write_named(home, name)
    write_for_ollama(home, "dan")
    write_embedder(home / "models/an-embedder.gguf")
    (home / "models/broken.gguf").write_text("not a model")
    (home / "models.toml").write_text(SETTINGS)
    with serving_from(home, "--all", "--max-ram", ROOM_FOR_TWO, "--api-key", "key") as server:
        server.http.headers["x-api-key"] = "key"
        server.ollama = ollama.Client(server.url, headers={"x-api-key": "key"})
        assert not loaded(server)
        yield server


@contextmanager
def streaming(server, model):
    body = {"model": model, "messages": HI, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        next(lines)
        yield lines


def open_requests(server):
    return int(server.http.get("/metrics").text.split()[-1])


def test_every_usable_model_is_listed_with_a_chat_model_first(several):
    listed = {model["id"]: model for model in several.http.get("/v1/models").json()["data"]}
    assert list(listed) == ["ann", "ben", "cat", "dan:latest", "an-embedder"]
    assert [model.model for model in several.ollama.list().models] == list(listed)
    assert [listed[name]["capabilities"] for name in ("ann", "an-embedder")] == [["completion", "tools"], ["embedding"]]
    assert (listed["ben"]["aliases"], listed["ben"]["max_model_len"]) == (["gpt-4o"], 512)
    before = set(loaded(several))
    assert several.ollama.show("dan").details.family == "llama"
    assert set(loaded(several)) == before


def test_each_protocol_reaches_the_model_that_it_names(several):
    for name in "ann", "ben":
        body = {"model": name, "messages": HI, "input": "hi", "prompt": "hi", "stream": False}
        for path in PATHS:
            reply = several.http.post(path, json=body)
            assert (reply.json()["model"], f"I am {name}" in reply.text) == (name, True)
        assert several.http.get("/props", params={"model": name}).json()["model_alias"] == name


def test_names_aliases_and_the_default(several, tmp_path):
    outside = write_named(tmp_path, "outside")
    assert {answer(several, name) for name in ("BEN", "ben:latest", "ben.gguf", "GPT-4o")} == {"I am ben"}
    unknown = "claude-any", "", None, str(outside), "../../" * 5 + str(outside), "\0", "x" * 10**5, "org/repo:Q4_0"
    assert {answer(several, name) for name in unknown} == {"I am ann"}


@pytest.mark.parametrize(("name", "message"), [("broken", "not a GGUF file"), ("an-embedder", "takes a chat model")])
def test_a_listed_model_that_cannot_chat_is_not_passed_over(several, name, message):
    for path in "/v1/chat/completions", "/api/chat":
        response = several.http.post(path, json={"model": name, "messages": HI})
        assert (response.status_code, message in response.text) == (400, True)


def test_the_least_recently_used_makes_room_and_a_bad_request_loads_nothing(several):
    for name in "ann", "ben", "ann", "dan":
        assert answer(several, name) == f"I am {name}"
    assert several.http.post("/api/chat", json={"model": "cat", "messages": HI, "top_k": "x"}).status_code == 400
    running = loaded(several)
    assert set(running) == {"ann", "dan:latest"}
    assert sum(model.size for model in running.values()) <= ROOM_FOR_TWO * 10**9
    statuses = {model["id"]: model["status"]["value"] for model in several.http.get("/v1/models").json()["data"]}
    assert (statuses["ann"], statuses["ben"]) == ("loaded", "unloaded")


def test_settings_apply_and_follow_the_file(several):
    with_system = several.ollama.chat("ann", [{"role": "system", "content": "Be brief."}, *HI]).prompt_eval_count
    assert (several.ollama.chat("ben", HI).prompt_eval_count, loaded(several)["ben"].context_length) == (
        with_system,
        512,
    )
    path = several.home / "models.toml"
    try:
        path.write_text(SETTINGS + "[models.ann]\nstop = ' ann'\n")
        assert answer(several, "ann") == "I am"
        assert answer(several, "ann", stop="none") == "I am ann"
        path.write_text("[models.ann]\ntemperatur = 1\n")
        assert (answer(several, "ann"), answer(several, "gpt-4o")) == ("I am", "I am ben")
    finally:
        path.write_text(SETTINGS)


def test_a_model_that_arrives_is_served_and_one_that_goes_is_not(several):
    path = write_named(several.home, "eve")
    assert answer(several, "eve") == "I am eve"
    several.ollama.generate("eve", keep_alive=0)
    path.unlink()
    assert answer(several, "eve") == "I am ann"


def test_keep_alive(several):
    def seconds_left():
        return (loaded(several)["ann"].expires_at - datetime.now(timezone.utc)).total_seconds()

    assert several.ollama.generate("ann", keep_alive="1h30m").done_reason == "load"
    answer(several, "ann")
    assert 5000 < seconds_left() <= 5400
    for forever in -1, "-1m":
        several.ollama.chat("ann", keep_alive=forever)
        assert seconds_left() > 10**9
    assert several.ollama.generate("ann", keep_alive=0).done_reason == "unload"
    assert "ann" not in loaded(several)
    assert several.ollama.chat("ann", keep_alive="0s").done_reason == "unload"
    assert several.ollama.chat("ann", HI, keep_alive="300ms").message.content == "I am ann"
    wait_until(lambda: "ann" not in loaded(several))
    for bad in "soon", "5 m", "-", True, [], "1" * 100:
        response = several.http.post("/api/generate", json={"keep_alive": bad})
        assert (response.status_code, "keep_alive must be" in response.text) == (400, True)


def test_num_ctx_grows_the_context_and_never_shrinks_it(several):
    def context_after(num_ctx):
        several.ollama.generate("ben", options={"num_ctx": num_ctx})
        return loaded(several)["ben"].context_length

    long = [{"role": "user", "content": "x" * 800}]
    with pytest.raises(ollama.ResponseError, match="maximum context length is 512"):
        several.ollama.chat("ben", long)
    assert several.ollama.chat("ben", long, options={"num_ctx": 1024}).message.content == "I am ben"
    assert [context_after(size) for size in (100, 1025, 10**12)] == [1024, 1536, 2048]
    several.ollama.generate("ben", keep_alive=0)


def test_ps(several):
    answer(several, "ann")
    port = several.url.rpartition(":")[2]
    table = localspec("ps", "--port", port, env={"LOCALSPEC_API_KEY": "key"}).stdout.splitlines()
    assert table[0].split() == ["NAME", "SIZE", "PROCESSOR", "CONTEXT", "DRAFT", "UNTIL"]
    assert [row.split()[3:6] for row in table if row.startswith("ann ")] == [["100%", "CPU", "2,048"]]
    refused = localspec("ps", "--port", port)
    assert (refused.returncode, "--api-key" in refused.stderr) == (1, True)


def test_a_model_that_is_answering_stays_and_the_one_that_waits_gets_its_turn(tmp_path, endless):
    write_named(tmp_path, "ann")
    arguments = "--all", endless, "--max-ram", ROOM_FOR_ONE
    with serving_from(tmp_path, *arguments) as server, ThreadPoolExecutor() as pool:
        server.ollama.generate("endless", options={"num_ctx": 2**20})
        assert 8192 < loaded(server)["endless"].context_length < 2**20  # as far as memory allows
        with streaming(server, "endless") as lines:
            waiting = pool.submit(answer, server, "ann")
            wait_until(lambda: open_requests(server) == 2)
            assert answer(server, "endless", max_tokens=3)
            assert server.ollama.generate("endless", keep_alive=0).done_reason == "unload"
            assert "error" not in next(lines)
            assert (waiting.done(), list(loaded(server))) == (False, ["endless"])
        assert waiting.result() == "I am ann"

        def keep_asking():
            while not turn.done():
                assert answer(server, "ann") == "I am ann"

        turn = pool.submit(answer, server, "unknown", max_tokens=3)
        for each in [pool.submit(keep_asking) for _ in range(3)]:
            each.result()
        assert turn.result()


SLOW_LOAD = """
import os, time
from localspec.server.engine_client import EngineClient
load = EngineClient.load
def slowly(engine, order, on_failure):
    while order.models.name == "ben" and os.path.exists({sign!r}):
        time.sleep(0.05)
    return load(engine, order, on_failure)
EngineClient.load = slowly
"""


def test_one_models_slow_load_failure_or_crash_leaves_the_others_alone(tmp_path, endless):
    for name in "ann", "ben":
        write_named(tmp_path, name)
    write_model(tmp_path / "models/unloadable.gguf", settings={"block_count": 3})
    shutil.copy(endless, tmp_path / "models")
    sign = tmp_path / "slow"
    sign.touch()
    with serving_from(tmp_path, "--all", "endless", prelude=SLOW_LOAD.format(sign=str(sign))) as server:
        engine = engine_of(server)
        with ThreadPoolExecutor() as pool, streaming(server, "endless") as lines:
            slow = pool.submit(answer, server, "ben")
            try:
                wait_until(lambda: open_requests(server) == 2)
                assert answer(server, "ann") == "I am ann"
                engine.kill()
                assert "engine stopped" in list(lines)[-1]["error"]["message"]
                assert answer(server, "endless", max_tokens=3)
                failed = server.http.post("/api/chat", json={"model": "unloadable", "messages": HI})
                assert (failed.status_code, "unloadable could not be loaded" in failed.text) == (500, True)
                assert (slow.done(), server.http.get("/health").status_code) == (False, 200)
            finally:
                sign.unlink()
            assert slow.result() == "I am ben"
        children = psutil.Process(server.pid).children()
    wait_until(lambda: all(map(is_gone, children)))


def test_one_model_answers_to_all_names_has_its_settings_and_logs_each_request(tmp_path):
    for name in "ann", "ben":
        write_named(tmp_path, name)
    (tmp_path / "models.toml").write_text(SETTINGS)
    with serving_from(tmp_path, "gpt-4o", "--ctx-size", 300, "--log-prompts") as server:
        length = server.http.post("/v1/messages/count_tokens", json={"messages": HI}).json()["input_tokens"]
        assert {answer(server, name) for name in ("ann", "other", "ann.gguf")} == {"I am ben"}
        assert loaded(server)["ben"].context_length == 300
        server.http.post("/api/chat", json={"messages": HI, "top_k": "a secret"})
        for response in server.http.post("/api/pull", json={}), server.http.request("DELETE", "/api/delete", json={}):
            assert (response.status_code, "--all" in response.text) == (400, True)
        assert (server.ollama.generate("ben", keep_alive=0).done_reason, loaded(server)) == ("unload", {})
    lines = [line.split(" | ") for line in server.said.splitlines() if line.startswith("/")]
    assert lines[0] == ["/v1/chat/completions", "ben", r'prompt: "system: Be brief.\nuser: hi\nassistant:"']
    assert [line[2] for line in lines[1:4:2]] == [
        f"{length} prompt tokens, {cached} cached" for cached in (0, length - 1)
    ]
    assert (lines[1][3].startswith("2 tokens at"), "drafts accepted" in lines[1][4]) == (True, True)
    assert lines[6:] == [["/api/chat", "ben", "400 invalid input"]]
    assert (server.said.count("--all"), "secret" in server.said) == (1, False)


def test_a_log_that_nobody_reads_holds_up_nothing(tmp_path, tiny):
    with serving_from(tmp_path, tiny, "--log-prompts") as server:
        for _ in range(100):  # far more than a pipe holds
            server.http.post("/v1/completions", json={"prompt": "x" * 2000, "max_tokens": 1}).raise_for_status()


def test_a_file_for_one_model_needs_that_model(machine):
    result = localspec("serve", "--all", "--lora", "a.gguf")
    assert (result.returncode, "--lora suits one model" in result.stderr) == (2, True)
