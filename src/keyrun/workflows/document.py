"""A workflow's YAML as nodes that know their place and their comment, with scalars typed as GitHub types them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import yaml

from keyrun.model.errors import DefinitionError, Location
from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.expressions.templates import Template, condition, fill, gate, references, template
from keyrun.workflows.expressions.values import FAILING, ExpressionError, Value, spelled_number, text, unknown

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 50
MAX_NODES = 200_000
"""With each alias counted as what it stands for."""

_WORDS: dict[str, bool | float | None] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **{sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")},
}
_INSERT = re.compile(r"\$\{\{\s*insert\s*\}\}")
_REST_OF_LINE = re.compile(r"[:\s,\]}]*?(?:[&!|>]\S*[ \t]+)*(?:[&!|>]\S*)?#+(.*)")


def broken(at: Location, problem: str) -> DefinitionError:
    return DefinitionError("bad_workflow", f"{at.path} cannot be read: {problem}", "Mend the workflow.", at)


@dataclass(frozen=True)
class Node:
    content: "bool | float | str | list[Node] | dict[str, Node] | None"
    at: Location
    """For a value in a mapping, where its key is."""
    span: tuple[int, int] = (0, 0)
    """Offsets in characters, after any BOM. An alias has those of what it stands for."""
    comment: str = ""
    """The comment on its key's line or after it, else the comment lines right above its key."""
    size: int = 1
    depth: int = 1

    def __getitem__(self, key: str) -> "Node":
        """A key that is missing reads as null, as it does to GitHub."""
        return self.mapping().get(key) or Node(None, self.at)

    @property
    def remark(self) -> str:
        """Its comment, or else the first inside it."""
        return self.comment or next(filter(None, (each.remark for each in self.children())), "")

    def children(self) -> "list[Node]":
        if isinstance(self.content, dict):
            return list(self.content.values())
        return self.content if isinstance(self.content, list) else []

    def mapping(self) -> "dict[str, Node]":
        if not isinstance(self.content, dict | None):
            raise broken(self.at, "names with values are expected here")
        return self.content or {}

    def items(self) -> "list[Node]":
        """One value stands for a list of it."""
        return self.content if isinstance(self.content, list) else [] if self.content is None else [self]

    def text(self) -> str:
        if isinstance(self.content, list | dict):
            raise broken(self.at, "a single value is expected here")
        return text(self.content)

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self.items())

    def template(self, *, is_condition: bool = False) -> Template:
        try:
            return condition(self.text()) if is_condition else template(self.text())
        except ExpressionError as error:
            raise broken(self.at, f"an expression is wrong: {error}") from None

    def strings(self) -> "Iterator[Node]":
        if isinstance(self.content, str):
            yield self
        for inner in self.children():
            yield from inner.strings()

    def references(self) -> set[tuple[str, str]]:
        return {reference for node in self.strings() for reference in references(node.template())}

    def value(self, scope: Scope) -> Value:
        """With every expression in it evaluated. One that fails is unknown, and says why."""
        if isinstance(self.content, dict):
            own = {key: inner.value(scope) for key, inner in self.content.items()}
            inserted = own.pop(next((key for key in own if _INSERT.fullmatch(key)), ""), {})
            return own | inserted if isinstance(inserted, dict) else unknown(f"what is inserted at {self.at}")
        if isinstance(self.content, list):
            return [each for inner in self.content for each in inner._spliced(scope)]
        try:
            return fill(self.template(), scope) if isinstance(self.content, str) else self.content
        except ExpressionError as error:
            return self._failing(error)

    def as_condition(self, scope: Scope) -> Value:
        try:
            return gate(self.template(is_condition=True), scope)
        except ExpressionError as error:
            return self._failing(error)

    def _spliced(self, scope: Scope) -> list[Value]:
        # A list that an expression gives inside a list is merged into it.
        value = self.value(scope)
        return value if isinstance(self.content, str) and isinstance(value, list) else [value]

    def _failing(self, error: ExpressionError) -> Value:
        return unknown(f"{FAILING} at {self.at} ({error})")


def read_document(data: bytes, path: str) -> Node:
    if len(data) > MAX_BYTES:
        raise broken(Location(path), f"it is larger than {MAX_BYTES // 1024**2} MiB")
    try:
        source = data.decode("utf-8-sig")
        return _Reader(re.sub(r"\r(?!\n)", "\n", source), path).document()  # YAML takes a lone CR for a line's end
    except UnicodeDecodeError as error:
        raise broken(Location(path, data.count(b"\n", 0, error.start) + 1), "it is not UTF-8") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        start = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise broken(Location(path, mark.line + 1 if mark else None), f"{error.problem}{start}") from None
    except yaml.reader.ReaderError as error:
        raise broken(Location(path, data.count(b"\n", 0, error.position) + 1), str(error.reason)) from None


class _Reader:
    """Builds from libyaml's events, since PyYAML's composer has no limits and refuses an anchor that is used twice."""

    def __init__(self, source: str, path: str) -> None:
        self._source, self._path = source, path
        self._events: Iterator[yaml.Event] = yaml.parse(source, yaml.CBaseLoader)
        self._anchors: dict[str, Node] = {}
        self._scalar_end = 0

    def document(self) -> Node:
        nodes = [self._node(event, 1) for event in self._events if isinstance(event, yaml.NodeEvent)]
        nodes = [node for node in nodes if node.content is not None]
        if len(nodes) > 1:
            raise broken(nodes[1].at, "it holds a second YAML document")
        return nodes[0] if nodes else Node(None, Location(self._path, 1))

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert event.start_mark and event.end_mark and isinstance(event, yaml.NodeEvent)
        at, span = Location(self._path, event.start_mark.line + 1), (event.start_mark.index, event.end_mark.index)
        if depth > MAX_DEPTH:
            raise broken(at, f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent):
            self._scalar_end = span[1]
            if event.anchor not in self._anchors:
                raise broken(at, f"*{event.anchor} has no anchor above it")
            return self._anchors[event.anchor]
        if isinstance(event, yaml.ScalarEvent):
            self._scalar_end = span[1]
            node = Node(_typed(event), at, span)
        else:
            node = self._collection(isinstance(event, yaml.MappingStartEvent), Node(None, at, span), depth)
        if node.size > MAX_NODES or node.depth > MAX_DEPTH:
            raise broken(at, f"with its aliases, it has over {MAX_NODES:,} values or is nested over {MAX_DEPTH} deep")
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _collection(self, is_mapping: bool, start: Node, depth: int) -> Node:
        inner: list[Node] = []
        named: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        before = self._scalar_end
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            node = self._node(event, depth + 1)
            if is_mapping:
                key, key_end = node, self._scalar_end
                node = self._node(next(self._events), depth + 1)
                node = replace(node, at=key.at, comment=self._comment(before, key.span[0], key_end, node))
                if key.text() in named:
                    raise broken(key.at, f"{key.text()} is given twice")
                if key.content == "<<":
                    merged = {name: each for item in reversed(node.items()) for name, each in item.mapping().items()}
                else:
                    named[key.text()] = node
            elif not isinstance(node.content, list | dict) and isinstance(event, yaml.ScalarEvent):
                node = replace(node, comment=self._comment(before, node.span[0], node.span[1], node))
            inner.append(node)
            before = self._scalar_end
        assert event.start_mark and event.end_mark
        # A block's end event has no width, and lies at whatever follows the block.
        if event.end_mark.index > event.start_mark.index:
            self._scalar_end = event.end_mark.index
        return replace(
            start,
            content=merged | named if is_mapping else inner,
            span=(start.span[0], self._scalar_end),
            size=1 + sum(node.size for node in inner),
            depth=1 + max((node.depth for node in inner), default=0),
        )

    def _comment(self, before: int, key_start: int, key_end: int, value: Node) -> str:
        ends = (key_end,) if isinstance(value.content, dict) else (key_end, self._scalar_end)
        for end in ends:
            line_end = self._source.find("\n", end)
            rest = self._source[end : line_end if line_end >= 0 else None]
            if self._source[end - 1] != "\n" and (match := _REST_OF_LINE.match(rest)):
                return match[1].strip()
        # Only the gap since the last value is searched, where a # cannot be part of a script.
        gap = self._source[before:key_start].split("\n")[:-1]
        above: list[str] = []
        for line in reversed(gap if before == 0 or self._source[before - 1] == "\n" else gap[1:]):
            if not line.lstrip().startswith("#"):
                break
            above.append(line.strip().lstrip("#").strip())
        return " ".join(filter(None, reversed(above)))


def _typed(event: yaml.ScalarEvent) -> bool | float | str | None:
    """By YAML 1.2, in which `on`, `yes` and `no` are words."""
    if event.tag in ("!", "tag:yaml.org,2002:str") or (event.style and not event.tag):
        return event.value
    if event.value in _WORDS:
        return _WORDS[event.value]
    number = None if "Infinity" in event.value else spelled_number(event.value)
    return event.value if number is None else number
