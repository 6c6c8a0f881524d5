"""From what the user typed to a model's file."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path

from localspec.data.options import PathOrName
from localspec.errors import ModelError
from localspec.hub import catalog, reference
from localspec.hub.client import RefusedError
from localspec.hub.discover import STORE, Found, Scan, folded
from localspec.hub.pull import pull, pull_reference
from localspec.system import files

_MAX_COMPARED_LENGTH = 200


def resolve(
    name: PathOrName | None, scan: Scan | None = None, *, with_head: bool = False, with_projector: bool = False
) -> Path:
    """A path, or a name that `list` shows. Failing those, a catalog name or a repository, which is downloaded.

    `with_head` also downloads a draft head that lies beside the model in its repository, and
    `with_projector` its projector.
    """
    typed = catalog.DEFAULT_MODEL if name is None else os.fspath(name)
    path = files.expand(typed)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        return path
    scan = scan or Scan()
    models = scan.models()
    if (found := find(typed, models)) and not _is_unfinished(found, typed):
        return found.path
    scan.note_download()
    if entry := catalog_entry(typed):
        return pull(entry, with_projector=with_projector)
    if typed and os.path.isdir(path):  # noqa: PTH112
        raise ModelError(f"{path} is a folder. Name a .gguf file.")
    if wanted := reference.parse(typed):
        try:
            return pull_reference(wanted, with_head=with_head, with_projector=with_projector)
        except RefusedError as error:
            raise ModelError(f"{error} {suggestion(typed, models)}".strip()) from error
    raise ModelError(
        f"No model file or name '{typed[:_MAX_COMPARED_LENGTH]}'. {suggestion(typed, models)}Give a .gguf file's "
        "path, org/repo[:QUANT], or a name from `localspec list` or `localspec list --catalog`."
    )


def resolve_name(typed: str, scan: Scan) -> Path:
    """As `resolve` with all that comes with the model, for a name from the network: it is never taken as a path."""
    models = scan.models()
    if (found := find(typed, models)) and not _is_unfinished(found, typed):
        return found.path
    scan.note_download()
    if entry := catalog_entry(typed):
        return pull(entry, with_projector=True)
    if wanted := reference.parse(typed):
        return pull_reference(wanted, with_head=True, with_projector=True)
    raise ModelError(
        f"No model is named '{typed[:_MAX_COMPARED_LENGTH]}'. {suggestion(typed, models)}Give org/repo[:QUANT] of a "
        "Hugging Face repository, or a name from `localspec list --catalog`."
    )


def _is_unfinished(model: Found, typed: str) -> bool:
    """A download that was killed while it moved a split model's parts has left them without the first."""
    return model.origin == STORE and not os.path.lexists(model.path) and reference.parse(typed) is not None


def catalog_entry(typed: str) -> catalog.Entry | None:
    """Also as Ollama would spell it: llama3.2:3b for llama-3.2-3b."""
    if ":" not in typed or "/" in typed:
        return catalog.find(typed)
    spelled = _without_dashes(typed.removesuffix(reference.LATEST).replace(":", "-"))
    fitting = (entry for entry in catalog.entries() if spelled in map(_without_dashes, (entry.name, *entry.aliases)))
    return next(fitting, None)


def _without_dashes(name: str) -> str:
    return name.lower().replace("-", "")


def find(typed: str, models: Sequence[Found]) -> Found | None:
    """The model on disk that this means. A name in the list wins over a file's name."""
    matching = [model for model in models if model.answers_to(typed)]
    matching.sort(key=lambda model: folded(model.name) != folded(typed))
    matching = matching or [model for model in models if model.answers_to(typed.removesuffix(reference.LATEST))]
    if not matching and (entry := catalog_entry(typed)):
        matching = [model for model in models if model.answers_to(entry.file)]
    if not matching and (wanted := reference.parse(typed)):
        matching = [model for model in models if folded(model.repository or "") == folded(wanted.folder)]
        if wanted.file:
            matching = [model for model in matching if model.answers_to(wanted.file.rpartition("/")[2])]
        elif wanted.quantization:
            tags = folded(f":{wanted.quantization}"), folded(f":UD-{wanted.quantization}")
            matching = [model for model in matching if folded(model.name).endswith(tags)]
        else:
            matching = [model for model in matching if not reference.is_companion(model.path.name)]
        matching.sort(key=lambda model: reference.preference(model.path.name))
    return matching[0] if matching else None


def suggestion(typed: str, models: Sequence[Found]) -> str:
    names = {folded(name): name for name in [*(e.name for e in catalog.entries()), *(model.name for model in models)]}
    typed = folded(typed[:_MAX_COMPARED_LENGTH])
    close = difflib.get_close_matches(typed, names, n=1, cutoff=0.7)
    close += [name for name in names if len(typed) > 2 and typed in name and name not in close]
    return f"Did you mean {' or '.join(names[name] for name in close[:3])}? " if close else ""
