"""The kernels fit themselves to the card, and a prefill that calls cuBLAS is captured."""

from machine import LLAMA, PROMPT


def logits(machine, **switches):
    out = machine.home / "logits.safetensors"
    machine.hipc("logits", "auto", LLAMA, "--tokens", PROMPT, "--rows", 1, "--out", out, **switches).succeeds()
    return out.read_bytes()


def test_another_card_gets_other_kernels_with_the_same_bits_and_the_same_hash(machine):
    usual = logits(machine)
    kernels = set(machine.kept.glob("*.cu"))
    # The file has the tape's hash too.
    assert logits(machine, multiprocessors=2) == usual
    assert set(machine.kept.glob("*.cu")) > kernels


def test_a_prefill_that_comes_again_replays_its_cublas_calls(machine):
    def bench(*flags):
        return machine.hipc("bench", "auto", LLAMA, "--prompt", 130, "--generate", 0, "--repeat", 1, *flags, execute=0).succeeds()

    captured, direct = bench(), bench("--no-graph")
    assert captured.count("gemms") == direct.count("gemms") == 2 * captured.count("replayed") > 0
    assert direct.count("replayed") == 0
