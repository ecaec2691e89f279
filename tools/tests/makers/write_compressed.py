"""compressed-tensors: LLM Compressor quantizes and saves, and the format's compressors dequantize."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import writer
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.lifecycle.forward import dequantize
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from models import Config, Tensors, calibration_tokens
from transformers import AutoModelForCausalLM, AutoTokenizer


def scheme_of(config: QuantizationConfig, module: str) -> Any:
    for scheme in config.config_groups.values():
        if any(target == "Linear" or re.match(target.removeprefix("re:"), module) for target in scheme.targets):
            return scheme
    raise RuntimeError(f"no config group has {module}")


def dequantize_nvfp4(parts: Tensors, scheme: Any) -> torch.Tensor:
    """The two steps of the compressor's `decompress`, which would round the result to BF16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8  # the old version has no such module

    rows, pairs = parts["weight_packed"].shape
    codes = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * pairs, torch.float32)
    return dequantize(codes, parts["weight_scale"].float(), args=scheme.weights, global_scale=parts["weight_global_scale"])


def dequantize_module(config: QuantizationConfig, module: str, parts: Tensors) -> torch.Tensor:
    scheme = scheme_of(config, module)
    if parts["weight_scale"].dtype == torch.bfloat16:  # the product takes the scale's dtype
        parts["weight_scale"] = parts["weight_scale"].float()
    if "weight_global_scale" in parts:
        return dequantize_nvfp4(parts, scheme)
    if not hasattr(scheme, "format"):  # the old version
        return BaseCompressor.load_from_registry(config.format, config=config).decompress_weight(parts, scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
    return compressor.decompress(parts, scheme)["weight"]


def write(source: Path, folder: Path, settings: Config) -> Tensors:
    model = AutoModelForCausalLM.from_pretrained(source, torch_dtype="auto")
    tokens = calibration_tokens()
    samples = Dataset.from_dict({"input_ids": tokens.tolist(), "attention_mask": torch.ones_like(tokens).tolist()})
    # Only GPTQ's algorithm orders the columns by activation.
    modifier = GPTQModifier if "actorder" in json.dumps(settings) else QuantizationModifier
    recipe = modifier(ignore=["lm_head", "re:.*mlp.gate$"], **settings)
    tokenizer = AutoTokenizer.from_pretrained(source)
    oneshot(model=model, processor=tokenizer, dataset=samples, recipe=recipe, num_calibration_samples=len(tokens))
    model.save_pretrained(folder, save_compressed=True)

    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    tensors = {name: tensor for name, tensor in writer.stored(folder).items() if not name.endswith((".k_scale", ".v_scale"))}
    for module in writer.modules_with(tensors, "weight_scale"):
        tensors[f"{module}.weight"] = dequantize_module(config, module, writer.take_module(tensors, module))
    return tensors


if __name__ == "__main__":
    writer.main(write)
