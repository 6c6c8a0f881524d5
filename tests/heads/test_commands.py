"""How heads are found, fetched and shown."""

import json
import shutil
from pathlib import Path

import httpx
import pytest

from localspec.backend.header import read_header
from localspec.cli.model_options import describe
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from localspec.hub import catalog, measurements
from localspec.hub.pair import model_files
from localspec.hub.reference import choose_head, is_named_after
from tests.support.processes import DEADLINE, localspec, serving
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny_heads import planted_counts, recited


@pytest.fixture
def shelf(machine, pair_of):
    """`plain` has no head, and `whole` has its own. The heads fit both, but for the assistant."""
    sources = {"plain-Q8_0": pair_of("DFlash").target_path, "whole": pair_of("MTP").target_path}
    sources |= {"dflash-plain": pair_of("DFlash").head_path, "mtp-other": pair_of("MTP alone").head_path}
    sources |= {"mtp-gemma": pair_of("assistant").head_path}
    for name, path in sources.items():
        shutil.copy(path, f"models/{name}.gguf")


def chosen(model):
    draft = model_files(LoadOptions(model=model)).draft
    return draft and draft.stem


def test_auto_takes_a_files_own_head_then_one_named_after_it_then_any_that_fits(shelf, caplog):
    assert (chosen("whole"), chosen("plain-Q8_0")) == ("whole", "dflash-plain")
    Path("models/dflash-plain.gguf").unlink()
    assert chosen("plain-Q8_0") == "mtp-other"
    Path("models/mtp-other.gguf").unlink()
    assert chosen("plain-Q8_0") is None
    assert caplog.text == ""  # the head that is left is meant for another model


def test_a_measurement_outranks_a_files_own_head(shelf):
    whole = read_header(Path("models/whole.gguf"))
    measurements.record(whole, read_header(Path("models/mtp-other.gguf"), may_be_a_head=True), 1.5)
    assert chosen("whole") == "mtp-other"


def test_list_shows_heads_and_models_with_their_own(shelf):
    records = json.loads(localspec("list", "--json").stdout)
    assert {record["name"]: (record["head"], record["own_head"]) for record in records} == {
        "plain-Q8_0": (None, None),
        "whole": (None, "MTP"),
        "dflash-plain": ("DFlash", None),
        "mtp-other": ("MTP", None),
        "mtp-gemma": ("Gemma 4 assistant", None),
    }
    text = localspec("list").stdout
    assert (text.count("a draft head ("), text.count("with its own MTP head"), text.count("unusable")) == (3, 1, 0)


def test_pair_ranks_heads_and_measures_one(shelf):
    lines = localspec("pair", "whole").stdout.splitlines()
    assert "fit: its own MTP head" in lines[1]
    assert "unfit: it is for a gemma4 model" in next(line for line in lines if line.startswith("mtp-gemma"))
    flags = "--json", "--max-tokens", 10, "--temperature", 0, "--threads", 1, "--gpu-layers", 0
    result = localspec("pair", "plain-Q8_0", "mtp-other", *flags)
    assert "drafts from mtp-other (MTP head) and lookup" in result.stderr
    assert json.loads(result.stdout)["acceptance"] > 0.5
    ranked = json.loads(localspec("pair", "plain-Q8_0", "--json").stdout)
    assert [(record["name"], record["head"]) for record in ranked if record["speed_up"]] == [("mtp-other", "MTP")]


def test_doctor_names_the_head(shelf):
    text = localspec("doctor", "plain-Q8_0", "--gpu-layers", 0).stdout
    assert f"the DFlash head in {Path('models/dflash-plain.gguf')}\n" in text
    assert "Draft's layers      2 on CPU\n" in text


def test_the_start_up_line_names_a_files_own_head_unless_drafts_are_off(pair_of, load_pair):
    assert "| drafts from its own MTP head |" in describe(load_pair(pair_of("MTP")).info, Settings())
    assert "| no drafting |" in describe(load_pair(pair_of("MTP"), draft="none").info, Settings())


def test_a_server_drafts_with_the_head_that_it_finds(shelf):
    body = {"prompt": recited(0, 12), "max_tokens": 40, "temperature": 0}
    with serving("plain-Q8_0", "--no-lookup", "--draft-tokens", 3, "--threads", 1) as server:
        answer = httpx.post(f"{server.url}/v1/completions", json=body, timeout=DEADLINE).json()
    assert answer["choices"][0]["text"] == recited(12, 40)
    assert (answer["timings"]["draft_n"], answer["timings"]["draft_n_accepted"]) == planted_counts(12, 40, 3)


@pytest.fixture
def pulled(machine):
    """Publishes files, pulls a name, and gives the names of the files that the command prints."""

    def pull(name, files):
        hub.files = {remote: path.read_bytes() for remote, path in files.items()}
        result = localspec("pull", name, env=hub.environment)
        assert result.returncode == 0, result.stderr
        printed = [Path(line).name for line in result.stdout.splitlines()]
        assert sorted(printed) == sorted(path.name for path in catalog.store().rglob("*.gguf"))
        return printed

    with stand_in_hub() as hub:
        yield pull


def test_a_repositorys_head_comes_with_its_model(pulled, pair_of):
    pair = pair_of("EAGLE-3")
    files = {"org/repo/m-Q4_0.gguf": pair.target_path, "org/repo/heads/eagle3-Q8_0.gguf": pair.head_path}
    assert pulled("org/repo", files) == ["m-Q4_0.gguf", "eagle3-Q8_0.gguf"]
    assert chosen("org/repo") == "eagle3-Q8_0"


def test_a_model_with_its_own_head_is_all_that_is_fetched_and_printed(pulled, pair_of):
    entry = catalog.find("qwen3.5-9b")
    assert pulled(entry.name, {f"{entry.repository}/{entry.file}": pair_of("MTP").target_path}) == [entry.file]


def test_a_catalog_model_brings_its_head(pulled, pair_of):
    pair = pair_of("assistant")
    model = catalog.find("gemma-4-e4b")
    head = catalog.find(model.draft)
    files = {f"{model.repository}/{model.file}": pair.target_path, f"{head.repository}/{head.file}": pair.head_path}
    assert pulled(model.name, files) == [model.file, head.file]


def test_a_head_can_be_pulled_by_itself(pulled, pair_of):
    pair = pair_of("MTP alone")
    files = {"org/repo/m-Q8_0.gguf": pair.target_path, "org/repo/mtp-m-Q8_0.gguf": pair.head_path}
    assert pulled("org/repo:mtp-m-Q8_0", files) == ["mtp-m-Q8_0.gguf"]


def test_the_head_for_a_model_among_a_repositorys_files():
    paths = ["dflash-M-4B-Q8_0.gguf", "mtp-M-14B-Q8_0.gguf", "mtp-M-4B-BF16.gguf", "MTP/mtp-M-4B-Q8_0.gguf", "mtp-.md"]
    assert choose_head("M-4B-Q4_K_M.gguf", paths) == "MTP/mtp-M-4B-Q8_0.gguf"
    assert choose_head("M-4B-Q4_K_M.gguf", ["M-4B-Q8_0.gguf", "mmproj-F16.gguf"]) is None
    assert not is_named_after("mtp-M-14B.gguf", "4B-Q8_0.gguf")
