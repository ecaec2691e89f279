"""Runs the report's commands within a time limit, and writes what each one found."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]


class Failed(Exception):
    """A step went wrong. The report says how, and goes on."""


class Runner:
    """Runs commands until a deadline, and gathers the report."""

    def __init__(self, args: argparse.Namespace, cache: str) -> None:
        self.args = args
        self.deadline = time.monotonic() + 60 * args.minutes
        self.environment = {**os.environ, "XDG_CACHE_HOME": cache}
        self.lines: list[str] = []
        self.failures = 0
        self.cut_off = 0

    def run(self, *words: object) -> str:
        command = [str(word) for word in words]
        left = self.deadline - time.monotonic()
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

    def forget_verdicts(self) -> None:
        """The next command then runs its whole self-check."""
        shutil.rmtree(Path(self.environment["XDG_CACHE_HOME"]) / "hipc" / "self-check", ignore_errors=True)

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
