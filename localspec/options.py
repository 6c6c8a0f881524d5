"""How models are loaded, checked before anything is fetched. Private."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.checks import check_choice, check_integer, check_number, invalid

INSTRUCTION_SETS = ("avx512", "avxvnni", "avx2", "neon")  # the likely fastest first
KERNELS = ("auto", "off", *INSTRUCTION_SETS)
CACHE_TYPES = ("f16", "q8_0")
LARGEST_DEFAULT_CONTEXT = 8192
SMALLEST_CONTEXT, LARGEST_CONTEXT = 16, 2**24
MOST_THREADS = 512
MOST_WORKERS = 8
MOST_PARALLEL = 64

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
    rpc: str | Sequence[str] = ()
    max_ram: float | None = None  # in GB, as is max_vram
    max_vram: float | None = None
    parallel: int = 1
    spare_sequences: int = 0  # for conversations that are between turns

    @property
    def sequences(self) -> int:
        return self.parallel + self.spare_sequences

    @property
    def workers(self) -> list[str]:
        listed = self.rpc.split(",") if isinstance(self.rpc, str) else self.rpc
        return list(dict.fromkeys(filter(None, (str(endpoint).strip() for endpoint in listed))))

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
        for name in "max_ram", "max_vram":
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, 100_000)
        check_integer("parallel", self.parallel, 1, MOST_PARALLEL)
        if (
            not isinstance(self.rpc, Sequence)
            or len(self.workers) > MOST_WORKERS
            or not all(map(_is_endpoint, self.workers))
        ):
            wanted = f"up to {MOST_WORKERS} workers, each HOST:PORT with a name or an IPv4 address"
            raise invalid("rpc", wanted, self.rpc)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str
    port: int
    api_key: str | None
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    idle_seconds: float | None
    ping_seconds: float | None


def _is_endpoint(text: str) -> bool:
    found = re.fullmatch(r"[\w.-]{1,253}:(\d{1,5})", text, re.ASCII)
    return found is not None and 0 < int(found[1]) < 2**16
