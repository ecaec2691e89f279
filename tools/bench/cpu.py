#!/usr/bin/env python3
"""Time hipc against llama.cpp on the CPU, and print the table of docs/performance.md.

The two programs alternate, on the same file with the same threads. A speed is the median of its runs, and a ratio the
quotient of two speeds. Progress goes to stderr.

    cpu.py path/to/llama-bench models/ --rows q4_0 q8_0:5 --repeat 3
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

PROMPT, GENERATE = 512, 64


@dataclass(frozen=True)
class Row:
    title: str
    file: str
    depth: int = 0
    avx2: bool = False


ROWS = {
    "q4_0": Row("SmolLM2-360M Q4_0", "smollm2-360m-q4_0.gguf"),
    "q8_0": Row("SmolLM2-360M Q8_0", "smollm2-360m-q8_0.gguf"),
    "bf16": Row("SmolLM2-360M BF16", "smollm2-360m-bf16.gguf"),
    "q4_k_m": Row("SmolLM2-360M Q4_K_M", "smollm2-360m-q4_k_m.gguf"),
    "q3_k_m": Row("SmolLM2-1.7B Q3_K_M", "smollm2-1.7b-q3_k_m.gguf"),
    "iq3_m": Row("SmolLM2-1.7B IQ3_M", "smollm2-1.7b-iq3_m.gguf"),
    "iq2_m": Row("SmolLM2-1.7B IQ2_M", "smollm2-1.7b-iq2_m.gguf"),
    "avx2": Row("SmolLM2-360M Q4_0, both on AVX2", "smollm2-360m-q4_0.gguf", avx2=True),
    "long": Row("SmolLM2-360M Q4_0 at depth 7,680", "smollm2-360m-q4_0.gguf", depth=7680),
    "e2b": Row("Gemma 4 E2B Q4_0", "gemma4-e2b-q4_0.gguf"),
    "deep": Row("Gemma 4 E2B Q4_0 at depth 4,096", "gemma4-e2b-q4_0.gguf", depth=4096),
    "mixture": Row("Gemma 4 26B-A4B Q4_0, 6 layers", "gemma4-26b-a4b-q4_0.gguf"),
    "hybrid": Row("Qwen3.5-4B Q4_0, 8 layers", "qwen35-4b-q4_0.gguf"),
}


@dataclass(frozen=True)
class Speed:
    """One pair of runs of one phase: tokens a second, and hipc's share of the limit that it measured."""

    ours: float
    theirs: float
    share: float


def output_of(*command: object) -> Any:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"error: cannot run {words[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"error: `{' '.join(words)}` exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout)


def measure(args: argparse.Namespace, row: Row) -> tuple[Speed, Speed]:
    """Decode and prefill."""
    file = args.models / row.file
    sizes = ["--prompt", PROMPT, "--prompt-depth", row.depth, "--generate", GENERATE, "--depth", row.depth, "--repeat", 1]
    device = ["--device", "cpu", "--threads", args.threads, *(["--isa", "avx2"] if row.avx2 else [])]
    ours = output_of(args.hipc, "bench", "auto", file, "--json", *sizes, *device)
    peer = args.avx2_llama_bench if row.avx2 else args.llama_bench
    tests = output_of(peer, "-m", file, "-ngl", 0, "-t", args.threads, "-p", PROMPT, "-n", GENERATE, "-d", row.depth, "-r", 1, "-o", "json")
    theirs = {"decode" if test["n_gen"] else "prefill": test["avg_ts"] for test in tests}
    print(f"{row.title}: hipc {json.dumps(ours)}, llama.cpp {json.dumps(theirs)}", file=sys.stderr)
    return (
        Speed(ours["decode_tok_s"], theirs["decode"], ours["total_bandwidth_share"]),
        Speed(ours["prefill_tok_s"], theirs["prefill"], ours["prefill_total_ops_share"]),
    )


def cells(runs: list[Speed]) -> str:
    ours = median(run.ours for run in runs)
    theirs = median(run.theirs for run in runs)
    share = median(run.share for run in runs)
    return f"{ours:.1f} | {theirs:.1f} | **{ours / theirs:.2f}** | {share:.0%}"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"`{text}` is not a positive whole number")
    return int(text)


def choice(text: str) -> tuple[Row, int | None]:
    name, _, repeat = text.partition(":")
    if name not in ROWS:
        raise argparse.ArgumentTypeError(f"no row is called `{name}`; there are {', '.join(ROWS)}")
    return ROWS[name], positive(repeat) if repeat else None


def main() -> None:
    listing = "rows and their files:\n" + "\n".join(f"  {name:8} {row.file:26} {row.title}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench", type=Path, help="llama-bench, built for this processor")
    parser.add_argument("models", type=Path, help="the folder that has the rows' files")
    parser.add_argument("--avx2-llama-bench", type=Path, metavar="PATH", help="a build without AVX-512, for the row avx2")
    parser.add_argument("--hipc", default="hipc", metavar="PATH")
    parser.add_argument("--rows", nargs="+", type=choice, metavar="ROW[:N]", help="rows, each with N pairs of runs (default: all)")
    parser.add_argument("--repeat", type=positive, default=3, metavar="N", help="pairs of runs for a row with no N (default: 3)")
    parser.add_argument("--threads", type=positive, default=2, metavar="N", help="default: 2")
    args = parser.parse_args()

    chosen = args.rows or [(row, None) for row in ROWS.values() if args.avx2_llama_bench or not row.avx2]
    if any(row.avx2 for row, _ in chosen) and not args.avx2_llama_bench:
        parser.error("the row avx2 needs --avx2-llama-bench")
    if missing := sorted({row.file for row, _ in chosen if not (args.models / row.file).is_file()}):
        sys.exit(f"error: {args.models} lacks {', '.join(missing)}; --rows picks fewer rows")

    print("| Model | Decode | llama.cpp | Ratio | Of bandwidth | Prefill | llama.cpp | Ratio | Of peak | Pairs |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    for row, repeat in chosen:
        pairs = [measure(args, row) for _ in range(repeat or args.repeat)]
        print(f"| {row.title} | {cells([pair[0] for pair in pairs])} | {cells([pair[1] for pair in pairs])} | {len(pairs)} |", flush=True)


if __name__ == "__main__":
    main()
