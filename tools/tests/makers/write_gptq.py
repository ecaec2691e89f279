"""GPTQ, and one kind of FP8: GPTQModel quantizes, saves, loads again and dequantizes."""

import json
import os
from pathlib import Path

import torch
import writer
from models import Config, Tensors, calibration_tokens

os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"  # or it compiles a packer
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # it fails with the one that it takes on a small machine
os.environ["TORCHDYNAMO_DISABLE"] = "1"

from gptqmodel import BACKEND, GPTQModel, QuantizeConfig


def write(source: Path, folder: Path, settings: Config) -> Tensors:
    dtype = json.loads((source / "config.json").read_text())["torch_dtype"]
    model = GPTQModel.load(str(source), QuantizeConfig(**settings, device="cpu", offload_to_disk=False), dtype=dtype)
    samples = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in calibration_tokens().tolist()]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(str(folder))

    tensors = writer.stored(folder)
    # Loading rounds the scales to the model's dtype, so each module gets the stored ones back.
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=dtype).model
    for module in writer.modules_with(tensors, "weight_scale_inv"):
        parts = writer.take_module(tensors, module)
        linear = loaded.get_submodule(module)
        linear.weight_scale_inv = parts["weight_scale_inv"]
        tensors[f"{module}.weight"] = linear.dequantize_weight(dtype=torch.float32).T
    for module in writer.modules_with(tensors, "qweight"):
        parts = writer.take_module(tensors, module)
        linear = loaded.get_submodule(module)
        linear.scales = parts["scales"].float()
        tensors[f"{module}.weight"] = linear.dequantize_weight().T
    return tensors


if __name__ == "__main__":
    writer.main(write)
