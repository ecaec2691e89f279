"""Writes fixtures/encoders.json and fixtures/images.json. Needs `sentencepiece` and `protobuf` beside what
`make_fixtures.py` does.

`encoders.json` holds a tiny tokenizer for each way to frame an encoder's input, as `tokenizer.json` and as the GGUF
metadata that llama.cpp's converter writes, with what transformers gives for texts and pairs. `images.json` holds the
ids of chats with images, each marker being replaced in the rendered text as the processors of transformers do.
"""

import io
import json
import string
import tempfile
from pathlib import Path

import sentencepiece
from make_fixtures import CONTROL, SPACE, VISIBLE, byte_level, characters, word_splits, write
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

LONG = "the cat hello world " * 3
# Each is a text, its pair and the most tokens.
INPUTS = [
    ("", None, 99),
    ("Hello worlds, the CAT's", None, 99),
    (" café cafe\u0301  猫猫 🦀\n\tﬁ\u200b a ", None, 99),
    ("hello</s>[SEP] world", None, 99),
    ("hello", "the cat", 99),
    ("hello", "", 99),
    (LONG, None, 7),
    *[(text, pair, most) for most in (10, 11) for text, pair in [("a", LONG), (LONG, "a"), (LONG, LONG)]],
    *[(text, pair, most) for most in (10, 11) for text, pair in [(LONG * 90, LONG * 80), (LONG * 80, LONG * 90)]],
]

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# `@` is an image.
CHATS = [
    [("user", "hello world")],
    [("user", "@hello")],
    [("system", ""), ("user", "é\n@\n the cat@@"), ("assistant", "hello"), ("user", "@")],
]


def framed(tokenizer, single, pair):
    names = {word.split(":")[0] for word in pair.split() if not word.startswith("$")}
    special = [(name, tokenizer.token_to_id(name)) for name in sorted(names)]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=special)
    return tokenizer


def encoder(tokenizer, keys):
    reference = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    cases = []
    for text, pair, most in INPUTS:
        pairs = None if pair is None else [pair]
        found = reference([text], pairs, truncation="longest_first", max_length=most, return_token_type_ids=True)
        cases.append({"tokens": found["input_ids"][0], "segments": found["token_type_ids"][0]})
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return {"file": json.loads(tokenizer.to_str()), "gguf": keys, "cases": cases}


def word_piece(lowercase):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    letters = string.ascii_lowercase if lowercase else string.ascii_letters + "é"
    tokens = [*special, *letters, *(f"##{letter}" for letter in letters), *["hello", "world", "the", "cat", "##ld", ",", "'", "猫"]]
    tokenizer = Tokenizer(models.WordPiece({token: at for at, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(special)
    keys = {
        "model": "bert",
        "tokens": [t if t in special else t[2:] if t.startswith("##") else SPACE + t for t in tokens],
        "token_type": [3 if token in special else 1 for token in tokens],
        "normalizer.lowercase": lowercase,
        "unknown_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 3,
        "seperator_token_id": 3,
        "add_bos_token": True,
        "add_eos_token": True,
        "add_sep_token": False,
    }
    return encoder(framed(tokenizer, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"), keys)


def charsmap():
    """A few of SentencePiece's usual replacements, which only its trainer compiles."""
    model = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        rules = Path(folder) / "rules.tsv"
        rules.write_text("9\t20\nA\t20\n200B\t20\nFB01\t66 69\n65 301\tE9\n")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a"]),
            model_writer=model,
            model_type="char",
            normalization_rule_tsv=str(rules),
            minloglevel=2,
        )
    return sentencepiece_model_pb2.ModelProto.FromString(model.getvalue()).normalizer_spec.precompiled_charsmap


def unigram():
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    words = [SPACE, *string.ascii_lowercase, *["é", "fi", "ld", "▁wor", "▁world", "▁hello", "▁the", "▁cat", "▁ca"]]
    scored = [(token, 0.0) for token in special] + [(word, -9.0 if word == "▁world" else -4.0) for word in words]
    table = charsmap()
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=3))
    tokenizer.normalizer = normalizers.Precompiled(table)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.add_special_tokens(special)
    keys = {
        "model": "t5",
        "tokens": [*special, *words, "[SEP]"],
        "scores": [score for _, score in scored] + [-10000.0],
        "token_type": [3, 3, 3, 2] + [1] * len(words) + [5],
        "precompiled_charsmap": list(table),
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "seperator_token_id": 2,
        "add_bos_token": True,
        "add_eos_token": True,
        "add_sep_token": True,
    }
    return encoder(framed(tokenizer, "<s> $A </s>", "<s> $A </s> </s> $B </s>"), keys)


def with_markers(tokenizer):
    tokenizer.add_tokens([AddedToken(token, special=token in CONTROL, normalized=False) for token in CONTROL + VISIBLE])
    return tokenizer


def merging(tokenizer, single, pair, **keys):
    model = json.loads(with_markers(tokenizer).to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys |= {
        "tokens": tokens,
        "token_type": [3 if t in CONTROL else 4 if t in VISIBLE else 6 if "<0x" in t else 1 for t in tokens],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": single.startswith("<s>"),
        "add_eos_token": True,
    }
    if keys["model"] == "llama":
        keys["scores"] = [-float(rank) for rank in range(len(tokens))]
    else:
        keys["merges"] = [" ".join(pair) for pair in model["merges"]]
    return encoder(framed(tokenizer, single, pair), keys)


def composing(splits):
    tokenizer = byte_level(splits)
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def encoders():
    plain = [pre_tokenizers.ByteLevel(add_prefix_space=False)]
    both = "<s> $A </s>"
    separated = {"model": "gpt2", "add_sep_token": True, "seperator_token_id": 1}
    return {
        "bert": word_piece(lowercase=True),
        "bert-cased": word_piece(lowercase=False),
        "xlm-roberta": unigram(),
        "roberta": merging(byte_level(plain), both, f"{both} </s> $B </s>", pre="roberta-bpe", **separated),
        "modern-bert": merging(composing(plain), both, f"{both} $B </s>", pre="modern-bert", **separated),
        "gemma": merging(characters(False), both, f"{both} <s>:1 $B:1 </s>:1", model="llama", add_space_prefix=False),
        "qwen": merging(composing(word_splits(r"\p{N}")), "$A </s>", "$A $B </s>", model="gpt2", pre="qwen2"),
    }


def parts(content):
    pieces = [piece for piece in content.replace("@", "\0@\0").split("\0") if piece]
    return [{"type": "image"} if piece == "@" else {"type": "text", "text": piece} for piece in pieces]


def illustrated(tokenizer):
    """The nth image is `\\n<s>`, n rows, a line break, one more row and two more line breaks. A row is `</s>`."""
    reference = PreTrainedTokenizerFast(tokenizer_object=with_markers(tokenizer), chat_template=TEMPLATE)
    chats = []
    for chat in CHATS:
        messages = [{"role": role, "content": parts(content)} for role, content in chat]
        text = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        for rows in range(1, text.count("<image>") + 1):
            text = text.replace("<image>", f"\n<s>{'</s>' * rows}\n</s>\n\n", 1)
        chats.append((chat, reference.encode(text)))
    return {"file": json.loads(tokenizer.to_str()), "template": TEMPLATE, "chats": chats}


def main():
    short = [{"text": text, "pair": pair, "most": most} for text, pair, most in INPUTS]
    for case in short:
        for key in ("text", "pair"):
            if case[key] is not None:
                times = case[key].count(LONG)
                case[key] = [LONG, times] if times else [case[key], 1]
    write("encoders", {"inputs": short, **encoders()})

    first_space = characters(False)
    first_space.normalizer = None
    first_space.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    write("images", {"bytes": illustrated(byte_level(word_splits(r"\p{N}"))), "first-space": illustrated(first_space)})


if __name__ == "__main__":
    main()
