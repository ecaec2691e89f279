"""Published weights, in hipc and in the libraries that they were made for."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--hipc", default="target/release/hipc", help="the binary")


@pytest.fixture(scope="session")
def hipc(pytestconfig):
    return pytestconfig.getoption("--hipc")
