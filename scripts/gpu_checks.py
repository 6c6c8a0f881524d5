"""Checks offload, forced rejections and the memory estimate on a GPU or on RPC workers, and races llama-server.

It exits with 1 if a check fails. The race only reports, since its result depends on the machine.
"""

import argparse
import re
import runpy
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from localspec.api.loading import load_model
from localspec.backend import devices, fit
from localspec.backend.native import llama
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
_BUFFER = re.compile(rb"(\S+) +(?:model|KV|RS|compute) buffer size = +([\d.]+) MiB")
Result = tuple[bool, str]

allocated: Counter[str] = Counter()


@llama.llama_log_callback
def note_allocation(_level: int, text: bytes, _user: object) -> None:
    if found := _BUFFER.search(text):
        allocated[found[1].decode()] += int(float(found[2]) * 2**20)


def check(options: LoadOptions, tokens: int) -> tuple[ModelInfo, list[Result]]:
    allocated.clear()
    offered = fit.offered_devices(options)
    with ExitStack() as resources:
        engine, info, *_ = load_model(options, resources)
        results = [(bool(info.gpu), f"layers: {dict(info.layers)}; the draft's: {dict(info.draft_layers)}")]
        if info.gpu and info.kernel:
            matrices = engine.target.matrices_on_our_kernels()
            results.append((matrices > 0, f"our {info.kernel} kernels took {matrices} matrices of the CPU's layers"))
        return info, [*results, *check_estimates(info, offered), check_rejections(engine, tokens)]


def check_estimates(info: ModelInfo, offered: Sequence[devices.Device]) -> Iterator[Result]:
    """Against the buffers that llama.cpp reports. It names a worker's buffers by the worker's address."""
    estimates: Counter[str] = Counter()
    for device in offered:
        estimates[f"[{device.description}]" if device.is_remote else device.name] += info.estimated_bytes.get(
            device.name, 0
        )
    for place, estimate in (+estimates).items():
        measured = sum(size for buffer, size in allocated.items() if place in buffer)
        text = f"memory on {place}: {estimate / 1e6:,.0f} MB estimated, {measured / 1e6:,.0f} MB allocated"
        yield abs(estimate - measured) <= _ESTIMATE_TOLERANCE * measured, text


def check_rejections(engine: Engine, tokens: int) -> Result:
    settings = with_fixed_drafts(Settings(temperature=0, max_tokens=tokens))
    comparisons = [compare(engine, prompt, settings, 0) for prompt in built_in(1)[:3]]
    drafted = sum(each.drafted for each in comparisons)
    accepted = sum(each.accepted for each in comparisons)
    outcomes = [each.outcome for each in comparisons]
    text = f"forced drafts: {accepted} of {drafted} accepted; against plain decoding: {', '.join(outcomes)}"
    return 0 < accepted < drafted and set(outcomes) <= {"same", "rounding"}, text


def race(peer: str, info: ModelInfo, arguments: argparse.Namespace) -> None:
    """One server at a time, since each needs the GPU's memory to itself."""
    racing = runpy.run_path(str(Path(__file__).with_name("compare")))
    shared = [
        "--port",
        "{port}",
        "--ctx-size",
        str(info.context_size),
        *(["--rpc", arguments.rpc] * bool(arguments.rpc)),
    ]
    commands = {"llama-server": [peer, "-m", str(info.path), "-np", "1", *shared]}
    if info.draft_path and not info.is_bridged:
        drafting = ["--spec-type", "draft-simple", "-md", str(info.draft_path)]
        commands["llama-server, draft"] = [*commands["llama-server"], *drafting]
    ours = [sys.executable, "-m", "localspec", "serve", str(info.path), "--draft", str(info.draft_path or "none")]
    commands["localspec"] = [*ours, *shared]
    speeds = {}
    asking = argparse.Namespace(max_tokens=arguments.max_tokens, temperature=0)
    for name, command in commands.items():
        with racing["running"](name, shlex.join(command), asking) as server:
            speeds[name] = racing["speeds"](
                [racing["ask"](server.url, p.messages[0]["content"], asking) for p in built_in(1)]
            )[0]
        print(f"      {name}: {speeds[name]:.1f} tokens/s", flush=True)
    ratio = speeds.pop("localspec") / max(speeds.values())
    print(
        f"      {ratio:.2f}x llama-server's best setting: {'meets' if ratio >= _GOAL else 'misses'} the goal, {_GOAL}x"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="check-gpu", description=__doc__)
    parser.add_argument("model", nargs="?", help="default: the default pair")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--rpc", default="", metavar="HOST:PORT,...")
    parser.add_argument("--ctx-size", type=int)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--llama-server", metavar="PATH", default=shutil.which("llama-server"), help="for the race")
    arguments = parser.parse_args()
    if not arguments.rpc and not devices.gpus():
        sys.exit(devices.unused_gpu() or "llama.cpp finds no GPU. To check offload without one, see --rpc.")
    llama.llama_log_set(note_allocation, None)

    options = LoadOptions(model=arguments.model, draft=arguments.draft, rpc=arguments.rpc, ctx_size=arguments.ctx_size)
    info, automatic = check(options, arguments.max_tokens)
    half = (sum(info.layers.values()) - info.layers.get("CPU", 0)) // 2
    partial = check(replace(options, gpu_layers=max(half, 1)), arguments.max_tokens)[1]
    for title, results in ("Automatic offload", automatic), ("Partial offload", partial):
        print(title, *(f"{'ok  ' if passed else 'FAIL'}  {text}" for passed, text in results), sep="\n", flush=True)
    print("Race")
    if arguments.llama_server:
        race(arguments.llama_server, info, arguments)
    else:
        print("      not run: name a llama-server with --llama-server PATH")
    return 0 if all(passed for passed, _ in automatic + partial) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (LocalspecError, OSError) as error:
        sys.exit(f"Error: {error}")
