"""Writes fixtures/*.json. Needs `tokenizers`, `transformers` and `jinja2`; the Rust tests do not.

A fixture holds a tiny checkpoint's tokenizer files, the same tokenizer as GGUF metadata, and the ids that transformers
gives for raw texts and chats. `templates.json` holds one template for each Jinja feature, and what it renders.
"""

import json
import tempfile
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

FIXTURES = Path(__file__).parent / "fixtures"
SPACE = "\u2581"

WORDS = ["\n\n", "\n\n\n", "  ", " the", " cat", "hello", " world", "'s", "12", "123", "34", ".\n", "user", "é"]
TEXTS = [
    "",
    "hello world",
    " the cat's  hat",
    "a\nb\n\nc\n\n\nd\n\n\n\n\ne.\n\n",
    "1234 and 12\r\n\t end  ",
    "café cafe\u0301 猫 🦀",
    "the dog<think>hello</think> world<|im_end|>",
]
CHATS = [
    [("user", "hello world")],
    [
        ("system", " the cat "),
        ("user", "hello\n\n\n猫"),
        ("assistant", "<think>12</think>\n\nhello"),
        ("user", "1234?"),
    ],
]
TURNS = """\
{% for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
        {{ raise_exception('unknown role ' + message.role) }}
    {% endif %}
<|im_start|>{{ message.role }}
{{ message.content.split('</think>')[-1].strip() }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
FEATURES = [
    "  {% if true %}\n a\n  {% endif %}\nb\n",
    "a\r\n{% if true %}\r\nb\r{% endif %}\r\n",
    (
        "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% endif %}{{ i }}"
        "{% if i > 2 %}{% break %}{% endif %}{% endfor %}"
    ),
    "{{ messages[0].content.upper() }} {{ messages[0].get('name', 'x') }} {{ messages[0].role.startswith('us') }}",
    "a\n  {% generation %}\nb {%- endgeneration -%} c generation %}",
    "{{ bos_token }} {{ eos_token }} {{ pad_token is defined }} {{ tools is none }} {{ documents is none }}",
    "{{ tools is iterable }} {{ messages is iterable }} {{ 'a' is sequence }} {{ 1 is sequence }}",
    "{{ strftime_now('%Y') | int > 2000 }} {{ strftime_now('%d %b') | length }}",
    '{{ messages | tojson }} {{ "<it\'s é>" | tojson }}',
    "{{ {'b': [1, 2.5, none, []], 'a': {'c': true}} | tojson(indent=2) }}",
    "{{ {'b': 'é🦀', 'a': 1} | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
]

CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
VISIBLE = ["<think>", "</think>"]
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def grow(alphabet, words):
    """A vocabulary in which each word is built from left to right."""
    tokens, merges = CONTROL + VISIBLE + alphabet, []
    for word in words:
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    return tokens, merges


def byte_level(splits, whole_pieces=False):
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [spell.pre_tokenize_str(word)[0][0] for word in WORDS]
    # No merge makes " dog", so only a tokenizer that takes whole pieces finds it.
    tokens, merges = grow([*sorted(spell.alphabet()), "\u0120dog"], words)
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, ignore_merges=whole_pieces))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def digit_splits():
    return [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]


def word_splits(digits):
    words = pre_tokenizers.Split(Regex(WORD_PATTERN.replace("DIGITS", digits)), "isolated")
    return [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


def characters(space_prefix):
    words = [word.replace(" ", SPACE) for word in WORDS]
    tokens, merges = grow([f"<0x{byte:02X}>" for byte in range(256)] + sorted(set("".join(words))), words)
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, byte_fallback=True))
    normalize = [normalizers.Replace(" ", SPACE)]
    decode = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if space_prefix:
        normalize.insert(0, normalizers.Prepend(SPACE))
        decode.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(normalize)
    tokenizer.decoder = decoders.Sequence(decode)
    return tokenizer


def adding_bos(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def messages(chat):
    return [{"role": role, "content": content} for role, content in chat]


def write(name, items):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in items.items())
    (FIXTURES / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def fixture(name, tokenizer, template, gguf, bos="<s>", missing_bos=False):
    """`missing_bos`: the model needs a BOS that transformers does not add to raw text."""
    tokenizer.add_tokens([AddedToken(token, special=token in CONTROL, normalized=False) for token in CONTROL + VISIBLE])
    saved = json.loads(tokenizer.to_str())
    config = {"bos_token": bos, "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    files = {"tokenizer.json": saved, "tokenizer_config.json": config, "chat_template.jinja": template}
    with tempfile.TemporaryDirectory() as folder:
        for file, content in files.items():
            (Path(folder) / file).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        reference = PreTrainedTokenizerFast.from_pretrained(folder)

    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    keys = {
        "tokens": [*tokens, "[PAD]"],
        "token_type": [3 if t in CONTROL else 4 if t in VISIBLE else 6 if "<0x" in t else 1 for t in tokens] + [5],
        "bos_token_id": tokens.index(bos),
        "eos_token_id": 1,
        **gguf,
    }
    if gguf["model"] == "llama":
        keys["scores"] = [-float(rank) for rank in range(len(tokens) + 1)]
    else:
        keys["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}

    raw = [(text, [0] * missing_bos + reference.encode(text)) for text in TEXTS]
    chats = [
        (chat, reference.apply_chat_template(messages(chat), add_generation_prompt=True, return_dict=False))
        for chat in CHATS
    ]
    decoded = [(ids, reference.decode(ids, skip_special_tokens=True)) for _, ids in raw + chats]
    write(name, {"files": files, "gguf": keys, "raw": raw, "chats": chats, "decoded": decoded})
    return reference


def main():
    FIXTURES.mkdir(exist_ok=True)
    with_bos = "{{ bos_token }}" + TURNS

    qwen = byte_level(word_splits(r"\p{N}"))
    qwen.normalizer = normalizers.NFC()
    reference = fixture("qwen2", qwen, TURNS, {"model": "gpt2", "pre": "qwen2"})
    fixture("smollm", byte_level(digit_splits()), TURNS, {"model": "gpt2", "pre": "smollm"}, bos="<|im_start|>")
    llama = adding_bos(byte_level(word_splits(r"\p{N}{1,3}"), whole_pieces=True))
    fixture("llama-bpe", llama, with_bos, {"model": "gpt2", "pre": "llama-bpe"})
    fixture("llama-spm", adding_bos(characters(True)), with_bos, {"model": "llama", "pre": "default"})
    fixture("gemma4", characters(False), with_bos, {"model": "gemma4", "add_bos_token": False}, missing_bos=True)

    chat = messages(CHATS[0])
    write("templates", {t: reference.apply_chat_template(chat, chat_template=t, tokenize=False) for t in FEATURES})


if __name__ == "__main__":
    main()
