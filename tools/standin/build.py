"""Builds the libraries in a cache folder, and gives the environment in which a program finds them."""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("STANDIN_CACHE") or USER_CACHE / "hipc-standin").resolve()
KERNELS = CACHE / "kernels"

COMPILE = ["g++", "-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-frounding-math", "-shared", "-fPIC"]
DRIVER_SOURCES = sorted(source.stem for source in HERE.glob("*.cpp") if source.stem != "nvrtc")
TRANSLATOR_SOURCES = ["instructions.py", "operands.py", "runtime.h", "translate.py"]


@cache
def installed(pattern: str) -> Path:
    """A file of NVIDIA's pip packages. CUDA 12 and 13 lay them out differently, and the newer one wins."""
    for folder in sys.path:
        if found := sorted(Path(folder).glob(f"nvidia/*/{pattern}"), key=lambda path: path.name):
            return found[-1]
    sys.exit(f"standin: {sys.executable} has no nvidia/*/{pattern}: pip install nvidia-cuda-nvrtc nvidia-cuda-runtime")


def real_nvrtc() -> Path:
    return installed("lib/libnvrtc.so.??")


def digest(files: Iterable[Path], salt: str = "") -> str:
    return hashlib.sha256(b"".join([salt.encode(), *(file.read_bytes() for file in sorted(files))])).hexdigest()[:16]


@cache
def folder() -> Path:
    """Where this version of the sources is built, so that an edit never meets a stale library."""
    return CACHE / digest([*HERE.glob("*.cpp"), *HERE.glob("*.h"), HERE / "build.py"], str(real_nvrtc()))


def translations() -> Path:
    """Where this version of the translator keeps the kernels that it has compiled."""
    kept = CACHE / f"translations-{digest(HERE / name for name in TRANSLATOR_SOURCES)}"
    kept.mkdir(parents=True, exist_ok=True)
    return kept


def library(name: str, sources: list[str], flags: list[str], aliases: list[str]) -> Path:
    """Builds a library in a folder of its own, unless it is there, and gives that folder."""
    target = folder() / name / f"lib{name}.so"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as work:
            built = Path(work, target.name)
            files = [str(HERE / f"{source}.cpp") for source in sources]
            if subprocess.run([*COMPILE, *files, *flags, "-ldl", "-o", str(built)], check=False).returncode:
                sys.exit(f"standin: {target.name} did not build")
            for alias in aliases:
                Path(work, alias).symlink_to(target.name)
                Path(work, alias).replace(target.with_name(alias))
            built.replace(target)  # Last, and at once: another run may be building it too.
    return target.parent


def search_path(*folders: Path | str) -> str:
    return ":".join(str(entry) for entry in folders if entry)


def compiler_environment() -> dict[str, str]:
    """NVRTC through the pass-through, and no driver."""
    nvrtc = real_nvrtc()
    # With the real library as a dependency, dlsym finds there whatever the pass-through does not define.
    flags = [f'-DREAL_NVRTC="{nvrtc}"', f"-I{installed('include/nvrtc.h').parent}", "-Wl,--no-as-needed", str(nvrtc)]
    passthrough = library("nvrtc", ["nvrtc"], flags, [])
    KERNELS.mkdir(parents=True, exist_ok=True)
    return {
        **os.environ,
        "LD_LIBRARY_PATH": search_path(passthrough, nvrtc.parent, os.environ.get("LD_LIBRARY_PATH", "")),
        "STANDIN_KERNELS": str(KERNELS),
        "CUDA_CACHE_DISABLE": "1",
    }


def driver_environment() -> dict[str, str]:
    """The pass-through, the driver, cuBLAS and NCCL."""
    # hipc opens and closes a library to see whether it is there, and the device's state must outlive that.
    flags = [f"-I{installed('include/cuda.h').parent}", "-Wl,-z,nodelete", "-Wl,-soname,libcuda.so.1"]
    driver = library("cuda", DRIVER_SOURCES, flags, ["libcuda.so.1", "libcublas.so", "libnccl.so", "libnccl.so.2"])
    environment = compiler_environment()
    return {
        **environment,
        "LD_LIBRARY_PATH": search_path(driver, environment["LD_LIBRARY_PATH"]),
        "STANDIN_BUILD": str(driver),
        "STANDIN_CACHE": str(CACHE),
        "STANDIN_TRANSLATIONS": str(translations()),
        "STANDIN_PYTHON": sys.executable,
        "STANDIN_TRANSLATOR": str(HERE / "translate.py"),
        # A cubin from the user's own kernel cache never came through the pass-through, so it has no PTX to run.
        "XDG_CACHE_HOME": str(CACHE),
        "HF_HOME": os.environ.get("HF_HOME", str(USER_CACHE / "huggingface")),
        # The test suites then take `cuda` as their GPU.
        "HIPC_TEST_GPU": "cuda",
    }
