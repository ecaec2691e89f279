"""A model, as its user sees it. NumPy is imported only where it is needed, so that the command starts at once."""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self, SupportsIndex, TypedDict, Unpack

from . import _native

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

Prompt = str | Iterable[SupportsIndex]
Messages = str | Sequence[Mapping[str, str]]

_LARGEST_COUNT = 2**32 - 1


class Generation(TypedDict, total=False):
    """The keywords of a reply. What is not given comes from the checkpoint, as in `hipc run`."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int
    stop: str | Sequence[str]


class Model:
    """A program with its weights, loaded on a device by `load`.

    Any thread may use it, and calls take their turns. While one runs, the GIL is free and Ctrl-C interrupts it.
    """

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._streams_lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        """The tokens of a raw prompt, with the BOS that the model expects."""
        return self._native.encode(text)

    def decode(self, tokens: Iterable[SupportsIndex]) -> str:
        """The text of some tokens, with special ones spelled out."""
        return self._native.decode(_ids(tokens))

    def generate(self, prompt: Prompt, **generation: Unpack[Generation]) -> str:
        """Continues a text or its tokens, with no chat template."""
        return "".join(self.stream(prompt, **generation))

    def stream(self, prompt: Prompt, **generation: Unpack[Generation]) -> Stream:
        """The same, a piece at a time."""
        return self._follow(self._native.generate(self._tokens(prompt), _settled(generation)))

    def chat(self, messages: Messages, *, think: bool | None = None, **generation: Unpack[Generation]) -> str:
        """The reply to one question, or to messages that each have a `role` and a `content`, without its thoughts.

        `think` turns thinking on or off, where the template has a switch for that.
        """
        return "".join(self.stream_chat(messages, think=think, **generation))

    def stream_chat(self, messages: Messages, *, think: bool | None = None, **generation: Unpack[Generation]) -> Stream:
        """The same, a piece at a time."""
        return self._follow(self._native.chat(_turns(messages), think, _settled(generation)))

    def logits(self, prompt: Prompt) -> NDArray[numpy.float32]:
        """For each token, the logits of the next: an array of [tokens, vocabulary]."""
        return self._read(prompt, hidden=False)[0]

    def hidden_states(self, prompt: Prompt) -> NDArray[numpy.float32]:
        """The residual after each layer, before any final norm: an array of [layers, tokens, width]."""
        import numpy

        return numpy.stack(self._read(prompt, hidden=True))

    def close(self) -> None:
        """Frees the model's memory now. A reply that is still being read ends with an `Error`."""
        with self._streams_lock:
            for stream in self._streams:
                stream._cut_off()
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tokens(self, prompt: Prompt) -> list[int]:
        return self.encode(prompt) if isinstance(prompt, str) else _ids(prompt)

    def _follow(self, reply: _native.Reply) -> Stream:
        stream = Stream(reply)
        with self._streams_lock:
            self._streams.add(stream)
        return stream

    def _read(self, prompt: Prompt, hidden: bool) -> list[NDArray[numpy.float32]]:
        import numpy

        tokens = self._tokens(prompt)
        return [numpy.frombuffer(floats, numpy.float32).reshape(len(tokens), -1) for floats in self._native.read(tokens, hidden)]


class Stream(Iterator[str]):
    """The pieces of a reply. The model goes on with it, and other calls wait, until it ends, is closed or is dropped."""

    def __init__(self, reply: _native.Reply) -> None:
        self._reply = reply
        self._has_ended = False
        self._is_cut_off = False

    def __next__(self) -> str:
        if self._has_ended:
            raise StopIteration
        try:
            piece = self._reply.next()
            if self._is_cut_off:
                raise _native.Error("the model has been closed")
        except BaseException:
            # A traceback keeps this object alive, and the model must not go on for it.
            self.close()
            raise
        if piece is None:
            self._has_ended = True
            raise StopIteration
        return piece

    def close(self) -> None:
        """Ends the reply here."""
        self._has_ended = True
        self._reply.cancel()

    def _cut_off(self) -> None:
        self._is_cut_off = True
        self._reply.cancel()


def load(
    weights: str | os.PathLike[str],
    *,
    program: str | os.PathLike[str] = "auto",
    device: Literal["cpu", "cuda", "reference"] | None = None,
    threads: int | None = None,
    context: int | None = None,
    exact: bool = False,
    draft: str | os.PathLike[str] | None = None,
) -> Model:
    """Loads a folder, a safetensors or GGUF file, or a Hugging Face id. The keywords mean what the command's flags do."""
    options = native_options(device, threads, context, exact, draft)
    return Model(_native.Model(os.path.expanduser(program), os.path.expanduser(weights), options))


def native_options(
    device: str | None, threads: int | None, context: int | None, exact: bool, draft: str | os.PathLike[str] | None
) -> dict[str, object]:
    """The keywords of a load, checked, as the native part reads them."""
    _check_count("threads", threads, 1, 1024)
    _check_count("context", context, 1, _LARGEST_COUNT)
    return {"device": device, "threads": threads, "context": context, "exact": exact, "draft": draft and os.path.expanduser(draft)}


def _check_count(keyword: str, value: int | None, least: int, most: int) -> None:
    if value is None:
        return
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"`{keyword}` is {value!r}, and must be an integer")
    if not least <= value <= most:
        raise ValueError(f"`{keyword}` is {value}, and must be from {least} to {most}")


def _ids(tokens: Iterable[SupportsIndex]) -> list[int]:
    if isinstance(tokens, bytes | bytearray):
        raise TypeError("bytes are neither a text nor its tokens; decode them first")
    ids = [operator.index(token) for token in tokens]
    if outside := [token for token in ids if not 0 <= token <= _LARGEST_COUNT]:
        raise _native.Error(f"token {outside[0]} is outside the vocabulary")
    return ids


def _turns(messages: Messages) -> list[tuple[str, str]]:
    if isinstance(messages, str):
        return [("user", messages)]
    messages = list(messages)
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise TypeError(f"messages[{index}] must have a `role` and a `content`, which are strings")
    if not messages:
        raise ValueError("there are no messages")
    return [(message["role"], message["content"]) for message in messages]


def _settled(generation: Generation) -> dict[str, object]:
    """With every keyword, as the native part reads them."""
    known = Generation.__annotations__
    if unknown := generation.keys() - known.keys():
        raise TypeError(f"there is no keyword `{min(unknown)}`; a reply takes {', '.join(known)}")
    _check_count("max_tokens", generation.get("max_tokens"), 0, _LARGEST_COUNT)
    _check_count("top_k", generation.get("top_k"), 0, _LARGEST_COUNT)
    _check_count("seed", generation.get("seed"), 0, 2**64 - 1)
    stop = generation.get("stop") or []
    stops = [stop] if isinstance(stop, str) else list(stop)
    if "" in stops:
        raise ValueError("`stop` has an empty text")
    return {name: generation.get(name) for name in known} | {"stop": stops}
