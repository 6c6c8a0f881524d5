"""The scripts behind docs/performance.md. No test here depends on a speed."""

import json
import re
import runpy
import shlex
import subprocess
import sys

from tests.conftest import REAL_HOME, ROOT
from tests.support.contexts import needs_kernels
from tests.support.processes import COMMAND
from tests.support.stand_in_hub import stand_in_hub


def script(name, *arguments):
    result = subprocess.run([sys.executable, ROOT / "scripts" / name, *arguments], capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    return result


@needs_kernels
def test_divergence_from_bf16_is_within_five_percent_of_stocks(checkpoint, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_HOME", str(REAL_HOME))
    result = json.loads(script("divergence.py", "smollm2-135m-q4", "--texts", "5").stdout)
    assert result["tokens"] >= 2000
    assert 0 < result["ours"] <= 1.05 * result["stock"]


def test_compare_times_servers_on_a_prompt_file(tiny, tiny_draft, tmp_path):
    (tmp_path / "prompts.txt").write_text('one\n\n"two\\nlines"\n', "utf-16", newline="\r\n")
    serve = f"{shlex.join([*COMMAND, 'serve', str(tiny)])} --port {{port}} --draft-tokens 0"
    servers = f"first={serve}", f"same={serve}", f"other={serve} --repeat-penalty 50 --logit-bias 100=9"
    rows = script("compare", tmp_path / "prompts.txt", *servers, "--max-tokens", "40").stdout.splitlines()[2:]
    assert [(row.split(" | ")[0], row.split(" | ")[-1]) for row in rows] == [
        ("| first", "2 of 2 |"),
        ("| same", "2 of 2 |"),
        ("| other", "0 of 2 |"),
    ]


def test_compare_with_several_clients(tiny):
    serve = f"only={shlex.join([*COMMAND, 'serve', str(tiny)])} --port {{port}}"
    rows = script("compare", ROOT / "scripts/prompts.txt", serve, "--clients", "3", "--max-tokens", "9").stdout
    assert "3 clients" in rows
    assert "(1.00x)" in rows


def test_compare_says_which_server_did_not_start(tmp_path):
    (tmp_path / "prompts.txt").write_text("one")
    result = script(
        "compare", tmp_path / "prompts.txt", f"ours={shlex.join(COMMAND)} serve absent.gguf --port {{port}}"
    )
    assert result.returncode == 1
    assert "ours did not start" in result.stderr
    assert "absent.gguf" in result.stderr


def test_the_headline_benchmark_pulls_races_and_prints_its_table(machine, tiny, tmp_path, monkeypatch):
    peer = tmp_path / "peer"
    peer.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} serve --draft-tokens 0 "$@"\n')
    peer.chmod(0o755)
    quick = "--count", "2", "--max-tokens", "30", "--prompt-tokens", "300", "--primed", "20", "--threads", "1"
    with stand_in_hub() as hub:
        hub.files["org/Tiny-GGUF/tiny-Q4_K_M.gguf"] = tiny.read_bytes()
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        result = script("headline.py", "org/Tiny-GGUF:Q4_K_M", "--llama-server", peer, *quick)
    assert result.returncode == 0, result.stderr
    row = result.stdout.splitlines()[-1]
    assert row.startswith("| tiny-Q4_K_M | ")
    assert len(re.findall(r"\d\.\dx", row)) == 4


def test_every_edit_of_the_benchmark_names_a_variable_of_its_function(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    headline = runpy.run_path(str(ROOT / "scripts/headline.py"))
    edits = headline["_PROMPTS"]["edits"]
    assert len(edits) >= 10
    for edit in edits:
        assert len(re.findall(rf"\b{edit[2]}\b", headline["edit_prompt"](*edit))) > 2


@needs_kernels
def test_time_prompts_finds_the_same_text_after_a_kill(tiny):
    assert script("time_prompts.py", "disk-cache", tiny, "--prompt-tokens", "400").stdout.endswith("| True |\n")


@needs_kernels
def test_time_kernels_prints_every_row(tiny):
    result = script("time_kernels.py", tiny, "--repeats", "1")
    assert result.returncode == 0
    assert [line.count("|") for line in result.stdout.splitlines()[2:]] == [3] * 9


@needs_kernels
def test_time_drafting_runs_every_set_up_to_the_same_text(tiny, tiny_draft):
    arguments = "--model", tiny, "--draft", tiny_draft, "--count", "1", "--max-tokens", "12"
    rows = [
        line
        for line in script("time_drafting.py", "parts", "no_model", "worst", *arguments).stdout.splitlines()
        if "x |" in line
    ]
    assert len(rows) == 20
    assert all(row.endswith("| 1 of 1 |") for row in rows[:-1])


@needs_kernels
def test_the_server_stands_up_to_stress(tiny, tiny_draft):
    quick = ["--requests", "300", "--faults", "draft,memory,shortened", "--max-pause", "inf"]
    result = script("stress.py", *quick, tiny, "--draft", tiny_draft, "--gpu-layers", "0")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "0 failures"), result.stdout


@needs_kernels
def test_stress_notices_a_reply_that_is_not_the_requests_own(tiny, tiny_draft):
    result = script(
        "stress.py", "--requests", "40", "--faults", "none", tiny, "--draft", tiny_draft, "--accept", "top-k:99"
    )
    assert (result.returncode, "FAILED: /" in result.stdout) == (1, True)
