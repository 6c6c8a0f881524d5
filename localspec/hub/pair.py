"""Which models and heads can draft for a target, best first, judged from their headers and from measurements."""

import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from localspec.backend.header import Header
from localspec.backend.heads import HeadSpec
from localspec.backend.token_ids import MAX_PADDING, token_difference
from localspec.data.options import LoadOptions, PathOrName
from localspec.errors import BadFileError, ModelError
from localspec.hub import catalog, measurements, progress
from localspec.hub.catalog import Entry
from localspec.hub.discover import Found, Scan
from localspec.hub.modelfile import Modelfile, modelfile_of
from localspec.hub.names import catalog_entry, find, resolve, resolve_name
from localspec.hub.projectors import projector_of, resolve_projector
from localspec.hub.pull import pull_projector
from localspec.hub.reference import is_named_after
from localspec.hub.usable import read_usable

log = logging.getLogger("localspec")

# A draft must be measured this much faster than lookup alone to count as useful.
USEFUL_SPEED_UP = 1.03
# A draft's weights as a share of those that the target reads for each token.
_BEST_SHARE = 0.08
_MAX_SHARE = 0.3


@dataclass(frozen=True, kw_only=True)
class Candidate:
    name: str
    path: Path | None  # None for a catalog model that is not on disk
    share: float | None = None
    speed_up: float | None = None
    why_unfit: str | None = None
    is_related: bool = False  # a model by its architecture, and a head by its name or repository
    is_catalogs: bool = False
    head: str | None = None  # its kind, if it is one
    is_own: bool = False  # whether it is the head in the target's file


class ModelFiles(NamedTuple):
    target: Path
    draft: Path | None
    name: str
    draft_name: str
    modelfile: Modelfile
    projector: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return _distinct(self.target, self.draft, self.projector)


def model_files(options: LoadOptions) -> ModelFiles:
    """Finds them, downloading what the options name. A model that embeds or reranks has no draft."""
    scan = Scan()
    target = resolve(options.model, scan, with_head=options.draft == "auto", with_projector=options.mmproj == "auto")
    header = read_usable(target)
    projector = resolve_projector(options.mmproj, header, scan)
    draft = _resolve_draft(options.draft, options.model, header, scan)
    modelfile = modelfile_of(options.model, target, scan)
    draft_name = scan.name_of(draft) if draft else ""
    return ModelFiles(target, draft, modelfile.name or scan.name_of(target), draft_name, modelfile, projector)


def pulled_files(name: str) -> list[Path]:
    """A model with its draft and its projector, or a head by itself."""
    scan = Scan()
    return _with_companions(name, resolve(name, scan, with_head=True, with_projector=True), scan)


def pull_by_name(name: str, listener: progress.Progress) -> list[Path]:
    """The same for a name from the network, which is never taken as a path. The listener cancels by raising."""
    scan = Scan()
    with progress.reported_to(listener):
        return _with_companions(name, resolve_name(name, scan), scan)


def _with_companions(name: str, path: Path, scan: Scan) -> list[Path]:
    header = read_usable(path, may_be_a_head=True)
    if header.is_only_a_head or header.task != "generate":
        return [path]
    if not scan.has_downloaded and not projector_of(header, scan) and pull_projector(path):
        scan.note_download()
    return _distinct(path, _resolve_draft("auto", name, header, scan), projector_of(header, scan))


def _distinct(*paths: Path | None) -> list[Path]:
    return list(dict.fromkeys(filter(None, paths)))


def candidates(target: Header, scan: Scan) -> list[Candidate]:
    """The target's own head, every other file on disk, and the catalog's drafts. The unfit come last."""
    models = scan.models()
    measured = measurements.speed_ups(target)
    real_path = os.path.realpath(target.path)
    others = [model for model in models if os.path.realpath(model.path) != real_path]
    itself = next((model for model in models if model not in others), Found(str(target.path), target.path, ""))
    found = [_on_disk(target, itself, model, measured) for model in others]
    if target.head_kind:
        found.append(_on_disk(target, itself, itself._replace(path=target.path), measured))
    for entry in catalog.drafts():
        if not find(entry.name, models) and (not entry.head or _is_catalog_pair(target, entry.file)):
            found.append(_in_catalog(target, entry))
    return sorted(found, key=_order)


def _resolve_draft(draft: PathOrName | None, model: PathOrName | None, target: Header, scan: Scan) -> Path | None:
    """'auto' downloads nothing but the draft of a model that was named from the catalog."""
    if draft is None or draft == "none" or target.task != "generate":
        return None
    if draft != "auto":
        return resolve(draft, scan)
    ranked = candidates(target, scan)
    fit = [candidate for candidate in ranked if not candidate.why_unfit]
    # A head that is meant for another model is no news, and neither is one that was measured as useless.
    meant = (each for each in ranked if each.head and each.is_related and each.why_unfit and each.speed_up is None)
    if not (fit and fit[0].head and fit[0].path) and (refused := next(meant, None)):
        log.warning("The %s head in %s is left out: %s.", refused.head, refused.path, refused.why_unfit)
    typed = catalog.DEFAULT_MODEL if model is None else os.fspath(model)
    is_ollamas = target.path.name.startswith("sha256-")
    is_from_catalog = catalog_entry(typed) is not None and not (is_ollamas or typed.lower().endswith(".gguf"))
    if fit and is_from_catalog and not fit[0].path and fit[0].is_catalogs:
        try:
            return resolve(fit[0].name, scan)
        except ModelError as error:
            log.warning("The draft %s is left out. %s", fit[0].name, error)
    elif fit and not any(candidate.path for candidate in fit):
        log.info("No draft model on disk suits this one. For more speed: localspec pull %s", fit[0].name)
    return next((candidate.path for candidate in fit if candidate.path), None)


def _on_disk(target: Header, itself: Found, model: Found, measured: dict[str, float]) -> Candidate:
    """`itself` is the target, as it was found."""
    is_own = model.path == target.path
    try:
        draft = target if is_own else read_usable(model.path, may_be_a_head=True)
    except BadFileError as error:
        return Candidate(name=model.name, path=model.path, why_unfit=error.problem)
    if draft.task != "generate":
        return Candidate(name=model.name, path=model.path, why_unfit="it is an embedding or reranking model")
    speed_up = measured.get(measurements.identity(draft))
    is_catalogs = _is_catalog_pair(target, model.path.name)
    is_a_head = is_own or draft.is_only_a_head
    share = None
    if is_a_head:
        is_beside_it = model.repository is not None and model.repository == itself.repository
        is_related = is_own or is_catalogs or is_beside_it or is_named_after(model.path.name, target.path.name)
        spec = HeadSpec(draft, target)
        if not (why_unfit := spec.why_unfit()):
            share = spec.bytes_read / _bytes_read(target)
    else:
        is_related = draft.architecture == target.architecture
        share = draft.weight_bytes / _bytes_read(target)
        why_unfit = None if is_catalogs or speed_up is not None else _why_unfit(target, draft, share)
    if not why_unfit and speed_up is not None and speed_up < USEFUL_SPEED_UP:
        why_unfit = f"it was measured at {speed_up:.2f}x lookup alone"
    return Candidate(
        name=model.name,
        path=model.path,
        share=share,
        speed_up=speed_up,
        why_unfit=why_unfit,
        is_related=is_related,
        is_catalogs=is_catalogs,
        head=draft.head_kind if is_a_head else None,
        is_own=is_own,
    )


def _why_unfit(target: Header, draft: Header, share: float) -> str | None:
    if share > _MAX_SHARE:
        return _too_large(share)
    try:
        difference = token_difference(target, draft)
    except BadFileError as error:
        return error.problem
    return difference and f"it has another tokenizer ({difference}), so it is used only if named or measured as useful"


def _in_catalog(target: Header, entry: Entry) -> Candidate:
    share = entry.megabytes * 10**6 / _bytes_read(target)
    why_unfit = None
    is_catalogs = _is_catalog_pair(target, entry.file)
    if not is_catalogs and abs(entry.vocabulary - target.vocabulary_size) > MAX_PADDING:
        why_unfit = f"it has another tokenizer ({entry.vocabulary:,} tokens against {target.vocabulary_size:,})"
    elif not is_catalogs and share > _MAX_SHARE:
        why_unfit = _too_large(share)
    is_related = target.architecture.startswith(entry.architecture)
    return Candidate(
        name=entry.name,
        path=None,
        share=share,
        why_unfit=why_unfit,
        is_related=is_related,
        is_catalogs=is_catalogs,
        head=entry.head,
    )


def _is_catalog_pair(target: Header, draft_file: str) -> bool:
    entry = catalog.find(target.path.name)
    draft = catalog.find(draft_file)
    return bool(entry and draft and entry.draft == draft.name)


def _bytes_read(target: Header) -> float:
    """A mixture of experts reads only some of its weights for each token."""
    in_experts = sum(tensor.size for name, tensor in target.tensors.items() if "_exps." in name)
    unused = 1 - target.number("expert_used_count", 1) / max(target.number("expert_count"), 1)
    return max(target.weight_bytes - in_experts * max(unused, 0), 1)


def _too_large(share: float) -> str:
    return f"it is too large to pay: {share:.0%} of what the target reads for a token"


def _order(candidate: Candidate) -> tuple[float, ...]:
    """Only a head's name tells which model it was trained on, so one that merely fits comes after the draft models."""
    distance = abs(math.log(candidate.share / _BEST_SHARE)) if candidate.share else math.inf
    is_its_head = bool(candidate.head and candidate.path and candidate.is_related)
    return (
        bool(candidate.why_unfit),
        -(candidate.speed_up or 0),
        not candidate.is_own,
        not is_its_head,
        not candidate.is_catalogs,
        bool(candidate.head),
        not candidate.is_related,
        distance,
    )
