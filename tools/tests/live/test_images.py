"""Images in requests. The replies of tiny models are held to the goldens of transformers."""

import http.client
import json
import socket
from contextlib import closing

import pytest
from live import MODEL, Server, both, chat, until, user
from pictures import SMALL, TALL, TOWERS, WIDE, data_url, encoded, golden_chats, image_part, noise, png, text_part
from protocols import connect_anthropic, message, respond

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
# One cuts an image into tiles, one attends both ways within it, and one gives it positions in two dimensions.
CASES = ["smolvlm", "gemma3", "qwen35"]
CHATS = ["one image", "two images", "a later turn"]
# Of a log-probability. The goldens are of f32, as the reference is, and the CPU rounds activations to bf16.
REFERENCE_LIMIT, CPU_LIMIT = 1e-3, 0.2
REPLY_TOKENS = 8
# It makes a prompt long enough for `--cache-dir`.
LONG_QUESTION = "what is on the left of the red box? " * 12


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def seer(hipc, case):
    with Server(hipc, TOWERS / case, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def server(hipc):
    with Server(hipc, TOWERS / "qwen35", "--threads", 1) as server:
        yield server


def part(path, url):
    """An image as the protocol at `path` has it."""
    if path == CHAT:
        return image_part(url)
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if url.startswith("data:"):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    return {"type": "image", "source": {"type": "url", "url": url}}


def messages_for(path, golden):
    def translated(role, given):
        if given["type"] == "image":
            return part(path, data_url((TOWERS / given["file"]).read_bytes()))
        if path == RESPONSES:
            return given | {"type": "input_text" if role == "user" else "output_text"}
        return given

    return [turn | {"content": [translated(turn["role"], given) for given in turn["content"]]} for turn in golden["messages"]]


def body_for(path, messages):
    if path == RESPONSES:
        return {"input": messages, "max_output_tokens": REPLY_TOKENS}
    return {"messages": messages, "max_tokens": REPLY_TOKENS}


def refusal(server, path, url):
    status, _, reply = server.request("POST", path, body_for(path, user([part(path, url)])))
    assert status == 400, reply
    return json.loads(reply)["error"]


def greedy(server, messages):
    return chat(server.client, messages=messages, temperature=0, max_tokens=REPLY_TOKENS, logprobs=True)


class Look:
    """One question about an image, and the work that it has taken."""

    def __init__(self, server, file, question=LONG_QUESTION):
        before = server.metrics()
        messages = user([image_part(data_url(file)), text_part(question)])
        reply = server.post(CHAT, temperature=0, logprobs=True, **body_for(CHAT, messages))
        self.choices = reply["choices"]
        self.prompt_tokens = reply["usage"]["prompt_tokens"]
        self.cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        after = server.await_metrics(prompt_tokens_total=before["prompt_tokens_total"] + self.prompt_tokens)
        self.pictures = after["pictures_total"] - before["pictures_total"]


# Replies


@pytest.mark.parametrize("name", CHATS)
def test_every_protocol_gives_the_greedy_reply_of_transformers(seer, case, name):
    golden = golden_chats(case)[name]
    fields = {"temperature": 0, "max_tokens": REPLY_TOKENS, "logprobs": True}
    reply = both(chat, seer.client, messages=messages_for(CHAT, golden), **fields)
    assert [token["logprob"] for token in reply["logprobs"]] == pytest.approx(golden["logprobs"], abs=CPU_LIMIT)
    spelt = [seer.post("/detokenize", tokens=[token])["prompt"] for token in golden["reply"]]
    assert [token["token"] for token in reply["logprobs"]] == spelt

    expected = (reply["content"], golden["prompt_tokens"], REPLY_TOKENS)
    replies = [reply, respond(seer.client, temperature=0, **body_for(RESPONSES, messages_for(RESPONSES, golden)))]
    with connect_anthropic(seer.url) as client:
        replies.append(message(client, extra_body={"temperature": 0}, **body_for(MESSAGES, messages_for(MESSAGES, golden))))
    assert [(reply["content"], reply["prompt_tokens"], reply["tokens"]) for reply in replies] == [expected] * 3


def test_the_reference_has_the_logprobs_of_transformers(serve, case):
    server = serve(TOWERS / case, "--device", "reference")
    for golden in golden_chats(case).values():
        logprobs = [token["logprob"] for token in greedy(server, messages_for(CHAT, golden))["logprobs"]]
        assert logprobs == pytest.approx(golden["logprobs"], abs=REFERENCE_LIMIT)


def test_tokens_are_counted_without_the_tower(seer, case):
    before = seer.metrics()["pictures_total"]
    with connect_anthropic(seer.url) as client:
        for golden in golden_chats(case).values():
            counted = client.messages.count_tokens(model=MODEL, messages=messages_for(MESSAGES, golden))
            assert counted.input_tokens == golden["prompt_tokens"]
            assert seer.post("/tokenize", messages=messages_for(CHAT, golden))["count"] == golden["prompt_tokens"]
    assert seer.metrics()["pictures_total"] == before


def test_the_card_says_that_the_model_sees(server):
    assert server.client.models.retrieve(MODEL).capabilities == ["completion", "vision"]


def test_base64_may_have_line_breaks_no_padding_and_the_wrong_type(server):
    text = encoded(SMALL.read_bytes())
    assert text.endswith("=")
    loose = "data:image/jpeg;base64," + "\n".join(text[at : at + 76] for at in range(0, len(text), 76)).rstrip("=")
    assert greedy(server, user([image_part(loose)])) == greedy(server, user([image_part(data_url(SMALL.read_bytes()))]))


def test_an_image_in_a_result_is_shown_in_a_message_after_it(server):
    url = data_url(TALL.read_bytes())
    call = {"id": "call", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    opening = [*user("look"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    note = "[The tool gave an image here, which the next message shows.]"
    expected = greedy(server, [*opening, {"role": "tool", "tool_call_id": "call", "content": note}, *user([image_part(url)])])
    assert greedy(server, [*opening, {"role": "tool", "tool_call_id": "call", "content": [image_part(url)]}]) == expected

    items = [
        {"type": "function_call", "call_id": "call", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call", "output": [part(RESPONSES, url)]},
    ]
    turns = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call", "name": "look", "input": {}}]},
        *user([{"type": "tool_result", "tool_use_id": "call", "content": [part(MESSAGES, url)]}]),
    ]
    replies = [respond(server.client, temperature=0, **body_for(RESPONSES, [*user("look"), *items]))]
    with connect_anthropic(server.url) as client:
        replies.append(message(client, extra_body={"temperature": 0}, **body_for(MESSAGES, [*user("look"), *turns])))
    assert [(reply["content"], reply["prompt_tokens"]) for reply in replies] == [(expected["content"], expected["prompt_tokens"])] * 2


def test_a_result_that_cannot_be_seen_does_not_end_an_agents_work(server, trip_server):
    note = "[The tool gave an image or a file here, which this model cannot see.]"
    for asked, file in [(trip_server, TALL.read_bytes()), (server, b"Buy milk.")]:
        prompts = [
            asked.post("/tokenize", messages=[*user("look"), {"role": "tool", "tool_call_id": "call", "content": content}])["tokens"]
            for content in ([image_part(data_url(file))], note)
        ]
        assert prompts[0] == prompts[1]


# Refusals


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_nothing_is_fetched_and_no_file_is_opened(server, path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        for url in (f"http://{address}/wide.png", f"https://{address}/wide.png;base64,AAAA", WIDE.as_uri(), str(WIDE)):
            assert "fetches nothing" in refusal(server, path, url)["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        pytest.param("data:image/png;base64,not*base64", "not base64", id="bad base64"),
        pytest.param(data_url(b""), "empty", id="empty"),
        pytest.param(data_url(b"Buy milk, and then some bread."), "not a PNG, JPEG", id="no image"),
        pytest.param(data_url(WIDE.read_bytes()[:1000]), "cut short", id="truncated"),
        pytest.param(data_url(png(20_000, 20_000, [])), "megapixels", id="too many pixels"),
        pytest.param(data_url(png(70_000, 1, [])), "a side may have", id="too long a side"),
    ],
)
def test_a_bad_image_is_refused_with_its_place_and_the_cause(server, url, cause):
    places = {CHAT: "messages[0].content[0].image_url", RESPONSES: "input[0].content[0].image_url"}
    for path, place in places.items():
        error = refusal(server, path, url)
        assert (error["code"], error["param"]) == ("invalid_image", place) and cause in error["message"]
    said = refusal(server, MESSAGES, url)["message"]
    assert "messages[0].content[0].source.data" in said and cause in said
    assert server.request("GET", "/health")[0] == 200


def test_only_a_user_or_a_tool_shows_an_image(server):
    messages = [{"role": "system", "content": [image_part(data_url(SMALL.read_bytes()))]}, *user("Hi")]
    status, _, reply = server.request("POST", CHAT, {"messages": messages})
    assert (status, json.loads(reply)["error"]["param"]) == (400, "messages[0].content[0]")


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_model_that_cannot_see_says_so(trip_server, path):
    assert "this model takes no images" in refusal(trip_server, path, data_url(SMALL.read_bytes()))["message"]


def test_a_body_may_be_larger_where_a_model_sees(server, trip_server):
    def status_for(asked, length):
        """Only the head is sent, since a refusal does not wait for the body."""
        with closing(http.client.HTTPConnection(asked.url.removeprefix("http://"), timeout=120)) as connection:
            connection.request("POST", CHAT, headers={"Content-Type": "application/json", "Content-Length": length})
            return connection.getresponse().status

    url = data_url(noise(1600, 1400))
    assert len(url) > 8 << 20
    assert greedy(server, user([image_part(url)]))["tokens"] > 0
    assert status_for(trip_server, (8 << 20) + 1) == status_for(server, (64 << 20) + 1) == 413


# Saved prefixes


def test_a_saved_prefix_spares_the_tower_and_tells_images_apart(seer):
    one, other = (noise(60, 40, seed) for seed in (1, 2))
    first = Look(seer, one)
    again = Look(seer, one)
    assert first.pictures > 0 and again.pictures == 0
    assert again.cached > len(LONG_QUESTION) // 2 and again.choices == first.choices

    another = Look(seer, other)
    assert (another.prompt_tokens, another.pictures) == (first.prompt_tokens, first.pictures)
    assert another.cached < 20 and another.choices != first.choices


def test_a_later_turn_runs_the_tower_only_for_its_own_image(seer):
    one, other = (noise(40, 60, seed) for seed in (3, 4))
    first = Look(seer, one, "what?")
    before = seer.metrics()
    earlier = [*user([image_part(data_url(one)), text_part("what?")]), {"role": "assistant", "content": "a box."}]
    reply = greedy(seer, [*earlier, *user([image_part(data_url(other))])])
    after = seer.await_metrics(prompt_tokens_total=before["prompt_tokens_total"] + reply["prompt_tokens"])
    assert after["pictures_total"] - before["pictures_total"] == first.pictures


def test_a_prefix_on_disk_does_the_same_after_a_restart(serve, case, tmp_path):
    one, other = (noise(60, 40, seed) for seed in (1, 2))
    words = [TOWERS / case, "--threads", 1, "--cache-dir", tmp_path]
    earlier = serve(*words)
    first = Look(earlier, one)
    until(lambda: list(tmp_path.rglob("*.point")), "the prefix to be written")
    earlier.process.terminate()
    earlier.process.wait()

    later = serve(*words)
    another = Look(later, other)
    assert (another.cached, another.pictures) == (0, first.pictures) and another.choices != first.choices
    again = Look(later, one)
    assert again.cached >= 256 and again.pictures == 0 and again.choices == first.choices
