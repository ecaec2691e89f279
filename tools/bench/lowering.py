#!/usr/bin/env -S python3 -B
"""Times the lowering of each model type at its full size, and counts the launches of its one-row GPU tape. It needs no GPU.

The types are those of programs/cases/seeded, and the configs are the defaults of their classes, so it needs transformers.
A time is that of a whole `hipc tape --hash`, which also parses and expands the program. It exits with 1 if any type is refused.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path

from transformers import CONFIG_MAPPING, logging

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "programs/cases/seeded"
# What some classes need beside their defaults in order to make a model.
NEEDED = json.loads((ROOT / "tools/tests/configs/needed_keys.json").read_text())
CPU, GPU = "cpu", "sm_90"


def run(hipc: Path, command: str, config: Path, *flags: str) -> str:
    return subprocess.run([hipc, command, "auto", config, *flags], capture_output=True, text=True, check=True).stdout


def tape(hipc: Path, config: Path, target: str, *flags: str) -> str:
    return run(hipc, "tape", config, "--random", "bf16", "--target", target, *flags)


def seconds(hipc: Path, config: Path, target: str) -> float:
    start = time.perf_counter()
    tape(hipc, config, target, "--hash")
    return time.perf_counter() - start


def measure(hipc: Path, config: Path) -> str:
    """The launches outside the layers count towards the mean, as they are few."""
    times = "".join(f"{seconds(hipc, config, target):9.2f}" for target in (CPU, GPU))
    layers = json.loads(run(hipc, "check", config, "--json"))["layers"]
    launches = int(re.findall(r"(\d+) launches", tape(hipc, config, GPU))[0])
    # A program that repeats its steps with no `Layers` has none.
    return f"{times}{layers:8}{launches:10}{launches / max(layers, 1):11.1f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hipc", type=Path, help="the binary")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="model types")
    args = parser.parse_args()
    known = {json.loads(case.read_text())["config"]["model_type"] for case in CASES.glob("*.json")}
    chosen = sorted(name for name in known if any(fnmatch(name, glob) for glob in args.only))
    if not chosen:
        parser.error("no model type matches")

    logging.set_verbosity_error()
    print(f"{'model type':24}{CPU + ' s':>9}{GPU + ' s':>9}{'layers':>8}{'launches':>10}{'per layer':>11}")
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "config.json"
        for model_type in chosen:
            CONFIG_MAPPING[model_type](**NEEDED.get(model_type, {})).to_json_file(config)
            try:
                row = measure(args.hipc.resolve(), config)
            except subprocess.CalledProcessError as refusal:
                row = " ".join(refusal.stderr.split())[:110]
                status = 1
            print(f"{model_type:24}{row}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
