#!/usr/bin/env python3
"""Checks and measures a hipc binary on a GPU, and writes one report in Markdown.

Correctness comes first. What the time limit cuts off is listed as not run. With --compile it needs NVRTC and no GPU, and
reports launches, registers, shared memory and spills. It exits with 1 if any check fails, or a kernel spills that
KNOWN_SPILLS does not have.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TARGETS = ("sm_80", "sm_90", "sm_120")
ROW_COUNTS = [1 << power for power in range(12)]
# A tape gives logits for this many of its rows, or for all.
LOGIT_BUCKETS = (1, 16, 128)
SAMPLING = ("--temp", 1, "--top-k", 64, "--top-p", 0.95)
Json = dict[str, Any]


@dataclass(frozen=True)
class Row:
    geometry: str
    format: str

    def __str__(self) -> str:
        return f"{Path(self.geometry).stem}, {self.format}"

    def model(self) -> list[str]:
        return ["auto", str(HERE / "geometries" / self.geometry), "--random", self.format]


ROWS = [
    Row("gemma4-e4b.json", "q4_0"),
    Row("gemma4-e4b.json", "bf16"),
    Row("gemma4-12b.json", "q4_0"),
    Row("gemma4-12b.json", "bf16"),
    Row("gemma4-26b-a4b.json", "q4_0"),
    Row("gemma4-26b-a4b.json", "nvfp4"),
    Row("qwen35-27b.json", "q4_k"),
    Row("qwen35-35b-a3b.json", "q4_k"),
]


@dataclass(frozen=True)
class Spill:
    """A kernel that is known to spill registers, and the most that NVRTC 13.0 spills in it."""

    kernel: str
    format: str
    rows: range
    most_bytes: int
    targets: tuple[str, ...] = ()

    def excuses(self, kernel: Json, row: Row, target: str, count: int) -> bool:
        is_this = (kernel["kernel"], row.format) == (self.kernel, self.format) and count in self.rows
        return is_this and (not self.targets or target in self.targets) and kernel["spilled_bytes"] <= self.most_bytes


# Each is a fault to mend. Nothing may be added.
KNOWN_SPILLS = [
    Spill("delta", "q4_k", range(17, 8193), 400),
    Spill("experts", "q4_k", range(17, 8193), 16),
    Spill("matmul", "q4_k", range(17, 8193), 32),
    Spill("matmul", "q4_k", range(9, 17), 4, targets=("sm_80",)),
]


@dataclass(frozen=True)
class Sizes:
    prompt: int = 4096
    generate: int = 128
    depth: int = 512
    deep: int = 32768
    longest: int = 40000
    turn: int = 32
    sequences: tuple[int, ...] = (16, 17, 32, 64)


REHEARSAL = Sizes(prompt=4, generate=2, depth=2, deep=4, longest=4, turn=2, sequences=(2, 3))


class Failed(Exception):
    pass


class Runner:
    """Runs commands until a deadline, and gathers the report."""

    def __init__(self, args: argparse.Namespace, cache: str) -> None:
        self.args, self.deadline, self.failures = args, time.monotonic() + 60 * args.minutes, 0
        self.sizes = REHEARSAL if args.rehearse else Sizes()
        self.environment = {**os.environ, "XDG_CACHE_HOME": cache}
        self.lines: list[str] = []
        self.cut_off = 0

    def run(self, *words: object) -> str:
        left, command = self.deadline - time.monotonic(), [str(word) for word in words]
        if left <= 0:
            raise subprocess.TimeoutExpired(command, 0)
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=self.environment, start_new_session=True) as process:
            try:
                out, errors = process.communicate(timeout=min(left, 60 * self.args.minutes / 4))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                if time.monotonic() < self.deadline:
                    raise Failed(f"it hangs, or takes over a quarter of the time: {' '.join(command)}") from None
                raise
        if process.returncode != 0:
            raise Failed(f"exit {process.returncode}: {' '.join(command)}\n{(out + errors)[-3000:]}")
        # It gives right results by leaving something out, and that is a finding here.
        if "self-check" in errors:
            raise Failed(f"{' '.join(command)}\n{errors[-3000:]}")
        return out

    def hipc(self, *words: object) -> str:
        return self.run(self.args.hipc, *words, "--device", self.args.device)

    def json(self, *words: object) -> Json:
        found: Json = json.loads(self.hipc(*words, "--json"))
        return found

    def write(self, text: str) -> None:
        """The file is whole after every line, so a run that is cut off loses nothing."""
        self.lines.append(text)
        self.args.out.write_text("\n".join(self.lines) + "\n")
        print(text, flush=True)

    def step(self, name: str, work: Callable[[], str]) -> None:
        try:
            self.write(f"- {name}: {work()}")
        except subprocess.TimeoutExpired:
            self.cut_off += 1
            self.write(f"- {name}: not run, for lack of time")
        except (Failed, OSError) as failure:
            self.failures += 1
            self.write(f"- {name}: **failed**{block(str(failure))}")


def block(text: str) -> str:
    return "\n\n" + "".join(f"      {line}\n" for line in text.splitlines())


def diff(runner: Runner, model: list[str], against: str) -> str:
    length = 8 if runner.args.rehearse else 200
    return runner.hipc("diff", *model, "--against", against, "-n", length).splitlines()[0]


def same_replies(runner: Runner, model: list[str]) -> str:
    """Only generation runs several forwards as one graph."""
    run = ["run", *model, "--tokens", "5,9,7", "-n", 10 if runner.args.rehearse else 100, "--temp", 0.8, "--seed", 1]
    ways: list[list[str]] = [["--no-graph"], [], ["--draft", model[1], "--draft-quantize", "q4_0", "--draft-len", "3"], ["--draft", "ngram"]]
    replies = [runner.json(*run, *way)["tokens"] for way in ways]
    if any(reply != replies[0] for reply in replies):
        raise Failed("\n".join(f"{way}: {reply}" for way, reply in zip(ways, replies, strict=True)))
    return "the same"


def self_check(runner: Runner, model: list[str]) -> str:
    prompt = ",".join(["5"] * (4 if runner.args.rehearse else 40))
    found = runner.json("run", *model, "--tokens", prompt, "-n", 1)
    return f"passed; it took {found['timings']['load_s']:.1f} s with loading and compiling"


def sanitize(runner: Runner, tool: str, model: list[str]) -> str:
    run = [runner.args.hipc, "run", *model, "--tokens", ",".join(["5"] * 40), "-n", 12, "--draft", "ngram", "--device", runner.args.device]
    runner.run("compute-sanitizer", "--tool", tool, "--error-exitcode", 1, *run, "--no-self-check")
    return "clean"


def correctness(runner: Runner, rows: list[Row]) -> None:
    args = runner.args
    runner.write("\n## Correctness\n")
    if args.conformance:
        check = partial(runner.run, sys.executable, args.conformance, args.hipc, "--device", args.device, "--quick")
        runner.step("conformance", lambda: check().splitlines()[-1])
    small = [["auto", str(folder)] for folder in args.checkpoints]
    full_size = [["auto", str(args.gguf)]] if args.gguf else []
    for model in small + full_size if args.device == "cuda" else []:
        runner.step(f"self-check of {Path(model[1]).name}", partial(self_check, runner, model))
    for model in small:
        for against in ("reference", "direct", "serial"):
            runner.step(f"{Path(model[1]).name} against {against}", partial(diff, runner, model, against))
    for model in small[:1]:
        runner.step("replies with graphs, without, and with drafts", partial(same_replies, runner, model))
        for flags in (["--kv", "q8"], ["--gpu-layers", "2"]):
            runner.step(f"{' '.join(flags)} against reference", partial(diff, runner, model + flags, "reference"))
    # A race may need launches of full size.
    runner.step(f"{rows[0]} against serial", partial(diff, runner, rows[0].model(), "serial"))
    if shutil.which("compute-sanitizer") and args.device == "cuda":
        for model in small:
            runner.step(f"memcheck of {Path(model[1]).name}", partial(sanitize, runner, "memcheck", model))
        for model in small[:1]:
            runner.step(f"racecheck of {Path(model[1]).name}", partial(sanitize, runner, "racecheck", model))
    else:
        runner.write("- compute-sanitizer: not run, since it is absent or the device is not a GPU")


def bench(runner: Runner, row: Row, *more: object) -> Json:
    return runner.json("bench", *row.model(), "--generate", runner.sizes.generate, "--depth", runner.sizes.depth, *more)


def speed(runner: Runner, row: Row) -> str:
    found = bench(runner, row, "--prompt", runner.sizes.prompt, "--verify", 8)
    share = f"{found['bandwidth_share']:.0%} of {found['bandwidth_bytes_s'] / 1e12:.2f} TB/s" if found["bandwidth_share"] else found["device"]
    return f"decode {found['decode_tok_s']:.0f} tok/s ({share}), prefill {found['prefill_tok_s']:.0f} tok/s, 8 rows cost {found['verify_cost']:.2f} times one"


def decode(runner: Runner, row: Row, *more: object) -> float:
    return float(bench(runner, row, "--prompt", 0, "--repeat", 1, *more)["decode_tok_s"])


def batching(runner: Runner, row: Row, rates: dict[int, float], count: int) -> str:
    """`rates` has the tokens a second of each count so far. A batch's time against the last count's shows a cliff."""
    rate = decode(runner, row, "--sequences", count)
    text = f"{rate:.0f} tok/s, {1e3 * count / rate:.2f} ms a batch"
    if rates:
        fewer = max(rates)
        text += f", {count / rate / (fewer / rates[fewer]):.2f} times a batch of {fewer}"
    rates[count] = rate
    return text


def sampling(runner: Runner, row: Row) -> str:
    greedy, sampled = decode(runner, row), decode(runner, row, *SAMPLING)
    return f"{sampled:.0f} tok/s, against {greedy:.0f} greedy"


def deep_turn(runner: Runner, row: Row) -> str:
    sizes = runner.sizes
    found = runner.json("bench", *row.model(), "--prompt", sizes.turn, "--prompt-depth", sizes.deep, "--generate", 0, "--repeat", 1)
    return f"{1e3 * sizes.turn / found['prefill_tok_s']:.1f} ms"


def deep_attention(runner: Runner, row: Row) -> str:
    found = runner.json("profile", *row.model(), "--depth", runner.sizes.deep)
    attention = [launch for launch in found["launches"] if launch["kernel"] == "attend"]
    rate = sum(launch["bytes"] for launch in attention) / sum(launch["seconds"] for launch in attention)
    return f"{rate / found['bandwidth_bytes_s']:.0%} of bandwidth"


def long_prompt(runner: Runner, row: Row) -> str:
    found = runner.json("bench", *row.model(), "--prompt", runner.sizes.longest, "--generate", 0, "--repeat", 1)
    return f"{found['prefill_tok_s']:.0f} tok/s"


def starting(runner: Runner, row: Row) -> str:
    """Random weights are made where a file would be read, so the load is given apart."""
    kept, times = runner.environment, []
    with tempfile.TemporaryDirectory() as empty:
        runner.environment = {**kept, "XDG_CACHE_HOME": empty}
        try:
            for _ in range(2):
                started = time.monotonic()
                found = runner.json("bench", *row.model(), "--prompt", min(32, runner.sizes.prompt), "--generate", 1, "--repeat", 1)
                times.append(time.monotonic() - started)
        finally:
            runner.environment = kept
    return f"{times[1]:.1f} s with warm caches, {found['load_s']:.1f} s of it loading; compiling from cold adds {times[0] - times[1]:.1f} s"


def profile(runner: Runner, row: Row) -> str:
    return block(runner.hipc("profile", *row.model(), "--depth", runner.sizes.depth, "--top", 8, *SAMPLING))


def peer(runner: Runner) -> str:
    sizes, gguf = runner.sizes, runner.args.gguf
    ours = runner.json("bench", "auto", gguf, "--prompt", sizes.prompt, "--generate", sizes.generate, "--depth", sizes.depth)
    tests = (["-p", sizes.prompt, "-n", 0], ["-p", 0, "-n", sizes.generate, "-d", sizes.depth])
    prefill, decode = (json.loads(runner.run(runner.args.llama_bench, "-m", gguf, "-o", "json", *test))[0]["avg_ts"] for test in tests)
    return f"decode {ours['decode_tok_s']:.0f} against {decode:.0f} tok/s, prefill {ours['prefill_tok_s']:.0f} against {prefill:.0f} tok/s"


def measure(runner: Runner, rows: list[Row]) -> None:
    sizes, dense = runner.sizes, rows[min(2, len(rows) - 1)]
    runner.write(f"\n## Speed\n\nRandom weights; `--prompt {sizes.prompt} --generate {sizes.generate} --depth {sizes.depth}`.\n")
    for row in rows:
        runner.step(str(row), partial(speed, runner, row))
    rates: dict[int, float] = {}
    for count in (1, *sizes.sequences):
        runner.step(f"{count} sequence(s) of {dense}", partial(batching, runner, dense, rates, count))
    runner.step(f"`{' '.join(map(str, SAMPLING))}` on {rows[0]}", partial(sampling, runner, rows[0]))
    runner.step(f"a turn of {sizes.turn} tokens at depth {sizes.deep} of {rows[0]}", partial(deep_turn, runner, rows[0]))
    runner.step(f"attention at depth {sizes.deep} of {rows[0]}", partial(deep_attention, runner, rows[0]))
    runner.step(f"a prompt of {sizes.longest} tokens on {rows[0]}", partial(long_prompt, runner, rows[0]))
    runner.step(f"first tokens of {dense}", partial(starting, runner, dense))
    if runner.args.llama_bench:
        runner.step(f"{runner.args.gguf.name} against llama.cpp", partial(peer, runner))
    runner.write("\n## Profiles of one decode batch\n")
    for row in rows:
        runner.step(str(row), partial(profile, runner, row))


def resources(runner: Runner, row: Row, target: str, count: int, logit_rows: int) -> str:
    tape = ["tape", *row.model(), "--target", target, "--rows", count, "--logit-rows", logit_rows]
    # A model's tapes share most of their kernels.
    found = json.loads(runner.run(runner.args.hipc, *tape, "--compile", "--cached", "--json"))
    most = {key: max(kernel[key] for kernel in found["kernels"]) for key in ("registers", "shared_bytes", "spilled_bytes")}
    text = f"{found['launches']} launches; at most {most['registers']} registers, {most['shared_bytes']} bytes shared, {most['spilled_bytes']} spilled"
    spilling = [kernel for kernel in found["kernels"] if kernel["spilled_bytes"]]
    unknown = [kernel for kernel in spilling if not any(spill.excuses(kernel, row, target, count) for spill in KNOWN_SPILLS)]
    if unknown:
        spills = [f"`{kernel['kernel']}` spills {kernel['spilled_bytes']} bytes" for kernel in unknown]
        raise Failed("\n".join([text, *spills, "The known spills are those of NVRTC 13.0."]))
    return text + (", as is known" if spilling else "")


def compile_tapes(runner: Runner, rows: list[Row], targets: Sequence[str], counts: Sequence[int]) -> None:
    runner.write("\n## Compiled kernels\n")
    for count, row, target in itertools.product(counts, rows, targets):
        for logit_rows in sorted({min(bucket, count) for bucket in (*LOGIT_BUCKETS, count)}):
            name = f"{row}, {target}, rows: {count}, with logits: {logit_rows}"
            runner.step(name, partial(resources, runner, row, target, count, logit_rows))


def machine(runner: Runner, targets: list[str]) -> str:
    """Adds the GPU's own target, if there is one, to `targets`."""
    report = runner.run(runner.args.hipc, "doctor")
    targets.extend(re.findall(r"\((sm_\d+)\)", report))
    return block(report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hipc", type=Path, help="the binary")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=10)
    fixtures = [HERE.parent / "tests" / "fixtures" / name for name in ("gemma4-e", "gemma4-moe", "qwen35", "qwen4", "mlx-gemma4-e-4bit")]
    parser.add_argument("--checkpoints", type=Path, nargs="+", default=fixtures, help="small ones; the first has floating-point weights")
    parser.add_argument("--conformance", type=Path, metavar="SCRIPT", help="a conformance suite's check.py")
    parser.add_argument("--llama-bench", type=Path, help="a CUDA build, to run on --gguf")
    parser.add_argument("--gguf", type=Path, help="a full-size model, which gets the self-check too")
    parser.add_argument("--compile", type=int, nargs="*", metavar="ROWS", help="only compile the tapes of these row counts, or of all")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose name has this")
    parser.add_argument("--rehearse", type=Path, metavar="CONFIG", help="run every step at tiny sizes, with this tiny geometry")
    parser.add_argument("--device", choices=["cuda", "emulated"], help="default: cuda, or emulated with --rehearse")
    args = parser.parse_args()
    args.hipc = args.hipc.resolve()
    args.device = args.device or ("emulated" if args.rehearse else "cuda")
    only_compiles = args.compile is not None
    rows = [Row(str(args.rehearse.resolve()), "q4_0")] if args.rehearse else [row for row in ROWS if args.only in str(row)]
    if not rows or (args.llama_bench and not args.gguf):
        parser.error("--only must match a row, and --llama-bench needs --gguf")
    if not only_compiles and not all(path.exists() for path in args.checkpoints):
        parser.error("a checkpoint is absent: outside a clone, give --checkpoints")
    with tempfile.TemporaryDirectory() as cache:
        runner = Runner(args, cache)
        runner.write("# hipc on a GPU\n")
        own_targets: list[str] = []
        runner.step("machine", partial(machine, runner, own_targets))
        if only_compiles:
            compile_tapes(runner, rows, args.targets, args.compile or ROW_COUNTS)
        else:
            correctness(runner, rows)
            measure(runner, rows)
            # The known spills are those of the published geometries, so a rehearsal compiles one of them too.
            compile_tapes(runner, ROWS[:1] if args.rehearse else rows, own_targets, [1] if args.rehearse else ROW_COUNTS)
    # Compiling is all that was asked for, so to skip any of it is no success.
    return 1 if runner.failures or (only_compiles and runner.cut_off) else 0


if __name__ == "__main__":
    sys.exit(main())
