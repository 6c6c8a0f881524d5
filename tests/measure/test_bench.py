"""No test here depends on a speed."""

import json
import re
import socket

import pytest

from localspec import InvalidInputError
from localspec.measure import intervals, sums
from localspec.measure.prompts import read_prompts
from tests.support.contexts import needs_kernels
from tests.support.processes import localspec, serving
from tests.support.tiny_models import write_model


@pytest.fixture
def bench(tiny, tiny_draft):
    def run(*arguments):
        result = localspec("bench", tiny, "--draft", tiny_draft, "--gpu-layers", 0, "--seconds", 0, *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


@needs_kernels
def test_every_kind_is_run_both_ways_with_acceptance_and_costs(bench):
    data = bench("--json", "--draft-tokens", 3)
    assert [row["kind"] for row in data["kinds"]] == ["prose", "questions", "code", "summary", "edit"]
    assert data["overall"]["same_text"] == data["overall"]["runs"] == 5
    assert [row["tokens"] for row in data["costs"]] == list(range(1, 17))
    tested, accepted = (
        [sum(r[key] for r in data["acceptance"] if r["position"] == at) for at in (1, 2, 3)]
        for key in ("tested", "accepted")
    )
    assert tested[0] > accepted[0] >= tested[1] > accepted[1] >= tested[2] > 0


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        (["--draft-tokens", 0], "both runs were plain"),
        (["--max-tokens", 1], "nothing was timed"),
        (["--draft", "none"], "`localspec pair MODEL` lists those"),
        (["--accept", "top-k:200", "--draft-tokens", 4], "replies: --accept top-k:200 keeps tokens"),
    ],
)
def test_it_ends_with_what_was_found_and_what_to_do(bench, flags, found):
    assert found in " ".join(bench("--max-tokens", 12, *flags).split("\n\n")[-1].split())


def test_a_report_shows_the_users_text_as_text(bench, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "hi", "kind": "<script>$\\\\x$\\u001b"}')
    printed = bench("--prompts", tmp_path / "p.jsonl", "--report", tmp_path / "r.html", "--draft-tokens", 2)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert (page.count("<img"), "<script" in page, "&lt;script&gt;" in page, "\x1b" in printed) == (
        3,
        False,
        True,
        False,
    )


def test_under_rejection_alpha_is_the_sum_of_the_minima(bench, tmp_path):
    data = bench("--sweep", "temperature", "--json", "--max-tokens", 400, "--report", tmp_path / "r.html")
    rows = [row for row in data["rows"] if row["rule"] == "rejection"]
    assert [(row["temperature"], row["truncated"]) for row in rows] == [
        (t / 2, on) for on in (True, False) for t in range(5)
    ]
    for row in rows:
        assert 0.2 < row["overlap"] < 0.95
        assert (
            abs(row["alpha"]["value"] - row["overlap"])
            <= 2 * (row["alpha"]["high"] - row["alpha"]["value"]) + 1e-9
            < 0.15
        )
    alpha = rows[2]["alpha"]["value"]
    assert rows[2]["predicted_speed_up"] == pytest.approx((1 - alpha**5) / (1 - alpha) / data["round_cost"])


def test_a_looser_rule_admits_more_and_costs_log_probability(bench, tmp_path):
    worse = write_model(tmp_path / "worse.gguf", noise=0.3)  # so that what is admitted is clearly less likely
    sweep = "--sweep", "accept", "--json", "--temperature", 0, "--draft-tokens", 4
    data = bench(*sweep, "--draft", worse, "--report", tmp_path / "r.html")
    exact, two, five = data["rows"][:3]
    assert exact["relaxed_share"] == 0 < two["relaxed_share"] < five["relaxed_share"]
    assert exact["logprob"]["value"] > five["logprob"]["value"]
    assert all(
        each["low"] <= each["value"] <= each["high"] for each in (*five["drift"], five["accuracy"], five["repetition"])
    )


def test_the_sweep_times_a_server_or_says_why_not(tiny, tiny_draft):
    command = "bench", "--sweep", "temperature", "--seconds", 0, "--json", "--url"
    with serving(tiny, "--draft", tiny_draft, "--draft-tokens", 2, "--api-key", "k") as server:
        rows = json.loads(localspec(*command, server.url, "--api-key", "k").stdout)["rows"]
        assert [0 < row["accepted_share"] < 1 for row in rows] == [True] * 10
        assert re.search("(?s)answered 401.*--api-key", localspec(*command, f"{server.url}/v1/").stderr)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Cannot reach" in localspec(*command, f"127.0.0.1:{closed.getsockname()[1]}").stderr
    assert "--url must be" in localspec(*command, "file:///x").stderr


def test_a_report_that_cannot_be_written_is_refused_before_measuring(tmp_path):
    for name in "missing/r.html", "model.gguf":
        assert "--report must be" in localspec("bench", "no-such-model", "--report", tmp_path / name).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", '\n[é] one\n\n"two\\nlines"\n'),
        ("p.JSON", '[\n"[é] one",\n\n{"Prompt": "two\\nlines"}]'),
        ("p.json", '{"prompts": ["[é] one", {"messages": [{"role": "user", "content": "two\\nlines"}]}]}'),
        ("p", '{"text": "[é] one"}\n\n{"turns": ["two\\nlines", "more"]}\n'),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert [prompt.messages[0]["content"] for prompt in read_prompts(tmp_path / name)] == ["[é] one", "two\nlines"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n", "must hold 1 to"), ('["a", 7]', "entry 2"), ('{"text": "a"}\n{"text"', "line 2"), ("[" * 10**5, "line 1")],
    ids=["empty", "number", "cut", "deep"],
)
def test_a_bad_prompt_file_names_the_place(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        read_prompts(tmp_path / "p.json")


def test_intervals_against_worked_examples():
    assert list(intervals.share(8, 10).values()) == pytest.approx([0.8, 0.490, 0.943], abs=0.001)
    assert list(intervals.mean(range(10)).values()) == pytest.approx([4.5, 2.334, 6.666], abs=0.01)


def test_only_the_last_number_answers_a_sum():
    assert [sums.is_right(text, 42) for text in ("40 + 2 = 42.", "42 - 2 = 40", "142", "")] == [
        True,
        False,
        False,
        False,
    ]
