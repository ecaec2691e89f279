"""The report's list of what compiled kernels take: registers, shared memory and spills. It needs NVRTC, and no GPU."""

import itertools
import json
from collections.abc import Sequence
from functools import partial

from .models import Row
from .runner import Failed, Runner

ROW_COUNTS = [1 << power for power in range(12)]
# A tape gives logits for this many of its rows, or for all.
LOGIT_BUCKETS = (1, 16, 128)


def resources(runner: Runner, row: Row, kv: str, target: str, count: int, logit_rows: int) -> str:
    tape = ["tape", *row.model(), "--kv", kv, "--target", target, "--rows", count, "--logit-rows", logit_rows]
    # A model's tapes share most of their kernels.
    found = json.loads(runner.run(runner.args.hipc, *tape, "--compile", "--cached", "--json"))
    most = {key: max(kernel[key] for kernel in found["kernels"]) for key in ("registers", "shared_bytes", "spilled_bytes")}
    text = f"{found['launches']} launches; at most {most['registers']} registers, {most['shared_bytes']} bytes shared, {most['spilled_bytes']} spilled"
    spills = [f"`{kernel['kernel']}` spills {kernel['spilled_bytes']} bytes" for kernel in found["kernels"] if kernel["spilled_bytes"]]
    if spills:
        raise Failed("\n".join([text, *spills, "Spills depend on the compiler. The kernels are held to none with NVRTC 13.0."]))
    return text


def compile_tapes(runner: Runner, rows: list[Row], targets: Sequence[str], counts: Sequence[int]) -> None:
    runner.write("\n## Compiled kernels\n")
    models = [(row, kv) for row in rows for kv in row.kv_formats]
    for count, (row, kv), target in itertools.product(counts, models, targets):
        for logit_rows in sorted({min(bucket, count) for bucket in (*LOGIT_BUCKETS, count)}):
            name = f"{row}, {kv} cache, {target}, rows: {count}, with logits: {logit_rows}"
            runner.step(name, partial(resources, runner, row, kv, target, count, logit_rows))
