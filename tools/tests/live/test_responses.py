"""`/v1/responses`, through the `openai` client."""

import openai
import pydantic
import pytest
import trip
from live import MODEL, both, user, validated
from protocols import respond, response_tools, streamed_response
from trip import CHATML, as_tools, assistant, expected, prompt_of, turn

TOOLS = response_tools(trip.FUNCTIONS)
OPENING = {"instructions": trip.RULE, "input": trip.QUESTION, "tools": TOOLS}


@pytest.fixture
def client(trip_server):
    return trip_server.client


def test_a_reply_has_its_reasoning_and_its_text(client):
    said = {"reasoning": trip.GREETING_THOUGHT, "content": trip.GREETING}
    wanted = expected(*trip.GREETING_TURN, kinds=["reasoning", "message"], finish="completed", **said)
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": trip.HELLO}]}
    for spelling in (trip.HELLO, user(trip.HELLO), [item]):
        assert both(respond, client, input=spelling) == wanted


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_takes_back_the_items_that_it_gave(client, stream):
    said = {"reasoning": trip.THOUGHT, "content": trip.REMARK, "calls": trip.CALLS}
    kinds = ["reasoning", "message", "function_call", "function_call"]
    assert respond(client, stream, **OPENING) == expected(*trip.CALL_TURN, kinds=kinds, finish="completed", **said)

    if stream:
        with client.responses.stream(model=MODEL, **OPENING) as events:
            output = events.get_final_response().output
    else:
        output = client.responses.create(model=MODEL, **OPENING).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": text} for call, text in zip(output[2:], trip.RESULTS)]
    reply = respond(client, stream, **OPENING | {"input": [*user(trip.QUESTION), *output, *results]})
    said = {"reasoning": trip.LAST_THOUGHT, "content": trip.ANSWER}
    assert reply == expected(*trip.ANSWER_TURN, kinds=["reasoning", "message"], finish="completed", **said)


def test_arguments_come_in_several_deltas(client):
    events = list(client.responses.create(model=MODEL, stream=True, **OPENING))
    assert sum(event.type == "response.function_call_arguments.delta" and event.output_index == 2 for event in events) > 2


def test_tool_choice_narrows_the_calls(client):
    assert both(respond, client, tool_choice="none", **OPENING)["calls"] == []
    assert both(respond, client, parallel_tool_calls=False, **OPENING)["calls"] == trip.CALLS[:1]
    fields = {"input": "Say nothing.", "tools": TOOLS, "reasoning": {"effort": "none"}}
    assert both(respond, client, tool_choice={"type": "function", "name": "now"}, **fields)["calls"] == [("now", {})]
    assert both(respond, client, tool_choice="required", **fields | {"tools": TOOLS[1:]})["calls"][0] == ("now", {})


def test_a_limit_leaves_a_response_incomplete(client):
    limit = len(CHATML.encode(trip.GREETING_TURN[1].partition(" How")[0]))
    reply = both(respond, client, input=trip.HELLO, max_output_tokens=limit)
    assert (reply["content"], reply["finish"], reply["tokens"]) == ("Olá, 猫!", "max_output_tokens", limit)


def test_hosted_tools_and_the_fields_of_an_agent_change_nothing(client):
    fields = {
        "tools": [{"type": "web_search"}, *TOOLS],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "one",
        "extra_body": {"client_metadata": {"turn": "1"}},
    }
    assert both(respond, client, **OPENING | fields) == respond(client, **OPENING)


def test_nothing_is_stored(client):
    first = client.responses.create(model=MODEL, input=trip.HELLO, store=True)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError) as error:
        client.responses.create(model=MODEL, input="And then?", previous_response_id=first.id)
    assert (error.value.param, error.value.code) == ("previous_response_id", "unsupported_parameter")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": "word " * 1000}, "input"),
        ({"input": user([{"type": "input_image", "image_url": "data:image/png;base64,"}])}, "input[0]"),
        ({"background": True}, "background"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
    ],
)
def test_errors_name_their_field(client, stream, fields, param):
    with pytest.raises(openai.BadRequestError) as error:
        respond(client, stream, **OPENING | fields)
    assert error.value.param.startswith(param)


class Plan(pydantic.BaseModel):
    city: str
    days: int = pydantic.Field(ge=1, le=9)


def test_text_fits_a_format(reciting):
    # Left alone, the model would give more days than the schema allows.
    client = reciting(prompt_of(user(trip.QUESTION), enable_thinking=False), '{"city": "Rome", "days": 25}').client
    fields = {"model": MODEL, "input": trip.QUESTION, "reasoning": {"effort": "none"}}
    assert both(respond, client, text={"format": {"type": "json_object"}}, **fields)["content"] == '{"city": "Rome", "days": 25}'
    assert client.responses.parse(text_format=Plan, **fields).output_parsed == Plan(city="Rome", days=2)
    with client.responses.stream(text_format=Plan, **fields) as stream:
        assert stream.get_final_response().output_parsed == Plan(city="Rome", days=2)


def test_a_custom_tool_takes_free_text(serve, tmp_path):
    patch = '*** a "b" \\ 猫\n+c' * 20
    # This template shows only the names of tools, so the script does not depend on how a custom tool is described.
    family = trip.chatml(CHATML.template.replace("tool | tojson", "tool.function.name"))
    shown = as_tools([{"name": "patch"}])
    call = assistant(calls=[("patch", {"input": patch})])
    history = [*user("Edit."), call, {"role": "tool", "content": "Patched"}]
    turns = [turn(user("Edit."), call, family, tools=shown), turn(history, assistant("Done."), family, tools=shown)]
    client = serve(family.write(tmp_path / "model", later=turns)).client

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /(.|\\n)+/"}
    for form in ({}, {"format": grammar}):
        tools = [{"type": "custom", "name": "patch", "description": "Edits a file"} | form]
        reply = both(respond, client, input="Edit.", tools=tools)
        assert reply == expected(*turns[0], kinds=["custom_tool_call"], calls=[("patch", patch)], finish="completed")
    [item] = client.responses.create(model=MODEL, input="Edit.", tools=tools).output
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Patched"}
    reply = both(respond, client, input=[*user("Edit."), item, result], tools=tools)
    assert reply == expected(*turns[1], kinds=["message"], content="Done.", finish="completed")


def test_a_call_names_the_namespace_of_its_tool(reciting):
    client = reciting("", "").client
    tools = [{"type": "namespace", "name": "clock", "description": "Time", "tools": TOOLS[1:]}]
    fields = {"model": MODEL, "input": "When?", "tools": tools, "tool_choice": "required", "reasoning": {"effort": "none"}}
    for response in (validated(client.responses.create(**fields)), streamed_response(client, fields)):
        [call] = response.output
        assert (call.type, call.namespace, call.name, call.arguments) == ("function_call", "clock", "now", "{}")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noon"}
    assert respond(client, input=[*user("When?"), call, result], tools=tools)["finish"] == "completed"

    # Two namespaces may each have a tool of one name.
    assert respond(client, input="When?", tools=[*tools, tools[0] | {"name": "watch"}, TOOLS[1]])["finish"] == "completed"
