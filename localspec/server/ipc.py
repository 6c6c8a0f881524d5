"""The messages between the server and the engine process.

The server first sends `Load`, which is answered by `Loaded` or `Failed`. Each later exchange has a number: `Generate`
is answered by `Accepted` and then `Events`, and `Tokenize` by `Tokens`, or either by `Failed`. The server ends every
exchange with `Cancel`. `Ping` may come at any time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from localspec.data.events import Event, ModelInfo
from localspec.data.request import Request
from localspec.errors import LocalspecError

if TYPE_CHECKING:
    from localspec.hub.pair import ModelFiles


@dataclass(frozen=True)
class Load:
    models: "ModelFiles"
    with_trial: bool = False  # which is slower, and can say why a load crashes
    files_changed: bool = False


@dataclass(frozen=True)
class Generate:
    requests: Sequence[Request]


@dataclass(frozen=True)
class Tokenize:
    """Asks for a prompt's tokens. It needs no turn in a batch."""

    request: Request
    as_prompt: bool = True


@dataclass(frozen=True)
class Cancel:
    pass


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Loaded:
    info: ModelInfo
    chat_template: str
    bos_token: str
    eos_token: str
    can_think: bool
    can_fill_in: bool
    defaults: Mapping[str, object]


@dataclass(frozen=True)
class Accepted:
    prompt_lengths: Sequence[int]


@dataclass(frozen=True)
class Events:
    events: Sequence[tuple[int, Event]]  # each with the index of its request


@dataclass(frozen=True)
class Tokens:
    pieces: list[tuple[int, bytes]]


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


ToEngine = Load | Generate | Tokenize | Cancel | Ping
FromEngine = Loaded | Accepted | Events | Tokens | Failed | Pong
NO_EXCHANGE = -1

_Sent = TypeVar("_Sent", contravariant=True)
_Received = TypeVar("_Received", covariant=True)


class Pipe(Protocol[_Sent, _Received]):
    """One end. Each message travels with its exchange's number."""

    def send(self, message: tuple[int, _Sent], /) -> None: ...

    def recv(self) -> tuple[int, _Received]: ...

    def poll(self, seconds: float, /) -> bool: ...
