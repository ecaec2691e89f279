"""A server process, and replies in a form that is the same whole and streamed."""

import re
import subprocess
import tempfile
import time
import urllib.request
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
        self.command = [hipc, "serve", "auto", str(weights), "--device", "cpu", "--model-id", MODEL, *port, *options]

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


def chat(client, stream=False, **fields):
    parts, usage = exchange(client.chat.completions, stream, fields)
    messages = [part.delta if stream else part.message for part in parts]
    calls = [call for message in messages for call in message.tool_calls or []]
    assert messages[0].role == "assistant"
    assert len({call.id for call in calls}) == len(calls)
    assert not stream or [call.index for call in calls] == list(range(len(calls)))
    return summary(parts, usage) | {
        "content": "".join(message.content or "" for message in messages),
        "reasoning": "".join(getattr(message, "reasoning_content", "") for message in messages),
        "calls": [(call.function.name, call.function.arguments) for call in calls],
        "logprobs": [token.model_dump() for part in parts if part.logprobs for token in part.logprobs.content],
    }


def complete(client, stream=False, **fields):
    parts, usage = exchange(client.completions, stream, fields)
    columns = [part.logprobs for part in parts if part.logprobs]
    rows = [row for c in columns for row in zip(c.tokens, c.token_logprobs, c.top_logprobs, c.text_offset, strict=True)]
    return summary(parts, usage) | {"content": "".join(part.text for part in parts), "logprobs": rows}


def exchange(endpoint, stream, fields):
    if not stream:
        whole = endpoint.create(model=MODEL, **fields)
        # The client itself checks no reply against its types.
        type(whole).model_validate(whole.to_dict())
        return whole.choices, whole.usage
    *chunks, last = endpoint.create(model=MODEL, stream=True, stream_options={"include_usage": True}, **fields)
    assert last.choices == [] and all(chunk.id == last.id and chunk.usage is None for chunk in chunks)
    return [chunk.choices[0] for chunk in chunks], last.usage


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
