"""Tells from headers alone what kind of draft head a file holds, and whether it fits a target."""

from dataclasses import dataclass
from typing import Literal

from localspec.backend.header import Header
from localspec.backend.taps import why_untappable
from localspec.errors import BadFileError

Kind = Literal["mtp"]


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    kind: Kind
    header: Header
    taps: tuple[int, ...]
    is_in_the_target: bool = False

    @property
    def bytes_read(self) -> int:
        """By a pass that scores every token."""
        tensors = self.header.tensors
        output = tensors.get("output.weight") or tensors["token_embd.weight"]
        return output.size + sum(
            each.size for name, each in tensors.items() if name.startswith(f"blk.{self.header.layers}.")
        )


def has_an_mtp_head(header: Header) -> bool:
    """A file may state the key and lack the tensors."""
    return f"blk.{header.layers}.nextn.eh_proj.weight" in header.tensors


def head_for(target: Header, draft: Header) -> HeadSpec | None:
    """None if the draft is a model of its own. Raises if it is a head that does not fit."""
    if draft.path != target.path or not has_an_mtp_head(draft):
        return None
    spec = HeadSpec(kind="mtp", header=draft, taps=(target.layers,), is_in_the_target=True)
    if why := why_untappable(target, spec.taps):
        raise BadFileError(f"The head in {draft.path} cannot draft for {target.path.name}: {why}.", why)
    return spec
