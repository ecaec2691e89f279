"""Finds the calls in a program's RON text, and where each argument stands. The text must be valid."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

TOKEN = re.compile(r'//[^\n]*|"(?:[^"\\]|\\.)*"|[\w.+-]+|\S')
CLOSING = {"(": ")", "[": "]", "{": "}"}
BLOCKS = ("steps", "then", "else")


@dataclass
class Node:
    """A RON value. One without brackets has no fields and no items."""

    name: str  # the first token
    start: int
    end: int
    fields: dict[str, "Node"] = field(default_factory=dict)
    items: list["Node"] = field(default_factory=list)

    @property
    def value(self) -> str:
        return self.name.strip('"')

    def listed(self, key: str) -> list["Node"]:
        return self.fields[key].items if key in self.fields else []


def parse(text: str) -> Node:
    tokens = [token for token in TOKEN.finditer(text) if not token[0].startswith("//")]
    tokens.reverse()

    def value() -> Node:
        token = tokens.pop()
        node = Node(token[0], token.start(), token.end())
        if token[0].isidentifier() and tokens[-1][0] == "(":
            token = tokens.pop()
        if token[0] not in CLOSING:
            return node
        while tokens[-1][0] != CLOSING[token[0]]:
            item = value()
            if tokens[-1][0] == ":":
                tokens.pop()
                node.fields[item.value] = value()
            else:
                node.items.append(item)
            if tokens[-1][0] == ",":
                tokens.pop()
        node.end = tokens.pop().end()
        return node

    return value()


@dataclass
class Call:
    file: str  # from the folder of programs
    text: str  # of the whole file
    node: Node
    owner: str  # the step that it is in, or the program's file
    earlier: list["Call"]  # the calls before it in its owner
    step: Node | None  # the definition of what it calls, unless that is a primitive

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def arguments(self) -> dict[str, str]:
        return {key: node.value for key, node in self.node.fields.items() if key not in BLOCKS}

    @property
    def places(self) -> list[str]:
        """`file:line` for each of its lines, up to any calls inside it."""
        end = min((node.start for key, node in self.node.fields.items() if key in BLOCKS), default=self.node.end)
        first = self.text.count("\n", 0, self.node.start) + 1
        last = self.text.count("\n", 0, end) + 1
        return [f"{self.file}:{line}" for line in range(first, last + 1)]


def nested(node: Node) -> Iterator[Node]:
    """The calls in a definition or a block, at any depth."""
    for key in BLOCKS:
        for call in node.listed(key):
            yield call
            yield from nested(call)


def calls_of(folder: Path, program: str) -> list[Call]:
    """The calls in a program and in every step that it reaches, with those of its ancestors, apart from those that only steer."""
    texts: dict[str, str] = {}
    definitions: dict[str, tuple[str, Node]] = {}

    def read(file: str) -> None:
        texts[file] = (folder / file).read_text()
        root = parse(texts[file])
        if "extends" in root.fields:
            read(f"{root.fields['extends'].value}.ron")
        for library in root.listed("use"):
            if library.value not in texts:
                read(library.value)
        for definition in root.listed("define"):
            if definition.name == "Step":
                definitions[definition.fields["name"].value] = (file, definition)
        if root.name == "Program":
            replacements = root.fields["replace"].fields if "replace" in root.fields else {}
            bodies = {f"{file} {name}": Node(name, calls.start, calls.end, {"steps": calls}) for name, calls in replacements.items()}
            for owner, body in {file: root, **bodies}.items():
                definitions[owner] = (file, body)
                reached.append(owner)

    reached: list[str] = []
    read(program)
    found: list[Call] = []
    for owner in reached:
        file, body = definitions[owner]
        earlier: list[Call] = []
        for node in nested(body):
            step = definitions[node.name][1] if node.name in definitions else None
            if step is not None and node.name not in reached:
                reached.append(node.name)
            if node.name not in ("If", "Layers", "Part", "Repeat", "Inherited"):
                earlier.append(Call(file, texts[file], node, owner, list(earlier), step))
        found.extend(earlier)
    return found
