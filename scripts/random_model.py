"""GGUF files with a real model's shape and random weights. They run as fast as the real one and write noise."""

import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec.backend.native import ggml
from localspec.hub.convert import tensor_type
from localspec.hub.names import resolve
from localspec.kernels.graph import quantize


class Shape(NamedTuple):
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    cache_heads: int
    head_size: int
    vocabulary: int
    is_tied: bool


SHAPES = {
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, is_tied=True),
    "qwen3-4b": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, is_tied=True),
    "llama-3.1-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, is_tied=False),
}
_DISTINCT_ROWS = 256


class Rows(NamedTuple):
    """A matrix, as its distinct rows and the order in which they come."""

    table: NDArray[np.floating]
    order: NDArray[np.integer]


class Tensor(NamedTuple):
    size: tuple[int, ...]
    type_id: gguf.GGMLQuantizationType
    table: NDArray[np.uint8]
    order: NDArray[np.integer]


def write(
    path: Path,
    shape: Shape,
    only_type: str | None = None,
    planted: Mapping[str, Rows] | None = None,
    strength: float = 1,
) -> Path:
    """The weights are Q4_K_M's mix of types, unless `only_type` names one."""
    output = "token_embd.weight" if shape.is_tied else "output.weight"
    tensors = {}
    for name, size in tensor_sizes(shape).items():
        type_name = tensor_type(name, size, "Q4_K_M", shape.layers, output)
        type_name = only_type if only_type and len(size) > 1 else type_name
        tensors[name] = tensor(name, size, type_name, planted or {}, strength)
    finish(begin(path, shape), tensors)
    return path


def tensor(name: str, size: tuple[int, ...], type_name: str, planted: Mapping[str, Rows], strength: float) -> Tensor:
    """Random, unless it is planted. `strength` scales what a layer adds to the residual."""
    type_id = gguf.GGMLQuantizationType(ggml.type_ids[type_name])
    if len(size) == 1:
        return Tensor(size, type_id, quantize(ggml, np.ones((1, *size)), type_name), np.zeros(1, int))
    if name in planted:
        return Tensor(size, type_id, quantize(ggml, planted[name].table, type_name), planted[name].order)
    scale = strength if name.endswith(("attn_output.weight", "ffn_down.weight")) else 1
    return Tensor(size, type_id, _random_rows(type_name, size[1], scale), np.arange(size[0]) % _DISTINCT_ROWS)


def finish(writer: gguf.GGUFWriter, tensors: Mapping[str, Tensor]) -> None:
    for name, (size, type_id, table, order) in tensors.items():
        writer.add_tensor_info(name, size, np.dtype(np.float32), len(order) * table.shape[1], type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    assert writer.fout
    file = writer.fout[0]
    for _, _, table, order in tensors.values():
        writer.write_padding(file, file.tell())
        file.write(table[order].data)
    writer.write_padding(file, file.tell())
    writer.close()


def write_like(path: Path, model: str) -> Path:
    """A copy of a model, with its tokenizer, whose matrices are random."""
    shutil.copyfile(resolve(model), path)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if len(tensor.shape) > 1:
            values = np.random.default_rng(0).standard_normal(tensor.shape[::-1]) / int(tensor.shape[0]) ** 0.5
            tensor.data.view(np.uint8)[:] = quantize(ggml, values, ggml.type_name(tensor.tensor_type).decode())
    return path


@functools.cache
def _random_rows(type_name: str, columns: int, scale: float) -> NDArray[np.uint8]:
    values = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, columns))
    return quantize(ggml, values * scale / columns**0.5, type_name)


def begin(path: Path, shape: Shape) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.cache_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"▁w{index}" for index in range(len(tokens), shape.vocabulary)])
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (shape.vocabulary - len(kinds)))
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")
    return writer


def tensor_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    width = shape.width
    queries = shape.heads * shape.head_size
    cached = shape.cache_heads * shape.head_size
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (cached, width),
        "attn_v": (cached, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (shape.feed_forward, width),
        "ffn_up": (shape.feed_forward, width),
        "ffn_down": (width, shape.feed_forward),
    }
    if shape.architecture == "qwen3":
        layer |= {"attn_q_norm": (shape.head_size,), "attn_k_norm": (shape.head_size,)}
    sizes = {"token_embd": (shape.vocabulary, width), "output_norm": (width,)}
    sizes |= {} if shape.is_tied else {"output": (shape.vocabulary, width)}
    sizes |= {f"blk.{index}.{name}": size for index in range(shape.layers) for name, size in layer.items()}
    return {f"{name}.weight": size for name, size in sizes.items()}
