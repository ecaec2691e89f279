"""Whole programs as clients of a live `hipc serve`: lm-evaluation-harness, Codex CLI and Claude Code."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--hipc", default="target/release/hipc", help="the binary")
    parser.addoption("--torch-python", default="target/ci-torch/bin/python", help="a Python that has torch and transformers")
    parser.addoption("--agents", default="target/ci-agents", help="the prefix under which npm has installed the two agents")


@pytest.fixture(scope="session")
def hipc(pytestconfig):
    return Path(pytestconfig.getoption("--hipc")).absolute()
