from pathlib import Path

import pytest

from localspec import ModelError
from localspec.hub import catalog
from localspec.hub.names import resolve

TARGET = catalog.find("smollm2")


@pytest.fixture(autouse=True)
def folders(machine):
    catalog.store().mkdir(parents=True)
    Path("models/Mön Model.GGUF").touch()
    TARGET.path.touch()


@pytest.mark.parametrize(
    "name", [None, "smollm2", "SmolLM2-1.7B", "smollm2:1.7b", "smollm2:latest", TARGET.file.upper()]
)
def test_catalog_names(name):
    assert resolve(name) == TARGET.path


@pytest.mark.parametrize("name", ["mön model", "Mön Model.gguf", "models/Mön Model.GGUF"])
def test_files_in_the_models_folder(name):
    assert resolve(name) == Path("models/Mön Model.GGUF")


@pytest.mark.parametrize(
    "name", ["", "x" * 5000, "a\0b", "models/typo", "gone/typo.gguf", "~nobody-by-this-name/m.gguf"]
)
def test_odd_names_get_a_message(name):
    with pytest.raises(ModelError, match="No model file"):
        resolve(name)


def test_a_ud_quantization_stands_in_for_a_plain_one_that_is_not_there():
    folder = catalog.repository_store() / "org/repo"
    folder.mkdir(parents=True)
    for name in "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf":
        (folder / name).touch()
        assert resolve("org/repo:Q4_K_M") == folder / name


def test_a_typo_gets_a_suggestion():
    with pytest.raises(ModelError, match=r"Did you mean smollm2\?"):
        resolve("smolm2")
