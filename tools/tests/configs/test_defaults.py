"""Every model type at the full size that its class has by default."""

import copy
import json
import subprocess
from pathlib import Path
from typing import Any

import pytest
from program_files import MODEL_TYPES, UNSUPPORTED
from transformers import CONFIG_MAPPING

Config = dict[str, Any]

# What a class needs beside its defaults, where those alone make no sound model.
NEEDED: dict[str, Config] = json.loads(Path(__file__).with_name("needed_keys.json").read_text())


def saved(model_type: str) -> Config:
    """The config that `save_pretrained` writes for the defaults."""
    keys = copy.deepcopy(NEEDED.get(model_type, {}))
    return json.loads(CONFIG_MAPPING[model_type](**keys).to_json_string())


def without_defaults(config: Config) -> Config:
    """What a config says beyond the defaults of its class. A multimodal one keeps its `text_config`, which has a class of its own."""
    model_type = config["model_type"]
    kept = {"model_type": model_type, **NEEDED.get(model_type, {})}
    if "text_config" in config:
        text = config["text_config"]
        defaults = saved(text["model_type"])
        is_default = all(text[key] == value for key, value in defaults.items() if key in text)
        # A key that differs may change how the class derives the others, so then all of them stay.
        kept["text_config"] = without_defaults(text) if is_default else text
    return kept


def tape_hash(hipc: str, folder: Path, config: Config, target: str) -> str:
    path = folder / "config.json"
    path.write_text(json.dumps(config))
    command = [hipc, "tape", "auto", str(path), "--random", "bf16", "--target", target, "--hash"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        pytest.fail(f"{json.dumps(config)[:200]} does not lower for {target}:\n{done.stderr}", pytrace=False)
    return done.stdout.strip()


@pytest.mark.parametrize("model_type", sorted(name for name in MODEL_TYPES if name in CONFIG_MAPPING))
def test_the_default_config_lowers_and_its_keys_may_be_left_out(hipc: str, model_type: str, tmp_path: Path) -> None:
    explicit = saved(model_type)
    tape_hash(hipc, tmp_path, explicit, "sm_90")
    expected = tape_hash(hipc, tmp_path, explicit, "cpu")
    found = tape_hash(hipc, tmp_path, without_defaults(explicit), "cpu")
    assert found == expected, "the program's `assume` does not have the defaults of the class"


def test_an_unsupported_type_has_a_class_and_no_program() -> None:
    assert all(name in CONFIG_MAPPING for name in UNSUPPORTED)
    assert not MODEL_TYPES & UNSUPPORTED.keys()
