"""Adapters: PEFT writes them and llama.cpp converts them. Each golden is PEFT's forward pass, with the adapter loaded again."""

import argparse
import copy
import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import golden
import torch
import writer
from adapter_cases import ADAPTER_CASES, AdapterCase
from gguf_weights import set_from_gguf
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[3]
LENGTH = 20


@cache
def load_base(base: str, config_from: str | None, out: Path, work: Path) -> Any:
    """The base in f32, held to its own golden. A quantized case of cases.py has just been written, with its floats in `work`."""
    name = Path(base).name
    folder = ROOT / base
    if config_from:
        model = golden.load(ROOT / config_from)
        set_from_gguf(model, folder / "model.gguf")
    elif (work / name).exists():
        model = golden.load(work / name / "dequantized")
        folder = out / name
    else:
        model = golden.load(folder)
    expected = load_file(folder / "golden.safetensors")
    torch.testing.assert_close(golden.logits_of(model, expected["tokens"]), expected["logits"], atol=1e-3, rtol=0)
    return model


def write_adapter(folder: Path, base: Any, case: AdapterCase) -> None:
    """Every value is exact in BF16 and in F16. The update of a matrix is about a third of its size."""
    model = get_peft_model(base, LoraConfig(**case.lora))
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        noise = torch.randn_like(weight)
        if "lora_A" in name:
            value = noise * weight.shape[1] ** -0.5
        elif "lora_embedding_A" in name:
            value = noise * 0.2
        elif "lora_B" in name or "lora_embedding_B" in name:
            value = noise * 0.12
        else:  # DoRA's magnitudes, and modules that are saved whole
            value = weight * (1 + 0.3 * noise)
        weight.copy_(((value * 1024).round() / 1024).bfloat16())
    model.peft_config["default"].base_model_name_or_path = case.base
    model.to(getattr(torch, case.dtype)).save_pretrained(folder, save_embedding_layers=case.with_embedding)
    (folder / "README.md").unlink()


def peft_source(name: str) -> str:
    """The case that has this one's adapter in PEFT's format."""
    case = ADAPTER_CASES[name]
    return next(iter(case.uses)) if case.gguf else name


def convert(folder: Path, case: AdapterCase, llama_cpp: Path) -> None:
    source = folder.parent / peft_source(folder.name)
    options = ["--base", ROOT / case.base, "--outtype", case.gguf, "--outfile", folder / "adapter.gguf"]
    subprocess.run([sys.executable, llama_cpp / "convert_lora_to_gguf.py", *options, source], check=True)


def apply(base: Any, adapters: Path, scales: dict[str, float]) -> Any:
    first, *others = scales
    model = PeftModel.from_pretrained(base, adapters / peft_source(first), adapter_name=first)
    for name in others:
        model.load_adapter(adapters / peft_source(name), adapter_name=name)
    if others:
        model.base_model.set_adapter(list(scales))
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            for name, scale in scales.items():
                layer.set_scale(name, scale)
    return model.eval()


def lora_options(name: str) -> list[str]:
    """What `--lora` takes, from the case's folder."""
    case = ADAPTER_CASES[name]
    if case.lora:
        return ["."]
    if case.gguf:
        return ["adapter.gguf"]
    options = []
    for other, scale in case.uses.items():
        path = f"../{other}/adapter.gguf" if ADAPTER_CASES[other].gguf else f"../{other}"
        options.append(path if scale == 1 else f"{path}:{scale}")
    return options


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("out", "work", "llama_cpp"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="+")
    options = parser.parse_args()
    sys.modules.update(dict.fromkeys(["gptqmodel", "awq", "torchao"]))  # or PEFT imports them, and they patch transformers
    for name in options.names:
        case = ADAPTER_CASES[name]
        base = load_base(case.base, case.config_from, options.out, options.work)
        folder = options.out / "adapters" / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        writer.seed(name)
        if case.lora:
            write_adapter(folder, copy.deepcopy(base), case)
        if case.gguf:
            convert(folder, case, options.llama_cpp)
        model = apply(copy.deepcopy(base), folder.parent, case.uses or {name: 1})
        quantized = bool(case.config_from) or (options.work / Path(case.base).name).exists()
        notes = {"base": f"{case.base}/model.gguf" if case.config_from else case.base, "lora": json.dumps(lora_options(name))}
        golden.record(folder / "expected.safetensors", model, quantized, LENGTH, **notes)


if __name__ == "__main__":
    main()
