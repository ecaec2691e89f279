"""Chat completions from a model that follows a script."""

import json

import openai
import pytest
import trip
from live import MODEL, both, chat, complete, user
from protocols import connect_anthropic, message_tools, response_tools
from trip import CHATML, assistant, expected, prompt_of

OPENING = {"messages": trip.OPENING, "tools": trip.TOOLS}
LONG_START = '<tool_call>\n{"name": "plan", "arguments": {"route": "' + "on and " * 30 + "on"
BROKEN_CALL = LONG_START + '", "days": oops}}\n</tool_call>'
GOOD_CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.fixture
def client(trip_server):
    return trip_server.client


def schema_format(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema} | fields}


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_takes_back_the_message_that_it_gave(client, stream):
    reply = chat(client, stream, **OPENING)
    reply["calls"] = [(name, json.loads(arguments)) for name, arguments in reply["calls"]]
    said = {"reasoning": trip.THOUGHT, "content": trip.REMARK, "calls": trip.CALLS}
    assert reply == expected(*trip.CALL_TURN, finish="tool_calls", logprobs=[], **said)

    if stream:
        with client.chat.completions.stream(model=MODEL, **OPENING) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = client.chat.completions.create(model=MODEL, **OPENING).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text in zip(message.tool_calls, trip.RESULTS)]
    reply = chat(client, stream, messages=[*trip.OPENING, message, *results], tools=trip.TOOLS)
    assert reply == expected(*trip.ANSWER_TURN, reasoning=trip.LAST_THOUGHT, content=trip.ANSWER, finish="stop", logprobs=[])


def test_arguments_come_in_several_deltas(client):
    both(chat, client, **OPENING)
    chunks = client.chat.completions.create(model=MODEL, stream=True, **OPENING)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert sum(delta.index == 0 and bool(delta.function.arguments) for delta in deltas) > 2


def assert_broken(arguments):
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


# After the second ending the arguments are whole, and only what follows them is wrong.
@pytest.mark.parametrize("ending", ['", "days": oops}}\n</tool_call>', '", "days": 2} oops\n</tool_call>', ""])
def test_a_call_that_breaks_is_left_invalid_and_follows_as_content(reciting, ending):
    script = LONG_START + ending
    client = reciting(trip.CALL_TURN[0], script).client
    whole = chat(client, **OPENING)
    assert (whole["content"], whole["calls"], whole["finish"]) == (script, [], "stop")
    streamed = chat(client, stream=True, **OPENING)
    [(name, arguments)] = streamed["calls"]
    assert name == "plan" and streamed | {"calls": []} == whole
    assert_broken(arguments)


def test_a_short_call_that_breaks_is_only_content(reciting):
    script = '<tool_call>\n{"name": "plan", "arguments": {"days": oops}}\n</tool_call>'
    reply = both(chat, reciting(trip.CALL_TURN[0], script).client, **OPENING)
    assert (reply["content"], reply["calls"], reply["finish"]) == (script, [], "stop")


def test_a_call_that_the_limit_cuts_short_is_left_invalid(client):
    said = trip.CALL_TURN[1].partition('"days"')[0]
    reply = chat(client, stream=True, max_tokens=len(CHATML.encode(said)), **OPENING)
    assert reply["finish"] == "length" and reply["content"].strip().endswith(said[said.index("<tool_call>") :].strip())
    assert_broken(reply["calls"][0][1])


def test_a_good_call_after_a_broken_one_counts(reciting):
    client = reciting(trip.CALL_TURN[0], f"{BROKEN_CALL}\n{GOOD_CALL}").client
    whole = chat(client, **OPENING)
    assert (whole["content"].strip(), whole["calls"], whole["finish"]) == (BROKEN_CALL, [("now", "{}")], "tool_calls")
    streamed = chat(client, stream=True, **OPENING)
    assert_broken(streamed["calls"].pop(0)[1])
    assert streamed == whole


def test_a_broken_call_ends_the_streams_of_the_other_protocols_as_text(reciting):
    server = reciting(trip.CALL_TURN[0], BROKEN_CALL)
    with server.client.responses.stream(model=MODEL, input=trip.OPENING, tools=response_tools(trip.FUNCTIONS)) as stream:
        response = stream.get_final_response()
    assert response.output_text == BROKEN_CALL
    assert not [item for item in response.output if item.type == "function_call" and item.status == "completed"]

    fields = {"system": trip.RULE, "messages": user(trip.QUESTION), "tools": message_tools(trip.FUNCTIONS)}
    with (
        connect_anthropic(server.url) as client,
        client.messages.stream(model=MODEL, max_tokens=1000, thinking={"type": "adaptive"}, **fields) as stream,
    ):
        reply = stream.get_final_message()
    assert (reply.content[-1].text, reply.stop_reason) == (BROKEN_CALL, "end_turn")


def test_a_final_message_is_continued_on_request(reciting):
    messages = [*user("Count."), assistant("One, two")]
    prompt = CHATML.render(messages).removesuffix("<|im_end|>\n")
    client = reciting(prompt, ", three.").client
    for more in ({}, {"add_generation_prompt": False}):
        reply = both(chat, client, messages=messages, extra_body={"continue_final_message": True} | more)
        assert reply == expected(prompt, ", three.<|im_end|>", content=", three.", finish="stop", logprobs=[])
    assert chat(client, messages=messages)["prompt_tokens"] == len(CHATML.encode(prompt_of(messages)))


def test_a_special_token_ends_a_reply_by_its_spelling_or_its_id(reciting):
    prompt = prompt_of(user("Go."))
    client = reciting(prompt, "one<|im_start|>two").client
    for call, fields in [(chat, {"messages": user("Go.")}), (complete, {"prompt": prompt})]:
        assert call(client, **fields)["content"] == "onetwo"
        for stop in ({"stop": "<|im_start|>"}, {"extra_body": {"stop_token_ids": CHATML.encode("<|im_start|>")}}):
            reply = both(call, client, **fields, **stop)
            assert (reply["content"], reply["finish"], reply["tokens"]) == ("one", "stop", 4)
        reply = both(call, client, extra_body={"stop_token_ids": [ord("z"), ord("w")]}, **fields)
        assert (reply["content"], reply["finish"], reply["tokens"]) == ("onet", "stop", 6)


def test_a_schema_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(reciting):
    client = reciting(prompt_of(user("List.")), "[1, 1, 2]").client
    schema = {"type": "array", "items": {"type": "integer"}, "maxItems": 2, "uniqueItems": True}
    reply = both(chat, client, messages=user("List."), response_format=schema_format(schema, strict=False), max_tokens=60)
    assert len(json.loads(reply["content"])) == 2
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat(client, messages=user("List."), response_format=schema_format(schema, strict=True))


def test_drafts_are_accepted_under_a_schema_and_change_nothing(serve, tmp_path):
    # The script repeats itself, so drafts are good, until it goes on past the schema's last item.
    weights = CHATML.write(tmp_path / "model", prompt_of(user("Vote.")), json.dumps(["yes", "no"] * 12))
    plain = serve(weights, "--threads", 1)
    drafting = serve(weights, "--threads", 1, "--draft", "ngram")
    form = schema_format({"type": "array", "items": {"enum": ["yes", "no"]}, "maxItems": 15})
    for sampling in ({}, {"temperature": 2, "seed": 1}):
        fields = {"messages": user("Vote."), "response_format": form, "max_tokens": 300} | sampling
        reply = both(chat, drafting.client, **fields)
        assert reply == chat(plain.client, **fields)
        assert sampling or json.loads(reply["content"]) == (["yes", "no"] * 12)[:15]
    metrics = drafting.await_metrics(requests_running=0)
    assert 0 < metrics["accepted_tokens_total"] < metrics["drafted_tokens_total"]
