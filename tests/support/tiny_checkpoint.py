"""A Llama checkpoint in the hub's format, small enough to convert in a moment."""

import json

import numpy as np

_WIDTH = 256


def checkpoint_files():
    """Their contents, by name."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "l", "ll"]
    model = {
        "type": "BPE",
        "byte_fallback": True,
        "vocab": {p: at for at, p in enumerate(pieces)},
        "merges": [["l", "l"]],
    }
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    tokenizer = {"version": "1.0", "model": model, "added_tokens": [], "normalizer": spaces}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": len(pieces)}
    config |= {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "max_position_embeddings": 256, "rms_norm_eps": 1e-5}
    config |= {"bos_token_id": 1, "eos_token_id": 2}
    texts = {"config.json": config, "tokenizer.json": tokenizer}
    return {name: json.dumps(value).encode() for name, value in texts.items()} | {
        "model.safetensors": _weights(len(pieces))
    }


def _weights(vocabulary):
    matrices = [
        *(f"self_attn.{part}_proj" for part in "qkvo"),
        *(f"mlp.{part}_proj" for part in ("gate", "up", "down")),
    ]
    shapes = {"embed_tokens": (vocabulary, _WIDTH), "norm": (_WIDTH,)}
    shapes |= {f"layers.0.{name}": (_WIDTH, _WIDTH) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": (_WIDTH,) for name in ("input", "post_attention")}
    entries = {}
    data = b""
    for name, shape in shapes.items():
        raw = (np.random.default_rng(0).standard_normal(shape) / 16).astype("<f2").tobytes()
        entries[f"model.{name}.weight"] = {
            "dtype": "F16",
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(raw)],
        }
        data += raw
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + data
