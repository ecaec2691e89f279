#!/usr/bin/env python3
"""Checks and measures a hipc binary on a GPU, and writes one report in Markdown.

Correctness comes first. What the time limit cuts off is listed as not run. With --compile it needs NVRTC and no GPU, and
reports launches, registers, shared memory and spills. It exits with 1 if any check fails.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TARGETS = ("sm_80", "sm_90", "sm_120")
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
class Sizes:
    prompt: int = 4096
    generate: int = 128
    depth: int = 512
    deep: int = 32768
    longest: int = 40000


class Failed(Exception):
    pass


class Session:
    """Runs commands until a deadline, and gathers the report."""

    def __init__(self, args: argparse.Namespace, cache: str) -> None:
        self.args, self.deadline, self.failures = args, time.monotonic() + 60 * args.minutes, 0
        self.sizes = Sizes(4, 2, 2, 4, 4) if args.rehearse else Sizes()
        self.environment = {**os.environ, "XDG_CACHE_HOME": cache}
        self.lines: list[str] = []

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
            self.write(f"- {name}: not run, for lack of time")
        except (Failed, OSError) as failure:
            self.failures += 1
            self.write(f"- {name}: **failed**{block(str(failure))}")


def block(text: str) -> str:
    return "\n\n" + "".join(f"      {line}\n" for line in text.splitlines())


def diff(session: Session, model: list[str], against: str) -> str:
    length = 8 if session.args.rehearse else 200
    return session.hipc("diff", *model, "--against", against, "-n", length).splitlines()[0]


def same_replies(session: Session, model: list[str]) -> str:
    """Only generation runs several passes as one graph."""
    run = ["run", *model, "--tokens", "5,9,7", "-n", 10 if session.args.rehearse else 100, "--temp", 0.8, "--seed", 1]
    ways = (["--no-graph"], [], ["--draft", model[1], "--draft-quantize", "q4_0", "--draft-len", "3"], ["--draft", "ngram"])
    replies = [session.json(*run, *way)["tokens"] for way in ways]
    if any(reply != replies[0] for reply in replies):
        raise Failed("\n".join(f"{way}: {reply}" for way, reply in zip(ways, replies, strict=True)))
    return "the same"


def sanitize(session: Session, tool: str, model: list[str]) -> str:
    run = [session.args.hipc, "run", *model, "--tokens", ",".join(["5"] * 40), "-n", 12, "--draft", "ngram", "--device", session.args.device]
    session.run("compute-sanitizer", "--tool", tool, "--error-exitcode", 1, *run)
    return "clean"


def correctness(session: Session, rows: list[Row]) -> None:
    args = session.args
    session.write("\n## Correctness\n")
    if args.conformance:
        check = partial(session.run, sys.executable, args.conformance, args.hipc, "--device", args.device, "--quick")
        session.step("conformance", lambda: check().splitlines()[-1])
    small = [["auto", str(folder)] for folder in args.checkpoints]
    for model in small:
        for against in ("reference", "direct", "serial"):
            session.step(f"{Path(model[1]).name} against {against}", partial(diff, session, model, against))
    for model in small[:1]:
        session.step("replies with graphs, without, and with drafts", partial(same_replies, session, model))
        for flags in (["--kv", "q8"], ["--gpu-layers", "2"]):
            session.step(f"{' '.join(flags)} against reference", partial(diff, session, model + flags, "reference"))
    # A race may need launches of full size.
    session.step(f"{rows[0]} against serial", partial(diff, session, rows[0].model(), "serial"))
    if shutil.which("compute-sanitizer") and args.device == "cuda":
        for model in small:
            session.step(f"memcheck of {Path(model[1]).name}", partial(sanitize, session, "memcheck", model))
        for model in small[:1]:
            session.step(f"racecheck of {Path(model[1]).name}", partial(sanitize, session, "racecheck", model))
    else:
        session.write("- compute-sanitizer: not run, since it is absent or the device is not a GPU")


def bench(session: Session, row: Row, *more: object) -> Json:
    return session.json("bench", *row.model(), "--generate", session.sizes.generate, "--depth", session.sizes.depth, *more)


def speed(session: Session, row: Row) -> str:
    found = bench(session, row, "--prompt", session.sizes.prompt, "--verify", 8)
    share = f"{found['bandwidth_share']:.0%} of {found['bandwidth_bytes_s'] / 1e12:.2f} TB/s" if found["bandwidth_share"] else found["device"]
    return f"decode {found['decode_tok_s']:.0f} tok/s ({share}), prefill {found['prefill_tok_s']:.0f} tok/s, 8 rows cost {found['verify_cost']:.2f} times one"


def batching(session: Session, row: Row) -> str:
    one, many = (bench(session, row, "--prompt", 0, "--repeat", 1, "--sequences", count)["decode_tok_s"] for count in (1, 16))
    return f"{many:.0f} tok/s, {many / one:.1f} times one sequence"


def deep_attention(session: Session, row: Row) -> str:
    found = session.json("profile", *row.model(), "--depth", session.sizes.deep)
    attention = [launch for launch in found["launches"] if launch["kernel"] == "attend"]
    rate = sum(launch["bytes"] for launch in attention) / sum(launch["seconds"] for launch in attention)
    return f"{rate / found['bandwidth_bytes_s']:.0%} of bandwidth"


def long_prompt(session: Session, row: Row) -> str:
    found = session.json("bench", *row.model(), "--prompt", session.sizes.longest, "--generate", 0, "--repeat", 1)
    return f"{found['prefill_tok_s']:.0f} tok/s"


def starting(session: Session, row: Row) -> str:
    """Random weights are made where a file would be read, so the load is given apart."""
    kept, times = session.environment, []
    with tempfile.TemporaryDirectory() as empty:
        session.environment = {**kept, "XDG_CACHE_HOME": empty}
        try:
            for _ in range(2):
                started = time.monotonic()
                found = session.json("bench", *row.model(), "--prompt", min(32, session.sizes.prompt), "--generate", 1, "--repeat", 1)
                times.append(time.monotonic() - started)
        finally:
            session.environment = kept
    return f"{times[1]:.1f} s with warm caches, {found['load_s']:.1f} s of it loading; compiling from cold adds {times[0] - times[1]:.1f} s"


def profile(session: Session, row: Row) -> str:
    return block(session.hipc("profile", *row.model(), "--depth", session.sizes.depth, "--top", 8))


def peer(session: Session) -> str:
    sizes, gguf = session.sizes, session.args.gguf
    ours = session.json("bench", "auto", gguf, "--prompt", sizes.prompt, "--generate", sizes.generate, "--depth", sizes.depth)
    tests = (["-p", sizes.prompt, "-n", 0], ["-p", 0, "-n", sizes.generate, "-d", sizes.depth])
    prefill, decode = (json.loads(session.run(session.args.llama_bench, "-m", gguf, "-o", "json", *test))[0]["avg_ts"] for test in tests)
    return f"decode {ours['decode_tok_s']:.0f} against {decode:.0f} tok/s, prefill {ours['prefill_tok_s']:.0f} against {prefill:.0f} tok/s"


def measure(session: Session, rows: list[Row]) -> None:
    sizes, dense = session.sizes, rows[min(2, len(rows) - 1)]
    session.write(f"\n## Speed\n\nRandom weights; `--prompt {sizes.prompt} --generate {sizes.generate} --depth {sizes.depth}`.\n")
    for row in rows:
        session.step(str(row), partial(speed, session, row))
    session.step(f"16 sequences of {dense}", partial(batching, session, dense))
    session.step(f"attention at depth {sizes.deep} of {rows[0]}", partial(deep_attention, session, rows[0]))
    session.step(f"a prompt of {sizes.longest} tokens on {rows[0]}", partial(long_prompt, session, rows[0]))
    session.step(f"first tokens of {dense}", partial(starting, session, dense))
    if session.args.llama_bench:
        session.step(f"{session.args.gguf.name} against llama.cpp", partial(peer, session))
    session.write("\n## Profiles of one decode step\n")
    for row in rows:
        session.step(str(row), partial(profile, session, row))


def resources(session: Session, row: Row, target: str, count: int) -> str:
    found = json.loads(session.run(session.args.hipc, "tape", *row.model(), "--target", target, "--rows", count, "--compile", "--json"))
    most = {key: max(kernel[key] for kernel in found["kernels"]) for key in ("registers", "shared_bytes", "spilled_bytes")}
    text = f"{found['launches']} launches; at most {most['registers']} registers, {most['shared_bytes']} bytes shared, {most['spilled_bytes']} spilled"
    if most["spilled_bytes"] and count <= 16:
        raise Failed(text)
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hipc", type=Path, help="the binary")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=10)
    fixtures = [HERE.parent / "tests" / "fixtures" / name for name in ("gemma4-e", "gemma4-moe", "qwen35", "qwen4", "mlx-gemma4-e-4bit")]
    parser.add_argument("--checkpoints", type=Path, nargs="+", default=fixtures, help="small ones; the first has floating-point weights")
    parser.add_argument("--conformance", type=Path, metavar="SCRIPT", help="a conformance suite's check.py")
    parser.add_argument("--llama-bench", type=Path, help="a CUDA build, to run on --gguf")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--compile", type=int, nargs="+", metavar="ROWS", help="only compile the tapes of these row counts")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose name has this")
    parser.add_argument("--rehearse", type=Path, metavar="CONFIG", help="run every step on the emulated GPU, with this tiny geometry")
    args = parser.parse_args()
    args.hipc, args.device = args.hipc.resolve(), "emulated" if args.rehearse else "cuda"
    rows = [Row(str(args.rehearse.resolve()), "q4_0")] if args.rehearse else [row for row in ROWS if args.only in str(row)]
    if not rows or bool(args.llama_bench) != bool(args.gguf):
        parser.error("--only must match a row, and --llama-bench goes with --gguf")
    if not args.compile and not all(path.exists() for path in args.checkpoints):
        parser.error("a checkpoint is absent: outside a clone, give --checkpoints")
    with tempfile.TemporaryDirectory() as cache:
        session = Session(args, cache)
        session.write("# hipc on a GPU\n")
        session.step("machine", lambda: block(session.run(args.hipc, "doctor")))
        if args.compile:
            for row, target, count in ((row, target, count) for row in rows for target in args.targets for count in args.compile):
                session.step(f"{row}, {target}, rows: {count}", partial(resources, session, row, target, count))
        else:
            correctness(session, rows)
            measure(session, rows)
    return 1 if session.failures else 0


if __name__ == "__main__":
    sys.exit(main())
