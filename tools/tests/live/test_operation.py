"""What the operator of a server sets and sees: other origins, the log, and several models."""

import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from live import MODEL, chat, complete, until, user
from protocols import connect_anthropic, message, respond
from trip import CHATML, prompt_of

KEY = "sk-tested"
APP = "https://app.example"
ENDLESS = {"prompt": "a", "stream": True, "extra_body": {"ignore_eos": True}}


def preflight(server, origin, path="/v1/chat/completions"):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, content-type, x-api-key"}
    return server.request("OPTIONS", path, headers={"Origin": origin} | asked)


def listed(header):
    return {word.strip().lower() for word in header.split(",")}


def test_the_origins_that_are_named_may_read_replies(serve, tiny):
    origins = [APP, "http://localhost:5173"]
    server = serve(tiny("llama"), "--api-key", KEY, "--cors", origins[0], "--cors", origins[1])
    for origin in origins:
        for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize"):
            status, headers, _ = preflight(server, origin, path)
            assert status in (200, 204) and headers["Access-Control-Allow-Origin"] == origin
            assert "post" in listed(headers["Access-Control-Allow-Methods"])
            assert {"authorization", "content-type", "x-api-key"} <= listed(headers["Access-Control-Allow-Headers"])
        # A page must be able to read a stream and an error too.
        for stream, key, wanted in [(False, KEY, 200), (True, KEY, 200), (False, "wrong", 401)]:
            body = {"prompt": "a", "stream": stream}
            status, headers, _ = server.request("POST", "/v1/completions", body, {"Origin": origin, "Authorization": f"Bearer {key}"})
            assert (status, headers["Access-Control-Allow-Origin"]) == (wanted, origin)
            assert "origin" in listed(headers["Vary"])
    for origin in ("https://other.example", f"{APP}.other.example", "http://app.example", "null"):
        assert "Access-Control-Allow-Origin" not in preflight(server, origin)[1]
        assert "Access-Control-Allow-Origin" not in server.request("GET", "/health", headers={"Origin": origin})[1]


def test_no_origin_may_by_default_and_any_may_with_a_star(serve, tiny):
    assert "Access-Control-Allow-Origin" not in preflight(serve(tiny("llama")), APP)[1]
    assert preflight(serve(tiny("llama"), "--cors", "*"), APP)[1]["Access-Control-Allow-Origin"] in ("*", APP)


def test_each_request_has_one_line_in_the_log(serve, tiny):
    server = serve(tiny("llama"), "--api-key", KEY)
    key = {"Authorization": f"Bearer {KEY}"}
    requests = [
        ("POST", "/v1/completions", {"prompt": "private words", "n": 2}, key, 200),
        ("POST", "/v1/chat/completions", {"messages": user("private words"), "max_tokens": 5, "stream": True}, key, 200),
        ("POST", "/v1/responses", {}, key, 400),
        ("POST", "/v1/messages", {}, {}, 401),
        ("GET", "/v1/models", None, key, 200),
        ("GET", "/v1/nowhere", None, key, 404),
    ]
    for method, path, body, headers, status in requests:
        assert server.request(method, path, body, headers)[0] == status
    until(lambda: all(server.logged(path) for _, path, *_ in requests), "the log", seconds=20)
    for method, path, _, _, status in requests:
        [line] = server.logged(path)
        assert re.search(rf"\b{method} {path}\b.*\b{status}\b", line)
    assert not server.logged(KEY) and not server.logged("private words")


def test_an_unknown_field_is_ignored_and_logged_once(serve, tiny):
    server = serve(tiny("llama"))
    fields = {"messages": user("Hello."), "temperature": 0, "max_tokens": 5}
    for _ in range(3):
        assert chat(server.client, extra_body={"frobnicate": 1}, **fields) == chat(server.client, **fields)
    respond(server.client, input="Hello.", max_output_tokens=1, extra_body={"twiddle": {}})
    with connect_anthropic(server.url) as client:
        message(client, messages=user("Hello."), max_tokens=1, extra_body={"tweak": []})
    until(lambda: server.logged("tweak"), "the log", seconds=20)
    assert [len(server.logged(field)) for field in ("frobnicate", "twiddle", "tweak")] == [1, 1, 1]


def test_control_characters_from_a_client_are_escaped_in_the_log(serve, tiny):
    server = serve(tiny("llama"))
    text = "before\n\r\x1b[2J\x07\x9bafter"
    for body in ({"prompt": "a", text: 1}, {"prompt": "a", "model": text}, {"prompt": "a", "logit_bias": {text: 1}}):
        server.request("POST", "/v1/completions", body)
    until(lambda: len(server.logged("POST /v1/completions")) >= 3, "the log", seconds=20)
    assert server.logged("before") == server.logged("after") != []
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", server.log.read_bytes().decode())


@pytest.fixture
def models(tmp_path):
    """Three checkpoints, each of which answers with its own name."""
    return {name: CHATML.write(tmp_path / name, prompt_of(user("Who?")), name) for name in ("one", "two", "three")}


def who(server, model):
    return chat(server.client, model=model, messages=user("Who?"))["content"]


def loaded(server):
    return {model.id for model in server.client.models.list() if model.loaded}


def test_models_are_listed_and_load_on_demand(serve, models):
    third = str(models["three"])
    server = serve(models["one"], "--model", f"two={models['two']}", "--model", third)
    assert [(model.id, model.loaded) for model in server.client.models.list()] == [(MODEL, True), ("two", False), (third, False)]
    assert server.client.models.retrieve("two").loaded is False
    assert who(server, "two") == "two" and loaded(server) == {MODEL, "two"}
    assert (who(server, third), who(server, MODEL)) == ("three", "one") and loaded(server) == {MODEL, "two", third}
    assert server.post("/v1/chat/completions", messages=user("Who?"))["choices"][0]["message"]["content"] == "one"

    response = server.client.responses.create(model="two", input="Who?")
    assert (response.model, response.output_text) == ("two", "two")
    with connect_anthropic(server.url) as client:
        assert message(client, model="two", messages=user("Who?"), thinking={"type": "adaptive"})["content"] == "two"
    with pytest.raises(openai.NotFoundError) as error:
        who(server, "four")
    assert error.value.code == "model_not_found"


def test_each_model_has_its_own_tokenizer_and_context(serve, tiny, models):
    server = serve(models["one"], "--model", f"latin={tiny('llama')}")
    replies = [server.post("/tokenize", model=model, prompt="é") for model in (MODEL, "latin")]
    assert [(reply["tokens"][-1], reply["max_model_len"]) for reply in replies] == [("é".encode()[-1], 4096), (ord("é"), 1024)]


def test_the_model_that_was_used_longest_ago_is_unloaded(serve, models):
    server = serve(models["one"], "--model", f"two={models['two']}", "--model", f"three={models['three']}", "--max-loaded", 2)
    steps = [
        ("two", "two", {MODEL, "two"}),
        (MODEL, "one", {MODEL, "two"}),
        ("three", "three", {MODEL, "three"}),
        ("two", "two", {"three", "two"}),
        (MODEL, "one", {"two", MODEL}),
    ]
    for model, answer, resident in steps:
        assert (who(server, model), loaded(server)) == (answer, resident)
    assert server.request("GET", "/health")[0] == 200


def test_a_crowd_that_wants_more_models_than_fit_is_answered(serve, models):
    server = serve(models["one"], "--model", f"two={models['two']}", "--model", f"three={models['three']}", "--max-loaded", 1)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda model: who(server, model), [MODEL, "two", "three"] * 6))
    assert answers == ["one", "two", "three"] * 6 and len(loaded(server)) == 1


def test_a_request_waits_while_a_busy_model_finishes(serve, tiny):
    room = ["--context", 100_000, "--cache-tokens", 100_000]
    server = serve(tiny("llama"), "--threads", 1, *room, "--model", f"other={tiny('qwen35')}", "--max-loaded", 1)

    def ask_other():
        return complete(server.client, model="other", prompt="a", max_tokens=3, extra_body={"ignore_eos": True})["tokens"]

    with ThreadPoolExecutor(1) as pool:
        with server.client.completions.create(model=MODEL, max_tokens=100_000, **ENDLESS) as stream:
            waiting = pool.submit(ask_other)
            assert all(next(stream).choices[0].finish_reason is None for _ in range(1000))
            assert not waiting.done() and loaded(server) == {MODEL}
        assert waiting.result() == 3 and loaded(server) == {"other"}

        stream = server.client.completions.create(model=MODEL, max_tokens=1000, stream_options={"include_usage": True}, **ENDLESS)
        waiting = pool.submit(ask_other)
        assert list(stream)[-1].usage.completion_tokens == 1000
        assert waiting.result() == 3


def test_a_model_stays_if_nobody_waits_for_its_room_any_more(serve, tiny):
    room = ["--context", 100_000, "--cache-tokens", 100_000]
    server = serve(tiny("llama"), "--threads", 1, *room, "--model", f"other={tiny('qwen35')}", "--max-loaded", 1)
    with server.client.completions.create(model=MODEL, max_tokens=100_000, **ENDLESS):
        with pytest.raises(openai.APITimeoutError):
            server.client.completions.create(model="other", prompt="a", timeout=0.3)
        assert complete(server.client, prompt="a", max_tokens=3, extra_body={"ignore_eos": True})["tokens"] == 3
    assert "Unloading" not in server.log.read_text()


def test_a_request_with_many_replies_queues_only_as_many_as_run(serve, tiny):
    server = serve(tiny("llama"), "--parallel", 2, "--context", 100_000, "--cache-tokens", 100_000)
    with server.client.completions.create(model=MODEL, max_tokens=50_000, n=200, **ENDLESS):
        server.await_metrics(requests_running=2, requests_waiting=0)
    reply = server.client.completions.create(model=MODEL, prompt=["a", "bc"], n=3, max_tokens=2, extra_body={"ignore_eos": True})
    assert ([choice.index for choice in reply.choices], reply.usage.completion_tokens) == (list(range(6)), 12)


def test_a_model_that_cannot_be_loaded_fails_only_its_own_requests(serve, models):
    server = serve(models["one"], "--model", f"two={models['two']}", "--max-loaded", 1)
    weights = models["two"] / "model.safetensors"
    aside = weights.rename(weights.with_name("aside"))
    with pytest.raises(openai.InternalServerError):
        who(server, "two")
    assert who(server, MODEL) == "one"
    aside.rename(weights)
    assert who(server, "two") == "two"


def test_aliases_name_the_first_model(serve, models):
    server = serve(models["one"], "--alias", "default", "--alias", "claude-*", "--model", f"claude-two={models['two']}")
    assert [who(server, model) for model in (MODEL, "default", "claude-any-5", "claude-two")] == ["one", "one", "one", "two"]
    for model in ("defaults", "claude", "my-claude-5"):
        with pytest.raises(openai.NotFoundError):
            who(server, model)
