"""Thoughts and tool calls with the published templates. Jinja2 gives the expected prompts, and what the model says."""

import json

import jsonschema
import pytest
from live import MODEL, both, chat, complete, user
from scripted import Family
from trip import STOP

GEMMA = {
    "special": [
        *["<bos>", "<eos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>'],
        *["<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"],
    ],
    "visible": [],
    "stops": ["<turn|>", "<|tool_response>", "<eos>"],
}
QWEN = {
    "special": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "visible": ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"],
    "stops": ["<|im_end|>", "<|endoftext|>"],
}
TEMPLATES = {"gemma-4-12B-26B-31B": GEMMA, "gemma-4-E2B-E4B": GEMMA, "qwen3": QWEN, "qwen3.5": QWEN, "qwen3.6": QWEN, "qwen3.8": QWEN}

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "It's <any> town", "maxLength": 30},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "stops": {"type": "array", "items": STOP, "maxItems": 2},
        "unit": {"type": ["string", "null"], "enum": ["c", "f", None]},
        "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "plan", "description": "Plans a trip", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "description": "Tells the time", "parameters": NOTHING}},
]
CALLS = [
    ("plan", {"city": 'São "P", {a: \\}\n猫', "days": 3, "stops": [{"hour": 9.5, "open": True}], "unit": "c", "zip": "12345"}),
    ("now", {}),
]
QUESTION = [{"role": "system", "content": "Be brief."}, *user("Plan my trip.")]
THOUGHT = "It is far.\n\nAsk the tools."


@pytest.fixture(params=TEMPLATES)
def family(request, pytestconfig):
    folder = pytestconfig.getoption("--templates")
    assert folder, "these tests need --templates; to go without them, pass --ignore with this file"
    return Family((folder / f"{request.param}.jinja").read_text(), **TEMPLATES[request.param])


def assistant(calls, spell=lambda arguments: arguments, **fields):
    functions = [{"name": name, "arguments": spell(arguments)} for name, arguments in calls]
    calls = [{"id": f"call_{at}", "type": "function", "function": function} for at, function in enumerate(functions)]
    return {"role": "assistant", "content": ""} | ({"tool_calls": calls} if calls else {}) | fields


@pytest.fixture
def saying(family, serve, tmp_path):
    """A client of a model that continues `messages` as the template writes `reply`."""

    def start(messages, reply, **variables):
        prompt = family.render(messages, add_generation_prompt=True, enable_thinking=True, **variables)
        whole = family.render([*messages, reply], enable_thinking=True, **variables)
        assert whole.startswith(prompt)
        return serve(family.write(tmp_path / "model", prompt, whole.removeprefix(prompt))).client

    return start


def thinking(on):
    return {"extra_body": {"chat_template_kwargs": {"enable_thinking": on}}}


def parsed(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply["calls"]]


def test_calls_come_back_as_the_template_wrote_them(saying):
    client = saying(QUESTION, assistant(CALLS, reasoning_content=THOUGHT), tools=TOOLS)
    fields = {"messages": QUESTION, "tools": TOOLS, "temperature": 0} | thinking(True)
    for choice in ("auto", "required"):
        reply = both(chat, client, tool_choice=choice, **fields)
        assert (reply["reasoning"], reply["content"], parsed(reply), reply["finish"]) == (THOUGHT, "", CALLS, "tool_calls")
    assert parsed(chat(client, parallel_tool_calls=False, **fields)) == CALLS[:1]
    assert parsed(chat(client, tool_choice="none", **fields)) == []
    with client.chat.completions.stream(model=MODEL, **fields) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS


def test_a_long_argument_streams_as_it_is_made(saying):
    calls = [("plan", {"city": 'A "long" name,\n猫\\ ' * 20, "days": 3})]
    client = saying(QUESTION, assistant(calls, reasoning_content=THOUGHT), tools=TOOLS)
    fields = {"messages": QUESTION, "tools": TOOLS, "temperature": 0} | thinking(True)
    assert parsed(both(chat, client, **fields)) == calls
    # A reply that the limit cuts inside the string has given most of it already.
    [(name, start)] = chat(client, stream=True, max_tokens=400, **fields)["calls"]
    assert name == "plan" and len(start) > 256 and calls[0][1]["city"][:150] in json.loads(start + '"}')["city"]


def test_an_answer_after_a_tool_is_told_from_its_thought(saying):
    result = {"role": "tool", "tool_call_id": "call_0", "content": "Noon"}
    answer = '{"city": "Rome", "days": 2}'
    client = saying([*QUESTION, assistant(CALLS[1:]), result], assistant([], content=answer, reasoning_content=THOUGHT), tools=TOOLS)
    fields = {"messages": [*QUESTION, assistant(CALLS[1:], json.dumps, content=None), result], "tools": TOOLS} | thinking(True)
    for form in ({"type": "text"}, {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}):
        reply = both(chat, client, temperature=0, response_format=form, **fields)
        assert (reply["reasoning"], reply["content"], reply["calls"], reply["finish"]) == (THOUGHT, answer, [], "stop")


def test_a_model_that_would_say_nothing_makes_a_required_call(family, serve, tmp_path):
    client = serve(family.write(tmp_path / "model")).client
    named = {"type": "function", "function": {"name": "plan"}}
    for seed, choice in enumerate(["required"] * 3 + [named] * 5):
        reply = both(chat, client, messages=QUESTION, tools=TOOLS, tool_choice=choice, seed=seed, temperature=1, **thinking(False))
        [(name, arguments)] = parsed(reply)
        assert (reply["content"], reply["finish"]) == ("", "tool_calls") and (choice == "required" or name == "plan")
        jsonschema.validate(arguments, {"plan": SCHEMA, "now": NOTHING}[name])


def test_the_prompt_is_that_of_jinja2_and_markers_in_messages_stay_text(family, serve, tmp_path):
    client = serve(family.write(tmp_path / "model")).client

    def history(typed, spell):
        calls = [*CALLS, ("plan", {"city": typed, "exact": False, "unit": None})]
        results = [{"role": "tool", "tool_call_id": f"call_{at}", "content": f"{at} {typed}"} for at in range(3)]
        first = [*QUESTION, assistant([], content="Where?", reasoning_content="Unclear."), *user(typed)]
        return [*first, assistant(calls, spell, reasoning_content=THOUGHT), *results]

    def fingerprint(ids):
        reply = complete(client, prompt=ids, temperature=0, max_tokens=1, logprobs=5, extra_body={"ignore_eos": True})
        return reply["prompt_tokens"], list(reply["logprobs"][0][2].values())

    # A template that writes JSON would escape the quote of a marker, and the NUL that keeps it text.
    typed = " ".join(marker for marker in family.markers if '"' not in marker)
    for on in (True, False):
        text = family.render(history("TYPED", dict), tools=TOOLS, add_generation_prompt=True, enable_thinking=on)
        fields = thinking(on)
        fields["extra_body"]["ignore_eos"] = True
        reply = chat(client, messages=history(typed, json.dumps), tools=TOOLS, max_tokens=1, logprobs=True, top_logprobs=5, **fields)
        found = reply["prompt_tokens"], [token["logprob"] for token in reply["logprobs"][0]["top_logprobs"]]
        ids = family.encode(text.replace("TYPED", typed.replace("<", "<\0")))
        assert found == fingerprint(ids)
        assert found != fingerprint([*ids[:50], ids[50] ^ 1, *ids[51:]])
