"""Each template's prompts and its model's replies. Jinja2 gives the expected prompts, and what the model says."""

import json
import re

import jinja2
import jsonschema
import pytest
from live import both, chat, user
from stage import Stage
from table import GIVEN, LEFT_OUT, ROWS
from trip import STOP

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Any town", "maxLength": 30},
        "days": {"type": "integer", "description": "How long", "minimum": 1, "maximum": 9},
        "stops": {"type": "array", "description": "Breaks", "items": STOP, "maxItems": 2},
        "zip": {"type": "string", "description": "Its code", "pattern": "^[0-9]{5}$"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTIONS = [
    {"name": "plan", "description": "Plans a trip", "parameters": SCHEMA},
    {"name": "now", "description": "Tells the time", "parameters": NOTHING},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
STRICT_TOOLS = [{"type": "function", "function": function | {"strict": True}} for function in FUNCTIONS]
CALLS = [("plan", {"city": 'São "P", <b>{a: \\}\n猫', "days": 3, "stops": [{"hour": 9.5, "open": True}], "zip": "12345"}), ("now", {})]
QUESTION = [{"role": "system", "content": "Be brief."}, *user("Plan my trip.")]
THOUGHT = "It is far.\n\nAsk the tools."
ANSWER = '{"city": "Rome", "days": 2}'
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}


@pytest.fixture(scope="module", params=ROWS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def stage(hipc, templates, name):
    return Stage(hipc, templates / f"{name}.jinja", ROWS[name])


@pytest.fixture(scope="module")
def mute(stage):
    """A server that is asked only for prompts."""
    with stage.serve(64) as server:
        yield server


@pytest.fixture(scope="module")
def ask(stage, mute):
    """Gives the reply in a scene. Unless `once`, it must be the same whole and streamed."""
    row = stage.row
    fields = {"messages": QUESTION, "reasoning_effort": "high"}
    calls = said(stage, assistant(row, CALLS[: row.most_calls]), TOOLS)
    answer = said(stage, assistant(row, [], ANSWER), least_tools(row).get("tools"))
    held_reply = assistant(row, CALLS[: row.most_calls], spell=nested_as_json if row.nests_otherwise else dict)
    held = said(stage, held_reply, TOOLS, row.held_calls)
    scenes = {
        "calls": (fields | {"tools": TOOLS}, calls),
        "required": (fields | {"tools": TOOLS, "tool_choice": "required"}, held),
        "strict": (fields | {"tools": STRICT_TOOLS}, held),
        "answer": (fields | least_tools(row), answer),
        "answer beside tools": (fields | {"tools": TOOLS}, answer),
        "nothing": (fields | {"tools": TOOLS}, only_the_thought(row, calls)),
    }
    with stage.saying(mute, scenes) as (client, requests):

        def reply(scene, once=False, **more):
            return meaning(chat(client, **requests[scene], **more) if once else both(chat, client, **requests[scene], **more))

        yield reply


def least_tools(row):
    return {"tools": TOOLS} if row.needs_tools else {}


def assistant(row, calls, content="", spell=dict):
    message = {"role": "assistant", "content": content}
    for number, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": spell(arguments)}
        call = {"id": row.ids.format(name=name, number=number), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    return message | ({"reasoning_content": THOUGHT} if row.thought else {})


def nested_as_json(arguments):
    return {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in arguments.items()}


def for_jinja2(message):
    """With its thought under each key that some template reads."""
    return message | {key: message["reasoning_content"] for key in ("reasoning", "thinking") if "reasoning_content" in message}


def said(stage, reply, tools, write_calls=None):
    """What a model writes for this reply to the question, without its stop token."""
    row = stage.row
    write_calls = write_calls or row.calls
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in reply.get("tool_calls", [])]
    thought = row.thought.format(THOUGHT) if isinstance(row.thought, str) else ""
    if calls and write_calls:
        return thought + write_calls(calls)
    if not calls and (row.answer or thought):
        return thought + (row.answer or "{}").format(reply["content"])

    prompt = stage.render(QUESTION, tools, **row.efforts["high"])
    whole = stage.render([*QUESTION, for_jinja2(reply)], tools, prompt=False, **row.efforts["high"])
    turn = whole.rpartition(QUESTION[-1]["content"])[2]
    if calls and row.opens:
        text = thought + turn[turn.index(row.opens) :]
    else:
        opening = prompt.rpartition(QUESTION[-1]["content"])[2]
        assert turn.startswith(opening)
        text = turn.removeprefix(opening)
    return re.split("|".join(map(re.escape, row.tokens.stops)), text)[0]


def only_the_thought(row, text):
    """No grammar ends a thought, so even a model with nothing to say must do that."""
    if isinstance(row.thought, str):
        return row.thought.format(THOUGHT)
    return re.match(rf"(?s).*{re.escape(THOUGHT)}\s*(<\|close\|>think)?[^>]*>", text)[0] if row.thought else ""


def meaning(reply):
    calls = [(name, json.loads(arguments)) for name, arguments in reply["calls"]]
    return {"thought": reply["reasoning"], "content": reply["content"], "calls": calls, "finish": reply["finish"]}


def test_every_file_has_a_row_or_a_reason(templates):
    assert {path.stem for path in templates.glob("*.jinja")} == {*ROWS, *LEFT_OUT}


@pytest.mark.parametrize("scene", ["calls", "required", "strict"])
def test_calls_come_back_as_the_template_wrote_them(stage, ask, scene):
    thought = THOUGHT if stage.row.thought else ""
    expected = {"thought": thought, "content": "", "calls": CALLS[: stage.row.most_calls], "finish": "tool_calls"}
    assert ask(scene) == expected


@pytest.mark.parametrize("scene", ["answer", "answer beside tools"])
def test_an_answer_is_told_from_its_thought_with_a_schema_and_without(stage, ask, scene):
    expected = {"thought": THOUGHT if stage.row.thought else "", "content": ANSWER, "calls": [], "finish": "stop"}
    assert ask(scene, once=True, response_format=FORMAT) == expected
    free = ask(scene)
    # Some templates put white space before the token that ends a turn.
    assert free | {"content": free["content"].strip()} == expected


def test_a_model_that_would_say_nothing_makes_a_required_call(stage, ask):
    # A thought that the model opened by chance would never end.
    bias = {str(token): -100 for token in stage.family.encode("<think>") if token > 255 and not stage.row.thought}
    for choice in ("required", {"type": "function", "function": {"name": "plan"}}):
        reply = ask("nothing", once=True, tool_choice=choice, parallel_tool_calls=False, logit_bias=bias)
        assert (reply["content"], reply["finish"]) == ("", "tool_calls")
        [(name, arguments)] = reply["calls"]
        assert choice == "required" or name == "plan"
        jsonschema.validate(arguments, {"plan": SCHEMA, "now": NOTHING}[name])


def has_in_order(text, words):
    return re.search(".*".join(map(re.escape, words)), text, re.DOTALL) is not None


def whole_in_jinja2(stage, messages, tools, *runs):
    """Jinja2's prompt, or None if the template refuses the chat or leaves out any of these runs of words."""
    try:
        text = stage.render([for_jinja2(message) for message in messages], tools)
    except (jinja2.TemplateError, TypeError):
        return None
    return text if all(has_in_order(text, words) for words in runs) else None


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_prompt_has_the_tools_and_all_past_calls_and_results(name, stage, mute, count):
    calls = [CALLS[0], ("plan", {"city": "Oslo", "days": 1})][:count]
    values, results = ["12345", "Oslo"][:count], ["Sunny", "Rainy"][:count]

    def history(spell):
        reply = assistant(stage.row, calls, spell=spell)
        ids = [call["id"] for call in reply.get("tool_calls", [])]
        answers = [{"role": "tool", "tool_call_id": own, "content": result} for own, result in zip(ids, results, strict=True)]
        return [*QUESTION, reply, *answers] if calls else QUESTION

    runs = [["Be brief."], ["Plans a trip", "Tells the time"], ["Plan my trip.", *values], *zip(values, results, strict=True)]
    prompt = stage.prompt(mute, messages=history(json.dumps), tools=TOOLS)
    expected = None if name in GIVEN else whole_in_jinja2(stage, history(dict), TOOLS, *runs)
    if expected:
        assert prompt == expected
    else:
        assert [words for words in runs if not has_in_order(prompt, words)] == [], prompt
        assert ("<tool_call>" in prompt) == (name in GIVEN), prompt


def test_a_broken_call_in_the_history_is_accepted(stage, mute):
    reply = assistant(stage.row, CALLS[:1], spell=lambda _: '{"city": "Osl')
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Unreadable"}
    prompt = stage.prompt(mute, messages=[*QUESTION, reply, result], tools=TOOLS)
    assert has_in_order(prompt, ["Plan my trip.", "plan", "Unreadable"]), prompt


def test_a_tool_needs_no_descriptions_and_no_types(stage, mute):
    parameters = {"type": "object", "properties": {"anything": {}, "either": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
    functions = [{"name": "bare"}, {"name": "loose", "parameters": parameters}]
    prompt = stage.prompt(mute, messages=QUESTION, tools=[{"type": "function", "function": function} for function in functions])
    assert has_in_order(prompt, ["bare", "loose", "anything", "either"]), prompt


def test_system_messages_may_stand_anywhere(stage, mute):
    roles = ["system", "developer", "user", "assistant", "system", "user", "system"]
    messages = [{"role": role, "content": f"Text {number}."} for number, role in enumerate(roles)]
    for tools in (least_tools(stage.row), {"tools": TOOLS}):
        prompt = stage.prompt(mute, messages=messages, **tools)
        assert [message for message in messages if prompt.count(message["content"]) != 1] == [], prompt
        assert not tools or "Plans a trip" in prompt


def test_an_effort_sets_the_switch_of_the_template(stage, mute):
    tools = least_tools(stage.row)
    question = user("Why?")
    found = {effort: stage.prompt(mute, messages=question, reasoning_effort=effort, **tools) for effort in stage.row.efforts}
    assert found == {effort: stage.render(question, **tools, **variables) for effort, variables in stage.row.efforts.items()}


@pytest.mark.parametrize("file", [name for name, row in ROWS.items() if row.needs_tools])
def test_a_template_named_tool_use_serves_the_chats_with_tools(hipc, templates, file):
    stage = Stage(hipc, templates / f"{file}.jinja", ROWS[file])
    plain = "{% for message in messages %}{{ message.content }};{% endfor %}"
    named = [{"name": "default", "template": plain}, {"name": "tool_use", "template": stage.family.template}]
    prompt = stage.render(QUESTION, TOOLS)
    script = len(stage.family.encode(prompt)), said(stage, assistant(stage.row, CALLS), TOOLS)
    with stage.serve(4096, [script], chat_template=named) as server:
        assert stage.prompt(server, messages=QUESTION) == "Be brief.;Plan my trip.;"
        assert stage.prompt(server, messages=QUESTION, tools=TOOLS) == prompt
        assert meaning(both(chat, server.client, messages=QUESTION, tools=TOOLS, temperature=0))["calls"] == CALLS
