#!/usr/bin/env -S python3 -B
"""Converts tiny checkpoints with each container's own tool, and holds hipc's logits on the results to those of transformers.

Needs `pip install -r requirements.txt`, and llama.cpp's source tree. A case is a folder with a checkpoint
and its `golden.safetensors`. Its F32 conversion must give the golden logits, and its 8-bit conversion those of the same values in
F32, with no warning. A LoRA adapter must change the conversion as it does the checkpoint: see adapters.py. With `--write`, a case
that passes leaves the tool's spelling in spelt/<container>/<case>.json.

Where a tiny checkpoint trips a tool and published ones do not, spelt/patches/<case>.json has, under `gguf` or `mlx`:

    why      The reason.
    from     Another case to start from, or a path from this folder. The patch's name may then be that of a new case. A drafter's
             case has no golden logits, so they are made as for `model`.
    config   A JSON Merge Patch for config.json, which spells the same model in another way.
    model    One that changes the model, for a value that the container cannot hold. The golden logits are then those that hipc's
             reference executor gives on the changed safetensors checkpoint.
    nulls    Keys to give as `null`, which a merge patch cannot do.
    wrapper  A multimodal config, in which the patched one becomes `text_config`.
    rename   Regular expressions for tensor names, each with its replacement. A tensor whose name becomes empty is dropped.
             A list of replacements cuts the tensor's rows into equal parts, and a `#` in a new name parts its experts.
    copy     Like `rename`, but the tensor also keeps its name. For one that a tool requires and the model never reads.
    values   Regular expressions for tensor names, each with `zero`, or with `mxfp4` or `transposed` for a matrix that the tool
             takes only so, or with a shape that the values repeat to fill. The golden logits are then made again, as for `model`.
    options  More arguments for llama.cpp's converter class.
"""

import argparse
import contextlib
import hashlib
import importlib.metadata
import io
import json
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import adapters
from logits import Failure, Limits, Runner, rounding_limits
from safetensors.numpy import load_file

Json = dict[str, Any]

HERE = Path(__file__).resolve().parent
SPELT = HERE / "spelt"
CONTAINERS = ["gguf", "mlx"]


def merged(config: Json, patch: Json) -> Json:
    """JSON Merge Patch: tables merge, and a null removes its key."""
    result = dict(config)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merged(result[key], value)
        else:
            result[key] = value
    return result


def patch_of(name: str, container: str) -> Json:
    file = SPELT / "patches" / f"{name}.json"
    return json.loads(file.read_text()).get(container, {}) if file.exists() else {}


def check(hipc: list[str], case: Path, converted: Path, container: str, patch: Json) -> str:
    golden = load_file(case / "golden.safetensors")
    tokens = golden["tokens"] if "tokens" in golden else golden["prompt"]
    runner = Runner(hipc, tokens)
    lenient = Runner(hipc, tokens, allows_warnings=True)  # a warning about the checkpoint itself is no fault of the conversion
    rounding = rounding_limits(case / "golden.safetensors", len(tokens))
    source = converted / "changed" if (converted / "changed").exists() else case
    expected = golden["logits"] if source == case and "logits" in golden else lenient.logits(source)
    exact = Limits().hold(runner.logits(converted / "exact"), expected, "F32 on reference")
    fast = rounding.hold(runner.logits(converted / "exact", "cpu"), expected, "F32 on cpu")
    packed = rounding.hold(runner.logits(converted / "packed"), runner.logits(converted / "unpacked"), "8 bits on reference")
    adapted = adapters.check(lenient, source, converted / "exact", container, patch.get("rename", {}))
    return f"{exact:.1e} on reference, {fast:.1e} on cpu, {packed:.1e} in 8 bits, {adapted}"


def tool_version(container: str, llama_cpp: Path) -> str:
    if container == "mlx":
        return importlib.metadata.version("mlx-lm")
    done = subprocess.run(["git", "-C", llama_cpp, "rev-parse", "--short=7", "HEAD"], capture_output=True, text=True, check=False)
    return done.stdout.strip() or "of an unknown commit"


def as_text(record: Json) -> str:
    """JSON with a line for each key of a GGUF file, and for each tensor."""

    def compact(value: Any) -> str:
        return json.dumps(value, separators=(",", ":"))

    fields = []
    for key, value in record.items():
        if key in ("keys", "tensors"):
            lines = ",\n".join(f'  "{name}": {compact(entry)}' for name, entry in value.items())
            fields.append(f'"{key}": {{\n{lines}\n}}')
        else:
            fields.append(f'"{key}": {compact(value)}')
    return "{\n" + ",\n".join(fields) + "\n}\n"


def convert(case: Path, patch: Json, container: str, out: Path, llama_cpp: Path) -> None:
    """Fills `out`, unless it was made from the same inputs. It then has `record.json`, or else `error.txt`."""
    version = tool_version(container, llama_cpp)
    digest = hashlib.sha256(json.dumps([patch, version]).encode())
    for file in (HERE / "converters.py", case / "config.json", case / "model.safetensors"):
        digest.update(file.read_bytes())
    stamp = out / "stamp"
    if stamp.exists() and stamp.read_text() == digest.hexdigest():
        return

    import converters  # takes seconds, so a run that converts nothing goes without

    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    config = merged(json.loads((case / "config.json").read_text()), patch.get("model", {}))
    if "model" in patch or "values" in patch:
        (out / "changed").mkdir()
        (out / "changed/config.json").write_text(json.dumps(config))
        converters.save_changed(case, out / "changed", patch)
    config = merged(config, patch.get("config", {})) | dict.fromkeys(patch.get("nulls", []))
    if "wrapper" in patch:
        config = patch["wrapper"] | {"text_config": config}
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if container == "gguf":
                record = converters.to_gguf(case, out, config, patch, llama_cpp, version)
            else:
                record = converters.to_mlx(case, out, config, patch)
        (out / "record.json").write_text(as_text(record))
    except (Exception, SystemExit) as error:  # noqa: BLE001 (the tools raise anything)
        summary = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        (out / "error.txt").write_text(f"{summary}\n\n{traceback.format_exc()}")
    stamp.write_text(digest.hexdigest())


def flatten(programs: Path, folder: Path) -> None:
    """Lays the programs side by side, so that hipc takes them, their parents and their libraries before its built-in ones."""
    shutil.copytree(programs / "steps", folder / "steps")
    for file in programs.glob("*/*.ron"):
        if file.parent.name != "steps":
            shutil.copy(file, folder)


def run(options: argparse.Namespace, names: list[str], scratch: Path) -> Counter[str]:
    hipc = [options.hipc, "logits"]
    if options.programs:
        flatten(options.programs, scratch / "programs")
        hipc += ["--programs", str(scratch / "programs")]
    verdicts: Counter[str] = Counter()
    for container in [options.container] if options.container else CONTAINERS:
        for name in names:
            if options.recorded and not (SPELT / container / f"{name}.json").exists():
                continue
            patch = patch_of(name, container)
            source = patch.get("from", name)
            case = (HERE if "/" in source else options.cases) / source
            if not case.is_dir():  # a case of the other container
                continue
            converted = (options.work or scratch) / container / name
            convert(case, patch, container, converted, options.llama_cpp.resolve())
            if (converted / "error.txt").exists():
                verdict, summary = "unconverted", (converted / "error.txt").read_text().partition("\n")[0]
            else:
                try:
                    verdict, summary = "ok", check(hipc, case, converted, container, patch)
                except Failure as failure:
                    verdict, summary = "FAILED", str(failure)
                    if "unknown model type" in summary and not (SPELT / container / f"{name}.json").exists():
                        verdict, summary = "unsupported", "no program takes the model type"
            if verdict == "ok" and options.write:
                (SPELT / container).mkdir(parents=True, exist_ok=True)
                shutil.copy(converted / "record.json", SPELT / container / f"{name}.json")
            print(f"{verdict:11} {container} {name}: {summary}", flush=True)
            verdicts[verdict] += 1
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hipc", help="path of the binary")
    parser.add_argument("cases", type=Path, metavar="ZOO_DIR", help="a folder of cases")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="DIR", help="llama.cpp's source tree")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="cases, or model types with all their variants")
    parser.add_argument("--container", choices=CONTAINERS, help="default: both")
    parser.add_argument("--programs", type=Path, metavar="DIR", help="a source tree's programs/, to test in place of the built-in ones")
    parser.add_argument("--recorded", action="store_true", help="only the cases that have a record, each of which must then pass")
    parser.add_argument("--write", action="store_true", help="record the spelling of each case that passes")
    parser.add_argument("--work", type=Path, metavar="DIR", help="keeps the conversions between runs")
    options = parser.parse_args()
    names = {file.parent.name for file in options.cases.glob("*/golden.safetensors")}
    names |= {file.stem for file in SPELT.glob("patches/*.json")}
    chosen: set[str] = set()
    for glob in options.only:
        matches = {name for name in names if fnmatch(name, glob) or fnmatch(name.partition(".")[0], glob)}
        if not matches:
            parser.error(f"no case in {options.cases} matches {glob}")
        chosen |= matches
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = run(options, sorted(chosen), Path(scratch))
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    return 1 if verdicts["FAILED"] or (options.recorded and set(verdicts) != {"ok"}) else 0


if __name__ == "__main__":
    sys.exit(main())
