#!/usr/bin/env python3
"""Writes the cases of cases.py and adapter_cases.py. With globs, only the cases that they name."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path

import golden
import models
import torch
from adapter_cases import ADAPTER_CASES
from cases import CASES
from safetensors.torch import load_file
from writer import seed

KEPT = ["config.json", "quantize_config.json", "hf_quant_config.json", "model.safetensors"]


def run_script(script: str, arguments: list[Path | str], old_packages: Path | None) -> None:
    """Runs a script of this folder in another process. `old_packages` is laid over the installed ones."""
    environment = dict(os.environ)
    if old_packages:
        environment["PYTHONPATH"] = str(old_packages)
    subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], env=environment, check=True)


def check_dequantized(scratch: Path) -> None:
    """Catches a matrix that came back transposed or out of order. AWQ rescales matrices, so only directions are compared."""
    source = load_file(scratch / "source/model.safetensors")
    dequantized = load_file(scratch / "dequantized/model.safetensors")
    for name, weight in source.items():
        likeness = torch.cosine_similarity(weight.float().flatten(), dequantized[name].flatten(), dim=0)
        if not likeness > 0.7:
            raise RuntimeError(f"{name} of {scratch.name} is not the matrix that was quantized: their cosine is {likeness}")


def finish(scratch: Path, folder: Path) -> None:
    """Keeps the files that hipc reads, and adds the golden."""
    check_dequantized(scratch)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name in KEPT:
        if (scratch / "written" / name).exists():
            shutil.copyfile(scratch / "written" / name, folder / name)
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    plain_config = json.dumps(config, indent=2) + "\n"
    if CASES[folder.name].side_file_only:
        (folder / "config.json").write_text(plain_config)
    (scratch / "dequantized/config.json").write_text(plain_config)
    seed(folder.name)
    golden.record(folder / "golden.safetensors", golden.load(scratch / "dequantized"), quantized=True)


def make_quantized(names: list[str], work: Path, options: argparse.Namespace) -> None:
    for (tool, old), group in groupby(names, lambda name: (CASES[name].tool, CASES[name].old)):
        scratches = [work / name for name in group]
        for scratch in scratches:
            seed(scratch.name)
            models.write(scratch / "source", CASES[scratch.name].config)
        run_script(f"write_{tool}.py", scratches, options.old_packages if old else None)
        for scratch in scratches:
            finish(scratch, options.out / scratch.name)


def make_adapters(names: list[str], work: Path, options: argparse.Namespace) -> None:
    for old, group in groupby(names, lambda name: ADAPTER_CASES[name].old):
        run_script("write_adapters.py", [options.out, work, options.llama_cpp, *group], options.old_packages if old else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder that gets a folder for each case")
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'gptq-*' or 'adapters/llama-*'")
    parser.add_argument("--old-packages", type=Path, required=True, help="where requirements-old.txt is installed")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="llama.cpp's source tree")
    options = parser.parse_args()

    def wanted(name: str) -> bool:
        return any(fnmatch(name, glob) for glob in options.globs)

    adapters = [name for name in ADAPTER_CASES if wanted(f"adapters/{name}")]
    # An adapter needs the dequantized weights of its base, which exist only while the base is being made.
    bases = {Path(ADAPTER_CASES[name].base).name for name in adapters}
    quantized = [name for name in CASES if wanted(name) or name in bases]
    if not quantized and not adapters:
        sys.exit("no case matches; cases.py and adapter_cases.py list them")
    with tempfile.TemporaryDirectory() as work:
        make_quantized(quantized, Path(work), options)
        make_adapters(adapters, Path(work), options)


if __name__ == "__main__":
    main()
