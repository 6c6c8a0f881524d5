"""Compares a speculative reply with plain decoding's, token for token, and says why they differ if they do."""

from dataclasses import dataclass

import numpy as np

from localspec.contracts.backend import Logits, shared_prefix
from localspec.data.events import Reply
from localspec.data.request import Request, Settings
from localspec.engine.engine import Engine
from localspec.measure.prompts import Prompt
from localspec.measure.runs import (
    replay,
    run_cold,
    seeded,
)
from localspec.speculation.sampling import Sampler

_WIDTHS = (2, 5)
# The rounding at a fork may be this many times the worst that was seen in rereading the reply.
_ROUNDING_ALLOWANCE = 2


@dataclass(frozen=True, kw_only=True)
class Fork:
    position: int
    plain_token: str
    token: str
    margin: float  # plain decoding's logit for its own token, less that for the other
    logit_change: float  # the largest, between the two runs
    rounding: float  # the largest change between batch widths


@dataclass(frozen=True, kw_only=True)
class Comparison:
    kind: str
    temperature: float
    tokens: int
    drafted: int
    accepted: int
    not_chosen: int  # tokens that the target's own logits, in the speculative run, do not give
    fork: Fork | None

    @property
    def outcome(self) -> str:
        if self.not_chosen:
            return "lossy"
        if not self.fork:
            return "same"
        return "rounding" if self.fork.logit_change <= _ROUNDING_ALLOWANCE * self.fork.rounding else "faulty"


def compare(engine: Engine, prompt: Prompt, settings: Settings, turn: int) -> Comparison:
    plain, plain_logits = _run(engine, prompt, settings.updated({"draft_tokens": 0}), turn)
    reply, logits = _run(engine, prompt, settings, turn)
    sampler = Sampler(seeded(settings, turn), ())
    not_chosen = 0
    for token, row in zip(reply.tokens, logits, strict=True):
        not_chosen += token != sampler.sample(sampler.distribution(row))
        sampler.commit(token)
    fork = None
    at = shared_prefix(plain.tokens, reply.tokens)
    if at < min(len(plain.tokens), len(reply.tokens)):
        ours = reply.tokens[at]
        theirs = plain.tokens[at]
        is_finite = np.isfinite(plain_logits[at])
        fork = Fork(
            position=at + 1,
            plain_token=engine.tokenizer.pieces[theirs].decode(errors="replace"),
            token=engine.tokenizer.pieces[ours].decode(errors="replace"),
            margin=float(np.nan_to_num(plain_logits[at][theirs] - plain_logits[at][ours])),
            logit_change=float(np.abs(plain_logits[at][is_finite] - logits[at][is_finite]).max()),
            rounding=_rounding(engine, Request(prompt.messages, settings), plain)
            * max(settings.repeat_penalty, 1 / settings.repeat_penalty),
        )
    return Comparison(
        kind=prompt.kind,
        temperature=settings.temperature,
        tokens=len(reply.tokens),
        drafted=reply.timings.drafted,
        accepted=reply.timings.accepted,
        not_chosen=not_chosen,
        fork=fork,
    )


def _run(engine: Engine, prompt: Prompt, settings: Settings, turn: int) -> tuple[Reply, list[Logits]]:
    rows: list[Logits] = []
    return run_cold(engine, prompt, settings, turn, lambda verified: rows.append(verified.logits.copy())), rows


def _rounding(engine: Engine, request: Request, reply: Reply) -> float:
    """Measured with no rewinding, so that a fault in that cannot pass for rounding."""
    tokens = engine.prompter.tokens(request)
    single = replay(engine.target, tokens, reply.tokens, 1)
    return max(float(np.abs(replay(engine.target, tokens, reply.tokens, width) - single).max()) for width in _WIDTHS)
