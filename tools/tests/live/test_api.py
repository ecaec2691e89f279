"""The API on published weights."""

import collections
import json
import math
import re
import subprocess
from typing import Literal

import openai
import pydantic
import pytest
from live import MODEL, Server, both, chat, complete, connect, user

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRANCE = user("What is the capital of France?")
KEY = "sk-tested"


@pytest.fixture(scope="module")
def server(hipc):
    with Server(hipc, WEIGHTS, "--api-key", KEY, "--context", 1024, "--parallel", 4) as server:
        yield server


@pytest.fixture
def client(server):
    with connect(server.url, KEY) as client:
        yield client


def test_a_chat_answers_paris(client):
    reply = both(chat, client, messages=FRANCE, temperature=0)
    assert (reply["content"], reply["finish"]) == ("The capital of France is Paris.", "stop")
    parts = user([{"type": "text", "text": FRANCE[0]["content"]}])
    assert chat(client, messages=parts, temperature=0, n=1, user="someone", stop=None) == reply


def test_a_seeded_reply_is_that_of_hipc_run(client, hipc):
    options = ["--temp", "1.2", "--top-k", "40", "--top-p", "0.9", "--min-p", "0.01", "--repetition-penalty", "1.1"]
    command = [hipc, "run", "auto", WEIGHTS, "--device", "cpu", "-p", "Name a bird.", "-n", "16", "--seed", "7", "--json"]
    run = json.loads(subprocess.run(command + options, check=True, capture_output=True).stdout)
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1}
    fields = {"messages": user("Name a bird."), "temperature": 1.2, "top_p": 0.9, "max_tokens": 16, "extra_body": extra}
    reply = both(chat, client, seed=7, **fields)
    assert (reply["content"], reply["prompt_tokens"], reply["tokens"]) == (run["text"], len(run["prompt_tokens"]), len(run["tokens"]))
    assert chat(client, seed=8, **fields)["content"] != reply["content"]


def test_limits_and_stops_end_a_reply(client):
    for limit in ("max_tokens", "max_completion_tokens"):
        reply = chat(client, messages=FRANCE, temperature=0, **{limit: 3})
        assert (reply["content"], reply["finish"], reply["tokens"]) == ("The capital of", "length", 3)
    for stop in ("ance is", ["of Spain", "ance is"]):
        reply = both(chat, client, messages=FRANCE, temperature=0, stop=stop)
        assert (reply["content"], reply["finish"], reply["tokens"]) == ("The capital of Fr", "stop", 5)


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1)])
def test_penalties_follow_the_formula_of_openai(client, presence, frequency):
    fields = {"presence_penalty": presence, "frequency_penalty": frequency, "extra_body": {"ignore_eos": True}}
    rows = complete(client, prompt="a, b, a, b, a, b,", temperature=0, logprobs=20, max_tokens=24, **fields)["logprobs"]
    counts = collections.Counter()
    for token, _, top, _ in rows:
        scores = {other: logprob - presence * (counts[other] > 0) - frequency * counts[other] for other, logprob in top.items()}
        assert token == max(scores, key=scores.get)
        counts[token] += 1
    assert any(logprob < max(top.values()) for _, logprob, top, _ in rows)


def test_logprobs_describe_the_reply(client):
    reply = both(chat, client, messages=FRANCE, temperature=0, logprobs=True, top_logprobs=3)
    assert b"".join(bytes(token["bytes"]) for token in reply["logprobs"]).decode() == reply["content"]
    for token in reply["logprobs"]:
        top = [other["logprob"] for other in token["top_logprobs"]]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] == token["logprob"]
        assert sum(map(math.exp, top)) < 1.001


def test_a_completion_continues_its_text(client):
    reply = both(complete, client, prompt="1, 2, 3, 4,", temperature=0, logprobs=1)
    assert reply["content"].startswith(" 5, 6, 7") and (reply["finish"], reply["tokens"]) == ("length", 16)
    for token, logprob, top, offset in reply["logprobs"]:
        assert top == {token: logprob} and reply["content"][offset:].startswith(token)


def test_a_later_turn_reuses_the_earlier_ones(client):
    first = [{"role": "system", "content": "You answer briefly and never guess. " * 20}, *FRANCE]
    opening = client.chat.completions.create(model=MODEL, messages=first, temperature=0)
    later = [*first, opening.choices[0].message, *user("And of Italy?")]
    reply = client.chat.completions.create(model=MODEL, messages=later, temperature=0)
    assert "Rome" in reply.choices[0].message.content
    assert opening.usage.prompt_tokens_details.cached_tokens < 10
    assert reply.usage.prompt_tokens_details.cached_tokens >= opening.usage.prompt_tokens - 5


class City(pydantic.BaseModel):
    name: Literal["Berlin", "Paris", "Rome"]
    millions: int = pydantic.Field(ge=1, le=20)


class Country(pydantic.BaseModel):
    capital: City
    code: str = pydantic.Field(pattern="^[A-Z]{2}$")
    in_europe: bool


def test_output_fits_a_schema(client):
    fields = {"model": MODEL, "messages": FRANCE, "temperature": 0, "response_format": Country}
    whole = client.chat.completions.parse(**fields).choices[0]
    assert (whole.message.parsed.capital.name, whole.finish_reason) == ("Paris", "stop")
    with client.chat.completions.stream(**fields) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.message.parsed


def test_json_mode_gives_an_object(client):
    question = user('Repeat this JSON exactly: {"city": "Paris"}')
    reply = chat(client, messages=question, temperature=0, max_tokens=60, response_format={"type": "json_object"})
    assert isinstance(json.loads(reply["content"]), dict)


def test_a_template_with_no_tool_format_gets_constrained_calls(client):
    tools = [{"type": "function", "function": {"name": "look_up", "description": "Finds a city", "parameters": City.model_json_schema()}}]
    fields = {"tools": tools, "temperature": 0, "max_tokens": 60}
    reply = both(chat, client, messages=FRANCE, tool_choice="required", parallel_tool_calls=False, **fields)
    [(name, arguments)] = reply["calls"]
    assert (name, reply["content"], reply["finish"]) == ("look_up", "", "tool_calls")
    City.model_validate_json(arguments)

    call = {"id": "call_0", "type": "function", "function": {"name": name, "arguments": '{"name": "Rome", "millions": 3}'}}
    result = {"role": "tool", "tool_call_id": "call_0", "content": "On the Tiber."}
    history = [*FRANCE, {"role": "assistant", "tool_calls": [call]}, result]
    assert chat(client, messages=history, tool_choice="none", **fields | {"max_tokens": 4})["calls"] == []

    # The template itself would drop the tools and the call.
    root = str(client.base_url).removesuffix("v1/")
    tokens = client.post(f"{root}tokenize", body={"messages": history, "tools": tools}, cast_to=object)["tokens"]
    prompt = client.post(f"{root}detokenize", body={"tokens": tokens}, cast_to=object)["prompt"]
    assert re.search("Finds a city.*capital of France.*look_up.*Rome.*On the Tiber", prompt, re.DOTALL)


def test_the_model_is_listed_and_no_other_is_found(client):
    assert [model.id for model in client.models.list()] == [MODEL] == [client.models.retrieve(MODEL).id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("owner/other")
    with pytest.raises(openai.NotFoundError) as error:
        client.chat.completions.create(model="other", messages=FRANCE)
    assert error.value.code == "model_not_found"


def test_a_wrong_key_is_refused(server):
    with pytest.raises(openai.AuthenticationError) as error:
        chat(server.client, messages=FRANCE)
    assert error.value.code == "invalid_api_key"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"n": 0}, "n", "invalid_value"),
        ({"audio": {"voice": "alloy", "format": "wav"}}, "audio", "unsupported_parameter"),
        ({"modalities": ["text", "audio"]}, "modalities", "unsupported_parameter"),
        ({"temperature": 3}, "temperature", "invalid_value"),
        ({"messages": user("word " * 2000)}, "messages", "context_length_exceeded"),
    ],
)
def test_errors_reach_the_client_with_their_field(client, stream, fields, param, code):
    with pytest.raises(openai.BadRequestError) as error:
        chat(client, stream, **{"messages": FRANCE} | fields)
    assert (error.value.param, error.value.code, error.value.type) == (param, code, "invalid_request_error")
