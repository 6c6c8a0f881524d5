"""The options as typed keywords. scripts/write_reference.py writes this file from their declarations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from localspec.data.options import PathOrName
from localspec.data.request import DraftTokens


class RequestOptions(TypedDict, total=False):
    """The keyword arguments of `Model.chat`, `stream` and `complete`. docs/python-api.md describes each."""

    lookup_history: bool
    draft_tokens: DraftTokens
    accept: str
    think: bool | None
    reasoning_effort: str | None
    thinking_budget: int | None
    parse_special: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int | None
    max_tokens: int | None
    stop: str | Sequence[str]
    prediction: str
    json_schema: Mapping[str, Any] | type[Any] | None
    grammar: str
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    logprobs: int | None
    chat_template_kwargs: Mapping[str, Any]


class LoadKeywords(RequestOptions, total=False):
    draft: PathOrName | None
    lookup: bool
    kernel: str
    threads: int | None
    ctx_size: int | None
    cache_type: str
    gpu_layers: int | None
    draft_gpu_layers: int | None
    n_cpu_moe: int | None
    rpc: str | Sequence[str]
    max_ram: float | None
    max_vram: float | None
    chat_template: PathOrName | None
    mmproj: PathOrName | None
    lora: PathOrName | Sequence[PathOrName | tuple[PathOrName, float]]
    disk_cache: float
    parallel: int
