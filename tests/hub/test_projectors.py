import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from localspec import ModelError
from localspec.data.options import LoadOptions
from localspec.hub import catalog
from localspec.hub.pair import model_files
from localspec.hub.reference import choose_projector
from tests.hub.test_discover import in_ollama, listed, put
from tests.support.processes import localspec
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny_models import WIDTH, finish, write_model


def write_projector(path, width=WIDTH, name=None, *, is_legacy=False, has_vision=True):
    """Only its header is like a real one's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "clip")
    if not is_legacy:
        writer.add_type("mmproj")
    if name:
        writer.add_name(name)
    writer.add_bool("clip.has_vision_encoder", has_vision)
    writer.add_uint32("clip.vision.projection_dim", 768 if is_legacy else width)
    writer.add_tensor("mm.2.weight", np.zeros((width, 8), np.float32))
    finish(writer)
    return path


def found(model, **options):
    return model_files(LoadOptions(model=model, draft=None, **options)).projector


SNAPSHOT = ".cache/huggingface/hub/models--org--Repo/snapshots/abc"


@pytest.mark.parametrize(
    ("models", "projector", "details", "belongs"),
    [
        (["any/See-4B-Q4_K_M", "any/Other"], "any/mmproj-see-4b-f16", {}, True),
        (["any/See-4B.Q4_K_M", "any/Other"], "any/See-4B.MMPROJ-Q8_0", {}, True),
        (["any/See-4B"], "any/mmproj-See-4B", {"width": 2 * WIDTH}, False),
        (["any/See-4B"], "any/mmproj-See-4B", {"has_vision": False}, False),
        (["any/See-4B"], "any/mmproj-See-4B", {"is_legacy": True}, True),
        (["any/See-4B"], "any/mmproj-See-4B", {"is_legacy": True, "width": 64}, False),
        (["any/See-4B"], "any/mmproj-See-4B-VL-F16", {}, False),
        (["any/See-4B"], "any/mmproj-F16", {}, False),
        (["any/See-4B", "any/Other"], "any/mmproj-F16", {"name": "see 4b"}, True),
        (["see-4b-GGUF/See-4B-Q8_0", "see-4b-GGUF/See-4B-Q4_0"], "see-4b-GGUF/mmproj-F16", {}, True),
        (["see-4b-GGUF/See-4B-Q8_0", "see-4b-GGUF/Other"], "see-4b-GGUF/mmproj-F16", {}, False),
        ([".lmstudio/models/org/Repo/See-Q8_0"], ".lmstudio/models/org/Repo/mmproj-model-f16", {}, True),
        ([f"{SNAPSHOT}/Q8_0/See-Q8_0"], f"{SNAPSHOT}/mmproj-F16", {}, True),
    ],
)
def test_only_its_own_projector_is_taken(machine, models, projector, details, belongs):
    paths = [write_model(machine / f"{name}.gguf", layers=1, keys={"general.name": "See-4B"}) for name in models]
    projector = write_projector(machine / f"{projector}.gguf", **details)
    assert found(paths[0]) == (projector if belongs else None)


def test_ollamas_manifest_names_it(machine, tiny):
    root = machine / ".ollama/models"
    in_ollama(root, "registry.ollama.ai/library/blind/1", tiny, "a")
    in_ollama(root, "registry.ollama.ai/library/sees/1", tiny, "b")
    manifest = root / "manifests/registry.ollama.ai/library/sees/1"
    layers = json.loads(manifest.read_text())["layers"]
    layers.append({"mediaType": "application/vnd.ollama.image.projector", "digest": "sha256:c"})
    manifest.write_text(json.dumps({"layers": layers}))
    projector = write_projector(root / "blobs/sha256-c")
    assert (found("sees:1"), found("blind:1")) == (projector, None)


def test_a_named_projector_is_checked_and_none_is_none(machine, tiny):
    model = put(tiny, Path("models/see.gguf"))
    Path("models/mmproj-see-F16.gguf").write_text("damaged")
    beside = write_projector(Path("models/mmproj-see-Q8_0.gguf"))
    named = write_projector(Path("eyes.gguf"))
    assert model_files(LoadOptions(model="see")).paths == [model, beside]
    assert [found("see", mmproj=each) for each in ("none", None, "eyes.gguf")] == [None, None, named]
    narrow = write_projector(Path("narrow.gguf"), 64)
    for path, message in (tiny, "not a projector"), (narrow, "64 wide, and the model's are 256"), ("no", "Cannot read"):
        with pytest.raises(ModelError, match=message):
            found("see", mmproj=path)


@pytest.mark.parametrize(
    ("model", "projector"),
    [("a-Q8_0.gguf", "mmproj-a-f16.gguf"), ("b-Q8_0.gguf", None), ("c/c-Q8_0.gguf", "c/mmproj-F32.gguf")],
)
def test_a_repository_of_several_models_gives_each_its_own(model, projector):
    paths = ["a-Q8_0.gguf", "b-Q8_0.gguf", "c/c-Q8_0.gguf", "mmproj-a-Q8_0.gguf", "mmproj-a-f16.gguf"]
    assert choose_projector(model, [*paths, "c/mmproj-F32.gguf"]) == projector


def test_it_is_pulled_listed_and_removed_with_the_last_quantization(machine, home, tiny, tmp_path):
    with stand_in_hub() as hub:
        hub.files |= {f"org/See/see-{quantization}.gguf": tiny.read_bytes() for quantization in ("Q8_0", "Q4_0")}
        hub.files["org/See/mmproj-F16.gguf"] = write_projector(tmp_path / "p.gguf").read_bytes()
        hub.files["org/See/mmproj-F32.gguf"] = b"unwanted"
        outputs = [localspec("pull", name, env=hub.environment).stdout for name in ("org/See:Q8_0", "org/See:Q4_0")]
    projector = catalog.repository_store() / "org/See/mmproj-see-F16.gguf"
    assert [output.splitlines()[-1] for output in outputs] == [str(projector)] * 2
    assert len(hub.downloads) == 3
    assert listed()["org/See:Q8_0"]["projector"] == str(projector)
    text = localspec("list").stdout
    assert (text.count("images"), text.count("a projector"), "unusable" in text) == (2, 1, False)
    assert "mmproj" not in localspec("rm", "org/See:Q8_0").stdout
    assert str(projector) in localspec("rm", "org/See").stdout
    assert list(home.rglob("*.gguf")) == []


def test_pull_adds_the_projector_to_a_model_that_was_stored_without_it(machine, home, tiny, tmp_path):
    entry = catalog.find("smolvlm-256m")
    put(tiny, entry.path)
    with stand_in_hub() as hub:
        assert localspec("pull", entry.name, env=hub.environment).stdout == f"{entry.path}\n"
        hub.files[f"{entry.repository}/{entry.file}"] = tiny.read_bytes()
        hub.files[f"{entry.repository}/mmproj-model-f16.gguf"] = write_projector(tmp_path / "p.gguf").read_bytes()
        localspec("pull", entry.name, env=hub.environment)
    assert len(hub.downloads) == 1
    assert found(entry.name).name == "mmproj-SmolVLM-256M-Instruct-F16.gguf"
    dropped_in = write_projector(entry.path.with_name("SmolVLM-256M-Instruct.mmproj-Q8_0.gguf"))
    localspec("rm", entry.name)
    assert list(home.rglob("*.gguf")) == [dropped_in]
