"""The options for loading a model and for serving it, checked before anything is fetched."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.data.checks import check_number, invalid
from localspec.data.declarations import UNCHECKED, Declared, Kind, integer, number, one_of, option

INSTRUCTION_SETS = ("avx512", "avxvnni", "avx2", "neon")  # the likely fastest first
KERNELS = ("auto", "off", *INSTRUCTION_SETS)
CACHE_TYPES = ("f16", "q8_0")
MAX_DEFAULT_CONTEXT = 8192
MIN_CONTEXT = 16
MAX_CONTEXT = 2**24
MAX_THREADS = 512
MAX_WORKERS = 8
MAX_PARALLEL = 64
MAX_LORAS = 16
MAX_LORA_SCALE = 100

PathOrName = str | os.PathLike[str]


def _endpoints(rpc: str | Sequence[str]) -> list[str]:
    listed = rpc.split(",") if isinstance(rpc, str) else rpc
    return list(dict.fromkeys(filter(None, (str(endpoint).strip() for endpoint in listed))))


def _is_endpoint(text: str) -> bool:
    found = re.fullmatch(r"[\w.-]{1,253}:(\d{1,5})", text, re.ASCII)
    return found is not None and 0 < int(found[1]) < 2**16


def _checked_rpc(name: str, rpc: object) -> object:
    if isinstance(rpc, Sequence) and len(_endpoints(rpc)) <= MAX_WORKERS and all(map(_is_endpoint, _endpoints(rpc))):
        return rpc
    raise invalid(name, f"up to {MAX_WORKERS} workers, each HOST:PORT with a name or an IPv4 address", rpc)


def _lora_of(given: object) -> tuple[PathOrName, float]:
    if isinstance(given, str) and (scaled := re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+))", given)):
        given = scaled[1], float(scaled[2])
    if isinstance(given, str | os.PathLike):
        return given, 1.0
    if not isinstance(given, list | tuple) or len(given) != 2 or not isinstance(given[0], str | os.PathLike):
        raise invalid("lora", "a file, or a file and its scale", given)
    check_number("lora", given[1], -MAX_LORA_SCALE, MAX_LORA_SCALE)
    return given[0], float(given[1])


def _checked_loras(name: str, loras: object) -> tuple[tuple[PathOrName, float], ...]:
    listed = [loras] if isinstance(loras, str | os.PathLike) else loras
    if not isinstance(listed, list | tuple) or len(listed) > MAX_LORAS:
        raise invalid(name, f"a list of at most {MAX_LORAS} files", loras)
    return tuple(map(_lora_of, listed))


_GIGABYTES = number(0, 100_000)


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Declared):
    """The arguments of `localspec.load` that hold for every request."""

    model: PathOrName | None = None
    draft: PathOrName | None = option(
        "auto",
        UNCHECKED,
        "The draft model or head. auto (default) takes the model's own head, the catalog's, or the best on disk.",
        "auto|none|MODEL",
        has_variable=True,
    )
    lookup: bool = option(True, Kind(UNCHECKED.check, bool), "Draft from text seen before. On by default.")
    kernel: str = option(
        "auto",
        one_of(KERNELS),
        "Our CPU kernels: avx512, avxvnni, avx2 or neon. A named one that cannot run is an error. off runs "
        "llama.cpp's own.",
        "auto|off|NAME",
        has_variable=True,
    )
    threads: int | None = option(
        None,
        integer(1, MAX_THREADS),
        f"Up to {MAX_THREADS}. Default: the physical cores that the process may use, less efficiency cores.",
        "N",
        has_variable=True,
    )
    ctx_size: int | None = option(
        None,
        integer(MIN_CONTEXT, MAX_CONTEXT),
        f"Tokens of prompt and reply, from {MIN_CONTEXT}. Default: the trained context, at most "
        f"{MAX_DEFAULT_CONTEXT:,}, or less to fit in memory.",
        "N",
        has_variable=True,
    )
    cache_type: str = option(
        "f16",
        one_of(CACHE_TYPES),
        "The model's KV cache: f16 (default), or q8_0 for 53% of the memory at a little accuracy. It needs a head "
        "size divisible by 32.",
        has_variable=True,
    )
    gpu_layers: int | None = option(
        None,
        integer(-1),
        "The last N layers go to the GPU, the output counting as one; -1 for all. Default: as many as fit.",
        "N",
        has_variable=True,
    )
    draft_gpu_layers: int | None = option(None, integer(-1), "The same for the draft.", "N", has_variable=True)
    n_cpu_moe: int | None = option(
        None,
        integer(0),
        "The first N layers keep their experts on the CPU. Default: as few as let the rest fit on the GPU.",
        "N",
        has_variable=True,
    )
    rpc: str | Sequence[str] = option(
        (), Kind(_checked_rpc), "Spread the model over these workers too.", "HOST:PORT,...", has_variable=True
    )
    max_ram: float | None = option(
        None, _GIGABYTES, "The RAM to plan for. Default: what is free.", "GB", has_variable=True
    )
    max_vram: float | None = option(None, _GIGABYTES, "The same for each GPU or worker.", "GB", has_variable=True)
    chat_template: PathOrName | None = option(
        None, UNCHECKED, "A Jinja template to use in place of the model's.", "FILE"
    )
    mmproj: PathOrName | None = option(
        "auto",
        UNCHECKED,
        "The projector that lets the model read images. auto (default) takes the one beside the model.",
        "auto|none|FILE",
    )
    lora: Sequence[tuple[PathOrName, float]] = option(
        (),
        Kind(_checked_loras, tuple, repeats=True),
        f"Apply this LoRA adapter, at scale 1 or the one given. Repeatable, up to {MAX_LORAS}.",
        "FILE[:SCALE]",
        hint="PathOrName | Sequence[PathOrName | tuple[PathOrName, float]]",
    )
    disk_cache: float = option(
        0.0,
        _GIGABYTES,
        "Keep up to this much of long prompts' KV cache on disk, for after a restart. It stores their text. Off at 0.",
        "GB",
        has_variable=True,
    )
    parallel: int = option(
        1,
        integer(1, MAX_PARALLEL),
        f"Requests verified together, up to {MAX_PARALLEL}.",
        "N",
        has_flag=False,
        has_variable=True,
    )
    spare_sequences: int = 0  # for conversations that are between turns
    prime_after: int = 0  # idle seconds, or 0 for never

    @property
    def sequences(self) -> int:
        return self.parallel + self.spare_sequences

    @property
    def workers(self) -> list[str]:
        return _endpoints(self.rpc)
