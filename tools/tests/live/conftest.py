"""Tests of a live `hipc serve` through the official `openai` and `anthropic` clients. See docs/serving.md for the command."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("live", "protocols")

from live import FIXTURES, Server
from trip import ANSWER_TURN, CALL_TURN, CHATML, GREETING_TURN


def pytest_addoption(parser):
    parser.addoption("--hipc", default="target/release/hipc", help="the binary")
    parser.addoption("--templates", type=Path, help="a folder of the published chat templates that test_families.py names")
    parser.addoption("--requests", type=int, default=500, help="requests in each soak test")


def pytest_configure(config):
    # The client calls /v1/completions deprecated.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="session")
def hipc(pytestconfig):
    return pytestconfig.getoption("--hipc")


@pytest.fixture
def serve(hipc):
    """Starts servers that last as long as the test."""
    with ExitStack() as stack:
        yield lambda *words: stack.enter_context(Server(hipc, *words))


@pytest.fixture
def reciting(serve, tmp_path):
    """Starts a server whose model says `script` after `prompt`."""
    return lambda prompt, script, *options: serve(CHATML.write(tmp_path / "model", prompt, script), "--threads", 1, *options)


@pytest.fixture(scope="session")
def trip_weights(tmp_path_factory):
    return CHATML.write(tmp_path_factory.mktemp("trip") / "model", *GREETING_TURN, later=[CALL_TURN, ANSWER_TURN])


@pytest.fixture(scope="session")
def trip_server(hipc, trip_weights):
    """A server whose model plays the assistant in the conversations of trip.py."""
    with Server(hipc, trip_weights, "--threads", 1) as server:
        yield server


@pytest.fixture
def tiny(tmp_path):
    """Joins a tiny random checkpoint to the tokenizer whose ids are Latin-1 code points."""

    def join(name):
        for part in (name, "text"):
            shutil.copytree(FIXTURES / part, tmp_path / name, dirs_exist_ok=True)
        return tmp_path / name

    return join
