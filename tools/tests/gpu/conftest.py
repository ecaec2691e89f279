"""Tests that need a GPU to go wrong, and so run on the stand-in driver. See tools/standin/README.md for the command."""

import json
import os
import shutil
from pathlib import Path

import pytest
from machine import FIXTURES, LLAMA, Machine


def pytest_addoption(parser):
    parser.addoption("--hipc", type=Path, default=Path("target/release/hipc"), help="the binary, with `examples` beside it")
    parser.addoption("--cuda12", type=Path, required=True, help="a folder into which pip has put nvidia-cuda-nvrtc-cu12 12.8")


def pytest_configure():
    if "STANDIN_BUILD" not in os.environ:
        raise pytest.UsageError("start these tests through tools/standin/run")


@pytest.fixture(scope="session")
def compiled(pytestconfig, tmp_path_factory):
    """A machine on which the usual reply's kernels have been compiled, and none has been checked."""
    machine = Machine(pytestconfig.getoption("--hipc").resolve(), tmp_path_factory.mktemp("compiled"))
    machine.reply("--device", "cuda", "--no-self-check").succeeds()
    return machine


@pytest.fixture
def machine(compiled, tmp_path):
    """A copy of it, which a test may damage."""
    shutil.copytree(compiled.home, tmp_path / "home")
    return Machine(compiled.binary, tmp_path / "home")


@pytest.fixture
def model(tmp_path):
    """A tiny checkpoint with a tokenizer. Its short context keeps its tapes few."""
    for part in (LLAMA, FIXTURES / "text"):
        shutil.copytree(part, tmp_path / "model", dirs_exist_ok=True)
    config = json.loads((LLAMA / "config.json").read_text()) | {"max_position_embeddings": 8}
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    return tmp_path / "model"


@pytest.fixture(scope="session")
def right_tokens(compiled):
    """The usual reply, from the executor that shares no code with a GPU."""
    return compiled.reply("--device", "reference").json()["tokens"]


@pytest.fixture(scope="session")
def cuda12(pytestconfig):
    return pytestconfig.getoption("--cuda12").resolve()
