"""`localspec chat` answering once."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import localspec as api
from tests.support import agent
from tests.support.processes import COMMAND, localspec
from tests.support.tiny_models import write_model

SHORT = ("--temperature", 0, "--max-tokens", 12, "--gpu-layers", 0)


@pytest.fixture(scope="module")
def answer(tiny):
    with api.load(tiny, gpu_layers=0, temperature=0, max_tokens=12) as model:
        yield lambda messages: model.chat(messages).text


def test_the_answer_alone_goes_to_stdout(smol_360m, smol_135m):
    result = localspec("chat", smol_360m, "--draft", smol_135m, "-p", "What is the capital of France?", *SHORT)
    assert (result.returncode, result.stdout) == (0, "The capital of France is Paris.\n")
    assert f"drafts from {smol_135m.stem} and lookup" in result.stderr
    assert "tokens/s" in result.stderr


def test_json_with_a_system_message(tiny, answer):
    reply = json.loads(localspec("chat", tiny, "-p", "hi", "--system", "Be kind.", "--json", *SHORT).stdout)
    assert list(reply) == ["text", "finish_reason", "usage", "timings"]
    assert reply["text"] == answer([{"role": "system", "content": "Be kind."}, {"role": "user", "content": "hi"}])


@pytest.mark.parametrize("raw", [b"one\ntwo", b"\xef\xbb\xbfone\r\ntwo\r\n\r\n  ", "one\r\ntwo".encode("utf-16")])
def test_piped_text_follows_the_prompt(tiny, answer, raw):
    result = localspec("chat", tiny, "-p", "Summarize", "--json", *SHORT, stdin=raw)
    assert json.loads(result.stdout)["text"] == answer("Summarize\n\none\ntwo")


def test_piped_text_alone_is_the_prompt(tiny, answer):
    assert json.loads(localspec("chat", tiny, "--json", *SHORT, stdin=b"hi\n").stdout)["text"] == answer("hi")


def test_show_drafts_colours_by_source(smol_135m):
    options = ("--draft", smol_135m, "--draft-tokens", 3, "--no-lookup", "--show-drafts", *SHORT)
    result = localspec("chat", smol_135m, "-p", "Say hello.", *options)
    assert "\x1b[32m" in result.stdout
    assert "\x1b[36m" not in result.stdout
    assert "drafts accepted" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--temperature", "-1"], 2, "--temperature must be a number from 0"),
        (["--threads", "0"], 2, "--threads must be"),
        (["--draft-tokens", "many"], 2, "'many'"),
        (["--kernel", "sse"], 2, "'sse'"),
        (["--logit-bias", "cat"], 2, "198=-5"),
        (["--draft", "absent.gguf"], 1, "absent.gguf"),
        (["--chat-template", "absent.jinja"], 2, "Cannot read absent.jinja"),
        (["--ctx-size", "16"], 2, "raise --ctx-size"),
        (["-p", " "], 2, "The prompt is empty"),
    ],
)
def test_bad_input_gets_a_message_and_an_exit_code(tiny, arguments, code, message):
    result = localspec("chat", tiny, "-p", "hello there", *arguments)
    assert (result.returncode, result.stdout) == (code, "")
    assert message in result.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_output_to_a_full_disk(tiny, form):
    with Path("/dev/full").open("wb") as full:
        result = localspec("chat", tiny, "-p", "hi", *form, *SHORT, stdout=full)
    assert result.returncode == 1
    assert "No space left on device. Free some space." in result.stderr


@pytest.mark.parametrize("command", [[], ["chat"], ["serve"], ["pull"], ["doctor"]])
def test_help_loads_nothing_heavy(command):
    run = [sys.executable, "-X", "importtime", "-m", "localspec", *command, "--help"]
    result = subprocess.run(run, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "Usage: localspec" in result.stdout
    assert "click" in imported
    assert not imported & {"llama_cpp", "numpy", "huggingface_hub", "rich", "uvicorn"}


def test_a_prediction_file_is_drafted_from(smol_135m, tmp_path):
    command = ("chat", smol_135m, "-p", "List five fruits.", "--json", "--draft-tokens", 5, *SHORT, "--max-tokens", 40)
    first = json.loads(localspec(*command).stdout)
    (tmp_path / "expected.txt").write_text(first["text"], "utf-16", newline="\r\n")
    second = json.loads(localspec(*command, "--prediction", tmp_path / "expected.txt").stdout)
    assert second["text"] == first["text"]
    accepted = second["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]
    assert accepted > 0.7 * second["usage"]["completion_tokens"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot wait on a pipe")
def test_a_silent_pipe_gets_a_notice_and_is_still_read(tiny, answer):
    command = [*COMMAND, *map(str, ("chat", tiny, "-p", "Summarize", "--json", *SHORT))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"Waiting for piped input" in process.stderr.readline()
        assert json.loads(process.communicate(b"late")[0])["text"] == answer("Summarize\n\nlate")


def test_thinking_is_dimmed_on_stderr_and_can_be_turned_off(tmp_path):
    path = write_model(tmp_path / "m.gguf", template=agent.TEMPLATE, script=agent.SCRIPT[:4])
    result = localspec("chat", path, "-p", "hi", "--think")
    assert (result.stdout, agent.THOUGHT in result.stderr) == (f"{agent.ANSWER}\n", True)
    on, off = (
        json.loads(localspec("chat", path, "-p", "hi", "--json", flag).stdout) for flag in ("--think", "--no-think")
    )
    assert on["thinking"] == agent.THOUGHT
    assert off["usage"]["prompt_tokens"] == on["usage"]["prompt_tokens"] + len("<think></think>")


def test_a_lossy_rule_is_announced_and_counted(tiny, tiny_draft):
    said = localspec("chat", tiny, "--draft", tiny_draft, "-p", "hi", "--max-tokens", 9, "--accept", "Top-K:3").stderr
    assert "LOSSY: top-k:3" in said
    assert "were not the model's choice" in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("flag", "text"),
    [("--json-schema", '\n{\n"const": ["é"]\n}\n\n'), ("--grammar", '\nroot ::= a\n\na ::= "[\\"é\\"]"\n')],
)
def test_a_schema_or_grammar_file_as_windows_saves_it(tiny, tmp_path, flag, text, encoding):
    (tmp_path / "file").write_text(text, encoding, newline="\r\n")
    assert localspec("chat", tiny, "-p", "hi", flag, tmp_path / "file").stdout == '["é"]\n'


@pytest.mark.parametrize(("text", "message"), [("{", "schema.json is not JSON"), ("[]", "must be a JSON object")])
def test_a_bad_schema_file(tiny, tmp_path, text, message):
    (tmp_path / "schema.json").write_text(text)
    assert message in localspec("chat", tiny, "-p", "hi", "--json-schema", tmp_path / "schema.json").stderr


def test_attached_files_come_before_the_prompt_and_a_prompt_reads_none(tiny, answer, tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    prompt = f"Read @{tmp_path / 'a.txt'}"
    result = localspec("chat", tiny, "-a", tmp_path / "a.txt", "-p", prompt, "--json", *SHORT)
    assert json.loads(result.stdout)["text"] == answer(f"a.txt:\n```\none\n```\n\n{prompt}")


def test_continue_goes_on_with_the_chat_its_model_and_its_system_message(tiny, answer, home):
    def say(text, *flags):
        return json.loads(localspec("chat", *flags, "-p", text, "--json", *SHORT).stdout)["text"]

    say("unkept", tiny)
    assert not (home / "chats").exists()
    messages = [{"role": "system", "content": "Be kind."}]
    for text, flags in {"one": ["--continue", tiny, "--system", "Be kind."], "two": ["--continue"]}.items():
        messages.append({"role": "user", "content": text})
        assert say(text, *flags) == answer(messages)
        messages.append({"role": "assistant", "content": answer(messages)})
    (kept,) = (home / "chats").iterdir()
    assert json.loads(kept.read_text("utf-8"))["messages"] == messages


def test_a_named_chat_brings_its_options_and_never_a_download(tiny, tmp_path):
    path = tmp_path / "chat.json"
    saved = {"format": "localspec-chat", "version": 2, "model": "maker/big", "options": {"max_tokens": 3}}
    path.write_text(json.dumps(saved | {"messages": []}))
    command = "chat", "--continue", path, "-p", "hi", "--json"
    assert "maker/big, which is not on this machine" in localspec(*command, env={"HF_HUB_OFFLINE": "1"}).stderr
    for flags, tokens in ([], 3), (["--max-tokens", 5], 5):
        assert json.loads(localspec(*command, tiny, *flags).stdout)["usage"]["completion_tokens"] == tokens
    assert "takes a .json file or nothing" in localspec("run", tiny, "--continue", "And then?", stdin=b"hi").stderr
    path.write_text("mine")
    assert "is not a chat" in localspec(*command, tiny).stderr
    assert path.read_text() == "mine"


def test_an_answer_that_never_came_is_explained(tmp_path):
    path = write_model(tmp_path / "m.gguf", template=agent.TEMPLATE, script=agent.SCRIPT[:4])
    result = localspec("chat", path, "-p", "hi", "--max-tokens", 2, "--hidethinking")
    assert (result.stdout, agent.THOUGHT in result.stderr) == ("", False)
    assert "There is no answer: the reply ended in its thinking. --no-think skips that" in result.stderr
