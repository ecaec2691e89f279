"""Runs llama.cpp's converter and mlx-lm on a tiny checkpoint, for containers.py. Importing this imports torch.

A conversion fills a folder with:

    exact        The checkpoint in the container, in F32.
    packed       The same, quantized to 8 bits wherever the tool does that.
    unpacked     The values of `packed`, in F32.
    record.json  The tool's spelling of the config and the tensors.
"""

import copy
import importlib
import importlib.metadata
import json
import logging
import math
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from seed import NUMBER, gather

Json = dict[str, Any]

GROUP, BITS = 32, 8
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
MLX_DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.int64: "I64", torch.int32: "I32",
              torch.uint32: "U32", torch.uint8: "U8", torch.bool: "BOOL"}


def with_older_rope(config: Json) -> Json:
    """Adds `rope_theta` and the like beside `rope_parameters`, as configs had them before transformers 5."""
    if isinstance(config.get("text_config"), dict):
        return config | {"text_config": with_older_rope(config["text_config"])}
    table = config.get("rope_parameters") or {}
    older = {key: table[key] for key in ("rope_theta", "partial_rotary_factor") if key in table}
    is_scaled = table.get("rope_type", "default") != "default"
    older["rope_scaling"] = table | {"type": table["rope_type"]} if is_scaled else None
    return older | config


def in_mxfp4(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The nearest values that MXFP4 has, their codes two to a byte, and the E8M0 scale of each 32 columns."""
    blocks = matrix.float().unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
    codes = ((blocks / 2**exponents)[..., None] - E2M1).abs().argmin(-1)
    values = (E2M1[codes] * 2**exponents).flatten(-2).to(matrix.dtype)
    codes = codes.flatten(-2).to(torch.uint8)
    return values, codes[..., ::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).to(torch.uint8)


def with_values(case: Path, patch: Json, for_tool: bool) -> dict[str, torch.Tensor]:
    """The case's tensors after the patch's `values`. For a tool, an MXFP4 matrix is its codes, beside a `.scale`."""
    tensors = load_file(case / "model.safetensors")
    for pattern, change in patch.get("values", {}).items():
        for name in [name for name in tensors if re.search(pattern, name)]:
            if change == "zero":
                tensors[name] = torch.zeros_like(tensors[name])
            elif isinstance(change, list):
                tensors[name] = tensors[name].flatten()[torch.arange(math.prod(change)) % tensors[name].numel()].reshape(change)
            elif change == "transposed":
                tensors[name] = tensors[name].mT.contiguous() if for_tool else tensors[name]
            elif for_tool:
                _, tensors[name], tensors[name.removesuffix(".weight") + ".scale"] = in_mxfp4(tensors[name])
            else:
                tensors[name], _, _ = in_mxfp4(tensors[name])
    return tensors


def save_changed(case: Path, folder: Path, patch: Json) -> None:
    save_file(with_values(case, patch, for_tool=False), folder / "model.safetensors", {"format": "pt"})


def renamed(name: str, tensor: torch.Tensor, rules: Json) -> dict[str, torch.Tensor]:
    """What a patch's `rename` makes of one tensor."""
    parts = {name: tensor}
    for pattern, replacement in rules.items():
        replacements = replacement if isinstance(replacement, list) else [replacement]
        for old in [old for old in parts if re.search(pattern, old)]:
            whole = parts.pop(old)
            pieces = whole.chunk(len(replacements), dim=-2) if len(replacements) > 1 else [whole]
            parts |= {re.sub(pattern, new, old): piece for new, piece in zip(replacements, pieces)}
    for stacked in [stacked for stacked in parts if "#" in stacked]:
        parts |= {stacked.replace("#", str(number)): expert for number, expert in enumerate(parts.pop(stacked))}
    return {new: part.clone().contiguous() for new, part in parts.items() if new}


def stage(case: Path, folder: Path, config: Json, patch: Json, widen: bool = False) -> Path:
    """Writes the checkpoint that a tool is given."""
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in with_values(case, patch, for_tool=True).items():
        tensors |= renamed(name, tensor.float() if widen and tensor.is_floating_point() else tensor, patch.get("rename", {}))
    for pattern, replacement in patch.get("copy", {}).items():
        tensors |= {re.sub(pattern, replacement, name): tensor.clone() for name, tensor in tensors.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def listing(tensors: dict[str, list[Any]]) -> Json:
    """Joins the entries that differ only in the numbers in their names."""
    alike = defaultdict(list)
    for name, entry in sorted(tensors.items()):
        alike[NUMBER.sub("#", name), json.dumps(entry)].append(name)
    return {pattern: tensors[names[0]] for names in alike.values() for pattern in gather(names)}


def shortest(value: Any) -> Any:
    """An f32 with no more digits than it needs. An infinite one is spelt as in transformers' configs, since JSON has none."""
    if isinstance(value, list):
        return [shortest(item) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return {"__float__": json.dumps(value)}
    return float(str(np.float32(value))) if isinstance(value, float) else value


def gguf_record(reader: Any, version: str) -> Json:
    keys = {}
    for name, field in reader.fields.items():
        is_vocabulary = name.startswith("tokenizer.") and field.types[0].name == "ARRAY"
        if not name.startswith("GGUF.") and not is_vocabulary:
            keys[name] = shortest(field.contents())
    tensors = {}
    for tensor in reader.tensors:
        values = [tensor.data.ravel().tolist()] if tensor.data.dtype.kind == "i" else []
        tensors[tensor.name] = [tensor.tensor_type.name, tensor.shape.tolist()[::-1], *values]
    return {"tool": f"llama.cpp {version}", "keys": keys, "tensors": listing(tensors)}


def to_gguf(case: Path, out: Path, config: Json, patch: Json, llama_cpp: Path, version: str) -> Json:
    if str(llama_cpp) not in sys.path:
        sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    gguf = importlib.import_module("gguf")
    conversion = importlib.import_module("conversion")
    logging.disable(logging.WARNING)

    source = stage(case, out / "source", config, patch)
    # The file gets no tokenizer, but some converters count the vocabulary in one.
    vocabulary = dict.fromkeys(range((config | config.get("text_config", {})).get("vocab_size", 0)))
    (source / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))
    hparams = conversion.ModelBase.load_hparams(source, False)
    converter = conversion.get_model_class(conversion.get_model_architecture(hparams, conversion.ModelType.TEXT))
    for name, kind in (("exact", "ALL_F32"), ("packed", "MOSTLY_Q8_0")):
        (out / name).mkdir()
        file = out / name / "model.gguf"
        writer = converter(source, gguf.LlamaFileType[kind], file, eager=True, model_name="tiny", **patch.get("options", {}))
        inner = getattr(writer, "impl", writer)  # some converters hand the work to another
        inner.set_vocab = inner._set_vocab_none
        writer.write()

    shutil.copytree(out / "exact", out / "unpacked")
    packed = {tensor.name: tensor for tensor in gguf.GGUFReader(out / "packed/model.gguf").tensors}
    for tensor in gguf.GGUFReader(out / "unpacked/model.gguf", "r+").tensors:
        rounded = packed[tensor.name]
        if rounded.tensor_type != tensor.tensor_type:
            tensor.data[...] = gguf.dequantize(rounded.data, rounded.tensor_type).reshape(tensor.data.shape)
    return gguf_record(gguf.GGUFReader(out / "exact/model.gguf"), version)


def mlx_record(folder: Path) -> Json:
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = [] if tensor.is_floating_point() else [tensor.flatten().tolist()]
        tensors[name] = [MLX_DTYPES[tensor.dtype], list(tensor.shape), *values]
    config = json.loads((folder / "config.json").read_text())
    return {"tool": f"mlx-lm {importlib.metadata.version('mlx-lm')}", "config": config, "tensors": listing(tensors)}


def to_mlx(case: Path, out: Path, given: Json, patch: Json) -> Json:
    mx = importlib.import_module("mlx.core")
    utils = importlib.import_module("mlx_lm.utils")

    def save(name: str, model: Any, config: Json) -> None:
        utils.save_model(out / name, model)
        utils.save_config(copy.deepcopy(config), out / name / "config.json")

    try:
        model, config = utils.load_model(stage(case, out / "source", given, patch))
    except (TypeError, KeyError):  # some of mlx-lm's models require the older keys
        given = with_older_rope(given)
        model, config = utils.load_model(stage(case, out / "source", given, patch))
    save("plain", model, config)
    # mlx-lm computes some weights as it loads, which would round in BF16.
    save("exact", *utils.load_model(stage(case, out / "source", given, patch, widen=True)))

    try:
        model, declared = utils.quantize_model(model, config, GROUP, BITS)
    except ValueError:  # the model asks for groups that do not divide these widths
        model, declared = utils.quantize_model(utils.load_model(out / "plain")[0], config, GROUP, BITS, quant_predicate=lambda *_: True)
    save("packed", model, declared)
    model.set_dtype(mx.float32)
    for _, module in model.named_modules():
        if "scales" in module:
            scales = module.pop("scales")
            module["weight"] = mx.dequantize(module["weight"], scales, module.pop("biases"), module.group_size, module.bits)
    save("unpacked", model, config)
    return mlx_record(out / "plain")
