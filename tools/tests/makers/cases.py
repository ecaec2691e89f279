"""The quantized cases: for each, the tool that writes it, the model, and the tool's settings."""

from dataclasses import dataclass
from typing import Any

from models import F16, WIDE, Config, gpt_oss, llama, qwen2, qwen3, qwen3_moe


@dataclass(frozen=True)
class Case:
    tool: str
    """`write_<tool>.py` writes it."""
    config: Config
    settings: Any
    old: bool = False
    """The tool runs on the packages of requirements-old.txt."""
    side_file_only: bool = False
    """`quantization_config` is taken out of config.json, as in checkpoints from before transformers knew the format."""


def gptq(bits: int, group_size: int, **keys: Any) -> Config:
    return {"bits": bits, "group_size": group_size, "sym": True, "desc_act": False, "act_group_aware": False, **keys}


def awq(version: str, group_size: int) -> Config:
    return {"w_bit": 4, "zero_point": True, "q_group_size": group_size, "version": version}


def integers(bits: int, targets: str = "Linear", group_size: int | None = None, **keys: Any) -> Config:
    """A config group of compressed-tensors. With no `group_size`, it has a scale for each channel."""
    strategy = "group" if group_size else "channel"
    return {"targets": [targets], "weights": {"num_bits": bits, "type": "int", "strategy": strategy, "group_size": group_size, **keys}}


def groups(*schemes: Config, **keys: Any) -> Config:
    return {"config_groups": {f"group_{i}": scheme for i, scheme in enumerate(schemes)}, **keys}


ATTENTION, MLP = r"re:.*self_attn\..*_proj$", r"re:.*mlp\..*_proj$"
FP8_CACHE: Config = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}}
OVERRIDES: Config = {
    r"-:.*\.o_proj": {},
    r"+:.*\.gate_proj": {"bits": 8, "group_size": 64},
    r".*\.up_proj": {"bits": 2},
    r"+:.*\.down_proj": {"bits": 3, "group_size": 128},
}

CASES = {
    "gptq-4bit": Case("gptq", qwen2(**WIDE, **F16), gptq(4, 128)),
    "gptq-act-order": Case("gptq", llama(**F16), gptq(4, 32, sym=False, desc_act=True)),
    "gptq-v2-act-order": Case("gptq", qwen2(), gptq(4, 32, sym=False, desc_act=True, format="gptq_v2")),
    "gptq-2bit": Case("gptq", llama(**F16), gptq(2, 16, sym=False)),
    "gptq-3bit": Case("gptq", llama(**F16), gptq(3, 32, sym=False, desc_act=True)),
    "gptq-8bit-channel": Case("gptq", llama(**F16), gptq(8, -1, desc_act=True), side_file_only=True),
    "gptq-dynamic": Case("gptq", qwen3(), gptq(4, 32, dynamic=OVERRIDES)),
    "gptq-moe": Case("gptq", qwen3_moe(**F16), gptq(4, 32)),
    "gptq-moe-act-order": Case("gptq", qwen3_moe(**F16), gptq(4, 32, sym=False, desc_act=True)),

    "awq-gemm": Case("awq", qwen2(**WIDE, **F16), awq("gemm", 128), old=True),
    "awq-moe": Case("awq", qwen3_moe(**F16), awq("gemm", 32), old=True),
    "awq-gemv": Case("awq", llama(**F16), awq("gemv", 64), old=True),

    "ct-w4a16": Case("compressed", qwen2(**WIDE), {"scheme": "W4A16"}),
    "ct-w4a16-asym-moe": Case("compressed", qwen3_moe(), groups(integers(4, group_size=32, symmetric=False))),
    "ct-packed-widths": Case("compressed", llama(), groups(
        integers(4, "re:.*[qk]_proj$"), integers(8, "re:.*v_proj$"), integers(4, "re:.*o_proj$", symmetric=False),
        integers(8, "re:.*gate_proj$", 32, symmetric=False), integers(3, "re:.*up_proj$", 32, symmetric=False),
        integers(2, "re:.*down_proj$", 64))),
    "ct-act-order": Case("compressed", llama(), groups(integers(4, group_size=32, actorder="group")), old=True),
    "ct-w8a8": Case("compressed", llama(), {"scheme": "W8A8"}),
    "ct-fp8-tensor": Case("compressed", llama(), {"scheme": "FP8", "targets": "Linear", **FP8_CACHE}, old=True),
    "ct-fp8-channel-moe": Case("compressed", qwen3_moe(num_experts=3), {"scheme": "FP8_DYNAMIC"}),
    "ct-fp8-block": Case("compressed", qwen3(**WIDE), {"scheme": {
        "FP8_BLOCK": ["re:.*(up|down|k)_proj$"], "W4A16": ["re:.*(gate|q|v|o)_proj$"]}}),
    "ct-mxfp4": Case("compressed", llama(), {"scheme": "MXFP4A16"}),
    "ct-mxfp8": Case("compressed", llama(), {"scheme": "MXFP8A16"}),
    "ct-mixed": Case("compressed", llama(), {"scheme": {"FP8_DYNAMIC": [ATTENTION], "NVFP4": [MLP]}}),

    "modelopt-fp8": Case("modelopt", qwen3_moe(num_experts=3), {"*": "FP8_DEFAULT_CFG", "cache": "FP8_KV_CFG"}),
    "modelopt-fp8-channel": Case("modelopt", llama(), {"*": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
    "modelopt-fp8-block": Case("modelopt", llama(**WIDE | {"num_key_value_heads": 4}), {"*": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}),
    "modelopt-mixed": Case("modelopt", llama(), {"*self_attn*": "FP8_DEFAULT_CFG", "*mlp*": "NVFP4_DEFAULT_CFG", "cache": "FP8_KV_CFG"}),

    "fp8-tensor": Case("fp8", llama(), "transformers"),
    "fp8-tensor-static": Case("fp8", qwen2(), "autofp8"),
    "fp8-channel": Case("fp8", llama(), "channel"),
    "fp8-gptqmodel-channel": Case("gptq", llama(), {"method": "fp8", "format": "float8_e4m3fn", "weight_scale_method": "row"}),
    "fp8-fbgemm": Case("fp8", llama(), "fbgemm"),
    "mxfp4-gpt-oss": Case("gpt_oss", gpt_oss(), None),
}
