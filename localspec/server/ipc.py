"""The messages between the server and the engine process.

The server first sends `Load`, which is answered by `Loaded` or `Failed`, and before it perhaps `Size`, answered by
`Sized`. Each later exchange has a number: `Generate` is answered by `Accepted` and then `Events`, `Tokenize` by
`Tokens`, `Render` by `Rendered`, and `Embed` by a `Pooled` for each batch, or any of them by `Failed`. The server ends
every exchange with `Cancel`, but for one that is not `Generate` and has had its last answer.
`Others` needs no answer, and `Ping` may come at any time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from localspec.data.embeddings import EmbeddingRequest, Pooled, RerankRequest
from localspec.data.events import Event, ModelInfo
from localspec.data.options import LoadOptions
from localspec.data.request import Request
from localspec.errors import LocalspecError

if TYPE_CHECKING:
    from localspec.hub.pair import ModelFiles

# What an engine process takes beside its model: Python, its libraries, and llama.cpp's code.
PROCESS_BYTES = 100 * 10**6


def with_its_process(sizes: Mapping[str, int]) -> dict[str, int]:
    return {**sizes, "RAM": sizes.get("RAM", 0) + PROCESS_BYTES}


@dataclass(frozen=True)
class Load:
    options: LoadOptions
    models: "ModelFiles"
    with_trial: bool = False  # which is slower, and can say why a load crashes
    files_changed: bool = False


@dataclass(frozen=True)
class Size:
    """Asks what a load would take."""

    order: Load
    held: Mapping[str, int]  # by the other engines, which could be unloaded
    ceilings: Mapping[str, int]  # the capacity when no engine last held anything
    context_size: int  # to grow to, as far as memory allows


@dataclass(frozen=True)
class Generate:
    requests: Sequence[Request]
    files: Sequence[tuple[str, str]] | None = None  # names and texts, to put before a fill-in-the-middle prompt
    logs_prompt: bool = False


@dataclass(frozen=True)
class Embed:
    request: EmbeddingRequest | RerankRequest


@dataclass(frozen=True)
class Render:
    """Asks for a conversation as the chat template writes it."""

    request: Request


@dataclass(frozen=True)
class Tokenize:
    """Asks for a prompt's tokens. It needs no turn in a batch."""

    request: Request
    as_prompt: bool = True
    with_pieces: bool = True


@dataclass(frozen=True)
class Cancel:
    pass


@dataclass(frozen=True)
class Others:
    """While other engines are busy, this one does not prime, which would take their CPU."""

    are_busy: bool


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Sized:
    """Sizes are by device name, or "RAM"."""

    order: Load  # with the options that it was planned for
    need: Mapping[str, int]
    capacity: Mapping[str, int]  # for all the engines together


@dataclass(frozen=True)
class Loaded:
    info: ModelInfo
    bos_token: str
    eos_token: str
    chat_template: str = ""
    can_think: bool = False
    can_fill_in: bool = False
    defaults: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Accepted:
    prompt_lengths: Sequence[int]
    prompts: Sequence[str] = ()  # as the model reads them, if they are to be logged


@dataclass(frozen=True)
class Events:
    events: Sequence[tuple[int, Event]]  # each with the index of its request


@dataclass(frozen=True)
class Tokens:
    tokens: list[int]
    pieces: list[bytes]


@dataclass(frozen=True)
class Rendered:
    text: str


@dataclass(frozen=True)
class Failed:
    """Outside an exchange, the engine process ends after it."""

    error: LocalspecError


class Activity(NamedTuple):
    progress: object  # changes whenever the activity gets on
    patience: float  # the seconds for which it may stay the same


@dataclass(frozen=True)
class Pong:
    activities: Mapping[str, Activity]  # all that the engine process is doing, by a description


Question = Generate | Embed | Tokenize | Render
ToEngine = Size | Load | Question | Cancel | Others | Ping
FromEngine = Sized | Loaded | Accepted | Events | Pooled | Tokens | Rendered | Failed | Pong
NO_EXCHANGE = -1

_Sent = TypeVar("_Sent", contravariant=True)
_Received = TypeVar("_Received", covariant=True)


class Pipe(Protocol[_Sent, _Received]):
    """One end. Each message travels with its exchange's number."""

    def send(self, message: tuple[int, _Sent], /) -> None: ...

    def recv(self) -> tuple[int, _Received]: ...

    def poll(self, seconds: float, /) -> bool: ...
