"""Reads a kernel's machine code (SASS), as nvdisasm lists it: its instructions, its flow of control and its loops."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

WARP_SIZE = 32
# The multiplications of one m16n8k16, which is the unit for all tensor-core instructions.
MMA_MULTIPLICATIONS = 16 * 8 * 16

LABEL = re.compile(r"([.$\w]+):")
INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?P<guard>@!?\w+\s+)?(?P<opcode>[\w.]+)(?P<operands>.*);")


@dataclass
class Instruction:
    """One line of machine code, such as `@P0 LDG.E.128 R4, [R2]`. That one is guarded: it runs only where P0 holds."""

    guarded: bool
    opcode: str
    operands: str

    @property
    def name(self) -> str:
        """The opcode without its modifiers."""
        return self.opcode.split(".")[0]

    @property
    def is_async_copy(self) -> bool:
        return self.name in ("LDGSTS", "UBLKCP", "UTMALDG")

    @property
    def is_tensor(self) -> bool:
        return self.name.endswith("MMA")

    @property
    def loaded_bytes(self) -> int:
        """From global memory, for one thread. A guarded load counts in full."""
        if self.name not in ("LDG", "LD", "LDGSTS"):
            return 0
        bits = re.search(r"\.[US]?(8|16|64|128|256)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4

    @property
    def tensor_units(self) -> float:
        """Its multiplications, in units of one m16n8k16."""
        shape = re.search(r"\.(16|8)(8)(\d+)\b", self.opcode)
        if not self.is_tensor or not shape:
            return 0
        return math.prod(map(int, shape.groups())) / MMA_MULTIPLICATIONS

    @property
    def most_weights(self) -> int:
        """How many weights a warp can multiply with it at one row: an mma's larger operand, or a dp4a in each lane."""
        if self.name == "IDP":
            return WARP_SIZE * 4
        return int(self.tensor_units * 16 * 16)

    @property
    def registers(self) -> list[int]:
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]


# The instructions of a loop's body, in the order of their addresses.
Loop = list[Instruction]


def warp_bytes(loop: Loop) -> int:
    """What a warp loads from global memory in one turn."""
    return WARP_SIZE * sum(instruction.loaded_bytes for instruction in loop)


def reachable(start: int, edges: list[list[int]], stops: Callable[[int], bool]) -> set[int]:
    """The nodes that a path reaches from `start` without entering one where it stops."""
    seen = set()
    pending = [start]
    while pending:
        at = pending.pop()
        if at not in seen and not stops(at):
            seen.add(at)
            pending += edges[at]
    return seen


class Code:
    """A disassembled kernel and its flow of control. A place in it is an index into `instructions`."""

    def __init__(self, listing: str) -> None:
        self.instructions: list[Instruction] = []
        self.labels: dict[str, int] = {}
        for line in listing.splitlines():
            if label := LABEL.match(line):
                self.labels[label[1]] = len(self.instructions)
            elif found := INSTRUCTION.match(line):
                self.instructions.append(Instruction(bool(found["guard"]), found["opcode"], found["operands"].strip()))
        self.successors = [self.following(at) for at in range(len(self.instructions))]

    def following(self, at: int) -> list[int]:
        """The places that can run directly after this one."""
        instruction = self.instructions[at]
        onward = [at + 1] if at + 1 < len(self.instructions) else []
        if instruction.name in ("EXIT", "RET"):
            return onward if instruction.guarded else []
        # BRA.DIV leads to a second copy of the code, for a warp that has diverged, which ours do not.
        if instruction.name not in ("BRA", "BRX") or instruction.opcode == "BRA.DIV":
            return onward
        targets = [self.labels[label] for label in re.findall(r"\.L_\w+", instruction.operands)]
        # A label starts with a backtick, and a condition comes before it.
        is_conditional = instruction.guarded or not instruction.operands.startswith("`")
        return targets + onward if is_conditional else targets

    def reached_before(self, stops: Callable[[int], bool]) -> set[int]:
        return reachable(0, self.successors, stops)

    @cached_property
    def loops(self) -> list[set[int]]:
        """The places of each loop. A branch back closes one only if no path reaches it without passing its target."""
        live = self.reached_before(lambda _: False)
        predecessors: list[list[int]] = [[] for _ in self.instructions]
        for at in live:
            for target in self.successors[at]:
                predecessors[target].append(at)
        loops = []
        for head in sorted(live):
            branches_back = {at for at in predecessors[head] if at >= head}
            if not branches_back:
                continue
            is_head = head.__eq__
            ends = branches_back - self.reached_before(is_head)
            if not ends:
                continue
            loop = {head}
            for end in ends:
                loop |= reachable(end, predecessors, is_head)
            loops.append(loop)
        return loops

    def body(self, loop: set[int]) -> Loop:
        return [self.instructions[at] for at in sorted(loop)]

    def main_loops(self, multiplies: Callable[[Instruction], object]) -> list[Loop]:
        """The innermost of the loops that both multiply and load from global memory."""
        working = []
        for loop in self.loops:
            body = self.body(loop)
            if any(map(multiplies, body)) and warp_bytes(body):
                working.append(loop)
        innermost = [loop for loop in working if not any(other < loop for other in working)]
        return [self.body(loop) for loop in innermost]
