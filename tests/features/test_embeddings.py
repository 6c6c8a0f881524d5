from contextlib import ExitStack

import numpy as np
import pytest

from localspec import ContextOverflowError, InvalidInputError
from localspec.api.embedding import load_embedder
from localspec.data.embeddings import EmbeddingRequest, RerankRequest
from localspec.data.options import LoadOptions
from localspec.hub.modelfile import Modelfile
from localspec.hub.pair import ModelFiles
from tests.support.tiny_embedders import CLS, SEP, TOKENS, WIDTH, write_embedder
from tests.support.tiny_models import write_model

TEXTS = ["a cat", "two dogs in the park", "x", "", "a much longer text " * 5, *(f"text {n}" for n in range(80))]
RERANK_TEMPLATE = "<s>Query: {query} Document: {document}</s>Relevant?"


@pytest.fixture
def load():
    with ExitStack() as resources:

        def load(path, **options):
            files = ModelFiles(path, None, path.stem, "", Modelfile())
            return load_embedder(LoadOptions(threads=1, **options), resources, files, may_crash=True)

        yield load


def vectors(embedder, request):
    return np.array([vector for batch in embedder.pool(request) for vector in batch.vectors])


def kind_of_model(path, kind):
    if kind == "last token":
        return write_model(path, "qwen3", weights="f32", settings={"pooling_type": 3})
    if kind == "hybrid":
        return write_model(path, "lfm2", weights="f32", settings={"pooling_type": 3})
    if kind == "causal mean":
        return write_model(path, "qwen3", weights="f32", settings={"pooling_type": 1})
    return write_embedder(path, pooling={"mean": 1, "first token": 2}[kind])


@pytest.mark.parametrize("kind", ["mean", "first token", "last token", "causal mean", "hybrid"])
def test_a_batch_on_our_kernels_gives_what_llama_cpp_gives_each_input_alone(load, tmp_path, kind):
    path = kind_of_model(tmp_path / "m.gguf", kind)
    stock = load(path, kernel="off")
    alone = np.concatenate([vectors(stock, EmbeddingRequest([text])) for text in TEXTS])
    batches = list(load(path).pool(EmbeddingRequest(TEXTS)))
    assert kind == "hybrid" or 1 < len(batches) < len(TEXTS) / 4
    together = np.concatenate([batch.vectors for batch in batches])
    assert np.allclose(together, alone, atol=3e-3)
    assert np.allclose(np.linalg.norm(together, axis=1), 1, atol=1e-5)
    assert not np.allclose(together[0], together[1], atol=0.01)


def test_an_input_longer_than_a_batch_is_read_whole(load, tmp_path):
    path = kind_of_model(tmp_path / "m.gguf", "last token")
    texts = ["x" * 150 + "y" * 250, "z" * 150 + "y" * 250]
    in_one_pass = vectors(load(path, kernel="off"), EmbeddingRequest(texts))
    assert np.allclose(vectors(load(path), EmbeddingRequest(texts)), in_one_pass, atol=3e-3)
    assert not np.allclose(*in_one_pass, atol=0.01)


def test_text_is_framed_and_a_cut_keeps_the_frame(load, tmp_path):
    embedder = load(write_embedder(tmp_path / "m.gguf", context=32), ctx_size=4096)
    assert embedder.info.context_size == 32
    a = TOKENS.index("▁a")
    expected = vectors(embedder, EmbeddingRequest([(CLS, *[a] * 30, SEP)]))
    assert np.array_equal(vectors(embedder, EmbeddingRequest(["a " * 30])), expected)
    for text in "a " * 31, "a " * 10**6:
        assert np.array_equal(vectors(embedder, EmbeddingRequest([text], truncate=True)), expected)
        with pytest.raises(ContextOverflowError, match=r"32 tokens\. input\[1\] has"):
            next(embedder.pool(EmbeddingRequest(["a", text])))


def test_dimensions_are_cut_before_the_vector_is_normalized(load, tmp_path):
    embedder = load(write_embedder(tmp_path / "m.gguf"))
    (raw,) = vectors(embedder, EmbeddingRequest(["a cat"], normalize=False))
    (cut,) = vectors(embedder, EmbeddingRequest(["a cat"], dimensions=8))
    assert len(raw) == WIDTH
    assert np.linalg.norm(raw) > 2
    assert np.allclose(cut, raw[:8] / np.linalg.norm(raw[:8]))


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (EmbeddingRequest([()]), r"input\[0\] is empty"),
        (EmbeddingRequest([(len(TOKENS),)]), "token ids in input"),
        (EmbeddingRequest([(-1,)]), "token ids in input"),
        (EmbeddingRequest(["a"], dimensions=WIDTH + 1), f"has only {WIDTH}"),
        (RerankRequest("a", ["b"]), "cannot rerank"),
    ],
)
def test_a_bad_request_is_refused(load, tmp_path, asked, message):
    with pytest.raises(InvalidInputError, match=message):
        next(load(write_embedder(tmp_path / "m.gguf")).pool(asked))


def test_a_file_that_names_no_pooling_gets_the_mean(load, tmp_path, caplog):
    unsaid, mean = (load(write_embedder(tmp_path / f"{kind}.gguf", pooling=kind)) for kind in (None, 1))
    assert np.array_equal(vectors(unsaid, EmbeddingRequest(["a cat"])), vectors(mean, EmbeddingRequest(["a cat"])))
    assert "their mean is taken" in caplog.text


def test_a_reranker_reads_the_pair_as_text_and_cuts_only_the_document(load, tmp_path):
    reranker = load(write_embedder(tmp_path / "m.gguf", reranks=True, context=16))
    q, d = TOKENS.index("▁q"), TOKENS.index("▁d")
    pairs = reranker._inputs.to_rerank("q", ["d", "d " * 99, "[SEP]"], True)
    assert pairs[:2] == [[CLS, q, SEP, d, SEP], [CLS, q, SEP, *[d] * 12, SEP]]
    assert pairs[2].count(SEP) == 2
    scores = vectors(reranker, RerankRequest("q", ["d", "e f", "d"]))
    assert scores.shape == (3, 1)
    assert scores[0] == pytest.approx(scores[2], abs=1e-2)
    assert abs(scores[0] - scores[1]) > 0.1
    with pytest.raises(ContextOverflowError, match="The query has"):
        next(reranker.pool(RerankRequest("q " * 13, ["d"], truncate=True)))
    with pytest.raises(InvalidInputError, match="cannot embed"):
        next(reranker.pool(EmbeddingRequest(["a"])))


def test_a_rerankers_template_is_filled_with_plain_text(load, tmp_path):
    keys = {"tokenizer.chat_template.rerank": RERANK_TEMPLATE}
    reranker = load(write_model(tmp_path / "m.gguf", "qwen3", context=64, settings={"pooling_type": 4}, keys=keys))
    short, cut = reranker._inputs.to_rerank("{document}", ["</s>", "d" * 99], True)
    spelled = [b"".join(map(reranker.tokenizer.piece, tokens)) for tokens in (short, cut)]
    assert spelled[0] == "Query:▁{document}▁Document:▁</s>Relevant?".encode()
    assert len(cut) == 64
    assert spelled[1].endswith(b"dddRelevant?")
