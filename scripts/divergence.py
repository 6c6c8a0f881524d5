"""The KL divergence of a catalog model from its BF16 original, on llama.cpp's kernels and on ours.

Run it with the checkout's Python: .venv/bin/python scripts/divergence.py smollm2
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import tqdm

import localspec
from localspec.api.loading import load_model
from localspec.contracts.backend import Chunk, Logits
from localspec.data.options import LoadOptions
from localspec.engine.engine import Engine
from localspec.hub import catalog
from localspec.hub.convert import convert
from localspec.hub.pull import cached_checkpoint

TEXT_TOKENS = 512
STEP = 32
# Chapters of the language reference that comes with Python.
TOPICS = ("execmodel", "objects", "import", "exceptions", "comparisons", "calls", "strings", "debugger")


def log_probabilities(engine: Engine, texts: int) -> Iterator[Logits]:
    """At every position of each text, a step at a time."""
    target = engine.target
    for topic in TOPICS[:texts]:
        tokens = engine.prompter.tokenize(topics[topic][: 16 * TEXT_TOKENS])[:TEXT_TOKENS]
        target.rewind(0, ())
        for first in range(0, len(tokens), STEP):
            step = tokens[first : first + STEP]
            ((logits, _),) = target.forward([Chunk(0, step, len(step))])
            logits = logits - logits.max(axis=1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def measure(entry: catalog.Entry, texts: int, folder: Path) -> dict[str, float]:
    @contextmanager
    def load(model: str | Path, kernel: str) -> Iterator[Engine]:
        options = LoadOptions(model=model, draft=None, kernel=kernel, gpu_layers=0, ctx_size=TEXT_TOKENS)
        with ExitStack() as resources:
            yield load_model(options, resources).engine

    convert(cached_checkpoint(entry.source), folder / "bf16.gguf", "BF16", entry.name)
    totals = np.zeros(2)
    tokens = 0
    with (
        load(folder / "bf16.gguf", "off") as original,
        load(entry.name, "off") as stock,
        load(entry.name, "auto") as ours,
    ):
        if not ours.target.session:
            sys.exit("There is nothing to compare: our kernels do not run here. `localspec doctor` says why.")
        steps = zip(*(log_probabilities(model, texts) for model in (original, stock, ours)), strict=True)
        for truth, *others in tqdm(steps, total=texts * TEXT_TOKENS // STEP, disable=None):
            totals += [(np.exp(truth) * (truth - other)).sum(dtype=np.float64) for other in others]
            tokens += len(truth)
    return {"tokens": tokens, "stock": totals[0] / tokens, "ours": totals[1] / tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[entry.name for entry in catalog.entries() if entry.source])
    parser.add_argument("--texts", type=int, default=len(TOPICS), choices=range(1, len(TOPICS) + 1))
    options = parser.parse_args()
    entry = catalog.find(options.model)
    assert entry
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(entry, options.texts, Path(folder))))


if __name__ == "__main__":
    try:
        main()
    except (localspec.LocalspecError, OSError) as error:
        sys.exit(f"Error: {error}")
