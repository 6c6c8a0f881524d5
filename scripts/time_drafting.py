"""Times what each part of drafting adds, and the cases where it could lose, and prints Markdown tables.

Every set-up is a loaded model of its own. They take turns step by step, so that a change in the machine's load
reaches them all alike. Run it with the checkout's Python: .venv/bin/python scripts/time_drafting.py parts worst
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import random_model

import localspec
from localspec.api.loading import load_model
from localspec.backend import devices
from localspec.backend.native import llama
from localspec.data.declarations import options_of
from localspec.data.options import LoadOptions
from localspec.data.request import Request, Settings
from localspec.drafters.bridge import BridgedDrafter
from localspec.drafters.lookup import LookupDrafter
from localspec.drafters.model import ModelDrafter
from localspec.drafters.successors import SuccessorDrafter
from localspec.engine.engine import Output
from localspec.measure.prompts import Prompt, built_in, read_prompts

# For `load`, and these to turn a part off: hides_logits (from lookup), siblings, corrects, successors, prior, rejected.
Options = Mapping[str, Any]
PLAIN: Options = {"draft": None, "draft_tokens": 0}
LOOKUP: Options = {"draft": None, "successors": False}


class SetUp:
    def __init__(self, options: Options, resources: ExitStack) -> None:
        rest = dict(options)
        loading = {name: rest.pop(name) for name in ("model", *options_of(LoadOptions)) if name in rest}
        self._engine = load_model(LoadOptions(**loading), resources).engine
        self._engine.target.max_branches *= rest.pop("siblings", True)
        uses_logits = not rest.pop("hides_logits", False)
        corrects = rest.pop("corrects", True)
        uses_prior = rest.pop("prior", True)
        learns_from_rejected = rest.pop("rejected", True)
        if not rest.pop("successors", True):
            self._engine = self._engine.variant(
                [d for d in self._engine.drafters if not isinstance(d, SuccessorDrafter)]
            )
        for drafter in self._engine.drafters:
            if isinstance(drafter, LookupDrafter):
                drafter.uses_logits = uses_logits
            elif isinstance(drafter, ModelDrafter | BridgedDrafter):
                drafter.correction_weight *= corrects
            elif isinstance(drafter, SuccessorDrafter):
                drafter.prior.filled *= uses_prior
                drafter.learns_from_rejected = learns_from_rejected
        self._settings = Settings(**rest)
        self.totals: Counter[str] = Counter()
        self.replies: list[tuple[int, ...]] = []

    def start(self, prompt: Prompt) -> None:
        self.request = self._engine.prepare(Request(prompt.messages, self._settings))
        self._engine.submit(self.request)
        while len(self.request.tokens) == self.request.prompt_length:
            self._note_any_reply(self._engine.step())

    @property
    def is_busy(self) -> bool:
        return self._engine.is_busy

    def step(self) -> None:
        with mock.patch.object(llama, "llama_decode", self._timed("inside", llama.llama_decode)):
            outputs = self._timed("all", self._engine.step)()
        self._note_any_reply(outputs)

    def _timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start = time.perf_counter_ns()
            result = function(*arguments)
            self.totals[name] += time.perf_counter_ns() - start
            return result

        return timed

    def _note_any_reply(self, outputs: list[Output]) -> None:
        (output,) = outputs
        if output.error:
            raise output.error
        if output.events and (reply := output.events[-1].reply):
            self.totals.update(
                tokens=len(reply.tokens) - 1, drafted=reply.timings.drafted, accepted=reply.timings.accepted
            )
            self.replies.append(reply.tokens)


def compare(title: str, set_ups: Mapping[str, Options], shared: Options, prompts: list[Prompt]) -> None:
    """The first is the baseline."""
    with ExitStack() as resources:
        running = {name: SetUp({**shared, **options}, resources) for name, options in set_ups.items()}
        for number, prompt in enumerate(prompts, 1):
            print(f"Prompt {number} of {len(prompts)}", file=sys.stderr)
            for set_up in running.values():
                set_up.start(prompt)
            while busy := [set_up for set_up in running.values() if set_up.is_busy]:
                min(busy, key=lambda set_up: len(set_up.request.tokens)).step()
    print(f"\n| {title} | Tokens/s | Over plain | Accepted | Outside llama.cpp | Same text |\n{'|---' * 6}|")
    speeds = [1e9 * set_up.totals["tokens"] / max(set_up.totals["all"], 1) for set_up in running.values()]
    baseline = next(iter(running.values())).replies
    for (name, set_up), speed in zip(running.items(), speeds, strict=True):
        totals = set_up.totals
        same = sum(ours == plain for ours, plain in zip(set_up.replies, baseline, strict=True))
        cells = [f"{speed:.1f}", f"{speed / (speeds[0] or 1):.3f}x", f"{totals['accepted']} of {totals['drafted']}"]
        cells += [f"{1 - totals['inside'] / max(totals['all'], 1):.1%}", f"{same} of {len(prompts)}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def parts(options: argparse.Namespace, _: Path) -> dict[str, dict[str, Options]]:
    draft = {"draft": options.draft}
    set_ups: dict[str, Options] = {
        "Plain decoding": PLAIN,
        "Lookup": LOOKUP,
        "+ the draft model: everything": draft,
        "Everything but siblings": {**draft, "siblings": False},
        "Everything but correcting the draft's logits": {**draft, "corrects": False},
        "Everything but lookup": {**draft, "lookup": False},
        "Everything but the planner: 3 draft tokens": {**draft, "draft_tokens": 3},
    }
    return {"Set-up": set_ups | {f"Everything, with {name}": {"draft": name} for name in options.other_draft}}


def no_model(options: argparse.Namespace, _: Path) -> dict[str, dict[str, Options]]:
    """The prior counts only after `localspec prime`."""
    set_ups: dict[str, Options] = {
        "Plain decoding": PLAIN,
        "Lookup, without the target's logits": {**LOOKUP, "hides_logits": True},
        "Lookup": LOOKUP,
        "+ the successor table": {"draft": None, "prior": False},
        "+ the prior: everything": {"draft": None},
        "Everything but learning from rejected tokens": {"draft": None, "rejected": False},
    }
    return {"No draft model": set_ups | {f"Everything, with {name}": {"draft": name} for name in options.other_draft}}


def worst(options: argparse.Namespace, folder: Path) -> dict[str, dict[str, Options]]:
    """Lookup would hide a loss, so it is off where the draft is at fault."""
    noise = random_model.write_like(folder / "noise.gguf", options.draft)
    hot = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0}
    stock = {"kernel": "off"}
    return {
        "A useless draft": {
            "Plain decoding": PLAIN,
            "Random weights": {"draft": noise, "lookup": False},
            "The target itself": {"draft": options.model, "lookup": False},
        },
        "Temperature 2, untruncated": {"Plain decoding": {**PLAIN, **hot}, "Drafting": {"draft": options.draft, **hot}},
        "--kernel off": {"Plain decoding": {**PLAIN, **stock}, "Drafting": {"draft": options.draft, **stock}},
    }


def vocabulary(_: argparse.Namespace, folder: Path) -> dict[str, dict[str, Options]]:
    """Random weights write noise, so drafts are forced."""
    target, draft = (
        random_model.write(folder / f"{n}.gguf", random_model.SHAPES[n]) for n in ("qwen3-4b", "qwen3-0.6b")
    )
    shared = {"model": target, "temperature": 0.8, "max_tokens": 16}
    forced = {**shared, "draft": draft, "draft_tokens": 3}
    return {"151,936 tokens": {"Plain decoding": {**PLAIN, **shared}, "3 draft tokens": forced}}


def main() -> None:
    studies = {study.__name__: study for study in (parts, no_model, worst, vocabulary)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--model", default="smollm2")
    parser.add_argument("--draft", default="smollm2-135m-q4")
    parser.add_argument("--other-draft", action="append", default=[], metavar="MODEL", help="repeatable")
    parser.add_argument("--prompts", type=Path, help="default: those of localspec bench")
    parser.add_argument("--count", type=int, default=10, choices=range(1, 1000), metavar="N", help="prompts to run")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    options = parser.parse_args()
    prompts = (read_prompts(options.prompts) if options.prompts else built_in())[: options.count]
    shared = {name: getattr(options, name) for name in ("model", "max_tokens", "temperature")}
    print(f"{devices.cpu_name()}, {devices.default_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        for study in options.studies:
            for title, set_ups in studies[study](options, Path(folder)).items():
                compare(title, set_ups, {**shared, "seed": 1, "ctx_size": 2048, "gpu_layers": 0}, prompts)


if __name__ == "__main__":
    try:
        main()
    except (localspec.LocalspecError, OSError) as error:
        sys.exit(f"Error: {error}")
