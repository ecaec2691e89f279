"""What a budget is, and when it is met."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from .tapes import Tapes


class Figure(NamedTuple):
    """What a measure found in one case, and the limit for that case."""

    case: str
    # None when the kernel or loop to measure was not found. That is a miss, so that a rewrite cannot hide from a limit.
    value: float | None
    relation: Literal[">=", "<="]
    limit: float

    @property
    def margin(self) -> float:
        """How far the value is on the right side of the limit. A miss is negative."""
        if self.value is None:
            return float("-inf")
        return self.value - self.limit if self.relation == ">=" else self.limit - self.value

    @property
    def holds(self) -> bool:
        return self.margin >= 0


def at_least(limit: float, case: object, values: Iterable[float]) -> Figure:
    return Figure(str(case), min(values, default=None), ">=", limit)


def at_most(limit: float, case: object, values: Iterable[float]) -> Figure:
    return Figure(str(case), max(values, default=None), "<=", limit)


Measure = Callable[[Tapes], Iterator[Figure]]


class Budget(NamedTuple):
    """Something to count, the reason for its limits, and the function that counts it in each case."""

    name: str
    counted: str
    reason: str
    measure: Measure


class Result(NamedTuple):
    """A budget's figures for one hipc binary."""

    budget: Budget
    figures: list[Figure]

    @property
    def is_met(self) -> bool:
        return all(figure.holds for figure in self.figures)
