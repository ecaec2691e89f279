"""AWQ: AutoAWQ quantizes and saves. Its `dequantize_gemm` gives the weights."""

from pathlib import Path

import torch
import writer
from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm, unpack_awq
from models import Config, Tensors, calibration_tokens
from transformers import AutoTokenizer


def dequantize_gemv(parts: Tensors, group_size: int) -> torch.Tensor:
    """AutoAWQ reads GEMV only in a CUDA kernel. Its unpacker still fits, as the nibbles are in their plain order."""
    codes, zeros = unpack_awq(parts["qweight"], parts["qzeros"], 4)
    group = torch.arange(codes.shape[1]) // group_size
    return ((codes & 15) - (zeros & 15)[:, group]) * parts["scales"].float()[:, group]


def write(source: Path, folder: Path, settings: Config) -> Tensors:
    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    if model.config.model_type == "qwen3_moe":
        model.modules_to_not_convert = ["mlp.gate"]  # the router, which has too few rows to pack
    samples = calibration_tokens().tolist()
    tokenizer = AutoTokenizer.from_pretrained(source)
    # Clipping needs matrices of 64 rows or more, and does not change the format.
    model.quantize(tokenizer, dict(settings), calib_data=samples, max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(str(folder))

    tensors = writer.stored(folder)
    group_size = settings["q_group_size"]
    for module in writer.modules_with(tensors, "qweight"):
        parts = writer.take_module(tensors, module)
        if settings["version"] == "gemm":
            weight = dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, group_size).T
        else:
            weight = dequantize_gemv(parts, group_size)
        tensors[f"{module}.weight"] = weight
    return tensors


if __name__ == "__main__":
    writer.main(write)
