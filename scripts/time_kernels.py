"""Times our kernels beside llama.cpp's, turn and turn about, and prints Markdown tables.

Run it with the checkout's Python: .venv/bin/python scripts/time_kernels.py smollm2 llama-3.1-8b types
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import random_model

import localspec
from localspec.api.loading import load_model
from localspec.backend import devices
from localspec.backend.context import Context
from localspec.backend.native import llama
from localspec.backend.placement import kernel_library
from localspec.contracts.backend import Chunk
from localspec.data.options import LoadOptions

SHALLOW = 256
DEEP = 4096
PROMPT = 512
TYPE_WIDTHS = (1, 2, 3, 4, 5, 8, 16, 128)
# Large enough not to fit in a cache, at two bits a weight.
TYPE_SHAPE = random_model.SHAPES["llama-3.1-8b"]._replace(layers=2, vocabulary=512)


@contextmanager
def both(model: str | Path, size: int, options: argparse.Namespace) -> Iterator[list[Context]]:
    """Ours, then stock."""
    shared = {"draft": None, "gpu_layers": 0, "ctx_size": size, "threads": options.threads}
    with ExitStack() as resources:
        ours = load_model(LoadOptions(model=model, kernel=options.kernel, **shared), resources)
        if not ours.info.kernel:
            sys.exit(f"There is nothing to compare: {ours.info.rounding_caveat}.")
        stock = load_model(LoadOptions(model=model, kernel="off", **shared), resources)
        yield [ours.engine.target, stock.engine.target]


def seconds(context: Context, width: int, depth: int) -> float:
    """For `width` tokens after `depth`. A narrow batch gives every token's logits, as a verification does."""
    assert context.rewind(0, [0] * (depth + 1)) == depth
    tokens = np.random.default_rng(0).integers(3, 259, width).tolist()
    start = time.perf_counter()
    for first in range(0, width, context.batch_size):
        context.forward([Chunk(0, tokens[first : first + context.batch_size], width if width <= 16 else 1)])
    return time.perf_counter() - start


def fill_caches(contexts: list[Context], depth: int) -> None:
    """With zeros, which take as long to attend to as real keys and do not take minutes to compute."""
    params = llama.llama_context_default_params()
    params.n_ctx = depth
    params.n_batch = depth
    params.kv_unified = True
    # Asking for a node's result and then refusing it makes llama.cpp skip the rest of the graph.
    params.cb_eval = llama.ggml_backend_sched_eval_callback(lambda _node, ask, _user: ask)
    helper = llama.llama_init_from_model(contexts[-1].weights.handle, params)
    tokens = (llama.llama_token * depth)()
    assert not llama.llama_decode(helper, llama.llama_batch_get_one(tokens, depth))
    state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(helper, 0))()
    llama.llama_state_seq_get_data(helper, state, len(state), 0)
    llama.llama_free(helper)
    for context in contexts:
        assert llama.llama_state_seq_set_data(context.handle, state, len(state), 0)
        context._cells.tokens[0] = [0] * depth


def time_model(model: str | Path, folder: Path, options: argparse.Namespace) -> dict[str, str]:
    meter = folder / "bandwidth"
    source = Path(__file__).with_name("bandwidth.cpp")
    subprocess.run([os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-pthread", source, "-o", meter], check=True)
    with both(model, DEEP + 256, options) as contexts:
        fill_caches(contexts, DEEP)
        deep = np.array([[seconds(context, 5, DEEP) for context in contexts] for _ in range(options.repeats)])
        bandwidths = []
        narrow = []
        for _ in range(options.repeats):
            bandwidths.append(float(subprocess.check_output([meter, str(options.threads)])))
            narrow.append([[seconds(context, width, SHALLOW) for width in (1, 5, 16)] for context in contexts])
        prompt = [seconds(context, PROMPT, 0) for context in contexts]
        read = bytes_read(contexts[0])
    ours, stock = np.array(narrow).swapaxes(0, 1)
    return {
        "1, 5 and 16 tokens, ms": ", ".join(f"{1000 * value:.0f}" for value in np.median(ours, 0)),
        "The same on llama.cpp's kernels": ", ".join(f"{1000 * value:.0f}" for value in np.median(stock, 0)),
        "One token, share of memory bandwidth": (
            f"{read / median(ours[:, 0]) / max(bandwidths):.0%} of {max(bandwidths) / 1e9:.0f} GB/s"
        ),
        "Cost of 5 tokens over 1": f"{median(ours[:, 1] / ours[:, 0]):.2f}x",
        "Cost of 16 tokens over 1": f"{median(ours[:, 2] / ours[:, 0]):.2f}x",
        f"Prompt of {PROMPT} tokens, speed over stock": f"{prompt[1] / prompt[0]:.2f}x",
        f"5 tokens at {DEEP:,} of context, speed over stock": f"{median(deep[:, 1] / deep[:, 0]):.2f}x",
    }


def bytes_read(context: Context) -> int:
    """For one token: the weights that are multiplied, and the cache."""
    tensors = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(context.weights.path).tensors}
    looked_up = tensors["token_embd.weight"] if "output.weight" in tensors else 0
    cache = llama.llama_state_seq_get_size(context.handle, 0) * SHALLOW // PROMPT
    return int(sum(tensors.values()) - looked_up + cache)


def time_type(type_name: str, folder: Path, options: argparse.Namespace) -> list[str]:
    """Our speed over stock's at each width."""
    with both(random_model.write(folder / "type.gguf", TYPE_SHAPE, type_name), 256, options) as (ours, stock):
        ratios = [
            median(
                seconds(stock, width, 0) / seconds(ours, width, 0) for _ in range(options.repeats if width <= 16 else 1)
            )
            for width in TYPE_WIDTHS
        ]
    return [f"{ratio:.2f}" for ratio in ratios]


def print_row(*cells: object, is_header: bool = False) -> None:
    row = f"| {' | '.join(map(str, cells))} |"
    print(f"\n{row}\n{'|---' * len(cells)}|" if is_header else row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = ", ".join(random_model.SHAPES)
    parser.add_argument("models", nargs="+", help=f"a model, a shape ({shapes}), a weight type, or 'types' for all")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--threads", type=int, default=devices.default_threads())
    parser.add_argument("--repeats", type=int, default=9, choices=range(1, 100), metavar="N")
    options = parser.parse_args()
    covered = kernel_library().formats
    types = [name for name in covered if name in options.models or "types" in options.models]
    print(f"{devices.cpu_name()}, {options.threads} threads")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model in (model for model in options.models if model not in ("types", *covered)):
            shape = random_model.SHAPES.get(model)
            rows = time_model(random_model.write(folder / "shape.gguf", shape) if shape else model, folder, options)
            print_row("", model, is_header=True)
            for row in rows.items():
                print_row(*row)
        if types:
            print_row("Speed over stock, by tokens", *TYPE_WIDTHS, is_header=True)
        for type_name in types:
            print_row(type_name.upper(), *time_type(type_name, folder, options))


if __name__ == "__main__":
    try:
        main()
    except (localspec.LocalspecError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")
