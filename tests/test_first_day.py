"""What a newcomer does, in a way that runs on every platform, under a folder with spaces and accents in its name."""

import json
import re
import shutil

import openai
import psutil
import pytest

from tests.support.contexts import NATIVE
from tests.support.processes import DEADLINE, in_a_console, localspec, wait_until
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny_models import write_model

ANSWER = "Grüße aus 日本 🙂"
ON_THE_CPU = ("--gpu-layers", 0, "--threads", 1)


@pytest.fixture
def folder(machine, tmp_path, monkeypatch):
    folder = tmp_path / "Zoë's mödels 日本"
    monkeypatch.setenv("LOCALSPEC_HOME", str(folder / "störe"))
    return folder


@pytest.fixture
def greeter(folder):
    return write_model(folder / "grüße.gguf", script=ANSWER.replace(" ", " ▁").split(" "))


def test_chat_with_a_draft_gives_the_plain_text_on_our_kernels(folder, tiny, tiny_draft):
    folder.mkdir()
    target, draft = (shutil.copy(path, folder / f"é {path.name}") for path in (tiny, tiny_draft))
    asking = "chat", target, "-p", "hi", "--json", "--seed", 1, "--max-tokens", 40, "--no-lookup", "--gpu-layers", 0
    plain = json.loads(localspec(*asking, "--draft", "none").stdout)
    drafted = json.loads(localspec(*asking, "--draft", draft, "--draft-tokens", 3).stdout)
    assert 0 < drafted["timings"]["draft_n_accepted"] < drafted["timings"]["draft_n"]
    assert drafted["text"] == plain["text"] or not NATIVE


def test_pull_list_chat_and_remove(folder, greeter):
    with stand_in_hub() as hub:
        hub.files["org/greeter/greeter-Q4_K_M.gguf"] = greeter.read_bytes()
        assert localspec("pull", "org/greeter", env=hub.environment).returncode == 0
        (stored,) = (folder / "störe").rglob("*.gguf")
        assert stored.read_bytes() == greeter.read_bytes()
        assert "org/greeter" in localspec("list", env=hub.environment).stdout
        chat = localspec("chat", "org/greeter", *ON_THE_CPU, stdin="Grüß dich\r\n".encode(), env=hub.environment)
        assert chat.stdout.splitlines() == [ANSWER]
        assert localspec("rm", "org/greeter", env=hub.environment).returncode == 0
    assert not stored.exists()


def test_serve_answers_a_client_and_ctrl_c_ends_all_of_it(greeter):
    with in_a_console("serve", greeter, "--port", 0, *ON_THE_CPU) as server:
        url = next(found[0] for line in server.stderr if (found := re.search(rb"http://\S+/v1", line))).decode()
        with openai.OpenAI(base_url=url, api_key="none", timeout=DEADLINE) as client:
            asking = {"model": "default", "messages": [{"role": "user", "content": "Grüß dich"}]}
            chunks = client.chat.completions.create(**asking, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
        children = psutil.Process(server.pid).children(recursive=True)
        server.press_ctrl_c()
        assert b"Traceback" not in server.communicate(timeout=DEADLINE)[1]
        assert (server.returncode, bool(children)) == (0, True)
        wait_until(lambda: not any(map(is_alive, children)))


def test_ctrl_c_ends_a_reply(folder):
    endless = write_model(folder / "endless.gguf", context=2**17)
    with in_a_console("chat", endless, "-p", "hi", "--ctx-size", 2**17, *ON_THE_CPU) as chat:
        assert chat.stdout.read(1)
        chat.press_ctrl_c()
        assert b"Traceback" not in chat.communicate(timeout=DEADLINE)[1]
        assert chat.returncode in (1, 130)


def test_ctrl_c_ends_a_download_and_the_next_one_completes_it(folder, greeter):
    with stand_in_hub() as hub:
        hub.files["org/greeter/greeter-Q4_K_M.gguf"] = greeter.read_bytes()
        hub.stalls = True
        with in_a_console("pull", "org/greeter", env=hub.environment) as pull:
            assert hub.stalled.wait(DEADLINE)
            pull.press_ctrl_c()
            assert b"Traceback" not in pull.communicate(timeout=DEADLINE)[1]
        assert not list((folder / "störe").rglob("*.gguf"))
        hub.stalls = False
        assert localspec("pull", "org/greeter", env=hub.environment).returncode == 0
    assert [path.read_bytes() for path in (folder / "störe").rglob("*.gguf")] == [greeter.read_bytes()]


def is_alive(process):
    try:
        return process.is_running() and (psutil.WINDOWS or process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
