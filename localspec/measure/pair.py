"""Measures what a draft model adds for a target."""

from collections import Counter
from dataclasses import dataclass, replace

from tqdm import tqdm

from localspec.core.planner import Planner
from localspec.engine import Engine
from localspec.hub.pair import USEFUL_SPEED_UP
from localspec.measure.prompts import built_in
from localspec.measure.runs import run_cold
from localspec.request import Settings


@dataclass(frozen=True)
class PairResult:
    acceptance: float  # of the draft model's first guess in a round
    tokens_per_second: dict[str, float]  # "plain", "lookup" and "draft"
    speed_up: float  # over plain decoding
    speed_up_over_lookup: float
    is_useful: bool


def measure_pair(engine: Engine, settings: Settings) -> PairResult:
    """The set-ups answer each prompt in turn, so that a change in the machine's load reaches them all."""
    with_draft = replace(engine, frozen_planner=None)
    set_ups = {
        "acceptance": (replace(with_draft, lookup=False), settings.updated({"draft_tokens": 1})),
        "plain": (with_draft, settings.updated({"draft_tokens": 0})),
        "lookup": (replace(with_draft, draft=None, planner=Planner(engine.planner.target)), settings),
        "draft": (with_draft, settings),
    }
    tokens: Counter[str] = Counter()
    seconds = dict.fromkeys(set_ups, 1e-9)
    drafted = accepted = 0
    runs = [(prompt, name) for prompt in built_in(1) for name in set_ups]
    for prompt, name in tqdm(runs, desc="Measuring", unit=" replies", disable=None, leave=False):
        runner, its_settings = set_ups[name]
        reply = run_cold(runner, prompt, its_settings)
        tokens[name] += reply.usage.completion_tokens - 1
        seconds[name] += reply.timings.writing_seconds
        if name == "acceptance":
            drafted, accepted = drafted + reply.timings.drafted, accepted + reply.timings.accepted
    speeds = {name: max(tokens[name], 1) / seconds[name] for name in ("plain", "lookup", "draft")}
    over_lookup = speeds["draft"] / speeds["lookup"]
    return PairResult(
        accepted / max(drafted, 1),
        speeds,
        speeds["draft"] / speeds["plain"],
        over_lookup,
        over_lookup >= USEFUL_SPEED_UP,
    )
