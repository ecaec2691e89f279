"""What models get wrong in each syntax. A clear call is read, any other comes back as text, and none is misread."""

import json

import pytest
from live import both, chat, user
from stage import Stage
from table import ROWS

TEXT = {"type": "string", "description": "Text"}
PROPERTIES = {
    "path": TEXT,
    "body": TEXT,
    "mode": {"type": "integer", "description": "A number"},
    "tags": {"type": "array", "items": TEXT, "description": "Words"},
}
FUNCTIONS = [
    {"name": "save", "description": "Saves", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["path"]}},
    {"name": "now", "description": "Tells the time", "parameters": {"type": "object", "properties": {}}},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
NOW = ("now", {})


def save(path="a", **arguments):
    return "save", {"path": path} | arguments


def clear(text, *calls, content="", thought=""):
    return text, [(thought, content, list(calls))]


def unclear(text):
    return clear(text, content=text)


def either(text, *calls):
    """It may be given up, but if it is read, then as the model meant it."""
    return text, [("", "", list(calls)), ("", text, [])]


def hermes(arguments, name="save"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def coder(body, name="save"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def glm(body):
    return f"<tool_call>save\n<arg_key>path</arg_key>\n<arg_value>{body}</tool_call>"


def dsml(body):
    opening = '<~function_calls>\n<~invoke name="save">\n<~parameter name="path" string="true">a</~parameter>\n'
    return f"{opening}{body}\n</~invoke>\n</~function_calls>".replace("~", "｜DSML｜")


def gemma(body):
    return "<|tool_call>call:save{" + body.replace("~", '<|"|>') + "}<tool_call|>"


def lfm(body):
    return f"<|tool_call_start|>[{body}]<|tool_call_end|>"


def kimi(head, arguments):
    call = f"<|tool_call_begin|>{head}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    return f"<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>"


def minicpm(body):
    return f'<function name="save"><param name="path">{body}</param></function>'


PATH = parameter("path", "a")
QUOTED_CALL = coder(parameter("path", "b"))
BROKEN = hermes('{"path" "a"}')

# By template, each case's text and the replies that it may give.
CASES = {
    "Qwen-Qwen3-0.6B": {
        "quotes that are not escaped": clear(hermes('{"path": "print("a", "b")"}'), save('print("a", "b")')),
        "a raw line break": clear(hermes('{"path": "a\nb"}'), save("a\nb")),
        "a lone backslash": clear(hermes(r'{"path": "\d+"}'), save(r"\d+")),
        "a lone backslash in escaped code": clear(hermes(r'{"path": "f(\"\d\")\ng()"}'), save('f("\\d")\ng()')),
        "a Windows path": either(hermes(r'{"path": "C:\new\a.txt"}'), save(r"C:\new\a.txt")),
        "LaTeX": either(hermes(r'{"path": "\theta \{x\}"}'), save(r"\theta \{x\}")),
        "a sound value of another type": clear(hermes('{"path": "a", "mode": "many"}'), save(mode="many")),
        "a number in quotes": clear(hermes('{"path": "a", "mode": "7"}'), save(mode=7)),
        "an empty number": clear(hermes('{"path": "a", "mode": ""}'), save()),
        "a number with many digits": clear(hermes('{"path": "a", "mode": 123456789012345678901}'), save(mode=123456789012345678901)),
        "arguments as a string": clear(hermes(r'"{\"path\": \"a\"}"'), save()),
        "markers in a string": clear(hermes('{"path": "</tool_call><think>"}'), save("</tool_call><think>")),
        "no closing marker": clear(hermes("{}", "now").removesuffix("</tool_call>"), NOW),
        "a lost closing quote": either(hermes('{"path": "a, "body": "b"}'), save(body="b")),
        "a lost comma": either(hermes('{"path": "a" "body": "b"}'), save(body="b")),
        "curly quotes": either(hermes('{"path": “a”}'), save()),
        "undefined": either(hermes('{"path": "a", "body": undefined}'), save()),
        "an expression": unclear(hermes('{"path": a + b}')),
        "a good call after a broken one": clear(f"{BROKEN}\nSorry:\n{hermes('{}', 'now')}", NOW, content=f"{BROKEN}\nSorry:"),
        "a call in backticks": unclear(f"Write `{hermes('{}', 'now')}` for that."),
        "a call after a lone fence": clear(f"Use ``` for code.\n{hermes('{}', 'now')}", NOW, content="Use ``` for code."),
        "a call in a thought": clear(f"<think>\n{hermes('{}', 'now')}\n</think>\n\nNo.", thought=hermes("{}", "now"), content="No."),
        "a call that ends a thought": clear(f"<think>\nAsk.\n{hermes('{}', 'now')}", NOW, thought="Ask."),
        "a special token in a thought": clear("<think>\nA <|im_start|> b\n</think>\n\nNo.", thought="A <|im_start|> b", content="No."),
        "a thought in a fence": unclear("```\n<think>\nA\n</think>\n```"),
    },
    "Qwen3-Coder": {
        "no line breaks": clear(coder("<parameter=path>a</parameter>"), save()),
        "a Python list": clear(coder(PATH + parameter("tags", "['b', 'c']")), save(tags=["b", "c"])),
        "a string that spells null": clear(coder(parameter("path", "null")), save("null")),
        "a call in a value": clear(coder(PATH + parameter("body", QUOTED_CALL)), save(body=QUOTED_CALL)),
        "a tag in a line of a value": clear(coder(parameter("path", "a <parameter=mode> b")), save("a <parameter=mode> b")),
        "a lost closing tag": either(coder("<parameter=path>\na\n" + parameter("body", "b")), save(body="b")),
        "another family's opening tag": either(coder(PATH + '<parameter name="body">\nb\n</parameter>\n'), save(body="b")),
        "a tag that is only a key": either(coder(PATH + "<body>\nb\n</parameter>\n"), save(body="b")),
        "a damaged opening tag": either(coder(PATH + "parameter=body>\nb\n</parameter>\n"), save(body="b")),
        "a lost closing tag after a space": either(coder("<parameter=path>\na " + parameter("body", "b")), save(body="b")),
        "then an unknown tool": clear(coder(PATH) + "\n" + coder(PATH, "load"), save(), ("load", {"path": "a"})),
        "a value that breaks off": unclear("<tool_call>\n<function=save>\n<parameter=path>\nhalf a na"),
    },
    "GLM-4.6": {
        "a lost token before a value": either(glm("a</arg_value>\n<arg_key>body</arg_key>\nb</arg_value>\n"), save(body="b")),
        "a lost token before a key": either(glm("a</arg_value>\nbody</arg_key>\n<arg_value>b</arg_value>\n"), save(body="b")),
        "a lost token after a value": either(glm("a\n<arg_key>body</arg_key>\n<arg_value>b</arg_value>\n"), save(body="b")),
    },
    "deepseek-ai-DeepSeek-V3.2": {
        "no word on the type": either(dsml('<~parameter name="body">b</~parameter>'), save(body="b")),
        "null for a string": clear(dsml('<~parameter name="body" string="false">null</~parameter>'), save()),
    },
    "openbmb-MiniCPM5-1B": {
        "a closing tag in CDATA": clear(minicpm("<![CDATA[a</param>]]>"), save("a</param>")),
        "a line break after CDATA": either(minicpm('<![CDATA[a]]>\n</param><param name="body"><![CDATA[b]]>'), save(body="b")),
        "CDATA that is not closed": either(minicpm('<![CDATA[a</param><param name="body"><![CDATA[b]]>'), save(body="b")),
        "XML in prose": unclear('In XML, <function name="f"></function> is empty.'),
    },
    "google-gemma-4-31B-it": {
        "a lost opening quote": clear(gemma("body:b~,path:~a~"), save(body="b")),
        "a lost closing quote": either(gemma("body:~b,path:~a~"), save(body="b")),
        "two kinds of quote": either(gemma('body:"b~,path:~a"'), save(body="b")),
    },
    "LFM2.5-8B-A1B": {
        "an apostrophe": clear(lfm("save(path='it's')"), save("it's")),
        "triple quotes": clear(lfm('save(path="""a\n"b" """)'), save('a\n"b" ')),
        "a trailing comma": clear(lfm('save(path="a"),'), save()),
        "a sum of strings": either(lfm('save(path="a" + "b")'), save("ab")),
    },
    "meta-llama-Llama-3.1-8B-Instruct": {
        "two calls": clear('{"name": "save", "parameters": {"path": "a"}}; {"name": "now", "parameters": {}}', save(), NOW),
        "the Python tag": clear('<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', NOW),
        "an answer with a name": unclear('{"name": "Ada"}'),
        "a tool's definition": unclear('{"name": "now", "description": "Tells the time", "parameters": {}}'),
    },
    "mistralai-Ministral-3-14B-Reasoning-2512": {
        "no marker before the arguments": clear('[TOOL_CALLS]save{"path": "a"}', save()),
        "no arguments": clear("[TOOL_CALLS]now[ARGS]", NOW),
        "a quote and a brace in a string": either('[TOOL_CALLS]save[ARGS]{"path": "a"}\nb"}', save('a"}\nb')),
    },
    "mistralai-Mistral-Nemo-Instruct-2407": {
        "prose after the list": clear('[TOOL_CALLS][{"name": "now", "arguments": {}}] Done.', NOW, content="Done."),
        "a lost brace before the id": either('[TOOL_CALLS][{"name": "save", "arguments": {"path": "a", "id": "a1b2c3d4e"}]', save()),
    },
    "moonshotai-Kimi-K2": {
        "no arguments": clear(kimi("functions.now:0", ""), NOW),
        "a lost brace": either(kimi("functions.save:0", '{"path": "a"'), save()),
        "a lost token before the arguments": either(
            kimi("functions.now:0{}<|tool_call_end|><|tool_call_begin|>functions.save:1", '{"path": "a"}'), NOW, save()
        ),
        "an id with no name": unclear(kimi("call_1", '{"path": "a"}')),
    },
    "openai-gpt-oss-120b": {
        "the recipient first": clear(' to=functions.save<|channel|>commentary json<|message|>{"path":"a"}', save()),
        "a preamble": clear(
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.now<|message|>{}",
            NOW,
            content="Wait.",
        ),
        "a preamble after a thought that ends in a space": clear(
            "<|channel|>analysis<|message|>A. <|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.now<|message|>{}",
            NOW,
            thought="A.",
            content="Wait.",
        ),
        "no namespace": clear('<|channel|>commentary to=save <|constrain|>json<|message|>{"path":"a"}', save()),
        "JSON as commentary": clear('<|channel|>commentary <|constrain|>json<|message|>{"a":1}', content='{"a":1}'),
        "a thought with no end": clear(
            "<|channel|>analysis<|message|>A<|start|>assistant<|channel|>final<|message|>B", thought="A", content="B"
        ),
    },
}


@pytest.fixture(scope="module")
def model(request, hipc, templates):
    """The cases of one template, a client of a model that says them, and the request for each."""
    cases = CASES[request.param]
    stage = Stage(hipc, templates / f"{request.param}.jinja", ROWS[request.param])
    scenes = {case: ({"messages": user("Go."), "tools": TOOLS}, text) for case, (text, _) in cases.items()}
    with stage.serve(64) as mute, stage.saying(mute, scenes) as (client, requests):
        yield cases, client, requests


@pytest.mark.parametrize(("model", "case"), [(name, case) for name in CASES for case in CASES[name]], indirect=["model"], scope="module")
def test_a_slip(model, case):
    cases, client, requests = model
    reply = both(chat, client, **requests[case])
    _, allowed = cases[case]
    assert (reply["reasoning"], reply["content"], [(name, json.loads(arguments)) for name, arguments in reply["calls"]]) in allowed


def test_no_call_takes_the_arguments_of_the_next(hipc, templates):
    name = "openai-gpt-oss-120b"
    text = '<|channel|>commentary to=functions.now{}<|end|><|start|>assistant to=functions.save<|message|>{"path":"a"}'
    stage = Stage(hipc, templates / f"{name}.jinja", ROWS[name])
    scenes = {"lost token": ({"messages": user("Go."), "tools": TOOLS}, text)}
    with stage.serve(64) as mute, stage.saying(mute, scenes) as (client, requests):
        reply = both(chat, client, **requests["lost token"])
    assert [(name, json.loads(arguments)) for name, arguments in reply["calls"]] in ([], [save()], [NOW, save()])
