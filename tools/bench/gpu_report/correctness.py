"""The report's checks that the GPU gives right results."""

import shutil
import sys
from functools import partial
from pathlib import Path

from .models import Row
from .runner import Failed, Runner

TOWERS = Path(__file__).resolve().parents[2] / "tests" / "fixtures" / "towers"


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


def check_a_tower(runner: Runner, *wrapper: str) -> str:
    """Its self-check has crashed on a card that other processes were using, for no known cause."""
    runner.forget_verdicts()
    runner.run(*wrapper, runner.args.hipc, "embed", TOWERS / "qwen35", "--image", TOWERS / "wide.png", "--device", "cuda")
    return "passed"


def correctness(runner: Runner, rows: list[Row]) -> None:
    args = runner.args
    runner.write("\n## Correctness\n")
    has_sanitizer = args.device == "cuda" and shutil.which("compute-sanitizer")
    # These come first, since they remove the verdicts of all before them.
    if args.device == "cuda":
        runner.step("self-check of a tower", partial(check_a_tower, runner))
    if has_sanitizer:
        runner.step("memcheck of a tower's self-check", partial(check_a_tower, runner, "compute-sanitizer", "--error-exitcode=1"))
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
    if has_sanitizer:
        for model in small:
            runner.step(f"memcheck of {Path(model[1]).name}", partial(sanitize, runner, "memcheck", model))
        for model in small[:1]:
            runner.step(f"racecheck of {Path(model[1]).name}", partial(sanitize, runner, "racecheck", model))
    else:
        runner.write("- compute-sanitizer: not run, since it is absent or the device is not a GPU")
