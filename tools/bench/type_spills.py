#!/usr/bin/env -S python3 -B
"""Compiles the GPU's products for every GGML type at real widths, and lists the kernels that spill.

It needs NVRTC and no GPU. The models are GGUF headers with a layer for each type, and holes where the weights would be.
It exits with 1 if a kernel spills.
"""

import argparse
import itertools
import json
import math
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Type(NamedTuple):
    """A GGML type: its id in a file, and the weights and bytes of one block."""

    id: int
    weights: int
    bytes: int


class Geometry(NamedTuple):
    """The widths of a model. With no experts it is dense."""

    hidden: int
    inner: int
    experts: int


class Tensor(NamedTuple):
    """An entry of a header. The shape has its innermost length first."""

    name: str
    shape: list[int]
    type: Type


F32 = Type(0, 1, 4)
TYPES = {
    "Q4_0": Type(2, 32, 18),
    "Q4_1": Type(3, 32, 20),
    "Q5_0": Type(6, 32, 22),
    "Q5_1": Type(7, 32, 24),
    "Q8_0": Type(8, 32, 34),
    "Q2_K": Type(10, 256, 84),
    "Q3_K": Type(11, 256, 110),
    "Q4_K": Type(12, 256, 144),
    "Q5_K": Type(13, 256, 176),
    "Q6_K": Type(14, 256, 210),
    "IQ2_XXS": Type(16, 256, 66),
    "IQ2_XS": Type(17, 256, 74),
    "IQ3_XXS": Type(18, 256, 98),
    "IQ1_S": Type(19, 256, 50),
    "IQ4_NL": Type(20, 32, 18),
    "IQ3_S": Type(21, 256, 110),
    "IQ2_S": Type(22, 256, 82),
    "IQ4_XS": Type(23, 256, 136),
    "IQ1_M": Type(29, 256, 56),
    "TQ1_0": Type(34, 256, 54),
    "TQ2_0": Type(35, 256, 66),
    "MXFP4": Type(39, 32, 17),
    "NVFP4": Type(40, 64, 36),
    "Q1_0": Type(41, 128, 18),
    "Q2_0": Type(42, 64, 18),
    "F8_E4M3": Type(43, 1, 1),
}
GEOMETRIES = {"dense": Geometry(hidden=4096, inner=14336, experts=0), "mixture": Geometry(hidden=2048, inner=768, experts=128)}
HEAD_WIDTH = 128
KV_HEADS = 8
VOCABULARY = 32768
ALIGNMENT = 32


def layer(index: int, geometry: Geometry, matrices: Type) -> list[Tensor]:
    hidden, inner, experts = geometry
    stack, suffix = ([experts], "_exps") if experts else ([], "")
    tensors = [
        Tensor("attn_norm", [hidden], F32),
        Tensor("attn_q", [hidden, hidden], matrices),
        Tensor("attn_k", [hidden, KV_HEADS * HEAD_WIDTH], matrices),
        Tensor("attn_v", [hidden, KV_HEADS * HEAD_WIDTH], matrices),
        Tensor("attn_output", [hidden, hidden], matrices),
        Tensor("ffn_norm", [hidden], F32),
        Tensor(f"ffn_gate{suffix}", [hidden, inner, *stack], matrices),
        Tensor(f"ffn_up{suffix}", [hidden, inner, *stack], matrices),
        Tensor(f"ffn_down{suffix}", [inner, hidden, *stack], matrices),
    ]
    if experts:
        tensors.append(Tensor("ffn_gate_inp", [hidden, experts], F32))
    return [tensor._replace(name=f"blk.{index}.{tensor.name}") for tensor in tensors]


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def value(item: str | float) -> bytes:
    """With the id of its kind before it."""
    if isinstance(item, str):
        return struct.pack("<I", 8) + string(item)
    return struct.pack("<II", 4, item) if isinstance(item, int) else struct.pack("<If", 6, item)


def write_model(path: Path, geometry: Geometry, types: list[Type]) -> None:
    keys: dict[str, str | float] = {
        "general.architecture": "llama",
        "llama.block_count": len(types),
        "llama.context_length": 8192,
        "llama.embedding_length": geometry.hidden,
        "llama.feed_forward_length": geometry.inner,
        "llama.attention.head_count": geometry.hidden // HEAD_WIDTH,
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.vocab_size": VOCABULARY,
    }
    if geometry.experts:
        keys |= {"llama.expert_count": geometry.experts, "llama.expert_used_count": 8}
    tensors = [Tensor("token_embd", [geometry.hidden, VOCABULARY], TYPES["Q4_0"]), Tensor("output_norm", [geometry.hidden], F32)]
    for index, matrices in enumerate(types):
        tensors += layer(index, geometry, matrices)

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    for key, item in keys.items():
        header += string(key) + value(item)
    offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        header += string(f"{tensor.name}.weight") + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.type.id, offset)
        offset += math.prod(tensor.shape) // tensor.type.weights * tensor.type.bytes
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + ALIGNMENT + offset)


def spills(hipc: str, model: Path, target: str, rows: int) -> list[str]:
    command = [hipc, "tape", "auto", str(model), "--target", target, "--rows", str(rows), "--compile", "--cached", "--json"]
    tape = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return [f"{kernel['kernel']} spills {kernel['spilled_bytes']} bytes" for kernel in tape["kernels"] if kernel["spilled_bytes"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hipc", help="path of the binary")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES), metavar="TYPE", help="default: all")
    parser.add_argument("--targets", nargs="+", default=["sm_80", "sm_90", "sm_120"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 32, 256])
    args = parser.parse_args()
    spilled = False
    with tempfile.TemporaryDirectory() as folder:
        for name, geometry in GEOMETRIES.items():
            model = Path(folder) / f"{name}.gguf"
            write_model(model, geometry, [TYPES[type_name] for type_name in args.types])
            for target, rows in itertools.product(args.targets, args.rows):
                found = spills(args.hipc, model, target, rows)
                spilled |= bool(found)
                print(f"{name}, {target}, rows: {rows}: {'; '.join(found) or 'no spills'}", flush=True)
    return int(spilled)


if __name__ == "__main__":
    sys.exit(main())
