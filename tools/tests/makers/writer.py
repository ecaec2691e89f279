"""What every `write_*.py` shares. Each runs in a process of its own, since the tools patch transformers as they are imported."""

import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cases import CASES
from models import Tensors
from safetensors.torch import load_file, save_file

vars(torch.jit).setdefault("script", lambda function: function)  # several of the tools use what torch 2.16 has dropped


def seed(name: str) -> None:
    torch.set_num_threads(1)  # the same sums on any number of cores
    torch.manual_seed(zlib.crc32(name.encode()))


def modules_with(tensors: Tensors, leaf: str) -> list[str]:
    """The modules that have a tensor named `leaf`."""
    return [name.removesuffix(f".{leaf}") for name in tensors if name.endswith(f".{leaf}")]


def take_module(tensors: Tensors, module: str) -> Tensors:
    """Removes all of a module's tensors but its bias, and returns them by their last names."""
    names = [name for name in tensors if name.rpartition(".")[0] == module and not name.endswith(".bias")]
    return {name.rpartition(".")[2]: tensors.pop(name) for name in names}


def stored(folder: Path) -> Tensors:
    return load_file(folder / "model.safetensors")


def main(write: Callable[[Path, Path, Any], Tensors]) -> None:
    """Runs `write(source, folder, settings)` for each case's scratch folder on the command line.

    It writes the checkpoint to `folder`, reads it back, and returns all of its tensors with the matrices dequantized.
    """
    for scratch in map(Path, sys.argv[1:]):
        seed(scratch.name)
        dequantized = write(scratch / "source", scratch / "written", CASES[scratch.name].settings)
        dequantized = {name: tensor.detach().float().clone().contiguous() for name, tensor in dequantized.items()}
        (scratch / "dequantized").mkdir()
        save_file(dequantized, scratch / "dequantized/model.safetensors", {"format": "pt"})
