#!/usr/bin/env python3
"""Time a model with and without a random LoRA adapter on all its layers' matrices, and print what the adapter costs.

The runs alternate, and each speed is the median of its runs. Needs `pip install numpy safetensors`.

    tools/bench/lora.py target/release/hipc path/to/safetensors-folder model-Q4_K_M.gguf
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file


def write_adapter(source: Path, folder: Path, rank: int, dtype: str) -> None:
    """In PEFT's format, for the matrices that the safetensors files in `source` have."""
    random = np.random.default_rng(0)
    tensors = {}
    for path in sorted(source.glob("model*.safetensors")):
        with safe_open(path, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        for name, shape in shapes.items():
            if ".layers." in name and len(shape) == 2:
                module = "base_model.model." + name.removesuffix(".weight")
                tensors[f"{module}.lora_A.weight"] = random.normal(0, 0.01, (rank, shape[1])).astype(dtype)
                tensors[f"{module}.lora_B.weight"] = random.normal(0, 0.01, (shape[0], rank)).astype(dtype)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hipc", help="path of the binary")
    parser.add_argument("source", type=Path, help="the model in safetensors, which gives the adapter its shapes")
    parser.add_argument("models", type=Path, nargs="+", help="the same model, in any format")
    parser.add_argument("--rank", type=int, default=16, help="default: 16")
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32", help="default: float32, as PEFT saves")
    parser.add_argument("--repeat", type=int, default=5, metavar="N", help="pairs of runs (default: 5)")
    args = parser.parse_args()
    print("| Model | Decode | Adapted | Cost | Prefill | Adapted | Cost |\n|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(args.source, Path(folder), args.rank, args.dtype)
        for model in args.models:
            bench = [args.hipc, "bench", "auto", str(model), "--device", "cpu", "--prompt", "128", "--repeat", "1", "--json"]
            runs = [json.loads(subprocess.check_output(bench + flags)) for flags in [[], ["--lora", folder]] * args.repeat]
            cells = []
            for phase in ("decode_tok_s", "prefill_tok_s"):
                plain, adapted = (median(run[phase] for run in runs[first::2]) for first in (0, 1))
                cells += [f"{plain:.1f}", f"{adapted:.1f}", f"{plain / adapted - 1:.0%}"]
            print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
