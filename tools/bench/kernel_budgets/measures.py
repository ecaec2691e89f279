"""The budgets: what each one counts, in which cases, and against which limits."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .budget import Budget, Figure, Measure, at_least, at_most
from .machine_code import MMA_MULTIPLICATIONS, WARP_SIZE, Instruction, Loop, warp_bytes
from .tapes import MODELS, Kernel, Tape, Tapes, rows_in_words


class Multiprocessor(NamedTuple):
    """What the blocks on one multiprocessor share."""

    threads: int
    shared_bytes: int
    registers: int = 65536


MULTIPROCESSOR_OF = {
    "sm_89": Multiprocessor(threads=1536, shared_bytes=100 << 10),
    "sm_90": Multiprocessor(threads=2048, shared_bytes=228 << 10),
    "sm_120": Multiprocessor(threads=1536, shared_bytes=100 << 10),
}
H100_MULTIPROCESSORS = 132
# With its share of a block's scale.
FOUR_BIT_WEIGHT_BYTES = 4.5 / 8
WIDE_LOAD_BYTES = 16

BUDGETS: dict[str, Budget] = {}


def budget(counted: str, reason: str) -> Callable[[Measure], Measure]:
    """Adds a measure to BUDGETS, under its function's name."""

    def add(measure: Measure) -> Measure:
        name = measure.__name__.replace("_", "-")
        BUDGETS[name] = Budget(name, counted, reason, measure)
        return measure

    return add


def over_main_loops(kernels: list[Kernel], multiplies: Callable[[Instruction], object], measure: Callable[[Loop], float]) -> list[float]:
    """Measures each main loop of the kernels. It gives nothing if any kernel has no such loop."""
    values: list[float] = []
    for kernel in kernels:
        loops = kernel.code.main_loops(multiplies)
        if not loops:
            return []
        values.extend(map(measure, loops))
    return values


# Attention.


def fewest_attention_blocks(tapes: Tapes, rows: int, is_windowed: bool) -> tuple[int, str]:
    """The blocks of the narrowest such launch, and the model that has it.

    A launch for a prompt's last row alone is left out. It is the one-row tape's own, and is held to that tape's limit.
    """
    found = []
    for model in MODELS:
        for launch in tapes(model, rows).launches:
            if launch.kind == "attend" and launch.is_windowed == is_windowed and launch.has_all_rows:
                found.append((launch.blocks, model))
    return min(found)


@budget(
    counted="Blocks in an attention launch, in the worst of the five models",
    reason="FlashInfer splits keys to fill the GPU, here 90% of 132; a short window has only 16 blocks' worth for 16 rows.",
)
def attention_blocks(tapes: Tapes) -> Iterator[Figure]:
    filled = math.ceil(0.9 * H100_MULTIPROCESSORS)
    for is_windowed in (False, True):
        reach = "window" if is_windowed else "full"
        for rows in (1, 16, 32, 128):
            blocks, model = fewest_attention_blocks(tapes, rows, is_windowed)
            limit = min(filled, 16 * math.ceil(rows / 16)) if is_windowed else filled
            yield at_least(limit, f"{reach}: {tapes(model, rows)}", [blocks])


def loads_per_wait(loop: Loop) -> float:
    """Walks the loop twice and counts the second time, so that a load for the next turn is credited."""
    awaited: set[int] = set()
    is_copying = False
    waits = 0
    for is_counted in (False, True):
        for instruction in loop:
            waits_for_load = not awaited.isdisjoint(instruction.registers)
            waits_for_copy = is_copying and instruction.name == "DEPBAR"
            if waits_for_load or waits_for_copy:
                waits += is_counted
                awaited.clear()
                is_copying = False
            if instruction.is_async_copy:
                is_copying = True
            elif instruction.loaded_bytes >= 8:  # A narrower load is a page's number or a scale.
                first = instruction.registers[0]
                awaited.update(range(first, first + instruction.loaded_bytes // 4))
    wide_loads = warp_bytes(loop) / WARP_SIZE / WIDE_LOAD_BYTES
    return wide_loads / max(waits, 1)


@budget(
    counted="16-byte loads that a thread of attention's main loop issues before it waits for one",
    reason="Each wait is a round trip to memory; FlashInfer asks for a whole tile of keys before it waits.",
)
def attention_loads(tapes: Tapes) -> Iterator[Figure]:
    for tape in (tapes("12B", 1), tapes("27B", 1, "sm_89"), tapes("27B", 1, "sm_120"), tapes("26B-A4B", 2048)):
        values = over_main_loops(tape.in_layers("attend"), lambda it: it.is_tensor, loads_per_wait)
        yield at_least(4, tape, values)


# Products with 4-bit weights.


class Product(NamedTuple):
    """A tape's kernels of one kind, and the rows that one pass over their weights should serve."""

    tape: Tape
    kind: str
    rows_per_pass: int

    def __str__(self) -> str:
        return f"{self.kind}: {self.tape}"

    def over_main_loops(self, measure: Callable[[Loop], float]) -> list[float]:
        return over_main_loops(self.tape.in_layers(self.kind), lambda it: it.tensor_units, measure)

    @property
    def most_bytes_per_mma(self) -> float:
        """Marlin's tile of 128 channels loads each bf16 activation once and each weight once. A quarter more is allowed."""
        activation_bytes = 2 / 128
        weight_bytes = FOUR_BIT_WEIGHT_BYTES / self.rows_per_pass
        return 1.25 * MMA_MULTIPLICATIONS * (activation_bytes + weight_bytes)


def batched_products(tapes: Tapes) -> list[Product]:
    """An expert sees a sixteenth of the rows."""
    return [
        Product(tapes("12B", 32), "matmul", rows_per_pass=32),
        Product(tapes("12B", 128), "matmul", rows_per_pass=64),
        Product(tapes("26B-A4B", 32), "experts", rows_per_pass=8),
        Product(tapes("26B-A4B", 128), "experts", rows_per_pass=8),
        Product(tapes("26B-A4B", 2048), "experts", rows_per_pass=64),
    ]


def mma_count(loop: Loop) -> float:
    return sum(instruction.tensor_units for instruction in loop)


def mma_per_load(loop: Loop) -> float:
    loads = sum(instruction.loaded_bytes > 0 for instruction in loop)
    return mma_count(loop) / loads


@budget(
    counted="Tensor-core instructions for each global load, in 4-bit products (a dense prefill goes through cuBLAS)",
    reason="Marlin loads a tile of 128 channels 16 bytes at a time; this allows 25% more loads.",
)
def product_loads(tapes: Tapes) -> Iterator[Figure]:
    for product in batched_products(tapes):
        limit = WARP_SIZE * WIDE_LOAD_BYTES / product.most_bytes_per_mma
        yield at_least(round(limit, 1), product, product.over_main_loops(mma_per_load))


def bytes_per_mma(loop: Loop) -> float:
    return warp_bytes(loop) / mma_count(loop)


@budget(
    counted="Global bytes, activations and weights together, for each m16n8k16 in 4-bit products",
    reason="Marlin and mmq share an activation among 128 channels and a weight among up to 64 rows; this allows 25% more.",
)
def product_bytes(tapes: Tapes) -> Iterator[Figure]:
    for product in batched_products(tapes):
        yield at_most(round(product.most_bytes_per_mma), product, product.over_main_loops(bytes_per_mma))


def instructions_per_weight_byte(loop: Loop) -> float:
    # Each bounds the weight bytes from above: loads may be activations, and products may be a bias's.
    loaded = warp_bytes(loop)
    multiplied = FOUR_BIT_WEIGHT_BYTES * sum(instruction.most_weights for instruction in loop)
    return len(loop) / min(loaded, multiplied)


@budget(
    counted="Warp instructions for each weight byte in the one-row 4-bit matmul's inner loop",
    reason="An H100 issues 0.28 for each byte that its memory delivers; at half of that, memory sets the pace.",
)
def decode_instructions(tapes: Tapes) -> Iterator[Figure]:
    for tape in (tapes("12B", 1), tapes("27B", 1, "sm_120")):
        values = over_main_loops(tape.in_layers("matmul"), lambda it: it.most_weights, instructions_per_weight_byte)
        yield at_most(0.14, tape, values)


# Registers and shared memory.


def resident_blocks(kernel: Kernel, target: str) -> int:
    """A warp's registers come in units of 256, and the driver keeps 1 KiB of shared memory for each block."""
    room = MULTIPROCESSOR_OF[target]
    registers = math.ceil(kernel.registers / 8) * 8 * kernel.threads
    shared_bytes = kernel.shared_bytes + 1024
    return min(room.threads // kernel.threads, room.registers // registers, room.shared_bytes // shared_bytes)


@budget(
    counted="Blocks that fit on a multiprocessor, in decode's matmul, expert and attention kernels",
    reason="With one, nothing streams while a block reduces, and the next launch cannot start early; mmvq keeps several.",
)
def occupancy(tapes: Tapes) -> Iterator[Figure]:
    for tape in tapes.compiled():
        if tape.rows == 1:
            kernels = tape.of_kind("matmul", "experts", "attend")
            yield at_least(2, tape, [resident_blocks(kernel, tape.target) for kernel in kernels])


@budget(
    counted="Spilled bytes in any kernel",
    reason="A tuned kernel picks a tile that fits its registers.",
)
def spills(tapes: Tapes) -> Iterator[Figure]:
    for rows in sorted({tape.rows for tape in tapes.compiled()}):
        alike = [tape for tape in tapes.compiled() if tape.rows == rows]
        kernels = [(kernel, tape) for tape in alike for kernel in tape.kernels]
        worst, tape = max(kernels, key=lambda pair: pair[0].spilled_bytes)
        case = f"{worst.kind}: {tape}" if worst.spilled_bytes else rows_in_words(rows)
        yield at_most(0, case, [worst.spilled_bytes])


# Sampling, and the delta rule.


def swap_count(kernel: Kernel) -> int:
    return sum(".CAS" in instruction.opcode for instruction in kernel.code.instructions)


@budget(
    counted="Compare-and-swap atomics in a decode step's kernels",
    reason="They are how an atomic that the hardware lacks is emulated, and threads that collide spin; FlashInfer scans.",
)
def compare_and_swap(tapes: Tapes) -> Iterator[Figure]:
    for tape in (tapes("12B", 1), tapes("35B-A3B", 1)):
        count, kind = max((swap_count(kernel), kernel.kind) for kernel in tape.kernels)
        case = f"{kind}: {tape}" if count else tape
        yield at_most(0, case, [count])


@budget(
    counted="Blocks in the sampler's widest launch",
    reason="One block would pass over 1 MB of logits while the rest of the GPU waits; 16 make that negligible.",
)
def sampler_blocks(tapes: Tapes) -> Iterator[Figure]:
    tape = tapes("12B", 1)
    blocks = [launch.blocks for launch in tape.launches if launch.kind.startswith("sample")]
    widest = [max(blocks)] if blocks else []
    yield at_least(16, tape, widest)


@budget(
    counted="Tensor-core instructions in the delta rule's prefill",
    reason="The chunked form is matrix products, and flash-linear-attention runs them on tensor cores.",
)
def delta_tensor_cores(tapes: Tapes) -> Iterator[Figure]:
    tape = tapes("35B-A3B", 2048)
    count = 0
    for kernel in tape.kernels:
        if kernel.kind.startswith("delta"):
            count += sum(instruction.is_tensor for instruction in kernel.code.instructions)
    yield at_least(1, tape, [count])


# Launches, and their overlap.


@budget(
    counted="Launches for each decoded token",
    reason="A layer needs 4 products and 3 to mix; per-layer inputs add 2, a router and its experts 3; the ends take 8.",
)
def launches(tapes: Tapes) -> Iterator[Figure]:
    for name, model in MODELS.items():
        tape = tapes(name, 1)
        layers = {launch.layer for launch in tape.launches if launch.layer is not None}
        limit = model.launches_per_layer * len(layers) + 8
        yield at_most(limit, tape, [len(tape.launches)])


ACCESSES_AND_EXIT = ("LDG", "LD", "STG", "ST", "ATOMG", "ATOM", "RED", "REDG", "EXIT")


def accesses_before_wait(kernel: Kernel) -> int:
    """A kernel with weights may make any asynchronous copy here: only the stand-in knows the addresses."""
    instructions = kernel.code.instructions

    def always_waits(at: int) -> bool:
        """ACQBULK is what `griddepcontrol.wait` compiles to."""
        return instructions[at].name == "ACQBULK" and not instructions[at].guarded

    early = [instructions[at] for at in kernel.code.reached_before(always_waits)]
    count = sum(instruction.name in ACCESSES_AND_EXIT for instruction in early)
    if kernel.kind not in ("matmul", "experts"):
        count += sum(instruction.is_async_copy for instruction in early)
    return count


@budget(
    counted="Global accesses and exits that a path reaches before the dependent-launch wait, copies of weights aside",
    reason="Until the wait, the previous launch may still be writing; an exit without it lets the next one run too soon.",
)
def early_accesses(tapes: Tapes) -> Iterator[Figure]:
    for tape in (tapes("12B", 1), tapes("35B-A3B", 1), tapes("27B", 1, "sm_120"), tapes("26B-A4B", 2048)):
        yield at_most(0, tape, map(accesses_before_wait, tape.kernels))
