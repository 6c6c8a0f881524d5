"""Which models can draft for a target, best first, judged from their headers and from what has been measured."""

import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gguf import TokenType

from localspec.backend.header import Header, read_header
from localspec.backend.heads import has_an_mtp_head
from localspec.data.options import LoadOptions, PathOrName
from localspec.errors import BadFileError, ModelError
from localspec.hub import catalog, measurements
from localspec.hub.catalog import Entry
from localspec.hub.discover import Found, discover
from localspec.hub.names import find, resolve

log = logging.getLogger("localspec")

# A draft must be measured this much faster than lookup alone to count as useful.
USEFUL_SPEED_UP = 1.03
# A draft's weights as a share of those that the target reads for each token.
_BEST_SHARE = 0.08
_MAX_SHARE = 0.3
_MAX_PADDING = 512
_TEXT_TYPES = (TokenType.NORMAL, TokenType.BYTE)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    name: str
    path: Path | None  # None for a catalog model that is not on disk
    share: float | None = None
    speed_up: float | None = None
    why_unfit: str | None = None
    is_related: bool = False  # by the catalog, or else by architecture
    is_catalogs: bool = False


class ModelFiles(NamedTuple):
    target: Path
    draft: Path | None


def model_files(options: LoadOptions) -> ModelFiles:
    """Finds both, downloading what the options name."""
    target = resolve(options.model)
    return ModelFiles(target, _resolve_draft(options.draft, options.model, read_header(target, skim=True)))


def token_difference(target: Header, draft: Header) -> str | None:
    """Why the two cannot share token ids, if they cannot. Padding and special tokens may differ."""
    if abs(target.vocabulary_size - draft.vocabulary_size) > _MAX_PADDING:
        return f"{draft.vocabulary_size:,} tokens against {target.vocabulary_size:,}"
    pair = draft, target
    if draft.array_bytes("tokenizer.ggml.tokens") == target.array_bytes("tokenizer.ggml.tokens"):
        return None
    texts = [header.array("tokenizer.ggml.tokens") for header in pair]
    kinds = [
        header.array("tokenizer.ggml.token_type") or [TokenType.NORMAL] * header.vocabulary_size for header in pair
    ]
    for token, (ours, theirs, our_kind, their_kind) in enumerate(zip(*texts, *kinds, strict=False)):
        if ours != theirs and our_kind in _TEXT_TYPES and their_kind in _TEXT_TYPES:
            return f"token {token} differs"
    return None


def candidates(target: Header) -> list[Candidate]:
    """Every other model on disk and each of the catalog's drafts. The unfit come last."""
    models = discover()
    measured = measurements.speed_ups(target)
    real_path = os.path.realpath(target.path)
    found = [_on_disk(target, model, measured) for model in models if os.path.realpath(model.path) != real_path]
    found += [_in_catalog(target, entry) for entry in catalog.drafts() if not find(entry.name, models)]
    return sorted(found, key=_order)


def _resolve_draft(draft: PathOrName | None, model: PathOrName | None, target: Header) -> Path | None:
    """'auto' downloads nothing but the draft of a model that was named from the catalog."""
    if draft is None or draft == "none":
        return None
    if draft != "auto":
        return resolve(draft)
    if has_an_mtp_head(target):
        return target.path
    fit = [candidate for candidate in candidates(target) if not candidate.why_unfit]
    typed = catalog.DEFAULT_MODEL if model is None else os.fspath(model)
    is_from_catalog = catalog.find(typed) is not None and not typed.lower().endswith(".gguf")
    if fit and is_from_catalog and not fit[0].path and fit[0].is_catalogs:
        try:
            return resolve(fit[0].name)
        except ModelError as error:
            log.warning("The draft %s is left out. %s", fit[0].name, error)
    elif fit and not any(candidate.path for candidate in fit):
        log.info("No draft model on disk suits this one. For more speed: localspec pull %s", fit[0].name)
    return next((candidate.path for candidate in fit if candidate.path), None)


def _on_disk(target: Header, model: Found, measured: dict[str, float]) -> Candidate:
    try:
        draft = read_header(model.path, skim=True)
        share = draft.weight_bytes / _bytes_read(target)
        speed_up = measured.get(measurements.identity(draft))
        is_catalogs = _is_catalog_pair(target, model.path.name)
        why_unfit = None
        if speed_up is not None:
            why_unfit = None if speed_up >= USEFUL_SPEED_UP else f"it was measured at {speed_up:.2f}x lookup alone"
        elif share > _MAX_SHARE and not is_catalogs:
            why_unfit = _too_large(share)
        elif not is_catalogs and (difference := token_difference(target, draft)):
            why_unfit = f"it has another tokenizer ({difference}), so it is used only if named or measured as useful"
    except BadFileError as error:
        return Candidate(name=model.name, path=model.path, why_unfit=error.problem)
    return Candidate(
        name=model.name,
        path=model.path,
        share=share,
        speed_up=speed_up,
        why_unfit=why_unfit,
        is_related=draft.architecture == target.architecture,
        is_catalogs=is_catalogs,
    )


def _in_catalog(target: Header, entry: Entry) -> Candidate:
    share = entry.megabytes * 10**6 / _bytes_read(target)
    why_unfit = None
    is_catalogs = _is_catalog_pair(target, entry.file)
    if not is_catalogs and abs(entry.vocabulary - target.vocabulary_size) > _MAX_PADDING:
        why_unfit = f"it has another tokenizer ({entry.vocabulary:,} tokens against {target.vocabulary_size:,})"
    elif not is_catalogs and share > _MAX_SHARE:
        why_unfit = _too_large(share)
    is_related = target.architecture.startswith(entry.architecture)
    return Candidate(
        name=entry.name, path=None, share=share, why_unfit=why_unfit, is_related=is_related, is_catalogs=is_catalogs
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


def _order(candidate: Candidate) -> tuple[bool, float, bool, bool, float]:
    distance = abs(math.log(candidate.share / _BEST_SHARE)) if candidate.share else math.inf
    measured = candidate.speed_up or 0
    return bool(candidate.why_unfit), -measured, not candidate.is_catalogs, not candidate.is_related, distance
