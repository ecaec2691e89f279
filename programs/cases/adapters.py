"""Checks that one PEFT adapter makes the same change to a model in every container, for containers.py.

The adapter is seeded, and has a pair for each matrix of the safetensors checkpoint that hipc takes one for. On that checkpoint it
must give the logits of the merged weights, and on a conversion the same logits again.
"""

import json
import math
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from logits import Failure, Limits, Runner
from safetensors import deserialize
from safetensors.numpy import save_file

RANK = 2
# A product's size beside its matrix's. A misplaced row then moves the logits by far more than the limit.
STRENGTH = 0.3
PREFIX = "base_model.model."
TABLE = re.compile(r"(embed_tokens\w*|embeddings?|_embed|embed|embed_in|wte|wpe)\.weight$")
HEAD = re.compile(r"(^|\.)(lm_head|head|embed_out|unembed)\.")
DTYPES = {"F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}

# A conversion may refuse a pair for these modules, since it has other matrices in their place.
REPLACED = {"gguf": ("kv_b_proj", "in_proj_qkvz"), "mlx": ("kv_b_proj",)}
# The conversions of these model types must refuse the adapter, since their matrices are scaled.
SCALED = {"gguf": ["falcon_h1"], "mlx": []}


@dataclass(frozen=True)
class Pair:
    """A change of `b @ a` to each expert of a tensor. A plain matrix is one expert."""

    tensor: str
    b: np.ndarray
    a: np.ndarray
    is_parameter: bool  # PEFT's word for a weight that it reaches through `target_parameters`
    is_tied: bool  # a table that is the head too, which then needs the same change
    is_transposed: bool = False  # the checkpoint has it as [in, out]

    @property
    def kind(self) -> str:
        """What it shares with the pairs of other layers and experts."""
        return re.sub(r"(?<=\.)\d+(?=\.)", "#", self.tensor).removesuffix(".weight")


def read_widened(file: Path) -> dict[str, np.ndarray]:
    """A file's tensors, with BF16 as F32, since numpy lacks it."""
    tensors = {}
    for name, entry in deserialize(file.read_bytes()):
        if entry["dtype"] == "BF16":
            values = (np.frombuffer(entry["data"], "<u2").astype("<u4") << 16).view("<f4")
        else:
            values = np.frombuffer(entry["data"], DTYPES[entry["dtype"]])
        tensors[name] = values.reshape(entry["shape"])
    return tensors


def seeded_pairs(tensors: dict[str, np.ndarray]) -> list[Pair]:
    has_head = any(HEAD.search(name) for name in tensors)
    pairs = []
    for name, values in sorted(tensors.items()):
        if values.dtype.kind != "f" or values.ndim not in (2, 3) or 1 in values.shape[1:] or name.endswith("bias"):
            continue
        rows, columns = values.shape[-2:]
        experts = math.prod(values.shape[:-2])
        random = np.random.default_rng(zlib.crc32(name.encode()))
        a = random.standard_normal((experts, RANK, columns), np.float32)
        # Nothing shows whether a square matrix is stored transposed, so its product is symmetric.
        b = a.swapaxes(1, 2) if rows == columns else random.standard_normal((experts, rows, RANK), np.float32)
        size = STRENGTH * float(np.sqrt(np.mean(np.square(values, dtype=np.float32)) / RANK))
        is_parameter = values.ndim == 3 or not name.endswith(".weight")
        is_tied = not has_head and bool(TABLE.search(name)) and not re.search("wpe|position|per_layer", name)
        pairs.append(Pair(name, size * b, a, is_parameter, is_tied))
    return pairs


def save_adapter(pairs: list[Pair], folder: Path) -> dict[str, Pair]:
    """Writes the pairs as PEFT does. Gives the pair that each name in the file belongs to."""
    tensors = {}
    owners = {}
    for pair in pairs:
        b, a = (pair.a.swapaxes(1, 2), pair.b.swapaxes(1, 2)) if pair.is_transposed else (pair.b, pair.a)
        module = pair.tensor.rpartition(".")[0]
        while f"{PREFIX}{module}.lora_A.weight" in tensors:  # each further parameter wraps its module again
            module += ".base_layer"
        if TABLE.search(pair.tensor):
            halves = {f"{module}.lora_embedding_A": b[0].T, f"{module}.lora_embedding_B": a[0].T}
        else:
            # The experts lie one above another in A, and take turns in the columns of B.
            all_b = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
            halves = {f"{module}.lora_A.weight": np.concatenate(a), f"{module}.lora_B.weight": all_b}
        if pair.is_tied:
            halves |= {"lm_head.lora_A.weight": a[0], "lm_head.lora_B.weight": b[0]}
        for name, half in halves.items():
            tensors[PREFIX + name] = np.ascontiguousarray(half)
            owners[PREFIX + name] = pair
    parameters = [pair.tensor for pair in pairs if pair.is_parameter]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return owners


class Refusal(Failure):
    """hipc's refusal of an adapter, in which it names one pair."""

    def __init__(self, message: str, pair: Pair) -> None:
        super().__init__(message)
        self.pair = pair


def adapted(runner: Runner, weights: Path, pairs: list[Pair]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        owners = save_adapter(pairs, Path(folder))
        try:
            return runner.logits(weights, adapter=folder)
        except Failure as failure:
            for name in re.findall("`(.*?)`", str(failure)):
                if name in owners:
                    raise Refusal(str(failure), owners[name]) from None
            raise


def accepted(runner: Runner, source: Path, pairs: list[Pair]) -> list[Pair]:
    """The pairs that hipc takes for a safetensors checkpoint, as they are or transposed."""
    while True:
        try:
            adapted(runner, source, pairs)
            return pairs
        except Refusal as refusal:
            kind = refusal.pair.kind
            if refusal.pair.is_transposed:
                pairs = [pair for pair in pairs if pair.kind != kind]
            else:
                pairs = [replace(pair, is_transposed=True) if pair.kind == kind else pair for pair in pairs]


def with_merged(runner: Runner, source: Path, pairs: list[Pair]) -> np.ndarray:
    tensors = read_widened(source / "model.safetensors")
    for pair in pairs:
        tensors[pair.tensor] = tensors[pair.tensor] + (pair.b @ pair.a).reshape(tensors[pair.tensor].shape)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(source / "config.json", folder)
        save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
        return runner.logits(Path(folder))


def hold(both: Callable[[list[Pair]], list[np.ndarray]], pairs: list[Pair], what: str) -> float:
    """Requires that `both` gives the same logits twice. If it does not, each kind of pair is tried alone, to name those at fault."""
    found, expected = both(pairs)
    try:
        return Limits().hold(found, expected, what)
    except Failure as failure:
        faults = [str(failure)]
    for kind in sorted({pair.kind for pair in pairs}):
        try:
            found, expected = both([pair for pair in pairs if pair.kind == kind])
            Limits().hold(found, expected, "alone")
        except Failure as failure:
            faults.append(f"  {kind} {failure}")
    raise Failure("\n".join(faults))


def as_staged(pairs: list[Pair], rename: dict[str, Any]) -> list[Pair]:
    """The pairs for the checkpoint that the converter was given, after a patch's `rename`."""
    staged = []
    for pair in pairs:
        name = pair.tensor
        for pattern, replacement in rename.items():
            name = re.sub(pattern, replacement, name)
        if name:
            staged.append(replace(pair, tensor=name))
    return staged


def require_refusal(runner: Runner, converted: Path, pairs: list[Pair]) -> str:
    try:
        adapted(runner, converted, pairs)
    except Failure:
        return "refuses an adapter"
    raise Failure("the conversion takes an adapter, though its matrices are scaled")


def check(runner: Runner, source: Path, converted: Path, container: str, rename: dict[str, Any]) -> str:
    """`source` is a folder with a safetensors checkpoint, and `converted` is its F32 conversion."""

    def beside_merged(some: list[Pair]) -> list[np.ndarray]:
        return [adapted(runner, source, some), with_merged(runner, source, some)]

    def beside_source(some: list[Pair]) -> list[np.ndarray]:
        return [adapted(runner, converted, as_staged(some, rename)), adapted(runner, source, some)]

    pairs = accepted(runner, source, seeded_pairs(read_widened(source / "model.safetensors")))
    hold(beside_merged, pairs, "an adapter against the merged weights")
    if json.loads((source / "config.json").read_text()).get("model_type") in SCALED[container]:
        return require_refusal(runner, converted, pairs)

    # A patch that drops matrices may renumber the layers too. Any other only respells, and the adapter keeps its names.
    drops = {pattern: new for pattern, new in rename.items() if new == ""}
    kept = [pair for pair in pairs if as_staged([pair], drops)]
    rename = rename if len(kept) < len(pairs) else {}
    pairs = kept
    left_out: list[str] = []
    while True:
        try:
            error = hold(beside_source, pairs, "an adapter on the conversion")
            return f"{error:.1e} with an adapter" + (f" that leaves out {', '.join(left_out)}" if left_out else "")
        except Refusal as refusal:
            module = refusal.pair.kind.rpartition(".")[2]
            if module not in REPLACED[container]:
                raise
            left_out.append(module)
            pairs = [pair for pair in pairs if not pair.kind.endswith(f".{module}")]
