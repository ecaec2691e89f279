#!/usr/bin/env python3
"""Runs a checkpoint in transformers and writes its values for `hipc diff --against`.

Needs `pip install torch transformers safetensors`.

    dump.py HuggingFaceTB/SmolLM2-135M-Instruct dump.safetensors -p "Some text"
"""

import argparse
from functools import partial
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Tensors = dict[str, torch.Tensor]


def keep(found: Tensors, name: str, value: Any, length: int) -> None:
    """Stores one row for each token. A module that sees only some tokens, as an expert does, is left out."""
    value = value[0] if isinstance(value, tuple) else value
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return
    if value.dim() == 4 and value.shape[1] != length:
        value = value.transpose(1, 2)  # heads came first
    if value.shape[:2] == (1, length) or value.shape[:1] == (length,):
        found[name] = value.reshape(length, -1).clone().contiguous()


def decoder_layers(model: Any, count: int) -> torch.nn.ModuleList:
    """The list of that many blocks under the text decoder."""
    parts = model.get_decoder().modules()
    return next(part for part in parts if isinstance(part, torch.nn.ModuleList) and len(part) == count)


def watch_modules(model: torch.nn.Module, found: Tensors, length: int) -> None:
    """Keeps what each linear and norm reads and gives, and what each attention is given after its rotation."""
    names = {module: name for name, module in model.named_modules()}

    def after(module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        keep(found, f"{names[module]}.input", inputs or None, length)
        keep(found, names[module], output, length)

    for module, name in names.items():
        wanted = isinstance(module, torch.nn.Linear) or type(module).__name__.endswith(("Norm", "Conv1D"))
        if wanted and hasattr(module, "weight") and ".experts." not in name and name != "lm_head":
            module.register_forward_hook(after)

    def attend(inner: Any, module: torch.nn.Module, *operands: Any, **options: Any) -> Any:
        for part, value in zip(("queries", "keys", "values"), operands, strict=False):
            found[f"{names[module]}.{part}"] = value[0].transpose(0, 1).reshape(length, -1).clone().contiguous()
        return inner(module, *operands, **options)

    AttentionInterface.register("sdpa", partial(attend, ALL_ATTENTION_FUNCTIONS["sdpa"]))


@torch.no_grad()
def dump(model: Any, tokens: torch.Tensor, modules: bool) -> Tensors:
    found: Tensors = {"tokens": tokens}

    def after_layer(layer: int, _module: torch.nn.Module, _inputs: Any, output: Any) -> None:
        keep(found, f"hidden.{layer}", output, len(tokens))

    for layer, block in enumerate(decoder_layers(model, model.config.get_text_config().num_hidden_layers)):
        block.register_forward_hook(partial(after_layer, layer))
    if modules:
        watch_modules(model, found, len(tokens))
    found["logits"] = model(tokens[None], use_cache=False).logits[0].to(model.dtype).contiguous()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", help="a folder or a Hugging Face id")
    parser.add_argument("out", help="the safetensors file to write")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", help="text to run, without a chat template")
    source.add_argument("--tokens", help="token ids, such as 1,2,3")
    source.add_argument("-n", "--length", type=int, default=48, help="so many random tokens (default: 48)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="bfloat16 saves memory")
    parser.add_argument("--layers-only", action="store_true", help="leave out each module's values")
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.weights, dtype=getattr(torch, options.dtype)).eval()
    if options.prompt is not None:
        tokens = torch.tensor(AutoTokenizer.from_pretrained(options.weights)(options.prompt)["input_ids"])
    elif options.tokens is not None:
        tokens = torch.tensor([int(token) for token in options.tokens.split(",")])
    else:
        vocabulary = model.config.get_text_config().vocab_size
        tokens = torch.randint(vocabulary, (options.length,), generator=torch.Generator().manual_seed(0))
    if len(tokens) == 0:
        parser.error("there are no tokens to run")
    found = dump(model, tokens, not options.layers_only)
    save_file(found, options.out, metadata={"format": "hipc-logits", "version": "1"})
    print(f"{options.out}: {len(found) - 1} values for {len(tokens)} tokens")


if __name__ == "__main__":
    main()
