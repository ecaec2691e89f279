"""FP8 under `quant_method: fp8` and `fbgemm_fp8`. Their writers need a GPU, so the files are laid out here.

transformers' own operations quantize and dequantize the matrices.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
import writer
from models import Config, Tensors
from safetensors.torch import save_file
from transformers import FbgemmFp8Config, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def quantize(weight: torch.Tensor, by_row: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and a grid of scales with one column."""
    config = SimpleNamespace(weight_block_size=(1, weight.shape[1]) if by_row else None, scale_fmt="float")
    parts = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"matrix.weight": weight})
    return parts["matrix.weight"], parts["matrix.weight_scale_inv"]


def scale_tensors(dialect: str, module: str, grid: torch.Tensor) -> Tensors:
    if dialect == "transformers":
        return {"weight_scale_inv": grid.reshape(()), "activation_scale": torch.rand(()) / 100}
    if dialect == "autofp8":
        cache = {f"{module[-6]}_scale": torch.rand(()) / 100} if module.endswith(("k_proj", "v_proj")) else {}
        return {"weight_scale": grid.reshape(()), "input_scale": torch.rand(()) / 100, **cache}
    return {"weight_scale": grid}


def declaration(dialect: str) -> Config:
    if dialect == "transformers":
        return FineGrainedFP8Config(activation_scheme="static", weight_block_size=None, modules_to_not_convert=["lm_head"]).to_dict()
    if dialect == "fbgemm":
        return FbgemmFp8Config(modules_to_not_convert=["lm_head"]).to_dict()
    if dialect == "autofp8":
        return {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"], "kv_cache_scheme": "static"}
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["lm_head"]}


def write(source: Path, folder: Path, dialect: str) -> Tensors:
    dequantized = writer.stored(source)
    tensors = dict(dequantized)
    for module in writer.modules_with(dequantized, "weight"):
        if not module.endswith("_proj"):
            continue
        codes, grid = quantize(dequantized[f"{module}.weight"], by_row=dialect in ("channel", "fbgemm"))
        tensors[f"{module}.weight"] = codes
        tensors |= {f"{module}.{leaf}": scale for leaf, scale in scale_tensors(dialect, module, grid).items()}
        dequantized[f"{module}.weight"] = Fp8Dequantize(None)._dequantize_one(codes, grid, torch.float32)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": declaration(dialect)}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return dequantized


if __name__ == "__main__":
    writer.main(write)
