import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from localspec import load
from localspec.cli.model_options import describe
from localspec.data.request import Settings
from tests.support.contexts import needs_kernels
from tests.support.processes import localspec
from tests.support.tiny_embedders import write_embedder
from tests.support.tiny_models import write_model
from tests.support.tiny_vision import projector_of, write_vision_model

pytestmark = needs_kernels


def doctor(*arguments):
    return localspec("doctor", "--gpu-layers", 0, *arguments).stdout


def test_a_covered_model_is_guaranteed(tiny):
    report = json.loads(doctor(tiny, "--json", "--cache-type", "Q8_0"))
    assert report["kernel"] in report["available_kernels"]
    assert (report["fallbacks"], report["identical_to_plain"]) == ([], True)


def test_each_operation_that_falls_back_is_named(tmp_path):
    path = write_model(tmp_path / "mixed.gguf", types={"blk.1.ffn_up.weight": "iq3_s"})
    report = json.loads(doctor(path, "--json"))
    assert (report["fallbacks"], report["identical_to_plain"]) == (["blk.1.ffn_up.weight"], False)
    assert "Same text as plain  not guaranteed: llama.cpp's kernels run blk.1.ffn_up.weight\n" in doctor(path)


def test_stock_kernels_are_reported_with_the_reason(tiny):
    text = doctor(tiny, "--kernel", "off")
    assert "Kernels active      llama.cpp's own\n" in text
    assert "not guaranteed: llama.cpp's kernels run (ours are turned off)" in text
    assert "leave out --kernel off" in " ".join(text.split())


def test_it_ends_with_a_command_that_runs(machine):
    write_model(Path("models/my model.gguf"), layers=8)
    write_model(Path("models/small.gguf"), layers=1)
    assert "changes only its speed" in " ".join(doctor("my model").split())
    ranking = localspec("pair", "my model").stderr
    assert "chat and serve take small by default" in ranking
    command = shlex.split(ranking.splitlines()[-1])
    assert command == ["localspec", "pair", "my model", "small"]
    assert "From now on chat and serve" in " ".join(localspec(*command[1:], "--max-tokens", 3).stdout.split())
    assert doctor("small").endswith("\n  localspec pair small\n")


def test_the_start_up_line_names_adapters_and_the_projector(tiny):
    with load(tiny, draft=None) as model:
        info = replace(model.info, loras=((Path("a.gguf"), 1), (Path("b.gguf"), 0.5)), projector_path=Path("mm.gguf"))
    assert describe(info, Settings()).startswith("tiny (LoRA a, LoRA b at 0.5, images by mm) | ")


def test_a_projector_is_named(tmp_path):
    path = write_vision_model(tmp_path / "m.gguf")
    assert f"Images              read with {projector_of(path)}\n" in doctor(path)


@pytest.mark.parametrize(("reranks", "route"), [(False, "/v1/embeddings"), (True, "/v1/rerank")])
def test_a_model_that_writes_no_text(tmp_path, reranks, route):
    path = write_embedder(tmp_path / "m.gguf", reranks=reranks)
    text = doctor(path)
    assert route in text
    assert [row for row in ("Draft", "Chat format", "Same text") if f"\n{row}" in text] == []
    assert "which writes no text" in localspec("chat", path, "-p", "hi").stderr


def test_a_cache_type_that_the_model_cannot_have(tmp_path):
    heads_of_16 = {"attention.head_count": 16, "attention.head_count_kv": 8}
    result = localspec("doctor", write_model(tmp_path / "m.gguf", settings=heads_of_16), "--cache-type", "q8_0")
    assert result.returncode == 1
    assert "Use --cache-type f16." in result.stderr
