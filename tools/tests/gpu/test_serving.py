"""The server and the library check the GPU too, and the server compiles nothing once it listens."""

import json
import re
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from test_self_check import MARKS, SWAP_HALVES


@contextmanager
def serving(machine, model, *flags, **switches):
    """Gives a function that completes a prompt, and the path of the log."""
    log = machine.home / "log"
    command = [machine.binary, "serve", "auto", model, "--port", "0", "--parallel", "2", "--prefixes", "0", "--verbose"]
    environment = machine.environment(trace=0, **switches)
    with log.open("w") as errors, subprocess.Popen([*command, *flags], env=environment, stderr=errors) as server:
        try:
            while not (address := re.search(r"(http://\S+/v1)\n", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)

            def complete(prompt, name=model):
                body = json.dumps({"model": str(name), "prompt": prompt, "max_tokens": 2, "temperature": 0}).encode()
                request = urllib.request.Request(f"{address[1]}/completions", body, {"Content-Type": "application/json"})
                with urllib.request.urlopen(request, timeout=120) as response:
                    return json.load(response)["choices"][0]["text"]

            yield complete, log
        finally:
            server.kill()


def test_the_server_is_ready_and_checked_before_it_listens(machine, model):
    with serving(machine, model) as (complete, log), ThreadPoolExecutor(2) as clients:
        assert len(list(clients.map(complete, ["a", "bc", "def", "ghijk", "lmnop", "q"]))) == 6
        before, after = log.read_text().split("Serving ")
    assert "self-check:" in before and "bound" in before and "WARN" not in before
    assert "bound" not in after


def test_the_server_answers_from_the_cpu_if_a_kernel_is_wrong(machine, model):
    expected = machine.hipc("run", "auto", model, "--device", "cpu", "--raw", "-p", "def", "-n", 2, "--temp", 0, "--json").json()["text"]
    machine.plant(MARKS["attend"], SWAP_HALVES)
    with serving(machine, model) as (complete, log):
        assert complete("def") == expected
        assert re.search("WARN running on the CPU.*`attend` kernel", log.read_text())


def test_the_library_answers_from_the_cpu_if_a_kernel_is_wrong(machine, model):
    example = machine.binary.parent / "examples" / "surprise"
    expected = machine.call(example, model, "def", LD_LIBRARY_PATH=None).succeeds().out
    machine.plant(MARKS["attend"], SWAP_HALVES)
    outcome = machine.call(example, model, "def").warns("running on the CPU", "`attend` kernel")
    assert outcome.out == expected and outcome.count("launches") > 0


def test_a_model_makes_way_when_the_gpu_has_no_room_for_another(machine, model):
    """hipc leaves 512 MiB of a GPU free, and the model needs 1.5 MB. Neither copy may fall back to the CPU."""
    flags = ["--model", f"second={model}", "--no-self-check", "--no-graph"]
    expected = machine.hipc("run", model, "--device", "cpu", "--raw", "-p", "def", "-n", 2, "--temp", 0, "--json").json()["text"]
    with serving(machine, model, *flags) as (complete, log):
        assert [complete("def", "second"), complete("def")] == [expected] * 2
        assert "Unloading" not in log.read_text()
    with serving(machine, model, *flags, free_mb=514, devices=2) as (complete, log):
        assert [complete("def", "second"), complete("def")] == [expected] * 2
        assert "Unloading" not in log.read_text() and "on the CPU" not in log.read_text()
    with serving(machine, model, *flags, free_mb=514, devices=1) as (complete, log):
        assert [complete("def", "second"), complete("def")] == [expected] * 2
        assert re.findall("Unloading (.*)", log.read_text()) == [str(model), "second"] and "WARN" not in log.read_text()
