from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.server.stores import loaded, serving_from, write_named
from tests.support.tiny_embedders import WIDTH, write_embedder

TEXTS = ["a cat", "the second text", "3"]


@pytest.fixture(scope="module")
def pooling(tmp_path_factory):
    home = tmp_path_factory.mktemp("pooling")
    write_named(home, "ann")
    write_embedder(home / "models/embedder.gguf")
    write_embedder(home / "models/reranker.gguf", reranks=True)
    with serving_from(home, "--all") as server:
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        yield server


def embed(server, texts, model="embedder", **fields):
    return np.array(
        [each.embedding for each in server.openai.embeddings.create(model=model, input=texts, **fields).data]
    )


def test_every_route_gives_the_same_vectors(pooling):
    vectors = embed(pooling, TEXTS)  # the client asks for base64
    assert (vectors.shape, np.allclose(np.linalg.norm(vectors, axis=1), 1)) == ((3, WIDTH), True)
    assert not np.allclose(vectors[0], vectors[1], atol=0.05)
    tokens = pooling.http.post("/tokenize", json={"model": "embedder", "content": TEXTS[0], "add_special": True}).json()
    from_ollama = pooling.ollama.embed("embedder", TEXTS)
    old = np.array(pooling.ollama.embeddings("embedder", TEXTS[0]).embedding)
    for others in (
        embed(pooling, TEXTS, "text-embedding-3-small", encoding_format="float"),
        embed(pooling, TEXTS[0]),
        embed(pooling, tokens["tokens"]),
        from_ollama.embeddings,
        [old / np.linalg.norm(old)],
        [each["embedding"][0] for each in pooling.http.post("/embedding", json={"content": TEXTS}).json()],
    ):
        assert np.allclose(others, vectors[: len(others)], atol=2e-3)
    assert np.linalg.norm(old) > 2
    usage = pooling.openai.embeddings.create(model="embedder", input=TEXTS).usage
    assert usage.prompt_tokens == from_ollama.prompt_eval_count == len("".join(TEXTS).replace(" ", "")) + 2 * len(TEXTS)


def test_requests_of_many_batches_overlap_and_keep_their_order(pooling):
    texts = [f"text number {index}" for index in range(300)]
    with ThreadPoolExecutor() as pool:
        forwards, backwards = pool.map(lambda order: embed(pooling, order), [texts, texts[::-1]])
    assert np.allclose(forwards, backwards[::-1], atol=2e-3)
    assert np.allclose(forwards[-1], embed(pooling, texts[-1]), atol=2e-3)


def test_dimensions_and_truncation(pooling):
    start = embed(pooling, "a cat")[0, :8]
    assert np.allclose(embed(pooling, "a cat", dimensions=8), start / np.linalg.norm(start), atol=1e-5)
    assert pooling.ollama.embed("embedder", "x " * 500).prompt_eval_count == 128


def test_reranking(pooling):
    def rerank(**fields):
        return pooling.http.post("/v1/rerank", json={"query": "a pet", **fields}).json()

    scores = [rerank(documents=[text])["results"][0]["relevance_score"] for text in TEXTS]
    best = np.argsort(scores)[::-1].tolist()
    whole = rerank(documents=[{"text": text} for text in TEXTS], top_n=2, return_documents=True)
    assert [(each["index"], each["document"]["text"]) for each in whole["results"]] == [
        (at, TEXTS[at]) for at in best[:2]
    ]
    assert (whole["model"], whole["usage"]["prompt_tokens"] > 0) == ("reranker", True)
    assert np.allclose([each["score"] for each in rerank(texts=TEXTS)], sorted(scores, reverse=True), atol=0.02)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {}, "input is missing"),
        ("/v1/embeddings", {"input": []}, "input is missing or empty"),
        ("/v1/embeddings", {"input": [1.5]}, "input"),
        ("/v1/embeddings", {"input": [9999]}, "input[0]"),
        ("/v1/embeddings", {"input": ["a", "x " * 500]}, "input[1]"),
        ("/v1/embeddings", {"input": ["a"] * 20_000}, "16,384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 1000}, "has only 64"),
        ("/v1/embeddings", {"input": "a", "model": "ann"}, "takes an embedding model"),
        ("/api/embed", {"input": "x " * 500, "truncate": False}, "input[0]"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents is missing"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "model": "embedder"}, "takes a reranking model"),
        ("/detokenize", {"tokens": [9999], "model": "embedder"}, "token ids"),
    ],
)
def test_a_bad_request_gets_400_with_its_cause(pooling, path, body, message):
    response = pooling.http.post(path, json=body)
    assert (response.status_code, message in response.text) == (400, True), response.text


def test_an_embedder_is_loaded_and_unloaded_like_any_other(pooling):
    assert pooling.ollama.embed("embedder", "").embeddings == []
    assert "embedder" in loaded(pooling)
    assert pooling.ollama.generate("embedder", keep_alive=0).done_reason == "unload"
    assert "embedder" not in loaded(pooling)


def test_an_unknown_name_is_refused_if_two_embedders_could_be_meant(pooling):
    path = write_embedder(pooling.home / "models/second.gguf", seed=1)
    try:
        with pytest.raises(openai.NotFoundError, match="embedder, second"):
            embed(pooling, "a", "a-new-name")
    finally:
        path.unlink()


def test_an_embedder_by_itself(tmp_path):
    with serving_from(tmp_path, write_embedder(tmp_path / "alone.gguf")) as server:
        assert len(server.ollama.embed("any", TEXTS).embeddings) == 3
        refused = server.http.post("/v1/completions", json={"prompt": "a"})
        assert (refused.status_code, "--all" in refused.text) == (400, True)
