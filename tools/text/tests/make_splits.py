"""Writes fixtures/splits.json: how llama.cpp cuts some texts under each pre-tokenizer name of `kinds.json`.

Usage: make_splits.py LLAMA_TOKENIZE. Needs the `gguf` package; the Rust test does not.

The vocabulary is made up. Every part of every text is a token, and any two neighbours merge, so each piece that the
pre-tokenizer cuts becomes exactly one token. `llama_cpp.rs` builds the same vocabulary from the fixture's `spelled`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf

HERE = Path(__file__).parent

TEXTS = {
    "words": "the cat  sat on-line",
    "contractions": "it's I'LL 'tis we'd",
    "case": "camelCase HTTPServer",
    "case beyond ASCII": "приВет ÉtéÀ",
    "numbers": "1234567 12 3.1415",
    "numbers in words": "ab1234cd  5678",
    "other numbers": "x ½²٣٤٥٦",
    "signs": "a+=b; $c `d` (e)|~f",
    "signs and breaks": "a.\n\n/b;\r\n//c",
    "breaks": "a \n\n b\r\n\tc\n",
    "spaces": "a       b\u00a0\u00a0c       ",
    "han": "猫が好き。a中文，b",
    "other scripts": "한국 ไทย，ㄅ",
    "marks": "हिन्दी q\u0301",
    "joiners": "a\u200cb 🦀\u200d🦀…“c”",
    "images": "<sentinel:7>IMGIMGABZ",
}
# No merge makes this word, so only a tokenizer that takes whole pieces finds it.
WHOLE = "zjz"
BOS = "<s>"
SEPARATOR = "<|separator|>"

O200K = ["gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2", "inkling2", "granite-embed-multi-97m"]
TEKKEN = ["tekken", "pixtral", "tekken-num3"]
AYA = ["tiny_aya", "cohere2moe"]
UNCUT = ["gemma4", "granite-embed-multi-311m", "sarvam-moe"]
# Where llama.cpp only approximates the model's own tokenizer, which hipc follows. These cases are left out.
APPROXIMATED = {
    # Its regular expressions know no letter's case beyond ASCII, and for some names none at all.
    "case": [*AYA, "kimi-k2", "youtu", "flint"],
    "case beyond ASCII": [*O200K, *TEKKEN, *AYA, "kimi-k2", "youtu", "flint"],
    # Its own splitters for these take other characters for digits or letters, and other places for a number's ends.
    "numbers in words": [*AYA, "afmoe"],
    "other numbers": [*AYA, "superbpe"],
    "marks": ["kimi-k2"],
    # It cuts at line breaks where the model cuts nowhere.
    "signs and breaks": UNCUT,
    "breaks": UNCUT,
}
# hipc guesses GPT-2's rule for this name, and warns.
GUESSED = "default"


def byte_alphabet() -> list[str]:
    """How a byte-level vocabulary spells each byte: as itself if that is visible, or else from U+0100 on."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]


def spellings() -> list[str]:
    """Each text as a vocabulary of bytes spells it, and as one of characters does."""
    alphabet = byte_alphabet()
    as_bytes = ["".join(alphabet[byte] for byte in text.encode()) for text in TEXTS.values()]
    return as_bytes + [text.replace(" ", "\u2581") for text in TEXTS.values()]


def write_vocabulary(path: Path, pre: str, tokens: list[str], merges: list[str]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in (BOS, SEPARATOR) else 1 for token in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index(BOS))
    writer.add_eos_token_id(tokens.index(SEPARATOR))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def observe(tool: str, pre: str, tokens: list[str], merges: list[str]) -> dict[str, object]:
    """What llama.cpp does under one name. Each text's pieces are given as their lengths in the vocabulary's spelling."""
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = Path(folder) / "vocabulary.gguf"
        write_vocabulary(vocabulary, pre, tokens, merges)
        prompt = SEPARATOR.join(["", WHOLE, *TEXTS.values()])
        command = [tool, "-m", str(vocabulary), "--stdin", "--ids", "--no-escape", "--log-disable"]
        output = subprocess.run(command, input=prompt.encode(), capture_output=True, check=True).stdout
    parts: list[list[str]] = [[]]
    for token in (tokens[index] for index in json.loads(output)):
        if token == SEPARATOR:
            parts.append([])
        else:
            parts[-1].append(token)
    opening, whole, *texts = parts
    lengths = [
        None if pre in APPROXIMATED.get(topic, []) else [len(piece) for piece in pieces] for topic, pieces in zip(TEXTS, texts, strict=True)
    ]
    return {"bos": opening == [BOS], "whole_pieces": whole == [WHOLE], "lengths": lengths}


def compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def main() -> None:
    spelled = spellings()
    parts = sorted({text[start:end] for text in spelled for end in range(len(text) + 1) for start in range(end)})
    merges = [f"{part[:cut]} {part[cut:]}" for part in parts for cut in range(1, len(part))]
    tokens = [BOS, SEPARATOR, *sorted({*parts, *WHOLE, WHOLE})]

    kinds = json.loads((HERE.parent / "src/kinds.json").read_text(encoding="utf-8"))
    names = [name for row in kinds["gguf"] for name in row.get("pre", []) if name != GUESSED]
    names_by_result: dict[str, list[str]] = {}
    for name in names:
        names_by_result.setdefault(compact(observe(sys.argv[1], name, tokens, merges)), []).append(name)

    groups = ",\n".join(compact({"names": group, **json.loads(result)}) for result, group in names_by_result.items())
    lines = [f'"texts": {compact(list(TEXTS.values()))}', f'"spelled": {compact(spelled)}', f'"whole": {compact(WHOLE)}']
    body = ",\n".join([*lines, f'"groups": [\n{groups}\n]'])
    (HERE / "fixtures/splits.json").write_text(f"{{\n{body}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
