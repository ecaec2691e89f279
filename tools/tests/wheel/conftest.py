"""Tests of the wheel, installed in a fresh environment outside the checkout."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from live import FIXTURES
from trip import CHATML, GREETING_TURN


def pytest_addoption(parser):
    parser.addoption("--wheel", type=Path, required=True, help="the file that maturin has built")


class Environment:
    """A virtual environment that is not active. Its programs run in an empty folder."""

    def __init__(self, folder):
        self.root, self.cwd = folder / "venv", folder / "empty"
        self.cwd.mkdir()
        venv.create(self.root, symlinks=True)
        self.python, self.hipc = self.root / "bin/python", self.root / "bin/hipc"
        [self.packages] = self.root.glob("lib/*/site-packages")
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self.variables["XDG_STATE_HOME"] = str(folder / "state")

    def start(self, *words):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(words, cwd=self.cwd, env=self.variables, text=True, **pipes)

    def run(self, *words, code=0):
        ended = subprocess.run(
            words, cwd=self.cwd, env=self.variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900, check=False
        )
        assert ended.returncode == code, ended.stdout + ended.stderr
        return ended

    def pip(self, *words):
        return self.run(sys.executable, "-m", "pip", "--python", self.python, *words)


@pytest.fixture(scope="session")
def wheel(pytestconfig):
    return pytestconfig.getoption("--wheel").absolute()


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.pip("install", "--no-compile", wheel)
    return environment


@pytest.fixture
def fresh(tmp_path):
    """Another environment, with nothing in it. It is removed at once, since NVIDIA's libraries are large."""
    environment = Environment(tmp_path)
    yield environment
    shutil.rmtree(environment.root)


@pytest.fixture(scope="session")
def hipc(installed):
    """The installed module, for tests that need no process of their own."""
    sys.path.append(str(installed.packages))
    module = importlib.import_module("hipc")
    assert Path(module.__file__).is_relative_to(installed.root)
    return module


@pytest.fixture(scope="session")
def greeter(tmp_path_factory):
    return CHATML.write(tmp_path_factory.mktemp("greeter") / "model", *GREETING_TURN)


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A Llama with a token for each letter and no end of text. It would take hours to fill its context."""
    folder = tmp_path_factory.mktemp("endless")
    for part in ("llama", "text"):
        shutil.copytree(FIXTURES / part, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 19}))
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [config["eos_token_id"]]}))
    return folder
