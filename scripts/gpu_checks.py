"""Checks offload, forced rejections and the memory estimate on a GPU or on RPC workers, and races llama-server.

Without a MODEL it writes its own, with planted acceptance. It exits with 1 if a check fails. The race only reports
its speeds, since they depend on the machine. `check-gpu --bundle` packs it for a machine with no network.
"""

import argparse
import runpy
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import planted_models
from allocations import allocations

from localspec.api.loading import load_model
from localspec.backend import devices, fit
from localspec.backend.unused_gpu import unused_gpu
from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from localspec.engine.engine import Engine
from localspec.errors import LocalspecError
from localspec.measure.comparison import compare
from localspec.measure.prompts import built_in
from localspec.measure.runs import with_fixed_drafts

_GOAL = 1.2
_ESTIMATE_TOLERANCE = 0.1
_NEGLIGIBLE_BYTES = 8 * 2**20  # beside the 512 MiB that the fit leaves free
_PROMPTS = [f"Count on from {digit}" for digit in range(4)]
# llama-server's settings that are tried with each drafter: the longest draft, and the least probability of its tokens.
_PEER_SETTINGS = ((2, 0), (4, 0), (4, 0.5), (8, 0.5), (8, 0.75))
Result = tuple[bool, str]


def check(options: LoadOptions, tokens: int) -> tuple[ModelInfo, list[Result]]:
    offered = fit.offered_devices(options)
    with allocations() as allocated, ExitStack() as resources:
        engine, info, *_ = load_model(options, resources)
        results = [(bool(info.gpu), f"layers: {dict(info.layers)}; the draft's: {dict(info.draft_layers)}")]
        if info.gpu and info.kernel:
            matrices = engine.target.matrices_on_our_kernels()
            results.append((matrices > 0, f"our {info.kernel} kernels took {matrices} matrices of the CPU's layers"))
        results.append(check_rejections(engine, tokens))
    return info, [*results, *check_estimates(info, offered, allocated)]


def check_estimates(info: ModelInfo, offered: Sequence[devices.Device], allocated: Counter[str]) -> Iterator[Result]:
    """Against the buffers that llama.cpp reports. It names a worker's buffers by the worker's address."""
    estimates: Counter[str] = Counter()
    for device in offered:
        estimates[f"[{device.description}]" if device.is_remote else device.name] += info.estimated_bytes.get(
            device.name, 0
        )
    for place, estimate in (+estimates).items():
        measured = sum(size for buffer, size in allocated.items() if place in buffer)
        text = f"memory on {place}: {estimate / 1e6:,.0f} MB estimated, {measured / 1e6:,.0f} MB allocated"
        yield abs(estimate - measured) <= max(_ESTIMATE_TOLERANCE * measured, _NEGLIGIBLE_BYTES), text


def check_rejections(engine: Engine, tokens: int) -> Result:
    settings = with_fixed_drafts(Settings(temperature=0, max_tokens=tokens))
    comparisons = [compare(engine, prompt, settings, 0) for prompt in built_in(1)[:3]]
    drafted = sum(each.drafted for each in comparisons)
    accepted = sum(each.accepted for each in comparisons)
    outcomes = [each.outcome for each in comparisons]
    text = f"forced drafts: {accepted} of {drafted} accepted; against plain decoding: {', '.join(outcomes)}"
    return 0 < accepted < drafted and set(outcomes) <= {"same", "rounding"}, text


def check_offload(options: LoadOptions, head: Path | None, tokens: int) -> bool:
    info, results = check(options, tokens)
    has_passed = report("Automatic offload", results)
    half = (sum(info.layers.values()) - info.layers.get("CPU", 0)) // 2
    has_passed &= report("Partial offload", check(replace(options, gpu_layers=max(half, 1)), tokens)[1])
    if head:
        has_passed &= report("A draft head", check(replace(options, draft=head), tokens)[1])
    return has_passed


def report(title: str, results: list[Result]) -> bool:
    print(title, *(f"{'ok  ' if passed else 'FAIL'}  {text}" for passed, text in results), sep="\n", flush=True)
    return all(passed for passed, _ in results)


def contestants(info: ModelInfo, head: Path | None, arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Ours is last, with what it would choose by itself: a head, if there is one."""
    shared = ["--port", "{port}", "--ctx-size", str(info.context_size)]
    shared += ["--rpc", arguments.rpc] if arguments.rpc else []
    peer = [arguments.llama_server, "-m", str(info.path), "-np", "1", *shared]
    if info.gpu and not arguments.rpc:  # or one that lacks the backend would race on the CPU without a word
        peer += ["--device", ",".join(name for name in info.layers if name != "CPU")]
    # Planted text goes round in a circle, which lookup would give away.
    ours = [sys.executable, "-m", "localspec", "serve", str(info.path), *shared, *(["--no-lookup"] if head else [])]
    kind = (info.draft_head or "simple").lower().replace("-", "").replace("assistant", "mtp").split()[0]
    drafters = {kind: info.draft_path, "eagle3": head} if head else {kind: info.draft_path}
    commands = {"llama-server": peer}
    for kind, path in drafters.items():
        for length, probability in _PEER_SETTINGS if path and not info.is_bridged else ():
            flags = ["--spec-type", f"draft-{kind}", *(["-md", str(path)] if path != info.path else [])]
            flags += ["--spec-draft-n-max", str(length), "--spec-draft-p-min", str(probability)]
            commands[f"llama-server, {kind}, n-max {length}, p-min {probability}"] = [*peer, *flags]
    for kind, path in drafters.items():
        commands[f"localspec, {kind if path else 'no draft'}"] = [*ours, "--draft", str(path or "none")]
    return commands


def race(options: LoadOptions, head: Path | None, arguments: argparse.Namespace) -> bool:
    """One server at a time, since each needs the GPU's memory to itself."""
    print("Race")
    if not arguments.llama_server:
        print("      not run: name a llama-server with --llama-server PATH")
        return True
    with ExitStack() as resources:
        info = load_model(options, resources).info
    racing = runpy.run_path(str(Path(__file__).with_name("compare")))
    asking = argparse.Namespace(max_tokens=arguments.max_tokens, temperature=0)
    prompts = _PROMPTS if head else [prompt.messages[0]["content"] for prompt in built_in(1)]
    speeds = {}
    texts = set()
    for name, command in contestants(info, head, arguments).items():
        with racing["running"](name, shlex.join(command), asking) as server:
            answers = [racing["ask"](server.url, prompt, asking) for prompt in prompts]
        speeds[name] = racing["speeds"](answers)[0]
        texts.add(tuple(answer.text.strip() for answer in answers))
        print(f"      {name}: {speeds[name]:.1f} tokens/s", flush=True)
    ratio = [*speeds.values()][-1] / max(speed for name, speed in speeds.items() if name.startswith("llama-server"))
    verdict = "meets" if ratio >= _GOAL else "misses"
    print(f"      {ratio:.2f}x llama-server's best setting: {verdict} the goal, {_GOAL}x")
    # Rounding can change a real model's wording, but not a planted one's.
    return not head or report("Texts", [(len(texts) == 1, "every server wrote the same")])


def main() -> int:
    parser = argparse.ArgumentParser(prog="check-gpu", description=__doc__)
    parser.add_argument("model", nargs="?", help="default: planted ones")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--size", choices=planted_models.SIZES, default="real", help="of the planted models")
    parser.add_argument("--step", choices=["offload", "race"], help="default: both")
    parser.add_argument("--rpc", default="", metavar="HOST:PORT,...")
    parser.add_argument("--ctx-size", type=int)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--llama-server", metavar="PATH", default=shutil.which("llama-server"), help="for the race")
    arguments = parser.parse_args()
    if not arguments.rpc and not devices.gpus():
        sys.exit(unused_gpu() or "llama.cpp finds no GPU. To check offload without one, see --rpc.")

    options = LoadOptions(model=arguments.model, draft=arguments.draft, rpc=arguments.rpc, ctx_size=arguments.ctx_size)
    head = None
    if not arguments.model:
        planted = planted_models.written(Path(__file__).parent.parent / "build/planted", arguments.size)
        options = replace(options, model=planted.target, draft=planted.draft, lookup=False)
        head = planted.head
    has_passed = arguments.step == "race" or check_offload(options, head, arguments.max_tokens)
    has_passed &= arguments.step == "offload" or race(options, head, arguments)
    return 0 if has_passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (LocalspecError, OSError) as error:
        sys.exit(f"Error: {error}")
