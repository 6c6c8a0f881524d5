"""Writes small GGUF files with random weights, which llama.cpp really runs."""

import gguf
import numpy as np

from localspec.backend.native import ggml
from localspec.kernels.graph import quantize

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
BOS = 1
EOS = 2
WIDTH = 256
HEADS = 4
FEED_FORWARD = 512
LAYERS = 2


def write_model(
    path,
    architecture="llama",
    *,
    weights="q4_K",
    types=None,
    seed=0,
    noise=0.0,
    context=2048,
    padding=0,
    experts=0,
    words=("▁a", "▁b", "ab"),
    template=TEMPLATE,
    add_bos=True,
    settings=None,
    layers=LAYERS,
    parts=None,
    script=(),
    controls=(),
    added=(),
    keys=None,
):
    """Models with one seed and different `noise` agree some of the time. They never write the end token.

    `parts` splits the file, with that many tensors in each part. With a `script`, the model answers anything with
    those pieces, a token each, and then ends. Words and pieces in `controls` are control tokens, and those in
    `added` are user-defined ones. `keys` is further metadata.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    words = [*words, *script]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    special = dict.fromkeys(added, "USER_DEFINED") | dict.fromkeys(controls, "CONTROL")
    kinds += [gguf.TokenType[special.get(word, "NORMAL")] for word in words]
    kinds += [gguf.TokenType.UNUSED] * padding
    tokens += [f"[PAD{index}]" for index in range(padding)]

    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=parts or 0)
    counts = {"context_length": context, "embedding_length": WIDTH, "block_count": layers}
    counts |= _counts(architecture, experts) | (settings or {})
    for key, value in counts.items():
        add = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string, list: writer.add_array}[
            type(value)
        ]
        add(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(add_bos)
    writer.add_add_space_prefix(False)
    if template:
        writer.add_chat_template(template)
    for key, value in (keys or {}).items():
        kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)

    shapes = {"token_embd.weight": (len(tokens), WIDTH), "output.weight": (len(tokens), WIDTH)}
    if architecture == "gemma2":  # its embeddings are always tied
        del shapes["output.weight"]
    shapes["token_embd_norm.weight" if architecture == "lfm2" else "output_norm.weight"] = (WIDTH,)
    for layer in range(layers):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in _layer_shapes(architecture, experts, layer).items()}
    for index, (name, shape) in enumerate(shapes.items()):
        values = np.random.default_rng([seed, index]).standard_normal(shape)
        values += noise * np.random.default_rng([seed + 1000, index]).standard_normal(shape)
        values *= 1 if name == "token_embd.weight" else (3 if name == "output.weight" else 1) / shape[-1] ** 0.5
        if name == "output.weight":
            values[: EOS + 1] = 0
        if name.endswith("norm.weight"):
            values = np.ones(shape)
        if name.endswith("ssm_a"):
            values = -np.abs(values)
        if script:
            values = _scripted(name, values, len(script))
        if len(shape) == 1 or shape[-1] % WIDTH or "gate_inp" in name or weights == "f32":
            writer.add_tensor(name, values.astype(np.float32))
        else:
            add_quantized(writer, name, values, (types or {}).get(name, weights))
    finish(writer)
    return path


def _scripted(name, values, length):
    """Each token's embedding says how far the script has got, and the layers add nothing to it."""
    steps = np.eye(length + 1, WIDTH)
    if name == "token_embd.weight":
        return np.concatenate([np.repeat(steps[:1], len(values) - length, axis=0), steps[1:]])
    if name == "output.weight":
        values = np.concatenate([np.zeros((len(values) - length, WIDTH)), steps[:-1]])
        values[EOS] = steps[-1]
        return 3 * values
    return 0 * values if name.endswith(("attn_output.weight", "ffn_down.weight")) else values


def _counts(architecture, experts):
    if architecture == "mamba":
        return {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * WIDTH, "ssm.state_size": 16, "ssm.time_step_rank": 16}
    counts = {"feed_forward_length": FEED_FORWARD, "attention.head_count": HEADS, "attention.head_count_kv": HEADS // 2}
    if architecture.startswith("gemma"):
        counts |= {"attention.sliding_window": 24, "attention.sliding_window_pattern": 2}
    if architecture == "lfm2":
        counts |= {"shortconv.l_cache": 3, "attention.head_count_kv": [0, HEADS // 2]}
    return counts | ({"expert_count": experts, "expert_used_count": 2} if experts else {})


def _layer_shapes(architecture, experts, layer):
    shapes = {"attn_norm": (WIDTH,)}
    if architecture == "mamba":
        inner = 2 * WIDTH
        shapes |= {"ssm_in": (2 * inner, WIDTH), "ssm_conv1d": (inner, 4), "ssm_dt": (inner, 16)}
        shapes |= {"ssm_x": (48, inner), "ssm_out": (WIDTH, inner)}
        others = {"ssm_conv1d.bias": (inner,), "ssm_dt.bias": (inner,), "ssm_a": (inner, 16), "ssm_d": (inner,)}
        return {f"{name}.weight": shape for name, shape in shapes.items()} | others
    shapes |= {"attn_q": (WIDTH, WIDTH), "attn_k": (WIDTH // 2, WIDTH), "attn_v": (WIDTH // 2, WIDTH)}
    shapes |= {"attn_output": (WIDTH, WIDTH), "ffn_norm": (WIDTH,)}
    feed = {"ffn_gate": (FEED_FORWARD, WIDTH), "ffn_up": (FEED_FORWARD, WIDTH), "ffn_down": (WIDTH, FEED_FORWARD)}
    if experts:
        feed = {f"{name}_exps": (experts, *shape) for name, shape in feed.items()} | {"ffn_gate_inp": (experts, WIDTH)}
    if architecture == "lfm2" and layer == 0:
        shapes = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,), "shortconv.conv": (WIDTH, 3)}
        shapes |= {"shortconv.in_proj": (3 * WIDTH, WIDTH), "shortconv.out_proj": (WIDTH, WIDTH)}
    elif architecture in ("gemma3", "qwen3", "lfm2"):
        shapes |= {"attn_q_norm": (WIDTH // HEADS,), "attn_k_norm": (WIDTH // HEADS,)}
    if architecture.startswith("gemma"):
        shapes |= {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    biased = ("attn_q", "attn_k", "attn_v") if architecture == "qwen2" else ()
    biases = {f"{name}.bias": shapes[name][:1] for name in biased}
    return {f"{name}.weight": shape for name, shape in (shapes | feed).items()} | biases


def add_quantized(writer, name, values, type_name):
    kind = gguf.GGMLQuantizationType(ggml.type_ids[type_name])
    writer.add_tensor(name, quantize(ggml, values, type_name), raw_dtype=kind)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
