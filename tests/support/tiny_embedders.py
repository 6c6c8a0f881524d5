"""Writes small BERT files with random weights, which embed or rerank. Each letter and digit is a token."""

import string

import gguf
import numpy as np

from tests.support.tiny_models import add_quantized, finish

WIDTH = 64
CLS = 2
SEP = 3
_FEED_FORWARD = 128
_CHARACTERS = string.ascii_lowercase + string.digits
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_CHARACTERS, *("▁" + each for each in _CHARACTERS + ".,?[]")]


def write_embedder(path, *, reranks=False, pooling=1, context=128, seed=0, weights="f16"):
    """`pooling` is 1 for the mean, 2 for the first token, or None to leave it unsaid."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(1)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(_FEED_FORWARD)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    if pooling and not reranks:
        writer.add_uint32("bert.pooling_type", pooling)
    writer.add_token_type_count(2)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL] * 5 + [gguf.TokenType.NORMAL] * (len(TOKENS) - 5))
    writer.add_pad_token_id(0)
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(CLS)
    writer.add_eos_token_id(SEP)
    writer.add_sep_token_id(SEP)
    writer.add_mask_token_id(4)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)

    matrices = {f"blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    matrices |= {"blk.0.ffn_up": (_FEED_FORWARD, WIDTH), "blk.0.ffn_down": (WIDTH, _FEED_FORWARD)}
    tables = {"token_embd": (len(TOKENS), WIDTH), "position_embd": (context, WIDTH), "token_types": (2, WIDTH)}
    if reranks:
        tables["cls.output"] = (1, WIDTH)
    random = np.random.default_rng(seed)
    for name, shape in matrices.items():
        add_quantized(writer, f"{name}.weight", random.standard_normal(shape) / shape[1] ** 0.5, weights)
    for name, shape in tables.items():
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, np.float32))
    for name in "token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm":
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(WIDTH, np.float32))
    finish(writer)
    return path
