"""Measures what a draft model adds for a target."""

from dataclasses import dataclass, replace

from tqdm import tqdm

from localspec.data.events import Reply
from localspec.data.request import Settings
from localspec.engine.engine import Engine
from localspec.errors import InvalidInputError
from localspec.hub.pair import USEFUL_SPEED_UP
from localspec.measure.prompts import built_in
from localspec.measure.runs import ratio, run_cold, speed_of, without_lookup, without_the_draft_model


@dataclass(frozen=True)
class PairResult:
    acceptance: float  # of the draft model's first token in a step
    tokens_per_second: dict[str, float]  # "plain", "lookup" and "draft"
    speed_up: float  # over plain decoding
    speed_up_over_lookup: float
    is_useful: bool


def measure_pair(engine: Engine, settings: Settings) -> PairResult:
    """The set-ups answer each prompt in turn, so that a change in the machine's load reaches them all."""
    with_draft = replace(engine, frozen_planner=None)
    set_ups = {
        "acceptance": (without_lookup(with_draft), settings.updated({"draft_tokens": 1})),
        "plain": (with_draft, settings.updated({"draft_tokens": 0})),
        "lookup": (without_the_draft_model(with_draft), settings),
        "draft": (with_draft, settings),
    }
    replies: dict[str, list[Reply]] = {name: [] for name in set_ups}
    runs = [(prompt, name) for prompt in built_in(1) for name in set_ups]
    for prompt, name in tqdm(runs, desc="Measuring", unit=" replies", disable=None, leave=False):
        runner, its_settings = set_ups[name]
        replies[name].append(run_cold(runner, prompt, its_settings))
    drafted = [reply.timings for reply in replies.pop("acceptance")]
    speeds = {name: speed_of(its_replies) or 0 for name, its_replies in replies.items()}
    if not all(speeds.values()):
        raise InvalidInputError(
            "Every reply ended at its first token, so nothing was timed. Check --max-tokens and --stop."
        )
    over_lookup = speeds["draft"] / speeds["lookup"]
    return PairResult(
        acceptance=ratio(sum(each.accepted for each in drafted), sum(each.drafted for each in drafted)) or 0.0,
        tokens_per_second=speeds,
        speed_up=speeds["draft"] / speeds["plain"],
        speed_up_over_lookup=over_lookup,
        is_useful=over_lookup >= USEFUL_SPEED_UP,
    )
