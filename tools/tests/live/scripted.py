"""A checkpoint that says what it is told to, with a family's chat template and markers.

It is a GPT-2 whose table of positions points at the wanted tokens. Its attention is random and weak, so that its
log-probabilities still depend on the whole prompt. Every byte is a token, and so is every marker.
"""

import json
import re

import jinja2.sandbox
import numpy as np
from safetensors.numpy import save_file

WIDTH, CONTEXT = 288, 4096


class Family:
    def __init__(self, template, special, visible, stops):
        self.template, self.special, self.stops = template, special, stops
        self.markers = special + visible

    def render(self, messages, **variables):
        """As transformers renders it."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        return environment.from_string(self.template).render(messages=messages, bos_token=self.special[0], **variables)

    def encode(self, text):
        """A NUL gives no token, so a test can keep a marker as text by putting one inside it."""
        parts = re.split(f"({'|'.join(map(re.escape, self.markers))})", text)
        ids = [[256 + self.markers.index(part)] if part in self.markers else part.encode() for part in parts]
        return [token for part in ids for token in part if token]

    def write(self, folder, prompt="", script="", later=()):
        """After as many tokens as `prompt` has, the model says `script`, and then stops as soon as it may.

        `later` has more pairs of a prompt and a script, for later turns.
        """
        folder.mkdir()
        stops = [self.encode(stop)[0] for stop in self.stops]
        sizes = {"vocab_size": WIDTH, "n_embd": WIDTH, "n_positions": CONTEXT, "n_layer": 1, "n_head": 3, "n_inner": 32}
        files = {
            "config.json": {"model_type": "gpt2", "eos_token_id": stops} | sizes,
            "generation_config.json": {"eos_token_id": stops, "do_sample": False},
            "tokenizer_config.json": {"bos_token": self.special[0], "chat_template": self.template},
            "tokenizer.json": self.tokenizer(),
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        wanted = np.full(CONTEXT, stops[0])
        for before, said in [(prompt, script), *later]:
            start = len(self.encode(before)) - 1
            tokens = self.encode(said)
            wanted[start : start + len(tokens)] = tokens
        save_file(weights(wanted), folder / "model.safetensors")
        return folder

    def tokenizer(self):
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added = [{"id": 256 + at, "content": text, "special": text in self.special} | flags for at, text in enumerate(self.markers)]
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
        return {"version": "1.0", "added_tokens": added, "model": model, "decoder": decoder}


def weights(wanted):
    random, one = np.random.default_rng(0), np.eye(WIDTH)
    tensors = {"wte.weight": one, "wpe.weight": 4 * one[wanted] + random.normal(0, 0.02, (CONTEXT, WIDTH))}
    for norm in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        tensors |= {f"{norm}.weight": np.ones(WIDTH), f"{norm}.bias": np.zeros(WIDTH)}
    shapes = {"attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH), "mlp.c_fc": (WIDTH, 32), "mlp.c_proj": (32, WIDTH)}
    for name, shape in shapes.items():
        tensors |= {f"h.0.{name}.weight": random.normal(0, 0.02, shape), f"h.0.{name}.bias": np.zeros(shape[1])}
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
