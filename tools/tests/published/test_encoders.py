"""Embedders and a reranker against sentence-transformers."""

import json
import subprocess

import numpy
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

TEXTS = [
    "A cat sleeps on the windowsill.",
    "Berlin has about 3.9 million inhabitants.",
    "Berlin is known for its museums, and for the wall that once divided it.",
    "The population of Hamburg is 1.9 million.",
    "Crème brûlée, naïve façade; 東京は大きい 🙂",
    "fn main() { println!(\"hello\"); }",
    "x",
    "The ferry leaves at seven, and the last one returns at midnight. " * 60,
]
QUERY = "How many people live in Berlin?"


def embed(hipc, model, *flags):
    texts = [word for text in TEXTS for word in ("-p", text)]
    command = [hipc, "embed", model, *texts, *flags, "--truncate", "--device", "cpu", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings(hipc, model):
    expected = SentenceTransformer(model).encode(TEXTS).astype(numpy.float64)
    found = numpy.array(embed(hipc, model)["embeddings"])
    lengths = numpy.linalg.norm(found, axis=1)
    assert lengths == pytest.approx(numpy.linalg.norm(expected, axis=1), rel=1e-3)
    cosines = (found * expected).sum(axis=1) / lengths / numpy.linalg.norm(expected, axis=1)
    print(f"{model}: the least cosine is {cosines.min():.7f}")
    assert cosines.min() >= 0.9999


def test_the_order_of_a_reranker(hipc):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = CrossEncoder(model).predict([(QUERY, text) for text in TEXTS])
    found = numpy.array(embed(hipc, model, "--query", QUERY)["scores"])
    print(f"{model}: the largest error is {abs(found - expected).max():.1e}")
    assert list(found.argsort()) == list(expected.argsort())
    assert found == pytest.approx(expected, abs=0.01)
