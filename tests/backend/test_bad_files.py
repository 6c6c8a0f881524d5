import random
import struct
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localspec
from localspec import ModelError
from localspec.backend.header import read_header
from tests.support.damage import all_damage, write_damaged
from tests.support.processes import localspec as command
from tests.support.tiny_models import write_model


def refusal(path):
    with pytest.raises(ModelError) as caught:
        localspec.load(path)
    assert path.name in str(caught.value)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:3], "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: data[:1000], "truncated"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:4] + struct.pack("<I", 4) + data[8:], "too new"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "too old"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "damaged"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "cannot be loaded"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(tiny, tmp_path, damage, message):
    (tmp_path / "bad.gguf").write_bytes(damage(tiny.read_bytes()))
    assert message in refusal(tmp_path / "bad.gguf")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "from-the-future"}, "too new"),
        ({"architecture": "clip"}, "not a text generator"),
        ({"architecture": "bert", "settings": {"attention.causal": False}}, "key not found"),
        ({"settings": {"block_count": 0}}, "0 layers"),
        ({"settings": {"block_count": 600}}, "600 layers"),
        ({"settings": {"expert_count": 2, "expert_used_count": 3}}, "3 of 2 experts"),
        ({"settings": {"expert_count": 2}}, "0 of 2 experts"),
        ({"settings": {"rope.scaling.type": "spiral"}}, "spiral"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_llama_cpp_aborts(tmp_path, options, message):
    assert message in refusal(write_model(tmp_path / "odd.gguf", **options))


def test_an_embedding_model_cannot_chat(tmp_path):
    path = write_model(tmp_path / "odd.gguf", architecture="qwen3", settings={"pooling_type": 3})
    result = command("chat", path, "-p", "Hello")
    assert result.returncode == 1
    assert "odd is an embedding model, which writes no text" in result.stderr


def test_missing_files_and_folders(tmp_path):
    assert "No model file" in refusal(tmp_path / "absent.gguf")
    assert "is a folder" in refusal(tmp_path)


def test_split_models_need_their_first_part_and_all_the_others(tiny, tmp_path):
    first = tmp_path / "m-00001-of-00002.gguf"
    second = tmp_path / "m-00002-of-00002.gguf"
    first.write_bytes(tiny.read_bytes())
    with pytest.raises(ModelError, match=f"Cannot read .*{second.name}"):
        read_header(first)
    second.write_bytes(tiny.read_bytes())
    assert first.name in refusal(second)
    write_model(tmp_path / "m.gguf", parts=11)
    assert read_header(first).tensors == read_header(tiny).tensors


@given(changes=st.dictionaries(st.integers(4, 7000), st.integers(0, 255), min_size=1, max_size=8))
def test_any_header_is_read_or_refused_with_a_message(tiny, tmp_path_factory, changes):
    data = bytearray(tiny.read_bytes())
    path = tmp_path_factory.getbasetemp() / "fuzzed.gguf"
    for at, value in changes.items():
        data[at] = value
    path.write_bytes(data)
    with suppress(ModelError):
        assert read_header(path).weight_bytes > 0


@pytest.mark.parametrize("tensor", ["output_norm.weight", "blk.0.attn_norm.weight"])
@pytest.mark.parametrize("arguments", [["chat", "-p", "hi"], ["doctor"], ["serve", "--port", "0"]], ids=lambda a: a[0])
def test_damage_that_crashes_llama_cpp_ends_a_command_with_a_message(tiny, tmp_path, tensor, arguments):
    integers = write_damaged(tiny, tmp_path / "bad.gguf", tensor, 4, 26)
    result = command(*arguments, integers)
    assert result.returncode == 1
    assert "bad.gguf" in result.stderr.splitlines()[-1]
    assert "again" in result.stderr.splitlines()[-1]


def test_a_tokenizer_that_would_abort_on_rare_text_is_found_at_once(tiny, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(tiny.read_bytes().replace(b"<0xF0>", b"<0xf0>"))
    assert "crashes llama.cpp" in refusal(tmp_path / "bad.gguf")


def test_a_file_is_tried_once_and_again_when_it_changes(tiny, tmp_path, monkeypatch):
    children = []
    run = subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda *arguments, **options: children.append(1) or run(*arguments, **options)
    )
    (path := tmp_path / "m.gguf").write_bytes(tiny.read_bytes())
    for _ in range(2):
        localspec.load(path, draft=None).close()
    assert len(children) == 1
    assert "crashes llama.cpp" in refusal(write_damaged(tiny, path, "output_norm.weight", 4, 26))


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "mamba"])
def test_a_file_with_any_field_damaged_runs_or_is_refused(tmp_path, architecture):
    whole = write_model(tmp_path / "whole.gguf", architecture)
    outcomes = set()
    for damage in random.Random(0).sample(list(all_damage(whole)), 16):
        try:
            with localspec.load(write_damaged(whole, tmp_path / "m.gguf", *damage), draft=None) as model:
                outcomes.add(model.chat("hi é", max_tokens=3).finish_reason)
        except localspec.LocalspecError:
            outcomes.add("refused")
    assert outcomes >= {"length", "refused"}
