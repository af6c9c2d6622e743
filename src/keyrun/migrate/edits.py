"""Changing values and list items in a YAML file's own bytes."""

import codecs
import json
import re
from typing import NamedTuple

from keyrun.model.errors import DefinitionError
from keyrun.workflows.document import Node, read_document

_Shape = object
_LINE_END = re.compile(r"\r\n|\r|\n|$")


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


class Editor:
    def __init__(self, data: bytes, root: Node) -> None:
        self._bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        self._source, self._root = data.decode("utf-8-sig"), root
        self._edits: list[_Edit] = []
        self._meant: dict[tuple[int, int], str | None] = {}

    def replace(self, node: Node, value: str) -> bool:
        start, end = node.span
        written = self._source[start:end].rstrip()
        if written[:1] in ("|", ">"):  # its first line may end in a comment
            comment = re.match(r"\S+([^\r\n]*)", written)
            return self._try(
                node, value, start, start + len(written), json.dumps(value) + (comment[1] if comment else "")
            )
        forms = [json.dumps(value)] if written[:1] in ('"', "'") else [value, json.dumps(value)]
        return any(self._try(node, value, start, end, form) for form in forms)

    def remove(self, item: Node) -> bool:
        """With its lines. Comments above it stay."""
        dash = re.search(r"(?:^|(?<=[\r\n]))[ \t]*-\s+$", self._source[: item.span[0]][-1000:])
        last = len(self._source[: item.span[1]].rstrip())
        end = _LINE_END.search(self._source, last)
        return bool(dash and end and self._try(item, None, item.span[0] - len(dash[0]), end.end(), ""))

    def result(self) -> bytes:
        return self._with(self._edits)

    def _try(self, node: Node, value: str | None, start: int, end: int, text: str) -> bool:
        """Only if the file then means the same in all else, which an anchor or a flow collection can prevent."""
        if sum(each.span == node.span for each in _nodes(self._root)) > 1:
            return False
        edits, meant = [*self._edits, _Edit(start, end, text)], self._meant | {node.span: value}
        try:
            if repr(_shape(read_document(self._with(edits), ""), {})) != repr(_shape(self._root, meant)):
                return False
        except DefinitionError:
            return False
        self._edits, self._meant = edits, meant
        return True

    def _with(self, edits: list[_Edit]) -> bytes:
        source = self._source
        for start, end, text in sorted(edits, reverse=True):
            source = source[:start] + text + source[end:]
        return self._bom + source.encode()


def _nodes(node: Node) -> list[Node]:
    return [node, *(each for child in node.children() for each in _nodes(child))]


def _shape(node: Node, meant: dict[tuple[int, int], str | None]) -> _Shape:
    if isinstance(node.content, dict):
        return {key: _shape(inner, meant) for key, inner in node.content.items()}
    if isinstance(node.content, list):
        return [_shape(inner, meant) for inner in node.content if meant.get(inner.span, "") is not None]
    return meant.get(node.span, node.content)
