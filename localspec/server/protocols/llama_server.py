"""llama-server's own routes that write no text."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, StrictInt

from localspec import __version__
from localspec.data.request import Request, Settings
from localspec.server.ipc import Loaded, Render, Rendered, Tokenize, Tokens
from localspec.server.offers import Offer
from localspec.server.protocols.base import Json, Many, parse
from localspec.server.protocols.openai import ChatCompletion

_SHOWN_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty")


class _Tokenize(BaseModel):
    content: str
    add_special: bool = False
    with_pieces: bool = False


class _Detokenize(BaseModel):
    tokens: Many[StrictInt]


def tokenize(raw: Any, offer: Offer) -> tuple[Tokenize, Callable[[Tokens], Json]]:
    body = parse(_Tokenize, raw)

    def shape(answer: Tokens) -> Json:
        if not body.with_pieces:
            return {"tokens": answer.tokens}
        pairs = zip(answer.tokens, answer.pieces, strict=True)
        return {"tokens": [{"id": token, "piece": _shown(piece)} for token, piece in pairs]}

    return Tokenize(Request(body.content, offer.settings), body.add_special, body.with_pieces), shape


def detokenize(raw: Any, offer: Offer) -> tuple[Tokenize, Callable[[Tokens], Json]]:
    question = Tokenize(Request(tuple(parse(_Detokenize, raw).tokens), offer.settings))
    return question, lambda answer: {"content": b"".join(answer.pieces).decode(errors="replace")}


def apply_template(raw: Any, offer: Offer) -> tuple[Render, Callable[[Rendered], Json]]:
    request = ChatCompletion(raw, offer.settings, offer.name, offer.reads_images).requests[0]
    return Render(request), lambda answer: {"prompt": answer.text}


def properties(loaded: Loaded, offer: Offer) -> Json:
    info = loaded.info
    sampling = shown_settings(offer.settings.over(loaded.defaults))
    return {
        "default_generation_settings": {"n_ctx": info.context_size, "params": sampling},
        "total_slots": offer.options.parallel,
        "model_alias": info.name,
        "model_path": str(info.path),
        "chat_template": loaded.chat_template,
        "bos_token": loaded.bos_token,
        "eos_token": loaded.eos_token,
        "modalities": {"vision": info.projector_path is not None, "audio": False},
        "build_info": f"localspec {__version__}",
        "draft_model": info.draft_name,
        "rounding_caveat": info.rounding_caveat,
    }


def shown_settings(settings: Settings) -> Json:
    return {name: getattr(settings, name) for name in _SHOWN_SETTINGS}


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
