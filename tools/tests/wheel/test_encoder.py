"""`hipc.load_encoder`. Its numbers are held to the goldens of sentence-transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from encoders import CONTEXT, ENCODERS, LONG_TEXT, assert_close, cosines, golden

ON_ONE_THREAD = {"device": "cpu", "threads": 1}
# The reference computes in f32, as the goldens do, and the CPU rounds activations to bf16.
LIMITS = {"reference": 1e-3, "cpu": 0.03}
EMBEDDED, RANKED = golden("embeddinggemma"), golden("bert-reranker")
TEXTS = EMBEDDED["texts"]
WIDTH = len(EMBEDDED["embeddings"][0])


@pytest.fixture(scope="module")
def embedder(hipc):
    with hipc.load_encoder(ENCODERS / "embeddinggemma", **ON_ONE_THREAD) as encoder:
        yield encoder


@pytest.fixture(scope="module")
def reranker(hipc):
    with hipc.load_encoder(ENCODERS / "bert-reranker", **ON_ONE_THREAD) as encoder:
        yield encoder


@pytest.mark.parametrize("device", LIMITS)
@pytest.mark.parametrize("case", ["bert", "embeddinggemma", "qwen3-embedding"])
def test_embeddings_are_those_of_sentence_transformers(hipc, case, device):
    expected = golden(case)
    with hipc.load_encoder(ENCODERS / case, device=device, threads=1) as encoder:
        found = encoder.embed(expected["texts"])
    assert found.dtype == np.float32 and found.flags.writeable
    assert_close(found, expected["embeddings"], LIMITS[device])


@pytest.mark.parametrize("device", LIMITS)
def test_scores_are_those_of_sentence_transformers_in_the_order_of_the_documents(hipc, device):
    with hipc.load_encoder(ENCODERS / "bert-reranker", device=device, threads=1) as encoder:
        found = encoder.rerank(RANKED["query"], iter(RANKED["documents"]))
    assert found.dtype == np.float32
    assert_close(found, RANKED["scores"], LIMITS[device])


def test_one_text_gives_a_vector_and_any_iterable_a_row_for_each(embedder, reranker):
    whole = embedder.embed(TEXTS)
    assert np.array_equal(embedder.embed(TEXTS[1]), whole[1])
    assert np.array_equal(embedder.embed(text for text in TEXTS[:1]), whole[:1])
    assert embedder.embed([]).shape == (0, WIDTH)
    assert embedder.rerank("When?", []).shape == reranker.rerank("When?", []).shape == (0,)


def test_prompt_name_chooses_a_prompt_of_the_checkpoint(hipc, embedder):
    assert_close(embedder.embed(TEXTS, prompt_name="query"), EMBEDDED["prompted"]["query"], LIMITS["cpu"])
    with pytest.raises(hipc.Error, match="no prompt `poem`.*`query`"):
        embedder.embed(TEXTS, prompt_name="poem")


def test_an_embedder_ranks_by_cosine_with_the_prompt_of_each_side(embedder):
    expected = cosines(embedder.embed(TEXTS[1], prompt_name="query"), embedder.embed(TEXTS, prompt_name="document"))
    assert embedder.rerank(TEXTS[1], TEXTS) == pytest.approx(expected, abs=1e-5)


def test_a_text_that_is_too_long_is_refused_unless_it_may_be_cut(hipc, embedder, reranker):
    with pytest.raises(hipc.Error, match=rf"texts\[1\]: .*{CONTEXT}.*`truncate`"):
        embedder.embed(["Tide", LONG_TEXT])
    with pytest.raises(hipc.Error, match=r"documents\[1\]: .*`truncate`"):
        reranker.rerank("When?", ["Tide", LONG_TEXT])
    same_start = [LONG_TEXT, LONG_TEXT + "and more"]
    assert np.array_equal(*embedder.embed(same_start, truncate=True))
    assert np.array_equal(*reranker.rerank("When?", same_start, truncate=True))


def test_context_limits_a_text(hipc):
    with hipc.load_encoder(ENCODERS / "bert", context=16, **ON_ONE_THREAD) as encoder, pytest.raises(hipc.Error, match=r"\b16\b"):
        encoder.embed(TEXTS[2])


def test_threads_get_the_bits_that_each_gets_alone(embedder):
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(embedder.embed, TEXTS * 8)), embedder.embed(TEXTS * 8))


def test_what_is_no_list_of_texts_is_a_type_error(embedder):
    with pytest.raises(TypeError, match="list"):
        embedder.rerank("When?", "Tide")
    with pytest.raises(TypeError):
        embedder.embed(["Tide", 7])


def test_the_wrong_kind_of_model_says_what_it_is(hipc, reranker, greeter):
    with pytest.raises(hipc.Error, match="`rerank`"):
        reranker.embed("Tide")
    with pytest.raises(hipc.Error, match="no encoder"):
        hipc.load_encoder(greeter, **ON_ONE_THREAD)
    with pytest.raises(hipc.Error, match="generates no text"):
        hipc.load(ENCODERS / "bert", **ON_ONE_THREAD)


def test_a_closed_encoder_says_so(hipc):
    with hipc.load_encoder(ENCODERS / "bert", **ON_ONE_THREAD) as encoder:
        assert isinstance(encoder, hipc.Encoder)
    encoder.close()
    with pytest.raises(hipc.Error, match="closed"):
        encoder.embed("Tide")
