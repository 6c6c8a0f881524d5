import json

import pytest

from tests.support.processes import localspec, serving


def test_variables_stand_in_for_options_and_options_win(tiny):
    variables = {
        "LOCALSPEC_MODEL": str(tiny),
        "LOCALSPEC_CTX_SIZE": "300",
        "LOCALSPEC_THREADS": "1",
        "LOCALSPEC_DRAFT": "",
    }
    report = json.loads(localspec("doctor", "--json", "--ctx-size", 400, env=variables).stdout)
    assert (report["model"], report["threads"], report["context_size"]) == (str(tiny), 1, 400)


@pytest.mark.parametrize("value", ["0", "many"])
def test_a_bad_variable_is_named(tiny, value):
    result = localspec("doctor", tiny, env={"LOCALSPEC_THREADS": value})
    assert (result.returncode, "LOCALSPEC_THREADS" in result.stderr) == (2, True)


def test_llama_servers_flag_wins_over_the_variable(tiny, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_MODEL", "absent.gguf")
    with serving("-m", tiny) as server:
        assert server.said.startswith("tiny |")


def test_the_servers_address_is_not_the_workers():
    assert "LOCALSPEC_HOST" in localspec("serve", "--help").stdout
    assert "LOCALSPEC_HOST" not in localspec("worker", "--help").stdout
