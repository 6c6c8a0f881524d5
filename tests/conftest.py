import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import localspec
from localspec.backend import devices
from localspec.hub import catalog
from localspec.hub.names import resolve
from localspec.hub.pull import cached_checkpoint
from localspec.system import files
from tests.support.tiny_models import write_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parent.parent
# Real models are kept in the usual store, so that they are fetched once. Everything else gets an empty one.
REAL_HOME = files.home()


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("LOCALSPEC_")]:
        del os.environ[name]
    os.environ["LOCALSPEC_HOME"] = str(tmp_path_factory.mktemp("home"))
    if not devices.gpus():
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # or a laptop's idle GPU would add a notice to every command


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def machine(home, tmp_path, monkeypatch):
    """An empty user's folder and working folder, so that none of the developer's own models is found."""
    for name in "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "OLLAMA_MODELS", "LLAMA_CACHE":
        monkeypatch.delenv(name, raising=False)
    for name in "HOME", "USERPROFILE", "LOCALAPPDATA":
        monkeypatch.setenv(name, str(tmp_path / "user"))
    (tmp_path / "work/models").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "user"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "tiny-draft.gguf", noise=0.15)


def _real(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALSPEC_HOME", str(REAL_HOME))
        return resolve(name)


@pytest.fixture(scope="session")
def smol_135m():
    return _real("smollm2-135m")


@pytest.fixture(scope="session")
def smol_360m():
    return _real("smollm2-360m")


@pytest.fixture(scope="session")
def checkpoint():
    """SmolLM2-135M's original files, by name."""
    return cached_checkpoint(catalog.find("smollm2-135m").source)


@pytest.fixture(scope="session")
def distilgpt2():
    return _real("distilgpt2")


@pytest.fixture(scope="session")
def real_pair(smol_360m, smol_135m):
    options = {"ctx_size": 2048, "gpu_layers": 0, "temperature": 0, "lookup_history": False}
    with localspec.load(smol_360m, draft=smol_135m, **options) as model:
        yield model


def pytest_collection_modifyitems(items):
    for item in items:
        if {"smol_135m", "smol_360m", "checkpoint", "distilgpt2"} & set(item.fixturenames):
            item.add_marker("real")
