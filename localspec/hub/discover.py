"""Finds the GGUF files on this machine, where other programs keep them too. No model file is opened."""

import functools
import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from localspec.backend.header import SPLIT_PART, parts_of
from localspec.errors import InvalidInputError
from localspec.hub import catalog
from localspec.hub.reference import is_companion, is_later_part, is_projector, quantization_in
from localspec.system import files

STORE = "localspec"
_MAX_DEPTH = 6
_MAX_FOLDERS = 20_000
_OLLAMA_LAYER = "application/vnd.ollama.image."
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")


class Found(NamedTuple):
    name: str
    path: Path
    origin: str
    repository: str | None = None
    manifest: Path | None = None  # Ollama's

    def answers_to(self, typed: str) -> bool:
        names = self.name, self.name.removesuffix(":latest"), self.path.name, _stem(self.path)
        return folded(typed) in map(folded, names)


def folded(name: str) -> str:
    """macOS stores accents apart from their letters, and people type them joined."""
    return unicodedata.normalize("NFC", name).casefold()


class Scan:
    """What one command finds on disk. A folder is read when it is first needed, and not again."""

    def __init__(self) -> None:
        self._stored: list[Found] | None = None
        self.has_downloaded = False
        self._in_repositories: set[str] | None = None
        self.gguf_files_in = functools.cache(_gguf_files_in)
        self.projectors_in = functools.cache(self._projectors_in)

    def models(self) -> list[Found]:
        if self._stored is None:
            self._stored = list(_store())
        return _named_apart([*self._local, *self._stored, *self._in_hub_caches, *self.ollama_models, *self._in_apps])

    def note_download(self) -> None:
        self._stored = None
        self.has_downloaded = True
        self._in_repositories = None
        self.gguf_files_in.cache_clear()
        self.projectors_in.cache_clear()

    def is_in_a_repository(self, path: Path) -> bool:
        if self._in_repositories is None:
            self._in_repositories = {os.path.realpath(model.path) for model in self.models() if model.repository}
        return os.path.realpath(path) in self._in_repositories

    def _projectors_in(self, folder: Path) -> list[Path]:
        return [path for path in self.gguf_files_in(folder) if is_projector(path.name)]

    def name_of(self, path: Path) -> str:
        """For display. Ollama's files are named by their hashes."""
        if path.name.startswith("sha256-"):
            return next((model.name for model in self.ollama_models if model.path == path), path.name)
        return path.name.removesuffix(".gguf")

    @functools.cached_property
    def ollama_models(self) -> list[Found]:
        return list(_ollama())

    @functools.cached_property
    def _local(self) -> list[Found]:
        return list(_loose(Path("models"), "./models"))

    @functools.cached_property
    def _in_hub_caches(self) -> list[Found]:
        return list(_hub_caches())

    @functools.cached_property
    def _in_apps(self) -> list[Found]:
        return [*_lm_studio(), *_llama_cpp()]


def discover() -> list[Found]:
    return Scan().models()


def _named_apart(models: Iterable[Found]) -> list[Found]:
    """Where two models would share a name, the later gets its origin, or else its path."""
    found: dict[str, Found] = {}
    for model in models:
        names = model.name, f"{model.origin.lower().replace(' ', '-').lstrip('./')}:{model.name}", str(model.path)
        earlier = found.get(folded(model.name))
        if not earlier or os.path.realpath(earlier.path) != os.path.realpath(model.path):
            name = next((name for name in names if folded(name) not in found), str(model.path))
            found[folded(name)] = model._replace(name=name)
    return list(found.values())


def _store() -> Iterator[Found]:
    for path in _gguf_files(catalog.store()):
        if catalog.repository_store() in path.parent.parents:
            yield _in_repository(path, path.parent.relative_to(catalog.repository_store()).as_posix(), STORE)
        else:
            entry = catalog.find(path.name)
            yield Found(entry.name if entry else _stem(path), path, STORE)


def _hub_caches() -> Iterator[Found]:
    default = _setting("HF_HOME", _cache_home() / "huggingface") / "hub"
    cache = _setting("HF_HUB_CACHE", _setting("HUGGINGFACE_HUB_CACHE", default))
    origins = {cache: "Hugging Face"}
    origins.setdefault(_setting("LLAMA_CACHE", cache), "llama.cpp")
    for root, origin in origins.items():
        for folder in _entries(root):
            if not folder.name.startswith("models--"):
                continue
            seen = set()
            current = small_text(folder / "refs/main")
            for snapshot in sorted(_entries(folder / "snapshots"), key=lambda snapshot: snapshot.name != current):
                for path in _gguf_files(snapshot):
                    if path.name not in seen:
                        seen.add(path.name)
                        yield _in_repository(path, folder.name.removeprefix("models--").replace("--", "/", 1), origin)


def _ollama() -> Iterator[Found]:
    own = Path.home() / ".ollama/models"
    for root in dict.fromkeys([_setting("OLLAMA_MODELS", own), own, _OLLAMA_SERVICE]):
        for manifest in _files(root / "manifests"):
            *name, tag = manifest.relative_to(root / "manifests").parts
            if name and name[0].endswith(".ollama.ai"):
                name = name[2:] if name[1:2] == ["library"] else name[1:]
            if path := ollama_layers(manifest, root / "blobs").get("model"):
                yield Found(f"{'/'.join(name)}:{tag}", path, "Ollama", manifest=manifest)


def ollama_layers(manifest: Path, blobs: Path) -> dict[str, Path]:
    """Each one's file, by its kind."""
    layers: dict[str, Path] = {}
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):  # not a manifest
        for layer in json.loads(small_text(manifest))["layers"]:
            kind = layer["mediaType"].removeprefix(_OLLAMA_LAYER)
            layers.setdefault(kind, blobs / Path(layer["digest"].replace(":", "-")).name)
    return layers


def _lm_studio() -> Iterator[Found]:
    pointed = small_text(Path.home() / ".lmstudio-home-pointer")
    homes = [*([Path(pointed)] if pointed else []), Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    for root in dict.fromkeys(root for home in homes for root in _lm_studio_folders(home)):
        for path in _gguf_files(root):
            folders = path.relative_to(root).parts[:-1]
            yield (
                _in_repository(path, "/".join(folders[:2]), "LM Studio")
                if folders
                else Found(_stem(path), path, "LM Studio")
            )


def _lm_studio_folders(home: Path) -> Iterator[Path]:
    with suppress(ValueError, KeyError, TypeError, RecursionError):  # it has no such setting
        chosen = files.expand(json.loads(small_text(home / "settings.json"))["downloadsFolder"])
        if chosen.is_absolute():
            yield chosen
    yield home / "models"


def _llama_cpp() -> Iterator[Found]:
    caches = {"darwin": Path.home() / "Library/Caches", "win32": _setting("LOCALAPPDATA", Path.home())}
    root = _setting("LLAMA_CACHE", caches.get(sys.platform, _cache_home()) / "llama.cpp")
    return (model for model in _loose(root, "llama.cpp") if "snapshots" not in model.path.relative_to(root).parts)


def _loose(root: Path, origin: str) -> Iterator[Found]:
    return (Found(_stem(path), path, origin) for path in _gguf_files(root))


def _in_repository(path: Path, repository: str, origin: str) -> Found:
    tag = None if is_companion(path.name) else quantization_in(path.name)
    return Found(f"{repository}:{tag or _stem(path)}", path, origin, repository)


def _stem(path: Path) -> str:
    return Path(SPLIT_PART.sub(r"\3", path.name)).stem if path.suffix.lower() == ".gguf" else path.name


def _gguf_files(root: Path) -> Iterator[Path]:
    """A split model counts once. One that lacks its first part is still given, to be reported."""
    firsts = (parts_of(path)[0] if is_later_part(path.name) else path for path in _files(root))
    return iter(dict.fromkeys(path for path in firsts if path.suffix.lower() == ".gguf"))


def _gguf_files_in(folder: Path) -> list[Path]:
    """Not in the folders below it."""
    return [path for path in sorted(folder.glob("[!.]*.[gG][gG][uU][fF]")) if not is_later_part(path.name)]


def _files(root: Path) -> Iterator[Path]:
    """Follows links, but enters no folder twice."""
    folders = [(root, 0)]
    entered: set[str] = set()
    while folders and len(entered) < _MAX_FOLDERS:
        folder, depth = folders.pop(0)
        with suppress(OSError, ValueError):
            if (real := os.path.realpath(folder)) in entered:
                continue
            entered.add(real)
            for path in _entries(folder):
                if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir can raise
                    yield path
                elif depth < _MAX_DEPTH:
                    folders.append((path, depth + 1))


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (OSError, ValueError):
        return []


def small_text(path: Path) -> str:
    try:
        return files.read_text(path).strip() if path.is_file() and path.stat().st_size < 1 << 20 else ""
    except (OSError, InvalidInputError):
        return ""


def _setting(variable: str, default: Path) -> Path:
    chosen = os.environ.get(variable)
    return files.expand(chosen) if chosen else default


def _cache_home() -> Path:
    return _setting("XDG_CACHE_HOME", Path.home() / ".cache")
