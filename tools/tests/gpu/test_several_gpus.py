"""A model on several GPUs: how it is dealt out, and that each fault ends in an error."""

import json
import re
import shutil
import urllib.error

import pytest
from machine import FIXTURES, LLAMA, Machine
from test_self_check import MARKS, SWAP_HALVES
from test_serving import serving

CUDA = ("--device", "cuda", "--no-self-check")
RANKS = (*CUDA, "--tensor-parallel", 2)
# The ranks make these when they have joined.
TRIAL_COLLECTIVES = 2
# It has enough layers for four cards.
HYBRID = FIXTURES / "qwen35"


@pytest.fixture(scope="module")
def with_ranks(compiled, tmp_path_factory):
    """A machine on which the ranks' kernels have been compiled too, so that a short timeout waits for nothing else."""
    home = tmp_path_factory.mktemp("ranks") / "home"
    shutil.copytree(compiled.home, home)
    machine = Machine(compiled.binary, home)
    machine.reply(*RANKS).succeeds()
    return machine


def traced(outcome, what):
    return int(re.search(rf"standin: \d+ devices.*?(\d+) {what}", outcome.succeeds().errors)[1])


def placement(machine, *flags, **switches):
    """The layers on each GPU, by its number. No kernel runs."""
    found = machine.hipc("bench", HYBRID, "--prompt", 1, "--generate", 0, "--repeat", 1, "--json", *flags, execute=0, **switches)
    return {int(gpu): int(layers) for layers, gpu in re.findall(r"(\d+) layers? on GPU (\d+)", found.json()["device"])}


def test_layers_on_two_cards_give_the_right_reply_from_graphs(machine, right_tokens):
    outcome = machine.reply("--device", "cuda", "--gpus", "2,0")
    assert outcome.json()["tokens"] == right_tokens and not outcome.warnings
    assert traced(outcome, "peer copies") > 0 and outcome.count("replays") >= 2 * len(right_tokens)


def test_cards_may_differ(machine, right_tokens):
    assert machine.reply(*CUDA, "--gpus", "0,1", sm="90,80", multiprocessors="132,108").json()["tokens"] == right_tokens


def test_layers_follow_the_free_memory(machine):
    layers = json.loads(machine.hipc("check", HYBRID, "--json").out)["layers"]
    even = placement(machine, "--gpus", "0,1")
    uneven = placement(machine, "--gpus", "0,1", free_mb="60000,20000")
    assert sum(even.values()) == sum(uneven.values()) == layers
    assert abs(even[0] - even[1]) <= 1 and uneven[0] >= 2 * uneven[1]
    assert 1 not in placement(machine, "--gpus", "all", free_mb="80000,100,80000")


def test_by_default_a_second_card_comes_before_the_cpu(machine, right_tokens):
    roomy = machine.reply("--no-self-check")
    assert roomy.count("contexts") == 1
    refusal = machine.reply(*CUDA, "--gpu-memory", 0, devices=1).errors
    sizes = re.search(r"\((\S+ \w+) of weights, (\S+ \w+) of cache, (\S+ \w+) of scratch", refusal).groups()
    weights, cache, scratch = (float(number) * {"kB": 1e3, "MB": 1e6}[unit] for number, unit in map(str.split, sizes))
    tight = ("--gpu-memory", (0.7 * weights + cache + scratch) / 1e9, "--no-self-check")
    outcome = machine.reply(*tight).warns("on GPU 0", "on GPU 1")
    assert outcome.json()["tokens"] == right_tokens and "host" not in outcome.warnings[0] and outcome.count("contexts") < 4
    machine.reply(*tight, devices=1).warns("on the host")


def test_a_first_card_that_cannot_be_used_is_passed_over(machine, right_tokens):
    assert machine.reply("--no-self-check", sm="75,90").warns("GPU 0 cannot be used", "sm_75").json()["tokens"] == right_tokens
    machine.reply("--gpus", "0,1", sm="75,90").fails("GPU 0", "sm_75")


def test_a_prompts_chunks_flow_through_the_cards_at_once(machine):
    def longest_chain(gpus):
        prefill = ("--prompt", 12 * 128, "--exact", "--context", 2048, "--generate", 0, "--repeat", 1)
        outcome = machine.hipc("bench", HYBRID, "--device", "cuda", "--gpus", gpus, *prefill, execute=0)
        return traced(outcome, "launches") / outcome.count("launches")

    assert longest_chain("0,1") < 0.65
    assert longest_chain("all") < 0.45


def test_a_card_that_fails_ends_a_run_by_layers(machine):
    for card in (0, 1):
        machine.reply(*CUDA, "--gpus", "0,1", fault_after=20, fault_device=card).fails(f"GPU {card}", "CUDA_ERROR_ILLEGAL_ADDRESS")


@pytest.mark.parametrize("card", [0, 1])
def test_a_card_that_fails_in_a_long_prompt_is_named(machine, card):
    prefill = ("--prompt", 12 * 128, "--exact", "--context", 2048, "--generate", 0, "--repeat", 1)
    outcome = machine.hipc("bench", HYBRID, "--device", "cuda", "--gpus", "0,1", *prefill, execute=0, fault_after=20, fault_device=card)
    outcome.fails(f"GPU {card}", "CUDA_ERROR_ILLEGAL_ADDRESS")


def test_the_self_check_tries_every_card(machine):
    cards = {"sm": "90,80"}
    machine.reply(*CUDA, "--gpus", "0,1", **cards).succeeds()
    machine.plant(MARKS["matmul"], lambda ptx: SWAP_HALVES(ptx) if "sm_80" in ptx else ptx)
    machine.reply("--device", "cuda", "--gpus", "0,1", **cards).fails("sm_80", "`matmul` kernel")


def test_ranks_give_the_right_reply_with_captured_collectives(with_ranks, right_tokens):
    outcome = with_ranks.reply("--device", "cuda", "--tensor-parallel", 2, "--gpus", "3,1")
    assert outcome.json()["tokens"] == right_tokens and not outcome.warnings
    assert traced(outcome, "collectives") - TRIAL_COLLECTIVES == traced(outcome, "replayed") > 0
    assert traced(with_ranks.reply(*RANKS, "--no-graph"), "replayed") == 0


def test_ranks_go_without_graphs_if_any_has_no_room_for_one(with_ranks, right_tokens):
    outcome = with_ranks.reply(*RANKS, graph_node_kb=100_000, free_mb="80000,3500")
    assert outcome.warns("no memory for another graph").json()["tokens"] == right_tokens


@pytest.mark.parametrize(
    ("switches", "parts"),
    [
        ({"devices": 1}, ["2 ranks need 2 GPUs", "only GPU 0"]),
        ({"sm": "90,80"}, ["cards of one kind", "sm_80"]),
        ({"multiprocessors": "132,114"}, ["cards of one kind", "114 multiprocessors"]),
        ({"free_mb": "80000,100"}, ["the model needs", "GPU 1 has"]),
        ({"nccl": 0}, ["NCCL was not found", "pip install nvidia-nccl-cu13"]),
        ({"nccl": 21205}, ["NCCL 2.12.5 is older"]),
        ({"nccl_init_error": 1}, ["ncclCommInitRank failed"]),
        ({"nccl_init_hangs": 1}, ["has not answered", "--collective-timeout"]),
        ({"nccl_stall_after": 0}, ["failed a trial exchange", "NCCL_P2P_DISABLE=1"]),
        ({"nccl_spoils_after": 0}, ["failed a trial exchange", "collectives gave [-1.0, -2.0, -3.0]", "NCCL_P2P_DISABLE=1"]),
        ({"nccl_refuses_after": 1, "nccl_stall_after": 0}, ["failed a trial exchange", "ncclAllReduce failed"]),
        ({"nccl_spoils_after": TRIAL_COLLECTIVES}, ["ranks 0 and 1 have sampled other tokens"]),
        ({"fault_after": 40, "fault_device": 1}, ["GPU 1", "CUDA_ERROR_ILLEGAL_ADDRESS"]),
        ({"nccl_error_after": 9}, ["a collective failed"]),
        ({"nccl_stall_after": 9}, ["a collective did not finish within 3s"]),
        ({"nccl_blocks_after": 9}, ["has not answered", "--collective-timeout"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_fault_of_ranks_is_an_error(with_ranks, switches, parts):
    """The default device does not fall back to the CPU here."""
    with_ranks.reply("--no-self-check", "--tensor-parallel", 2, "--collective-timeout", 3, **switches).fails(*parts)


def test_the_self_check_tries_the_ranks_kernels(machine):
    machine.reply(*RANKS).succeeds()
    machine.plant(MARKS["matmul"], SWAP_HALVES)
    machine.reply("--device", "cuda", "--tensor-parallel", 2).fails("self-check failed", "`matmul` kernel")


@pytest.mark.parametrize("flags", [("--gpus", "0,1"), ("--tensor-parallel", "2")])
def test_the_server_answers_as_on_one_card(with_ranks, model, flags):
    answers = []
    for own in ((), flags):
        with serving(with_ranks, model, *CUDA, *own) as (complete, _):
            answers.append([complete([5, 9, 7]), complete([5, 9, 7, 11])])
    assert answers[0] == answers[1]


def test_the_server_loads_the_model_again_after_its_ranks_stall(with_ranks, model):
    flags = (*CUDA, "--tensor-parallel", "2", "--collective-timeout", "3")
    with serving(with_ranks, model, *flags, nccl_stall_after=20) as (complete, log):
        first = complete([5, 9, 7])
        with pytest.raises(urllib.error.HTTPError) as refusal:
            for _ in range(20):
                complete([5, 9, 7])
        assert refusal.value.code == 500 and "did not finish" in refusal.value.read().decode()
        assert complete([5, 9, 7]) == first and "Loading" in log.read_text()


def test_a_batch_stops_where_its_ranks_stall_and_goes_on_from_there(with_ranks, model, tmp_path):
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    lines = [{"custom_id": str(nth), "url": "/v1/completions", "body": {"prompt": [5, 9, nth], "max_tokens": 2}} for nth in range(6)]
    requests.write_text("".join(json.dumps({"method": "POST", **line}) + "\n" for line in lines))
    command = ("batch", model, "--file", requests, "--out", results, "--parallel", 1, *RANKS, "--collective-timeout", 3)
    with_ranks.hipc(*command, nccl_stall_after=20).fails("did not finish", "run the command again")
    with_ranks.hipc(*command).succeeds()
    assert [json.loads(line)["response"]["status_code"] for line in results.read_text().splitlines()] == [200] * 6


def test_doctor_lists_every_gpu_and_nccl(machine):
    checks = machine.doctor(devices=2, sm="90,75")["checks"]
    assert checks["gpu"]["ok"] and not checks["gpu_1"]["ok"] and "2.28.3" in checks["nccl"]["text"]
    assert not {"gpu_1", "nccl"} & set(machine.doctor(devices=1)["checks"])


@pytest.mark.parametrize("flags", [("--gpus", "0,1"), ("--tensor-parallel", 2)])
def test_diff_and_profile_work(with_ranks, flags):
    for against in ("reference", "direct", "serial"):
        assert with_ranks.hipc("diff", LLAMA, "--device", "cuda", *flags, "-n", 8, "--against", against).succeeds().out.startswith("ok")
    kernels = {launch["kernel"] for launch in with_ranks.hipc("profile", LLAMA, "--device", "cuda", *flags, "--repeat", 1, "--json").json()["launches"]}
    assert ({"send"} if "--gpus" in flags else {"all_reduce", "all_gather"}) <= kernels


def test_a_gpu_that_is_absent_is_named(machine):
    machine.reply("--gpus", "0,4").fails("there is no GPU 4", "GPUs 0 to 3")
