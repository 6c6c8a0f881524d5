"""Pulling and removing for a server, whose clients' names must never be taken as paths."""

from pathlib import Path

import pytest
from huggingface_hub import constants

from localspec import ModelError
from localspec.data.options import LoadOptions
from localspec.hub import catalog, client
from localspec.hub.names import resolve
from localspec.hub.pair import model_files, pull_by_name
from localspec.hub.remove import NotStoredError, remove_by_name
from tests.hub.test_discover import in_ollama, link, listed, put
from tests.support.processes import localspec
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny_models import write_model


def ignore(*_):
    pass


@pytest.fixture
def hub(machine, monkeypatch, tiny):
    with stand_in_hub() as running:
        endpoint = running.environment["HF_ENDPOINT"]
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        running.files["org/Repo/m-Q8_0.gguf"] = tiny.read_bytes()
        yield running


@pytest.mark.parametrize("error", [ConnectionError("gone"), ModelError("enough")])
def test_the_listener_hears_the_progress_and_its_error_ends_the_pull(hub, home, tiny, error):
    def cancel(_name, completed, _total):
        if completed:
            raise error

    with pytest.raises(type(error)) as raised:
        pull_by_name("org/Repo", cancel)
    assert (raised.value, len(hub.downloads), list(home.rglob("*.gguf"))) == (error, 1, [])
    heard = []
    (path,) = pull_by_name("hf.co/org/Repo:latest", lambda *step: heard.append(step))
    size = tiny.stat().st_size
    assert path.read_bytes() == tiny.read_bytes()
    assert heard == sorted(heard)
    assert heard[0][1] > 0
    assert heard[-1] == ("m-Q8_0.gguf", size, size)
    assert remove_by_name("hf.co/org/Repo:latest") == [path]


def test_a_huge_file_comes_in_ranges(hub, tiny, monkeypatch):
    hub.max_range = 400_000
    monkeypatch.setattr(client, "_MAX_RANGE", hub.max_range)
    (path,) = pull_by_name("org/Repo", ignore)
    assert path.read_bytes() == tiny.read_bytes()
    assert [download.start for download in hub.downloads] == list(range(0, tiny.stat().st_size, hub.max_range))


@pytest.mark.parametrize("order", [1, -1])
def test_each_revision_has_its_own_file(hub, tiny, tiny_draft, order):
    hub.files["org/Repo@refs/pr/1/m-Q8_0.gguf"] = tiny_draft.read_bytes()
    names = {"org/Repo": tiny, "https://hf.co/org/Repo/blob/refs%2Fpr%2F1/m-Q8_0.gguf": tiny_draft}
    paths = {name: pull_by_name(name, ignore)[0] for name in list(names)[::order]}
    hub.files.clear()
    assert set(listed()) == {"org/Repo:Q8_0", "org/Repo@refs%2Fpr%2F1:Q8_0"}
    for name, source in names.items():
        assert resolve(name).read_bytes() == source.read_bytes()
        assert remove_by_name(name) == [paths[name]]


def test_a_pinned_file_that_is_stored_as_mains_is_not_fetched_again(hub, tiny):
    stored = put(tiny, catalog.repository_store() / "org/Repo/m-Q8_0.gguf")
    hub.files["org/Repo@abc/m-Q8_0.gguf"] = tiny.read_bytes()
    (pinned,) = pull_by_name("hf.co/org/Repo/tree/abc", ignore)
    assert (pinned.parent.name, pinned.read_bytes(), hub.downloads) == ("Repo@abc", tiny.read_bytes(), [])
    remove_by_name("org/Repo@abc:Q8_0")
    assert resolve("org/Repo") == stored


def test_a_split_model_that_lacks_its_first_part_is_finished(hub, tmp_path):
    write_model(tmp_path / "split/m-Q6_K.gguf", parts=10)
    parts = sorted((tmp_path / "split").iterdir())
    hub.files |= {f"org/Split/{part.name}": part.read_bytes() for part in parts}
    put(parts[-1], catalog.repository_store() / "org/Split" / parts[-1].name)
    assert resolve("org/Split").read_bytes() == parts[0].read_bytes()


def test_a_path_is_no_name(hub, tiny):
    with pytest.raises(ModelError, match="No model is named"):
        pull_by_name(str(tiny), print)
    stored = put(tiny, catalog.find("smollm2").path)
    with pytest.raises(NotStoredError):
        remove_by_name(str(stored))
    assert remove_by_name("smollm2:latest") == [stored]


def test_other_stores_are_left_alone_even_if_linked_into_ours(machine, tiny):
    blob = in_ollama(machine / ".ollama/models", "registry.ollama.ai/library/theirs/latest", tiny, "a")
    linked = put(tiny, machine / "elsewhere/Repo/m-Q8_0.gguf")
    link(catalog.repository_store() / "org", machine / "elsewhere")
    for name in "theirs:latest", "org/Repo:Q8_0":
        with pytest.raises(ModelError, match="did not download"):
            remove_by_name(name)
    assert (blob.exists(), linked.exists()) == (True, True)


def test_embedders_and_rerankers_are_models_and_never_drafts(hub, tmp_path):
    write_model(Path("models/target.gguf"), layers=12)
    write_model(Path("models/ranker.gguf"), layers=12, settings={"pooling_type": 4})
    embedder = write_model(tmp_path / "e.gguf", layers=1, settings={"pooling_type": 1})
    hub.files["org/Embed/e-F16.gguf"] = embedder.read_bytes()
    (path,) = pull_by_name("org/Embed", ignore)
    assert model_files(LoadOptions(model="target")).draft is None
    write_model(Path("models/small.gguf"), layers=1)
    assert model_files(LoadOptions(model="ranker")).paths == [Path("models/ranker.gguf")]
    tasks = {name: record["task"] for name, record in listed().items() if not record["problem"]}
    assert tasks == {"target": "generate", "small": "generate", "ranker": "rerank", "org/Embed:F16": "embed"}
    assert {"embeddings", "reranking"} <= set(localspec("list").stdout.split())
    assert remove_by_name("org/Embed:F16") == [path]
