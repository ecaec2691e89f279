"""Tests of a live `hipc serve` with the published chat templates that llama.cpp's source tree collects."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "live"))
pytest.register_assert_rewrite("live", "stage")


def pytest_addoption(parser):
    parser.addoption("--hipc", default="target/release/hipc", help="the binary")
    parser.addoption("--templates", type=Path, help="the folder models/templates of llama.cpp")


@pytest.fixture(scope="session")
def hipc(pytestconfig):
    return pytestconfig.getoption("--hipc")


@pytest.fixture(scope="session")
def templates(pytestconfig):
    folder = pytestconfig.getoption("--templates")
    assert folder and folder.is_dir(), "these tests need --templates, with the folder models/templates of llama.cpp"
    return folder
