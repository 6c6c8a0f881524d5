"""The files that are loaded with a model to change what it does: its projector and its LoRA adapters."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from localspec.backend import trial
from localspec.backend.adapters import Lora, check_is_an_adapter
from localspec.backend.devices import ThreadPool
from localspec.backend.header import Header, read_sidecar
from localspec.backend.model import Weights
from localspec.data.options import LoadOptions
from localspec.errors import ModelError
from localspec.hub.pair import ModelFiles
from localspec.system import files

if TYPE_CHECKING:
    from localspec.backend.projector import Projector

log = logging.getLogger("localspec")

_FLOAT_TYPES = ("f32", "f16", "bf16")
# An image's pixels as floats, and the vision model's compute buffer.
_PROJECTOR_WORKING_BYTES = 200 * 10**6


class Sidecars(NamedTuple):
    projector: Header | None
    loras: Sequence[Lora]

    @classmethod
    def read(cls, options: LoadOptions, models: ModelFiles) -> "Sidecars":
        projector = None
        with _unless_it_fails(options):
            projector = read_sidecar(models.projector) if models.projector else None
        loras = [Lora(read_sidecar(files.expand(path)), scale) for path, scale in options.lora]
        for lora in loras:
            check_is_an_adapter(lora.header)
        return cls(projector, [lora for lora in loras if lora.scale])

    @property
    def ram(self) -> int:
        size = sum(lora.header.weight_bytes for lora in self.loras)
        if self.projector:
            # Our kernels keep a repacked copy of quantized weights.
            by_type = self.projector.bytes_by_type.items()
            size += _PROJECTOR_WORKING_BYTES + sum(each * (1 if kind in _FLOAT_TYPES else 2) for kind, each in by_type)
        return size

    def open_projector(
        self, options: LoadOptions, weights: Weights, threads: ThreadPool, resources: ExitStack
    ) -> "Projector | None":
        if not self.projector:
            return None
        from localspec.backend.projector import Projector

        with _unless_it_fails(options):
            trial.check_projector(weights.header, self.projector)
            return resources.enter_context(closing(Projector(self.projector.path, weights, threads)))
        return None


@contextmanager
def _unless_it_fails(options: LoadOptions) -> Iterator[None]:
    """A projector that was not named must not keep the model from running."""
    try:
        yield
    except ModelError as error:
        if options.mmproj != "auto":
            raise
        log.warning("The model will not read images. %s", error)
