#!/usr/bin/env python3
"""Time hipc's encoders against llama.cpp and ONNX Runtime on the CPU, and print the tables of docs/performance.md.

The programs take turns, with the same threads. A time is the median of its runs. Progress goes to stderr.

    encoders.py sentences MiniLM/ minilm.gguf model.onnx path/to/llama-embedding
    encoders.py image model.gguf mmproj.gguf picture.png path/to/llama-mtmd-cli

`sentences` needs numpy, onnxruntime and tokenizers.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

SENTENCES = 1000
VOCABULARY = (
    "the a of and to in is was for that with on as by at from it are this which an be has had not but they their after "
    "river market engine garden museum teacher winter station village committee journey harbour library mountain festival "
    "opened carried measured followed painted remembered discovered repaired announced borrowed quietly rarely suddenly "
    "northern ancient narrow enormous reliable thermodynamics photosynthesis Reykjavik 1984 3.5"
)
QUESTION = "What is in this picture?"

Timer = Callable[[], float]


def sentences() -> list[str]:
    """Of 4 to 36 words, in no order of length."""
    draw = random.Random(0)
    words = VOCABULARY.split()
    return [" ".join(draw.choices(words, k=draw.randint(4, 36))).capitalize() + "." for _ in range(SENTENCES)]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        sys.exit(f"error: `{' '.join(words)}` exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done


def wall_seconds(*command: object) -> float:
    started = time.perf_counter()
    run(*command)
    return time.perf_counter() - started


def hipc_seconds(args: argparse.Namespace, weights: Path, file: Path) -> float:
    """Tokenizing and embedding."""
    done = run(args.hipc, "embed", weights, "-f", file, "--json", "--device", "cpu", "--threads", args.threads)
    return float(json.loads(done.stdout)["timings"]["embed_s"])


def llama_seconds(args: argparse.Namespace, file: Path, batch: int) -> float:
    """Its forwards alone, as it reports them."""
    sizes = ["-b", batch, "-ub", batch, "-c", batch]
    # Now and then its log lacks that line.
    for _ in range(3):
        done = run(args.llama, "-m", args.gguf, "-f", file, "-ngl", 0, "-t", args.threads, "-tb", args.threads, "--perf", "-lv", 4, *sizes)
        if found := re.search(r"prompt eval time =\s*([\d.]+) ms", done.stderr + done.stdout):
            return float(found[1]) / 1000
    sys.exit(f"error: {args.llama} has not reported its time")


def onnx_timer(args: argparse.Namespace, texts: list[str]) -> Callable[[int], float]:
    """Tokenizing, embedding and pooling. The texts are sorted by their tokens, so that batches have almost no padding."""
    import numpy
    import onnxruntime  # type: ignore[import-not-found]
    from tokenizers import Tokenizer  # type: ignore[import-not-found]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    session = onnxruntime.InferenceSession(args.onnx, options, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    tokenizer.no_padding()

    def seconds(batch: int) -> float:
        started = time.perf_counter()
        inputs = sorted((encoding.ids for encoding in tokenizer.encode_batch(texts)), key=len)
        for first in range(0, len(inputs), batch):
            some = inputs[first : first + batch]
            ids = numpy.array([tokens + [0] * (len(some[-1]) - len(tokens)) for tokens in some])
            mask = (ids > 0).astype(numpy.int64)
            rows = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            sums = numpy.einsum("brw,br->bw", rows, mask.astype(numpy.float32))
            sums /= numpy.linalg.norm(sums, axis=1, keepdims=True)
        return time.perf_counter() - started

    return seconds


def compare(timers: dict[str, Timer], repeat: int) -> None:
    """The first is the one that the others are held against."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(repeat):
        for name, timer in timers.items():
            times[name].append(timer())
            print(f"{name}: {times[name][-1]:.3f} s", file=sys.stderr)
    ours = median(next(iter(times.values())))
    print("| Program | Seconds | Against the first |\n|---|--:|--:|")
    for name, each in times.items():
        print(f"| {name} | {median(each):.2f} | {median(each) / ours:.2f} |")


def time_sentences(args: argparse.Namespace) -> None:
    texts = sentences()
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as written:
        written.write("\n".join(texts))
        written.flush()
        file = Path(written.name)
        onnx_seconds = onnx_timer(args, texts)
        timers: dict[str, Timer] = {"hipc, safetensors": partial(hipc_seconds, args, args.folder, file)}
        timers["hipc, GGUF"] = partial(hipc_seconds, args, args.gguf, file)
        timers |= {f"llama.cpp, {batch} tokens a batch": partial(llama_seconds, args, file, batch) for batch in (256, 512, 1024)}
        timers |= {f"ONNX Runtime, {batch} texts a batch": partial(onnx_seconds, batch) for batch in (8, 32, 64)}
        compare(timers, args.repeat)


def time_image(args: argparse.Namespace) -> None:
    """From the start of the process to its exit, after one token."""
    both = ["--mmproj", args.mmproj, "--image", args.picture, "-p", QUESTION, "-n", 1, "--temp", 0, "--threads", args.threads]
    ours = partial(wall_seconds, args.hipc, "run", args.gguf, "--device", "cpu", *both)
    theirs = partial(wall_seconds, args.llama, "-m", args.gguf, "-ngl", 0, "--no-warmup", *both)
    compare({"hipc": ours, "llama.cpp": theirs}, args.repeat)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hipc", default="hipc", metavar="PATH")
    parser.add_argument("--repeat", type=int, default=5, metavar="N", help="runs of each program (default: 5)")
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="default: 2")
    kinds = parser.add_subparsers(required=True)
    for name, work, paths in [
        ("sentences", time_sentences, ["folder", "gguf", "onnx", "llama"]),
        ("image", time_image, ["gguf", "mmproj", "picture", "llama"]),
    ]:
        kind = kinds.add_parser(name)
        kind.set_defaults(work=work)
        for path in paths:
            kind.add_argument(path, type=Path)
    args = parser.parse_args()
    args.work(args)


if __name__ == "__main__":
    main()
