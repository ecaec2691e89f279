#!/usr/bin/env -S python3 -B
"""Checks and measures a hipc binary on a GPU, and writes one report in Markdown.

Correctness comes first. What the time limit cuts off is listed as not run. With --compile it needs NVRTC and no GPU, and
reports launches, registers, shared memory and spills. It exits with 1 if any check fails, or any kernel spills.
"""

import argparse
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

from gpu_report.correctness import correctness
from gpu_report.models import ROWS, Row
from gpu_report.resources import ROW_COUNTS, compile_tapes
from gpu_report.runner import Runner, block
from gpu_report.speed import measure, profiles

HERE = Path(__file__).resolve().parent
TARGETS = ("sm_80", "sm_90", "sm_120")
SECTIONS = ("correctness", "speed", "profiles", "spills")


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
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="those of the report to write")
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
            # Spills matter only at the published geometries, so a rehearsal compiles one of those.
            compiled, counts = (ROWS[:1], [1]) if args.rehearse else (rows, ROW_COUNTS)
            writers = {
                "correctness": partial(correctness, runner, rows),
                "speed": partial(measure, runner, rows),
                "profiles": partial(profiles, runner, rows),
                "spills": partial(compile_tapes, runner, compiled, own_targets, counts),
            }
            for section in args.sections:
                writers[section]()
    # Compiling is all that was asked for, so to skip any of it is no success.
    return 1 if runner.failures or (only_compiles and runner.cut_off) else 0


if __name__ == "__main__":
    sys.exit(main())
