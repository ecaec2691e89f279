#!/usr/bin/env python3
"""Runs a checkpoint in transformers and writes its values for `hipc diff --against`.

Needs `pip install torch transformers safetensors`.

    dump.py HuggingFaceTB/SmolLM2-135M-Instruct dump.safetensors -p "Some text"

A dump holds `tokens`, `logits` and `hidden.<i>`. Unless `--layers-only` is given, it also holds these, with a row for each token:

    a linear, router, norm or convolution M   M.input, M
    an attention M                            M.queries, M.keys, M.values
    a gated delta rule in M                   the same three, M.beta, M.log_decay, and in one row the last M.state
    experts E                                 E.input, E, and by ascending expert E.chosen, E.mix, E.each,
                                              E.gate_proj, E.up_proj, E.down_proj.input

It then has a trail too. The rows of `trail.<width>` are the last token's part of every result of that width that torch computed.
They have no names. A value that `hipc diff` finds among them is right, which narrows a fault down between two named values.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import cached_file

FORMAT = "hipc-logits"
Tensors = dict[str, torch.Tensor]


def floats(values: Any) -> list[torch.Tensor]:
    """The floating-point tensors in a result, which may be one value or several."""
    values = values if isinstance(values, tuple | list) else [values]
    return [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]


def storage(value: torch.Tensor) -> int:
    """An address that a tensor shares with all views of it."""
    return value.untyped_storage().data_ptr()


def keep(found: Tensors, name: str, value: Any, length: int) -> None:
    """Stores one row for each token. A value that is of only some tokens is left out."""
    value = value[0] if isinstance(value, tuple) and value else value
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return
    if value.dim() == 4 and value.shape[2] == length:
        # With as many heads as tokens, only the layout tells them apart: a projection leaves the tokens outermost.
        heads_first = value.shape[1] != length or value.stride(1) < value.stride(2)
        value = value.transpose(1, 2) if heads_first else value
    heads_in_rows = value.dim() == 2 and value.shape[0] % length == 0
    if value.shape[:2] == (1, length) or value.shape[:1] == (length,) or heads_in_rows:
        found[name] = value.reshape(length, -1).clone().contiguous()


def last_rows(value: torch.Tensor, length: int) -> list[torch.Tensor]:
    """The last token's part of a value, for each axis that may be the tokens'."""
    rows = [value.select(axis, -1) for axis, size in enumerate(value.shape) if size == length]
    if value.dim() == 2 and value.shape[0] % length == 0:
        rows.append(value.reshape(length, -1)[-1])  # each token has several rows
    if not rows and value.dim() >= 3 and value.shape[0] == 1 and value.shape[1] > 1 and length % value.shape[1] == 0:
        rows.append(value[0, -1])  # tokens are pooled into groups, and the last one ends a group
    if value.dim() == 1:
        rows.append(value)  # all tokens may share it, as they do what is computed from weights alone
    return rows


class Trail:
    """Rows without names. Two that differ only in the order of their elements count as one."""

    def __init__(self, model: Any) -> None:
        self.rows: dict[int, dict[bytes, torch.Tensor]] = {}
        self.weights = {storage(weight) for weight in model.parameters()}
        # A tiny test model's vocabulary is narrower than its layers.
        self.too_wide = max(2 * model.config.get_text_config().vocab_size, 4096)

    def add(self, result: Any, length: int) -> None:
        for value in floats(result):
            if value.numel() == 0 or storage(value) in self.weights:
                continue
            for row in last_rows(value, length):
                is_mask = row.min() <= torch.finfo(row.dtype).min
                if row.numel() < self.too_wide and not is_mask:
                    row = row.flatten().float().clone()
                    self.rows.setdefault(len(row), {}).setdefault(row.sort().values.numpy().tobytes(), row)

    def tensors(self) -> Tensors:
        return {f"trail.{width}": torch.stack(list(rows.values())) for width, rows in self.rows.items()}


class Listener(TorchFunctionMode):
    """While it is entered, gives `hear` each torch function that runs, with its operands and its result."""

    def __init__(self, hear: Callable[[Any, tuple[Any, ...], Any], None]) -> None:
        super().__init__()
        self.hear = hear
        self.listening = True

    def __torch_function__(self, function: Any, _types: Any, operands: tuple[Any, ...] = (), options: Any = None) -> Any:
        options = options or {}
        result = function(*operands, **options)
        if self.listening:
            self.hear(function, (*operands, *options.values()), result)
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self.listening
        self.listening = False
        try:
            yield
        finally:
            self.listening = before


def run_expert(experts: Any, expert: int, rows: torch.Tensor) -> Tensors:
    """What one expert makes of some rows, and the values on the way if its matrices have the usual names."""
    matrices = {storage(weight): name for name, weight in experts.named_parameters()}
    parts: Tensors = {}

    def hear(function: Any, operands: tuple[Any, ...], result: Any) -> None:
        matrix = matrices.get(storage(operands[1])) if function is functional.linear else None
        if matrix == "gate_up_proj" and getattr(experts, "is_concatenated", True):
            parts["gate_proj"], parts["up_proj"] = result.clone().chunk(2, dim=-1)
        elif matrix in ("gate_proj", "up_proj"):
            parts[matrix] = result.clone()
        elif matrix == "down_proj":
            parts["down_proj.input"] = operands[0].clone()

    with Listener(hear):
        parts["each"] = experts.forward(rows, torch.full((len(rows), 1), expert), rows.new_ones(len(rows), 1))
    return parts


def is_gated_norm(module: torch.nn.Module) -> bool:
    kind = type(module).__name__
    return "Norm" in kind and "Gated" in kind


class Recorder:
    """Collects the modules' values and the trail of one forward pass."""

    def __init__(self, model: Any, found: Tensors, length: int) -> None:
        self.model = model
        self.found = found
        self.length = length
        self.names = {module: name for name, module in model.named_modules()}
        self.filters = {storage(module.weight): name for module, name in self.names.items() if isinstance(module, torch.nn.Conv1d)}
        self.running: list[Any] = []  # modules, the innermost last
        self.trail = Trail(model)
        self.listener = Listener(self.after_function)

    def keep(self, name: str, value: Any) -> None:
        keep(self.found, name, value, self.length)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records the forward pass that runs inside it, and then leaves transformers as it was."""
        with ExitStack() as undo:
            for module in self.names:
                undo.enter_context(module.register_forward_pre_hook(lambda module, _inputs: self.running.append(module)))
                undo.enter_context(module.register_forward_hook(self.after_module))
                if type(module).__name__.endswith("Experts"):
                    undo.enter_context(patch.object(module, "forward", partial(self.experts, module, module.forward)))

            # Every kind of attention is looked up here, a model's own eager one too.
            look_up = ALL_ATTENTION_FUNCTIONS.get_interface
            undo.enter_context(patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *key: partial(self.attention, look_up(*key))))

            # A delta rule is a plain function in its model's source file.
            for source in {sys.modules[type(module).__module__] for module in self.names}:
                for name, function in list(vars(source).items()):
                    if name.endswith("gated_delta_rule") and callable(function):
                        undo.enter_context(patch.object(source, name, partial(self.delta_rule, function)))

            with self.listener:
                yield
        self.found.update(self.trail.tensors())

    def after_module(self, module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Keeps what a linear or a norm read and gave."""
        self.running.pop()
        name = self.names[module]
        if getattr(module, "weight", None) is None or ".experts." in name or name == "lm_head":
            return
        with self.listener.paused():
            if is_gated_norm(module):
                # If the product with the weight is already the output, the gate came first and the norm did not read this input.
                if name not in self.found or not torch.equal(self.found[name].flatten().to(output.dtype), output.flatten()):
                    self.keep(f"{name}.input", inputs)
            elif isinstance(module, torch.nn.Linear) or type(module).__name__.endswith(("Norm", "Conv1D")):
                self.keep(f"{name}.input", inputs)
                if name not in self.found:  # a router may be a linear that goes on to choose
                    self.keep(name, output)

    def after_function(self, function: Any, operands: tuple[Any, ...], result: Any) -> None:
        """Extends the trail, and keeps the values that are no module's output."""
        self.trail.add(result, self.length)
        if not self.running:
            return
        module = self.running[-1]
        name = self.names[module]
        weight = getattr(module, "weight", None)
        if function is functional.linear and type(module).forward is not torch.nn.Linear.forward:
            if weight is not None and operands[1].shape == weight.shape:  # a router's scores
                self.keep(f"{name}.input", operands[0])
                self.keep(name, result)
        elif function is functional.conv1d and storage(operands[1]) in self.filters:
            # Padding puts rows before the input, or leaves rows after the result.
            name = self.filters[storage(operands[1])]
            self.keep(f"{name}.input", operands[0][..., -self.length :].mT)
            self.keep(name, result[..., : self.length].mT)
        elif is_gated_norm(module) and function.__name__ == "mul" and any(operand is weight for operand in operands):
            self.keep(name, result)  # in hipc the gate is no part of the norm

    def attention(self, attend: Any, module: torch.nn.Module, *operands: Any, **options: Any) -> Any:
        """Keeps what an attention is given, after any rotation. Its scores stay out of the trail."""
        with self.listener.paused():
            for part, value in zip(("queries", "keys", "values"), operands, strict=False):
                self.keep(f"{self.names[module]}.{part}", value.transpose(1, 2).flatten(2))
            result = attend(module, *operands, **options)
            self.trail.add(result[0], self.length)
        return result

    def delta_rule(self, rule: Any, *operands: Any, **options: Any) -> Any:
        """Keeps a gated delta rule's inputs as the recurrence uses them, and its last state."""
        name = self.names[self.running[-1]]
        queries, keys, values, *others = operands
        given = dict(zip(("g", "beta"), others, strict=False), **options)
        with self.listener.paused():
            result, state = rule(*operands, **{**options, "output_final_state": True})
            queries = queries.float()
            keys = keys.float()
            if given.get("use_qk_l2norm_in_kernel"):
                queries = queries * torch.rsqrt(queries.square().sum(-1, keepdim=True) + 1e-6)
                keys = keys * torch.rsqrt(keys.square().sum(-1, keepdim=True) + 1e-6)
            scaled = queries * queries.shape[-1] ** -0.5
            self.trail.add((queries, scaled, keys, result), self.length)

            group = values.shape[2] // keys.shape[2]
            parts = {
                "queries": scaled.repeat_interleave(group, dim=2),
                "keys": keys.repeat_interleave(group, dim=2),
                "values": values,
                "beta": given["beta"],
                "log_decay": given["g"],
            }
            for part, value in parts.items():
                self.keep(f"{name}.{part}", value.flatten(2).to(self.model.dtype))
            self.found[f"{name}.state"] = state.reshape(1, -1).to(self.model.dtype).clone()
        return result, state if given.get("output_final_state") else None

    def experts(self, module: Any, forward: Any, *operands: Any, **options: Any) -> Any:
        """Keeps a mixture's values. It sorts tokens by expert in a way of its own, so each expert then runs again alone."""
        given = [*operands, *options.values()]
        takes_choices = len(given) == 3 and all(isinstance(value, torch.Tensor) for value in given) and given[1].dtype == torch.int64
        if not self.listener.listening or not takes_choices:
            return forward(*operands, **options)
        with self.listener.paused():
            result = forward(*operands, **options)
            rows, ids, mix = (value.reshape(self.length, -1) for value in given)
            self.keep(f"{self.names[module]}.input", rows)
            self.keep(self.names[module], result)
            self.trail.add(result, self.length)
            chosen, order = ids.sort(dim=-1)
            self.each_expert(module, rows, chosen, mix.gather(1, order))
        return result

    def each_expert(self, module: Any, rows: torch.Tensor, chosen: torch.Tensor, mix: torch.Tensor) -> None:
        """Keeps the values of each token's chosen experts side by side, and gives the trail the last token's one by one."""
        name = self.names[module]
        self.found[f"{name}.chosen"] = chosen.contiguous()
        self.keep(f"{name}.mix", mix.to(rows.dtype))

        slots: Tensors = {}
        for expert in chosen.unique().tolist():
            token, slot = torch.where(chosen == expert)
            for part, value in run_expert(module, expert, rows[token]).items():
                if part not in slots:
                    slots[part] = value.new_zeros(*chosen.shape, value.shape[-1])
                slots[part][token, slot] = value
        for part, value in slots.items():
            self.keep(f"{name}.{part}", value.flatten(1))

        with Listener(lambda _function, _operands, result: self.trail.add(result, 1)):
            for slot in range(chosen.shape[1]):
                module.forward(rows[-1:], chosen[-1:, [slot]], mix[-1:, [slot]])


def decoder_layers(model: Any, count: int) -> torch.nn.ModuleList:
    """The list of that many blocks under the text decoder."""
    parts = model.get_decoder().modules()
    return next(part for part in parts if isinstance(part, torch.nn.ModuleList) and len(part) == count)


@torch.no_grad()
def dump(model: Any, tokens: torch.Tensor, modules: bool) -> Tensors:
    found: Tensors = {"tokens": tokens}

    def after_layer(layer: int, _module: torch.nn.Module, _inputs: Any, output: Any) -> None:
        keep(found, f"hidden.{layer}", output, len(tokens))

    for layer, block in enumerate(decoder_layers(model, model.config.get_text_config().num_hidden_layers)):
        block.register_forward_hook(partial(after_layer, layer))
    with Recorder(model, found, len(tokens)).recording() if modules else nullcontext():
        output = model(tokens[None], use_cache=False)
    found["logits"] = output.logits[0].to(model.dtype).contiguous()
    return found


def is_dump(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == FORMAT
    except (SafetensorError, OSError):
        return False


def is_in_checkpoint(out: Path, weights: str) -> bool:
    """Whether `out` is one of the checkpoint's files, by any path. An earlier dump in its folder is not."""
    if not out.exists() or is_dump(out):
        return False
    folder = Path(weights) if Path(weights).is_dir() else Path(str(cached_file(weights, "config.json"))).parent
    return any(file.exists() and file.samefile(out) for file in folder.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", help="a folder or a Hugging Face id")
    parser.add_argument("out", type=Path, help="the safetensors file to write")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", help="text to run, without a chat template")
    source.add_argument("--tokens", help="token ids, such as 1,2,3")
    source.add_argument("-n", "--length", type=int, default=48, help="so many random tokens (default: 48)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="16 bits save memory")
    parser.add_argument("--layers-only", action="store_true", help="leave out each module's values, and the trail")
    options = parser.parse_args()
    if is_in_checkpoint(options.out, options.weights):
        parser.error(f"{options.out} is a file of the checkpoint; give the dump another name")

    # Eager experts are plain torch calls, which can be watched.
    model = AutoModelForCausalLM.from_pretrained(options.weights, dtype=getattr(torch, options.dtype), experts_implementation="eager")
    if options.prompt is not None:
        tokens = torch.tensor(AutoTokenizer.from_pretrained(options.weights)(options.prompt)["input_ids"])
    elif options.tokens is not None:
        tokens = torch.tensor([int(token) for token in options.tokens.split(",")])
    else:
        vocabulary = model.config.get_text_config().vocab_size
        tokens = torch.randint(vocabulary, (options.length,), generator=torch.Generator().manual_seed(0))
    if len(tokens) == 0:
        parser.error("there are no tokens to run")
    found = dump(model.eval(), tokens, not options.layers_only)
    save_file(found, options.out, metadata={"format": FORMAT, "version": "1"})
    named = [name for name in found if name != "tokens" and not name.startswith("trail.")]
    print(f"{options.out}: {len(named)} values for {len(tokens)} tokens")


if __name__ == "__main__":
    main()
