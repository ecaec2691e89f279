#!/usr/bin/env python3
"""Writes the evidence for GGML's code-book, ternary and one-bit types, and for its FP8.

`books.safetensors` has random blocks of each type, as `<TYPE>.bytes`, beside the `<TYPE>.values` that gguf-py reads from them.
Each case is a Llama from llama.cpp's converter and quantizer. llama.cpp's source tree and its gguf-py must be on PYTHONPATH, and
`llama-quantize` on PATH.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import conversion
import gguf
import golden
import models
import numpy as np
from gguf_weights import set_from_gguf
from safetensors.numpy import save_file
from writer import seed

# The type of each matrix in each case.
CASES = {
    "gguf-llama-iq-types": {
        "attn_q": "iq1_s", "attn_k": "iq1_m", "attn_v": "iq3_s", "attn_output": "iq2_xxs", "ffn_gate": "iq2_xs", "ffn_up": "iq2_s",
        "ffn_down": "iq3_xxs", "token_embd": "iq3_s",
    },
    "gguf-llama-ternary-types": {
        "attn_q": "tq1_0", "attn_k": "f8_e4m3", "attn_v": "q2_0", "attn_output": "q1_0", "ffn_gate": "tq2_0", "ffn_up": "q1_0",
        "ffn_down": "tq1_0", "token_embd": "q2_0",
    },
}
# A block of these types has 256 columns.
WIDTH = 256
BLOCKS = 8


def random_blocks(file: Path) -> None:
    random = np.random.default_rng(0)
    tensors = {}
    for name in sorted({kind.upper() for types in CASES.values() for kind in types.values()} - {"F8_E4M3"}):
        kind = gguf.GGMLQuantizationType[name]
        data = random.integers(0, 256, (8 * BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(data, kind)
        # Twice a scale must be an f16 too.
        usable = np.flatnonzero((np.abs(values) < (3e4 if name == "Q1_0" else np.inf)).all(1))[:BLOCKS]
        tensors |= {f"{name}.bytes": data[usable], f"{name}.values": values[usable]}
    save_file(tensors, file)


def even_importance(file: Path, names: list[str]) -> None:
    """The smallest types are written only with an importance matrix."""
    writer = gguf.GGUFWriter(file, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["even"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name in names:
        writer.add_tensor(f"{name}.in_sum2", np.ones((1, WIDTH), np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_case(folder: Path, types: dict[str, str], work: Path) -> None:
    seed(folder.name)
    models.write(work, models.llama(hidden_size=WIDTH, intermediate_size=WIDTH, num_attention_heads=8, tie_word_embeddings=True))
    converter: Any = conversion.get_model_class("LlamaForCausalLM")
    writer = converter(work, gguf.LlamaFileType.MOSTLY_BF16, work / "whole.gguf", eager=True, model_name="tiny")
    writer.set_vocab = writer._set_vocab_none
    writer.write()
    matrices = {name: kind for name, kind in types.items() if name != "token_embd"}
    even_importance(work / "importance.gguf", [f"blk.0.{name}.weight" for name in matrices])
    flags = [word for name, kind in matrices.items() for word in ("--tensor-type", f"{name}={kind}")]
    flags += ["--token-embedding-type", types["token_embd"], "--imatrix", "importance.gguf"]
    folder.mkdir(exist_ok=True)
    out = folder.resolve() / "model.gguf"
    subprocess.run(["llama-quantize", *flags, "whole.gguf", out, "Q8_0"], cwd=work, check=True)
    found = {tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(out).tensors}
    if not found >= set(types.values()):
        raise RuntimeError(f"{out} has only the types {found}")
    model = golden.load(work)
    set_from_gguf(model, out)
    golden.record(folder / "golden.safetensors", model, quantized=True, weights="model.gguf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="the folder that gets a folder for each case")
    parser.add_argument("blocks", type=Path, help="the file that gets the random blocks")
    options = parser.parse_args()
    random_blocks(options.blocks)
    for name, types in CASES.items():
        with tempfile.TemporaryDirectory() as work:
            write_case(options.cases / name, types, Path(work))


if __name__ == "__main__":
    main()
