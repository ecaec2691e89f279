"""Faults that are planted in the kernels' PTX, or in the driver, never reach a reply."""

import json
import re
import shutil

import numpy as np
import pytest
from machine import FIXTURES, LLAMA, PROMPT
from safetensors.numpy import save_file

LONG_PROMPT = ",".join(str(token % 100) for token in range(260))
# What each kernel's source has, and no other's.
MARKS = {
    "rows": "if (block_x() < rows) row_program",
    "matmul": "ROUTED = 0",
    "experts": "ROUTED = 1",
    "attend": "attend<Spec>",
    "merge": "merge<Spec>",
    "tiled": "Tiled<Spec>",
    "choose": "ChooseKeys<Spec>",
    "conv": "DEVICE void conv(",
    "delta": "Recurrence<Spec>",
    "chunks": "RecurrenceChunks<Spec>",
    "sample": "Sampler<",
    "expand": "expand<Spec>",
    "group": "  group<",
}
# The kernels that only a prompt has, and those that a tape knows by another's name.
PROMPTS = {"expand": LONG_PROMPT, "group": "5,9,7", "tiled": ",".join("5" * 17), "chunks": ",".join("5" * 17)}
NAMES = {"tiled": "matmul", "chunks": "delta"}


def replacing(old, new):
    return lambda ptx: re.sub(old, new, ptx)


SUBTRACT = replacing(r"\badd\.rn\.f32", "sub.rn.f32")
FUSED_TO_PRODUCT = replacing(r"fma\.rn\.f32\s+([^,]+,[^,]+,[^,]+),[^;]+;", r"mul.rn.f32 \1;")
SWAP_HALVES = replacing(r"(cvt\.rn\.bf16x2\.f32 [^,]+), ([^,]+), ([^;]+);", r"\1, \3, \2;")
STORE_ONES = replacing(r"(st\.global\.[ubf]32\s+\[[^]]+\]), [^;]+;", r"\1, 1;")


def wait_last(ptx):
    """The kernel reads its inputs before the launch above has written them, unless launches run in strict order."""
    return ptx.replace("griddepcontrol.wait;", "").replace("ret;", "griddepcontrol.wait; ret;")


def test_a_sound_gpu_is_checked_once(machine, right_tokens):
    unchecked, first, second = machine.reply("--no-self-check"), machine.reply(), machine.reply()
    for outcome in (unchecked, first, second):
        assert outcome.json()["tokens"] == right_tokens and not outcome.warnings
    assert first.count("launches") > second.count("launches") == unchecked.count("launches") > 0
    assert first.count("replays") > second.count("replays") > 0
    assert first.count("overlapped") > second.count("overlapped") > 0


def test_another_gpu_driver_or_build_is_checked_anew(machine):
    first = machine.reply().count("launches")
    assert machine.reply(multiprocessors=108).count("launches") == first
    assert machine.reply(driver=13010).count("launches") == first
    machine.binary = shutil.copy(machine.binary, machine.home / "another")
    assert machine.reply().count("launches") == first
    assert machine.reply().count("launches") < first


def test_a_wrong_kernel_sends_the_default_device_to_the_cpu(machine, right_tokens):
    machine.plant(MARKS["attend"], SWAP_HALVES)
    assert machine.reply("--no-self-check").json()["tokens"] != right_tokens
    first, second = machine.reply(), machine.reply()
    for outcome in (first, second):
        assert outcome.warns("running on the CPU", "`attend` kernel", "is wrong").json()["tokens"] == right_tokens
    assert first.count("launches") > second.count("launches") == 0
    machine.reply("--device", "cuda").fails("`attend` kernel", "is wrong", str(machine.home / "hipc" / "self-check"))


def test_instruments_run_the_wrong_kernel_and_find_it(machine):
    machine.plant(MARKS["attend"], SWAP_HALVES)
    machine.reply().warns("`attend` kernel")
    found = machine.hipc("diff", "auto", LLAMA, "--tokens", PROMPT, "--rows", 1)
    assert found.code == 1 and "attend" in found.out and not found.warnings, found


@pytest.mark.parametrize(
    ("kernel", "edit", "model", "flags"),
    [
        ("rows", SUBTRACT, "llama", []),
        ("matmul", SUBTRACT, "llama", []),
        ("tiled", SWAP_HALVES, "llama", []),
        ("merge", FUSED_TO_PRODUCT, "llama", []),
        ("sample", replacing(r"\bdiv\.rn\.f32", "mul.rn.f32"), "llama", []),
        ("experts", FUSED_TO_PRODUCT, "qwen3-moe", ["--quantize", "q4_0"]),
        ("expand", SWAP_HALVES, "qwen3-moe", ["--quantize", "q4_0", "--context", 300]),
        ("group", STORE_ONES, "qwen3-moe", ["--quantize", "q4_0"]),
        ("conv", SUBTRACT, "qwen4", []),
        ("delta", FUSED_TO_PRODUCT, "qwen4", []),
        ("chunks", SWAP_HALVES, "qwen4", []),
        ("choose", SUBTRACT, "qwen4", []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_any_kind_of_kernel_is_named(machine, compiled, kernel, edit, model, flags):
    reply = {"model": FIXTURES / model, "prompt": PROMPTS.get(kernel, "5")}
    # Compiled where later tests find it too.
    compiled.reply("--no-self-check", *flags, execute=0, **reply).succeeds()
    shutil.copytree(compiled.home, machine.home, dirs_exist_ok=True)
    machine.plant(MARKS[kernel], edit)
    machine.reply("--device", "cuda", *flags, **reply).fails(f"`{NAMES.get(kernel, kernel)}` kernel", "is wrong")


def test_a_fault_that_shows_only_in_a_short_context_is_found(machine):
    # The merge ends early for a first row that has a single partial.
    skip = "{ .reg .b64 t; .reg .b32 c; .reg .pred p; ld.param.u64 t, [run_param_0+8]; ld.global.u32 c, [t+4]; setp.eq.u32 p, c, 1; @p ret; }"
    machine.plant(MARKS["merge"], replacing("griddepcontrol.wait;", rf"\g<0> {skip}"))
    machine.reply("--device", "cuda", prompt="5").fails("`merge` kernel", "is wrong")


def without_store(pattern):
    def edit(ptx):
        stores = list(re.finditer(pattern, ptx))
        if not stores:
            return ptx
        store = stores[0]
        return ptx[: store.start()] + ptx[store.end() :]

    return edit


def store_further_too(ptx):
    """Each float also lands 1 KiB later."""
    return re.sub(r"st\.global\.f32\s+\[(%\w+)\], (%\w+);", r"\g<0> st.global.f32 [\1+1024], \2;", ptx)


@pytest.mark.parametrize(
    ("kernel", "edit", "finding"),
    [
        ("sample", without_store(r"st\.global\.u32[^;]+;"), "does not post its tokens"),
        ("sample", replacing(r"(?s)(ld\.volatile.*?)st\.global\.u32[^;]+;", r"\1"), "counters at zero"),
        ("matmul", store_further_too, "writes outside its buffers"),
    ],
    ids=["mailbox", "counters", "overrun"],
)
def test_a_fault_beside_a_right_result_is_found(machine, kernel, edit, finding):
    machine.plant(MARKS[kernel], edit)
    machine.reply("--device", "cuda").fails(f"`{kernel}` kernel", finding)


def test_a_kernel_that_is_wrong_only_when_overlapped_runs_in_strict_order(machine, right_tokens):
    machine.plant(MARKS["attend"], wait_last)
    unchecked = machine.reply("--no-self-check", early_reads=1)
    assert "not finite" in unchecked.errors or unchecked.json()["tokens"] != right_tokens
    for _ in range(2):
        outcome = machine.reply("--device", "cuda", early_reads=1).warns("overlapped launches go wrong")
        assert outcome.json()["tokens"] == right_tokens
    assert outcome.count("overlapped") == 0 and outcome.count("replays") > 0
    # This has another kernel for attention, and shares the others.
    assert not machine.reply("--kv", "q8", prompt="5", early_reads=1).succeeds().warnings


def test_a_graph_that_was_never_made_gets_no_verdict(machine, right_tokens):
    assert machine.reply(graph_fault=1, graph_node_kb=10**8).warns("no memory for another graph").json()["tokens"] == right_tokens
    assert machine.reply(graph_fault=1).warns("captured graphs go wrong").json()["tokens"] == right_tokens


def test_a_way_of_launching_that_crashes_twice_is_given_up(machine):
    def crash():
        return machine.reply(prompt="5", overlap_crashes=1)

    for _ in range(2):
        crash().warns("running on the CPU", "with captured graphs and overlapped launches", "illegal memory access")
    assert crash().warns("overlapped launches go wrong").count("replays") > 0


def test_a_driver_whose_graphs_are_wrong_gets_none(machine, right_tokens):
    for _ in range(2):
        outcome = machine.reply(graph_fault=1).warns("captured graphs go wrong")
        assert outcome.json()["tokens"] == right_tokens
    assert outcome.count("graphs") == 0 and outcome.count("overlapped") > 0


def test_a_gpu_that_faults_is_not_held_against_the_next_run(machine, right_tokens):
    outcome = machine.reply(fault_after=2).warns("running on the CPU", "kernel", "illegal memory access")
    assert outcome.json()["tokens"] == right_tokens
    assert not machine.reply().succeeds().warnings


def test_a_real_cards_rounding_passes(machine):
    def logits(**switches):
        out = machine.home / "logits.safetensors"
        machine.hipc("logits", "auto", LLAMA, "--tokens", PROMPT, "--rows", 1, "--out", out, **switches).succeeds()
        return out.read_bytes()

    assert logits(coarse=1) != logits()
    assert not machine.reply("--device", "cuda", coarse=1).succeeds().warnings


def test_its_cost_does_not_grow_with_the_layers(machine, tmp_path):
    shapes = {"input_layernorm": [64], "post_attention_layernorm": [64], "mlp.down_proj": [64, 96]}
    shapes |= {f"self_attn.{name}_proj": [rows, 64] for name, rows in {"q": 64, "k": 32, "v": 32, "o": 64}.items()}
    shapes |= {f"mlp.{name}_proj": [96, 64] for name in ("gate", "up")}

    def launches_of_the_check(layers):
        model = tmp_path / str(layers)
        model.mkdir()
        config = json.loads((LLAMA / "config.json").read_text()) | {"num_hidden_layers": layers, "tie_word_embeddings": True}
        (model / "config.json").write_text(json.dumps(config))
        names = {f"model.layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in shapes.items()}
        names |= {"model.embed_tokens.weight": [config["vocab_size"], 64], "model.norm.weight": [64]}
        random = np.random.default_rng(0)
        tensors = {name: random.normal(0, 0.1, shape).astype(np.float16) for name, shape in names.items()}
        save_file(tensors, model / "model.safetensors")
        shutil.rmtree(machine.home / "hipc" / "self-check", ignore_errors=True)
        first, second = (machine.reply(model=model, prompt="5").succeeds().count("launches") for _ in range(2))
        return first - second

    assert launches_of_the_check(3) == launches_of_the_check(12) > 0
