from pathlib import Path

import pytest

from localspec import ModelError
from localspec.hub import catalog
from localspec.hub.names import resolve, resolve_draft

TARGET = catalog.find("smollm2")
DRAFT = catalog.find(TARGET.draft)


@pytest.fixture(autouse=True)
def folders(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    catalog.store().mkdir(parents=True)
    Path("models").mkdir()
    Path("models/Mön Model.GGUF").touch()
    TARGET.path.touch()


@pytest.mark.parametrize("name", [None, "smollm2", "SmolLM2-1.7B", TARGET.file.upper()])
def test_catalog_names(name):
    assert resolve(name) == TARGET.path


@pytest.mark.parametrize("name", ["mön model", "Mön Model.gguf", "models/Mön Model.GGUF"])
def test_files_in_the_models_folder(name):
    assert resolve(name) == Path("models/Mön Model.GGUF")


@pytest.mark.parametrize("name", ["", "x" * 5000, "a\0b", "~nobody-by-this-name/m.gguf"])
def test_odd_names_get_a_message(name):
    with pytest.raises(ModelError, match="No model file"):
        resolve(name)


def test_a_typo_gets_a_suggestion():
    with pytest.raises(ModelError, match=r"Did you mean smollm2\?"):
        resolve("smolm2")


def test_a_target_given_as_a_file_gets_its_draft_only_if_that_is_on_disk():
    assert resolve_draft("auto", TARGET.path, TARGET.path) is None
    DRAFT.path.touch()
    assert resolve_draft("auto", TARGET.path, TARGET.path) == DRAFT.path
    assert resolve_draft("none", None, TARGET.path) is None
