"""`hipc batch`. A live server is the reference for its replies."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager

import pexpect
import pytest
from live import Server, until, user
from openai.types.chat import ChatCompletion
from trip import ANSWER, GREETING, HELLO, HISTORY, OPENING, TOOLS, as_sent

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
# What differs between two replies to one request: names, times, and what was in the cache.
INCIDENTAL = {"id", "call_id", "model", "created", "created_at", "prompt_tokens_details", "input_tokens_details"}


def request(custom_id, url=CHAT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body}


def greetings(count):
    return [request(f"greeting-{number}", messages=user(HELLO)) for number in range(count)]


def stories(count, tokens):
    """Sampled, so that each has its own reply. The bias keeps the end of the text away."""
    fields = {"max_tokens": tokens, "temperature": 1, "logit_bias": {"1": -100}}
    return [request(f"story-{seed}", COMPLETIONS, prompt="Once " * (1 + seed % 7), seed=seed, **fields) for seed in range(count)]


def essence(value):
    if isinstance(value, list):
        return [essence(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "cache_read_input_tokens" in value:
        return {"input": value["input_tokens"] + value["cache_read_input_tokens"], "output": value["output_tokens"]}
    return {key: essence(item) for key, item in value.items() if key not in INCIDENTAL}


def served(server, line):
    status, _, body = server.request("POST", line["url"], line["body"] | {"model": "tested"})
    return status, essence(json.loads(body))


def outcome(result):
    return result["response"]["status_code"], essence(result["response"]["body"])


class Batch:
    """The command, with its two files."""

    def __init__(self, hipc, weights, folder):
        self.hipc, self.weights = hipc, weights
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def command(self, *options):
        words = [self.hipc, "batch", self.weights, "-f", self.input, "--out", self.output, "--device", "cpu", "--threads", 1, *options]
        return [str(word) for word in words]

    def run(self, *options, code=0):
        """Its stderr. Nothing goes to stdout, and a pipe gets no bar."""
        ended = subprocess.run(self.command(*options), capture_output=True, text=True, timeout=120, check=False)
        assert ended.returncode == code, ended.stderr
        assert ended.stdout == "" and "\x1b" not in ended.stderr
        return ended.stderr

    @contextmanager
    def midway(self, *options):
        """A process that has written some results, and is held still."""
        with subprocess.Popen(self.command(*options), stderr=subprocess.DEVNULL) as process:
            try:
                until(lambda: process.poll() is not None or self.lines_written() >= 2, "two results")
                process.send_signal(signal.SIGSTOP)
                yield process
            finally:
                process.kill()

    def lines_written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def results(self):
        lines = [json.loads(line) for line in self.output.read_bytes().splitlines()]
        results = {line["custom_id"]: line for line in lines}
        assert len(results) == len(lines) == len({line["id"] for line in lines})
        return results

    def assert_refused(self, pattern):
        before = self.output.read_bytes() if self.output.exists() else None
        assert re.search(pattern, self.run(code=1))
        assert (self.output.read_bytes() if self.output.exists() else None) == before


@pytest.fixture
def batch(hipc, trip_weights, tmp_path):
    return Batch(hipc, trip_weights, tmp_path)


@pytest.fixture
def random_batch(hipc, tiny, tmp_path):
    """Its model has random weights, so a reply depends on every token of its prompt."""
    return Batch(hipc, tiny("llama"), tmp_path)


def test_every_protocol_gets_the_servers_reply(batch, trip_server):
    lines = [
        request("greeting", messages=user(HELLO)),
        request("calls", messages=OPENING, tools=TOOLS),
        request("answer", messages=as_sent(HISTORY), tools=TOOLS),
        request("choices", messages=user(HELLO), n=2, max_tokens=20, logprobs=True, top_logprobs=2),
        request("scores", COMPLETIONS, prompt="Olá", echo=True, logprobs=1, max_tokens=1),
        request("response", RESPONSES, input=HELLO),
        request(7, MESSAGES, messages=user(HELLO), max_tokens=2000, thinking={"type": "enabled", "budget_tokens": 1024}),
    ]
    batch.write(lines)
    assert "7 answered, 0 failed" in batch.run()
    results = batch.results()
    assert {key: outcome(result) for key, result in results.items()} == {line["custom_id"]: served(trip_server, line) for line in lines}
    for result in results.values():
        assert result.keys() == {"id", "custom_id", "response", "error"} and result["error"] is None
        assert result["response"].keys() == {"status_code", "request_id", "body"}
    for key, text in [("greeting", GREETING), ("answer", ANSWER)]:
        assert ChatCompletion.model_validate(results[key]["response"]["body"]).choices[0].message.content == text


def test_sixteen_requests_run_side_by_side(random_batch):
    """The last one, which is short, ends first only if it runs beside all the others."""
    *long, short = stories(16, 900)
    short["body"]["max_tokens"] = 1
    random_batch.write([*long, short])
    random_batch.run()
    assert next(iter(random_batch.results())) == short["custom_id"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_a_killed_batch_goes_on_to_the_servers_replies(hipc, random_batch, number):
    batch, lines = random_batch, stories(40, 150)
    batch.write(lines)
    with batch.midway("--parallel", 2) as process:
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert process.wait() == -number
    kept = batch.output.read_bytes().rpartition(b"\n")[0]
    done = batch.lines_written()
    assert done < len(lines)

    assert re.search(rf"(?s)\b{done} of the 40\b.*40 answered, 0 failed", batch.run())
    assert batch.output.read_bytes().startswith(kept)
    with Server(hipc, batch.weights, "--threads", 1) as server:
        expected = {line["custom_id"]: served(server, line) for line in lines}
    assert len({reply["choices"][0]["text"] for _, reply in expected.values()}) == len(lines)
    assert {key: outcome(result) for key, result in batch.results().items()} == expected


def test_a_torn_last_line_is_run_again(batch):
    batch.write(greetings(3))
    batch.run()
    *whole, last = batch.output.read_bytes().splitlines(keepends=True)
    kept = b"".join(whole)
    expected = {key: outcome(result) for key, result in batch.results().items()}
    inside_a_letter = last.index("猫".encode()) + 1
    for length in (1, 10, 40, inside_a_letter, len(last) - 2):
        batch.output.write_bytes(kept + last[:length])
        assert "2 of the 3" in batch.run()
        assert batch.output.read_bytes().startswith(kept)
        assert {key: outcome(result) for key, result in batch.results().items()} == expected


def test_a_last_line_that_lacks_only_its_end_is_kept(batch):
    batch.write(greetings(2))
    batch.run()
    whole = batch.output.read_bytes()
    batch.output.write_bytes(whole.rstrip())
    batch.write(greetings(3))
    assert "2 of the 3" in batch.run()
    assert batch.output.read_bytes().startswith(whole) and len(batch.results()) == 3


def test_a_finished_batch_runs_nothing_however_its_input_is_spelled(batch):
    lines = greetings(3)
    batch.write(lines)
    batch.run()
    whole = batch.output.read_bytes()
    respelled = [json.dumps(line, separators=(" , ", " : ")) for line in reversed(lines)]
    batch.input.write_text("\n\n".join(respelled), encoding="utf-8-sig", newline="\r\n")
    assert "3 of the 3" in batch.run()
    assert batch.output.read_bytes() == whole


def test_failing_lines_get_the_servers_errors_and_stop_no_other(batch, trip_server):
    failing = [
        request("empty", messages=[]),
        request("long", messages=user("x" * 5000)),
        request("hot", messages=user(HELLO), temperature="hot"),
        request("anthropic", MESSAGES, max_tokens=5),
    ]
    batch.write([*failing, request("stream", messages=user(HELLO), stream=True), *greetings(1)])
    assert "1 answered, 5 failed" in batch.run()
    results = batch.results()
    for line in failing:
        result = results[line["custom_id"]]
        assert outcome(result) == served(trip_server, line)
        assert result["response"]["status_code"] == 400 and result["error"] == result["response"]["body"]["error"]
    assert results["stream"]["error"]["param"] == "stream"
    assert results["greeting-0"]["response"]["body"]["choices"][0]["message"]["content"] == GREETING
    assert "1 answered, 5 failed" in batch.run()
    assert batch.results() == results


def test_a_batch_in_which_all_fails_says_why_and_can_be_tried_again(batch):
    batch.write(greetings(1))
    shown = batch.run("--context", 16, code=1)
    assert re.search(r"greeting-0.*\b16\b", shown) and "remove its line" in shown
    batch.output.write_text("")
    assert "1 answered, 0 failed" in batch.run()


BAD_LINES = {
    "cut": ('{"custom_id": "b", "url"', "column"),
    "list": ("[1, 2]", "JSON object"),
    "no id": (json.dumps({"url": CHAT, "body": {}}), "custom_id"),
    "null id": (json.dumps(request(None)), "custom_id"),
    "same id": (json.dumps(request("greeting-0")), "line 1.*greeting-0"),
    "no body": (json.dumps({"custom_id": "b", "url": CHAT}), "body"),
    "method": (json.dumps(request("b") | {"method": "GET"}), "POST"),
    "url": (json.dumps(request("b", "/v1/images")), f"/v1/images.*{CHAT}"),
}


@pytest.mark.parametrize(("line", "cause"), BAD_LINES.values(), ids=BAD_LINES)
def test_a_malformed_line_is_named_before_any_runs(batch, line, cause):
    batch.input.write_text(f"{json.dumps(greetings(1)[0])}\n\n{line}\n")
    batch.assert_refused(f"in.jsonl: line 3: .*{cause}")


def test_an_absent_or_empty_input_is_refused(batch):
    batch.assert_refused("in.jsonl: absent")
    batch.input.write_text("\n")
    batch.assert_refused("in.jsonl: .*no requests")


def test_a_result_is_never_taken_for_that_of_a_changed_request(batch):
    first, second = greetings(2)
    batch.write([first, second])
    batch.run()
    batch.write([first, request("greeting-1", messages=user(HELLO), max_tokens=3)])
    batch.assert_refused(r"out.jsonl: line \d: .*greeting-1")
    batch.write([first])
    batch.assert_refused(r"out.jsonl: line \d: .*greeting-1")


def test_only_the_same_model_goes_on_with_a_file(batch, tiny, tmp_path):
    batch.write(greetings(1))
    batch.run()
    batch.write(greetings(2))
    (tmp_path / "link").symlink_to(batch.weights)
    batch.weights = tiny("llama")
    batch.assert_refused("out.jsonl: line 1: .*model.*--out")
    batch.weights = tmp_path / "link"
    assert "1 of the 2" in batch.run()


FOREIGN = {
    "text": b"Buy milk.\n",
    "unended text": b"Buy milk.",
    "other lines": b'{"id":"a","text":"b"}\n',
    "binary": b"GGUF\x03\0\0\0\xff",
    "torn in the middle": b'{"id":"batch_req_12\n\n',
}


@pytest.mark.parametrize("content", FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_output_file_is_left_as_it_is(batch, content):
    batch.write(greetings(1))
    batch.output.write_bytes(content)
    batch.assert_refused("out.jsonl: line 1: .*--out")


def test_the_input_is_not_the_output(batch):
    batch.write(greetings(1))
    batch.output.symlink_to(batch.input)
    batch.assert_refused("out.jsonl: it is an input")


def test_two_batches_do_not_write_one_file(random_batch):
    random_batch.write(stories(40, 150))
    with random_batch.midway("--parallel", 2) as process:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        random_batch.assert_refused("out.jsonl: another batch")


def test_a_terminal_gets_a_bar_that_is_cleared_at_the_end(random_batch):
    random_batch.write(stories(12, 300))
    program, *words = random_batch.command("--parallel", 2)
    child = pexpect.spawn(program, words, env=os.environ | {"TERM": "xterm"}, encoding="utf-8", timeout=120)
    shown = child.read()
    assert child.wait() == 0
    counts = [int(count) for count in re.findall(r"answering [^\r]* (\d+)/12, \w+ left", shown)]
    assert counts == sorted(counts) and counts[0] < counts[-1]
    assert re.fullmatch(r"[^\n]*out.jsonl: 12 answered, 0 failed\r\n", shown.rpartition("\x1b[2K")[2])
