"""The adapter cases. A base is the folder of another case, as a path from the repository's root."""

from dataclasses import dataclass, field
from typing import Any

from models import Config

FIXTURES, MODELS = "tools/tests/fixtures", "programs/cases/models"


@dataclass(frozen=True)
class AdapterCase:
    base: str
    lora: Config | None = None
    """PEFT's `LoraConfig`, if the case has an adapter of its own."""
    uses: dict[str, float] = field(default_factory=dict)
    """Otherwise the earlier cases whose adapters it applies, each with its scale."""
    dtype: str = "bfloat16"
    with_embedding: bool = False
    """The base's embedding is saved too, as PEFT does by default when it is a target. Loading puts it in place of the base's."""
    gguf: str | None = None
    """The adapter that it uses is converted to a GGUF file of this type."""
    config_from: str | None = None
    """For a GGUF base, a case in safetensors with the same config."""
    old: bool = False
    """PEFT and transformers are those of requirements-old.txt."""


def lora(targets: str | list[str], r: int = 4, alpha: float = 6, **keys: Any) -> Config:
    return {"task_type": "CAUSAL_LM", "target_modules": targets, "r": r, "lora_alpha": alpha, **keys}


LLAMA, MOE, QWEN35 = f"{FIXTURES}/llama", f"{FIXTURES}/qwen3-moe", f"{FIXTURES}/qwen35"
GGUF_LLAMA, GGUF_QWEN35 = f"{FIXTURES}/gguf-llama-q8_0", f"{FIXTURES}/gguf-qwen35-q4_0"
PATTERNS: Config = {
    "use_rslora": True,
    "rank_pattern": {"v_proj": 2, r"layers\.1\.mlp\.down_proj": 7},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 1, "q_proj": 5},
}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

ADAPTER_CASES = {
    "llama-all-linear": AdapterCase(LLAMA, lora("all-linear"), dtype="float32"),
    "llama-patterns": AdapterCase(LLAMA, lora(["q_proj", "v_proj", "down_proj"], alpha=3, **PATTERNS), dtype="float16"),
    "llama-embed-head": AdapterCase(LLAMA, lora(["embed_tokens", "lm_head", "q_proj", "k_proj", "down_proj"])),
    "llama-dora": AdapterCase(LLAMA, lora(["q_proj", "v_proj", "up_proj", "down_proj"], use_dora=True)),
    "llama-dora-last": AdapterCase(LLAMA, uses={"llama-all-linear": 1, "llama-dora": 1}),
    "llama-two": AdapterCase(LLAMA, uses={"llama-all-linear": 0.5, "llama-patterns": 1.5}),
    "qwen2-tied-embed": AdapterCase(f"{MODELS}/qwen2", lora(["embed_tokens", "k_proj"]), with_embedding=True),
    "qwen2-modules-to-save": AdapterCase(f"{MODELS}/qwen2", lora(["v_proj"], modules_to_save=["lm_head", "input_layernorm"])),
    "phi3-fused": AdapterCase(f"{MODELS}/phi3", lora("all-linear")),
    "gpt2-conv1d": AdapterCase(f"{MODELS}/gpt2", lora(["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)),
    "gemma4-e-all-linear": AdapterCase(f"{FIXTURES}/gemma4-e", lora("all-linear", r=2, alpha=3)),
    "qwen35-all-linear": AdapterCase(QWEN35, lora("all-linear", r=2, alpha=3)),
    "qwen3-moe-stacked": AdapterCase(MOE, lora(["q_proj"], r=2, alpha=3, target_parameters=STACKS)),
    "qwen3-moe-one-by-one": AdapterCase(MOE, lora("all-linear", r=2, alpha=3), old=True),
    "gptq-base": AdapterCase(f"{FIXTURES}/gptq-act-order", lora("all-linear")),

    "gguf-llama": AdapterCase(LLAMA, uses={"llama-all-linear": 1}, gguf="f16"),
    "gguf-llama-embed-head": AdapterCase(LLAMA, uses={"llama-embed-head": 1}, gguf="f32"),
    "gguf-qwen35": AdapterCase(QWEN35, uses={"qwen35-all-linear": 1}, gguf="f16"),
    "gguf-on-gguf-llama": AdapterCase(GGUF_LLAMA, uses={"gguf-llama-embed-head": 1}, config_from=LLAMA),
    "gguf-on-gguf-qwen35": AdapterCase(GGUF_QWEN35, uses={"gguf-qwen35": 1}, config_from=QWEN35),
    "peft-on-gguf-llama": AdapterCase(GGUF_LLAMA, uses={"llama-all-linear": 1}, config_from=LLAMA),
    "peft-on-gguf-qwen35": AdapterCase(GGUF_QWEN35, uses={"qwen35-all-linear": 1}, config_from=QWEN35),
}
