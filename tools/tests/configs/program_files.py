"""The built-in programs' files."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3] / "programs"
PROGRAMS = {path.stem: path for path in sorted(ROOT.glob("*/*.ron")) if path.parent.name != "steps"}


def listed_model_types(program: Path) -> set[str]:
    """Those of the `safetensors` container, without the class names, which start with a capital."""
    listed = re.search(r"safetensors: \(.*?model_types: \[(.*?)\]", program.read_text(), re.DOTALL)
    assert listed, f"{program} lists no model types"
    return {name for name in re.findall(r'"(.*?)"', listed[1]) if not name[0].isupper()}


MODEL_TYPES = {name for path in PROGRAMS.values() if path.parent.name != "drafters" for name in listed_model_types(path)}
UNSUPPORTED: dict[str, str] = json.loads((ROOT / "unsupported.json").read_text())
