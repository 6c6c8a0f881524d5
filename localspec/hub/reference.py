"""`org/repo[:QUANT]` and hub URLs, and which of a repository's files they mean."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import quote, unquote

from localspec.backend.header import SPLIT_PART
from localspec.errors import ModelError

LATEST = ":latest"  # Ollama's clients add it to a name with no tag
_WORD = r"[A-Za-z0-9](?:[\w.-]{0,94}[A-Za-z0-9_])?"
_NAME = re.compile(rf"({_WORD}/{_WORD})(?::([\w.-]{{1,200}}))?", re.ASCII)
_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/({_WORD}/{_WORD})"
    r"(?::([\w.-]{1,200})|/(?:blob|resolve|tree)/([^/?#]+)(?:/([^?#]*))?)?/?(?:\?([^#]*))?(?:#.*)?",
    re.ASCII | re.IGNORECASE,
)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d(?:_(?:\d|[KSML]|X{1,2}[SL]|NL)){1,3}|B?F16|FP?16|F32|MXFP4(?:_MOE)?))(?![a-z0-9])",
    re.IGNORECASE,
)
# What a repository's name alone means, best first.
_PREFERRED = ("Q4_K_M", "UD-Q4_K_XL", "Q4_K_S", "Q4_0", "IQ4_XS", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0")
# How a head's file name starts, in order of preference. Those that draft a token a pass cost least on a CPU.
_HEADS = ("mtp-", "eagle3", "dspark", "dflash")
_COMPANIONS = ("imatrix", *_HEADS)
# Further into a name these may also be a model's own words. llama.cpp skips "mtp-" only in lower case.
_HEAD_WORD = re.compile(r"eagle3|dspark|dflash", re.IGNORECASE)
_MTP_WORD = "mtp-"
# A projector is small beside its model, and loses more from quantization.
_PREFERRED_PROJECTORS = ("F16", "BF16", "Q8_0", "F32")


class Reference(NamedTuple):
    repository: str
    quantization: str | None = None
    file: str | None = None
    revision: str = "main"

    @property
    def folder(self) -> str:
        """In the store, and in `list`. Two revisions' files can have the same name."""
        return self.repository if self.revision == "main" else f"{self.repository}@{quote(self.revision, safe='')}"

    @classmethod
    def stored_in(cls, folder: str) -> "Reference":
        repository, _, revision = folder.partition("@")
        return cls(repository, revision=unquote(revision) or "main")


def parse(text: str) -> Reference | None:
    text = text.removesuffix(LATEST)
    if url := _URL.fullmatch(text):
        shown = re.search(r"show_file_info=([^&]+)", url[5] or "")
        path = unquote(shown[1] if shown else url[4] or "")
        return Reference(url[1], url[2], path if path.lower().endswith(".gguf") else None, unquote(url[3] or "main"))
    name = _NAME.fullmatch(text)
    # A mistyped path must not be sent to the hub.
    if not name or name[1].lower().endswith(".gguf") or os.path.isdir(text.partition("/")[0]):  # noqa: PTH112
        return None
    return Reference(name[1], name[2])


def quantization_in(file_name: str) -> str | None:
    found = _QUANTIZATION.findall(file_name)
    return found[-1].upper() if found else None


def is_companion(file_name: str) -> bool:
    """Whether the name is that of a file which goes with a model, and is not one."""
    return file_name.lower().startswith(_COMPANIONS) or is_projector(file_name)


def _may_be_a_companion(path: str) -> bool:
    name = PurePosixPath(path).name
    return bool(_HEAD_WORD.search(name)) or _MTP_WORD in name or ("imatrix" in name and not quantization_in(name))


def is_projector(file_name: str) -> bool:
    return "mmproj" in file_name.lower()


def family(file_name: str) -> str:
    """What the names of a model's quantizations and of its projectors have in common."""
    stem = re.sub(r"(?i)\.gguf$|mmproj", "", SPLIT_PART.sub("", file_name))
    return _QUANTIZATION.sub("", stem).strip("-_. ")


def name_key(name: str) -> str:
    """For comparing names, which publishers punctuate as they like."""
    return re.sub(r"[\W_]", "", name).casefold()


def is_named_after(head: str, model: str) -> bool:
    """Whether a head's file name holds a model's, less its quantization."""
    name = family(model).lower()
    return bool(name) and re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", head.lower()) is not None


def is_later_part(file_name: str) -> bool:
    part = SPLIT_PART.search(file_name)
    return part is not None and int(part[1]) > 1


def preference(path: str) -> tuple[int, ...]:
    """Sorts a repository's files: the usual quantization, then its UD- variant, and one file before a split copy."""
    quantization = quantization_in(path) or ""
    plain = quantization.removeprefix("UD-")
    rank = next((rank for rank, name in enumerate(_PREFERRED) if name in (quantization, plain)), len(_PREFERRED))
    return _may_be_a_companion(path), rank, quantization != plain, bool(SPLIT_PART.search(path)), len(path)


def choose(reference: Reference, paths: Sequence[str]) -> list[str]:
    """The paths of the one model that is meant, among a repository's GGUF files."""
    named = [path for path in paths if not is_companion(PurePosixPath(path).name)]
    models = [path for path in named if not _may_be_a_companion(path)] or named
    heads = _heads_among(paths)
    if reference.file:
        whole = SPLIT_PART.sub("", reference.file).lower()
        fitting = [path for path in paths if SPLIT_PART.sub("", path).lower() == whole]
    elif wanted := (reference.quantization or "").upper():
        fitting = [path for path in models if quantization_in(path) in (wanted, f"UD-{wanted}")]
        fitting += [path for path in [*named, *heads] if PurePosixPath(path).stem.upper() == wanted]
    else:
        fitting = models
    names = sorted({quantization_in(path) or path for path in models}) + [PurePosixPath(path).stem for path in heads]
    offered = ", ".join(names)
    if not fitting:
        raise ModelError(
            f"{reference.repository} has no {reference.file or reference.quantization or 'model'}. "
            f"It has: {offered or 'nothing that runs by itself'}. Name one as {reference.repository}:QUANT."
        )
    best = SPLIT_PART.sub("", min(fitting, key=preference))
    return sorted(path for path in paths if SPLIT_PART.sub("", path) == best)


def choose_head(model: str, paths: Sequence[str]) -> str | None:
    """The best draft head for a model's file, among the paths in its repository."""

    def order(path: str) -> tuple[object, ...]:
        name = PurePosixPath(path).name.lower()
        kind = next(rank for rank, start in enumerate(_HEADS) if start in name)
        is_unquantized = "F16" in (quantization_in(name) or "") or quantization_in(name) == "F32"
        return not is_named_after(name, model), kind, is_unquantized, preference(path)

    return min(_heads_among(paths), key=order, default=None)


def projector_preference(file_name: str, model: str) -> tuple[bool, int]:
    quantization = quantization_in(file_name)
    known = _PREFERRED_PROJECTORS
    rank = known.index(quantization) if quantization in known else len(known)
    return name_key(family(file_name)) != name_key(family(model)), rank


def stored_projector_name(file_name: str, model: str) -> str:
    """After its model, since many repositories call theirs the same."""
    return "-".join(filter(None, ["mmproj", family(model), quantization_in(file_name)])) + ".gguf"


def choose_projector(model: str, paths: Sequence[str]) -> str | None:
    """For the model at that path, among the paths in its repository: in its folder or above, and no other model's."""
    own = PurePosixPath(model)
    found = [path for path in map(PurePosixPath, paths) if path.suffix.lower() == ".gguf"]
    others = {name_key(family(path.name)) for path in found if not is_companion(path.name)}
    others -= {name_key(family(own.name))}
    fitting = [
        path
        for path in found
        if is_projector(path.name) and path.parent in own.parents and name_key(family(path.name)) not in others
    ]
    fitting.sort(key=lambda path: (-len(path.parts), projector_preference(path.name, own.name)))
    return str(fitting[0]) if fitting else None


def _heads_among(paths: Sequence[str]) -> list[str]:
    names = {path: PurePosixPath(path).name.lower() for path in paths}
    names = {path: name for path, name in names.items() if name.endswith(".gguf")}
    # If every file has such a word, it is part of the model's name.
    is_telling = not all(_HEAD_WORD.search(name) or is_companion(name) for name in names.values())
    return [path for path, name in names.items() if name.startswith(_HEADS) or (is_telling and _HEAD_WORD.search(name))]
