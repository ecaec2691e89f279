"""Tests that hold the built-in programs to transformers' config classes. See docs/authoring.md for the command."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--hipc", default="target/release/hipc", help="the binary")


@pytest.fixture(scope="session")
def hipc(pytestconfig):
    return pytestconfig.getoption("--hipc")
