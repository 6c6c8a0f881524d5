"""llama-server's own routes."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, StrictInt

from localspec import __version__
from localspec.data.request import Request, Settings
from localspec.server.ipc import Loaded, Tokenize
from localspec.server.protocols.base import Json, Many, parse

Pieces = list[tuple[int, bytes]]
_SHOWN_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty")


class _Tokenize(BaseModel):
    content: str
    add_special: bool = False
    with_pieces: bool = False


class _Detokenize(BaseModel):
    tokens: Many[StrictInt]


def tokenize(raw: Any, defaults: Settings) -> tuple[Tokenize, Callable[[Pieces], Json]]:
    body = parse(_Tokenize, raw)

    def shape(pieces: Pieces) -> Json:
        return {
            "tokens": [{"id": token, "piece": _shown(piece)} if body.with_pieces else token for token, piece in pieces]
        }

    return Tokenize(Request(body.content, defaults), as_prompt=body.add_special), shape


def detokenize(raw: Any, defaults: Settings) -> tuple[Tokenize, Callable[[Pieces], Json]]:
    question = Tokenize(Request(tuple(parse(_Detokenize, raw).tokens), defaults))
    return question, lambda pieces: {"content": b"".join(piece for _, piece in pieces).decode(errors="replace")}


def properties(loaded: Loaded, defaults: Settings, parallel: int) -> Json:
    info = loaded.info
    sampling = {name: getattr(defaults, name) for name in _SHOWN_SETTINGS}
    return {
        "default_generation_settings": {"n_ctx": info.context_size, "params": sampling},
        "total_slots": parallel,
        "model_alias": info.name,
        "model_path": str(info.path),
        "chat_template": loaded.chat_template,
        "bos_token": loaded.bos_token,
        "eos_token": loaded.eos_token,
        "modalities": {"vision": False, "audio": False},
        "build_info": f"localspec {__version__}",
        "draft_model": info.draft_name,
        "rounding_caveat": info.rounding_caveat,
    }


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
