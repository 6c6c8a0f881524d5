"""Writes small projectors with random weights, which mtmd really runs, and pictures for them."""

import io

import gguf
import numpy as np
import PIL.Image

from tests.support.tiny_models import WIDTH, finish, write_model

_VISION_WIDTH = 32
_PATCH = 4
# By the model's architecture: the projector's type and its settings. Idefics 3 cuts an image into tiles of 16 rows,
# Gemma 3's 144 rows see each other, and Qwen 2's take a row for 8 by 8 pixels and use M-RoPE.
_KINDS = {
    "llama": ("idefics3", {"image_size": 32, "preproc_image_size": 64, "projector.scale_factor": 2}),
    "gemma3": ("gemma3", {"image_size": 96, "projector.scale_factor": 2}),
    "qwen2vl": ("qwen2vl_merger", {"image_size": 64, "image_min_pixels": 256, "image_max_pixels": 128 * 128}),
}
_TILE_TOKENS = ("\n", "\n\n", "<fake_token_around_image>", "<global-img>")


def write_vision_model(path, architecture="llama", **options):
    """With its projector beside it, where it is found. `options` are those of `write_model`, such as `script`."""
    settings = {"rope.dimension_sections": [8, 12, 12, 0]} if architecture == "qwen2vl" else None
    options = {"words": _TILE_TOKENS, "settings": settings, **options}
    write_projector(projector_of(path), architecture)
    return write_model(path, architecture, **options)


def projector_of(path):
    return path.with_name(f"mmproj-{path.name}")


def write_projector(path, architecture="llama", *, width=WIDTH, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    kind, settings = _KINDS[architecture]
    inner = _VISION_WIDTH
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", kind)
    counts = {"projection_dim": width, "patch_size": _PATCH, "embedding_length": inner, "block_count": 1}
    counts |= {"feed_forward_length": 2 * inner, "attention.head_count": 2}
    for key, value in (counts | settings).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)

    shapes = {f"v.blk.0.attn_{name}": (inner, inner) for name in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (2 * inner, inner), "v.blk.0.ffn_down": (inner, 2 * inner)}
    shapes |= {"v.blk.0.ln1": (inner,), "v.blk.0.ln2": (inner,), "v.post_ln": (inner,)}
    if architecture == "qwen2vl":
        shapes |= {"mm.0": (inner, 4 * inner), "mm.2": (width, inner)}
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    tensors["v.patch_embd.weight"] = (inner, 3, _PATCH, _PATCH)
    positions = {"v.position_embd.weight": ((settings["image_size"] // _PATCH) ** 2, inner)}
    tensors |= {
        "llama": {"mm.model.fc.weight": (width, 4 * inner), **positions},
        "gemma3": {"mm.input_projection.weight": (inner, width), "mm.soft_emb_norm.weight": (inner,), **positions},
        "qwen2vl": {"v.patch_embd.weight.1": tensors["v.patch_embd.weight"]},
    }[architecture]
    random = np.random.default_rng(seed)
    for name, shape in tensors.items():
        values = random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5
        writer.add_tensor(name, (0 * values if name.endswith(".bias") else values).astype(np.float32))
    finish(writer)
    return path


def picture(seed=0, size=(48, 32), file_format="PNG"):
    """A file's bytes, of coloured blotches."""
    blotches = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(blotches).resize(size).save(file, file_format)
    return file.getvalue()
