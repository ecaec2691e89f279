"""Several choices and prompts, biases, and the log-probabilities of a prompt, on tiny random models."""

import json

import openai
import pytest
from live import FIXTURES, MODEL, both, chat, chats, complete, completions, user

VOCABULARY = json.loads((FIXTURES / "text" / "tokenizer.json").read_text())["model"]["vocab"]
BOS = VOCABULARY["<s>"]
ENDLESS = {"extra_body": {"ignore_eos": True}}
# Special tokens have no text, so a reply without them can be turned back into its ids.
NO_SPECIALS = {"logit_bias": dict.fromkeys("0123", -100)}
# Attention over everything, windows, and recurrent states: each keeps a prefix in its own way.
MODELS = ["llama", "gemma4-e", "qwen35"]


def ids_of(text):
    return [BOS, *map(ord, text)]


@pytest.fixture
def client(serve, tiny):
    return serve(tiny("llama"), "--threads", 1, "--parallel", 4).client


@pytest.mark.parametrize(("call", "fields"), [(chats, {"messages": user("Hello.")}), (completions, {"prompt": "Hello."})])
def test_choices_differ_under_a_seed_and_repeat_with_it(client, call, fields):
    fields = fields | {"temperature": 1.5, "max_tokens": 12} | ENDLESS
    # There are more choices than may run at once.
    choices = both(call, client, n=6, seed=5, **fields)
    assert len({choice["content"] for choice in choices}) == 6
    [alone] = call(client, seed=5, **fields)
    assert choices[0] == alone | {"tokens": 6 * 12}
    assert call(client, n=6, seed=500, **fields) != choices
    assert len({choice["content"] for choice in call(client, n=3, **fields | {"temperature": 0})}) == 1


def test_the_accumulator_of_the_client_keeps_choices_apart(client):
    fields = {"model": MODEL, "messages": user("Hello."), "n": 3, "seed": 1, "temperature": 1.5, "max_tokens": 12} | ENDLESS
    with client.chat.completions.stream(**fields) as stream:
        stream.until_done()
        streamed = [choice.message.content for choice in stream.current_completion_snapshot.choices]
    assert streamed == [choice["content"] for choice in chats(client, **fields)]


@pytest.mark.parametrize("name", MODELS)
def test_the_prompt_of_several_choices_runs_once(serve, tiny, name):
    server = serve(tiny(name), "--threads", 1)
    prompt = ids_of("some words " * 30)
    choices = completions(server.client, prompt=prompt, n=4, max_tokens=5, temperature=0, logprobs=2, **ENDLESS)
    assert (choices[0]["prompt_tokens"], choices[0]["tokens"]) == (len(prompt), 20)
    assert choices == [choices[0]] * 4
    metrics = server.await_metrics(requests_running=0, generated_tokens_total=20)
    assert len(prompt) <= metrics["prompt_tokens_total"] - metrics["cached_tokens_total"] < 1.25 * len(prompt)


def test_a_client_that_leaves_frees_all_its_choices(serve, tiny):
    server = serve(tiny("llama"), "--threads", 1, "--parallel", 2, "--context", 100_000, "--cache-tokens", 100_000)
    with server.client.completions.create(model=MODEL, prompt=["a", "b"], n=3, max_tokens=100_000, stream=True, **ENDLESS) as stream:
        next(stream)
    metrics = server.await_metrics(requests_running=0, requests_waiting=0, cancelled=1)
    assert metrics["pages_free"] + metrics["pages_cached"] == metrics["pages"]


def test_a_list_of_prompts_gives_what_each_gives_alone(client):
    texts = ["one", "and two", "or, at last, three"]
    fields = {"temperature": 0, "max_tokens": 6, "logprobs": 1} | ENDLESS
    alone = [complete(client, prompt=text, **fields) for text in texts]
    prompt_tokens = sum(len(ids_of(text)) for text in texts)
    for prompts in (texts, [ids_of(text) for text in texts]):
        for n in (1, 2):
            usage = {"prompt_tokens": prompt_tokens, "tokens": 3 * n * 6}
            assert both(completions, client, prompt=prompts, n=n, **fields) == [reply | usage for reply in alone for _ in range(n)]


def test_a_bias_is_added_to_the_logits(client):
    fields = {"prompt": "Hello.", "temperature": 0, "max_tokens": 1}
    [(_, _, top, _)] = complete(client, logprobs=20, **fields, **ENDLESS)["logprobs"]
    ranked = sorted(top, key=top.get, reverse=True)
    best, second = ranked[:2]
    gap = top[best] - top[second]
    for token, bias, winner in [(second, 0.9 * gap, best), (second, 1.1 * gap, second), (best, -100, second)]:
        assert both(complete, client, logit_bias={str(VOCABULARY[token]): bias}, **fields)["content"] == winner
    forced = both(chat, client, messages=user("Hello."), logit_bias={str(ord("x")): 100}, temperature=1, max_tokens=8)
    assert forced["content"] == "x" * 8


@pytest.mark.parametrize("name", MODELS)
def test_an_echo_has_the_logprobs_that_generation_gives(serve, tiny, name):
    client = serve(tiny(name), "--threads", 1).client
    start = "Once"
    # It is long enough to take several chunks of prefill, and it stays in the prefix cache, which has no logits.
    reply = complete(client, prompt=start, temperature=1, seed=3, max_tokens=600, logprobs=3, **NO_SPECIALS)
    text = start + reply["content"]
    for prompt in (ids_of(text), text):
        echo = both(complete, client, prompt=prompt, echo=True, max_tokens=0, logprobs=3)
        assert (echo["content"].removeprefix("<s>"), echo["finish"], echo["tokens"]) == (text, "length", 0)
        first, *rows = echo["logprobs"]
        assert first[1:3] == (None, None) and len(rows) == len(text)
        assert [row[:3] for row in rows[len(start) :]] == [row[:3] for row in reply["logprobs"]]
        assert all(echo["content"][offset:].startswith(token) for token, _, _, offset in rows)


def test_an_echo_comes_before_the_reply(client):
    fields = {"prompt": "Once", "temperature": 0, "max_tokens": 5} | NO_SPECIALS
    reply = complete(client, logprobs=2, **fields)
    assert both(complete, client, echo=True, **fields)["content"] == "Once" + reply["content"]
    for echo in both(completions, client, echo=True, logprobs=2, n=2, **fields):
        assert len(echo["logprobs"]) == len(ids_of("Once")) + 5
        assert [row[:3] for row in echo["logprobs"][-5:]] == [row[:3] for row in reply["logprobs"]]


def test_an_echo_has_a_row_for_a_stop_token(client):
    """lm-evaluation-harness asks for one token and drops the last row, so without this one it would drop the prompt's."""
    echo = both(complete, client, prompt=ids_of("Once"), echo=True, logprobs=1, max_tokens=1, logit_bias={str(VOCABULARY["</s>"]): 100})
    assert (echo["finish"], len(echo["logprobs"])) == ("stop", len(ids_of("Once")) + 1)


def test_what_cannot_be_honoured_is_refused_by_name(client):
    cases = [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"n": 1_000_000}, "n"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["fits", "word " * 1000]}, "prompt"),
        ({"logit_bias": {"256": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"97": 101}}, "logit_bias"),
        ({"extra_body": {"stop_token_ids": [-1]}}, "stop_token_ids"),
    ]
    for fields, param in cases:
        with pytest.raises(openai.BadRequestError) as error:
            complete(client, **{"prompt": "a"} | fields)
        assert error.value.param.startswith(param), fields
