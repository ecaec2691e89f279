"""The tiny floating-point models that the tools quantize."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

Config = dict[str, Any]
Tensors = dict[str, torch.Tensor]

VOCAB = 64
FIRST_PLAIN_TOKEN = 4

COMMON: Config = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 32, "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 1024,
    "rope_theta": 10000.0, "bos_token_id": 2, "eos_token_id": 1, "tie_word_embeddings": False, "torch_dtype": "bfloat16",
}
# Wide enough for the groups and blocks of 128 that published checkpoints have.
WIDE: Config = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "tie_word_embeddings": True}
F16: Config = {"torch_dtype": "float16"}


def family(model_type: str, architecture: str, keys: Config) -> Config:
    return {"architectures": [architecture], "model_type": model_type, **COMMON, **keys}


def llama(**keys: Any) -> Config:
    return family("llama", "LlamaForCausalLM", keys)


def qwen2(**keys: Any) -> Config:
    """Its queries, keys and values have biases."""
    return family("qwen2", "Qwen2ForCausalLM", keys)


def qwen3(**keys: Any) -> Config:
    return family("qwen3", "Qwen3ForCausalLM", keys)


def qwen3_moe(**keys: Any) -> Config:
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    return family("qwen3_moe", "Qwen3MoeForCausalLM", experts | keys)


def gpt_oss() -> Config:
    keys = {
        "intermediate_size": 96, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 10,
        "num_local_experts": 3, "num_experts_per_tok": 2, "attention_bias": True, "swiglu_limit": 7.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "truncate": False},
    }
    return family("gpt_oss", "GptOssForCausalLM", keys)


def random_values(name: str, shape: torch.Size) -> torch.Tensor:
    """Values that matter to the logits, unlike a fresh model's ones and zeros."""
    noise = torch.randn(shape)
    if name.endswith("bias"):
        return 0.1 * noise
    if len(shape) == 1:
        gain = (1 + 0.2 * noise).clamp(0.5, 1.9)
        if name == "model.norm.weight":
            gain *= torch.randn(shape).sign()  # or a tied head would repeat its input for ever
        return gain
    if re.search(r"embed_tokens|lm_head", name):
        return 3 * noise * shape[-1] ** -0.5
    # Each tile of 32 by 32 has a size of its own, so a scale taken from the wrong group or block shows.
    rows, columns = shape[-2:]
    sizes = 0.4 + torch.rand(*shape[:-2], (rows + 31) // 32, columns // 32)
    sizes = sizes.repeat_interleave(32, -2).repeat_interleave(32, -1)
    return noise * sizes[..., :rows, :] * columns**-0.5


@torch.no_grad()
def write(folder: Path, config: Config) -> None:
    """Writes a random model with a tokenizer, which some tools insist on. Every version of transformers reads the config."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    for name, weight in model.named_parameters():
        weight.copy_(random_values(name, weight.shape))
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    words = Tokenizer(WordLevel({f"w{token}": token for token in range(VOCAB)}, unk_token="w3"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1", bos_token="w2").save_pretrained(folder)
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "w0", "eos_token": "w1", "bos_token": "w2"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


def calibration_tokens() -> torch.Tensor:
    return torch.randint(FIRST_PLAIN_TOKEN, VOCAB, (8, 64))
