"""The report's timings and profiles. A missed target is marked in the report, and is not a failure."""

import json
import tempfile
import time
from dataclasses import dataclass
from functools import partial

from .models import Row
from .runner import Failed, Json, Runner, block

SAMPLING = ("--temp", 1, "--top-k", 64, "--top-p", 0.95)
# A decode step just past the cliff may take this many times as long as one just before it.
MOST_CLIFF_RATIO = 1.15
# The share of the memory's bandwidth at which attention should read a deep cache.
LEAST_ATTENTION_SHARE = 0.7


@dataclass(frozen=True)
class Sizes:
    """The counts of tokens and of sequences that are timed."""

    prompt: int = 4096
    generate: int = 128
    depth: int = 512
    deep: int = 32768
    longest: int = 40000
    turn: int = 32
    # The most sequences that a tape for few rows serves, and one more.
    cliff: tuple[int, int] = (16, 17)
    more_sequences: tuple[int, ...] = (32, 64)


REHEARSAL = Sizes(prompt=4, generate=2, depth=2, deep=4, longest=4, turn=2, cliff=(2, 3), more_sequences=())


def sizes_of(runner: Runner) -> Sizes:
    return REHEARSAL if runner.args.rehearse else Sizes()


def bench(runner: Runner, row: Row, *more: object) -> Json:
    sizes = sizes_of(runner)
    return runner.json("bench", *row.model(), "--generate", sizes.generate, "--depth", sizes.depth, *more)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def against_target(rate: float, target: int, device: str) -> str:
    """Another card is not held to an H100's target."""
    text = f"the target on an H100 is {target:,}"
    if "H100" in device:
        text += f": {verdict(rate >= target)}"
    return text


def speed(runner: Runner, row: Row) -> str:
    found = bench(runner, row, "--prompt", sizes_of(runner).prompt, "--verify", 8)
    device = found["device"]
    decode_rate = found["decode_tok_s"]
    prefill_rate = found["prefill_tok_s"]
    share = f"{found['bandwidth_share']:.0%} of {found['bandwidth_bytes_s'] / 1e12:.2f} TB/s" if found["bandwidth_share"] else device
    decoding = f"decode {decode_rate:,.0f} tok/s ({share})"
    prefilling = f"prefill {prefill_rate:,.0f} tok/s"
    if row.on_h100:
        decoding += f", {against_target(decode_rate, row.on_h100.decode, device)}"
        prefilling += f", {against_target(prefill_rate, row.on_h100.prefill, device)}"
    return f"{decoding}; {prefilling}; 8 rows cost {found['verify_cost']:.2f} times one"


def decode(runner: Runner, row: Row, *more: object) -> float:
    return float(bench(runner, row, "--prompt", 0, "--repeat", 1, *more)["decode_tok_s"])


def batching(runner: Runner, row: Row, step_seconds: dict[int, float], count: int) -> str:
    """`step_seconds` has the time of a decode step for each count so far. Its ratio to the last count's shows a cliff."""
    rate = decode(runner, row, "--sequences", count)
    seconds = count / rate
    text = f"{rate:.0f} tok/s, {1e3 * seconds:.2f} ms a batch"
    if step_seconds:
        fewer = max(step_seconds)
        ratio = seconds / step_seconds[fewer]
        text += f", {ratio:.2f} times a batch of {fewer}"
        if (fewer, count) == sizes_of(runner).cliff:
            text += f", and the limit is {MOST_CLIFF_RATIO}: {verdict(ratio <= MOST_CLIFF_RATIO)}"
    step_seconds[count] = seconds
    return text


def sampling(runner: Runner, row: Row) -> str:
    greedy = decode(runner, row)
    sampled = decode(runner, row, *SAMPLING)
    return f"{sampled:.0f} tok/s, against {greedy:.0f} greedy"


def deep_turn(runner: Runner, row: Row) -> str:
    sizes = sizes_of(runner)
    found = runner.json("bench", *row.model(), "--prompt", sizes.turn, "--prompt-depth", sizes.deep, "--generate", 0, "--repeat", 1)
    return f"{1e3 * sizes.turn / found['prefill_tok_s']:.1f} ms"


def cache_bytes_s(launches: list[Json]) -> float:
    """Only `attend` reads the cache, but attention is not done until `merge` has joined its parts."""
    read = sum(launch["bytes"] for launch in launches if launch["kernel"] == "attend")
    seconds = sum(launch["seconds"] for launch in launches if launch["kernel"] in ("attend", "merge"))
    if not read:
        raise Failed("the profile has no `attend` launch that reads the cache")
    return float(read / seconds)


def deep_attention(runner: Runner, row: Row) -> str:
    """A layer with a window reads little at any depth, so the share is also given without those."""
    found = runner.json("profile", *row.model(), "--depth", sizes_of(runner).deep)
    launches = found["launches"]
    bandwidth = found["bandwidth_bytes_s"]
    share = cache_bytes_s(launches) / bandwidth
    text = f"{share:.0%} of bandwidth, and the target is {LEAST_ATTENTION_SHARE:.0%}: {verdict(share >= LEAST_ATTENTION_SHARE)}"
    windowed_layers = {launch["layer"] for launch in launches if launch["kernel"] == "attend" and "window" in launch["name"]}
    if windowed_layers:
        others = [launch for launch in launches if launch["layer"] not in windowed_layers]
        text += f"; {cache_bytes_s(others) / bandwidth:.0%} in the layers with no window"
    return text


def long_prompt(runner: Runner, row: Row) -> str:
    found = runner.json("bench", *row.model(), "--prompt", sizes_of(runner).longest, "--generate", 0, "--repeat", 1)
    return f"{found['prefill_tok_s']:.0f} tok/s"


def starting(runner: Runner, row: Row) -> str:
    """Random weights are made where a file would be read, so the load is given apart."""
    prompt = min(32, sizes_of(runner).prompt)
    kept = runner.environment
    times = []
    with tempfile.TemporaryDirectory() as empty:
        runner.environment = {**kept, "XDG_CACHE_HOME": empty}
        try:
            for _ in range(2):
                started = time.monotonic()
                found = runner.json("bench", *row.model(), "--prompt", prompt, "--generate", 1, "--repeat", 1)
                times.append(time.monotonic() - started)
        finally:
            runner.environment = kept
    return f"{times[1]:.1f} s with warm caches, {found['load_s']:.1f} s of it loading; compiling from cold adds {times[0] - times[1]:.1f} s"


def profile(runner: Runner, row: Row) -> str:
    return block(runner.hipc("profile", *row.model(), "--depth", sizes_of(runner).depth, "--top", 8, *SAMPLING))


def peer(runner: Runner) -> str:
    sizes = sizes_of(runner)
    gguf = runner.args.gguf
    ours = runner.json("bench", "auto", gguf, "--prompt", sizes.prompt, "--generate", sizes.generate, "--depth", sizes.depth)
    tests = (["-p", sizes.prompt, "-n", 0], ["-p", 0, "-n", sizes.generate, "-d", sizes.depth])
    prefill, decode = (json.loads(runner.run(runner.args.llama_bench, "-m", gguf, "-o", "json", *test))[0]["avg_ts"] for test in tests)
    return f"decode {ours['decode_tok_s']:.0f} against {decode:.0f} tok/s, prefill {ours['prefill_tok_s']:.0f} against {prefill:.0f} tok/s"


def measure(runner: Runner, rows: list[Row]) -> None:
    sizes = sizes_of(runner)
    dense = rows[min(2, len(rows) - 1)]
    runner.write(f"\n## Speed\n\nRandom weights; `--prompt {sizes.prompt} --generate {sizes.generate} --depth {sizes.depth}`.\n")
    for row in rows:
        runner.step(str(row), partial(speed, runner, row))
    step_seconds: dict[int, float] = {}
    for count in (1, *sizes.cliff, *sizes.more_sequences):
        runner.step(f"{count} sequence(s) of {dense}", partial(batching, runner, dense, step_seconds, count))
    runner.step(f"`{' '.join(map(str, SAMPLING))}` on {rows[0]}", partial(sampling, runner, rows[0]))
    runner.step(f"a turn of {sizes.turn} tokens at depth {sizes.deep} of {rows[0]}", partial(deep_turn, runner, rows[0]))
    runner.step(f"attention at depth {sizes.deep} of {rows[0]}", partial(deep_attention, runner, rows[0]))
    runner.step(f"a prompt of {sizes.longest} tokens on {rows[0]}", partial(long_prompt, runner, rows[0]))
    runner.step(f"first tokens of {dense}", partial(starting, runner, dense))
    if runner.args.llama_bench:
        runner.step(f"{runner.args.gguf.name} against llama.cpp", partial(peer, runner))


def profiles(runner: Runner, rows: list[Row]) -> None:
    runner.write("\n## Profiles of one decode batch\n")
    for row in rows:
        runner.step(str(row), partial(profile, runner, row))
