"""What the templates do not tell: each family's tokens, how it is told to think, and what it writes where its template is silent.

The vocabularies of Llama 3, Command R, Gemma 4, Phi-3 and Qwen are in llama.cpp's tree. For the others, which markers are
special tokens, visible tokens or plain text is a best guess.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace


class Tokens:
    """Lists of added tokens, with spaces between them. The first special one is the BOS, and the first stop is the EOS."""

    def __init__(self, stops, special, visible=""):
        self.stops, self.visible = stops.split(), visible.split()
        self.special = special.split() + self.stops


def switch(variable="enable_thinking", on=True, off=False):
    return {"none": {variable: off}, "low": {variable: on}, "high": {variable: on}}


def levels(variable="reasoning_effort", **values):
    return {effort: {variable: value} for effort, value in ({"low": "low", "high": "high"} | values).items()}


@dataclass
class Row:
    tokens: Tokens
    # The template's variables for some values of `reasoning_effort`. The model's replies are those to `high`.
    efforts: dict = field(default_factory=lambda: {"none": {}, "high": {}})
    # Whether the model thinks. A text is how it writes its thought, where the template does not write that after its prompt.
    thought: bool | str = False
    # The marker from which on the template writes calls as the model does, if it does not from the turn's start.
    opens: str = ""
    # The text of calls, where the template does not write them as the model does.
    calls: Callable | None = None
    # The same under a grammar, where that does not allow the template's own strings.
    held_calls: Callable | None = None
    # Whether the template writes arrays and objects as Python or as tags. A grammar allows them only as JSON.
    nests_otherwise: bool = False
    # The text of an answer, where the template does not write it as the model does.
    answer: str | None = None
    most_calls: int = 2
    # The form of a call's id, from its name and its number.
    ids: str = "call0000{number}"
    # Variables that every request must give.
    variables: dict = field(default_factory=dict)
    needs_tools: bool = False
    # Texts that only Jinja2 writes, each with what hipc writes in its place.
    differences: dict = field(default_factory=dict)


def spaced(value):
    return json.dumps(value, ensure_ascii=False)


def json_calls(calls):
    """The format that a template with none of its own is given."""
    return "\n".join(f"<tool_call>\n{spaced({'name': name, 'arguments': arguments})}\n</tool_call>" for name, arguments in calls)


def harmony_calls(calls):
    [(name, arguments)] = calls
    compact = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{compact}"


def python_calls(calls, nested=repr):
    def value(item):
        return spaced(item) if isinstance(item, str) else nested(item)

    written = [f"{name}({', '.join(f'{key}={value(item)}' for key, item in arguments.items())})" for name, arguments in calls]
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


def held_python_calls(calls):
    """A grammar allows strings and nested values only as JSON."""
    return python_calls(calls, spaced)


def granite_calls(calls):
    return "<|tool_call|>" + spaced([{"name": name, "arguments": arguments} for name, arguments in calls])


def kimi_calls(calls):
    call = "<|tool_call_begin|>functions.{}:{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
    written = [call.format(name, number, spaced(arguments)) for number, (name, arguments) in enumerate(calls)]
    return f"<|tool_calls_section_begin|>{''.join(written)}<|tool_calls_section_end|>"


def r1_calls(calls):
    call = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}\n```json\n{}\n```<｜tool▁call▁end｜>"
    return "<｜tool▁calls▁begin｜>" + "\n".join(call.format(name, spaced(arguments)) for name, arguments in calls) + "<｜tool▁calls▁end｜>"


def command_r_calls(calls):
    """As the template's instructions show it. In a past turn it puts the fence on another line."""
    actions = [{"tool_name": name, "parameters": arguments} for name, arguments in calls]
    return f"Action: ```json\n{json.dumps(actions, ensure_ascii=False, indent=4)}\n```"


THINK = "<think> </think>"
CALL = "<tool_call> </tool_call>"
ARGUMENT = "<arg_key> </arg_key> <arg_value> </arg_value>"
RESPONSE = "<tool_response> </tool_response>"
# The rest of a thought that the prompt has opened.
REST = "{}\n</think>\n\n"

CHATML = "<|endoftext|> <|im_start|>"
QWEN2 = Tokens("<|im_end|>", CHATML, CALL)
QWEN3 = Tokens("<|im_end|>", CHATML, f"{THINK} {CALL} {RESPONSE}")
LLAMA = Tokens("<|eot_id|> <|eom_id|>", "<|begin_of_text|> <|start_header_id|> <|end_header_id|> <|python_tag|>")
MISTRAL = "<s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]"
TEKKEN = f"{MISTRAL} [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID]"
GLM = Tokens("<|user|> <|observation|>", "[gMASK] <sop> <|system|> <|assistant|>", f"{THINK} {CALL} {ARGUMENT} {RESPONSE}")
GRANITE = "<|start_of_role|> <|end_of_role|>"
COHERE = "<|START_OF_TURN_TOKEN|> <|USER_TOKEN|> <|CHATBOT_TOKEN|> <|SYSTEM_TOKEN|>"
ACTIONS = f"{COHERE} <|START_THINKING|> <|END_THINKING|> <|START_ACTION|> <|END_ACTION|> <|START_TOOL_RESULT|> <|END_TOOL_RESULT|>"
LFM = Tokens("<|im_end|>", "<|startoftext|> <|im_start|>", f"{THINK} <|tool_call_start|> <|tool_call_end|>")
KIMI = Tokens(
    "<|im_end|>",
    "[BOS] <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
    f"{THINK} <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
)
GIGACHAT = Tokens("<|message_sep|>", "<s> <|role_sep|> <|function_call|>")
LAGUNA = Tokens("</assistant>", "〈|EOS|〉 <assistant>", f"{THINK} {CALL}")


def deepseek(visible=""):
    return Tokens("<｜end▁of▁sentence｜>", "<｜begin▁of▁sentence｜>", f"<｜User｜> <｜Assistant｜> {THINK} {visible}")


DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>"
DSML = Row(deepseek("｜DSML｜"), switch("thinking"), thought=True)
HARMONY = Row(
    Tokens("<|return|> <|call|>", "<|startoftext|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>"),
    levels(none="low", medium="medium", xhigh="high"),
    thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    calls=harmony_calls,
    answer="<|channel|>final<|message|>{}",
    most_calls=1,
)
HERMES = Row(Tokens("<|im_end|>", "<|begin_of_text|> <|im_start|>", CALL), needs_tools=True)
INKLING = Row(
    Tokens(
        "<|content_model_end_sampling|>",
        "<|endoftext|> <|message_system|> <|message_user|> <|message_model|> <|message_tool|> <|end_message|>"
        " <|content_text|> <|content_thinking|> <|content_xml|> <|content_invoke_tool_json|>",
    ),
    levels(none="none", medium="medium"),
    thought=True,
)
MUSE = Tokens("<|eot|>", "<|begin_of_text|> <|start|> <|message|> <|eom|>")
KIMI_K2 = Row(KIMI, calls=kimi_calls, ids="functions.{name}:{number}")
# Its model thinks in plain text up to `[BEGIN FINAL RESPONSE]`. hipc does not tell that from the answer.
APRIEL = Row(Tokens("<|end|> </s>", "<s>", "<tool_calls> </tool_calls>"), opens="<tool_calls>", answer="{}")

# The templates whose models call tools in their own format.
OWN = {
    "Apertus-8B-Instruct": Row(
        Tokens(
            "<|assistant_end|>",
            "<s> <|system_start|> <|system_end|> <|developer_start|> <|developer_end|> <|user_start|> <|user_end|> <|assistant_start|>"
            " <|inner_prefix|> <|inner_suffix|> <|tools_prefix|> <|tools_suffix|>",
        ),
        switch(),
        thought="<|inner_prefix|>{}<|inner_suffix|>",
        opens="<|tools_prefix|>",
    ),
    "Apriel-1.6-15b-Thinker-fixed": APRIEL,
    "unsloth-Apriel-1.5": APRIEL,
    "Bielik-11B-v3.0-Instruct": Row(QWEN3, switch(), thought=True),
    "ByteDance-Seed-OSS": Row(
        Tokens("<seed:eos>", "<seed:bos>", "<seed:think> </seed:think> <seed:tool_call> </seed:tool_call>"),
        switch("thinking_budget", on=-1, off=0),
        thought=True,
        nests_otherwise=True,
    ),
    "Cohere2MoE": Row(
        Tokens("<|END_OF_TURN_TOKEN|>", "<BOS_TOKEN> <|START_TEXT|> <|END_TEXT|>", ACTIONS), switch("reasoning"), thought=True
    ),
    # To Jinja2, the `items` of a schema is the method of a dict. And hipc's `indent` drops a last line break, which Jinja2's keeps.
    "CohereForAI-c4ai-command-r-plus-tool_use": Row(
        Tokens("<|END_OF_TURN_TOKEN|>", "<BOS_TOKEN>", COHERE),
        calls=command_r_calls,
        answer="{}",
        needs_tools=True,
        differences={"List[Union[]]": "List[Dict[str, Union[]]]", '    {\n        "tool_name": "': '    {        "tool_name": "'},
    ),
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": Row(
        Tokens("<|END_OF_TURN_TOKEN|>", "<BOS_TOKEN> <|START_RESPONSE|> <|END_RESPONSE|>", ACTIONS),
        switch(),
        thought="<|START_THINKING|>{}<|END_THINKING|>",
        opens="<|START_ACTION|>",
        answer="<|START_RESPONSE|>{}<|END_RESPONSE|>",
    ),
    "GLM-4.6": Row(GLM, switch(), thought=True),
    "GLM-4.7-Flash": Row(GLM, switch(), thought=True),
    "GigaChat3.1-10B-A1.8B": Row(GIGACHAT, most_calls=1),
    # At the lower efforts it thinks between other markers, which hipc does not know.
    "IFM-K2-Horizon": Row(
        Tokens(
            "<|ifm|im_end|>",
            "<|ifm|begin_of_text|> <|ifm|im_start|>",
            "<ifm|think> </ifm|think> <ifm|tool_calls> </ifm|tool_calls> <ifm|tool_call> </ifm|tool_call>"
            " <ifm|arg_key> </ifm|arg_key> <ifm|arg_value> </ifm|arg_value>",
        ),
        levels(none="low", medium="medium"),
        thought=True,
    ),
    "Kimi-K2-Instruct": KIMI_K2,
    "Kimi-K2-Thinking": replace(KIMI_K2, thought="<think>{}</think>"),
    "moonshotai-Kimi-K2": replace(KIMI_K2, calls=None),
    "Kimi-K3": Row(
        Tokens("<|end_of_msg|>", "[BOS] <|open|> <|close|> <|sep|>"),
        levels("thinking_effort", max="max") | {"none": {"thinking": False}},
        thought=True,
    ),
    "LFM2-8B-A1B": Row(LFM, calls=python_calls, held_calls=held_python_calls),
    # These two templates do not escape the quotes in a string.
    "LFM2.5-8B-A1B": Row(LFM, thought="<think>{}</think>", opens="<|tool_call_start|>", held_calls=held_python_calls),
    "LFM2.5-VL": Row(LFM, held_calls=held_python_calls),
    "LFM2.5-Instruct": Row(LFM, calls=python_calls, held_calls=held_python_calls),
    "LFM3": Row(QWEN3, switch(), thought=True),
    "MiMo-VL": Row(QWEN3),
    "MiniMax-M1": Row(
        Tokens("<end_of_sentence>", "<begin_of_document> <beginning_of_sentence>"), thought="<think>\n" + REST, opens="<tool_calls>"
    ),
    "MiniMax-M2": Row(Tokens("[e~[", "]~!b[ ]~b]", f"{THINK} <minimax:tool_call> </minimax:tool_call>"), thought=True),
    "MiniMax-M3": Row(
        Tokens("[e~[", "]~!b[ ]~b]", f"<mm:think> </mm:think> {CALL} ]<]minimax[>["),
        switch("thinking_mode", on="enabled", off="disabled"),
        thought=True,
        nests_otherwise=True,
    ),
    "Mistral-Small-3.2-24B-Instruct-2506": Row(Tokens("</s>", TEKKEN)),
    "mistralai-Ministral-3-14B-Reasoning-2512": Row(
        Tokens("</s>", f"{TEKKEN} [THINK] [/THINK]"), thought="[THINK]{}[/THINK]", opens="[TOOL_CALLS]"
    ),
    "mistralai-Mistral-Nemo-Instruct-2407": Row(Tokens("</s>", MISTRAL)),
    "unsloth-mistral-Devstral-Small-2507": Row(Tokens("</s>", TEKKEN)),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Row(QWEN3, switch(), thought=True),
    "NVIDIA-Nemotron-Nano-v2": Row(Tokens("<SPECIAL_12>", "<s> <SPECIAL_10> <SPECIAL_11>"), switch(), thought=REST, opens="<TOOLCALL>"),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": HERMES,
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": HERMES,
    "Qwen-QwQ-32B": Row(QWEN3, switch(), thought=REST, opens="<tool_call>"),
    "Qwen-Qwen2.5-7B-Instruct": Row(QWEN2),
    "Qwen-Qwen3-0.6B": Row(QWEN3, switch(), thought=True),
    "Qwen3-Coder": Row(QWEN3),
    "Qwen3.5-4B": Row(QWEN3, switch(), thought=True),
    # Its template escapes all but ASCII, and a grammar allows an escape only for a control character.
    "Reka-Edge": Row(Tokens("<sep>", "<|endoftext|>"), switch(), thought=REST, opens="<tool_call>", held_calls=json_calls),
    "Spark2.5": Row(
        Tokens("<｜end▁of▁sentence｜>", "<｜start▁of▁sentence｜> <|System|> <|User|> <|Bot|> <|Tool|>", f"{THINK} {CALL} {ARGUMENT}"),
        switch(),
        thought=True,
    ),
    "StepFun3.5-Flash": Row(QWEN3, thought=True),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": Row(deepseek(), thought=REST, calls=r1_calls),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": Row(deepseek(), switch(), thought=REST, opens="<｜tool▁calls▁begin｜>"),
    "deepseek-ai-DeepSeek-V3.1": Row(deepseek(DEEPSEEK_CALLS), switch("thinking"), thought="{}</think>", opens="<｜tool▁calls▁begin｜>"),
    "deepseek-ai-DeepSeek-V3.2": DSML,
    "deepseek-ai-DeepSeek-V4": replace(DSML, efforts=DSML.efforts | {"max": {"thinking": True, "reasoning_effort": "max"}}),
    "deepseek-ai-DeepSeek-V4-Flash-0731": replace(
        DSML, efforts=DSML.efforts | {effort: {"thinking": True, "reasoning_effort": effort} for effort in ("high", "max")}
    ),
    "google-gemma-4-31B-it": Row(
        Tokens(
            "<turn|> <|tool_response>",
            '<bos> <|turn> <|think|> <|channel> <channel|> <|"|> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|>',
        ),
        switch(),
        thought="<|channel>thought\n{}\n<channel|>",
        opens="<|tool_call>",
    ),
    "ibm-granite-granite-3.3-2B-Instruct": Row(
        Tokens("<|end_of_text|>", f"{GRANITE} <|tool_call|>"),
        switch("thinking"),
        thought="<think>{}</think>",
        calls=granite_calls,
        answer="<response>{}</response>",
    ),
    "ibm-granite-granite-4.0": Row(Tokens("<|end_of_text|>", GRANITE, f"{CALL} {RESPONSE}")),
    "ibm-granite-granite-4.1": Row(Tokens("<|end_of_text|>", GRANITE, f"{CALL} {RESPONSE}")),
    "inclusionai-ling-3.0-flash": Row(
        Tokens("<|role_end|>", "<|startoftext|> <role> </role>", f"{THINK} {CALL} {ARGUMENT}"), switch(), thought=True
    ),
    "llm-jp-llm-jp-4.1-8b-thinking": HARMONY,
    "openai-gpt-oss-120b": HARMONY,
    # Jinja2 escapes for HTML what is added to a `safe` string.
    "meetkai-functionary-medium-v3.1": Row(LLAMA, differences={"&#34;": '"'}),
    "meta-llama-Llama-3.1-8B-Instruct": Row(LLAMA, most_calls=1),
    "meta-llama-Llama-3.2-3B-Instruct": Row(LLAMA, most_calls=1),
    "meta-llama-Llama-3.3-70B-Instruct": Row(LLAMA, most_calls=1),
    "muse-glimmer": Row(MUSE, levels("reasoning_strength"), thought=True),
    "muse-spark": Row(MUSE, levels(minimal="minimal") | {"none": {"disable_reasoning": True}}, thought=True),
    "openbmb-MiniCPM5-1B": Row(Tokens("<|im_end|>", "<s> <|im_start|>", THINK), switch(), thought=True, nests_otherwise=True),
    "poolside-Laguna-S-2.1": Row(LAGUNA, switch(), thought=True),
    "poolside-Laguna-XS-2.1": Row(LAGUNA, switch(), thought=True),
    "poolside-Laguna-XS.2": Row(LAGUNA, switch(), thought=True),
    "tencent-Hy3": Row(
        Tokens(
            "<｜hy_eos:opensource｜>",
            "<｜hy_begin_of_sentence:opensource｜> <｜hy_User:opensource｜> <｜hy_Assistant:opensource｜>",
            "<tool_sep:opensource> "
            + " ".join(f"<{tag}:opensource> </{tag}:opensource>" for tag in ("think", "tool_calls", "tool_call", "arg_key", "arg_value")),
        ),
        levels(none="no_think", xhigh="high"),
        thought=True,
    ),
    "thinkingmachines-Inkling": INKLING,
    "thinkingmachines-Inkling-2-Small": INKLING,
    "upstage-Solar-Open-100B": Row(
        Tokens(
            "<|flush|> <|calls|>",
            "<|startoftext|> <|begin|> <|end|> <|think|> <|content|> <|tool_calls|>"
            " <|tool_call:begin|> <|tool_call:name|> <|tool_call:args|> <|tool_call:end|>",
        ),
        levels(none="minimal"),
        thought=True,
    ),
}

# The templates that are given the JSON format, because they have none or because hipc does not know theirs.
GIVEN = {
    "GigaChat3-10B-A1.8B": Row(GIGACHAT),
    "HuggingFaceTB-SmolLM3-3B": Row(QWEN3, switch(), thought="<think>\n" + REST),
    "fireworks-ai-llama-3-firefunction-v2": Row(LLAMA, variables={"functions": "[]", "datetime": "Monday"}),
    "google-gemma-2-2b-it": Row(Tokens("<end_of_turn>", "<bos> <start_of_turn>")),
    "meetkai-functionary-medium-v3.2": Row(LLAMA),
    "microsoft-Phi-3.5-mini-instruct": Row(Tokens("<|endoftext|> <|end|>", "<s> <|system|> <|user|> <|assistant|>")),
}
GIVEN = {name: replace(row, calls=json_calls, answer="{}") for name, row in GIVEN.items()}

ROWS = OWN | GIVEN

# The other files of the folder, and why they have no row.
LEFT_OUT = {
    "MiniMaxAI-MiniMax-Music3-tts": "speech",
    "Qwen3-ASR": "speech",
    "Zyphra-ZONOS3-Mini-tts": "speech",
    "hexgrad-Kokoro-82M-tts": "speech",
    "n4ze3m-tiny-voca-tts": "speech",
    "google-translategemma-4b-it": "it takes only texts to translate",
    "llama-cpp-deepseek-r1": "llama.cpp's own, which Jinja2 cannot render with tools",
    "llama-cpp-rwkv-world": "llama.cpp's own, and no token ends a turn",
}
