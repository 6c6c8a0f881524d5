"""The system message and the options that an Ollama model was made with."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from localspec.data.options import PathOrName
from localspec.hub.discover import Scan, ollama_layers, small_text
from localspec.hub.names import find

_SAME_NAMES = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
    "stop",
)
_OPTIONS = {**{name: name for name in _SAME_NAMES}, "num_predict": "max_tokens"}


class Modelfile(NamedTuple):
    name: str = ""
    system: str = ""
    options: Mapping[str, Any] = {}


def modelfile_of(typed: PathOrName | None, path: Path, scan: Scan) -> Modelfile:
    """Several of Ollama's models can share one file, so only a name leads to a Modelfile."""
    if typed is None or not path.name.startswith("sha256-"):
        return Modelfile()
    models = [model for model in scan.ollama_models if model.path == path]
    # A name that another program's model has too is listed with its origin.
    found = find(os.fspath(typed), models) or find(os.fspath(typed).removeprefix("ollama:"), models)
    if not found or not found.manifest:
        return Modelfile()
    layers = ollama_layers(found.manifest, path.parent)
    options = {}
    with suppress(KeyError, ValueError, AttributeError, RecursionError):  # it has none that can be read
        parameters = json.loads(small_text(layers["params"]))
        options = {_OPTIONS[name]: value for name, value in parameters.items() if name in _OPTIONS}
    return Modelfile(found.name, small_text(layers["system"]) if "system" in layers else "", options)
