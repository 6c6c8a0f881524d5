"""A server on a store of its own, so that none of the developer's models is offered."""

import json
from contextlib import contextmanager

import httpx
import ollama
import pytest

from tests.support.processes import DEADLINE, serving
from tests.support.tiny_models import write_model

HI = [{"role": "user", "content": "hi"}]
_OTHER_STORES = "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "OLLAMA_MODELS", "LLAMA_CACHE"


def write_named(folder, name, **options):
    """A model that answers with its name."""
    return write_model(folder / "models" / f"{name}.gguf", script=[f"I am {name}"], **options)


def write_for_ollama(home, name, **options):
    store = home / "user/.ollama/models"
    blob = write_model(store / f"blobs/sha256-{name}", script=[f"I am {name}"], **options)
    manifest = store / "manifests/registry.ollama.ai/library" / name / "latest"
    manifest.parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{name}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    return blob


@contextmanager
def serving_from(home, *arguments, env=(), prelude=""):
    with pytest.MonkeyPatch.context() as patch:
        for name in _OTHER_STORES:
            patch.delenv(name, raising=False)
        user = dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA"), home / "user")
        for name, value in {**user, "LOCALSPEC_HOME": home, **dict(env)}.items():
            patch.setenv(name, str(value))
        (home / "work").mkdir(parents=True, exist_ok=True)
        patch.chdir(home / "work")
        with serving(*arguments, "--gpu-layers", 0, "--threads", 1, "--temperature", 0, prelude=prelude) as server:
            patch.undo()
            with httpx.Client(base_url=server.url, timeout=DEADLINE) as server.http:
                server.home = home
                server.ollama = ollama.Client(server.url, timeout=DEADLINE)
                yield server


def answer(server, model, **fields):
    response = server.http.post("/v1/chat/completions", json={"model": model, "messages": HI, **fields})
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def loaded(server):
    return {model.model: model for model in server.ollama.ps().models}
