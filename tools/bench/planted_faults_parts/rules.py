"""The mistakes that an author makes in a call. A rule knows the language, and nothing of a model or of `hipc diff`.

Rules offer freely. The caller drops what `hipc check` refuses, and what changes nothing.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from .calls import Call

# Arguments whose expressions compute with a token's values, and those that say where things are.
FORMULAS = ("is", "in", "by", "scale", "keys", "values", "beta", "log_decay", "mix", "taps", "result", "from")
PLUMBING = ("out", "scope", "weight", "weights", "shape", "cache", "ids")
# The optional flags of primitives, apart from those that need another tensor.
FLAGS = {"Norm": ["center"], "Rope": ["adjacent"]}

OPERATORS: dict[type[ast.operator], str] = {ast.Add: "-", ast.Sub: "+", ast.Mult: "+", ast.Div: "*", ast.FloorDiv: "%", ast.Pow: "*"}
FUNCTIONS = {
    "sigmoid": "tanh",
    "tanh": "sigmoid",
    "erf": "tanh",
    "softplus": "exp",
    "exp": "softplus",
    "max": "min",
    "min": "max",
    "sum": "largest",
}
DROPPABLE = ("sqrt", "exp", "sigmoid", "tanh", "softplus", "softmax", "abs")


@dataclass
class Fault:
    kind: str
    description: str
    text: str  # of the faulty file, with every line where it was
    calls: list[Call]  # the faulty ones, or the one that was left out

    @property
    def is_omission(self) -> bool:
        return self.kind == "call left out"


def spliced(text: str, start: int, end: int, new: str) -> str:
    return text[:start] + new + "\n" * text.count("\n", start, end) + text[end:]


def with_argument(call: Call, key: str, value: str) -> str:
    old = call.node.fields.get(key)
    if old is not None:
        return spliced(call.text, old.start, old.end, f'"{value}"')
    inside = call.node.start + len(call.name) + 1
    return spliced(call.text, inside, inside, f'{key}: "{value}", ')


def without(text: str, start: int, end: int) -> str:
    """The text less a span and the comma after it."""
    return spliced(text, start, end + text.startswith(",", end), "")


def settings(call: Call) -> Iterator[tuple[str, str, str]]:
    """Wrong values for whole arguments: the kind of mistake, the argument, and the value."""
    given = call.arguments
    if call.name == "Norm":
        for eps in ("1e-6", "1e-5", "1e-3"):
            yield "norm", "eps", eps
        for offset in ("0", "1"):
            yield "norm", "offset", offset

    flags = FLAGS.get(call.name, [])
    if call.step is not None and "params" in call.step.fields:
        flags = [key for key, kind in call.step.fields["params"].fields.items() if kind.name == "Bool"]
    for flag in flags:
        kind = {"center": "norm", "adjacent": "rope", "renormalize": "routing"}.get(flag, "flag")
        for value in [f"not ({given[flag]})"] if flag in given else ["true", "false"]:
            yield kind, flag, value

    for key, old in given.items():
        if key in ("scale", "by"):
            yield "scale", key, "1"
            yield "scale", key, f"({old}) ** 2"
            yield "scale", key, f"1 / ({old})"
        elif key == "window":
            yield "window", key, "none"
            yield "window", key, f"none if {old} == none else {old} + 1"
        elif key == "freq":
            yield "rope", key, f"({old}) ** 1.5"  # a base of 1e6 for one of 1e4
            yield "rope", key, f"({old})[:shape({old})[0] // 2]"
        elif key in ("act", "gate"):
            for act in ("silu", "gelu", "gelu_new", "relu", "sigmoid"):
                yield "activation", key, f"'{act}'"
        elif key == "top" or (key == "count" and call.name != "Experts"):
            yield "routing", key, f"{old} - 1"
            yield "routing", key, f"{old} + 1"
        elif key in ("dilation", "shift"):
            yield "constant", key, f"{old} + 1"


def terms(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression, apart from shapes and the arguments of `weight`."""
    yield node
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        parts: list[ast.AST] = [] if name in ("shape", "weight") else list(node.args[:1] if name == "reshape" else node.args)
    elif isinstance(node, ast.Subscript):
        parts = [node.value]
    else:
        parts = list(ast.iter_child_nodes(node))
    for part in parts:
        yield from terms(part)


def slips(node: ast.AST, names: list[str]) -> Iterator[tuple[str, str]]:
    """Wrong forms of one part of an expression: the kind of mistake, and the text. `names` are the values at hand."""
    show = ast.unparse
    match node:
        case ast.BinOp(left, operator, right):
            if type(operator) in OPERATORS:
                yield "operator", f"({show(left)}) {OPERATORS[type(operator)]} ({show(right)})"
            yield "dropped term", show(left)
            if isinstance(operator, ast.Add | ast.Mult):
                yield "dropped term", show(right)
        case ast.UnaryOp(ast.USub(), operand):
            yield "operator", show(operand)
        case ast.Constant(int() | float() as number):
            yield "constant", str(2 * number if number else 1)
        case ast.Call(ast.Name(name), arguments):
            inside = ", ".join(map(show, arguments))
            if name == "softmax":
                yield "routing", f"sigmoid({inside})"
            if name in FUNCTIONS:
                yield "function", f"{FUNCTIONS[name]}({inside})"
            if name in DROPPABLE:
                yield "function", inside
        case ast.IfExp(test, body, otherwise):
            yield "flag", f"({show(otherwise)}) if {show(test)} else ({show(body)})"
        case ast.Subscript(array, ast.Slice(lower, upper)) if (lower is None) != (upper is None):
            yield "slice", f"{show(array)}[{show(upper) if upper else ''}:{show(lower) if lower else ''}]"
            if lower is not None:
                yield "slice", f"{show(array)}[:-({show(lower)})]"
            if upper is not None:
                yield "slice", f"{show(array)}[-({show(upper)}):]"
        case ast.Subscript(array, ast.Constant(int() as index)):
            yield "slice", f"{show(array)}[{index - 1 if index else 1}]"
        case ast.Subscript(array, ast.Tuple([ast.Slice(), ast.Constant(int() as index)])):
            yield "slice", f"{show(array)}[:, {index - 1 if index else 1}]"
        case ast.Name(name) if name in names:
            for other in names:
                if other != name:
                    yield "wrong input", other


def rewritten(formula: str, names: list[str]) -> Iterator[tuple[str, str]]:
    """A formula with one slip in it: the kind of mistake, and the whole text."""
    # `from` may name a value in a program, but is a keyword in Python.
    source = re.sub(r"\bfrom\b", "FROM", " ".join(formula.split()))
    root = ast.parse(source, mode="eval").body
    for node in terms(root):
        if isinstance(node, ast.expr):
            for kind, part in slips(node, names):
                whole = f"{source[: node.col_offset]}({part}){source[node.end_col_offset :]}"
                yield kind, ast.unparse(ast.parse(whole)).replace("FROM", "from")


def faults(call: Call) -> Iterator[Fault]:
    """Every single mistake that the rules can make in a call."""
    given = call.arguments
    names = sorted({"x"} | {other.arguments["out"] for other in call.earlier if "out" in other.arguments})

    changes = list(settings(call))
    for key in FORMULAS:
        if key in given:
            changes.extend((kind, key, value) for kind, value in rewritten(given[key], names))
    if "out" in given and "in" not in given:
        changes.extend(("wrong input", "in", name) for name in names if name != "x")
    for kind, key, value in changes:
        was = f' for "{given[key]}"' if key in given else ""
        yield Fault(kind, f'{call.name}({key}: "{value}"{was})', with_argument(call, key, value), [call])

    for key in given:
        if key not in PLUMBING and key not in FORMULAS:
            node = call.node.fields[key]
            text = without(call.text, call.text.rindex(f"{key}:", 0, node.start), node.end)
            yield Fault("window" if key == "window" else "argument left out", f"{call.name} without `{key}`", text, [call])

    for other in call.earlier:
        if other.name == call.name and "weight" in given and "weight" in other.arguments:
            first = other.node.fields["weight"]
            text = spliced(with_argument(call, "weight", first.value), first.start, first.end, f'"{given["weight"]}"')
            yield Fault("weights swapped", f"{call.name}: {first.value} and {given['weight']} swapped", text, [call, other])

    yield Fault("call left out", f"no {call.name}", without(call.text, call.node.start, call.node.end), [call])
