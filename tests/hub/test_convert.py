import ctypes
import shutil

import gguf
import pytest
from tokenizers import Tokenizer

import localspec
from localspec.backend.native import llama
from localspec.hub.convert import SOURCE_FILES, convert

TEXTS = ["Hello, world! It's 2,048.5 km.", "naïve café 龘 🦜", "def f():\n\treturn  1\n\n", "<|im_start|>user\nhi"]


@pytest.fixture(scope="module")
def unquantized(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "bf16.gguf"
    convert(checkpoint, path, "BF16", "test")
    return path


def tensors(path):
    return {tensor.name: (tensor.tensor_type, hash(tensor.data.tobytes())) for tensor in gguf.GGUFReader(path).tensors}


def test_the_model_tokenizes_as_the_original_and_answers(checkpoint, unquantized):
    original = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).compile()
    with localspec.load(unquantized, ctx_size=256) as model:
        assert [model._engine.tokenize(text) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]
        assert "Paris" in model.chat("What is the capital of France?", temperature=0, max_tokens=20).text


@pytest.mark.parametrize("quantization", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_every_tensor_is_what_llama_cpps_quantizer_writes(checkpoint, unquantized, tmp_path, quantization):
    params = llama.llama_model_quantize_default_params()
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{quantization}"]
    assert not llama.llama_model_quantize(bytes(unquantized), bytes(tmp_path / "theirs.gguf"), ctypes.byref(params))
    convert(checkpoint, tmp_path / "ours.gguf", quantization, "test")
    assert tensors(tmp_path / "ours.gguf") == tensors(tmp_path / "theirs.gguf")


def test_a_truncated_checkpoint_leaves_no_file(checkpoint, tmp_path):
    for name in SOURCE_FILES[:-1]:
        shutil.copy(checkpoint / name, tmp_path)
    (tmp_path / SOURCE_FILES[-1]).write_bytes((checkpoint / SOURCE_FILES[-1]).read_bytes()[: 10**8])
    with pytest.raises(localspec.ModelError, match="truncated"):
        convert(tmp_path, tmp_path / "out.gguf", "Q8_0", "test")
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(SOURCE_FILES)
