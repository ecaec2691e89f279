"""Runs llama.cpp on a GGUF file for its logits, for written.py. Needs llama-cpp-python."""

import multiprocessing
import os
import re
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

CONTEXT = 128
SECONDS = 120
COMPLAINT = re.compile(r"error|failed|GGML_ASSERT|what\(\)")


class NotLoaded(Exception):
    pass


def save_logits(file: Path, tokens: list[int], keys: dict[str, int], folder: Path) -> None:
    """The child process. It leaves llama.cpp's log in `folder`, and the logits if it gets that far."""
    os.environ["GGML_NO_BACKTRACE"] = "1"
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 2)
    llama_cpp.llama_backend_init()
    loading = llama_cpp.llama_model_default_params()
    loading.n_gpu_layers = 0
    loading.use_extra_bufts = False
    overrides = (llama_cpp.llama_model_kv_override * (len(keys) + 1))()  # an empty one ends the list
    for nth, (key, value) in enumerate(keys.items()):
        overrides[nth].tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT
        overrides[nth].key = key.encode()
        overrides[nth].value.val_i64 = value
    loading.kv_overrides = overrides
    model = llama_cpp.llama_model_load_from_file(bytes(file), loading)
    if not model:
        return

    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = CONTEXT
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama_cpp.llama_init_from_model(model, settings)
    if not context:
        return

    batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for position, token in enumerate(tokens):
        batch.token[position] = token
        batch.pos[position] = position
        batch.n_seq_id[position] = 1
        batch.seq_id[position][0] = 0
        batch.logits[position] = True
    if llama_cpp.llama_decode(context, batch) == 0:
        vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        np.save(folder / "logits.npy", np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), vocabulary)))


def logits(file: Path, tokens: np.ndarray, keys: dict[str, int] | None = None) -> np.ndarray:
    """A row for each token. `keys` are laid over the file's. llama.cpp aborts on some files, so it has a process of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        child = multiprocessing.get_context("fork").Process(target=save_logits, args=(file, tokens.tolist(), keys or {}, folder))
        child.start()
        child.join(SECONDS)
        child.kill()
        if (folder / "logits.npy").exists():
            return np.load(folder / "logits.npy")
        complaints = filter(COMPLAINT.search, (folder / "log").read_text(errors="replace").splitlines())
        complaint = next(complaints, f"it ends with the status {child.exitcode}")
        raise NotLoaded(re.sub(r"^(/\S*/|.*error loading model[ a-z]*: )", "", " ".join(complaint.split())))
