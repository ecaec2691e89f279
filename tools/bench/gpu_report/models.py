"""The models that the report measures, and the speeds that they aim at."""

from dataclasses import dataclass
from pathlib import Path

GEOMETRIES = Path(__file__).resolve().parents[1] / "geometries"


@dataclass(frozen=True)
class SpeedTarget:
    """Tokens a second to reach on an H100, with one sequence and 4-bit weights. These are aims, not measurements."""

    decode: int
    prefill: int


@dataclass(frozen=True)
class Row:
    """A published geometry with random weights of one format."""

    geometry: str
    format: str
    on_h100: SpeedTarget | None = None
    kv_formats: tuple[str, ...] = ("bf16", "q8")  # those with which it is searched for spills

    def __str__(self) -> str:
        return f"{Path(self.geometry).stem}, {self.format}"

    def model(self) -> list[str]:
        return ["auto", str(GEOMETRIES / self.geometry), "--random", self.format]


ROWS = [
    Row("gemma4-e4b.json", "q4_0", SpeedTarget(decode=520, prefill=80_000)),
    Row("gemma4-e4b.json", "bf16"),
    Row("gemma4-e4b.json", "f16", kv_formats=("f16", "f32")),
    Row("gemma4-12b.json", "q4_0", SpeedTarget(decode=320, prefill=21_000)),
    Row("gemma4-12b.json", "bf16"),
    Row("gemma4-26b-a4b.json", "q4_0", SpeedTarget(decode=550, prefill=45_000)),
    Row("gemma4-26b-a4b.json", "nvfp4", SpeedTarget(decode=550, prefill=45_000)),
    Row("qwen35-27b.json", "q4_k", SpeedTarget(decode=155, prefill=9_500)),
    Row("qwen35-35b-a3b.json", "q4_k", SpeedTarget(decode=550, prefill=40_000)),
]
