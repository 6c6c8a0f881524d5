import ctypes
import json

import gguf
import numpy as np
import pytest

import localspec
from localspec.backend.native import llama
from localspec.hub.convert import convert
from localspec.hub.convert_tokenizer import original_tokenizer
from localspec.hub.pull import cached_checkpoint
from tests.support.contexts import all_logits, open_context
from tests.support.engines import engine_of

TEXTS = ["Hello, world! It's 2,048.5 km.", "naïve café 龘 🦜", "def f():\n\treturn  1\n\n", "<|im_start|>user\nhi"]


@pytest.fixture(scope="module")
def unquantized(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "bf16.gguf"
    convert(checkpoint, path, "BF16", "test")
    return path


def tensors(path):
    return {tensor.name: (tensor.tensor_type, hash(tensor.data.tobytes())) for tensor in gguf.GGUFReader(path).tensors}


def test_the_model_tokenizes_as_the_original_and_answers(checkpoint, unquantized):
    original = original_tokenizer(checkpoint["tokenizer.json"].read_text(encoding="utf-8"))
    with localspec.load(unquantized, ctx_size=256) as model:
        assert [engine_of(model).prompter.tokenize(text) for text in TEXTS] == [
            original.encode(text).ids for text in TEXTS
        ]
        assert "Paris" in model.chat("What is the capital of France?", temperature=0, max_tokens=20).text


@pytest.mark.parametrize("quantization", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_every_tensor_is_what_llama_cpps_quantizer_writes(checkpoint, unquantized, tmp_path, quantization):
    params = llama.llama_model_quantize_default_params()
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{quantization}"]
    assert not llama.llama_model_quantize(bytes(unquantized), bytes(tmp_path / "theirs.gguf"), ctypes.byref(params))
    convert(checkpoint, tmp_path / "ours.gguf", quantization, "test")
    assert tensors(tmp_path / "ours.gguf") == tensors(tmp_path / "theirs.gguf")


def edited(checkpoint, folder, name, **changes):
    (folder / name).write_text(json.dumps(json.loads(checkpoint[name].read_text(encoding="utf-8")) | changes))
    return checkpoint | {name: folder / name}


def test_a_truncated_checkpoint_leaves_no_file(checkpoint, tmp_path):
    (tmp_path / "cut").write_bytes(checkpoint["model.safetensors"].read_bytes()[: 10**8])
    with pytest.raises(localspec.ModelError, match="truncated"):
        convert(checkpoint | {"model.safetensors": tmp_path / "cut"}, tmp_path / "out.gguf", "Q8_0", "test")
    assert [path.name for path in tmp_path.iterdir()] == ["cut"]


def test_a_tokenizer_that_llama_cpp_cannot_match_is_refused(checkpoint, tmp_path):
    lowering = edited(checkpoint, tmp_path, "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(localspec.ModelError, match="no tokenizer that splits text as this one does"):
        convert(lowering, tmp_path / "out.gguf", "Q8_0", "test")


def test_a_sentencepiece_tokenizer(checkpoint, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Hdelorw"]
    merges = [["l", "l"], ["▁", "w"], ["o", "r"], ["l", "d"], ["e", "ll"], ["▁w", "or"], ["▁wor", "ld"], ["l", "o"]]
    pieces += map("".join, merges)
    model = {"type": "BPE", "byte_fallback": True, "vocab": {p: at for at, p in enumerate(pieces)}, "merges": merges}
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    parts = {"normalizer": {"type": "Sequence", "normalizers": spaces}, "pre_tokenizer": None, "decoder": None}
    sources = edited(checkpoint, tmp_path, "tokenizer.json", model=model, added_tokens=[], post_processor=None, **parts)
    convert(sources, tmp_path / "out.gguf", "Q8_0", "test")
    original = original_tokenizer(sources["tokenizer.json"].read_text(encoding="utf-8"))
    with localspec.load(tmp_path / "out.gguf", ctx_size=256, draft=None) as loaded:
        assert engine_of(loaded).prompter.tokenize("low world Hello é") == original.encode("low world Hello é").ids


def test_llama_3_rope_scaling_slows_only_the_slow_rotations(checkpoint, tmp_path):
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    sources = edited(checkpoint, tmp_path, "config.json", rope_scaling={"rope_type": "llama3", **scaling})
    convert(sources, tmp_path / "out.gguf", "Q8_0", "test")
    (factors,) = (t.data for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors if t.name == "rope_freqs.weight")
    # Rotation 18 of 32 turns 8192 / (2 pi 100000^(18/32)) = 2.008 times: a third of the way from 1/8 to 1.
    assert (factors[0], factors[18], factors[-1]) == pytest.approx((1, 2.387, 8), abs=0.01)
    with localspec.load(tmp_path / "out.gguf", ctx_size=256, draft=None) as model:
        assert "Paris" in model.chat("What is the capital of France?", temperature=0, max_tokens=20).text


def test_gpt2_tokenizes_as_the_original_and_predicts_english(distilgpt2):
    original = original_tokenizer(
        cached_checkpoint("distilbert/distilgpt2")["tokenizer.json"].read_text(encoding="utf-8")
    )
    with open_context(distilgpt2) as context:
        tokenize = context.weights.vocabulary.tokenize
        assert [tokenize(text) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]
        tokens = tokenize("He is the President of the United States of America")
        assert np.array_equal(all_logits(context, tokens, 4).argmax(axis=1)[[-4, -2]], [tokens[-3], tokens[-1]])
