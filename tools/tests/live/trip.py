"""Two conversations as a chat template sees them: a greeting, and a trip that takes two tool calls to plan."""

import json
from pathlib import Path

from live import user
from scripted import Family


def chatml(template):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    return Family(template, special=["<|endoftext|>", "<|im_start|>", "<|im_end|>"], visible=markers, stops=["<|im_end|>"])


CHATML = chatml(Path(__file__).with_name("chatml.jinja").read_text())

# The schema of a break in the trip.
STOP = {
    "type": "object",
    "properties": {"hour": {"type": "number", "enum": [9, 9.5]}, "open": {"type": "boolean"}},
    "required": ["hour"],
    "additionalProperties": False,
}


def prompt_of(messages, family=CHATML, **variables):
    return family.render(messages, add_generation_prompt=True, **variables)


def turn(messages, reply, family=CHATML, **variables):
    """A prompt, and the script that makes a model give `reply` to it."""
    prompt = prompt_of(messages, family, **variables)
    whole = family.render([*messages, reply], **variables)
    assert whole.startswith(prompt)
    return prompt, whole.removeprefix(prompt).removesuffix("\n")


def assistant(content="", thought=None, calls=()):
    message = {"role": "assistant", "content": content}
    if thought:
        message["reasoning_content"] = thought
    if calls:
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        message["tool_calls"] = [{"id": f"call_{at}", "type": "function", "function": function} for at, function in enumerate(functions)]
    return message


def as_sent(messages):
    """A template reads the arguments of a call as an object, but a chat completion has them as JSON text."""
    sent = json.loads(json.dumps(messages))
    for message in sent:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return sent


def system(text):
    return [{"role": "system", "content": text}]


def as_tools(functions):
    return [{"type": "function", "function": function} for function in functions]


HELLO = "Hello."
GREETING_THOUGHT = "Greet back."
GREETING = "Olá, 猫! How are you?"

PLAN = {
    "type": "object",
    "properties": {"route": {"type": "string", "maxLength": 300}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["route", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTIONS = [
    {"name": "plan", "description": "Plans a trip", "parameters": PLAN},
    {"name": "now", "description": "Tells the time", "parameters": NOTHING},
]
TOOLS = as_tools(FUNCTIONS)

RULE = "Be brief."
QUESTION = "Plan my trip."
THOUGHT = "It is far.\n\nAsk the tools."
REMARK = "One moment."
# A call is held back until it is whole or has 128 bytes of arguments, so the first one streams and the second does not.
CALLS = [("plan", {"route": 'São "P", \\\n猫 ' * 12, "days": 3}), ("now", {})]
RESULTS = ["Take the train.", "Noon"]
LAST_THOUGHT = "That will do."
ANSWER = "Take the noon train."

OPENING = [*system(RULE), *user(QUESTION)]
HISTORY = [
    *OPENING,
    assistant(REMARK, THOUGHT, CALLS),
    *[{"role": "tool", "tool_call_id": f"call_{at}", "content": result} for at, result in enumerate(RESULTS)],
]

GREETING_TURN = turn(user(HELLO), assistant(GREETING, GREETING_THOUGHT))
CALL_TURN = turn(OPENING, assistant(REMARK, THOUGHT, CALLS), tools=TOOLS)
ANSWER_TURN = turn(HISTORY, assistant(ANSWER, LAST_THOUGHT), tools=TOOLS)


def expected(prompt, script, **fields):
    """The reply of a model that says all of `script`."""
    counts = {"prompt_tokens": len(CHATML.encode(prompt)), "tokens": len(CHATML.encode(script))}
    return {"reasoning": "", "content": "", "calls": []} | counts | fields
