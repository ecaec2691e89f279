"""Replies of the Responses and Messages APIs, in a form that is the same whole and streamed. Every event is checked."""

import itertools
import json
import re

import anthropic
from live import MODEL, validated

# One item of a response: its parts with their deltas, or the deltas of a call.
RESPONSE_ITEM = (
    r"output_item.added "
    r"((content_part.added )?((output|reasoning)_text.delta )*(output|reasoning)_text.done (content_part.done )?"
    r"|(function_call_arguments.delta )*function_call_arguments.done "
    r"|(custom_tool_call_input.delta )*custom_tool_call_input.done )"
    r"output_item.done "
)
RESPONSE_EVENTS = rf"created in_progress ({RESPONSE_ITEM})*(completed|incomplete) "
MESSAGE_EVENTS = r"message_start (content_block_start (content_block_delta )*content_block_stop )*message_delta message_stop "


def connect_anthropic(url, key="none"):
    # With a timeout of its own, the client lets a whole reply have any `max_tokens`.
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=120)


def response_tools(functions):
    return [{"type": "function"} | function for function in functions]


def message_tools(functions):
    return [{"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]} for tool in functions]


def respond(client, stream=False, **fields):
    fields = {"model": MODEL} | fields
    response = streamed_response(client, fields) if stream else validated(client.responses.create(**fields))
    usage = response.usage
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    assert len({item.id for item in response.output}) == len(response.output)
    calls = [item for item in response.output if item.type.endswith("_call")]
    assert len({call.call_id for call in calls}) == len(calls)
    return {
        "kinds": [item.type for item in response.output],
        "reasoning": "".join(text_of(item) for item in response.output if item.type == "reasoning"),
        "content": response.output_text,
        "calls": [(call.name, call.input if call.type == "custom_tool_call" else json.loads(call.arguments)) for call in calls],
        "finish": response.incomplete_details.reason if response.status == "incomplete" else response.status,
        "prompt_tokens": usage.input_tokens,
        "tokens": usage.output_tokens,
    }


def streamed_response(client, fields):
    events = [validated(event) for event in client.responses.create(stream=True, **fields)]
    order = "".join(event.type.removeprefix("response.") + " " for event in events)
    assert re.fullmatch(RESPONSE_EVENTS, order), order
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].response.id, events[0].response.output) == (response.id, [])
    groups = [list(group) for _, group in itertools.groupby(events[2:-1], lambda event: event.output_index)]
    for index, (item, (added, *middle, done)) in enumerate(zip(response.output, groups, strict=True)):
        assert (added.output_index, added.item.id, done.item) == (index, item.id, item)
        assert all(event.item_id == item.id for event in middle)
        assert "".join(event.delta for event in middle if event.type.endswith(".delta")) == text_of(item)
    return response


def text_of(item):
    if item.type == "function_call":
        return item.arguments
    if item.type == "custom_tool_call":
        return item.input
    return "".join(part.text for part in item.content)


def message(client, stream=False, **fields):
    fields = {"model": MODEL, "max_tokens": 1000} | fields
    reply = streamed_message(client, fields) if stream else validated(client.messages.create(**fields))
    usage = reply.usage
    calls = [block for block in reply.content if block.type == "tool_use"]
    assert len({call.id for call in calls}) == len(calls)
    return {
        "kinds": [block.type for block in reply.content],
        "reasoning": "".join(block.thinking for block in reply.content if block.type == "thinking"),
        "content": "".join(block.text for block in reply.content if block.type == "text"),
        "calls": [(call.name, call.input) for call in calls],
        "finish": reply.stop_reason,
        "stop": reply.stop_sequence,
        # In this API, `input_tokens` leaves out the cached ones.
        "prompt_tokens": usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0),
        "tokens": usage.output_tokens,
    }


def streamed_message(client, fields):
    """The events as they are sent, and then the message that the client's accumulator makes of a second stream."""
    events = [validated(event) for event in client.messages.create(stream=True, **fields)]
    order = "".join(event.type + " " for event in events)
    assert re.fullmatch(MESSAGE_EVENTS, order), order
    indices = [index for index, _ in itertools.groupby(events[1:-2], lambda event: event.index)]
    with client.messages.stream(**fields) as stream:
        reply = stream.get_final_message()
    assert indices == list(range(len(reply.content)))
    return reply
