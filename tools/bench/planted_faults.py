#!/usr/bin/env python3
"""Plant single faults in the built-in programs, and count how many `hipc diff` finds and puts its caret on.

Each program runs on a tiny checkpoint, against a dump from transformers. Needs `pip install -r tools/bench/requirements.txt`.

    tools/bench/planted_faults.py target/release/hipc

A fault counts if `hipc check` accepts it and it changes the logits at all. It *moves* them if some row's relative error is above
1e-3. The caret is right if the faulty call is the blamed primitive or a call that led to it. A call that was left out has no line
to blame, so such a fault need only be found. It is also found if `diff` refuses the dump, because the logits have another width.

Exits with 1 if a fault that moves the logits is missed, a right program does not agree, or under 9 in 10 carets are right.
"""

import argparse
import hashlib
import io
import json
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from planted_faults_parts.calls import calls_of
from planted_faults_parts.rules import Fault, faults
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[2]
DUMP = ROOT / "tools/python/dump.py"
MOVED = 1e-3

# A program, a checkpoint, and how many faults to plant. transformers has no DeepSeek v1, and a drafter has no logits of its own.
CASES = [
    ("llama", "tools/tests/fixtures/llama", 10),
    ("cohere", "programs/cases/models/cohere", 10),
    ("gemma3", "programs/cases/models/gemma3-text", 10),
    ("gpt2", "programs/cases/models/gpt2", 10),
    ("gptneox", "programs/cases/models/gptneox", 10),
    ("granite", "programs/cases/models/granite", 10),
    ("mistral", "programs/cases/models/mistral", 8),
    ("olmo2", "programs/cases/models/olmo2", 10),
    ("phi3", "programs/cases/models/phi3", 8),
    ("qwen2", "programs/cases/models/qwen2", 8),
    ("qwen3", "programs/cases/models/qwen3-yarn", 8),
    ("gemma4", "tools/tests/fixtures/gemma4-e", 16),
    ("mixtral", "programs/cases/models/mixtral", 16),
    ("qwen3", "tools/tests/fixtures/qwen3-moe", 16),
    ("gemma4", "tools/tests/fixtures/gemma4-moe", 20),
    ("qwen35", "tools/tests/fixtures/qwen35", 30),
    ("qwen4", "tools/tests/fixtures/qwen4", 40),
]


def dump_of(weights: Path) -> Path:
    """A checkpoint's dump, which is made anew when the checkpoint, the script or transformers has changed."""
    digest = hashlib.sha256(version("transformers").encode())
    for file in [DUMP, *sorted(weights.iterdir())]:
        digest.update(file.read_bytes())
    path = ROOT / "target/planted-faults" / f"{weights.name}-{digest.hexdigest()[:12]}.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        # In this process, because importing torch takes longer than a dump does.
        with patch.object(sys, "argv", [str(DUMP), str(weights), str(partial)]), redirect_stdout(io.StringIO()):
            runpy.run_path(str(DUMP), run_name="__main__")
        partial.rename(path)
    return path


class Subject:
    """A program in a scratch copy of the programs, with its checkpoint."""

    def __init__(self, hipc: Path, program: Path, weights: Path) -> None:
        self.hipc = hipc
        self.program = program
        self.weights = weights
        self.dump = dump_of(weights)
        self.tokens = ",".join(map(str, load_file(self.dump)["tokens"]))

    def run(self, command: str, *flags: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run([self.hipc, command, self.program, self.weights, *flags], capture_output=True, text=True, check=False)

    def logits(self) -> np.ndarray:
        """The logits on `reference`, or one NaN if the program overflows."""
        out = self.program.with_name("logits.safetensors")
        done = self.run("logits", "--device", "reference", "--tokens", self.tokens, "--out", out)
        if "is not finite" in done.stderr:
            return np.array([np.nan])
        if done.returncode != 0:
            sys.exit(f"hipc logits failed for {self.program.name} on {self.weights}:\n{done.stderr}")
        return load_file(out)["logits"].astype(np.float64)

    def diff(self, device: str) -> tuple[str, list[str]]:
        """The outcome, and `file:line` of the blamed primitive and then of its callers."""
        done = self.run("diff", "--device", device, "--against", self.dump, "--json")
        report: dict[str, Any] = json.loads(done.stdout or "{}")
        if "is of another model" in done.stderr:
            return "differs", []
        if "agree" not in report:
            return f"fails: {done.stderr.strip()}", []
        outcome = report.get("outcome", "agrees" if report["agree"] else "differs")
        source = report["first"]["source"] if report["first"] else []
        return outcome, [place.removeprefix(f"{self.program.parent}/") for place in source]


@dataclass
class Trial:
    case: str
    fault: Fault
    error: float  # of the logits, in the worst row
    outcome: str
    source: list[str]

    @property
    def moves(self) -> bool:
        return self.error > MOVED

    @property
    def found(self) -> bool:
        return self.outcome == "differs"

    def is_among(self, places: list[str]) -> bool:
        return self.found and any(place in places for call in self.fault.calls for place in call.places)

    def __str__(self) -> str:
        blamed = " < ".join(self.source) if self.found else self.outcome
        return f"{self.case}, {self.fault.calls[0].places[0]}: {self.fault.description}\n    logits {self.error:.1e}; {blamed}"


def shuffled(program: Path, rng: random.Random) -> Iterator[Fault]:
    """A program's faults. Each kind is as likely as any other to come next, and within a kind so is each step."""
    pool: dict[str, dict[str, list[Fault]]] = {}
    for call in calls_of(program.parent, program.name):
        for fault in faults(call):
            pool.setdefault(fault.kind, {}).setdefault(call.owner, []).append(fault)
    while pool:
        kind = rng.choice(list(pool))
        owner = rng.choice(list(pool[kind]))
        left = pool[kind][owner]
        yield left.pop(rng.randrange(len(left)))
        if not left:
            del pool[kind][owner]
        if not pool[kind]:
            del pool[kind]


def plant(subject: Subject, count: int, rng: random.Random, planted: set[str]) -> list[Trial]:
    """Tries faults until `count` have counted. Programs share libraries, so `planted` holds the faulty files that have been used."""
    right = subject.logits()
    trials: list[Trial] = []
    for fault in shuffled(subject.program, rng):
        if len(trials) == count:
            break
        if fault.text in planted:
            continue
        file = subject.program.parent / fault.calls[0].file
        file.write_text(fault.text)
        logits = subject.logits() if subject.run("check").returncode == 0 else right
        if not np.array_equal(logits, right):
            error = np.inf
            if logits.shape == right.shape:
                error = np.max(np.linalg.norm(logits - right, axis=1) / np.linalg.norm(right, axis=1))
            trials.append(Trial(subject.weights.name, fault, float(error), *subject.diff("reference")))
            planted.add(fault.text)
        file.write_text(fault.calls[0].text)
    return trials


def carets(trials: list[Trial]) -> list[bool]:
    """Whether the caret is right, for each fault that moves the logits and has a line."""
    return [trial.is_among(trial.source) for trial in trials if trial.moves and not trial.fault.is_omission]


def row(title: str, trials: list[Trial]) -> str:
    moving = [trial for trial in trials if trial.moves]
    in_primitives = [trial for trial in moving if not trial.fault.is_omission and trial.fault.calls[0].step is None]
    columns = [
        [trial.found for trial in moving],
        carets(trials),
        [trial.is_among(trial.source[:1]) for trial in in_primitives],
        [trial.found for trial in trials if not trial.moves],
    ]
    return f"{title:18}" + "".join(f"{sum(column)}/{len(column)}".rjust(18) for column in columns)


def report(trials: list[Trial], alarms: list[str]) -> None:
    print(f"{'':18}" + "".join(title.rjust(18) for title in ("found", "caret", "on the primitive", "smaller, found")))
    for kind in sorted({trial.fault.kind for trial in trials}):
        print(row(kind, [trial for trial in trials if trial.fault.kind == kind]))
    print(row("all", trials))
    smaller = sum(not trial.moves for trial in trials)
    print(f"\n{len(trials)} faults, of which {smaller} move the logits by less than {MOVED:g} and are only in the last column")
    print(f"{2 * len(CASES) - len(alarms)} of {2 * len(CASES)} runs of right programs agree")

    moving = [trial for trial in trials if trial.moves]
    sections = {
        "Right programs that do not agree": alarms,
        "Missed": [str(trial) for trial in moving if not trial.found],
        "Caret elsewhere": [str(trial) for trial in moving if trial.found and carets([trial]) == [False]],
    }
    for title, lines in sections.items():
        if lines:
            print(f"\n{title}:", *lines, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hipc", type=Path, help="the binary to measure")
    parser.add_argument("--programs", type=Path, default=ROOT / "programs", help="the folder of programs (default: this repository's)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults (default: 0)")
    parser.add_argument("--verbose", action="store_true", help="print every fault as it is tried")
    options = parser.parse_args()

    trials: list[Trial] = []
    alarms: list[str] = []
    planted: set[str] = set()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve() / "programs"
        # A program finds its parent beside it, so all go into one folder.
        shutil.copytree(options.programs / "steps", folder / "steps")
        for file in options.programs.glob("*/*.ron"):
            if file.parent.name != "steps":
                shutil.copy(file, folder)
        for program, weights, count in CASES:
            subject = Subject(options.hipc.resolve(), folder / f"{program}.ron", ROOT / weights)
            for device in ("reference", "cpu"):
                outcome, source = subject.diff(device)
                if outcome != "agrees":
                    alarms.append(f"{subject.weights.name} on {device}: {outcome} {' < '.join(source)}")
            new = plant(subject, count, random.Random(f"{options.seed} {weights}"), planted)
            trials.extend(new)
            if options.verbose:
                print(*new, sep="\n", flush=True)

    report(trials, alarms)
    missed = any(trial.moves and not trial.found for trial in trials)
    right = carets(trials)
    if alarms or missed or 10 * sum(right) < 9 * len(right):
        sys.exit(1)


if __name__ == "__main__":
    main()
