#!/usr/bin/env -S python3 -B
"""Writes the cases under seeded/, whose weights follow from their names, each with some of the logits that transformers computes.

Needs `pip install numpy torch transformers safetensors`. A folder is a tiny BF16 checkpoint, which becomes the case of its name.
A case's own file has its tokens and logits made again, as it needs after an edit:

    seed.py tiny/gpt_oss tiny/gpt_oss.yarn seeded/mamba.json

A case is one JSON object. tools/tests/cli/seeded.rs builds the same checkpoint from it.

    config    The checkpoint's config.json.
    drawn     BF16 tensors, as `name: [shape, mean, deviation]`. `draw` gives their values. `{0,2}` in a name stands for each number.
    stored    Integer tables and constants, as `name: [dtype, shape, values]`.
    tokens    The text.
    seed      Optional. Another number draws another text, for a case in which hipc's rounding happens to flip an early top-k.
    width     The number of logits in a row.
    logits    For some rows, those at the columns `(row + i * width // 16) % width`, computed in f32.
    noise     The relative error of the median of those rows, when the inputs of matmuls are rounded to BF16.
    top_k     Whether the model makes a choice that rounding can flip.
"""

import itertools
import json
import math
import re
import sys
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from generate import Rounding
from safetensors.torch import load_file, save_file

Case = dict[str, Any]
Tensors = dict[str, torch.Tensor]

CASES = Path(__file__).parent / "seeded"
LENGTH, STOP_TOKEN, STOP_AT = 48, 1, 15
SPECIAL_FIRST, SPECIAL_LAST = 4, 8  # the ids at each end of the vocabulary that are not drawn
ROWS, COLUMNS = [0, 1, 4, 10, STOP_AT, STOP_AT + 1, 23, 29, 34, 40, 46, 47], 16
MARGIN, MARGIN_DECAY, ATTEMPTS = 0.3, 0.9, 70
ROUNDED_RUNS, OTHER_TEXTS = 6, 3
DTYPES = {"F32": torch.float32, "I64": torch.int64}
# A larger constant is left out, and transformers computes it again.
LARGEST_CONSTANT = 16
# The deviation of a sum of four 16-bit numbers, and its mean.
SUM_DEVIATION, SUM_MEAN = 37837, 131070
EAGER_ATTENTION: dict[Any, list[int]] = {product: [0, 1] for product in (torch.matmul, torch.Tensor.matmul, torch.bmm)}
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def draw(name: str, shape: list[int], mean: float, deviation: float) -> torch.Tensor:
    """Nearly normal values. Each sums the four quarters of one output of SplitMix64, whose seed is the name's FNV-1a hash."""
    seed = 0xCBF29CE484222325
    for byte in name.encode():
        seed = (seed ^ byte) * 0x100000001B3 % 2**64
    bits = np.uint64(seed) + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    sums = bits.view(np.uint16).reshape(-1, 4).sum(1, dtype=np.float64)
    values = mean + deviation * ((sums - SUM_MEAN) / SUM_DEVIATION)
    return torch.from_numpy(values.astype(np.float32)).bfloat16().reshape(shape)


def expand(pattern: str) -> list[str]:
    parts = [part.split(",") for part in re.split("[{}]", pattern)]
    return ["".join(choice) for choice in itertools.product(*parts)]


def gather(names: list[str]) -> list[str]:
    """Patterns that expand to these names, which differ only in their numbers."""
    columns = [sorted(set(column), key=int) for column in zip(*map(NUMBER.findall, names), strict=True)]
    if math.prod(map(len, columns)) != len(names):
        return names
    lists = (column[0] if len(column) == 1 else "{" + ",".join(column) + "}" for column in columns)
    return [NUMBER.sub(lambda _: next(lists), names[0])]


def rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def spread(tensors: list[torch.Tensor]) -> list[float]:
    """The mean and deviation of all their elements. A mean that chance would explain is zero."""
    values = torch.stack(tensors).double()
    mean, deviation = float(values.mean()), float(values.std(correction=0))
    if abs(mean) < 3 * deviation / math.sqrt(values.numel()):
        mean = 0
    return [rounded(mean, 2), rounded(deviation, 2)]


def describe(folder: Path) -> Case:
    """A checkpoint's config, and the listing of its tensors."""
    tensors = load_file(folder / "model.safetensors")
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    alike = defaultdict(list)
    stored = {}
    for name, tensor in sorted(tensors.items()):
        if tensor.dtype == torch.bfloat16:
            alike[NUMBER.sub("#", name), tensor.shape].append(name)
        elif not tensor.is_floating_point() or tensor.numel() <= LARGEST_CONSTANT:
            stored[name] = [dtype_names[tensor.dtype], list(tensor.shape), tensor.flatten().tolist()]
    drawn: dict[str, Any] = {}
    for (_, shape), names in alike.items():
        drawn |= dict.fromkeys(gather(names), (list(shape), *spread([tensors[name] for name in names])))
    return {"config": json.loads((folder / "config.json").read_text()), "drawn": drawn, "stored": stored}


def build(case: Case, folder: Path) -> Any:
    """Writes the case's checkpoint, and loads it in f32."""
    tensors: Tensors = {name: draw(name, *entry) for pattern, entry in case["drawn"].items() for name in expand(pattern)}
    for name, (dtype, shape, values) in case["stored"].items():
        tensors[name] = torch.tensor(values, dtype=DTYPES[dtype]).reshape(shape)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(case["config"]))
    model_class = getattr(transformers, case["config"]["architectures"][0])
    model, report = model_class.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32, output_loading_info=True)
    if missing := set(report["missing_keys"]) & dict(model.named_parameters()).keys():
        raise ValueError(f"the listing lacks {', '.join(sorted(missing))}")
    return model


def logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens[None], use_cache=False).logits[0]


def closest_calls(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """For each row, the smallest gap by which a top-k was decided, in units of the scores' usual spacing. Infinite if none was."""
    closest = torch.full((LENGTH,), torch.inf)
    topk = torch.topk

    def watched(scores: torch.Tensor, k: int, dim: int = -1, **more: Any) -> Any:
        row_axes = [axis for axis, size in enumerate(scores.shape[:-1]) if size == LENGTH]
        # The best two experts of a group are only summed, so a tie between them changes nothing.
        only_summed = scores.ndim == 3 and row_axes == [0]
        if row_axes and not only_summed and 0 < k < scores.shape[-1]:
            ranked = topk(scores.masked_fill(scores < -1e30, -torch.inf), k + 1).values
            spacing = scores[scores.abs() < 1e30].std() / scores.shape[-1]
            gaps = ((ranked[..., -2] - ranked[..., -1]) / spacing).nan_to_num(torch.inf, torch.inf)
            closest.copy_(closest.minimum(gaps.movedim(row_axes[-1], 0).reshape(LENGTH, -1).amin(1)))
        return topk(scores, k, dim, **more)

    with mock.patch.object(torch, "topk", watched), mock.patch.object(torch.Tensor, "topk", watched):
        logits(model, tokens)
    return closest


def choose_tokens(model: Any) -> tuple[torch.Tensor, bool]:
    """Distinct tokens with one stop token, and whether they met a top-k. A row near a tie is drawn again, under a falling margin."""
    plain = torch.arange(SPECIAL_FIRST, model.config.get_text_config().vocab_size - SPECIAL_LAST)
    tokens = torch.full((LENGTH,), STOP_TOKEN)
    redrawn = torch.arange(LENGTH) != STOP_AT
    for attempt in range(ATTEMPTS):
        unused = plain[~torch.isin(plain, tokens)]
        tokens[redrawn] = unused[torch.randperm(len(unused))[: int(redrawn.sum())]]
        gaps = closest_calls(model, tokens)
        redrawn = gaps < MARGIN * MARGIN_DECAY**attempt
        if not redrawn.any():
            return tokens, bool(gaps.isfinite().any())
        if redrawn[STOP_AT]:  # the stop token stays, so the token before it has to steer its row
            redrawn[STOP_AT - 1] = True
            redrawn[STOP_AT] = False
    raise ValueError("no tokens keep every top-k clear of a tie")


def sample(rows: torch.Tensor) -> torch.Tensor:
    width = rows.shape[1]
    return torch.stack([rows[row, (row + torch.arange(COLUMNS) * width // COLUMNS) % width] for row in ROWS])


def rounding_errors(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The relative error of each kept row, in each of several runs that round differently."""
    exact = sample(logits(model, tokens))
    with Rounding(EAGER_ATTENTION):
        runs = torch.stack([sample(logits(model, tokens)) for _ in range(ROUNDED_RUNS)])
    return (runs - exact).norm(dim=-1) / exact.norm(dim=-1)


def record(model: Any) -> Case:
    tokens, met_top_k = choose_tokens(model)
    errors = rounding_errors(model, tokens)
    # One flipped choice spoils the rows after it, so the text that rounding disturbs least is kept.
    for _ in range(OTHER_TEXTS if met_top_k else 0):
        other_tokens = choose_tokens(model)[0]
        other_errors = rounding_errors(model, other_tokens)
        if other_errors.mean() < errors.mean():
            tokens, errors = other_tokens, other_errors
    rows = logits(model, tokens)
    exact = sample(rows)
    if not exact.norm().isfinite():
        raise ValueError("the logits are not finite")
    return {
        "tokens": tokens.tolist(),
        "width": rows.shape[1],
        "logits": {str(row): [rounded(value, 5) for value in values] for row, values in zip(ROWS, exact.tolist(), strict=True)},
        "noise": rounded(float(errors.median(1).values.max()), 2),
        # PhiMoE chooses its experts by a maximum and a threshold.
        "top_k": met_top_k or model.config.model_type == "phimoe",
    }


def as_text(case: Case) -> str:
    """JSON with a line for each tensor and each row."""

    def compact(value: Any) -> str:
        return json.dumps(value, separators=(",", ":"))

    fields = []
    for key, value in case.items():
        if key in ("drawn", "stored", "logits") and value:
            lines = ",\n".join(f'  "{name}": {compact(entry)}' for name, entry in value.items())
            fields.append(f'"{key}": {{\n{lines}\n}}')
        else:
            fields.append(f'"{key}": {compact(value)}')
    return "{\n" + ",\n".join(fields) + "\n}\n"


@torch.no_grad()
def make(source: Path) -> None:
    name = source.name.removesuffix(".json")
    case = describe(source) if source.is_dir() else json.loads(source.read_text())
    with tempfile.TemporaryDirectory() as folder:
        model = build(case, Path(folder))
        torch.manual_seed(zlib.crc32(name.encode(), case.get("seed", 0)))
        case |= record(model)
    size = (CASES / f"{name}.json").write_text(as_text(case))
    print(f"{name}: {size} bytes, noise {case['noise']}", flush=True)


def main(sources: list[str]) -> None:
    if not sources:
        sys.exit(__doc__)
    torch.set_num_threads(1)  # the same sums on any number of cores
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for source in sources:
        make(Path(source))


if __name__ == "__main__":
    main(sys.argv[1:])
