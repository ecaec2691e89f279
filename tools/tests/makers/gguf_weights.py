"""Gives a Llama or Qwen3.5 model the weights of a GGUF file, by undoing what llama.cpp's converter did."""

from pathlib import Path
from typing import Any

import gguf
import torch
from models import Tensors

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3_5_text": gguf.MODEL_ARCH.QWEN35}


def regroup(stored: torch.Tensor, *sizes: int) -> torch.Tensor:
    """Cuts the rows into `sizes`, and swaps the second and third."""
    return stored.unflatten(0, sizes).transpose(1, 2).reshape(stored.shape)


def cut_joined(config: Any, tensors: Tensors) -> None:
    """Adds the halves of the matrices that the converter joins in Qwen3.5's recurrent layers."""
    for name, joined in list(tensors.items()):
        if "attn_qkv_gate" in name:
            gate_start = len(joined) - config.linear_num_value_heads * config.linear_value_head_dim
            tensors[name.replace("qkv_gate", "qkv")] = joined[:gate_start]
            tensors[name.replace("qkv_gate", "gate")] = joined[gate_start:]
        if "ssm_beta_alpha" in name:
            tensors[name.replace("beta_alpha", "beta")], tensors[name.replace("beta_alpha", "alpha")] = joined.chunk(2)


def restore_llama(config: Any, name: str, stored: torch.Tensor) -> torch.Tensor:
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        return regroup(stored, -1, config.head_dim // 2, 2)
    return stored


def restore_qwen35(config: Any, name: str, stored: torch.Tensor) -> torch.Tensor:
    key_heads = config.linear_num_key_heads
    heads = (1, config.linear_num_value_heads // key_heads, key_heads, -1)
    if name.endswith("norm.weight"):
        return stored if "linear_attn" in name else stored - 1
    if name.endswith("A_log"):
        return regroup((-stored).log(), *heads)
    if name.endswith("out_proj.weight"):
        return regroup(stored.T, *heads).T
    if name.endswith(("in_proj_qkv.weight", "conv1d.weight")):
        values_start = 2 * key_heads * config.linear_key_head_dim
        return torch.cat([stored[:values_start], regroup(stored[values_start:], *heads)])
    return regroup(stored, *heads) if "linear_attn" in name else stored


@torch.no_grad()
def set_from_gguf(model: Any, file: Path) -> None:
    config = model.config
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    tensors = {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in gguf.GGUFReader(file).tensors}
    cut_joined(config, tensors)
    restore = restore_llama if config.model_type == "llama" else restore_qwen35
    for name, weight in model.named_parameters():
        stored = tensors[names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))]
        weight.copy_(restore(config, name, stored).reshape(weight.shape))
