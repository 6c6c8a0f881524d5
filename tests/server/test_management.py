"""Pulling and deleting, against a local stand-in for the hub."""

import os
import shutil
import subprocess

import httpx
import ollama
import psutil
import pytest

from tests.server.stores import answer, loaded, serving_from, write_for_ollama, write_named
from tests.server.test_several_models import streaming
from tests.support.processes import DEADLINE, wait_until
from tests.support.stand_in_hub import stand_in_hub


@pytest.fixture(scope="module")
def managed(tmp_path_factory, endless):
    home = tmp_path_factory.mktemp("managed")
    with stand_in_hub() as hub, serving_from(home, "--all", env=hub.environment) as server:
        for name in "one", "two", "three":
            hub.files[f"maker/{name}/{name}-Q4_K_M.gguf"] = write_named(home / "hub", name).read_bytes()
        hub.files["maker/endless/endless-Q4_K_M.gguf"] = endless.read_bytes()
        server.hub = hub
        yield server


def refusal(call, *arguments):
    with pytest.raises(ollama.ResponseError) as caught:
        call(*arguments)
    return caught.value.status_code, caught.value.error


def test_from_an_empty_store_pull_run_and_delete(managed):
    client = managed.ollama
    name = "hf.co/maker/one:Q4_K_M"
    assert (client.list().models, refusal(client.generate, "any", "hi")[0], refusal(client.show, name)[0]) == (
        [],
        404,
        404,
    )
    first, *parts, last = client.pull(name, stream=True)
    size = len(managed.hub.files["maker/one/one-Q4_K_M.gguf"])
    assert (first.status, last.status) == ("pulling manifest", "success")
    assert (parts[-1].completed, parts[-1].total, len({part.digest for part in parts})) == (size, size, 1)
    assert [model.model for model in client.list().models] == ["maker/one:Q4_K_M"]
    assert answer(managed, name) == "I am one"
    assert (client.pull(name).status, len(managed.hub.downloads)) == ("success", 1)
    assert client.delete(name).status == "success"
    assert (client.list().models, loaded(managed), list(managed.home.glob("models/**/*.gguf"))) == ([], {}, [])
    assert refusal(client.delete, name)[0] == 404


def test_a_failed_pull_says_why_whole_and_streamed(managed):
    assert "maker/absent" in refusal(managed.ollama.pull, "maker/absent")[1]
    assert "maker/absent" in refusal(lambda: list(managed.ollama.pull("maker/absent", stream=True)))[1]
    assert "list --catalog" in refusal(managed.ollama.pull, "no-such:7b")[1]
    assert managed.http.post("/api/pull", json=[]).status_code == 400


def test_a_hang_up_ends_the_pull_and_the_next_one_finishes_it(managed):
    before = psutil.Process(managed.pid).children()
    managed.hub.stalls = True
    try:
        with managed.http.stream("POST", "/api/pull", json={"name": "maker/two"}):
            assert managed.hub.stalled.wait(DEADLINE)
    finally:
        managed.hub.stalls = False
    wait_until(lambda: set(psutil.Process(managed.pid).children()) <= set(before))
    assert not list(managed.home.glob("models/hub/**/two*.gguf"))
    assert managed.ollama.pull("maker/two").status == "success"
    assert answer(managed, "maker/two") == "I am two"


def test_a_model_that_is_answering_is_not_deleted(managed):
    managed.ollama.pull("maker/endless")
    with streaming(managed, "maker/endless") as lines:
        assert refusal(managed.ollama.delete, "maker/endless")[0] == 409
        assert "error" not in next(lines)


def test_only_what_localspec_downloaded_is_touched_and_a_name_is_no_path(managed):
    home = managed.home
    files = [write_for_ollama(home, "theirs"), write_named(home, "by-hand"), write_named(home / "elsewhere", "other")]
    downloads = len(managed.hub.downloads)
    assert "Use Ollama" in refusal(managed.ollama.delete, "theirs")[1]
    assert "did not download" in refusal(managed.ollama.delete, "by-hand")[1]
    assert managed.ollama.pull("theirs").status == "success"
    for name in *map(str, files), "../elsewhere/models/other.gguf":
        assert [refusal(call, name)[0] for call in (managed.ollama.pull, managed.ollama.delete)] == [404, 404]
    assert (all(path.exists() for path in files), len(managed.hub.downloads)) == (True, downloads)


@pytest.mark.parametrize(("method", "path"), [("POST", "/api/pull"), ("DELETE", "/api/delete")])
def test_a_web_page_may_do_neither(managed, method, path):
    headers = {"origin": "https://page.example.com"}
    assert httpx.request(method, managed.url + path, json={"model": "maker/three"}, headers=headers).status_code == 403


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama's command line")
def test_ollamas_own_command_line(managed, tmp_path):
    def run(*words):
        environment = {**os.environ, "OLLAMA_HOST": managed.url, "HOME": str(tmp_path)}
        done = subprocess.run(
            ["ollama", *words], env=environment, input="", capture_output=True, text=True, timeout=DEADLINE
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    name = "hf.co/maker/three:Q4_K_M"
    assert run("run", name, "hi").strip() == "I am three"  # which pulls it first
    assert ("maker/three" in run("list"), "Forever" in run("ps"), "completion" in run("show", name)) == (True,) * 3
    run("pull", name)
    run("stop", name)
    assert "maker/three" not in run("ps")
    run("rm", name)
    assert "maker/three" not in run("list")
