"""How models are loaded, checked before anything is fetched. Private."""

import os
from dataclasses import dataclass

from localspec.request import check_choice, check_integer

INSTRUCTION_SETS = ("avx512", "avxvnni", "avx2", "neon")  # the likely fastest first
KERNELS = ("auto", "off", *INSTRUCTION_SETS)
CACHE_TYPES = ("f16", "q8_0")
LARGEST_DEFAULT_CONTEXT = 8192
SMALLEST_CONTEXT, LARGEST_CONTEXT = 16, 2**24
MOST_THREADS = 512

PathOrName = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The arguments of `localspec.load` that hold for every request."""

    model: PathOrName | None = None
    draft: PathOrName | None = "auto"
    lookup: bool = True
    kernel: str = "auto"
    threads: int | None = None
    ctx_size: int | None = None
    cache_type: str = "f16"
    gpu_layers: int | None = None
    draft_gpu_layers: int | None = None
    chat_template: PathOrName | None = None

    def __post_init__(self) -> None:
        check_choice("kernel", self.kernel, KERNELS)
        check_choice("cache_type", self.cache_type, CACHE_TYPES)
        if self.threads is not None:
            check_integer("threads", self.threads, 1, MOST_THREADS)
        if self.ctx_size is not None:
            check_integer("ctx_size", self.ctx_size, SMALLEST_CONTEXT, LARGEST_CONTEXT)
        for name in "gpu_layers", "draft_gpu_layers":
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), -1)
