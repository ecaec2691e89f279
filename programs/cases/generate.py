#!/usr/bin/env python3
"""Writes the tiny checkpoints under models/, each with what transformers computes from it in f32.

Needs `pip install torch transformers safetensors`. With globs, it writes only the cases that they name:

    generate.py 'gemma3*' phi3

`golden.safetensors` holds `tokens`, their `logits`, `hidden.<i>` (the residual after layer i), and a `prompt` with its
`greedy` continuation. In its metadata, `limit.bf16` is the relative error that a rounding executor may have in the median
row and in the worst, and `top_k` says whether the model routes.
"""

import copy
import json
import re
import shutil
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

Config = dict[str, Any]
Tensors = dict[str, torch.Tensor]

VOCAB, POSITIONS, WINDOW = 128, 64, 10
LENGTH, PROMPT, GREEDY = 48, 12, 28
STOP_TOKEN, FIRST_PLAIN_TOKEN = 1, 4
HEADROOM = 3
MAX_BYTES = 300_000


@dataclass(frozen=True)
class Case:
    config: Config
    """Spelled as the family's published checkpoints spell it."""
    saved: bool = False
    """Keeps the config that `save_pretrained` writes in its place."""
    module_names: bool = False
    """Names the tensors as transformers holds them in memory."""
    respell: Callable[[Tensors], Tensors] | None = None
    """Makes the published tensors from the saved ones, where they differ."""


TOKENS: Config = {"vocab_size": VOCAB, "bos_token_id": 2, "eos_token_id": STOP_TOKEN, "pad_token_id": 0}
SHAPE: Config = {
    **TOKENS, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "max_position_embeddings": 1024,
}
YARN: Config = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def rotary(model_type: str, **keys: Any) -> Config:
    return {"model_type": model_type, **SHAPE, "num_key_value_heads": 2, "rope_theta": 500.0, "rope_scaling": None, **keys}


def gpt2(**keys: Any) -> Config:
    return {"model_type": "gpt2", **TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS, **keys}


def gpt_neox(**keys: Any) -> Config:
    return {"model_type": "gpt_neox", **SHAPE, "rotary_pct": 0.5, "rotary_emb_base": 500, **keys}


def gemma3_text(**keys: Any) -> Config:
    return rotary(
        "gemma3_text", hidden_size=32, intermediate_size=64, num_hidden_layers=3, head_dim=16, query_pre_attn_scalar=24,
        sliding_window=WINDOW, sliding_window_pattern=2, rope_local_base_freq=100.0, **keys)


def gemma3() -> Config:
    vision = {"model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
              "num_attention_heads": 1, "image_size": 4, "patch_size": 2, "vision_use_head": False}
    text = gemma3_text(rope_scaling={"rope_type": "linear", "factor": 8.0})
    return {"model_type": "gemma3", "mm_tokens_per_image": 4, "text_config": text, "vision_config": vision}


def causal_mask() -> torch.Tensor:
    return torch.ones(1, 1, POSITIONS, POSITIONS).tril()


def published_gpt2(tensors: Tensors) -> Tensors:
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    return bare | {f"h.{layer}.attn.bias": causal_mask() for layer in range(2)}


def published_gpt_neox(tensors: Tensors) -> Tensors:
    buffers = {"bias": causal_mask().bool(), "masked_bias": torch.tensor(-1e9), "rotary_emb.inv_freq": torch.ones(4)}
    return tensors | {f"gpt_neox.layers.{layer}.attention.{name}": t.clone() for layer in range(2) for name, t in buffers.items()}


QWEN2_WINDOW: Config = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
MIXTURE: Config = {"num_local_experts": 4, "num_experts_per_tok": 2}

CASES = {
    "gpt2": Case(gpt2(), respell=published_gpt2),
    "gpt2-saved": Case(gpt2(n_inner=96, scale_attn_by_inverse_layer_idx=True, tie_word_embeddings=False), saved=True),
    "qwen2": Case(rotary("qwen2", **QWEN2_WINDOW, tie_word_embeddings=True)),
    "qwen2-saved": Case(rotary("qwen2", **QWEN2_WINDOW, rope_scaling=YARN), saved=True),
    "qwen3-yarn": Case(rotary("qwen3", head_dim=32, rms_norm_eps=1e-6, hidden_act="silu", rope_scaling=YARN)),
    "mixtral": Case(rotary("mixtral", **MIXTURE, sliding_window=None)),
    "mixtral-saved": Case(rotary("mixtral", **MIXTURE, sliding_window=WINDOW), saved=True, module_names=True),
    "phi3": Case(rotary("phi3", sliding_window=WINDOW)),
    "phi3-saved": Case(rotary("phi3", partial_rotary_factor=0.75, tie_word_embeddings=True), saved=True),
    "gemma3": Case(gemma3()),
    "gemma3-saved": Case(gemma3(), saved=True, module_names=True),
    "gemma3-text": Case(gemma3_text(final_logit_softcapping=8.0)),
    "olmo2": Case(rotary("olmo2")),
    "olmo2-saved": Case(rotary("olmo2", attention_bias=True, tie_word_embeddings=True), saved=True),
    "mistral": Case(rotary("mistral", sliding_window=WINDOW, head_dim=32)),
    "granite": Case(rotary(
        "granite", embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.6, logits_scaling=1.5,
        attention_bias=True, mlp_bias=True)),
    "cohere": Case(rotary("cohere", use_qk_norm=True, logit_scale=0.75)),
    "gptneox": Case(gpt_neox(), respell=published_gpt_neox),
    "gptneox-saved": Case(gpt_neox(use_parallel_residual=False), saved=True),
}


def randomize(model: Any) -> None:
    """Gives every tensor values that matter to the logits, unlike a fresh model's ones and zeros. All are exact in BF16."""
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if name.endswith("bias"):
            value = 0.1 * noise
        elif re.search(r"norm|ln_", name):
            offset = 0.0 if weight.any() else 1.0  # a norm that starts at zero computes 1 + w
            gain = (1 + 0.2 * noise).clamp(0.5, 1.9)
            if re.search(r"(model\.norm|ln_f)\.weight$", name):
                gain *= torch.randn_like(gain).sign()  # or a tied head would repeat its input for ever
            value = gain - offset
        elif re.search(r"embed_|wte|lm_head", name):
            value = 2 * noise * weight.shape[-1] ** -0.5
        else:
            inputs = weight.shape[0 if name.startswith("transformer.h.") else -1]  # GPT-2 stores [in, out]
            value = noise * inputs**-0.5
        weight.copy_(value.bfloat16())


def build(config: Config) -> Any:
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**copy.deepcopy(config)), dtype=torch.float32, attn_implementation="sdpa", experts_implementation="eager")
    randomize(model)
    return model.eval()


def write(folder: Path, model: Any, case: Case) -> None:
    copy.deepcopy(model).bfloat16().save_pretrained(folder, save_original_format=not case.module_names)
    if not case.saved:
        config = {"architectures": [type(model).__name__], **case.config, "torch_dtype": "bfloat16"}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        (folder / "generation_config.json").unlink()
    if case.respell:
        file = folder / "model.safetensors"
        save_file({name: t.clone() for name, t in case.respell(load_file(file)).items()}, file, {"format": "pt"})


class Rounding(TorchFunctionMode):
    """Rounds matmul and attention inputs as a fast executor may. A small jitter makes each run round differently."""

    def __init__(self, attention: dict[Any, list[int]]) -> None:
        """`attention` has the functions by which the model attends, each with the places of its inputs."""
        super().__init__()
        self.rounded: dict[Any, list[int]] = {F.linear: [0], torch.addmm: [1], **attention}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        rounded = self.rounded.get(func, [])
        inputs = [(x * (1 + 1e-3 * torch.randn_like(x))).bfloat16().float() if i in rounded else x for i, x in enumerate(args)]
        return func(*inputs, **(kwargs or {}))


class ClosestCall(TorchFunctionMode):
    """For the last row of each sequence, the smallest relative gap by which any top-k was decided, or 1 if there was none."""

    def __init__(self, batch: int, length: int) -> None:
        super().__init__()
        self.rows, self.gap = (batch, length), torch.ones(batch)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk) and 0 < (k := result[0].shape[-1]) < args[0].shape[-1]:
            ranked = args[0].reshape(*self.rows, -1)[:, -1].sort(descending=True).values
            gap = (ranked[:, k - 1] - ranked[:, k]) / ranked[:, k - 1].abs().clamp_min(1e-9)
            self.gap = torch.minimum(self.gap, gap)
        return result


def last_logits(model: Any, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence's last logits, and the closest call on the way to them."""
    with ClosestCall(*batch.shape) as calls:
        logits = model(batch, use_cache=False, logits_to_keep=1).logits[:, -1]
    return logits, calls.gap


def forward(model: Any, tokens: torch.Tensor) -> Tensors:
    found: Tensors = {}

    def keep(layer: int, _module: Any, _inputs: Any, output: torch.Tensor) -> None:
        found[f"hidden.{layer}"] = output[0].flatten(1)

    layers = next(part for part in model.get_decoder().modules() if isinstance(part, torch.nn.ModuleList))
    hooks = [layer.register_forward_hook(partial(keep, i)) for i, layer in enumerate(layers)]
    found["logits"] = model(tokens[None], use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return found


def plain_tokens(*shape: int) -> torch.Tensor:
    return torch.randint(FIRST_PLAIN_TOKEN, VOCAB, shape)


def choose_tokens(model: Any, routes: bool) -> torch.Tensor:
    """Random tokens on which no router is near a tie. Where nothing is routed, they include the stop token and the last id."""
    tokens = plain_tokens(LENGTH)
    if not routes:
        tokens[PROMPT + 3], tokens[PROMPT + 9] = STOP_TOKEN, VOCAB - 1
        return tokens
    for at in range(LENGTH):
        tries = torch.cat([tokens[:at].expand(8, -1), plain_tokens(8, 1)], 1)
        tokens[at] = tries[last_logits(model, tries)[1].argmax(), -1]
    return tokens


def choose_greedy(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A prompt whose greedy continuation is varied, has no special token and is decided by clear margins."""
    for _ in range(20):
        tokens, margin = plain_tokens(32, PROMPT), torch.full((32,), torch.inf)
        for _ in range(GREEDY):
            logits, gap = last_logits(model, tokens)
            best = logits.topk(2)
            margin = torch.minimum(margin, best.values[:, 0] - best.values[:, 1]) * (gap > 1e-4)
            tokens = torch.cat([tokens, best.indices[:, :1]], 1)
        margin *= torch.tensor([row.min() >= FIRST_PLAIN_TOKEN and len(row[PROMPT:].unique()) >= GREEDY // 2 for row in tokens])
        if margin.max() > 5e-3:
            winner = tokens[margin.argmax()]
            return winner[:PROMPT], winner[PROMPT:]
    raise RuntimeError("no prompt gives a clear greedy continuation")


def limit(model: Any, tokens: torch.Tensor, exact: Tensors) -> str:
    """HEADROOM times the error of the median row and of the worst row, each the middle of five rounded runs."""
    runs = []
    for _ in range(5):
        with Rounding({F.scaled_dot_product_attention: [0, 1, 2]}):
            rounded = forward(model, tokens)
        errors = torch.stack([(rounded[name] - t).norm(dim=1) / t.norm(dim=1) for name, t in exact.items()])
        runs.append([errors.median(1).values.max(), errors.max()])
    return ",".join(f"{HEADROOM * error:.3f}" for error in torch.tensor(runs).median(0).values)


def record(folder: Path, model: Any) -> dict[str, str]:
    routes = bool(last_logits(model, plain_tokens(1, PROMPT))[1] < 1)
    tokens = choose_tokens(model, routes)
    exact = forward(model, tokens)
    prompt, greedy = choose_greedy(model)
    golden = {"tokens": tokens, "prompt": prompt, "greedy": greedy, **exact}
    notes = {"limit.bf16": limit(model, tokens, exact), "top_k": str(routes)}
    save_file({name: t.clone().contiguous() for name, t in golden.items()}, folder / "golden.safetensors", notes)
    return notes


@torch.no_grad()
def make(folder: Path, case: Case) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    model = build(case.config)
    write(folder, model, case)
    notes = record(folder, model)
    size = sum(file.stat().st_size for file in folder.iterdir())
    if size > MAX_BYTES:
        raise RuntimeError(f"{folder.name} takes {size} bytes, and a case may take {MAX_BYTES}")
    print(f"{folder.name}: {size} bytes, {notes}", flush=True)


def main(globs: list[str]) -> None:
    names = [name for name in CASES if not globs or any(fnmatch(name, glob) for glob in globs)]
    if not names:
        sys.exit(f"no case matches; they are {', '.join(CASES)}")
    torch.set_num_threads(1)  # the same sums on any number of cores
    for name in names:
        make(Path(__file__).parent / "models" / name, CASES[name])


if __name__ == "__main__":
    main(sys.argv[1:])
