"""A head that does not fit is refused with the reason, before llama.cpp can abort on it."""

import logging
from pathlib import Path

import numpy as np
import pytest

import localspec
from localspec.backend import model
from localspec.backend.header import read_header
from localspec.backend.heads import read_draft
from tests.support.tiny_heads import KINDS, LAYERS, VOCABULARY, assistant, dflash, eagle, recited, target, with_mtp
from tests.support.tiny_models import write_model

OPTIONS = {"ctx_size": 256, "threads": 1, "gpu_layers": 0, "temperature": 0}


def setting(key, value):
    return lambda file: file.settings.update({key: value})


def without(name):
    return lambda file: file.settings.pop(name) if name in file.settings else file.tensors.pop(name)


def tensor(name, values):
    return lambda file: file.tensors.update({name: values})


def attribute(name, value):
    return lambda file: setattr(file, name, value)


# The kind of head, what is done to it, and the reason.
UNFIT_HEADS = [
    ("MTP alone", setting("embedding_length", 512), "for a model of width 512, not 256"),
    ("MTP alone", attribute("architecture", "qwen3next"), "for a qwen3next model, not a qwen35 model"),
    ("MTP alone", attribute("vocabulary", VOCABULARY + 8), "it has 328 tokens, and the model has 320"),
    ("MTP alone", without(f"blk.{LAYERS}.nextn.eh_proj"), "lacks the tensor blk.4.nextn.eh_proj.weight"),
    ("MTP alone", tensor("token_embd", np.ones((300, 256))), "embeddings do not match"),
    ("assistant", setting("embedding_length_out", 512), "width 512"),
    ("assistant", setting("attention.head_count_kv", 1), "do not match the model's KV cache"),
    ("assistant", setting("attention.key_length_swa", 32), "do not match the model's KV cache"),
    ("assistant", setting("nextn_predict_layers", 1), "counts of blocks disagree"),
    ("assistant", without("nextn.post_projection"), "lacks the tensor nextn.post_projection"),
    ("EAGLE-3", setting("target_hidden_size", 4096), "width 4,096"),
    ("EAGLE-3", setting("target_layers", [2, 16, 29]), "state of layer 16, and the model has 4 layers"),
    ("EAGLE-3", setting("target_layers", [1, 2, LAYERS]), "final state of a llama model"),
    ("EAGLE-3", setting("target_layers", [1, 2]), "reads 2 layers"),
    ("EAGLE-3", setting("block_count", 2), "it has 2 blocks"),
    ("EAGLE-3", without("target_layers"), "does not say which of the model's layers"),
    ("EAGLE-3", without("fc"), "lacks the tensor fc.weight"),
    ("EAGLE-3 narrow", without("token_embd"), "lacks the tensor token_embd.weight"),
    ("EAGLE-3 narrow", tensor("d2t", np.arange(98, dtype=np.int32)), "not of 64-bit integers"),
    ("DFlash", setting("embedding_length", 128), "width 128"),
    ("DFlash", setting("target_layers", [1, LAYERS]), "last layer's output of a qwen35 model"),
    ("DFlash", setting("target_layers", [-1, 2]), "does not say which"),
    ("DFlash", setting("block_size", 1), "block size is 1"),
    ("DFlash", without("tokenizer.ggml.mask_token_id"), "no mask token"),
    ("DFlash", setting("tokenizer.ggml.mask_token_id", VOCABULARY), "no mask token"),
    ("DSpark", without("block_size"), "block size is 0"),
]
# Only llama.cpp finds these, by an error or by aborting in the trial's process.
DAMAGED_HEADS = [
    ("MTP alone", without(f"blk.{LAYERS}.attn_q"), "blk.4.attn_q"),
    ("EAGLE-3 narrow", tensor("d2t", np.arange(98, dtype=np.int64) + 10**6), "it crashes llama.cpp"),
    ("DFlash", tensor("fc", np.ones((256, 768))), "fc.weight"),
]


def write_pair(kind, change, folder):
    """Returns the target's path and the head's, which is named after it."""
    architecture, make_head, _ = KINDS[kind]
    file = target(architecture)
    head = make_head(file)
    change(head)
    return file.write(folder / "model.gguf"), head.write(folder / "head-of-model.gguf")


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def check_that_auto_runs_without_it(path, reason, caplog):
    with localspec.load(path, **OPTIONS) as loaded:
        assert (loaded.info.draft_path, loaded.info.draft_head) == (None, None)
        assert loaded.complete(recited(0, 5), max_tokens=4).text == recited(5, 4)
    (notice,) = notices(caplog)
    assert reason in notice


@pytest.mark.parametrize(("kind", "change", "reason"), UNFIT_HEADS, ids=[f"{k}: {why}" for k, _, why in UNFIT_HEADS])
def test_the_headers_alone_show_that_a_head_is_unfit(machine, untried, monkeypatch, caplog, kind, change, reason):
    target_path, head_path = write_pair(kind, change, Path("models"))
    with monkeypatch.context() as patched:
        patched.delattr(model.llama, "llama_model_load_from_file")
        with pytest.raises(localspec.ModelError, match=f"head-of-model.gguf cannot draft for model.gguf: .*{reason}"):
            localspec.load(target_path, draft=head_path, **OPTIONS)
    check_that_auto_runs_without_it(target_path, reason, caplog)


@pytest.mark.parametrize(
    ("model_file", "head", "reason"),
    [
        (target("qwen3"), assistant(target("gemma4")), "for a gemma4 model, not a qwen3 model"),
        (target("qwen2"), eagle(target("llama")), "layers' states of a qwen2 model"),
        (target("gemma3"), dflash(target("qwen3")), "layers' states of a gemma3 model"),
        (target("llama"), with_mtp(target("llama"), alone=True), "cannot run the MTP head of a llama model"),
        (target("qwen35"), with_mtp(target("qwen35"), 2, alone=True), "llama.cpp runs only one"),
    ],
    ids=["another family", "no taps for EAGLE-3", "no taps for DFlash", "no MTP", "too many blocks"],
)
def test_what_llama_cpp_cannot_do_for_an_architecture(tmp_path, model_file, head, reason):
    header = read_header(model_file.write(tmp_path / "model.gguf"))
    with pytest.raises(localspec.ModelError, match=reason):
        read_draft(head.write(tmp_path / "head.gguf"), header)


def test_a_head_for_another_tokenizer_of_the_same_size(tmp_path):
    header = read_header(write_model(tmp_path / "m.gguf", layers=LAYERS, words=[f"w{at}" for at in range(61)]))
    with pytest.raises(localspec.ModelError, match=r"another tokenizer \(token 259 differs\)"):
        read_draft(eagle(target("llama")).write(tmp_path / "head.gguf"), header)


@pytest.mark.parametrize(("kind", "change", "reason"), DAMAGED_HEADS, ids=[kind for kind, *_ in DAMAGED_HEADS])
def test_the_trial_finds_what_the_headers_do_not_show(machine, caplog, kind, change, reason):
    target_path, head_path = write_pair(kind, change, Path("models"))
    check_that_auto_runs_without_it(target_path, reason, caplog)
    with pytest.raises(localspec.ModelError, match=f"cannot draft for model.gguf: .*{reason}"):
        localspec.load(target_path, draft=head_path, **OPTIONS)


def test_a_files_own_head_that_is_unfit_costs_one_notice(machine, untried, caplog):
    path = with_mtp(target("qwen35"), 2).write(Path("models/model.gguf"))
    check_that_auto_runs_without_it(path, "llama.cpp runs only one", caplog)


def test_a_file_that_states_a_head_and_has_none_runs_in_silence(machine, untried, caplog):
    file = with_mtp(target("qwen35"))
    file.tensors = {name: values for name, values in file.tensors.items() if not name.startswith(f"blk.{LAYERS}.")}
    with localspec.load(file.write(Path("models/model.gguf")), **OPTIONS) as loaded:
        assert (loaded.info.draft_head, notices(caplog)) == (None, [])


def test_a_head_cannot_be_the_model(pair_of):
    with pytest.raises(localspec.ModelError, match=r"is a draft head \(MTP\).*give this file to --draft"):
        localspec.load(pair_of("MTP alone").head_path)
