import json
import logging
from pathlib import Path

import pytest

from localspec import load
from localspec.backend.header import read_header
from localspec.data.options import LoadOptions
from localspec.hub import catalog, measurements
from localspec.hub.pair import model_files
from tests.support.processes import localspec
from tests.support.tiny_models import write_model


@pytest.fixture
def shelf(machine):
    write_model(Path("models/target.gguf"), layers=12)
    write_model(Path("models/cousin.gguf"), "qwen3", layers=1)
    write_model(Path("models/child.gguf"), layers=2, padding=64)
    write_model(Path("models/twin.gguf"), layers=10)
    write_model(Path("models/foreign.gguf"), layers=1, words=("x", "y", "z"))
    Path("models/broken.gguf").touch()


def chosen(model="target"):
    draft = model_files(LoadOptions(model=model)).draft
    return draft and draft.stem


def measured(**speed_ups):
    for name, speed_up in speed_ups.items():
        measurements.record(read_header(Path("models/target.gguf")), read_header(Path(f"models/{name}.gguf")), speed_up)


def test_drafts_are_ranked_and_the_rest_say_why_not(shelf):
    ranked = {
        record["name"]: record["why_unfit"] for record in json.loads(localspec("pair", "target", "--json").stdout)
    }
    assert [name for name, why_unfit in ranked.items() if not why_unfit] == list(ranked)[:2] == ["child", "cousin"]
    assert "too large" in ranked["twin"]
    assert "another tokenizer (token 259 differs)" in ranked["foreign"]
    assert "is empty" in ranked["broken"]
    assert "another tokenizer" in ranked["qwen3-0.6b"]
    with load("target", ctx_size=64) as model:
        assert model.info.draft_name == "child"


def test_auto_goes_by_what_was_measured(shelf, home):
    measured(child=0.99)
    assert chosen() == "cousin"
    measured(foreign=1.4, cousin=1.2)
    assert chosen() == "foreign"
    measured(foreign=1, cousin=1)
    assert chosen() is None
    (home / "pairs.json").write_text('{"version": 1, "targets": [')
    assert chosen() == "child"


def test_measuring_gives_a_verdict_that_auto_follows(shelf):
    result = json.loads(localspec("pair", "target", "twin", "--json", "--max-tokens", 12, "--temperature", 0).stdout)
    assert 0 < result["acceptance"] < 1
    assert result["is_useful"] == (chosen() == "twin")
    itself = localspec("pair", "target", "target", "--max-tokens", 12, "--gpu-layers", 0).stdout
    assert "accepts 100%" in itself
    assert "Verdict: " in itself


def test_with_no_draft_on_disk_the_one_to_pull_is_named_and_not_fetched(machine, tiny, caplog):
    entry = catalog.find("qwen3-8b")
    write_model(entry.path)
    with caplog.at_level(logging.INFO, "localspec"):
        assert chosen(entry.path) is None
    assert "localspec pull qwen3-0.6b" in caplog.text
    assert list(catalog.store().iterdir()) == [entry.path]
    assert chosen(write_model(catalog.find(entry.draft).path) and entry.path) == "Qwen3-0.6B-Q8_0"


def test_a_chosen_draft_that_does_not_load_is_left_out_with_the_reason(machine, caplog):
    write_model(Path("models/target.gguf"), layers=12)
    write_model(Path("models/future.gguf"), "unheard-of", layers=1)
    with load("target", ctx_size=64) as model:
        assert model.info.draft_path is None
    assert "The draft is left out" in caplog.text


def test_every_catalog_draft_is_in_the_catalog():
    assert {entry.draft for entry in catalog.entries()} - {None} <= {entry.name for entry in catalog.drafts()}
