"""Converts a safetensors checkpoint to a quantized GGUF file, a tensor at a time."""

import json
import math
import re
import tempfile
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tqdm import tqdm

from localspec.backend.devices import default_threads
from localspec.backend.native import ggml
from localspec.errors import ModelError
from localspec.hub.architectures import ARCHITECTURES, Architecture
from localspec.hub.convert_tokenizer import ConvertedTokenizer
from localspec.hub.safetensors import Safetensors
from localspec.kernels.graph import quantize
from localspec.system import files

_SOURCE_FILE = re.compile(
    r"(config|tokenizer|tokenizer_config)\.json|chat_template\.jinja|model(-\d+-of-\d+)?\.safetensors"
)
# Masks and frequencies that older checkpoints store, and that llama.cpp works out for itself.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")

# By quantization: the ggml type of most matrices, and of those that llama.cpp's quantizer gives more bits.
_TYPES = {
    "BF16": ("bf16", "bf16"),
    "Q8_0": ("q8_0", "q8_0"),
    "Q4_0": ("q4_0", "q6_K"),
    "Q4_K_M": ("q4_K", "q6_K"),
}
# For rows that are not a multiple of 256.
_FALLBACK_TYPES = {"q4_K": "q5_0", "q6_K": "q8_0"}
_ROWS_PER_TASK = 256


def is_source_file(name: str) -> bool:
    return _SOURCE_FILE.fullmatch(name) is not None


def check_is_convertible(name: str, config: Any, quantization: str, file_names: Collection[str]) -> None:
    """What can be known before the weights are downloaded."""
    kind = config.get("model_type") if isinstance(config, dict) else None
    problem = None
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        problem = f"its architecture is {kind or 'not stated'}, and only Llama and GPT-2 are converted"
    elif "quantization_config" in config:
        problem = "its weights are already quantized in another format"
    elif "tokenizer.json" not in file_names:
        problem = "it has no tokenizer.json"
    if problem:
        raise ModelError(f"{name} has no GGUF files and cannot be converted: {problem}. Look for a GGUF version of it.")
    if quantization not in _TYPES:
        raise ModelError(f"{name} has no GGUF files, and is not converted to {quantization}. Use {', '.join(_TYPES)}.")


def convert(sources: Mapping[str, Path], destination: Path, quantization: str, name: str) -> None:
    """`sources` are a checkpoint's files, by their names in its repository."""
    try:
        config = json.loads(files.read_text(sources["config.json"]))
        check_is_convertible(name, config, quantization, sources)
        architecture = ARCHITECTURES[config["model_type"]](config)
        shards = [Safetensors(path) for file, path in sorted(sources.items()) if file.endswith(".safetensors")]
        with files.replacing(destination) as partial, tempfile.TemporaryDirectory(dir=partial.parent) as scratch:
            tokenizer = ConvertedTokenizer(sources, config, Path(scratch, "tokenizer.gguf"))
            writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[architecture.kind])
            try:
                writer.add_name(name)
                writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization}"])
                writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
                writer.add_block_count(architecture.layers)
                architecture.add_settings(writer)
                tokenizer.add_to(writer)
                _write(writer, shards, architecture, quantization, f"Converting {name}")
            finally:
                writer.close()
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ModelError(f"{name} cannot be converted: {why}. Look for a GGUF version of it.") from error


def _write(
    writer: gguf.GGUFWriter, shards: list[Safetensors], architecture: Architecture, quantization: str, label: str
) -> None:
    name_map = gguf.get_tensor_name_map(architecture.kind, architecture.layers)
    origins = {}
    extras = architecture.extra_tensors()
    shapes = {name: values.shape for name, values in extras.items()}
    for shard in shards:
        for original, shape in shard.shapes.items():
            if original.endswith(_BUFFERS):
                continue
            if not (name := name_map.get_name(original, try_suffixes=(".weight", ".bias"))):
                raise ValueError(f"llama.cpp has no place for its tensor {original}")
            origins[name] = (shard, original)
            shapes[name] = shape[::-1] if architecture.is_transposed(name) else shape
    output = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    types = {
        name: tensor_type(name, shape, quantization, architecture.layers, output) for name, shape in shapes.items()
    }
    for name, shape in shapes.items():
        type_id = gguf.GGMLQuantizationType(ggml.type_ids[types[name]])
        size = math.prod(shape[:-1]) * ggml.row_size(type_id, shape[-1])
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    assert writer.fout
    file = writer.fout[0]
    total = sum(map(math.prod, shapes.values()))
    progress = tqdm(total=total, desc=label, unit=" weights", unit_scale=True, disable=None)
    with progress, ThreadPoolExecutor(default_threads()) as pool:
        for name in shapes:
            values = extras[name] if name in extras else architecture.reordered(name, Safetensors.read(*origins[name]))
            values = np.atleast_2d(values)
            chunks = [values[row : row + _ROWS_PER_TASK] for row in range(0, len(values), _ROWS_PER_TASK)]
            writer.write_padding(file, file.tell())
            for raw in pool.map(quantize, [ggml] * len(chunks), chunks, [types[name]] * len(chunks)):
                file.write(raw.data)
            progress.update(values.size)
        writer.write_padding(file, file.tell())


def tensor_type(name: str, shape: tuple[int, ...], quantization: str, layers: int, output: str) -> str:
    """The type that llama.cpp's quantizer would choose."""
    if len(shape) == 1 or name == "position_embd.weight":
        return "f32"
    if shape[-1] % 32 and quantization != "BF16":
        return "f16"
    more_bits = name == output
    if quantization == "Q4_K_M" and name.endswith(("attn_v.weight", "ffn_down.weight")):
        layer = int(name.split(".")[1])
        more_bits = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    chosen = _TYPES[quantization][more_bits]
    return _FALLBACK_TYPES.get(chosen, chosen) if shape[-1] % 256 else chosen
