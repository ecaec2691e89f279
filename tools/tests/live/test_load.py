"""Many clients, too little room, and clients and servers that go away."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from live import MODEL, chat, complete, user

CLIENTS, ROUNDS = 32, 5
SCHEMA = {"type": "array", "items": {"enum": ["yes", "no", 1, None]}, "minItems": 3, "maxItems": 8}


def mixed_request(index):
    """Chats and completions, greedy and sampled, short and long, many of which share their start with others."""
    pick = random.Random(index)

    def words(source, most):
        return "".join(source.choices("abcdefgh é", k=source.randint(1, most)))

    shared = words(random.Random(pick.randrange(6)), 120)
    fields = {"seed": index, "temperature": pick.choice([0, 0.8, 1.5]), "max_tokens": pick.choice([1, 8, 30, 130])}
    fields |= pick.choice([{}, {"top_p": 0.8}, {"frequency_penalty": 0.5}, {"stop": ["a", "e"]}, {"extra_body": {"top_k": 5}}])
    if index % 50 == 1:
        # It starts small and outgrows its share, so someone must be preempted.
        return complete, {"prompt": f"long {index}", "seed": index, "max_tokens": 450, "extra_body": {"ignore_eos": True}}
    if pick.random() < 0.3:
        more = pick.choice([{"extra_body": {"ignore_eos": True}}, {"logprobs": 2}])
        return complete, fields | {"prompt": shared + words(pick, 30)} | more
    form = {"response_format": {"type": "json_schema", "json_schema": {"name": "votes", "schema": SCHEMA}}}
    messages = [{"role": "system", "content": shared}, *user(words(pick, 30))]
    return chat, fields | {"messages": messages} | pick.choice([{}, {}, {"logprobs": True}, form])


def answer(client, index, stream):
    call, fields = mixed_request(index)
    return call(client, stream, **fields)


def abandon(client, index):
    """Leaves a long stream, before its first token or after a few."""
    endless = {"stream": True, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with client.completions.create(model=MODEL, prompt=f"request {index} " * 8, **endless) as stream:
        list(zip(range(index // 10 % 4), stream))


@pytest.mark.parametrize(("name", "options"), [("llama", []), ("gemma4-e", []), ("qwen35", ["--draft", "ngram", "--draft-len", 3])])
def test_a_crowd_gets_solo_replies_and_leaks_nothing(serve, tiny, pytestconfig, name, options):
    weights, total = tiny(name), pytestconfig.getoption("--requests")
    # Room for about four requests, of which sixteen may run.
    crowded = serve(weights, "--threads", 1, "--cache-tokens", 640, "--parallel", 16, *options)
    solo = serve(weights, "--threads", 1, "--parallel", 1, "--prefixes", 0)

    def act(index):
        return abandon(crowded.client, index) if index % 10 == 0 else answer(crowded.client, index, index % 3 == 0)

    sizes = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for number in range(ROUNDS):
            indices = range(number * total // ROUNDS, (number + 1) * total // ROUNDS)
            for index, reply in zip(indices, list(pool.map(act, indices))):
                assert index % 10 == 0 or reply == answer(solo.client, index, stream=False), index
            metrics = crowded.await_metrics(requests_running=0, requests_waiting=0)
            assert metrics["pages_free"] + metrics["pages_cached"] == metrics["pages"]
            sizes.append(crowded.resident_bytes())

    print(f"{name}: resident MB after each round: {[round(size / 1e6, 1) for size in sizes]}, {metrics['preemptions_total']} preemptions")
    assert metrics["finished"] + metrics["cancelled"] == total
    assert metrics["cancelled"] >= total // 20 and metrics["preemptions_total"] > 0 and metrics["cached_tokens_total"] > 0
    assert (metrics["drafted_tokens_total"] > 0) == bool(options)
    # The first rounds compile tapes and fill the allocator's pools.
    assert sizes[-1] <= sizes[1] + 4e6


def test_a_prefix_saves_work_and_changes_no_bit(serve, tiny):
    for name in ["llama", "gemma4-e", "qwen35"]:
        warm, cold = serve(tiny(name), "--threads", 1).client, serve(tiny(name), "--threads", 1, "--prefixes", 0).client
        messages, known = [], 0
        for turn in range(3):
            messages += user(f"turn {turn}: " + "some words " * 15)
            fields = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 9, "logprobs": True, "top_logprobs": 20}
            reply, fresh = warm.chat.completions.create(**fields), cold.chat.completions.create(**fields)
            assert reply.choices == fresh.choices
            assert reply.usage.prompt_tokens_details.cached_tokens >= known, name
            assert fresh.usage.prompt_tokens_details.cached_tokens == 0
            known = reply.usage.prompt_tokens - len("_assistant:")
            messages.append(reply.choices[0].message)


def test_sigterm_lets_running_and_waiting_requests_finish(serve, tiny):
    server = serve(tiny("llama"), "--threads", 1, "--parallel", 1)
    fields = {"prompt": "a", "max_tokens": 1000, "stream": True, "extra_body": {"ignore_eos": True}}
    streams = [server.client.completions.create(model=MODEL, **fields) for _ in range(6)]
    server.process.send_signal(signal.SIGTERM)
    assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 6
    assert server.process.wait(60) == 0
