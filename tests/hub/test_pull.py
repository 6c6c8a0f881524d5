import json
import os
import re
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from localspec.hub import catalog
from tests.support.processes import COMMAND, DEADLINE, localspec, wait_until
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny_models import write_model

TARGET = catalog.find("smollm2")
DRAFT = catalog.find(TARGET.draft)


@pytest.fixture
def hub(machine):
    with stand_in_hub() as running:
        yield running


def publish(hub, entry, data):
    hub.files |= {f"{entry.repository}/{entry.file}": data} if data else {}


def stored(home):
    return sorted(path.name for path in home.rglob("*.gguf"))


def test_the_default_pair_is_fetched_once_and_then_works_offline(hub, home, tiny, tiny_draft):
    publish(hub, TARGET, tiny.read_bytes())
    publish(hub, DRAFT, tiny_draft.read_bytes())
    command = ("chat", "-p", "hi", "--json", "--seed", 1, "--max-tokens", 9, "--draft-tokens", 2, "--no-lookup")
    first = localspec(*command, env=hub.environment)
    assert "Fetching smollm2 (1 MB)" in first.stderr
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
    hub.files |= {f"{DRAFT.source}/{name}": path.read_bytes() for name, path in checkpoint.items()}
    question = ("-p", "What is the capital of France?", "--temperature", 0, "--max-tokens", 20)
    result = localspec("chat", DRAFT.name, *question, env=hub.environment)
    assert "Trying the original weights" in result.stderr
    assert "Paris" in result.stdout
    assert [path for path in home.rglob("*") if path.is_file() and path.stat().st_size > 1000] == [DRAFT.path]


@pytest.mark.parametrize("ending", [signal.SIGINT, getattr(signal, "SIGKILL", signal.SIGTERM)])
def test_an_interrupted_download_leaves_no_model_and_the_next_run_finishes(hub, home, tiny, ending):
    publish(hub, DRAFT, tiny.read_bytes())
    hub.stalls = True
    command = [*COMMAND, "pull", DRAFT.name]
    environment = {**os.environ, **hub.environment}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
        try:
            assert hub.stalled.wait(DEADLINE)
            wait_until(lambda: any(path.stat().st_size for path in home.rglob("*.download") if path.is_file()))
            process.send_signal(ending)
            assert b"Traceback" not in process.communicate(timeout=DEADLINE)[1]
        finally:
            process.kill()
    assert stored(home) == []
    hub.stalls = False
    assert localspec("pull", DRAFT.name, env=hub.environment).stdout == f"{DRAFT.path}\n"
    assert DRAFT.path.read_bytes() == tiny.read_bytes()
    assert hub.downloads[-1].start > 0


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "The hub has no HuggingFaceTB/SmolLM2-135M-Instruct"), (b"<html>Log in</html>", "not a GGUF file")],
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


def test_too_little_space_is_found_before_downloading(hub, tiny):
    publish(hub, DRAFT, tiny.read_bytes() * 10)
    short_of_space = "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=5 * 10**6)"
    command = [COMMAND[0], "-c", f"{short_of_space}; import localspec.cli.main as m; m.main()", "pull", DRAFT.name]
    result = subprocess.run(command, env=os.environ | hub.environment, capture_output=True, text=True)
    assert re.search(r"needs \d+ MB .* 5 MB is free.*LOCALSPEC_HOME", result.stderr)
    assert hub.downloads == []


@pytest.fixture
def repository(hub, tiny, tiny_draft, tmp_path):
    write_model(tmp_path / "split/Big-Q6_K.gguf", parts=10)
    hub.files |= {f"org/Repo-GGUF/Q6_K/{path.name}": path.read_bytes() for path in (tmp_path / "split").iterdir()}
    hub.files |= {
        "org/Repo-GGUF/m.q4_k_m.gguf": tiny.read_bytes(),
        "org/Repo-GGUF/m-Q8_0.gguf": tiny_draft.read_bytes(),
    }
    hub.files |= {"org/Repo-GGUF/mmproj-Q4_K_M.gguf": b"x", "org/Repo-GGUF/README.md": b"x"}
    return hub


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("org/Repo-GGUF", ["m.q4_k_m.gguf"]),
        ("org/Repo-GGUF:q8_0", ["m-Q8_0.gguf"]),
        ("hf.co/org/Repo-GGUF:Q8_0", ["m-Q8_0.gguf"]),
        ("https://huggingface.co/org/Repo-GGUF/tree/main", ["m.q4_k_m.gguf"]),
        ("https://huggingface.co/org/Repo-GGUF/resolve/main/m-Q8_0.gguf?download=true", ["m-Q8_0.gguf"]),
        ("org/Repo-GGUF:Q6_K", [f"Big-Q6_K-0000{part}-of-00003.gguf" for part in (1, 2, 3)]),
    ],
)
def test_a_repository_is_pulled_run_offline_and_removed(repository, home, name, files):
    assert localspec("pull", name, env=repository.environment).returncode == 0
    assert stored(home) == files
    repository.files.clear()
    assert localspec("chat", name, "-p", "hi", "--max-tokens", 2, env=repository.environment).returncode == 0
    assert files[0] in localspec("rm", name).stdout
    assert (stored(home), list(catalog.repository_store().iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/Repo-GGUF:Q2_K", "has no Q2_K. It has: Q4_K_M, Q6_K, Q8_0."),
        ("org/gated", "org/gated is gated. Accept its terms"),
        ("org/typo", "The hub has no org/typo"),
        ("org/qwen", "its architecture is qwen3, and only Llama and GPT-2 are converted"),
        ("org/pictures", "neither GGUF files nor a safetensors model"),
    ],
)
def test_each_refusal_has_its_own_message(repository, home, name, message):
    repository.gated.add("org/gated")
    repository.files |= {"org/gated/m.gguf": b"x", "org/pictures/a.png": b"x", "org/qwen/model.safetensors": b"x"}
    repository.files["org/qwen/config.json"] = b'{"model_type": "qwen3"}'
    result = localspec("pull", name, env=repository.environment)
    assert (result.returncode, stored(home)) == (1, [])
    assert message in result.stderr
    assert not any(download.path.endswith("safetensors") for download in repository.downloads)


def test_no_network(machine):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = localspec("pull", "org/repo", env={"HF_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1"})
    assert f"Cannot reach {endpoint}" in result.stderr


def test_a_dropped_connection_is_resumed_and_damage_is_found(repository, home, tiny):
    repository.max_bytes = 300_000
    path = localspec("pull", "org/Repo-GGUF", env=repository.environment).stdout.strip()
    assert Path(path).read_bytes() == tiny.read_bytes()
    assert [download.start for download in repository.downloads[:2]] == [0, 300_000]
    repository.damages = True
    assert "arrived damaged" in localspec("pull", "org/Repo-GGUF:Q8_0", env=repository.environment).stderr
    assert len(stored(home)) == 1


def test_two_at_once_download_it_once(repository, tiny):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: localspec("pull", "org/Repo-GGUF", env=repository.environment), range(2)))
    assert [Path(result.stdout.strip()).read_bytes() for result in results] == [tiny.read_bytes()] * 2
    assert [download.path for download in repository.downloads].count("org/Repo-GGUF/m.q4_k_m.gguf") == 1


def test_rm_leaves_what_others_stored(repository, home, tiny):
    for quantization in "Q8_0", "Q4_K_M":
        localspec("pull", f"org/Repo-GGUF:{quantization}", env=repository.environment)
    others = [shutil.copy(tiny, to) for to in ("models/mine.gguf", catalog.store() / "dropped-in.gguf")]
    for name in "mine", "dropped-in":
        assert "localspec did not download" in localspec("rm", name).stderr
    assert "Name one" in localspec("rm", "org/Repo-GGUF").stderr
    assert localspec("rm", tiny).returncode == 1
    assert all(Path(path).exists() for path in [*others, tiny])
    assert len(stored(home)) == 3
