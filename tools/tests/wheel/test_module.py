"""The Python module. Its numbers are held to the goldens of transformers."""

import gc
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from live import FIXTURES, until, user
from safetensors import safe_open
from safetensors.numpy import load_file
from trip import CHATML, GREETING, GREETING_TURN, HELLO, RULE, assistant, prompt_of, system

ON_ONE_THREAD = {"device": "cpu", "threads": 1}
F32_LIMITS = (1e-4, 1e-3)
LONG = 500_000


@pytest.fixture(scope="module")
def model(hipc, greeter):
    with hipc.load(greeter, **ON_ONE_THREAD) as model:
        yield model


@pytest.fixture
def rambler(hipc, endless):
    with hipc.load(endless, context=LONG, **ON_ONE_THREAD) as model:
        yield model


def assert_near(found, expected, limits):
    """The relative error of the median row and of the worst."""
    assert found.dtype == np.float32 and found.shape == expected.shape
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.median(errors) <= limits[0] and errors.max() <= limits[1]


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("case", ["llama", "qwen3-moe", "qwen35", "gemma4-e"])
def test_logits_and_hidden_states_are_those_of_transformers(hipc, case, device):
    path = FIXTURES / case / "golden.safetensors"
    golden = load_file(path)
    with safe_open(path, "numpy") as file:
        limits = F32_LIMITS if device == "reference" else [float(limit) for limit in file.metadata()["limit.bf16"].split(",")]
    with hipc.load(FIXTURES / case, device=device, threads=1) as model:
        logits, hidden = model.logits(golden["tokens"]), model.hidden_states(golden["tokens"])
        assert np.array_equal(model.logits(golden["tokens"]), logits)
    assert logits.flags.writeable and hidden.flags.writeable
    assert_near(logits, golden["logits"], limits)
    assert len(hidden) == sum(name.startswith("hidden.") for name in golden)
    for layer, found in enumerate(hidden):
        assert_near(found, golden[f"hidden.{layer}"], limits)


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_a_greedy_reply_is_that_of_transformers(hipc, endless, draft):
    golden = load_file(FIXTURES / "llama/golden.safetensors")
    with hipc.load(endless, device="reference", draft=draft) as model:
        model.logits("Another text comes first.")
        reply = model.generate(golden["prompt"], temperature=0, max_tokens=len(golden["greedy"]))
    assert reply == "".join(map(chr, golden["greedy"]))


def test_a_text_of_several_batches_has_a_row_for_each_token(model):
    """The scripted model says its greeting at those positions, whatever the tokens are."""
    prompt, script = map(CHATML.encode, GREETING_TURN)
    best = model.logits("x" * 1500).argmax(axis=-1).tolist()
    assert best == [script[-1]] * (len(prompt) - 1) + script + [script[-1]] * (1501 - len(prompt) - len(script))
    assert model.hidden_states("x" * 1500).shape == (1, 1500, 288)


def test_chat_leaves_out_the_thoughts_and_generate_does_not(model):
    prompt, script = GREETING_TURN
    assert model.chat(HELLO) == model.chat(user(HELLO)) == GREETING
    assert model.generate(prompt) == model.generate(CHATML.encode(prompt)) == script.removesuffix("<|im_end|>")
    pieces = list(model.stream_chat(HELLO))
    assert len(pieces) > 1 and "".join(pieces) == GREETING


def test_a_chat_goes_through_the_template(hipc, tmp_path):
    messages = [*system(RULE), *user(HELLO), assistant(GREETING), *user("And now?")]
    weights = CHATML.write(tmp_path / "model", prompt_of(messages, enable_thinking=False), "No thoughts.")
    with hipc.load(weights, **ON_ONE_THREAD) as model:
        assert model.chat(messages, think=False) == "No thoughts."
        assert model.chat(messages) == ""


def test_encode_and_decode(model):
    text = f"<|im_start|>{GREETING}"
    assert model.encode(text) == CHATML.encode(text)
    assert model.decode(np.array(CHATML.encode(text))) == text


def test_a_reply_ends_at_a_stop_or_a_length(model):
    assert model.chat(HELLO, stop="! How") == model.chat(HELLO, stop=["you", "!"]) == "Olá, 猫"
    assert model.generate(GREETING_TURN[0], max_tokens=4) == "<think>\nGr"


def test_the_sampling_keywords_count(rambler):
    def reply(**keywords):
        return rambler.generate("Once", **{"max_tokens": 40, "temperature": 1, "seed": 1} | keywords)

    greedy = reply(temperature=0)
    assert greedy != reply() == reply() != reply(seed=2)
    assert reply(top_k=1) == reply(top_p=1e-6) == reply(min_p=1) == greedy
    assert reply(temperature=0, repetition_penalty=2) != greedy


def test_threads_take_turns(rambler):
    def reply(seed):
        return rambler.generate("Once " * seed, max_tokens=30, temperature=1, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(12))) == [reply(seed) for seed in range(12)]


def test_a_stream_that_is_closed_or_dropped_frees_the_model(rambler):
    expected = rambler.generate("Once", temperature=0, max_tokens=5)
    kept = rambler.stream("Once", temperature=0)
    assert "".join(itertools.islice(kept, 5)).startswith(expected)
    kept.close()
    assert list(kept) == []
    next(rambler.stream("Twice"))
    assert rambler.generate("Once", temperature=0, max_tokens=5) == expected


def test_close_fails_the_reply_that_another_thread_reads(hipc, rambler):
    stream = rambler.stream("Once")
    has_begun = threading.Event()

    def read():
        next(stream)
        has_begun.set()
        return "".join(stream)

    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(read)
        assert has_begun.wait(120)
        rambler.close()
        with pytest.raises(hipc.Error, match="closed"):
            reply.result(120)
    with pytest.raises(hipc.Error, match="closed"):
        rambler.generate("Once")


# A second thread says when the process has worked for a while, which it can only do if the GIL is free.
INTERRUPTED = """\
import sys, threading, time
import hipc

def announce(start):
    while time.process_time() < start + 0.5:
        time.sleep(0.01)
    print("working", flush=True)

model = hipc.load(sys.argv[1], device="cpu", threads=1, context={long})
before = model.generate("Once", temperature=0, max_tokens=20)
tokens = [65] * ({long} - 10)
threading.Thread(target=announce, args=[time.process_time()]).start()
try:
    model.{call}
except KeyboardInterrupt:
    print("interrupted", model.generate("Once", temperature=0, max_tokens=20) == before)
"""


@pytest.mark.parametrize("call", ["chat('Hi')", "generate(tokens)", "logits(tokens)", "hidden_states(tokens)"])
def test_the_gil_is_free_and_ctrl_c_interrupts(installed, endless, call):
    with installed.start(installed.python, "-c", INTERRUPTED.format(long=LONG, call=call), endless) as process:
        deadline = threading.Timer(120, process.kill)
        deadline.start()
        assert process.stdout.readline() == "working\n"
        process.send_signal(signal.SIGINT)
        outputs = process.communicate()
        deadline.cancel()
    assert outputs == ("interrupted True\n", "") and process.returncode == 0


def test_python_may_exit_in_the_middle_of_a_reply(installed, endless):
    code = f"import hipc; stream = hipc.load({str(endless)!r}, threads=1, context={LONG}).stream('Once'); next(stream)"
    assert installed.run(installed.python, "-c", code).stderr == ""


FORKED = """\
import os, sys
import hipc

model = hipc.load(sys.argv[1], device="cpu", threads=2)
if os.fork():
    os.wait()
    print(model.chat("Hello."))
else:
    try:
        model.chat("Hello.")
    except hipc.Error as error:
        print(error)
    print(hipc.load(sys.argv[1], device="cpu", threads=2).chat("Hello."))
"""


def test_a_forked_process_is_told_to_load_its_own_model(installed, greeter):
    error, *replies = installed.run(installed.python, "-c", FORKED, greeter).stdout.splitlines()
    assert "forked" in error and replies == [GREETING, GREETING]


def test_a_model_that_is_closed_or_dropped_leaves_no_thread(hipc, greeter):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    hipc.load(greeter, device="cpu", threads=2).close()
    before = threads()
    closed, dropped = (hipc.load(greeter, device="cpu", threads=2) for _ in range(2))
    assert threads() - before
    closed.close()
    closed.close()
    del dropped
    gc.collect()
    until(lambda: threads() <= before, "the threads to end")


# The exception is `hipc.Error` where none is given.
BAD_CALLS = {
    "generate('')": (None, "empty|no tokens"),
    "generate([288])": (None, "288"),
    "generate([-1])": (None, "-1"),
    "generate('x' * 5000)": (None, "4096"),
    "generate([1.5])": (TypeError, "float"),
    "generate(b'Hi')": (TypeError, "bytes"),
    "generate('Hi', temp=1)": (TypeError, "`temp`.*temperature"),
    "generate('Hi', max_tokens='1')": (TypeError, "max_tokens"),
    "generate('Hi', max_tokens=-1)": (ValueError, "max_tokens"),
    "generate('Hi', temperature=-1)": (None, "temperature"),
    "generate('Hi', top_p=2)": (None, "top.p"),
    "generate('Hi', stop=[''])": (ValueError, "stop"),
    "chat([])": (ValueError, "no messages"),
    "chat([{'role': 'user'}])": (TypeError, r"messages\[0\]"),
    "logits([])": (None, "no tokens"),
    "logits([288])": (None, "288"),
    "hidden_states([1] * 5000)": (None, "4096"),
}


@pytest.mark.parametrize("call", BAD_CALLS)
def test_a_bad_call_names_its_cause_and_harms_nothing(hipc, model, call):
    kind, cause = BAD_CALLS[call]
    with pytest.raises(kind or hipc.Error, match=cause):
        eval(f"model.{call}")
    assert model.chat(HELLO) == GREETING


def test_a_bad_load_names_its_cause(hipc, greeter, tmp_path):
    with pytest.raises(hipc.Error, match=r"none\.gguf: absent"):
        hipc.load(tmp_path / "none.gguf")
    with pytest.raises(hipc.Error, match="did you mean `llama`"):
        hipc.load(greeter, program="lama")
    with pytest.raises(ValueError, match="tpu"):
        hipc.load(greeter, device="tpu")
    for keyword, value in itertools.product(["threads", "context"], [0, -1]):
        with pytest.raises(ValueError, match=keyword):
            hipc.load(greeter, **{keyword: value})
    with hipc.load(FIXTURES / "llama", **ON_ONE_THREAD) as model, pytest.raises(hipc.Error, match="tokenizer"):
        model.generate("Hi")
