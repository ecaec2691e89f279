"""The tiny encoders, and what sentence-transformers makes of them."""

import json

import numpy as np
from live import FIXTURES

ENCODERS = FIXTURES / "encoders"
# The most tokens of a text, for each of these models.
CONTEXT = 128
LONG_TEXT = "the ferry and the tide " * 100


def golden(case):
    return json.loads((ENCODERS / case / "golden.json").read_text())


def assert_close(found, expected, limit):
    """The relative error of each vector."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() <= limit


def cosines(query, documents):
    return np.dot(documents, query) / np.linalg.norm(documents, axis=-1) / np.linalg.norm(query)
