"""Converts a SmolLM2 checkpoint (the Llama architecture) to a quantized GGUF file, a tensor at a time."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from localspec import files
from localspec.backend.devices import default_threads
from localspec.backend.native import ggml
from localspec.errors import ModelError
from localspec.hub.safetensors import Safetensors
from localspec.kernels.graph import quantize

SOURCE_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors")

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


def convert(source: Path, destination: Path, quantization: str, name: str) -> None:
    """`source` is a folder with `SOURCE_FILES`."""
    try:
        config, tokenizer_config, tokenizer = (json.loads(files.read_text(source / file)) for file in SOURCE_FILES[:3])
        tensors = Safetensors(source / SOURCE_FILES[3])
        with files.replacing(destination) as partial:
            writer = gguf.GGUFWriter(partial, "llama")
            try:
                writer.add_name(name)
                writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization}"])
                writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
                _add_architecture(writer, config)
                _add_tokenizer(writer, config, tokenizer_config, tokenizer)
                _write(writer, tensors, config, quantization, f"Converting {name}")
            finally:
                writer.close()
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{name} cannot be converted: {error!r}. Try again, or give a .gguf file's path.") from error


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError("only the Llama architecture without rope scaling is supported")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])


def _add_tokenizer(
    writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer_config: dict[str, Any], tokenizer: dict[str, Any]
) -> None:
    if [step["type"] for step in tokenizer["pre_tokenizer"]["pretokenizers"]] != ["Digits", "ByteLevel"]:
        raise ValueError("only SmolLM2's tokenizer is supported")
    tokens = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(config["vocab_size"])]
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"], gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer_config["chat_template"])


def _write(
    writer: gguf.GGUFWriter, tensors: Safetensors, config: dict[str, Any], quantization: str, label: str
) -> None:
    layers = config["num_hidden_layers"]
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    names = {original: f"{name_map[original.removesuffix('.weight')]}.weight" for original in tensors.shapes}
    output = "output.weight" if "output.weight" in names.values() else "token_embd.weight"
    types = {}
    for original, shape in tensors.shapes.items():
        types[original] = tensor_type(names[original], shape, quantization, layers, output)
        type_id = gguf.GGMLQuantizationType(ggml.type_ids[types[original]])
        size = math.prod(shape[:-1]) * ggml.row_size(type_id, shape[-1])
        writer.add_tensor_info(names[original], shape, np.dtype(np.float32), size, type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    assert writer.fout
    file, total = writer.fout[0], sum(map(math.prod, tensors.shapes.values()))
    progress = tqdm(total=total, desc=label, unit=" weights", unit_scale=True, disable=None)
    with progress, ThreadPoolExecutor(default_threads()) as pool:
        for original, name in names.items():
            values = np.atleast_2d(_in_llama_cpp_order(name, tensors.read(original), config))
            chunks = [values[row : row + _ROWS_PER_TASK] for row in range(0, len(values), _ROWS_PER_TASK)]
            writer.write_padding(file, file.tell())
            for raw in pool.map(quantize, [ggml] * len(chunks), chunks, [types[original]] * len(chunks)):
                file.write(raw.data)
            progress.update(values.size)
        writer.write_padding(file, file.tell())


def tensor_type(name: str, shape: tuple[int, ...], quantization: str, layers: int, output: str) -> str:
    """The type that llama.cpp's quantizer would choose."""
    if len(shape) == 1:
        return "f32"
    more_bits = name == output
    if quantization == "Q4_K_M" and name.endswith(("attn_v.weight", "ffn_down.weight")):
        layer = int(name.split(".")[1])
        more_bits = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    chosen = _TYPES[quantization][more_bits]
    return _FALLBACK_TYPES.get(chosen, chosen) if shape[-1] % 256 else chosen


def _in_llama_cpp_order(name: str, values: NDArray[np.float32], config: dict[str, Any]) -> NDArray[np.float32]:
    """llama.cpp rotates neighbouring rows of a head; the checkpoint pairs its first half with its second."""
    if not name.endswith(("attn_q.weight", "attn_k.weight")):
        return values
    heads = config["num_attention_heads" if name.endswith("attn_q.weight") else "num_key_value_heads"]
    return values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
