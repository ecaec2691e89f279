#!/usr/bin/env -S python3 -B
"""Compares `hipc quantize` with llama.cpp's quantizer on one model, and prints rows of a Markdown table.

hipc calibrates on a text that the model writes, and `llama-quantize` gets an importance matrix of that same text. Both files are
then scored on another text, by their mean KL divergence from the unquantized model. Needs `pip install llama-cpp-python numpy
safetensors`, with which hipc's file is also scored under llama.cpp's own executor.

    tools/bench/quantize.py hipc llama-quantize HuggingFaceTB/SmolLM2-135M-Instruct GPL-3 work/ --cases Q4_0 Q4_K_M size

A case is a type for every matrix but the embedding, which is Q8_0; or a preset; or `size`, which gives `--size` the bytes of
llama.cpp's Q4_K_M. What is in the work folder already is used again, so give each model and each build a folder of its own. A second
run with another text only scores.
"""

import argparse
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from accuracy import load_peer, mean_kl
from safetensors.numpy import load_file

WINDOW = 512
SIZED_PRESET = "Q4_K_M"
HEADER = """| Case | MB | llama.cpp's MB | KL | llama.cpp's KL | Ratio | KL under llama.cpp | Minutes |
|---|--:|--:|--:|--:|--:|--:|--:|"""


def is_preset(case: str) -> bool:
    return case.endswith(("_S", "_M", "_L"))


@dataclass
class Bench:
    """The files of one model, each made when it is first needed."""

    args: argparse.Namespace

    def hipc(self, command: str, weights: object, *flags: object) -> dict[str, Any]:
        words = [self.args.hipc, command, "auto", weights, *flags, "--threads", self.args.threads, "--json"]
        report: dict[str, Any] = json.loads(subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, check=True).stdout)
        return report

    def path(self, name: str) -> Path:
        return Path(self.args.work) / name

    def ours(self, case: str, *target: object) -> tuple[Path, float]:
        """The file, and the minutes that it took. Every case writes the same text, since the seed is the same."""
        file, report = self.path(f"hipc-{case}.gguf"), self.path(f"hipc-{case}.json")
        if not report.exists():
            calibration = ["--calibration-tokens", self.args.calibration_tokens, "--save-text", self.path("calibration.txt")]
            report.write_text(json.dumps(self.hipc("quantize", self.args.model, *target, *calibration, "--out", file)))
        return file, json.loads(report.read_text())["seconds"] / 60

    def theirs(self, case: str) -> Path:
        source, importance, file = self.path("BF16.gguf"), self.path("imatrix.gguf"), self.path(f"peer-{case}.gguf")
        if not source.exists():
            self.hipc("quantize", self.args.model, "--type", "BF16", "--out", source)
        if not importance.exists():
            self.hipc("calibrate", source, "-f", self.path("calibration.txt"), "--rows", WINDOW, "--imatrix", importance)
        if not file.exists():
            pure = [] if is_preset(case) else ["--pure", "--token-embedding-type", "q8_0"]
            words = [self.args.llama_quantize, "--imatrix", importance, *pure, source, file, case, self.args.threads]
            subprocess.run(list(map(str, words)), capture_output=True, check=True)
        return file

    def evaluate(self, weights: object, *flags: object) -> dict[str, Any]:
        windows = ["--window", WINDOW, "--windows", self.args.windows, "--rows", WINDOW]
        return self.hipc("eval", weights, "-f", self.args.text, *windows, "--device", "cpu", *flags)

    def expected(self) -> Path:
        logits = self.path(f"logits-{Path(self.args.text).name}.safetensors")
        if not logits.exists():
            self.evaluate(self.args.model, "--save-logits", logits)
        return logits

    def divergence(self, file: Path) -> float:
        return float(self.evaluate(file, "--against", self.expected())["kl_mean"]["value"])

    def divergence_under_peer(self, file: Path) -> float:
        """A window's last position has no next token, so `hipc eval` does not score it."""
        saved = load_file(self.expected())
        peer = load_peer(file, WINDOW, self.args.threads)
        divergences, counts = [], []
        for start in range(0, len(saved["tokens"]), WINDOW):
            scored = slice(start, min(start + WINDOW, len(saved["tokens"])) - 1)
            tokens = saved["tokens"][scored].tolist()
            peer.reset()
            peer.eval(tokens)
            divergences.append(mean_kl(saved["logits"][scored], np.array(peer.scores[: len(tokens)])))
            counts.append(len(tokens))
        peer.close()
        return float(np.average(divergences, weights=counts))

    def row(self, case: str) -> str:
        if case == "size":
            if not self.path("calibration.txt").exists():
                self.ours(SIZED_PRESET, "--type", SIZED_PRESET)
            theirs = self.theirs(SIZED_PRESET)
            ours, minutes = self.ours(case, "--size", f"{theirs.stat().st_size}B")
        else:
            ours, minutes = self.ours(case, "--type", case, *([] if is_preset(case) else ["--embedding-type", "Q8_0"]))
            theirs = self.theirs(case)
        sizes = " | ".join(f"{file.stat().st_size / 1e6:.1f}" for file in (ours, theirs))
        own, other = self.divergence(ours), self.divergence(theirs)
        under_peer = self.divergence_under_peer(ours)
        return f"| {case} | {sizes} | {own:.4f} | {other:.4f} | {own / other:.2f} | {under_peer:.4f} | {minutes:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hipc", help="the binary")
    parser.add_argument("llama_quantize", help="llama.cpp's quantizer")
    parser.add_argument("model", help="a checkpoint of floats")
    parser.add_argument("text", help="the text to score")
    parser.add_argument("work", type=Path, help="a folder for the files")
    parser.add_argument("--cases", nargs="+", default=["Q4_0", "IQ4_NL", "size"])
    parser.add_argument("--calibration-tokens", type=int, default=16384, metavar="N")
    parser.add_argument("--windows", type=int, default=8, metavar="N", help=f"of {WINDOW} tokens, to score")
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    print(HEADER)
    for case in args.cases:
        print(Bench(args).row(case), flush=True)


if __name__ == "__main__":
    main()
