"""A server process, and replies in a form that is the same whole and streamed."""

import http.client
import json
import re
import subprocess
import tempfile
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = "tested"


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return found


def connect(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


class Server:
    def __init__(self, hipc, weights, *options):
        options = [str(option) for option in options]
        port = [] if "--port" in options else ["--port", "0"]
        device = [] if "--device" in options else ["--device", "cpu"]
        self.command = [hipc, "serve", "auto", str(weights), "--model-id", MODEL, *device, *port, *options]

    def __enter__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name) / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.command, stderr=log)
        try:
            self.url = until(self.address, "the server to start", seconds=600)[1]
        except BaseException:
            self.process.kill()
            raise
        self.client = connect(self.url)
        return self

    def address(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"(http://\S+)/v1\n", self.log.read_text())

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.client.close()
        with self.folder:
            assert "panicked" not in self.log.read_text(), self.log.read_text()

    def request(self, method, path, body=None, headers=None):
        """The status, headers and body of a reply, for what the official clients do not send."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        content_type = {} if body is None else {"Content-Type": "application/json"}
        with closing(connection):
            connection.request(method, path, None if body is None else json.dumps(body), content_type | (headers or {}))
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def post(self, path, **body):
        status, _, reply = self.request("POST", path, body)
        assert status == 200, reply
        return json.loads(reply)

    def logged(self, *words):
        """The lines of stderr that have all these words."""
        return [line for line in self.log.read_text().split("\n") if all(word in line for word in words)]

    def metrics(self):
        """Samples by their name, less the prefix. Those of `requests_total` go by their outcome."""
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {sample.labels.get("outcome", sample.name.removeprefix("hipc_")): sample.value for sample in samples}

    def await_metrics(self, **wanted):
        return until(lambda: wanted.items() <= (found := self.metrics()).items() and found, wanted)

    def resident_bytes(self):
        return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])


def validated(reply):
    """The clients themselves check no reply against their types."""
    type(reply).model_validate(reply.to_dict(warnings=False))
    return reply


def chat(client, stream=False, **fields):
    [reply] = chats(client, stream, **fields)
    return reply


def complete(client, stream=False, **fields):
    [reply] = completions(client, stream, **fields)
    return reply


def chats(client, stream=False, **fields):
    """One reply for each choice. The counts of tokens in each are those of the whole request."""
    choices, usage = exchange(client.chat.completions, stream, fields)
    return [summary(parts, usage) | chat_choice(parts, stream) for parts in choices]


def completions(client, stream=False, **fields):
    choices, usage = exchange(client.completions, stream, fields)
    return [summary(parts, usage) | completion_choice(parts) for parts in choices]


def chat_choice(parts, stream):
    messages = [part.delta if stream else part.message for part in parts]
    calls = [call for message in messages for call in message.tool_calls or []]
    if stream:
        calls = joined(calls)
    assert messages[0].role == "assistant"
    assert len({call.id for call in calls}) == len(calls)
    return {
        "content": "".join(message.content or "" for message in messages),
        "reasoning": "".join(getattr(message, "reasoning_content", "") for message in messages),
        "calls": [(call.function.name, call.function.arguments) for call in calls],
        "logprobs": [token.model_dump() for part in parts if part.logprobs for token in part.logprobs.content],
    }


def joined(deltas):
    """Whole calls. The first delta of each has its id and name, and the others have only more of its arguments."""
    calls = []
    for delta in deltas:
        if delta.index == len(calls):
            assert delta.id and delta.type == "function" and delta.function.name
            delta.function.arguments = delta.function.arguments or ""
            calls.append(delta)
        else:
            assert delta.index == len(calls) - 1 and not delta.id and not delta.function.name
            calls[-1].function.arguments += delta.function.arguments
    return calls


def completion_choice(parts):
    columns = [part.logprobs for part in parts if part.logprobs]
    rows = [row for c in columns for row in zip(c.tokens, c.token_logprobs, c.top_logprobs, c.text_offset, strict=True)]
    return {"content": "".join(part.text for part in parts), "logprobs": rows}


def exchange(endpoint, stream, fields):
    """The parts of each choice, and the usage."""
    fields = {"model": MODEL} | fields
    if stream:
        *chunks, last = endpoint.create(stream=True, stream_options={"include_usage": True}, **fields)
        assert last.choices == [] and all(chunk.id == last.id and chunk.usage is None for chunk in chunks)
        parts = [part for chunk in chunks for part in chunk.choices]
    else:
        last = endpoint.create(**fields)
        # The client's types have no room for the null that OpenAI gives as the first log-probability of an echo.
        if not fields.get("echo"):
            validated(last)
        parts = last.choices
        assert [part.index for part in parts] == list(range(len(parts)))
    count = 1 + max(part.index for part in parts)
    return [[part for part in parts if part.index == index] for index in range(count)], last.usage


def summary(parts, usage):
    assert all(part.finish_reason is None for part in parts[:-1])
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return {"finish": parts[-1].finish_reason, "prompt_tokens": usage.prompt_tokens, "tokens": usage.completion_tokens}


def both(call, client, **fields):
    """The reply, which must be the same whole and streamed."""
    whole = call(client, **fields)
    assert call(client, stream=True, **fields) == whole
    return whole


def user(text):
    return [{"role": "user", "content": text}]
