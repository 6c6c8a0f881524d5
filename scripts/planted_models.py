"""A target, a draft model and an EAGLE-3 head of real shapes, whose acceptance is planted.

The target walks a circle of tokens: an embedding has one large dimension, for its place, and the output reads that as
the next token. The layers cost what real ones do, and add too little to change a choice. At each place the drafters
rank the right token and two decoys, and each is as likely to be the right one as they say.
"""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import random_model
from numpy.typing import NDArray
from random_model import Rows, Shape

SIZES = {
    "real": (random_model.SHAPES["qwen3-4b"], random_model.SHAPES["qwen3-0.6b"]),
    # For a software device.
    "small": (
        Shape("qwen3", 8, 512, 1024, 4, 2, 128, 4096, False),
        Shape("qwen3", 1, 256, 512, 2, 1, 128, 4096, False),
    ),
}
_HEAD_VOCABULARY = 32000
_FIRST_WORD = 259
_CHOICES = 3
_SIGNAL = 400
_LAYER_STRENGTH = 0.01
_CERTAIN = 25  # the logit of a probability of 1, beside 0 for every token that is not a choice
_GATE = 10


@dataclass(frozen=True)
class Models:
    target: Path
    draft: Path
    head: Path


def written(folder: Path, size: str) -> Models:
    """Writes those that are missing."""
    target, draft = (shape._replace(is_tied=False) for shape in SIZES[size])
    models = Models(*(folder / f"planted-{size}-{name}.gguf" for name in ("target", "draft", "eagle3")))
    folder.mkdir(parents=True, exist_ok=True)
    guesses = _guesses(places=draft.width)
    writers = {
        models.target: lambda path: _write_model(path, target, np.tile([1.0, 0, 0], (draft.width, 1))),
        models.draft: lambda path: _write_model(path, draft, guesses),
        models.head: lambda path: _write_head(path, target, guesses),
    }
    for path, write in writers.items():
        if not path.exists():
            write(path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return models


def _guesses(places: int) -> NDArray[np.float64]:
    """For each place, a drafter's probabilities, that of the right token first. It is their best 72% of the time."""
    generator = np.random.default_rng(0)
    probabilities = np.maximum(generator.dirichlet([0.4] * _CHOICES, places), 1e-4)
    rows = [np.roll(row, -generator.choice(_CHOICES, p=row / row.sum())) for row in probabilities]
    return np.array(rows)


def _embeddings(shape: Shape, places: int) -> Rows:
    """A place's three choices all stand for the next place. Any other token stands for some place."""
    order = np.arange(shape.vocabulary) * 97 % places
    order[_FIRST_WORD : _FIRST_WORD + _CHOICES * places] = np.repeat((np.arange(places) + 1) % places, _CHOICES)
    return Rows(_SIGNAL * np.eye(places, shape.width), order)


def _output(width: int, vocabulary: int, probabilities: NDArray[np.float64]) -> Rows:
    logits = np.where(probabilities > 0, _CERTAIN + np.log(np.maximum(probabilities, 1e-9)), 0).ravel()
    table = np.zeros((1 + len(logits), width))
    # After the last norm, the place's dimension is the root of the width.
    table[1 + np.arange(len(logits)), np.arange(len(logits)) // _CHOICES] = logits / width**0.5
    order = np.zeros(vocabulary, int)
    order[_FIRST_WORD : _FIRST_WORD + len(logits)] = 1 + np.arange(len(logits))
    return Rows(table, order)


def _write_model(path: Path, shape: Shape, probabilities: NDArray[np.float64]) -> None:
    planted = {
        "token_embd.weight": _embeddings(shape, len(probabilities)),
        "output.weight": _output(shape.width, shape.vocabulary, probabilities),
    }
    random_model.write(path, shape, planted=planted, strength=_LAYER_STRENGTH)


def _write_head(path: Path, target: Shape, probabilities: NDArray[np.float64]) -> None:
    """It takes its place from the target's state, and its feed-forward layer moves that on by one."""
    shape = target._replace(architecture="eagle3", layers=1)
    width = shape.width
    places = len(probabilities)
    vocabulary = min(_HEAD_VOCABULARY, shape.vocabulary)
    writer = random_model.begin(path, shape)
    writer.add_uint32("eagle3.target_hidden_size", width)
    writer.add_array("eagle3.target_layers", [2, target.layers // 2, target.layers - 3])

    sizes = {name: size for name, size in random_model.tensor_sizes(shape).items() if name != "token_embd.weight"}
    sizes |= {f"blk.0.attn_{name}.weight": (sizes[f"blk.0.attn_{name}.weight"][0], 2 * width) for name in "qkv"}
    sizes |= {
        "fc.weight": (width, 3 * width),
        "blk.0.attn_norm_2.weight": (width,),
        "output.weight": (vocabulary, width),
    }
    # The last row is zeros, for the units that stand for no place.
    gate = Rows(_GATE / width**0.5 * np.eye(places + 1, width), np.minimum(np.arange(shape.feed_forward), places))
    gate.table[places] = 0
    down = np.zeros((width, shape.feed_forward), np.float32)
    down[:places, :places] = (np.roll(np.eye(places), 1, axis=0) - np.eye(places)) * _SIGNAL / _GATE**2
    planted = {
        "fc.weight": Rows(np.eye(width, 3 * width, dtype=np.float32), np.arange(width)),
        "blk.0.ffn_gate.weight": gate,
        "blk.0.ffn_up.weight": gate,
        "blk.0.ffn_down.weight": Rows(down, np.arange(width)),
        "output.weight": _output(width, vocabulary, probabilities),
    }
    tensors = {
        name: random_model.tensor(name, size, "q8_0" if len(size) > 1 else "f32", planted, _LAYER_STRENGTH)
        for name, size in sizes.items()
    }
    ids = np.arange(vocabulary, dtype=np.int64)
    tensors["d2t"] = random_model.Tensor(
        ids.shape, gguf.GGMLQuantizationType.I64, ids.view(np.uint8)[None], np.zeros(1, int)
    )
    random_model.finish(writer, tensors)
