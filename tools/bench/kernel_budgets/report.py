"""Puts results into words: every figure for a terminal, or one table for the docs."""

from .budget import Figure, Result

RELATIONS = {">=": "At least", "<=": "At most"}


def value_of(figure: Figure) -> str:
    return "not found" if figure.value is None else f"{round(figure.value, 3):g}"


def details(result: Result) -> str:
    budget = result.budget
    text = f"{budget.name}: {budget.counted}\n  ({budget.reason})\n"
    for figure in result.figures:
        verdict = "ok" if figure.holds else "MISS"
        text += f"  {verdict:<5} {figure.case:<38} {value_of(figure):>9}  {figure.relation} {figure.limit:g}\n"
    return text


def summary(results: list[Result]) -> str:
    missed = [result.budget.name for result in results if not result.is_met]
    text = f"{len(results) - len(missed)} of {len(results)} budgets met"
    if missed:
        text += f"; missed: {', '.join(missed)}"
    return text


def worst_figures(result: Result) -> list[Figure]:
    """The worst figure for each of a budget's limits, from the lowest limit up."""
    worst = []
    for limit in sorted({figure.limit for figure in result.figures}):
        alike = [figure for figure in result.figures if figure.limit == limit]
        worst.append(min(alike, key=lambda figure: figure.margin))
    return worst


def table_row(result: Result) -> str:
    worst = worst_figures(result)
    relation = RELATIONS[worst[0].relation]
    limits = " / ".join(f"{figure.limit:g}" for figure in worst)
    values = " / ".join(map(value_of, worst))
    verdict = "Yes" if result.is_met else "**No**"
    return f"| `{result.budget.name}` | {result.budget.counted} | {relation} {limits} | {values} | {verdict} |"


def table(results: list[Result]) -> str:
    """Where a budget has several limits, the worst figures come in the same order."""
    heading = ["| Budget | What is counted | Limit | Worst | Met |", "|---|---|---|---|---|"]
    return "\n".join(heading + [table_row(result) for result in results])
