"""The tapes of the published geometries, with their launches and their compiled kernels, as `hipc tape` gives them."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from . import toolchain
from .machine_code import Code

GEOMETRIES = Path(__file__).resolve().parents[1] / "geometries"


class Model(NamedTuple):
    """A published geometry, the format of its random weights, and the launches that one of its layers needs."""

    geometry: str
    format: str
    launches_per_layer: int


MODELS = {
    "E4B": Model("gemma4-e4b.json", "q4_0", 9),
    "12B": Model("gemma4-12b.json", "q4_0", 7),
    "26B-A4B": Model("gemma4-26b-a4b.json", "q4_0", 10),
    "27B": Model("qwen35-27b.json", "q4_k", 7),
    "35B-A3B": Model("qwen35-35b-a3b.json", "q4_k", 10),
}


def rows_in_words(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows} rows"


@cache
def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@cache
def code_of(cubin: Path) -> Code:
    return Code(toolchain.disassemble(cubin))


class Launch(NamedTuple):
    """One line of a tape. Its kind is the name of its kernel, such as `attend`."""

    kind: str
    layer: int | None
    text: str

    @property
    def blocks(self) -> int:
        grid = re.search(r"grid (\d+)x(\d+)x(\d+)", self.text)
        return math.prod(map(int, grid.groups())) if grid else 0

    @property
    def is_windowed(self) -> bool:
        return "window" in self.text

    @property
    def has_all_rows(self) -> bool:
        return "logit rows" not in self.text


@dataclass
class Kernel:
    """A compiled kernel, how often its tape launches it, and what one of its blocks takes."""

    kind: str
    launches: int
    threads: int
    registers: int
    shared_bytes: int
    spilled_bytes: int
    cubin: Path

    @staticmethod
    def parse(found: dict[str, Any]) -> "Kernel":
        return Kernel(
            kind=found["kernel"],
            launches=found["launches"],
            threads=found["threads"],
            registers=found["registers"],
            shared_bytes=found["shared_bytes"],
            spilled_bytes=found["spilled_bytes"],
            cubin=Path(found["cubin"]),
        )

    @property
    def code(self) -> Code:
        return code_of(self.cubin)


@dataclass
class Tape:
    """One model's tape for a count of rows and a GPU. It is lowered, or compiled, when a measure first asks."""

    hipc: Path
    model: str
    rows: int
    target: str

    def __str__(self) -> str:
        return f"{self.model}, {rows_in_words(self.rows)}, {self.target}"

    @property
    def config(self) -> Path:
        return GEOMETRIES / MODELS[self.model].geometry

    @property
    def command(self) -> list[str]:
        model = ["auto", str(self.config), "--random", MODELS[self.model].format]
        return [str(self.hipc), "tape", *model, "--rows", str(self.rows), "--target", self.target, "--json"]

    @cached_property
    def launches(self) -> list[Launch]:
        found = json.loads(toolchain.output(self.command))
        return [Launch(launch["kernel"], launch["layer"], launch["text"]) for launch in found["launches"]]

    def compile(self) -> list[dict[str, Any]]:
        """What `tape --compile` says of each kernel, and its cubin. They are compiled in the order listed."""
        printed, cubins = toolchain.output_and_cubins([*self.command, "--compile"])
        kernels = json.loads(printed)["kernels"]
        return [kernel | {"cubin": cubin} for kernel, cubin in zip(kernels, cubins, strict=True)]

    @cached_property
    def kernels(self) -> list[Kernel]:
        """They are kept from run to run, under a digest of all that decides them."""
        inputs = f"{file_digest(self.hipc)} {file_digest(self.config)} {toolchain.nvrtc()} {self.command}"
        key = hashlib.sha256(inputs.encode()).hexdigest()
        saved = toolchain.KERNELS / f"{key[:16]}.json"
        if not saved.exists():
            toolchain.keep(saved, json.dumps(self.compile()))
        return [Kernel.parse(found) for found in json.loads(saved.read_text())]

    def of_kind(self, *kinds: str) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.kind in kinds]

    def in_layers(self, *kinds: str) -> list[Kernel]:
        """Leaves out what runs once, such as the head, and a prefill's last layer, which has only the logits' row."""
        return [kernel for kernel in self.of_kind(*kinds) if kernel.launches > 1]


class Tapes:
    """The tapes of one hipc binary. Measures that ask for the same tape share it."""

    def __init__(self, hipc: Path) -> None:
        self.hipc = hipc
        self.known: dict[tuple[str, int, str], Tape] = {}

    def __call__(self, model: str, rows: int, target: str = "sm_90") -> Tape:
        return self.known.setdefault((model, rows, target), Tape(self.hipc, model, rows, target))

    def compiled(self) -> list[Tape]:
        """The only tapes that any measure compiles, since compiling is slow."""
        decodes = [self("12B", 1), self("35B-A3B", 1), self("27B", 1, "sm_89"), self("27B", 1, "sm_120")]
        batches = [self("E4B", 16), self("12B", 32), self("12B", 128), self("26B-A4B", 32), self("26B-A4B", 128)]
        prefills = [self("26B-A4B", 2048), self("35B-A3B", 2048)]
        return decodes + batches + prefills
