"""Writes small targets with a draft head of each kind, whose acceptance is known beforehand.

A target recites the printable characters in a circle: an embedding has one large dimension, for its place on the
circle, and the output reads that as the next place. A head finds its place from the target's hidden state alone, so
with a neighbouring position's state it is always wrong. It is also wrong about the places in `MISSED`. All other
weights are random, and just too small to change a greedy choice.
"""

import zlib
from dataclasses import dataclass, field

import gguf
import numpy as np

from tests.support.tiny_models import TEMPLATE, add_quantized, finish

CIRCLE = "".join(map(chr, range(ord("!"), ord("~") + 1)))
MISSED = {15, 16, 27, 31, 33, 50, 57, 71, 72, 73, 90}
PLACES = len(CIRCLE)
WRONG = PLACES  # the dimension that a head points to in place of a missed one
CONSTANT = PLACES + 1
WIDTH = 256
LAYERS = 4
VOCABULARY = 320
BLOCK_SIZE = 6
MASK = 300
WINDOW = 16
_FIRST_BYTE = 3
_CHOICES = (1, 0.8, 0.6)  # the weights of the next place and of the two after it


@dataclass
class File:
    architecture: str
    settings: dict
    vocabulary: int = VOCABULARY
    tensors: dict = field(default_factory=dict)

    def add(self, prefix, shapes, strength=1.0):
        """Random tensors. `strength` scales what a block adds to the residual."""
        for name, shape in shapes.items():
            values = noise(prefix + name, shape)
            values = 1 + values / 20 if "norm" in name and "bias" not in name else values / shape[-1] ** 0.5
            has_post_norms = "post_ffw_norm" in shapes
            last = (
                ("post_attention_norm", "post_ffw_norm") if has_post_norms else ("attn_output", "ffn_down", "ssm_out")
            )
            self[prefix + name] = values * (strength if name in last else 1)

    def __getitem__(self, name):
        return self.tensors[name]

    def __setitem__(self, name, values):
        self.tensors[name] = values

    def write(self, path, weights="q8_0"):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture)
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        for key, value in self.settings.items():
            adders[type(value)](
                key if key.startswith(("lilicorr", "tokenizer")) else f"{self.architecture}.{key}", value
            )
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens + [f"[{token}]" for token in range(len(tokens), self.vocabulary)])
        writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (self.vocabulary - len(kinds)))
        writer.add_add_space_prefix(False)
        writer.add_chat_template(TEMPLATE)
        for name, values in self.tensors.items():
            is_bare = name.endswith((".bias", "ssm_a", "d2t", "conv_base"))
            full_name = name if is_bare else f"{name}.weight"
            if name == "d2t":
                writer.add_tensor(name, values)
            elif weights == "f32" or values.ndim != 2 or values.shape[-1] % 64:
                writer.add_tensor(full_name, values.astype(np.float32))
            else:
                add_quantized(writer, full_name, values, weights)
        finish(writer)
        return path


def noise(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def token_at(place):
    return _FIRST_BYTE + ord(CIRCLE[place % PLACES])


def recited(first, count):
    return "".join(CIRCLE[place % PLACES] for place in range(first, first + count))


def _shift(places):
    """Moves a state on by so many places, and keeps its other dimensions."""
    matrix = np.diag(np.arange(WIDTH) > WRONG).astype(np.float32)
    for place in range(PLACES):
        moved = (place + places) % PLACES
        matrix[WRONG if (moved + 1) % PLACES in MISSED else moved, place] = 1
    return matrix


def _embeddings(vocabulary, rare):
    places = (np.arange(vocabulary) - token_at(0)) % PLACES
    places[list(rare.values())] = list(rare)
    rows = 0.4 * noise("embeddings", (vocabulary, WIDTH))
    rows[:, :CONSTANT] = 14 * np.eye(CONSTANT)[places]
    rows[:, CONSTANT] = 5
    return rows


def _output(vocabulary, rare):
    rows = 0.005 * noise("output", (vocabulary, WIDTH))
    for ahead, weight in enumerate(_CHOICES, 1):
        rows[MASK + ahead, WRONG] = weight
        for place in range(PLACES):
            following = (place + ahead) % PLACES
            rows[rare.get(following, token_at(following)), place] = weight
    return rows


def _settings(layers, width=WIDTH, heads=4, head_size=64):
    settings = {"block_count": layers, "context_length": 2048, "embedding_length": width, "feed_forward_length": WIDTH}
    settings |= {"attention.head_count": heads, "attention.head_count_kv": heads // 2}
    settings |= {"attention.key_length": head_size, "attention.value_length": head_size}
    return settings | {"attention.layer_norm_rms_epsilon": 1e-5}


def _block(width=WIDTH, heads=4, head_size=64, inputs=None, *, has_head_norms=True):
    keys = heads // 2 * head_size, inputs or width
    shapes = {"attn_norm": (width,), "attn_q": (heads * head_size, inputs or width), "attn_k": keys, "attn_v": keys}
    shapes |= {"attn_output": (width, heads * head_size), "ffn_norm": (width,)}
    shapes |= {"ffn_gate": (WIDTH, width), "ffn_up": (WIDTH, width), "ffn_down": (width, WIDTH)}
    return shapes | ({"attn_q_norm": (head_size,), "attn_k_norm": (head_size,)} if has_head_norms else {})


def _qwen35_block(is_recurrent):
    shapes = _block() | {"attn_q": (2 * WIDTH, WIDTH)}
    shapes["post_attention_norm"] = shapes.pop("ffn_norm")
    if not is_recurrent:
        return shapes
    shapes = {name: shape for name, shape in shapes.items() if name == "attn_norm" or not name.startswith("attn")}
    shapes |= {"attn_qkv": (256, WIDTH), "attn_gate": (128, WIDTH), "ssm_conv1d": (256, 4), "ssm_norm": (32,)}
    shapes |= {"ssm_alpha": (4, WIDTH), "ssm_beta": (4, WIDTH), "ssm_dt.bias": (4,), "ssm_out": (WIDTH, 128)}
    return shapes | {"ssm_a": (4,)}


def _add_gemma_block(file, layer, width, strength, *, has_keys):
    """Even layers have a window, and smaller heads."""
    shapes = _block(width, head_size=128 if layer % 2 else 64)
    shapes |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    for name in () if has_keys else ("attn_k", "attn_v", "attn_k_norm"):
        del shapes[name]
    file.add(f"blk.{layer}.", shapes, strength)
    file[f"blk.{layer}.attn_q_norm"] /= 6  # Gemma does not scale its scores
    file[f"blk.{layer}.layer_output_scale"] = np.array([0.9])
    file["rope_freqs"] = np.linspace(1, 3, 64)


def _gemma_settings(layers, width):
    settings = _settings(layers, width, head_size=128)
    settings |= {"attention.key_length_swa": 64, "attention.value_length_swa": 64, "attention.sliding_window": WINDOW}
    settings |= {"rope.dimension_count": 128, "rope.dimension_count_swa": 64}
    return settings | {"attention.sliding_window_pattern": [True, False] * (layers // 2)}


def target(architecture, *, strength=0.1, vocabulary=VOCABULARY, rare=None):
    """`rare` gives some places other tokens than their characters."""
    file = File(architecture, _settings(LAYERS), vocabulary)
    file["token_embd"] = _embeddings(vocabulary, rare or {}) / (WIDTH**0.5 if architecture == "gemma4" else 1)
    file["output"] = _output(vocabulary, rare or {})
    file.add("", {"output_norm": (WIDTH,)})
    if architecture == "qwen35":
        file.settings |= {"rope.dimension_sections": [11, 11, 10, 0], "full_attention_interval": 2}
        file.settings |= {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2}
        file.settings |= {"ssm.time_step_rank": 4, "ssm.inner_size": 128}
    elif architecture == "step35":
        file.settings |= {"expert_feed_forward_length": WIDTH, "attention.sliding_window": WINDOW}
        file.settings["attention.sliding_window_pattern"] = [True, False] * (LAYERS // 2)
    elif architecture == "gemma4":
        file.settings = _gemma_settings(LAYERS, WIDTH)
        file.settings |= {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 0}
    for layer in range(LAYERS):
        if architecture == "gemma4":
            _add_gemma_block(file, layer, WIDTH, strength, has_keys=layer < 2)
        elif architecture == "qwen35":
            file.add(f"blk.{layer}.", _qwen35_block(layer % 2 == 0), strength)
        else:
            file.add(f"blk.{layer}.", _block(has_head_norms=architecture != "llama"), strength)
        if f"blk.{layer}.ssm_a" in file.tensors:
            file[f"blk.{layer}.ssm_a"] = -np.array([0.01, 0.03, 0.1, 0.3])
    return file


def add_layer_embeddings(gemma):
    """As the small Gemma 4 models have them."""
    size = 64
    gemma.settings["embedding_length_per_layer_input"] = size
    shapes = {"token_embd": (gemma.vocabulary, LAYERS * size), "model_proj": (LAYERS * size, WIDTH)}
    gemma.add("per_layer_", shapes | {"proj_norm": (size,)})
    for layer in range(LAYERS):
        gemma.add(f"blk.{layer}.", {"inp_gate": (size, WIDTH), "proj": (WIDTH, size)})
        gemma[f"blk.{layer}.post_norm"] = np.full(WIDTH, 0.05)


def _projection(name, width):
    """From an embedding and a state, side by side, to the state of the next place."""
    return np.hstack([noise(name, (WIDTH, WIDTH)) / 120, _shift(1)])[:width]


def with_mtp(model, blocks=1, *, alone=False):
    """The model with a head in its file, or else that head `alone`."""
    tensors = {name: values for name, values in model.tensors.items() if not (alone and name.startswith("blk"))}
    settings = model.settings | {"block_count": LAYERS + blocks, "nextn_predict_layers": blocks}
    if "attention.sliding_window_pattern" in settings:
        settings["attention.sliding_window_pattern"] = [layer % 2 == 0 for layer in range(LAYERS + blocks)]
    file = File(model.architecture, settings, model.vocabulary, tensors)
    for layer in range(LAYERS, LAYERS + blocks):
        shapes = _qwen35_block(False) if model.architecture == "qwen35" else _block()
        shapes |= {f"nextn.{name}": (WIDTH,) for name in ("enorm", "hnorm", "shared_head_norm")}
        file.add(f"blk.{layer}.", shapes, 0.25)
        file[f"blk.{layer}.nextn.eh_proj"] = _projection(f"{layer}", WIDTH)
    return file


def assistant(model):
    width = WIDTH // 2
    settings = _gemma_settings(2, width) | {"nextn_predict_layers": 2, "embedding_length_out": WIDTH}
    file = File("gemma4-assistant", settings, model.vocabulary)
    file["token_embd"] = model["output"][:, :width]
    file.add("", {"output_norm": (width,)})
    file["nextn.pre_projection"] = _projection("assistant", width)
    file["nextn.post_projection"] = np.eye(WIDTH, width)
    for layer in range(2):
        _add_gemma_block(file, layer, width, 0.08, has_keys=False)
    return file


def _fusion(shares, width=WIDTH):
    return np.hstack([share * np.eye(WIDTH) + noise(f"fc{share}", (WIDTH, WIDTH)) / 200 for share in shares])[:width]


def eagle(model, *, is_narrow=False):
    """A narrow one has its own embeddings, and an output for only some tokens. A wide one borrows the model's."""
    width = WIDTH // 2 if is_narrow else WIDTH
    settings = _settings(1, width) | {"target_hidden_size": WIDTH, "target_layers": [1, 2, 3]}
    file = File("eagle3", settings, model.vocabulary)
    file["fc"] = _fusion([0.6, 0.3, 0.1], width)
    file.add("", {"output_norm": (width,)})
    file.add("blk.0.", _block(width, inputs=2 * width, has_head_norms=False) | {"attn_norm_2": (width,)}, 0.15)
    if is_narrow:
        file.settings |= {"norm_before_residual": True, "norm_before_fc": True, "target_layers": [1, 3, LAYERS]}
        file.add("", {"enc.output_norm": (3 * WIDTH,), "token_embd": (model.vocabulary, width)})
        file["d2t"] = np.r_[token_at(0) : token_at(0) + PLACES, MASK : MASK + 4][::-1].astype(np.int64)
        file["output"] = model["output"][file["d2t"], :width]
        file["blk.0.attn_norm_2"] = np.ones(width)
    # The feed-forward layer squares the place's dimension, and moves that much of it to the next.
    peak = 10.4 if is_narrow else 14.2
    file["blk.0.ffn_norm"] = np.ones(width)
    file["blk.0.ffn_gate"][:PLACES] = file["blk.0.ffn_up"][:PLACES] = np.eye(PLACES, width)
    file["blk.0.ffn_down"][:, :PLACES] = (_shift(1) - np.eye(WIDTH))[:width, :PLACES] / peak
    return file


def dflash(model, variant="DFlash"):
    """Its first layer looks back by exactly a block, which from any entry of a block is at one of the text's states."""
    settings = _settings(2, heads=2, head_size=128) | {"block_size": BLOCK_SIZE, "target_layers": [1, 3]}
    file = File("dflash", settings | {"tokenizer.ggml.mask_token_id": MASK}, model.vocabulary)
    if "rope.dimension_sections" in model.settings:
        file.settings["rope.dimension_sections"] = [64, 0, 0, 0]
    file["fc"] = _fusion([0.7, 0.3])
    file.add("", {"enc.output_norm": (WIDTH,), "output_norm": (WIDTH,)})
    for layer in range(2):
        file.add(f"blk.{layer}.", _block(heads=2, head_size=128), 1.5)
    angles = -BLOCK_SIZE * 1e4 ** (-np.arange(64) / 64)
    constant = np.eye(WIDTH)[CONSTANT]
    file["blk.0.attn_q"] = np.outer(np.tile(np.r_[np.cos(angles), np.sin(angles)], 2), constant)
    file["blk.0.attn_k"] = np.outer(np.arange(128) < 64, constant)
    file["blk.0.attn_q_norm"] = np.full(128, 40)
    file["blk.0.attn_k_norm"] = np.ones(128)
    file["blk.0.attn_v"] = np.eye(128, WIDTH)
    file["blk.0.attn_output"] = np.tile(4 * _shift(BLOCK_SIZE - (variant != "DSpark"))[:, :128], 2)
    if variant.startswith("DSpark"):
        file.settings["sample_from_anchor"] = variant == "DSpark"
        file.add("", {"markov_w1": (model.vocabulary, 16), "markov_w2": (model.vocabulary, 16)})
        file.add("", {"conf_proj": (1, WIDTH + 16)})
    elif variant == "DFlash2":
        _add_selector(file)
    elif variant == "LiliCorr":
        _add_scorer(file)
    return file


def _add_selector(file):
    file.settings |= {"conv_kernel_size": 2, "conv_group_size": 32, "selector_rank": 16, "selector_top_k": 3}
    table = file.vocabulary, 16
    file.add("", {"selector_predecessor": table, "selector_successor": table, "selector_hidden": (16, WIDTH)})
    for name in [f"blk.{layer}.{part}_conv" for layer in range(2) for part in ("attn", "ffn")]:
        file[f"{name}_base"] = np.array([1, 0])[:, None] + noise(name, (2, 2, WIDTH)) / 50
        file[f"{name}_proj"] = noise(name, (2 * 2 * WIDTH // 32, WIDTH)) / 1000


def _add_scorer(file):
    """Through dimension 0, it prefers the first of each depth's tokens."""
    size = 32
    counts = {"hidden_size": size, "candidate_topk": 3, "num_heads": 2, "num_layers": 1, "factor_dim": 16}
    counts |= {"mlp_hidden_size": size, "vector_eps": 1e-6, "logit_scale": 10.0}
    file.settings |= {f"lilicorr.{key}": value for key, value in counts.items()}
    layers = {f"lilicorr.{name}_proj": (size, WIDTH) for name in ("token", "pass_hidden", "context")}
    layers |= {f"lilicorr.{name}_head": (16, size) for name in ("in", "out", "anchor_out")}
    layers |= {"lilicorr.factor_input_proj": (size, 3 * size), "lilicorr.layers.0.attn.in_proj": (3 * size, size)}
    layers |= dict.fromkeys(["blk.2.attn_output", "blk.2.ffn_up", "blk.2.ffn_down", "blk.3.ffn_down"], (size, size))
    layers |= {"blk.3.ffn_up": (size, 5), "blk.3.ffn_norm": (5,)}
    file.add("", layers | {f"{name}.bias": shape[:1] for name, shape in layers.items()})
    norms = ["blk.2.attn_norm", "blk.2.ffn_norm", "lilicorr.output_norm", "lilicorr.anchor_norm"]
    nodes = 3 * (BLOCK_SIZE - 1)
    file.add("", dict.fromkeys(norms, (size,)) | {"lilicorr.attention_bias.bias": (2, nodes, nodes)})
    file.add("lilicorr.", {"slot_embedding": (BLOCK_SIZE - 1, size), "rank_embedding": (3, size)})
    file["lilicorr.rank_embedding"][:, 0] = 20, 0, -20
    file["lilicorr.factor_input_proj"][0] = np.eye(3 * size)[0]
    file["lilicorr.in_head"][0] = np.eye(size)[0] * 2
    file["lilicorr.out_head.bias"][0] = file["lilicorr.anchor_out_head.bias"][0] = 10


# By kind: the target's architecture, what makes its head, and the most tokens that the head drafts.
KINDS = {
    "MTP": ("qwen35", with_mtp, None),
    "MTP alone": ("qwen35", lambda model: with_mtp(model, alone=True), None),
    "MTP blocks": ("step35", lambda model: with_mtp(model, 3), 3),
    "assistant": ("gemma4", assistant, None),
    "EAGLE-3": ("llama", eagle, None),
    "EAGLE-3 narrow": ("qwen35", lambda model: eagle(model, is_narrow=True), None),
    "DFlash": ("qwen35", dflash, BLOCK_SIZE - 1),
    "DSpark": ("qwen3", lambda model: dflash(model, "DSpark"), BLOCK_SIZE),
    "DSpark after its anchor": ("qwen3", lambda model: dflash(model, "DSpark after its anchor"), BLOCK_SIZE - 1),
    "DFlash2": ("qwen3", lambda model: dflash(model, "DFlash2"), BLOCK_SIZE - 1),
    "LiliCorr": ("qwen3", lambda model: dflash(model, "LiliCorr"), BLOCK_SIZE - 1),
}


class Pair:
    """A target and its head, in `folder`. Both paths are the same if the head is in the target's file."""

    def __init__(self, kind, folder, weights="q8_0", **options):
        architecture, make_head, self.max_tokens = KINDS[kind]
        self.kind = kind
        self.model = target(architecture, **options)
        self.head = make_head(self.model)
        is_inside = "blk.0.attn_norm" in self.head.tensors and self.head.architecture == architecture
        self.target_path = (self.head if is_inside else self.model).write(folder / "model.gguf", weights)
        self.head_path = self.target_path if is_inside else self.head.write(folder / "head-of-model.gguf", weights)


def planted_counts(first, count, depth):
    """How many tokens are drafted and accepted in a greedy reply of `count` tokens from that place on."""
    drafted = accepted = 0
    written = 1  # by the prefill
    while written < count:
        length = min(depth, count - written - 1)
        right = next((at for at in range(length) if (first + written + at) % PLACES in MISSED), length)
        drafted += length
        accepted += right
        written += right + 1
    return drafted, accepted
