"""An encoder, as its user sees it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, Self

from . import _native
from ._model import native_options

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray


class Encoder:
    """A model that makes vectors of texts, or scores pairs of them, loaded on a device by `load_encoder`.

    Any thread may use it, and calls take their turns. While one runs, the GIL is free and Ctrl-C interrupts it.
    """

    def __init__(self, native: _native.Encoder) -> None:
        self._native = native
        self._width = native.width()

    def embed(self, texts: str | Iterable[str], *, truncate: bool = False, prompt_name: str | None = None) -> NDArray[numpy.float32]:
        """The embedding of one text, or an array of [texts, width]. A text that is too long is refused, unless `truncate` cuts it.

        `prompt_name` chooses among the checkpoint's prompts, such as `query`.
        """
        import numpy

        floats = self._native.embed([texts] if isinstance(texts, str) else list(texts), truncate, prompt_name)
        return numpy.frombuffer(floats, numpy.float32).reshape(self._width if isinstance(texts, str) else (-1, self._width))

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[numpy.float32]:
        """Each document's score for the query, in their order: a reranker's own, or else the cosine of two embeddings."""
        import numpy

        if isinstance(documents, str):
            raise TypeError("`documents` is one text, and must be a list of them")
        return numpy.array(self._native.rerank(query, list(documents), truncate), numpy.float32)

    def close(self) -> None:
        """Frees the model's memory now."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load_encoder(
    weights: str | os.PathLike[str],
    *,
    program: str | os.PathLike[str] = "auto",
    device: Literal["cpu", "cuda", "reference"] | None = None,
    threads: int | None = None,
    context: int | None = None,
    exact: bool = False,
) -> Encoder:
    """As `load`, for a model that embeds or reranks. `context` is the most tokens of a text."""
    options = native_options(device, threads, context, exact, None)
    return Encoder(_native.Encoder(os.path.expanduser(program), os.path.expanduser(weights), options))
