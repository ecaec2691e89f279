"""Runs the programs that the budgets need: hipc, NVRTC through the stand-in's pass-through, and nvdisasm."""

import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "standin"))

import build

# The stand-in keeps each cubin here, and what is learned from one is kept beside it.
KERNELS = build.KERNELS


def output(command: list[str], environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"`{' '.join(command)}` exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def output_and_cubins(command: list[str]) -> tuple[str, list[str]]:
    """Also gives the path of each cubin that the command made. One thread compiles them, so they are in order."""
    with tempfile.NamedTemporaryFile("r") as cubins:
        environment = build.compiler_environment()
        environment["STANDIN_CUBIN_LIST"] = cubins.name
        environment["RAYON_NUM_THREADS"] = "1"
        printed = output(command, environment)
        return printed, cubins.read().splitlines()


def nvrtc() -> Path:
    return build.real_nvrtc()


@cache
def nvdisasm() -> str:
    """The one among this Python's packages, or else the one on PATH."""
    for folder in sys.path:
        installed = sorted(Path(folder).glob("nvidia/*/bin/nvdisasm"))
        if installed:
            return str(installed[-1])
    on_path = shutil.which("nvdisasm")
    if not on_path:
        sys.exit(f"nvdisasm is neither on PATH nor among the packages of {sys.executable}: pip install nvidia-cuda-nvdisasm")
    return on_path


def keep(path: Path, text: str) -> None:
    """Renames the file into place, so that a run which is cut off leaves no half of one."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as partial:
        partial.write(text)
    Path(partial.name).replace(path)


def disassemble(cubin: Path) -> str:
    listing = cubin.with_suffix(".sass")
    if not listing.exists():
        keep(listing, output([nvdisasm(), "--print-code", str(cubin)]))
    return listing.read_text()
