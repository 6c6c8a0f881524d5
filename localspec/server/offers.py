"""A model that the server offers, and what is known of it without loading it."""

import functools
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from localspec.backend.header import Header
from localspec.data.events import Task
from localspec.data.options import MAX_DEFAULT_CONTEXT, LoadOptions
from localspec.data.request import Settings
from localspec.hub.pair import ModelFiles, model_files
from localspec.hub.usable import read_usable
from localspec.server.ipc import Loaded

_CAPABILITIES: dict[Task, str] = {"generate": "completion", "embed": "embedding", "rerank": "rerank"}
_THINKING = re.compile(r"<think>|enable_thinking|reasoning_content|reasoning_effort|\[THINK\]")


class Terms(NamedTuple):
    """What a request asks of its model's stay in memory."""

    context_size: int = 0  # at least, where memory allows
    keep_alive: float | None = None  # idle seconds from now on, or None to leave them as they are


@dataclass(kw_only=True, eq=False)
class Offer:
    name: str
    header: Header
    modified: float
    options: LoadOptions
    settings: Settings  # the defaults of its requests
    system: str = ""
    aliases: tuple[str, ...] = ()
    projector: Path | None = None
    files: ModelFiles | None = None  # if they were found once and for all
    loaded: Loaded | None = None  # as it last ran, which is surer than what its header suggests

    @functools.cached_property
    def task(self) -> Task:
        return self.header.task

    @property
    def trained_context(self) -> int:
        return self.header.number("context_length")

    @property
    def default_context(self) -> int:
        asked = self.options.ctx_size
        if asked and self.task == "generate":
            return asked
        size = asked or MAX_DEFAULT_CONTEXT
        return min(size, self.trained_context or size)

    @functools.cached_property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.header.tensors.values())

    @property
    def parameter_size(self) -> str:
        count = self.parameter_count
        return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"

    @property
    def chat_template(self) -> str:
        return (
            self.loaded.chat_template if self.loaded else str(self.header.metadata.get("tokenizer.chat_template", ""))
        )

    @property
    def reads_images(self) -> bool:
        return bool(self.loaded.info.projector_path if self.loaded else self.projector)

    @property
    def capabilities(self) -> list[str]:
        """By Ollama's names."""
        if self.task != "generate":
            return [_CAPABILITIES[self.task]]
        loaded = self.loaded
        abilities = {
            "completion": True,
            "tools": True,
            "thinking": loaded.can_think if loaded else _THINKING.search(self.chat_template),
            "insert": loaded.can_fill_in if loaded else "tokenizer.ggml.fim_mid_token_id" in self.header.metadata,
            "vision": self.reads_images,
        }
        return [name for name, has_it in abilities.items() if has_it]

    def loads_like(self, other: "Offer") -> bool:
        """Whether one engine serves both."""
        return self is other or self._launch() == other._launch()

    def _launch(self) -> tuple[object, ...]:
        return self.name, self.header.path, self.modified, self.options, self.system, self.projector

    def find_files(self) -> ModelFiles:
        """With its draft, which can take a look at every model on disk."""
        found = self.files or model_files(self.options)
        modelfile = found.modelfile._replace(system=self.system or found.modelfile.system)
        return found._replace(name=self.name, modelfile=modelfile)


def header_of(path: Path) -> tuple[Header, float]:
    """And the time of the file's last change."""
    header = read_usable(path)
    with suppress(OSError):
        return header, path.stat().st_mtime
    return header, 0  # it has just gone, as loading it will say


def without_files(options: LoadOptions) -> LoadOptions:
    """For the other models: a draft, a projector, a template or an adapter suits only the one that it was given for."""
    draft, mmproj = ("none" if value in (None, "none") else "auto" for value in (options.draft, options.mmproj))
    return replace(options, draft=draft, mmproj=mmproj, chat_template=None, lora=())
