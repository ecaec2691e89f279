"""gpt-oss's MXFP4. Its writer needs a GPU, so ModelOpt packs the experts and the file is laid out here. transformers loads it."""

import json
from pathlib import Path

import torch
import writer  # before ModelOpt, which needs its patch of torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor
from models import Tensors
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

LEFT_ALONE = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def write(source: Path, folder: Path, _settings: None) -> Tensors:
    tensors = writer.stored(source)
    for name in list(tensors):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stack = tensors.pop(name).transpose(1, 2).contiguous()  # the floats are [experts, in, out]
            packed, scales = MXFP4QTensor.quantize(stack, block_size=32)
            tensors[f"{name}_blocks"] = packed._quantized_data.unflatten(2, (-1, 16))
            tensors[f"{name}_scales"] = scales.reshape(*stack.shape[:2], -1)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"modules_to_not_convert": LEFT_ALONE, "quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=Mxfp4Config(dequantize=True)).state_dict()


if __name__ == "__main__":
    writer.main(write)
