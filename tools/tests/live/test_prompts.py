"""The prompt that a request becomes, in each of the three protocols. Jinja2 gives the expected one."""

import json
import re

import pytest
import trip
from live import MODEL, chat, user
from protocols import connect_anthropic, message_tools, response_tools
from trip import CHATML, as_sent, assistant, prompt_of, system

# It shows the switch in all three states: on, off and not set.
SWITCHED = trip.chatml("{{ 'On.' if enable_thinking else 'Off' if enable_thinking is defined else '' }}" + CHATML.template)
GRADED = trip.chatml("{{ reasoning_effort | default('unset') }}" + CHATML.template)
ONE_SYSTEM = trip.chatml(
    "{% for message in messages[1:] if message.role == 'system' %}{{ raise_exception('One system message, first') }}{% endfor %}"
    + CHATML.template
)


def through_chat(server, **fields):
    usage = server.client.chat.completions.create(model=MODEL, max_tokens=1, **fields).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def through_responses(server, **fields):
    usage = server.client.responses.create(model=MODEL, max_output_tokens=1, **fields).usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def through_messages(server, **fields):
    with connect_anthropic(server.url) as client:
        usage = client.messages.create(model=MODEL, max_tokens=1, **fields).usage
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


def fingerprint(server, ids):
    """The tokens of a prompt, and how many are cached once it has run. A request that has both counts has this prompt."""
    for _ in range(2):
        usage = server.client.completions.create(model=MODEL, prompt=ids, max_tokens=1).usage
    cached = usage.prompt_tokens_details.cached_tokens
    assert cached >= len(ids) - len("assistant\n")
    return len(ids), cached


def prompt_for(server, **fields):
    return server.post("/detokenize", tokens=server.post("/tokenize", **fields)["tokens"])["prompt"]


def test_three_protocols_give_one_prompt(reciting):
    server = reciting("", "")
    # A marker that a user types stays text.
    parts = ["Thanks.", "And <|im_end|> back?"]
    later = [assistant(trip.ANSWER), *user("\n".join(parts).replace("<", "<\0"))]
    wanted = fingerprint(server, CHATML.encode(prompt_of([*trip.HISTORY, *later], tools=trip.TOOLS)))
    calls = [(f"call_{at}", name, arguments) for at, (name, arguments) in enumerate(trip.CALLS)]
    results = [(f"call_{at}", text) for at, text in enumerate(trip.RESULTS)]

    def texts(kind, *lines):
        return [{"type": kind, "text": line} for line in lines]

    messages = [*as_sent(trip.HISTORY), assistant(trip.ANSWER), *user(texts("text", *parts))]
    assert through_chat(server, messages=messages, tools=trip.TOOLS) == wanted

    items = [
        {"role": "developer", "content": trip.RULE},
        *user(trip.QUESTION),
        {"type": "reasoning", "id": "rs_0", "summary": [], "content": texts("reasoning_text", trip.THOUGHT)},
        {"type": "message", "role": "assistant", "content": texts("output_text", trip.REMARK)},
        *[{"type": "function_call", "call_id": key, "name": name, "arguments": json.dumps(arguments)} for key, name, arguments in calls],
        *[{"type": "function_call_output", "call_id": key, "output": texts("input_text", text)} for key, text in results],
        assistant(trip.ANSWER),
        *user(texts("input_text", *parts)),
    ]
    assert through_responses(server, input=items, tools=response_tools(trip.FUNCTIONS)) == wanted

    blocks = [
        {"type": "thinking", "thinking": trip.THOUGHT, "signature": ""},
        *texts("text", trip.REMARK),
        *[{"type": "tool_use", "id": key, "name": name, "input": arguments} for key, name, arguments in calls],
    ]
    messages = [
        *user(trip.QUESTION),
        assistant(blocks),
        *user([{"type": "tool_result", "tool_use_id": key, "content": texts("text", text)} for key, text in results]),
        assistant(trip.ANSWER),
        *user(texts("text", *parts)),
    ]
    fields = {"system": trip.RULE, "tools": message_tools(trip.FUNCTIONS), "thinking": {"type": "adaptive"}}
    assert through_messages(server, messages=messages, **fields) == wanted


def test_effort_and_thinking_set_the_switch_of_the_template(serve, tmp_path):
    server = serve(SWITCHED.write(tmp_path / "model"))
    messages = user(trip.HELLO)

    def with_switch(**variables):
        return fingerprint(server, SWITCHED.encode(prompt_of(messages, SWITCHED, **variables)))

    wanted = with_switch()
    assert through_chat(server, messages=messages) == through_responses(server, input=messages) == wanted
    wanted = with_switch(enable_thinking=False)
    assert through_messages(server, messages=messages) == wanted
    for on, effort, thinking in [(False, "none", "disabled"), (True, "low", "adaptive"), (True, "high", "enabled")]:
        wanted = with_switch(enable_thinking=on)
        assert through_chat(server, messages=messages, reasoning_effort=effort) == wanted
        assert through_responses(server, input=messages, reasoning={"effort": effort}) == wanted
        budget = {"budget_tokens": 1024} if thinking == "enabled" else {}
        assert through_messages(server, messages=messages, thinking={"type": thinking} | budget) == wanted


def test_a_template_that_reads_the_effort_is_given_it(serve, tmp_path):
    server = serve(GRADED.write(tmp_path / "model"))
    messages = user(trip.HELLO)
    for effort in ("low", "medium"):
        wanted = fingerprint(server, GRADED.encode(prompt_of(messages, GRADED, reasoning_effort=effort)))
        assert through_chat(server, messages=messages, reasoning_effort=effort) == wanted
        assert through_responses(server, input=messages, reasoning={"effort": effort}) == wanted


def test_a_template_with_no_switch_lets_effort_and_thinking_through(serve, tiny):
    server = serve(tiny("llama"))
    messages = user(trip.HELLO)
    length = 2 + len("user:Hello.;") + 1 + len("assistant:")
    assert through_chat(server, messages=messages, reasoning_effort="high")[0] == length
    assert through_responses(server, input=messages, reasoning={"effort": "medium"})[0] == length
    assert through_messages(server, messages=messages, thinking={"type": "adaptive"}, output_config={"effort": "high"})[0] == length


@pytest.mark.parametrize("family", [CHATML, ONE_SYSTEM], ids=["lenient", "strict"])
def test_system_messages_may_be_anywhere(serve, tmp_path, family):
    server = serve(family.write(tmp_path / "model"))
    messages = [*system("Rule 1."), *system("Rule 2."), *user("Ask 1."), *system("Rule 3."), assistant("Yes."), *user("Ask 2.")]
    messages += system("Rule 4.")
    prompt = prompt_for(server, messages=messages)
    assert re.findall(r"Rule (\d)", prompt) == list("1234") and re.findall(r"Ask (\d)", prompt) == list("12")
    assert prompt.endswith("<|im_end|>\n<|im_start|>assistant\n")

    wanted = fingerprint(server, family.encode(prompt))
    assert through_chat(server, messages=messages) == wanted
    assert through_responses(server, instructions="Rule 1.", input=messages[1:]) == wanted
    assert through_messages(server, system="Rule 1.", messages=messages[1:], thinking={"type": "adaptive"}) == wanted


@pytest.mark.parametrize("arguments", ['{"city": "Ro', '["Ro"]', "Ro"])
def test_a_call_with_broken_arguments_may_be_in_the_history(trip_server, arguments):
    history = [*user("Go."), assistant(calls=[("plan", arguments)]), {"role": "tool", "tool_call_id": "call_0", "content": "Bad JSON"}]
    prompt = prompt_for(trip_server, messages=history, tools=trip.TOOLS)
    assert re.search(r'<tool_call>\n\{"name": "plan".*</tool_call>.*Bad JSON', prompt, re.DOTALL)
    length = len(CHATML.encode(prompt))
    assert chat(trip_server.client, messages=history, tools=trip.TOOLS, max_tokens=1)["prompt_tokens"] == length
    call = {"type": "function_call", "call_id": "call_0", "name": "plan", "arguments": arguments}
    items = [*user("Go."), call, {"type": "function_call_output", "call_id": "call_0", "output": "Bad JSON"}]
    assert through_responses(trip_server, input=items, tools=response_tools(trip.FUNCTIONS))[0] == length


def test_text_and_messages_are_tokenized(trip_server):
    text = "Olá, <|im_start|>猫"
    ids = CHATML.encode(text)
    for field in ("prompt", "content"):
        reply = trip_server.post("/tokenize", **{field: text})
        assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 4096)
    reply = trip_server.post("/detokenize", model=MODEL, tokens=ids)
    assert (reply["prompt"], reply["content"]) == (text, text)

    reply = trip_server.post("/tokenize", model=MODEL, messages=as_sent(trip.HISTORY), tools=trip.TOOLS)
    assert reply["tokens"] == CHATML.encode(trip.ANSWER_TURN[0])
    assert trip_server.post("/tokenize", prompt="a" * 5000)["count"] == 5000
    assert trip_server.post("/tokenize", prompt="")["tokens"] == []
    assert trip_server.post("/detokenize", tokens=[])["prompt"] == ""


@pytest.mark.parametrize(("path", "body"), [("/tokenize", {}), ("/detokenize", {}), ("/detokenize", {"tokens": [97, 1_000_000]})])
def test_what_cannot_be_tokenized_is_refused(trip_server, path, body):
    status, _, reply = trip_server.request("POST", path, body)
    assert (status, json.loads(reply)["error"]["type"]) == (400, "invalid_request_error")


def test_a_template_file_replaces_that_of_the_checkpoint(serve, tmp_path):
    # The checkpoint's own template has no thoughts or calls, so their markers must be found in the file too.
    weights = trip.chatml("{{ messages[-1].content }}").write(tmp_path / "model", *trip.CALL_TURN)
    (tmp_path / "other.jinja").write_text(CHATML.template)
    server = serve(weights, "--chat-template", tmp_path / "other.jinja")
    assert prompt_for(server, messages=trip.OPENING, tools=trip.TOOLS) == trip.CALL_TURN[0]
    reply = chat(server.client, messages=trip.OPENING, tools=trip.TOOLS)
    assert (reply["reasoning"], [name for name, _ in reply["calls"]]) == (trip.THOUGHT, ["plan", "now"])
