"""Two replicas behind the shipped HAProxy configuration, of which only the ports are changed."""

import http.client
import itertools
import json
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from live import MODEL, connect, until, user

CONFIG = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"
SESSIONS = [f"session {number}" for number in range(24)]
FIELDS = {"model": MODEL, "messages": user("hello"), "temperature": 0, "max_tokens": 12}


@pytest.fixture
def replicas(serve, tiny):
    weights = tiny("llama")
    return {name: serve(weights, "--threads", 1, "--context", 100_000, "--cache-tokens", 100_000) for name in ("one", "two")}


@pytest.fixture
def client(replicas, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = CONFIG.read_text().replace("127.0.0.1:8080", f"fd@{listener.fileno()}")
        for port, replica in zip((8001, 8002), replicas.values()):
            config = config.replace(f"127.0.0.1:{port}\n", replica.url.removeprefix("http://") + "\n")
        (tmp_path / "haproxy.cfg").write_text(config)
        with subprocess.Popen(["haproxy", "-db", "-f", tmp_path / "haproxy.cfg"], pass_fds=[listener.fileno()]) as router:
            try:
                with connect(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                    yield client
            finally:
                router.terminate()


def ask(client, **fields):
    """The replica that answered, and its answer."""
    response = client.chat.completions.with_raw_response.create(**FIELDS, **fields)
    return response.headers["x-replica"], response.parse().choices[0].message.content


def test_a_session_stays_on_one_replica(client):
    homes = [ask(client, extra_headers={"X-Session-Id": session})[0] for session in SESSIONS]
    assert set(homes) == {"one", "two"}
    assert [ask(client, user=session)[0] for session in SESSIONS] == homes
    assert [ask(client, prompt_cache_key=session, user="someone")[0] for session in SESSIONS] == homes
    assert {ask(client)[0] for _ in range(8)} == {"one", "two"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_router_is_cancelled_on_its_replica(client, replicas, stream):
    def total(name):
        return sum(replica.metrics()[name] for replica in replicas.values())

    body = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": stream}
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    until(lambda: total("requests_running") == 1, "the request to run")
    connection.close()
    until(lambda: total("cancelled") == 1 and total("requests_running") == 0, "the request to be cancelled")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_a_replica_fails_no_request(client, replicas, serve, tiny, how):
    expected = replicas["one"].client.chat.completions.create(**FIELDS).choices[0].message.content
    answers, done = [], threading.Event()

    def keep_asking(sessions):
        for session in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(sessions)):
            answers.append(ask(client, user=session))

    def await_more(count):
        wanted = len(answers) + count
        until(lambda: len(answers) >= wanted or any(task.done() for task in tasks), "answers")

    with ThreadPoolExecutor(6) as pool:
        tasks = [pool.submit(keep_asking, SESSIONS[at::6]) for at in range(6)]
        try:
            await_more(60)
            replicas["one"].process.send_signal(how)
            replicas["one"].process.wait(60)
            await_more(300)
        finally:
            done.set()
    assert [task.exception() for task in tasks] == [None] * 6
    assert set(answers[:60]) == {("one", expected), ("two", expected)}
    assert {content for _, content in answers} == {expected} and {name for name, _ in answers[-100:]} == {"two"}

    serve(tiny("llama"), "--threads", 1, "--port", replicas["one"].url.rpartition(":")[2])
    until(lambda: ask(client)[0] == "one", "the replica to be taken back")
