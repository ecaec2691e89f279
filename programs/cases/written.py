#!/usr/bin/env -S python3 -B
"""Writes tiny checkpoints as GGUF with `hipc quantize`, and holds llama.cpp's logits on the files to those of transformers.

Needs torch, transformers and llama-cpp-python. Each case is written in F32 and in BF16, and gets one of these verdicts:

    ok         Both files give the expected logits. The line has the relative error of the median row.
    refused    hipc writes no file, and says why.
    unloaded   llama.cpp does not load or run a file.
    WRONG      llama.cpp gives other logits, or hipc does not read the F32 file back correctly and with no warning.

Where spelt/patches/<case>.json changes the model to one that GGUF can hold (see containers.py), that is a further case, named
`<case>+patch`. The case as it stands runs too, since hipc must either refuse it or write it correctly.

GGUF also holds some values that llama.cpp ignores or cannot run, whoever writes the file. A patch's entry `written` then has a
`why`, and changes that apply after those under `gguf`: `model`, `nulls`, `values` and `rename`.
Only the model with both sets of changes runs.

../tried-when-written.json has the outcome for each model type. It `differs` if any of its cases is unloaded or wrong, and
otherwise `agrees` if one is ok. The exit status is 1 if the outcome of this run is another. `--write` keeps the reasons that
the file has, so they can be edited.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import in_llama_cpp
import numpy as np
from containers import HERE, SPELT, Json, flatten, merged, patch_of
from logits import EXCUSED_SHARE, Failure, Limits, Runner, rounding_limits
from safetensors.numpy import load_file

RECORD = HERE.parent / "tried-when-written.json"
# llama.cpp looks GELU up in a table of F16, whatever the file's types.
F32_LIMITS = Limits(median=3e-3, worst=1e-2)


class Refused(Exception):
    pass


@dataclass
class Case:
    name: str
    folder: Path
    patches: list[Json]
    # The name under which containers.py converts the same model, if it does.
    conversion: str | None

    def config(self) -> Json:
        config = json.loads((self.folder / "config.json").read_text())
        for patch in self.patches:
            config = merged(config, patch.get("model", {})) | dict.fromkeys(patch.get("nulls", []))
        return config


@dataclass
class Outcome:
    case: Case
    verdict: str
    summary: str


def all_cases(zoo: Path) -> Iterator[Case]:
    names = {file.parent.name for file in zoo.glob("*/golden.safetensors")} | {file.stem for file in SPELT.glob("patches/*.json")}
    for name in sorted(names):
        patch = patch_of(name, "gguf")
        for_gguf: Json = {key: patch[key] for key in ("model", "values") if key in patch}
        further = patch_of(name, "written")
        changes = [change for change in (for_gguf, further) if change]
        if (zoo / name).is_dir() and not further:
            yield Case(name, zoo / name, [], None if changes else name)
        source = patch.get("from", name)
        folder = (HERE if "/" in source else zoo) / source
        if changes and folder.is_dir():
            yield Case(f"{name}+patch", folder, changes, None if further else name)


def save_patched(case: Case, file: Path) -> None:
    import converters
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    original = converters.with_values(case.folder, {}, for_tool=False)
    values = {pattern: change for patch in case.patches for pattern, change in patch.get("values", {}).items()}
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in converters.with_values(case.folder, {"values": values}, for_tool=False).items():
        if tensor.numel() > original[name].numel():  # it repeats, and equal heads would hide a wrong order
            tensor = tensor.flatten()[torch.randperm(tensor.numel())].reshape(tensor.shape)
        tensors |= converters.renamed(name, tensor, case.patches[-1].get("rename", {}))
    save_file(tensors, file, {"format": "pt"})


def patched(case: Case, tokens: np.ndarray, work: Path) -> tuple[Path, np.ndarray]:
    """The checkpoint after the case's patch, and transformers' logits for it."""
    digest = hashlib.sha256(json.dumps([case.config(), case.patches, tokens.tolist()]).encode())
    digest.update((case.folder / "model.safetensors").read_bytes())
    folder = work / f"{case.name}-{digest.hexdigest()[:12]}"
    if not (folder / "logits.npy").exists():
        import torch  # takes seconds, so a run that has its logits goes without
        import transformers

        torch.set_num_threads(1)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(case.config()))
        save_patched(case, folder / "model.safetensors")
        auto = transformers.AutoModelForImageTextToText if "text_config" in case.config() else transformers.AutoModelForCausalLM
        model = auto.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32)
        with torch.no_grad():
            np.save(folder / "logits.npy", model(input_ids=torch.tensor(tokens).long()[None], use_cache=False).logits[0].numpy())
    return folder, np.load(folder / "logits.npy")


def write(hipc: list[str], checkpoint: Path, kind: str, file: Path) -> None:
    file.unlink(missing_ok=True)
    line = [*hipc, "auto", str(checkpoint), "--type", kind, "--calibration-tokens", "0", "--threads", "1", "--out", str(file)]
    done = subprocess.run(line, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode != 0:
        errors = [line for line in done.stderr.splitlines() if line.startswith("error")] or [done.stderr]
        raise Refused(" ".join(" ".join(errors[:2]).split()).rpartition("cannot be written as GGUF: ")[2])


def on_its_own_file(folder: Path, tokens: np.ndarray, expected: np.ndarray) -> str:
    """How llama.cpp fares on what its converter makes of the same model."""
    if not (folder / "record.json").exists():
        return "no file from its own converter to compare"
    architecture = json.loads((folder / "record.json").read_text())["keys"]["general.architecture"]
    keys = {f"{architecture}.vocab_size": expected.shape[1]}  # the file has no tokenizer to count
    try:
        F32_LIMITS.hold(in_llama_cpp.logits(folder / "exact/model.gguf", tokens, keys), expected, "F32")
    except in_llama_cpp.NotLoaded:
        return "it does not load its own converter's file"
    except Failure:
        return "it is wrong on its own converter's file"
    return "it is right on its own converter's file"


def check(programs: list[str], case: Case, options: argparse.Namespace, scratch: Path) -> Outcome:
    golden = load_file(case.folder / "golden.safetensors")
    tokens = golden["tokens"] if "tokens" in golden else golden["prompt"]
    checkpoint, expected = patched(case, tokens, options.work or scratch) if case.patches else (case.folder, golden["logits"])
    rounding = rounding_limits(case.folder / "golden.safetensors", len(tokens))
    if case.patches:  # the noise was measured before the patch, which may make some rows more sensitive
        rounding.excused = len(tokens) // EXCUSED_SHARE
    file = scratch / "model.gguf"
    errors = []
    try:
        for kind, limits in (("F32", F32_LIMITS), ("BF16", rounding)):
            write([options.hipc, "quantize", *programs], checkpoint, kind, file)
            errors.append(f"{limits.hold(in_llama_cpp.logits(file, tokens), expected, kind):.1e} in {kind}")
            if kind == "F32":
                Limits().hold(Runner([options.hipc, "logits", *programs], tokens).logits(scratch), expected, "F32 in hipc")
    except Refused as refusal:
        return Outcome(case, "refused", str(refusal))
    except (in_llama_cpp.NotLoaded, Failure) as failure:
        summary = " ".join(str(failure).split())
        if options.converted and case.conversion:
            summary += "; " + on_its_own_file(options.converted / "gguf" / case.conversion, tokens, expected)
        return Outcome(case, "WRONG" if isinstance(failure, Failure) else "unloaded", summary)
    return Outcome(case, "ok", ", ".join(errors))


def renewed(record: Json, outcomes: list[Outcome]) -> Json:
    """The record, with these outcomes in place of what it has for their model types."""
    tried = {outcome.case.config()["model_type"] for outcome in outcomes}
    agrees = set(record["agrees"]) - tried
    differs = {kind: reason for kind, reason in record["differs"].items() if kind not in tried}
    for outcome in outcomes:
        kind = outcome.case.config()["model_type"]
        if outcome.verdict == "ok":
            agrees.add(kind)
        elif outcome.verdict != "refused":
            differs.setdefault(kind, record["differs"].get(kind, f"{outcome.case.name}: {outcome.summary}"))
    return record | {"agrees": sorted(agrees - set(differs)), "differs": dict(sorted(differs.items()))}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hipc", help="path of the binary")
    parser.add_argument("cases", type=Path, metavar="ZOO_DIR", help="a folder of cases")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="model types, each with all its cases")
    parser.add_argument("--programs", type=Path, metavar="DIR", help="a source tree's programs/, to test in place of the built-in ones")
    parser.add_argument("--converted", type=Path, metavar="DIR", help="containers.py's --work, to try its file where hipc's fails")
    parser.add_argument("--write", action="store_true", help=f"renew {RECORD.name}")
    parser.add_argument("--work", type=Path, metavar="DIR", help="keeps the patched checkpoints between runs")
    options = parser.parse_args()
    cases = [case for case in all_cases(options.cases) if any(fnmatch(case.config()["model_type"], glob) for glob in options.only)]
    for glob in options.only:
        if not any(fnmatch(case.config()["model_type"], glob) for case in cases):
            parser.error(f"no case in {options.cases} matches {glob}")

    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        programs = []
        if options.programs:
            flatten(options.programs, Path(scratch) / "programs")
            programs = ["--programs", f"{scratch}/programs"]
        for case in cases:
            outcome = check(programs, case, options, Path(scratch))
            print(f"{outcome.verdict:8} {case.name}: {outcome.summary}", flush=True)
            outcomes.append(outcome)
    print(", ".join(f"{count} {verdict}" for verdict, count in Counter(outcome.verdict for outcome in outcomes).items()))

    record = json.loads(RECORD.read_text())
    found = renewed(record, outcomes)
    if options.write:
        RECORD.write_text(json.dumps(found, indent=1) + "\n")
        return 0
    changed = {kind for part in ("agrees", "differs") for kind in set(found[part]) ^ set(record[part])}
    if changed:
        print(f"{RECORD.name} has another outcome for {', '.join(sorted(changed))}; --write renews it")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
