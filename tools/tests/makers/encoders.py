#!/usr/bin/env python3
"""Writes the cases of the text encoders: tiny random checkpoints, what sentence-transformers computes with them, and GGUF files.

llama.cpp's source tree and its gguf-py must be on PYTHONPATH.
"""

import argparse
import fnmatch
import json
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import conversion
import gguf
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

Json = dict[str, Any]

QUERY = "When does the ferry leave?"
TEXTS = [
    "Tide",
    "The ferry leaves at 7, and the last one is back by 11.",
    (
        "The keeper of the light wrote down the wind and the weather every morning, and then he walked along the wall to count the "
        "boats that had come in during the night. There were never more than nine."
    ),
    "A café by the harbour sells bread, tea and naïve paintings of the sea!",
    "When the water is low, the children cross the sand to the island and look for crabs under the stones.",
]
WIDTH = 32
POSITIONS = 160
QWEN_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BERT_TOKENS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}


# Each tokenizer may leave SentencePiece's model in the folder that it is given, for llama.cpp's converter.


def word_pieces(_: Path) -> Any:
    text = normalizers.BertNormalizer().normalize_str(" ".join([QUERY, *TEXTS]))
    words = Counter(word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text))
    letters = sorted(set("".join(words)))
    common = [word for word, _ in words.most_common(40)]
    tokens = [*BERT_TOKENS.values(), *letters, *(f"##{part}" for part in [*letters, "er", "ing", "nd", "ea"]), *common]
    return transformers.BertTokenizer(vocab={token: number for number, token in enumerate(dict.fromkeys(tokens))})


def train_pieces(file: Path, **options: Any) -> None:
    with file.open("wb") as writer:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([QUERY, *TEXTS]), model_writer=writer, character_coverage=1.0, num_threads=1, minloglevel=2, **options
        )


def unigram(folder: Path) -> Any:
    # NFKC's whole table would be larger than the model.
    rules = folder / "rules.tsv"
    rules.write_text("9\t20\nA\t20\nA0\t20\nFB01\t66 69\n")
    train_pieces(folder / "sentencepiece.bpe.model", model_type="unigram", vocab_size=90, normalization_rule_tsv=str(rules))
    return transformers.XLMRobertaTokenizer.from_pretrained(folder)


def gemma_pieces(folder: Path) -> Any:
    train_pieces(
        folder / "tokenizer.model", model_type="bpe", vocab_size=360, byte_fallback=True, normalization_rule_name="identity",
        add_dummy_prefix=False, remove_extra_whitespaces=False, pad_id=0, eos_id=1, bos_id=2, unk_id=3,
        eos_piece="<eos>", bos_piece="<bos>", control_symbols=["<mask>"],
    )
    return transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True, add_eos_token=True)


def byte_pairs(words: Any, first: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = words, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=315, initial_alphabet=alphabet, special_tokens=first, show_progress=False)
    tokenizer.train_from_iterator([QUERY, *TEXTS], trainer)
    return tokenizer


def roberta_pairs(_: Path) -> Any:
    tokenizer = byte_pairs(pre_tokenizers.ByteLevel(add_prefix_space=False), ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    model = json.loads(tokenizer.to_str())["model"]
    return transformers.RobertaTokenizer(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])


def modernbert_pairs(_: Path) -> Any:
    tokenizer = byte_pairs(pre_tokenizers.ByteLevel(add_prefix_space=False), [])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(list(BERT_TOKENS.values()))
    marks = [(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", marks)
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, model_input_names=["input_ids", "attention_mask"], **BERT_TOKENS)


def qwen_pairs(_: Path) -> Any:
    words = [pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    tokenizer = byte_pairs(pre_tokenizers.Sequence(words), [])
    tokenizer.normalizer = normalizers.NFC()
    end = "<|endoftext|>"
    tokenizer.add_special_tokens([end, "<|im_start|>", "<|im_end|>"])
    template = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, tokenizer.token_to_id(end))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), template])
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer, model_input_names=["input_ids", "attention_mask"], eos_token="<|im_end|>", pad_token=end
    )


@dataclass
class Case:
    model: str  # transformers' class
    tokenizer: Callable[[Path], Any]
    config: Json = field(default_factory=dict)
    pooling: str | None = None  # a reranker has none
    dense: list[Json] = field(default_factory=list)
    normalize: bool = True
    options: Json = field(default_factory=dict)  # for SentenceTransformer or CrossEncoder
    dtype: torch.dtype = torch.bfloat16
    # Changes that turn the saved folder into one of the kind that older releases wrote.
    aged_by: list[Callable[[Path], None]] = field(default_factory=list)
    # The GGUF file's `tokenizer.ggml.pre`, which the converter tells by a hash of the real vocabulary. Without it there is no file.
    gguf_words: str | None = None


def read(file: Path) -> Any:
    return json.loads(file.read_text())


def write(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


def older_modules(folder: Path) -> None:
    """The modules' configs as most published checkpoints have them."""
    modules = read(folder / "modules.json")
    for module in modules:
        kind, file = module["type"].rpartition(".")[2], folder / module["path"] / "config.json"
        module["type"] = f"sentence_transformers.models.{kind}"
        if kind == "Pooling":
            config = read(file)
            flags = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "mean_sqrt_len_tokens": None, "lasttoken": "lasttoken"}
            modes = {f"pooling_mode_{flag}": mode == config["pooling_mode"] for flag, mode in flags.items()}
            write(file, {"word_embedding_dimension": config["embedding_dimension"]} | modes)
        elif kind == "Dense":
            write(file, {key: value for key, value in read(file).items() if not key.startswith("module_")})
        elif kind == "Normalize":
            shutil.rmtree(file.parent)
    write(folder / "modules.json", modules)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 128, "do_lower_case": False})
    file = folder / "config_sentence_transformers.json"
    write(file, {key: value for key, value in read(file).items() if key != "model_type"})


def no_modules(folder: Path) -> None:
    """A reranker as transformers alone saves it. Its config names the activation, unless that is the usual sigmoid."""
    activation = read(folder / "config_sentence_transformers.json")["activation_fn"]
    config = {key: value for key, value in read(folder / "config.json").items() if key != "sentence_transformers"}
    write(folder / "config.json", config | ({} if activation.endswith("Sigmoid") else {"sbert_ce_default_activation_function": activation}))
    for name in ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"):
        (folder / name).unlink()


def first_bert_names(folder: Path) -> None:
    file = folder / "model.safetensors"
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(tensors | {"bert.embeddings.position_ids": torch.arange(POSITIONS)[None]}, file, {"format": "pt"})


def older_rope(full: str, sliding: str) -> Callable[[Path], None]:
    """Gives the two RoPE bases under these keys, and leaves the kinds of layer to the config's period."""

    def change(folder: Path) -> None:
        config = read(folder / "config.json")
        tables = config.pop("rope_parameters")
        del config["layer_types"]
        bases = {full: tables["full_attention"]["rope_theta"], sliding: tables["sliding_attention"]["rope_theta"]}
        write(folder / "config.json", config | bases)

    return change


def bases(full: float, sliding: float) -> Json:
    kinds = {"full_attention": full, "sliding_attention": sliding}
    return {"rope_parameters": {kind: {"rope_type": "default", "rope_theta": base} for kind, base in kinds.items()}}


ROBERTA = {"max_position_embeddings": POSITIONS + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
MODERNBERT = {"num_hidden_layers": 3, "local_attention": 12}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
PLAIN = {"bias": False, "activation_function": None}

CASES = {
    "bert": Case("BertModel", word_pieces, pooling="mean", dtype=torch.float32, aged_by=[older_modules], gguf_words="bert-bge"),
    "bert-reranker": Case(
        "BertForSequenceClassification", word_pieces, options={"activation_fn": torch.nn.Identity()}, aged_by=[no_modules, first_bert_names]
    ),
    "xlm-roberta": Case("XLMRobertaModel", unigram, ROBERTA, pooling="cls", gguf_words="default"),
    "xlm-roberta-reranker": Case("XLMRobertaForSequenceClassification", unigram, ROBERTA, aged_by=[no_modules], gguf_words="default"),
    "roberta-max": Case(
        "RobertaModel", roberta_pairs, ROBERTA | {"hidden_act": "relu"}, pooling="max", dense=[{"out_features": 24}], normalize=False
    ),
    "modernbert": Case(
        "ModernBertModel", modernbert_pairs, MODERNBERT | bases(2000.0, 50.0), pooling="mean",
        aged_by=[older_modules, older_rope("global_rope_theta", "local_rope_theta")], gguf_words="modern-bert",
    ),
    "modernbert-reranker": Case(
        "ModernBertForSequenceClassification", modernbert_pairs,
        MODERNBERT | bases(500.0, 20.0) | {"global_attn_every_n_layers": 2, "classifier_pooling": "mean"}, gguf_words="modern-bert",
    ),
    # A GGUF file gives full attention to every sixth layer, whatever the config says.
    "embeddinggemma": Case(
        "Gemma3TextModel", gemma_pieces,
        GROUPED | bases(2000.0, 50.0) | {
            "num_hidden_layers": 6, "intermediate_size": 32, "sliding_window": 12, "query_pre_attn_scalar": 16,
            "use_bidirectional_attention": True,
        },
        pooling="mean", dense=[PLAIN | {"out_features": 64}, PLAIN | {"out_features": WIDTH}],
        options={"prompts": {"query": "task: search | query: ", "document": "text: "}},
        aged_by=[older_modules, older_rope("rope_theta", "rope_local_base_freq")], gguf_words="default",
    ),
    "qwen3-embedding": Case(
        "Qwen3Model", qwen_pairs, GROUPED | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}, pooling="lasttoken",
        options={"prompts": {"query": "Find the passage\nQuery:", "document": ""}, "default_prompt_name": "query"}, gguf_words="qwen2",
    ),
}


@torch.no_grad()
def randomize(module: torch.nn.Module, norm_offset: float = 0) -> None:
    """Weights that make every step matter, and that BF16 holds exactly."""
    for name, weight in module.named_parameters():
        if name.endswith("bias"):
            weight.normal_(0, 0.1)
        elif weight.dim() == 1:
            weight.normal_(1 - norm_offset, 0.25)
        else:
            weight.normal_(0, 1.2 * weight.shape[1] ** -0.5)
        weight.copy_(weight.bfloat16())


def save(case: Case, scratch: Path, folder: Path) -> None:
    tokenizer = case.tokenizer(scratch)
    tokenizer.model_max_length = POSITIONS
    model_class = getattr(transformers, case.model)
    sizes = {
        "vocab_size": len(tokenizer), "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
        "max_position_embeddings": POSITIONS,
    }
    marks = [f"{mark}_token_id" for mark in ("pad", "bos", "eos", "cls", "sep")]
    ids = {key: getattr(tokenizer, key) for key in marks if hasattr(model_class.config_class, key)}
    labels = {} if case.pooling else {"num_labels": 1}
    model = model_class(model_class.config_class(**sizes | ids | labels | case.config))
    randomize(model, norm_offset=case.model.startswith("Gemma"))
    plain = scratch / "plain"
    model.save_pretrained(plain)
    tokenizer.save_pretrained(plain)

    if case.pooling:
        modules = [Transformer(str(plain)), Pooling(WIDTH, case.pooling)]
        for options in case.dense:
            modules.append(Dense(modules[-1].get_embedding_dimension(), **options))
            randomize(modules[-1])
        encoder = SentenceTransformer(modules=modules + [Normalize()] * case.normalize, device="cpu", **case.options)
    else:
        encoder = CrossEncoder(str(plain), device="cpu", **case.options)
    encoder.to(case.dtype).save(str(folder), create_model_card=False)
    file = folder / "tokenizer_config.json"
    write(file, {key: value for key, value in read(file).items() if str(scratch) not in str(value)})
    for change in case.aged_by:
        change(folder)


def shortest(values: Any) -> list[Any]:
    """Each f32 with no more digits than it needs."""
    return [shortest(value) if value.ndim else float(str(value)) for value in values]


def golden(case: Case, folder: Path) -> Json:
    """What sentence-transformers computes from the folder as it was left."""
    encoder = (SentenceTransformer if case.pooling else CrossEncoder)(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    encoder.float()
    prompt = encoder.prompts.get(encoder.default_prompt_name, "")
    inputs = [(prompt + text,) if case.pooling else (QUERY, text) for text in TEXTS]
    tokens = [encoder.tokenizer(*texts)["input_ids"] for texts in inputs]
    stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tokens == [stored.encode(*texts).ids for texts in inputs], "transformers does not follow tokenizer.json"
    assert 64 < max(map(len, tokens)) <= encoder.max_seq_length, [len(ids) for ids in tokens]

    if not case.pooling:
        return {"query": QUERY, "documents": TEXTS, "scores": shortest(encoder.predict(inputs)), "tokens": tokens}
    result = {"texts": TEXTS, "embeddings": shortest(encoder.encode(TEXTS)), "tokens": tokens}
    if prompt:
        return result | {"prompt": prompt}
    prompted = {name: shortest(encoder.encode(TEXTS, prompt_name=name)) for name in case.options.get("prompts", {})}
    return result | ({"prompted": prompted} if prompted else {})


def convert(case: Case, scratch: Path, folder: Path) -> None:
    source = shutil.copytree(folder, scratch / "source")
    for pieces in scratch.glob("*.model"):
        shutil.copy(pieces, source)
    writer = conversion.get_model_class(case.model)(
        source, gguf.LlamaFileType.MOSTLY_F16, folder.with_suffix(".gguf"), eager=True, model_name="tiny",
        sentence_transformers_dense_modules=True,
    )
    writer.get_vocab_base_pre = lambda _: case.gguf_words
    writer.write()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder of the encoders' cases")
    parser.add_argument("globs", nargs="*", default=["*"], help="the cases to write")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()

    for name, case in CASES.items():
        if not any(fnmatch.fnmatch(name, glob) for glob in arguments.globs):
            continue
        print(name)
        torch.manual_seed(zlib.crc32(name.encode()))
        folder = arguments.out / name
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            save(case, Path(scratch), folder)
            (folder / "golden.json").write_text(json.dumps(golden(case, folder)) + "\n")
            if case.gguf_words:
                convert(case, Path(scratch), folder)


if __name__ == "__main__":
    main()
