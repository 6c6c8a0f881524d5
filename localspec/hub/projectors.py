"""Which projector (mmproj) belongs to a model. Another model's may load without an error, and then sees nonsense."""

import os
from pathlib import Path

from localspec.backend.header import Header, read_sidecar
from localspec.data.options import PathOrName
from localspec.errors import BadFileError, ModelError
from localspec.hub.discover import Scan, ollama_layers
from localspec.hub.reference import (
    family,
    is_companion,
    is_projector,
    name_key,
    projector_preference,
    quantization_in,
    stored_projector_name,
)
from localspec.system import files


def resolve_projector(mmproj: PathOrName | None, model: Header, scan: Scan) -> Path | None:
    if mmproj is None or mmproj == "none":
        return None
    if mmproj == "auto":
        return projector_of(model, scan)
    path = files.expand(mmproj)
    if why_unfit := _why_unfit(read_sidecar(path), model):
        raise ModelError(
            f"{path} cannot read images for {scan.name_of(model.path)}: {why_unfit}. Give --mmproj the mmproj file "
            "that was published with the model."
        )
    return path


def projector_of(model: Header, scan: Scan) -> Path | None:
    if model.task != "generate" or model.is_only_a_head:
        return None
    if model.path.name.startswith("sha256-"):
        return next((path for path in _in_manifests(model.path, scan) if _read_if_fit(path, model)), None)
    beside = [path for folder in _folders(model.path) for path in scan.projectors_in(folder)]
    beside.sort(key=lambda path: projector_preference(path.name, model.path.name))
    for path in beside:
        projector = _read_if_fit(path, model)
        if projector and (_shares_its_name(projector, model) or _has_the_folder_to_itself(model.path, path, scan)):
            return path
    return None


def _in_manifests(blob: Path, scan: Scan) -> list[Path]:
    manifests = [model.manifest for model in scan.ollama_models if model.manifest and model.path == blob]
    layers = [ollama_layers(manifest, blob.parent) for manifest in manifests]
    return [each["projector"] for each in layers if "projector" in each]


def _folders(model: Path) -> list[Path]:
    """A repository keeps a large model's parts in a folder named after their quantization, below the projector."""
    folder = model.parent
    return [folder, folder.parent] if quantization_in(folder.name) == folder.name.upper() else [folder]


def _read_if_fit(path: Path, model: Header) -> Header | None:
    try:
        projector = read_sidecar(path)
    except BadFileError:
        return None
    return None if _why_unfit(projector, model) else projector


def _why_unfit(projector: Header, model: Header) -> str | None:
    if projector.architecture != "clip":
        return "it is not a projector"
    if not projector.metadata.get("clip.has_vision_encoder"):
        return "it has no vision encoder"
    width = model.number("embedding_length")
    stated = projector.number("vision.projection_dim")
    if stated == width:
        return None
    if projector.metadata.get("general.type") == "mmproj":
        return f"it makes embeddings {stated:,} wide, and the model's are {width:,}"
    # LLaVA's and MiniCPM-V's own converters state the encoder's width there, or none.
    if any(width in tensor.shape for name, tensor in projector.tensors.items() if not name.startswith("v.")):
        return None
    return f"it makes no embeddings {width:,} wide, as the model's are"


def _shares_its_name(projector: Header, model: Header) -> bool:
    """By their files' names, or by the names inside them."""
    stated = [str(header.metadata.get("general.name", "")) for header in (projector, model)]
    pairs = (family(projector.path.name), family(model.path.name)), stated
    return any(name_key(first) and name_key(first) == name_key(second) for first, second in pairs)


def _has_the_folder_to_itself(model: Path, projector: Path, scan: Scan) -> bool:
    """Whether the folder is a repository's or is named after the model, and holds no other."""
    folder = projector.parent
    own = name_key(family(model.name))
    models = (path for path in scan.gguf_files_in(folder) if not is_companion(path.name))
    if any(name_key(family(path.name)) != own for path in models):
        return False
    folder_name = name_key(os.path.basename(os.path.abspath(folder)))  # noqa: PTH100, PTH119 - it may be "."
    return bool(own and own in folder_name) or scan.is_in_a_repository(model)


def orphans(model: Path, scan: Scan) -> list[Path]:
    """The projectors that were downloaded with a model, unless another of its quantizations still needs them."""
    own = family(model.name).lower()
    named = [path for path in scan.gguf_files_in(model.parent) if family(path.name).lower() == own and path != model]
    if not all(is_projector(path.name) for path in named):
        return []
    return [path for path in named if path.name == stored_projector_name(path.name, model.name)]
