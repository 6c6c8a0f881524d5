"""Opens the libraries that ggml's functions are spread over, and has ggml load its backends."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

_SUFFIX = ".dll" if os.name == "nt" else ".so"


def load_backends(llama: ctypes.CDLL) -> list[ctypes.CDLL]:
    """Call it before `llama_backend_init`, which would look for modules in the working folder."""
    folder = Path(llama._name).parent
    # Elsewhere a library's handle also finds its dependencies' functions; on Windows each must be opened.
    linked = [path for path in folder.glob("*ggml*.dll") if path.stem.endswith(("ggml", "ggml-base", "ggml-cpu"))]
    libraries = [llama, *map(_open, linked)]
    # Unless told otherwise, the binding's build puts the modules in site-packages/bin.
    places = folder, folder.parent.parent / "bin"
    modules = next((place for place in places if _cpu_modules(place)), folder)
    loader = next(library for library in libraries if hasattr(library, "ggml_backend_load_all_from_path"))
    loader.ggml_backend_load_all_from_path(os.fsencode(modules))
    if not any(hasattr(library, "ggml_threadpool_new") for library in libraries):
        libraries.append(_best_cpu_module(modules))
    return libraries


def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path), winmode=0)  # as the binding does, so that dependencies are found on the path


def _cpu_modules(folder: Path) -> list[Path]:
    return list(folder.glob(f"*ggml-cpu*{_SUFFIX}"))


def _best_cpu_module(folder: Path) -> ctypes.CDLL:
    """The one that ggml has chosen: each scores how well it suits this CPU, and 0 if it cannot run."""
    scores = {}
    for path in _cpu_modules(folder):
        with suppress(OSError):
            module = _open(path)
            scores[module] = module.ggml_backend_score() if hasattr(module, "ggml_backend_score") else 1
    if not any(scores.values()):
        raise OSError(f"{folder} has no module that this CPU can run")
    return max(scores, key=scores.__getitem__)
