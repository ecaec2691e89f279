"""What the wheel installs: its commands, its types and its extras."""

import json
import re
import signal
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path

import pexpect
import pytest
from live import Server, chat, user
from packaging.requirements import Requirement
from trip import GREETING, HELLO

ROOT = Path(__file__).parents[3]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRANCE = "What is the capital of France?"
ON_ONE_THREAD = ["--device", "cpu", "--threads", "1"]


def test_the_command_answers_paris(installed):
    assert "Paris" in installed.run(installed.hipc, "run", SMOL, "-p", FRANCE, "--temp", "0", "-n", "20").stdout


def test_the_module_answers_paris(installed):
    code = f"import hipc; print(hipc.load({SMOL!r}).chat({FRANCE!r}, temperature=0, max_tokens=20))"
    assert "Paris" in installed.run(installed.python, "-c", code).stdout


def test_every_version_is_the_workspaces(installed, hipc, wheel):
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert hipc.__version__ == version
    assert wheel.name.startswith(f"hipc-{version}-cp311-abi3-")
    for command in ([installed.hipc], [installed.python, "-m", "hipc"]):
        assert installed.run(*command, "--version").stdout.split()[:2] == ["hipc", version]


def test_the_command_fails_with_a_message_and_a_code(installed):
    assert installed.run(installed.hipc, "run", "absent.gguf", "-p", "Hi", code=1).stderr == "error: absent.gguf: absent\n"
    assert "hipc run absent.gguf -p 'a question'" in installed.run(installed.hipc, "run", "absent.gguf", "a question", code=2).stderr
    assert "Traceback" not in installed.run(installed.hipc, "check", b"caf\xe9.ron", code=2).stderr


def test_the_command_serves_until_ctrl_c(installed, greeter):
    with Server(installed.hipc, greeter, "--threads", 1) as server:
        assert chat(server.client, messages=user(HELLO))["content"] == GREETING
        assert b"<html" in server.request("GET", "/")[2]
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(120) == 0
        assert not server.logged("Traceback")


def test_ctrl_c_ends_one_reply_of_the_command(installed, endless):
    with installed.start(installed.hipc, "run", endless, "-p", "Hi", "-n", "500000", *ON_ONE_THREAD) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=120)[1] == ""
        assert process.returncode == -signal.SIGINT


def test_ctrl_c_in_the_commands_chat_stops_only_the_reply(installed, endless):
    words = ["run", str(endless), "-n", "500000", "--context", "500000", *ON_ONE_THREAD]
    child = pexpect.spawn(str(installed.hipc), words, env=installed.variables | {"TERM": "xterm"}, timeout=60)
    with child:
        child.expect_exact("> ")
        child.send("Hi\r")
        child.read(500)
        child.sendintr()
        child.expect_exact("[stopped]")
        child.expect_exact("> ")
        child.send("/bye\r")
        assert b"Traceback" not in child.read()
        assert child.wait() == 0


def test_the_dump_script_is_there_and_says_what_it_needs(installed):
    assert (installed.packages / "hipc/dump.py").read_bytes() == (ROOT / "tools/python/dump.py").read_bytes()
    assert re.fullmatch(r"error: .*torch.*hipc\[dump\].*\n", installed.run(installed.root / "bin/hipc-dump", "--help", code=1).stderr)


def test_the_wheel_has_only_the_package_and_its_licence(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    package = {name for name in names if ".dist-info/" not in name}
    sources = {f"hipc/{path.name}" for path in (ROOT / "tools/wheel/hipc").glob("*.py")}
    assert package == sources | {"hipc/_native.abi3.so", "hipc/_native.pyi", "hipc/py.typed"}
    assert any("/licenses/LICENSE" in name for name in names)


@pytest.mark.parametrize(
    ("extra", "brought"),
    [
        ("", set()),
        ("cuda", {"nvidia-cuda-nvrtc", "nvidia-cublas"}),
        ("cuda12", {"nvidia-cuda-nvrtc-cu12", "nvidia-cublas-cu12"}),
        ("dump", {"torch", "transformers", "safetensors"}),
    ],
)
def test_what_each_extra_brings(installed, extra, brought):
    [path] = installed.packages.glob("hipc-*.dist-info/METADATA")
    requirements = map(Requirement, message_from_bytes(path.read_bytes()).get_all("Requires-Dist"))
    names = {each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": extra})}
    assert names == {"numpy", *brought}


def test_pip_resolves_the_cuda_extra(installed, wheel):
    report = json.loads(installed.pip("install", "--dry-run", "--quiet", "--report", "-", f"{wheel}[cuda]").stdout)
    versions = {each["metadata"]["name"]: each["metadata"]["version"] for each in report["install"]}
    assert versions["nvidia-cuda-nvrtc"].startswith("13.") and versions["nvidia-cublas"].startswith("13.")


def test_the_command_finds_the_libraries_of_the_cuda_extra(fresh, wheel):
    fresh.pip("install", "--no-compile", f"{wheel}[cuda]")
    report = fresh.run(fresh.hipc, "doctor").stdout
    for library in ("nvrtc", "cublas"):
        assert re.search(rf"^ok +{library} .*{re.escape(str(fresh.packages))}/nvidia/", report, re.MULTILINE), report


TYPED = """\
from pathlib import Path
from typing import assert_type

import hipc
import numpy
from numpy.typing import NDArray

with hipc.load(Path("model"), device="cpu") as model:
    assert_type(model.chat([{"role": "user", "content": "Hi"}], think=False, stop=["."]), str)
    assert_type(model.generate(numpy.arange(3), max_tokens=1), str)
    assert_type(next(model.stream("Hi")), str)
    assert_type(model.encode("Hi"), list[int])
    assert_type(model.logits("Hi"), NDArray[numpy.float32])
    assert_type(model.hidden_states([1, 2]), NDArray[numpy.float32])
    assert_type(hipc.__version__, str)
    model.stream_chat("Hi").close()

    model.generate("Hi", temp=1)  # type: ignore[call-arg]
    model.chat("Hi", max_tokens="1")  # type: ignore[arg-type]
    hipc.load("model", device="tpu")  # type: ignore[arg-type]
"""


def test_mypy_sees_the_types(installed, tmp_path):
    """`--strict` also fails if a line that is marked as wrong passes."""
    (tmp_path / "typed.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "--python-executable", installed.python, "typed.py"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
