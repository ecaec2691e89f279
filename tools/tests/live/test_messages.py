"""`/v1/messages`, through the `anthropic` client."""

import anthropic
import pytest
import trip
from live import MODEL, both, user, validated
from protocols import connect_anthropic, message, message_tools
from trip import CHATML, assistant, expected, prompt_of

TOOLS = message_tools(trip.FUNCTIONS)
THINKING = {"type": "enabled", "budget_tokens": 1024}
GREETING = {"messages": user(trip.HELLO), "thinking": THINKING}
OPENING = {"system": trip.RULE, "messages": user(trip.QUESTION), "tools": TOOLS, "thinking": THINKING}
KEY = "sk-tested"


@pytest.fixture
def client(trip_server):
    with connect_anthropic(trip_server.url) as client:
        yield client


def test_a_reply_has_its_thinking_and_its_text(client):
    said = {"reasoning": trip.GREETING_THOUGHT, "content": trip.GREETING}
    wanted = expected(*trip.GREETING_TURN, kinds=["thinking", "text"], finish="end_turn", stop=None, **said)
    assert both(message, client, **GREETING) == wanted
    assert both(message, client, messages=user([{"type": "text", "text": trip.HELLO}]), thinking={"type": "adaptive"}) == wanted


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_takes_back_the_blocks_that_it_gave(client, stream):
    said = {"reasoning": trip.THOUGHT, "content": trip.REMARK, "calls": trip.CALLS}
    kinds = ["thinking", "text", "tool_use", "tool_use"]
    assert message(client, stream, **OPENING) == expected(*trip.CALL_TURN, kinds=kinds, finish="tool_use", stop=None, **said)

    if stream:
        with client.messages.stream(model=MODEL, max_tokens=1000, **OPENING) as events:
            blocks = events.get_final_message().content
    else:
        blocks = client.messages.create(model=MODEL, max_tokens=1000, **OPENING).content
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in zip(blocks[2:], trip.RESULTS)]
    history = [*user(trip.QUESTION), {"role": "assistant", "content": blocks}, *user(results)]
    reply = message(client, stream, **OPENING | {"messages": history})
    said = {"reasoning": trip.LAST_THOUGHT, "content": trip.ANSWER}
    assert reply == expected(*trip.ANSWER_TURN, kinds=["thinking", "text"], finish="end_turn", stop=None, **said)


def test_input_comes_in_several_deltas(client):
    events = list(client.messages.create(model=MODEL, max_tokens=1000, stream=True, **OPENING))
    assert sum(event.type == "content_block_delta" and event.index == 2 for event in events) > 2


def test_tool_choice_narrows_the_calls(client):
    assert both(message, client, tool_choice={"type": "none"}, **OPENING)["calls"] == []
    assert both(message, client, tool_choice={"type": "auto", "disable_parallel_tool_use": True}, **OPENING)["calls"] == trip.CALLS[:1]
    fields = {"messages": user("Say nothing."), "tools": TOOLS, "thinking": {"type": "disabled"}}
    named = both(message, client, tool_choice={"type": "tool", "name": "now"}, **fields)
    assert (named["calls"], named["finish"]) == ([("now", {})], "tool_use")
    assert both(message, client, tool_choice={"type": "any"}, **fields | {"tools": TOOLS[1:]})["calls"][0] == ("now", {})


def test_limits_and_stop_sequences_end_a_reply(client):
    limit = len(CHATML.encode(trip.GREETING_TURN[1].partition(" How")[0]))
    reply = both(message, client, max_tokens=limit, **GREETING)
    assert (reply["content"], reply["finish"], reply["stop"], reply["tokens"]) == ("Olá, 猫!", "max_tokens", None, limit)
    reply = both(message, client, stop_sequences=["you", " How", "never"], **GREETING)
    assert (reply["content"], reply["finish"], reply["stop"]) == ("Olá, 猫!", "stop_sequence", " How")


def test_a_last_assistant_message_is_continued(reciting):
    prompt = CHATML.render([*user("Count."), assistant("One, two")]).removesuffix("<|im_end|>\n")
    with connect_anthropic(reciting(prompt, ", three.").url) as client:
        reply = both(message, client, messages=[*user("Count."), assistant("One, two")])
    assert reply == expected(prompt, ", three.<|im_end|>", kinds=["text"], content=", three.", finish="end_turn", stop=None)


def test_tokens_are_counted(client):
    for fields, (prompt, _) in [(GREETING, trip.GREETING_TURN), (OPENING, trip.CALL_TURN)]:
        assert validated(client.messages.count_tokens(model=MODEL, **fields)).input_tokens == len(CHATML.encode(prompt))
    # A client counts to learn whether a prompt fits, so one that does not is no error.
    long = user("word " * 1000)
    assert client.messages.count_tokens(model=MODEL, messages=long, thinking=THINKING).input_tokens == len(CHATML.encode(prompt_of(long)))


def test_the_fields_of_an_agent_change_nothing(client):
    cached = {"cache_control": {"type": "ephemeral"}}
    fields = {
        "system": [{"type": "text", "text": trip.RULE} | cached],
        "messages": user([{"type": "text", "text": trip.QUESTION} | cached]),
        "tools": [tool | cached for tool in TOOLS],
        "max_tokens": 128_000,
        "metadata": {"user_id": "someone"},
        "output_config": {"effort": "high"},
        "extra_body": {"context_management": {"edits": []}},
        "extra_query": {"beta": "true"},
    }
    assert both(message, client, **OPENING | fields) == message(client, **OPENING)


def error_type(error):
    """The type of an error, whose body must have Anthropic's shape."""
    return anthropic.types.ErrorResponse.model_validate({"request_id": None} | error.body).error.type


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "kind", "word"),
    [
        ({"model": "other"}, 404, "not_found_error", "other"),
        ({"messages": []}, 400, "invalid_request_error", "messages"),
        ({"messages": user("word " * 1000)}, 400, "invalid_request_error", "4096"),
        ({"messages": user([{"type": "image", "source": {}}])}, 400, "invalid_request_error", "messages[0].content[0]"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, 400, "invalid_request_error", "absent"),
    ],
)
def test_errors_have_the_shape_of_anthropic(client, stream, fields, status, kind, word):
    with pytest.raises(anthropic.APIStatusError) as error:
        message(client, stream, **OPENING | fields)
    assert (error.value.status_code, error_type(error.value)) == (status, kind)
    assert word in error.value.body["error"]["message"]


def test_the_key_comes_in_either_header(serve, trip_weights):
    server = serve(trip_weights, "--api-key", KEY)
    with connect_anthropic(server.url, KEY) as client:
        assert message(client, **GREETING)["content"] == trip.GREETING
    body = {"model": MODEL, "max_tokens": 1, "messages": user(trip.HELLO)}
    assert server.request("POST", "/v1/messages", body, {"Authorization": f"Bearer {KEY}"})[0] == 200
    for path in ("/v1/messages", "/v1/messages/count_tokens", "/v1/responses", "/tokenize", "/detokenize"):
        assert server.request("POST", path, body)[0] == 401, path
    with connect_anthropic(server.url, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as error:
        message(client, **GREETING)
    assert error_type(error.value) == "authentication_error"
