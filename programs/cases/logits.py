"""Runs hipc for its logits, and holds them to limits, for containers.py and adapters.py."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

LINES_SHOWN = 30
F32_LIMIT = 1e-3
# Where hipc rounds, the median row and the worst may be off by these multiples of the case's simulated rounding error.
MEDIAN_HEADROOM, WORST_HEADROOM, LEAST_NOISE = 3, 8, 0.005
# Rounding can flip a top-k, and later rows inherit the change. Such a case has more headroom, and one row in so many is excused.
FLIP_HEADROOM, EXCUSED_SHARE = 5, 3


class Failure(Exception):
    pass


@dataclass
class Limits:
    """On the relative L2 error of a row."""

    median: float = F32_LIMIT
    worst: float = F32_LIMIT
    excused: int = 0

    def hold(self, found: np.ndarray, expected: np.ndarray, what: str) -> float:
        if found.shape != expected.shape or not np.isfinite(found).all():
            raise Failure(f"{what}: the logits must be finite and {expected.shape}, and are {found.shape}")
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        over = np.flatnonzero(errors >= self.worst)
        if len(over) > self.excused or np.median(errors) >= self.median:
            raise Failure(f"{what}: off by {np.median(errors):.2g} in the median row and {errors.max():.2g} in the worst, from {over[:1]}")
        return float(np.median(errors))


def rounding_limits(golden: Path, rows: int) -> Limits:
    with safe_open(golden, "np") as file:
        notes = file.metadata() or {}
    noise = max(float(notes.get("noise", 0)), LEAST_NOISE)
    if notes.get("top_k") == "True":
        return Limits(FLIP_HEADROOM * noise, WORST_HEADROOM * noise, rows // EXCUSED_SHARE)
    return Limits(MEDIAN_HEADROOM * noise, WORST_HEADROOM * noise)


@dataclass
class Runner:
    """`hipc logits` on one case's tokens."""

    command: list[str]
    tokens: np.ndarray
    allows_warnings: bool = False

    def logits(self, folder: Path, device: str = "reference", adapter: str | None = None) -> np.ndarray:
        weights = next(folder.glob("*.gguf"), folder)
        line = [*self.command, "auto", str(weights), "--device", device, "--threads", "1", "--tokens", ",".join(map(str, self.tokens))]
        if adapter:
            line += ["--lora", adapter]
        with tempfile.TemporaryDirectory() as work:
            done = subprocess.run([*line, "--out", f"{work}/out"], capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
            if done.returncode != 0 or (done.stderr and not self.allows_warnings):
                raise Failure("\n".join([f"{weights} on {device}:", *done.stderr.splitlines()[:LINES_SHOWN]]))
            return load_file(f"{work}/out")["logits"]
