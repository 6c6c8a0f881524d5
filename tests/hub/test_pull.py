import json
import os
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest

from localspec import StorageError
from localspec.hub import catalog
from localspec.hub.convert import SOURCE_FILES
from localspec.hub.names import resolve
from tests.support.processes import COMMAND, DEADLINE, localspec
from tests.support.stand_in_hub import stand_in_hub

TARGET = catalog.find("smollm2")
DRAFT = catalog.find(TARGET.draft)


@pytest.fixture
def hub(home):
    with stand_in_hub() as running:
        yield running


def publish(hub, entry, data):
    hub.files[f"{entry.repository}/{entry.file}"] = data


def stored(home):
    return sorted(path.name for path in home.rglob("*.gguf"))


def test_the_default_pair_is_fetched_once_and_then_works_offline(hub, home, tiny, tiny_draft):
    publish(hub, TARGET, tiny.read_bytes())
    publish(hub, DRAFT, tiny_draft.read_bytes())
    command = ("chat", "-p", "hi", "--json", "--seed", 1, "--max-tokens", 9, "--draft-tokens", 2, "--no-lookup")
    first = localspec(*command, env=hub.environment)
    assert "Fetching smollm2 (1,060 MB)" in first.stderr
    assert json.loads(first.stdout)["timings"]["draft_n"] > 0
    assert TARGET.path.read_bytes() == tiny.read_bytes()
    hub.files.clear()
    assert json.loads(localspec(*command, env=hub.environment).stdout)["text"] == json.loads(first.stdout)["text"]
    assert len(hub.downloads) == 2


def test_a_terminal_gets_a_progress_bar(hub, tiny):
    pexpect = pytest.importorskip("pexpect")
    publish(hub, DRAFT, tiny.read_bytes())
    environment = {k: v for k, v in os.environ.items() if k != "HF_HUB_DISABLE_PROGRESS_BARS"} | hub.environment
    with pexpect.spawn(COMMAND[0], [*COMMAND[1:], "pull", DRAFT.name], DEADLINE, env=environment) as process:
        assert b"100%|" in process.read()


def test_the_original_weights_are_converted_when_the_gguf_is_refused(hub, home, checkpoint):
    hub.files |= {f"{DRAFT.source}/{name}": (checkpoint / name).read_bytes() for name in SOURCE_FILES}
    question = ("-p", "What is the capital of France?", "--temperature", 0, "--max-tokens", 20)
    result = localspec("chat", DRAFT.name, *question, env=hub.environment)
    assert "HTTP 403" in result.stderr
    assert "Paris" in result.stdout
    assert [path for path in home.rglob("*") if path.is_file() and path.stat().st_size > 1000] == [DRAFT.path]


@pytest.mark.parametrize("ending", [signal.SIGINT, getattr(signal, "SIGKILL", signal.SIGTERM)])
def test_an_interrupted_download_leaves_no_model_and_the_next_run_finishes(hub, home, tiny, ending):
    publish(hub, DRAFT, tiny.read_bytes())
    hub.stalls = True
    command, environment = [*COMMAND, "pull", DRAFT.name], {**os.environ, **hub.environment}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
        try:
            assert hub.stalled.wait(DEADLINE)
            process.send_signal(ending)
            assert b"Traceback" not in process.communicate(timeout=DEADLINE)[1]
        finally:
            process.kill()
    assert stored(home) == []
    hub.stalls = False
    assert localspec("pull", DRAFT.name, env=hub.environment).stdout == f"{DRAFT.path}\n"
    assert DRAFT.path.read_bytes() == tiny.read_bytes()


@pytest.mark.parametrize(
    ("data", "message"), [(None, "Cannot download smollm2-135m"), (b"<html>Log in</html>", "not a GGUF file")]
)
def test_a_refusal_or_a_wrong_file_stores_nothing(hub, home, data, message):
    publish(hub, DRAFT, data)
    result = localspec("pull", DRAFT.name, env=hub.environment)
    assert (result.returncode, stored(home)) == (1, [])
    assert message in result.stderr


def test_a_disk_that_fills_during_the_download(hub, home, tiny):
    resource = pytest.importorskip("resource")
    publish(hub, DRAFT, tiny.read_bytes())

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = localspec("pull", DRAFT.name, env=hub.environment, preexec_fn=limit_file_size)
    assert (result.returncode, stored(home)) == (1, [])
    assert f"Cannot write {catalog.store()}" in result.stderr
    assert "Free some space" in result.stderr


def test_too_little_space_is_found_before_downloading(home, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * 10**6))
    with pytest.raises(StorageError, match=r"needs 1,060 MB .* 5 MB are free.*LOCALSPEC_HOME"):
        resolve("smollm2")
