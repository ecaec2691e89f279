#!/usr/bin/env python3
"""Score hipc's CPU executor and llama.cpp against hipc's `reference` on the same GGUF file, and print a Markdown table.

`reference` multiplies the file's exact weights in f32, so the KL divergence from it is what an engine's own rounding
costs. llama.cpp gets a bf16 cache, as hipc has. Needs `pip install llama-cpp-python numpy safetensors`.

    tools/bench/accuracy.py tools/bench/accuracy.txt model-Q4_0.gguf model-Q8_0.gguf

The figures in docs/performance.md are measured on accuracy.txt. Do not edit that file: other words give other figures.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np
from safetensors.numpy import load_file

GGML_TYPE_BF16 = 30


def load_peer(model: Path, context: int, threads: int) -> llama_cpp.Llama:
    """It keeps the logits of every position."""
    cache = {"type_k": GGML_TYPE_BF16, "type_v": GGML_TYPE_BF16}
    return llama_cpp.Llama(str(model), n_ctx=context, n_threads=threads, n_threads_batch=threads, logits_all=True, verbose=False, **cache)


def peer_logits(model: Path, text: bytes, count: int, threads: int) -> tuple[list[int], np.ndarray]:
    """The text's first tokens, and llama.cpp's logits for each."""
    peer = load_peer(model, count, threads)
    tokens = peer.tokenize(text)[:count]
    if len(tokens) < count:
        sys.exit(f"error: the text has {len(tokens)} tokens, and --tokens asks for {count}")
    peer.eval(tokens)
    logits = np.array(peer.scores[:count])
    peer.close()
    return tokens, logits


def hipc_logits(hipc: str, model: Path, tokens: list[int], device: str, threads: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/logits.safetensors"
        flags = ["--tokens", ",".join(map(str, tokens)), "--device", device, "--threads", str(threads), "--out", out]
        if subprocess.run([hipc, "logits", "auto", str(model), *flags], stdout=sys.stderr, check=False).returncode != 0:
            sys.exit(f"error: hipc could not run {model} on {device}")
        return load_file(out)["logits"]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def mean_kl(reference: np.ndarray, logits: np.ndarray) -> float:
    """KL(reference || logits) in nats, averaged over the positions."""
    pairs = ((log_softmax(exact), log_softmax(found)) for exact, found in zip(reference, logits, strict=True))
    return float(np.mean([np.exp(exact) @ (exact - found) for exact, found in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the text to score, such as accuracy.txt beside this script")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files with a tokenizer")
    parser.add_argument("--hipc", default="hipc", metavar="PATH")
    parser.add_argument("--tokens", type=int, default=512, metavar="N", help="how many of the text's first tokens (default: 512)")
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="default: 2")
    args = parser.parse_args()
    if min(args.tokens, args.threads) < 1:
        parser.error("--tokens and --threads must be positive")
    if missing := [str(path) for path in [args.text, *args.models] if not path.is_file()]:
        sys.exit(f"error: no such file: {', '.join(missing)}")

    print("| File | hipc | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    for model in args.models:
        tokens, peer = peer_logits(model, args.text.read_bytes(), args.tokens, args.threads)
        reference, cpu = (hipc_logits(args.hipc, model, tokens, device, args.threads) for device in ("reference", "cpu"))
        ours, theirs = mean_kl(reference, cpu), mean_kl(reference, peer)
        print(f"| {model.stem} | {ours:.2e} | {theirs:.2e} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
