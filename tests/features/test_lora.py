import gguf
import numpy as np
import pytest

import localspec
from localspec import InvalidInputError, ModelError
from localspec.data.options import LoadOptions
from tests.support.contexts import needs_kernels
from tests.support.engines import logprobs
from tests.support.fakes import run
from tests.support.tiny_models import FEED_FORWARD, WIDTH, finish, write_model

PLAIN = {"temperature": 0, "max_tokens": 20, "draft_tokens": 0, "logprobs": 0}
ADAPTED = {"blk.0.attn_q.weight": (WIDTH, WIDTH), "blk.1.ffn_up.weight": (FEED_FORWARD, WIDTH)}


def factors(shape, seed, rank):
    random = np.random.default_rng([seed, *shape])
    return [(0.1 * random.standard_normal(each)).astype(np.float32) for each in ((rank, shape[1]), (shape[0], rank))]


def write_lora(path, seed=0, rank=16, architecture="llama", adapted=ADAPTED, keys=()):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for key, value in {"adapter.lora.alpha": rank / 2, **dict(keys)}.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape in adapted.items():
        for suffix, factor in zip("ab", factors(shape, seed, rank), strict=True):
            writer.add_tensor(f"{name}.lora_{suffix}", factor)
    finish(writer)
    return path


@pytest.mark.parametrize(("kernel", "rank"), [("auto", 8), ("auto", 16), ("auto", 20), ("off", 8)])
def test_scaled_adapters_give_what_merged_weights_do(engine_for, tmp_path, kernel, rank):
    base, merged = (write_model(tmp_path / name, weights="f32") for name in ("base.gguf", "merged.gguf"))
    for tensor in gguf.GGUFReader(merged, "r+").tensors:
        for seed, scale in ((0, 1), (1, -0.5)) if tensor.name in ADAPTED else ():
            a, b = factors(ADAPTED[tensor.name], seed, rank)
            tensor.data[...] += scale / 2 * b @ a
            tensor.data.flush()
    loras = [write_lora(tmp_path / "a.gguf", 0, rank), f"{write_lora(tmp_path / 'b.gguf', 1, rank)}:-0.5"]
    adapted = run(engine_for(base, lora=loras, kernel=kernel, threads=2), "Hello", **PLAIN)
    np.testing.assert_allclose(logprobs(adapted), logprobs(run(engine_for(merged), "Hello", **PLAIN)), atol=0.01)
    assert adapted.tokens != run(engine_for(base), "Hello", **PLAIN).tokens


@needs_kernels
@pytest.mark.parametrize("rank", [1, 8, 16, 20])
def test_drafts_leave_an_adapted_models_text_unchanged(tiny, tmp_path, rank):
    lora = write_lora(tmp_path / "a.gguf", rank=rank)
    with localspec.load(tiny, draft=tiny, lora=lora, threads=1, gpu_layers=0, lookup=False) as model:
        assert model.info.loras == ((lora, 1),)
        assert model.info.identical_to_plain
        drafted = model.complete("Hello", **PLAIN | {"draft_tokens": 4, "max_tokens": 80})
        assert 0 < drafted.timings.accepted < drafted.timings.drafted
        assert logprobs(drafted) == logprobs(model.complete("Hello", **PLAIN | {"max_tokens": 80}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "qwen2"}, "does not fit tiny.gguf.*arch"),
        ({"adapted": {"blk.7.attn_q.weight": (WIDTH, WIDTH)}}, "does not exist in base model"),
        ({"adapted": {"blk.0.attn_q.weight": (WIDTH, 64)}}, "incorrect shape"),
        ({"adapted": {}}, "damaged"),
        ({"keys": {"adapter.lora.alpha": "8"}}, "damaged"),
        ({"keys": {"adapter.alora.invocation_tokens": [1]}}, "activated LoRA"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(engine_for, tiny, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        engine_for(tiny, lora=write_lora(tmp_path / "a.gguf", **options))


def test_a_file_that_is_no_adapter_is_refused(engine_for, tiny, tmp_path):
    (cut := write_lora(tmp_path / "cut.gguf")).write_bytes(cut.read_bytes()[:-100])
    for path, message in (tiny, "not a LoRA adapter"), (tmp_path / "none.gguf", "Cannot read"), (cut, "truncated"):
        with pytest.raises(ModelError, match=message):
            engine_for(tiny, lora=path)


def test_a_scale_follows_the_last_colon():
    given = [r"C:\a.gguf", r"C:\a.gguf:0.5", "a:b.gguf:-2", ("a:1", 3)]
    assert LoadOptions(lora=given).lora == ((r"C:\a.gguf", 1), (r"C:\a.gguf", 0.5), ("a:b.gguf", -2), ("a:1", 3))
    for bad in 5, [("a", float("nan"))], ["a:1000"], ["a"] * 17:
        with pytest.raises(InvalidInputError, match="lora must be"):
            LoadOptions(lora=bad)
