import json
import shutil
import sys
import unicodedata
from collections import Counter
from pathlib import Path

import pytest

from localspec import ModelError, load
from localspec.backend.header import read_header
from localspec.cli.main import cli
from localspec.hub import catalog, discover
from localspec.hub.names import resolve
from tests.support.processes import localspec
from tests.support.tiny_models import write_model


def put(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, path))


def link(path, to):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(to)
    return path


def in_ollama(root, name, source, digit):
    layers = [{"mediaType": "application/vnd.ollama.image.template", "digest": "sha256:0"}]
    layers += [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digit * 64}"}]
    manifest = root / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"layers": layers}))
    return put(source, root / f"blobs/sha256-{digit * 64}")


def listed():
    return {record["name"]: record for record in json.loads(localspec("list", "--json").stdout)}


def test_every_origin_is_listed_and_runs_by_its_name_in_place(machine, tiny, tmp_path, monkeypatch):
    repository = machine / ".cache/huggingface/hub/models--org--Some-GGUF"
    ollama = machine / ".ollama/models"
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    write_model(Path("models/sub/Split.gguf"), parts=10)
    paths = {
        ("smollm2", "localspec"): put(tiny, catalog.find("smollm2").path),
        ("Mön Model", "./models"): put(tiny, Path("models/Mön Model.GGUF")),
        ("Split", "./models"): Path("models/sub/Split-00001-of-00003.gguf"),
        ("org/Some-GGUF:Q4_K_M", "Hugging Face"): link(
            repository / "snapshots/abc/some-q4_k_m.gguf", put(tiny, repository / "blobs/123")
        ),
        ("qwen3:8b", "Ollama"): in_ollama(ollama, "registry.ollama.ai/library/qwen3/8b", tiny, "a"),
        ("me/own:latest", "Ollama"): in_ollama(ollama, "registry.ollama.ai/me/own/latest", tiny, "b"),
        ("maker/Chat:IQ4_XS", "LM Studio"): put(tiny, tmp_path / "disk/models/maker/Chat/chat.IQ4_XS.gguf"),
        ("lm-studio:org/Some-GGUF:Q4_K_M", "LM Studio"): put(
            tiny, machine / ".lmstudio/models/org/Some-GGUF/some-Q4_K_M.gguf"
        ),
        ("maker/Moved:Q8_0", "LM Studio"): put(tiny, tmp_path / "moved/maker/Moved/moved-Q8_0.gguf"),
        ("org_repo_file", "llama.cpp"): put(tiny, tmp_path / "llama/org_repo_file.gguf"),
    }
    (machine / ".lmstudio-home-pointer").write_bytes(f"\ufeff{tmp_path / 'disk'}\r\n".encode())
    (tmp_path / "disk/settings.json").write_text(json.dumps({"downloadsFolder": str(tmp_path / "moved")}))
    (machine / ".lmstudio/settings.json").write_text('{"downloadsFolder": null}')
    (ollama / "manifests/registry.ollama.ai/library/qwen3/broken").write_text("[")
    link(Path("models/sub/loop"), Path("models").resolve())

    records = listed()
    assert {(name, record["origin"]): Path(record["path"]) for name, record in records.items()} == paths
    assert {(record["quantization"], record["problem"]) for record in records.values()} == {("Q4_K", None)}
    assert records["Split"]["bytes"] >= tiny.stat().st_size
    for (name, _), path in paths.items():
        with load(unicodedata.normalize("NFD", name.upper()), draft=None, ctx_size=64) as model:
            assert model.info.path == path
            assert model.info.name == name or "Ollama" not in records[name]["origin"]
    assert resolve("me/own") == paths["me/own:latest", "Ollama"]
    assert resolve("org/some-gguf") == paths["org/Some-GGUF:Q4_K_M", "Hugging Face"]
    with pytest.raises(ModelError, match=r"Did you mean qwen3:8b"):
        resolve("qwen3:8")


def test_what_cannot_run_is_marked_with_the_reason(machine, tiny):
    Path("models/cut.gguf").write_bytes(tiny.read_bytes()[:50_000])
    Path("models/page.gguf").write_text("<html>")
    write_model(Path("models/mmproj.gguf"), "clip")
    write_model(Path("models/head.gguf"), "eagle3")
    write_model(Path("models/holed.gguf"), parts=10)
    Path("models/holed-00002-of-00003.gguf").unlink()
    link(Path("models/dangling.gguf"), "nowhere")
    put(tiny, Path("models/good.gguf" if sys.platform == "win32" else "models/good\x1b[2J.gguf"))
    reasons = {"cut": "truncated", "page": "not a GGUF", "mmproj": "projector"}
    reasons |= {
        "head": "a draft head",
        "holed": "holed-00002-of-00003.gguf, it cannot be",
        "dangling": "cannot be read",
    }
    problems = {name: record["problem"] for name, record in listed().items()}
    assert [name for name, reason in reasons.items() if reason not in problems[name]] == []
    text = localspec("list").stdout
    assert (text.count("unusable: "), text.count("\n"), "\x1b" in text) == (5, 8, False)


def test_what_only_ollama_runs_says_so_in_the_list_and_on_loading(machine, tiny, tmp_path):
    root = machine / ".ollama/models"
    in_ollama(root, "registry.ollama.ai/library/renamed/1", write_model(tmp_path / "m.gguf", "gptoss", layers=1), "a")
    joined = in_ollama(root, "registry.ollama.ai/library/joined/1", tiny, "b")
    joined.write_bytes(tiny.read_bytes().replace(b"blk.1.attn_q.weight", b"v.blk.attn_q.weight"))
    assert ["only Ollama runs" in record["problem"] for record in listed().values()] == [True, True]
    for name in "renamed:1", "joined:1":
        with pytest.raises(ModelError, match=r"only Ollama runs.*localspec pull"):
            load(name)


@pytest.mark.parametrize("last", ["plain", "tokenizer.ggml.decoy"])
def test_skimming_a_large_vocabulary_gives_the_same_header(tmp_path, last):
    path = write_model(tmp_path / "m.gguf", words=[*(f"word{n}" for n in range(3000)), last], weights="f32", layers=1)
    assert read_header(path, skim=True) == read_header(path)


@pytest.mark.parametrize(
    "arguments", [["doctor", "big:1"], ["doctor", "big:1", "--draft", "small:1"], ["pair", "big:1"], ["pull", "big:1"]]
)
def test_a_command_reads_each_folder_once(machine, tiny, tiny_draft, monkeypatch, arguments):
    in_ollama(machine / ".ollama/models", "registry.ollama.ai/library/big/1", tiny, "a")
    in_ollama(machine / ".ollama/models", "registry.ollama.ai/library/small/1", tiny_draft, "b")
    listings = Counter()
    entries = discover._entries
    monkeypatch.setattr(discover, "_entries", lambda folder: listings.update([folder]) or entries(folder))
    cli.commands[arguments[0]].main(arguments[1:], standalone_mode=False)
    assert Path("models") in listings
    assert set(listings.values()) == {1}
