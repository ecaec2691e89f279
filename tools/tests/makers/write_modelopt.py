"""ModelOpt: `quantize` and `export_hf_checkpoint` write, and its quantized tensor classes dequantize."""

import copy
from pathlib import Path
from typing import Any

import torch
import writer  # before ModelOpt, which needs its patch of torch
from modelopt.torch import quantization
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from models import Config, Tensors, calibration_tokens
from transformers import AutoModelForCausalLM


def recipe(settings: Config) -> Config:
    """`settings` names a preset for each glob of modules, and one for the `cache`."""
    presets = {glob: copy.deepcopy(getattr(quantization, name)) for glob, name in settings.items()}
    cache = presets.pop("cache", {"quant_cfg": []})
    if "*" in presets:
        whole = presets["*"]
    else:
        whole = {"algorithm": "max", "quant_cfg": [{"quantizer_name": "*", "enable": False}]}
        for glob, preset in presets.items():
            for rule in preset["quant_cfg"]:
                if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                    whole["quant_cfg"].append(rule | {"quantizer_name": glob + rule["quantizer_name"][1:]})
    whole["quant_cfg"] += cache["quant_cfg"]
    return whole


def dequantize(parts: Tensors) -> torch.Tensor:
    codes, scale = parts["weight"], parts["weight_scale"]
    if "weight_scale_2" in parts:
        packed = NVFP4QTensor(torch.Size([codes.shape[0], 2 * codes.shape[1]]), torch.float32, codes)
        return packed.dequantize(torch.float32, scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})
    packed = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.ndim < 2:
        return packed.dequantize(torch.float32, scale=scale.reshape(-1, 1))
    grid = scale.reshape(codes.shape[0] // 128, codes.shape[1] // 128)
    return packed.dequantize(torch.float32, scale=grid, block_sizes={-1: 128, -2: 128})


def calibrate(model: Any) -> None:
    model(calibration_tokens())


def write(source: Path, folder: Path, settings: Config) -> Tensors:
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto", experts_implementation="eager")
    quantization.quantize(model, recipe(settings), calibrate)
    with torch.inference_mode():
        export_hf_checkpoint(model, export_dir=folder)

    tensors = writer.stored(folder)
    for module in writer.modules_with(tensors, "weight_scale"):
        tensors[f"{module}.weight"] = dequantize(writer.take_module(tensors, module))
    return tensors


if __name__ == "__main__":
    writer.main(write)
