#!/usr/bin/env python3
"""Writes tiny multimodal checkpoints, their GGUF files, and what transformers makes of chats with images in them.

llama.cpp's source tree and its gguf-py must be on PYTHONPATH.
"""

import argparse
import copy
import json
import logging
import random
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import conversion
import gguf
import torch
import transformers as hf
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from writer import seed

Json = dict[str, Any]

# Width and height. Qwen's processor shrinks the first, rounds both sides of the second from a tie, and enlarges the third.
IMAGES = {"wide.png": (150, 84), "tall.png": (44, 100), "small.png": (27, 21)}
# The images in each of the user's turns.
CHATS = {"one image": [["wide.png"]], "two images": [["tall.png", "small.png"]], "a later turn": [["small.png"], ["wide.png"]]}
WORDS = ["what", "is", "the", "red", "blue", "ring", "box", "line", "on", "in", "left", "top", "of", "how", "big"]
REPLY, ROWS = 8, 4
# The least gap between the best two logits of a greedy choice.
MARGIN = 0.3
# The least relative change that a mistake must make in the logits of some chat.
EFFECT = 0.1
WIDTH = 32


@dataclass
class Case:
    config: Json
    processor: Any
    # The name of the pre-tokenizer in GGUF, for a byte-level vocabulary.
    pre: str | None = None
    # From the prefixes of the model's tensors to those that are published.
    prefixes: dict[str, str] = field(default_factory=dict)
    # Whether the image processor has a file of its own, as it had before transformers 5.
    is_split: bool = False
    # If an mmproj cannot give the processor's settings: `--image-tokens`, and the settings that then differ.
    in_gguf: tuple[int, Json] | None = None
    # Changes to the model's inputs, each of which must show in the logits.
    mistakes: dict[str, Callable[[Json], Json]] = field(default_factory=dict)


def template(start: str, turn: str, image: str, end: str) -> str:
    """`turn` opens a message, and has ROLE for its role."""
    return (
        start + "{% for message in messages %}" + turn.replace("ROLE", "{{ message.role }}")
        + "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        + "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}" + end
        + "{% endfor %}{% if add_generation_prompt %}" + turn.replace("ROLE", "assistant") + "{% endif %}"
    ).replace("\n", "{{ '\\n' }}")


def vocabulary(singles: list[str], space: str, newline: str) -> Json:
    """Two newlines merge, so it shows if the texts around an image are tokenized apart."""
    merges = [(newline, newline), ("e", "r"), ("i", "n"), (space, "t"), ("h", "e")]
    return {"vocab": {token: index for index, token in enumerate([*singles, *map("".join, merges)])}, "merges": merges}


def byte_tokenizer(kind: Any, special: list[str], **names: Any) -> Any:
    tokenizer = kind(**vocabulary([*special, *sorted(ByteLevel.alphabet())], "Ġ", "Ċ"), **names)
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def gemma_tokenizer(**names: str) -> Any:
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *names.values()]
    singles = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"\n▁abcdefghijklmnopqrstuvwxyz.?"]
    tokenizer = hf.GemmaTokenizer(**vocabulary(singles, "▁", "\n"), extra_special_tokens=names)
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def decoder(model_type: str, tokenizer: Any, **keys: Any) -> Json:
    return {
        "model_type": model_type, "vocab_size": len(tokenizer), "hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "rms_norm_eps": 1e-6, "max_position_embeddings": 1024,
        "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, **keys,
    }


def tower(model_type: str, width: int, **keys: Any) -> Json:
    """With a `width` of 48, neither the heads nor the MLP are a multiple of 32 wide, as in the larger published towers."""
    return {"model_type": model_type, "hidden_size": width, "intermediate_size": 80 if width == 48 else 64, "patch_size": 4, **keys}


def outer(model_type: str, name: str, text: Json, vision: Json, **keys: Any) -> Json:
    return {
        "architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type, "dtype": "bfloat16", **keys,
        "text_config": text, "vision_config": vision,
    }


def one_way(inputs: Json) -> Json:
    return {name: value for name, value in inputs.items() if not name.endswith("token_type_ids")}


def plain_positions(inputs: Json) -> Json:
    return inputs | {"position_ids": torch.arange(inputs["input_ids"].shape[1]).expand(3, 1, -1)}


def smolvlm() -> Case:
    places = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    special = ["<|endoftext|>", "<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<image>", "<global-img>", *places]
    tokenizer = byte_tokenizer(hf.GPT2Tokenizer, special, pad_token=special[0], bos_token=special[1], eos_token=special[2])
    images = hf.SmolVLMImageProcessor(size={"longest_edge": 72}, max_image_size={"longest_edge": 24})
    chat = template("<|im_start|>", "ROLE:", "<image>", "<end_of_utterance>\n")
    processor = hf.SmolVLMProcessor(images, tokenizer, hf.SmolVLMVideoProcessor(), image_seq_len=4, chat_template=chat)
    text = decoder("llama", tokenizer, architectures=["VLlama3ForCausalLM"], rope_theta=1000.0)
    vision = tower("smolvlm_vision", 32, num_hidden_layers=2, num_attention_heads=2, image_size=24, layer_norm_eps=1e-6)
    keys = {"scale_factor": 3, "image_token_id": special.index("<image>"), "tie_word_embeddings": False}
    return Case(outer("smolvlm", "SmolVLM", text, vision, **keys), processor, pre="smollm")


def gemma3() -> Case:
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = gemma_tokenizer(sot_token="<start_of_turn>", eot_token="<end_of_turn>", **names)
    images = hf.Gemma3ImageProcessor(size={"height": 48, "width": 48}, image_seq_length=16)
    chat = template("{{ bos_token }}", "<start_of_turn>ROLE\n", "<start_of_image>", "<end_of_turn>\n")
    processor = hf.Gemma3Processor(images, tokenizer, chat_template=chat, image_seq_length=16)
    # In a GGUF file only every sixth layer can lack the window. Its mask shows only if a later layer's window reaches the image.
    text = decoder("gemma3_text", tokenizer, num_hidden_layers=7, sliding_window=44, query_pre_attn_scalar=32, rope_theta=1000.0)
    vision = tower("siglip_vision_model", 48, num_hidden_layers=2, num_attention_heads=2, image_size=48, vision_use_head=False)
    vision["patch_size"] = 6  # like 14, it gives a patch whose size is no multiple of 8
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    prefixes = {"model.language_model.": "language_model.model.", "model.vision_tower.": "vision_tower.vision_model.", "model.": ""}
    config = outer("gemma3", "Gemma3", text, vision, mm_tokens_per_image=16, **ids)
    return Case(config, processor, prefixes=prefixes, is_split=True, mistakes={"one-way attention": one_way})


def gemma4(is_edge: bool) -> Case:
    names = {
        "boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "video_token": "<|video|>",
        "boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>",
    }
    tokenizer = gemma_tokenizer(sot_token="<|turn>", eot_token="<turn|>", **names)
    images = hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    chat = template("{{ bos_token }}", "<|turn>ROLE\n", "<|image|>", "<turn|>\n")
    processor = hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor(), chat_template=chat)
    ropes = {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
    }
    text = decoder(
        "gemma4_text", tokenizer, num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=24,
        global_head_dim=64, rope_parameters=ropes, final_logit_softcapping=30.0, num_kv_shared_layers=2 if is_edge else 0,
        hidden_size_per_layer_input=8 if is_edge else 0, vocab_size_per_layer_input=len(tokenizer),
        use_bidirectional_attention=None if is_edge else "vision",
    )
    width = 32 if is_edge else 48
    vision = tower(
        "gemma4_vision", width, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, head_dim=width // 2,
        pooling_kernel_size=3, position_embedding_size=48, rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        use_clipped_linears=is_edge, standardize=not is_edge,
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    config = outer("gemma4", "Gemma4", text, vision, audio_config=None, tie_word_embeddings=True, **ids)
    return Case(config, processor, in_gguf=(70, {}), mistakes={} if is_edge else {"one-way attention": one_way})


def qwen35() -> Case:
    names = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>", "image": "<|image_pad|>", "video": "<|video_pad|>"}
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *names.values()]
    tokenizer = byte_tokenizer(hf.Qwen3_5Tokenizer, special, eos_token="<|im_end|>")

    def tokens(least: int, most: int) -> Json:
        return {"size": {"shortest_edge": least * 8 * 8, "longest_edge": most * 8 * 8}}

    images = hf.Qwen2VLImageProcessor(patch_size=4, image_mean=[0.4, 0.5, 0.6], image_std=[0.5, 0.3, 0.4], **tokens(12, 80))
    chat = template("", "<|im_start|>ROLE\n", "<|vision_start|><|image_pad|><|vision_end|>", "<|im_end|>\n")
    processor = hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=chat)
    # The sections are uneven, so the last frequencies do not follow the cycle of the first.
    rope = {"rope_type": "default", "rope_theta": 20.0, "partial_rotary_factor": 0.5, "mrope_interleaved": True, "mrope_section": [4, 3, 1]}
    text = decoder(
        "qwen3_5_text", tokenizer, num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2, full_attention_interval=2,
        rope_parameters=rope, linear_conv_kernel_dim=4, linear_num_key_heads=1, linear_num_value_heads=1, linear_key_head_dim=32,
        linear_value_head_dim=32, tie_word_embeddings=True,
    )
    vision = tower(
        "qwen3_5", 32, depth=2, num_heads=2, spatial_merge_size=2, temporal_patch_size=2, num_position_embeddings=49,
        out_hidden_size=WIDTH, hidden_act="gelu_pytorch_tanh", deepstack_visual_indexes=[],
    )
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    config = outer("qwen3_5", "Qwen3_5", text, vision, tie_word_embeddings=True, **ids)
    return Case(config, processor, pre="qwen35", in_gguf=(100, tokens(64, 100)), mistakes={"plain RoPE": plain_positions})


CASES = {"smolvlm": smolvlm, "gemma3": gemma3, "gemma4": lambda: gemma4(False), "gemma4-e": lambda: gemma4(True), "qwen35": qwen35}


def draw(file: Path, width: int, height: int) -> None:
    """Shapes over a gradient, so that no two patches are alike."""
    chance = random.Random(file.name)
    image = Image.new("RGB", (width, height))
    image.putdata([(255 * x // width, 255 * y // height, (7 * x + 11 * y) % 256) for y in range(height) for x in range(width)])
    pen = ImageDraw.Draw(image)
    for shape in [pen.rectangle, pen.ellipse, pen.line] * 8:
        x, y = chance.randrange(width), chance.randrange(height)
        reach = [chance.randint(1, side // 5) for side in (width, height)]
        shape([x - reach[0], y - reach[1], x + reach[0], y + reach[1]], fill=tuple(chance.choices(range(256), k=3)))
    image.save(file, optimize=True)


def random_values(name: str, fresh: torch.Tensor, model_type: str) -> torch.Tensor:
    """Values that matter to the logits. A fresh norm shows whether its weight is a gain, or is added to 1."""
    noise = torch.randn(fresh.shape)
    if name.endswith(("_min", "_max")):
        return (1.5 + 0.5 * torch.rand(())) * (1 if name.endswith("_max") else -1)
    if name.endswith(("bias", "A_log")):
        return noise * (3 if name.endswith("std_bias") else 0.2)
    if fresh.ndim == 1:
        gain = (1 + 0.2 * noise).clamp(0.5, 1.9)
        if re.search(r"(language|text)_model\.norm", name):
            gain *= torch.randn(fresh.shape).sign()  # or a tied head would repeat its input for ever
        if "q_norm" in name:
            gain *= 0.35 if model_type == "gemma4" else 2  # Gemma 4 does not scale its scores
        return gain - 1 if "norm" in name and not fresh.any() else gain
    if re.search(r"position_embedding|pos_embed", name):
        return 0.5 * noise
    if re.search(r"embed_tokens|lm_head", name):
        return noise * fresh.shape[-1] ** -0.5 * (1.5 if model_type.startswith("gemma") else 3)
    return noise * fresh[0].numel() ** -0.5 * (2 if "q_proj" in name else 1)


def write_checkpoint(folder: Path, case: Case) -> None:
    model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.for_model(**copy.deepcopy(case.config)))
    tokenizer = case.processor.tokenizer
    is_plain = torch.tensor([re.fullmatch(r"[ -;=-~]+", tokenizer.decode([token])) is not None for token in range(len(tokenizer))])
    tensors = {}
    for name, fresh in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        values = random_values(name, fresh, case.config["model_type"])
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            values[~is_plain] *= 0.4  # so that replies are printable
        old = next((prefix for prefix in case.prefixes if name.startswith(prefix)), "")
        tensors[case.prefixes.get(old, "") + name.removeprefix(old)] = values.bfloat16()
    case.processor.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", case.config, indent=2)
    write_json(folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_text()))
    if case.is_split:
        settings = json.loads((folder / "processor_config.json").read_text())
        write_json(folder / "preprocessor_config.json", settings.pop("image_processor"), indent=2)
        write_json(folder / "processor_config.json", settings, indent=2)


def write_json(file: Path, value: Json, indent: int | None = None) -> None:
    file.write_text(json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def convert(folder: Path, out: Path, case: Case) -> None:
    for kind, name in ((conversion.ModelType.TEXT, "model.gguf"), (conversion.ModelType.MMPROJ, "mmproj-model.gguf")):
        architecture = conversion.get_model_architecture(conversion.ModelBase.load_hparams(folder, False), kind)
        converter = conversion.get_model_class(architecture, mmproj=kind == conversion.ModelType.MMPROJ)
        converter.no_mtp = True
        writer = converter(folder, gguf.LlamaFileType.MOSTLY_BF16, out / name, eager=True, model_name="tiny")
        writer.get_vocab_base_pre = lambda _: case.pre  # the converter knows only published vocabularies
        if name == "model.gguf" and case.config["model_type"] == "gemma3":
            writer.set_vocab = writer._set_vocab_llama_hf  # in place of SentencePiece's file
            writer.gguf_writer.add_add_space_prefix(False)
        writer.write()


def rounded(values: torch.Tensor) -> list[Any]:
    return [rounded(row) for row in values] if values.ndim > 1 else [float(f"{value:.6g}") for value in values.tolist()]


class Model:
    """A checkpoint as transformers loads it, in f32. Its images are in the folder above it."""

    def __init__(self, folder: Path, settings: Json) -> None:
        self.images, self.settings = folder.parent, settings
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.model, report = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        if report["missing_keys"] or report["unexpected_keys"]:
            raise RuntimeError(f"{folder} does not fit its model: {report}")
        self.decoder = self.model.get_decoder()

    def inputs(self, messages: list[Json]) -> Json:
        messages = copy.deepcopy(messages)
        for part in (part for message in messages for part in message["content"] if "file" in part):
            part["path"] = str(self.images / part.pop("file"))
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self.processor.apply_chat_template(messages, processor_kwargs=copy.deepcopy(self.settings), **options)
        return {name: value for name, value in inputs.items() if name not in ("attention_mask", "num_soft_tokens_per_image")}

    def logits(self, inputs: Json, at_images: Callable[[torch.Tensor], torch.Tensor] = lambda rows: rows) -> torch.Tensor:
        """The last position's logits. `at_images` may change the rows that stand for images."""
        is_image = inputs["input_ids"] == self.model.config.image_token_id

        def change(_module: Any, _args: Any, named: Json) -> None:
            named["inputs_embeds"][is_image] = at_images(named["inputs_embeds"][is_image])

        with self.decoder.register_forward_pre_hook(change, with_kwargs=True):
            return self.model(**inputs, use_cache=False).logits[0, -1]

    def rows(self, file: str) -> torch.Tensor:
        """An image's rows, in the units of the embedding table: without the scale that Gemma puts on that."""
        seen: list[torch.Tensor] = []
        self.logits(self.inputs(conversation([[file]], random.Random(0))), lambda rows: seen.append(rows) or rows)
        return seen[0] / getattr(self.decoder.embed_tokens, "embed_scale", 1)

    def answer(self, messages: list[Json]) -> Json | None:
        """The greedy reply, if it is varied, has no special token and is decided by clear margins."""
        inputs = self.inputs(messages)
        chat = {"messages": messages, "prompt_tokens": inputs["input_ids"].shape[1]}
        reply, logprobs = [], []
        for _ in range(REPLY):
            logits = self.logits(inputs)
            chat.setdefault("logits", rounded(logits))
            (best, second), (token, _) = logits.topk(2)
            if best - second < MARGIN or token.item() in self.processor.tokenizer.added_tokens_decoder:
                return None
            reply.append(token.item())
            logprobs.append(logits.log_softmax(0)[token])
            for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
                inputs[name] = torch.cat([inputs[name], token.view(1, 1) * (name == "input_ids")], 1)
        return chat | {"reply": reply, "logprobs": rounded(torch.stack(logprobs))} if len(set(reply)) >= REPLY // 2 else None


def conversation(turns: list[list[str]], chance: random.Random) -> list[Json]:
    messages = []
    for files in turns:
        question = {"type": "text", "text": " ".join(chance.sample(WORDS, 3)) + "?"}
        messages.append({"role": "user", "content": [*({"type": "image", "file": file} for file in files), question]})
        messages.append({"role": "assistant", "content": [{"type": "text", "text": "a red box."}]})
    return messages[:-1]


def check_mistakes(model: Model, case: Case, chats: list[Json]) -> None:
    effects: dict[str, list[float]] = {}
    for chat in chats:
        inputs, right = model.inputs(chat["messages"]), torch.tensor(chat["logits"])
        wrong = {name: model.logits(mistake(inputs)) for name, mistake in case.mistakes.items()}
        wrong["rows out of order"] = model.logits(inputs, lambda rows: rows.flip(0))
        for name, logits in wrong.items():
            effects.setdefault(name, []).append(round(((logits - right).norm() / right.norm()).item(), 3))
    print(" ", effects, flush=True)
    if min(map(max, effects.values())) < EFFECT:
        raise RuntimeError("a mistake would hardly show")


@torch.no_grad()
def golden(folder: Path, case: Case, settings: Json) -> Json:
    model, chats = Model(folder, settings), []
    for name, turns in CHATS.items():
        chance = random.Random(name)
        chat = next(filter(None, (model.answer(conversation(turns, chance)) for _ in range(500))), None)
        if chat is None:
            raise RuntimeError(f"no question gives a clear reply in `{name}`")
        chats.append({"name": name} | chat)
    check_mistakes(model, case, chats)
    return {"chats": chats, "rows": {file: rounded(model.rows(file)[:ROWS]) for file in IMAGES}}


def write_case(folder: Path, case: Case) -> None:
    print(folder.name, flush=True)
    converted = folder.with_name(f"{folder.name}-gguf")
    for fresh in (folder, converted):
        shutil.rmtree(fresh, ignore_errors=True)
        fresh.mkdir()
    seed(folder.name)
    write_checkpoint(folder, case)
    convert(folder, converted, case)
    expected = golden(folder, case, {})
    write_json(folder / "golden.json", expected)
    if case.in_gguf:
        image_tokens, settings = case.in_gguf
        write_json(converted / "golden.json", {"image_tokens": image_tokens} | (golden(folder, case, settings) if settings else expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder that gets the images, and two folders for each case")
    parser.add_argument("cases", nargs="*", default=list(CASES), help="the cases to write, if not all")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    hf.logging.disable_progress_bar()
    options.out.mkdir(exist_ok=True)
    for name, size in IMAGES.items():
        draw(options.out / name, *size)
    for name in options.cases:
        write_case(options.out / name, CASES[name]())


if __name__ == "__main__":
    main()
