"""What callers get back. All of it is plain data, so it can cross between processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Source = Literal["target", "draft", "lookup", "prediction", "grammar"]
Task = Literal["generate", "embed", "rerank"]
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Token counts. `completion_tokens` includes the end-of-text token, if the model wrote one."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int
    thinking_tokens: int = 0
    relaxed_tokens: int = 0  # those that a lossy rule admitted and exact decoding would have refused


@dataclass(frozen=True, kw_only=True)
class Timings:
    """`prompt_seconds` runs up to the first token, and `writing_seconds` from there to the last."""

    prompt_seconds: float
    writing_seconds: float
    tokens_per_second: float
    drafted: int
    accepted: int


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model asks for."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CallText:
    """Part of a call's arguments, as JSON text. The parts with one `id` join into those of its `ToolCall`."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """The target's, at temperature 1, after penalties, bias and grammar. `piece` may be part of a character."""

    token: int
    piece: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A finished reply."""

    text: str
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    tokens: tuple[int, ...] = ()
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    stop_text: str | None = None  # the stop that ended it
    lossy_rule: str | None = None
    unfinished_call: CallText | None = None  # as far as it got, if a limit cut it or the model broke off


@dataclass(frozen=True, kw_only=True)
class Event:
    """A piece of a streamed reply, and who proposed it. The last event has no text and carries the `reply`."""

    text: str = ""
    source: Source = "target"
    reply: Reply | None = None
    thinking: str = ""
    tool_call: ToolCall | None = None
    logprobs: tuple[Logprob, ...] = ()  # of the tokens since the last event
    drafted: int = 0  # so far, as in `Timings`
    accepted: int = 0
    call_text: CallText | None = None


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What was loaded, and how it runs. `kernel` is our instruction set, or None on llama.cpp's own kernels."""

    name: str
    path: Path
    draft_path: Path | None
    lookup: bool
    context_size: int
    threads: int
    gpu: str | None
    kernel: str | None
    fallbacks: tuple[str, ...]  # the products and attention that our kernels, if on, leave to llama.cpp
    rounding_caveat: str | None
    draft_name: str | None = None
    is_bridged: bool = False  # whether the draft has another tokenizer
    layers: Mapping[str, int] = field(default_factory=dict)  # by device name, or "CPU"; the output counts as one
    draft_layers: Mapping[str, int] = field(default_factory=dict)
    estimated_bytes: Mapping[str, int] = field(default_factory=dict)  # by device name, or "RAM"
    chat_format: str = ""  # how its thinking and calls are read, in words
    draft_head: str | None = None  # its kind, such as "MTP", if the draft is a head
    cpu_expert_layers: int = 0  # the first this many keep their experts on the CPU
    task: Task = "generate"
    projector_path: Path | None = None  # if it reads images
    loras: tuple[tuple[Path, float], ...] = ()  # each with its scale

    @property
    def identical_to_plain(self) -> bool:
        """Whether drafting is sure to leave the text unchanged. If not, `rounding_caveat` says why."""
        return self.rounding_caveat is None
