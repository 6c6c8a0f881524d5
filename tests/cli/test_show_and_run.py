import json
import socket

from tests.server.stores import write_named
from tests.support.processes import localspec


def test_show_describes_a_model_and_its_settings(machine, home):
    write_named(home, "ann")
    (home / "models.toml").write_text(
        '[models.ann]\nalias = "a"\nsystem = "Be \\u001b[31mkind."\ntop_k = 40\nctx_size = 99'
    )
    lines = [" ".join(line.split()) for line in localspec("show", "a").stdout.splitlines()]
    assert {"name ann", "architecture llama", "context length 2048", "completion", "top_k 40", "Be [31mkind."} < set(
        lines
    )
    assert json.loads(localspec("show", "ann", "--json").stdout)["parameters"] == {"ctx_size": 99, "top_k": 40}
    assert localspec("show", "ann", "--template").stdout.startswith("{% for m in messages %}")


def test_show_downloads_nothing(machine, home):
    result = localspec("show", "smollm2")
    assert (result.returncode, "is not on this machine" in result.stderr, home.exists()) == (1, True, False)


def test_run_takes_the_prompt_after_the_name(tiny):
    options = "--temperature", 0, "--max-tokens", 8, "--threads", 1
    assert (
        localspec("run", tiny, "a", "b", *options).stdout == localspec("chat", tiny, "-p", "a b", *options).stdout != ""
    )
    assert "Give the prompt once" in localspec("run", tiny, "a", "-p", "b").stderr


def test_ps_without_a_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = localspec("ps", "--port", unused.getsockname()[1])
    assert (result.returncode, "Start `localspec serve`" in result.stderr) == (1, True)
