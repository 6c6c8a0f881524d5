"""Plain against speculative decoding, by kind of work."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from localspec.data.events import Reply
from localspec.data.request import Settings
from localspec.engine.engine import Engine
from localspec.measure import intervals
from localspec.measure.prompts import Prompt
from localspec.measure.report import Plot, Report, Series, Table, number
from localspec.measure.runs import batch_seconds, has_a_draft_model, ratio, run_cold, speed_of, turns
from localspec.speculation.verify import VerifiedToken

_WIDTHS = range(1, 17)
_POSITIONS = 8  # later ones count as this one
_KINDS_ALWAYS_RUN = 10
_COSTS_SHARE = 0.1  # of the time
_NOISE = 0.03  # a change of speed that is too small to tell
_DRAFTERS = {
    "draft": "draft is the draft model or head",
    "lookup": "lookup guesses from text seen before",
}


class _Acceptance:
    def __init__(self) -> None:
        self.tested: Counter[tuple[str, int]] = Counter()
        self.accepted: Counter[tuple[str, int]] = Counter()

    def __call__(self, verified: VerifiedToken) -> None:
        if candidate := verified.candidate:
            key = candidate.source, min(verified.depth + 1, _POSITIONS)
            self.tested[key] += 1
            self.accepted[key] += verified.token == candidate.token


def bench(engine: Engine, settings: Settings, prompts: Sequence[Prompt], seconds: float) -> Report:
    costs = batch_seconds(engine.target, _WIDTHS)  # which also warms the model up
    set_ups = {"plain": settings.updated({"draft_tokens": 0}), "speculative": settings}
    acceptance = _Acceptance()
    runs: defaultdict[str, defaultdict[str, list[Reply]]] = defaultdict(lambda: defaultdict(list))
    min_turns = min(len({prompt.kind for prompt in prompts}), _KINDS_ALWAYS_RUN)
    for turn, name in turns(seconds * (1 - _COSTS_SHARE), min_turns, list(set_ups)):
        prompt = prompts[turn % len(prompts)]
        runs[prompt.kind][name].append(run_cold(engine, prompt, set_ups[name], turn, acceptance))
    everything = {name: [reply for own in runs.values() for reply in own[name]] for name in set_ups}
    data: dict[str, Any] = {
        "kinds": [_compared(kind, **replies) for kind, replies in runs.items()],
        "overall": _compared("all", **everything),
        "acceptance": [
            {"drafter": drafter, "position": at, "tested": tested, "accepted": acceptance.accepted[drafter, at]}
            for (drafter, at), tested in sorted(acceptance.tested.items())
        ],
        "costs": [{"tokens": n, "verify_seconds": cost, "generate_seconds": n * costs[1]} for n, cost in costs.items()],
    }
    verdict = " ".join([*_on_the_speed(data, settings, has_a_draft_model(engine)), _on_the_text(data, settings)])
    return Report("Speed", data, [_speeds(data), _acceptances(data), _costs(data)], _plots(data), verdict)


def _on_the_speed(data: dict[str, Any], settings: Settings, has_a_draft: bool) -> Iterator[str]:
    overall = data["overall"]
    speed_up = overall["speed_up"]
    if speed_up is None:
        yield "Every reply ended at its first token, so nothing was timed. Check --max-tokens and --stop."
        return
    if settings.draft_tokens == 0:
        yield "With --draft-tokens 0 both runs were plain, so any difference is noise. Leave it out."
        return
    plain, speculative = (overall[name]["tokens_per_second"] for name in ("plain", "speculative"))
    speeds = f"{speculative:.1f} tokens a second against {plain:.1f}"
    if speed_up > 1 + _NOISE:
        yield f"Speculation makes this model {speed_up:.2f}x as fast on this machine: {speeds}."
        timed = sorted((row["speed_up"], row["kind"]) for row in data["kinds"] if row["speed_up"])
        if len(timed) > 1:
            worst, *_, best = (f"{kind} ({gain:.2f}x)" for gain, kind in timed)
            yield f"It does best on {best} and worst on {worst}."
    else:
        yield f"Speculation {'was slower' if speed_up < 1 - _NOISE else 'gained nothing'} in this run: {speeds}."
        if settings.draft_tokens == "auto":
            yield "If other programs were busy, measure again. --draft-tokens 0 turns it off."
        else:
            yield "Leave out --draft-tokens, so that it drafts only while that pays."
    if not has_a_draft:
        yield "No draft model was in use; `localspec pair MODEL` lists those that could make it faster."
    elif speed_up <= 1 + _NOISE:
        yield "`localspec pair MODEL` lists other drafts."


def _on_the_text(data: dict[str, Any], settings: Settings) -> str:
    runs = data["overall"]["runs"]
    changed = runs - data["overall"]["same_text"]
    if not changed:
        return "Every reply had the same text both ways."
    if settings.is_lossy:
        why = f"--accept {settings.accept} keeps tokens that the model did not choose. Leave it out for the same text."
    elif settings.accept == "rejection" and settings.temperature:
        why = "--accept rejection keeps the odds of each token, and not a seed's text."
    else:
        why = "`localspec doctor` says whether rounding can do that here, and `localspec audit` finds the cause."
    return f"The text differed in {changed} of {runs} replies: {why}"


def _compared(kind: str, plain: list[Reply], speculative: list[Reply]) -> dict[str, Any]:
    pairs = list(zip(plain, speculative, strict=True))
    speed_ups = [each for before, after in pairs if (each := ratio(speed_of([after]), speed_of([before])))]
    row: dict[str, Any] = {"kind": kind, "runs": len(pairs), "same_text": sum(a.tokens == b.tokens for a, b in pairs)}
    for name, replies in ("plain", plain), ("speculative", speculative):
        first_token = statistics.median(reply.timings.prompt_seconds for reply in replies)
        row[name] = {"tokens_per_second": speed_of(replies), "first_token_seconds": first_token}
    speed_up = ratio(speed_of(speculative), speed_of(plain))
    return row | {"speed_up": speed_up, "least": min(speed_ups, default=None), "most": max(speed_ups, default=None)}


def _speeds(data: dict[str, Any]) -> Table:
    rows = [
        [
            row["kind"],
            *(number(row[name]["tokens_per_second"], ".1f") for name in ("plain", "speculative")),
            number(row["speed_up"], unit="x")
            + f" ({number(row['least'])} to {number(row['most'])})" * (row["runs"] > 1),
            " / ".join(number(row[name]["first_token_seconds"]) for name in ("plain", "speculative")),
            f"{row['same_text']} of {row['runs']}",
        ]
        for row in (*data["kinds"], data["overall"])
    ]
    headings = ["Kind", "Plain", "Speculative", "Speed-up (range)", "First token, s", "Same text"]
    note = (
        "Each prompt is answered both ways. Plain writes a token at a time. Speculative drafts several, which the "
        "model checks at once. Speeds count from the first token; the wait for that is plain's, then speculative's."
    )
    return Table("Speed by kind of work, in tokens a second", headings, rows, note)


def _acceptances(data: dict[str, Any]) -> Table:
    cells = {
        (row["drafter"], row["position"]): f"{row['accepted'] / row['tested']:.0%} of {row['tested']}"
        for row in data["acceptance"]
    }
    drafters = sorted({drafter for drafter, _ in cells})
    positions = sorted({position for _, position in cells})
    rows = [
        [f"{at}{' and on' * (at == _POSITIONS)}", *(cells.get((drafter, at), "-") for drafter in drafters)]
        for at in positions
    ]
    meanings = "".join(f"; {_DRAFTERS[drafter]}" for drafter in drafters if drafter in _DRAFTERS)
    note = (
        "How often the model agreed with a draft's first token, its second, and so on. One is checked only if all "
        f"before it were accepted. Higher is faster{meanings}."
    )
    if not rows:
        note = "Nothing was drafted: there was no guess that seemed worth checking."
    return Table("Draft tokens accepted, by position", ["Position", *drafters], rows, note)


def _costs(data: dict[str, Any]) -> Table:
    one = data["costs"][0]["verify_seconds"]
    rows = [
        [
            str(row["tokens"]),
            *(f"{1000 * row[key]:.1f}" for key in ("verify_seconds", "generate_seconds")),
            f"{row['verify_seconds'] / one:.2f}x",
        ]
        for row in data["costs"]
    ]
    headings = ["Tokens", "Checked at once", "Written one by one", "Checking, over 1 token"]
    note = "This is where the gain comes from. The more slowly the last column grows, the more a good draft can save."
    return Table("The model's time for several tokens, in ms", headings, rows, note)


def _plots(data: dict[str, Any]) -> list[Plot]:
    speeds = [
        Series(name, [(row["kind"], row[name]["tokens_per_second"]) for row in data["kinds"]])
        for name in ("plain", "speculative")
    ]
    shares = defaultdict(list)
    for row in data["acceptance"]:
        shares[row["drafter"]].append((row["position"], intervals.share(row["accepted"], row["tested"])))
    ways = {"written one by one": "generate_seconds", "checked at once": "verify_seconds"}
    costs = [Series(name, [(row["tokens"], 1000 * row[key]) for row in data["costs"]]) for name, key in ways.items()]
    return [
        Plot("Speed by kind of work", "", "tokens a second", speeds),
        Plot("Acceptance by position", "position in the draft", "accepted", [Series(*item) for item in shares.items()]),
        Plot("The cost of tokens", "tokens", "ms", costs),
    ]
