"""From an expression's text to its tree."""

import math
import re
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from keyrun.workflows.expressions.functions import ARITIES
from keyrun.workflows.expressions.values import ExpressionError, Value, spelled_number

# GitHub's own limits.
MAX_LENGTH = 21_000
MAX_DEPTH = 50

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_TOKEN = re.compile(
    r"""\s*(?:(?P<text>'(?>(?:[^']|'')*)')
           | (?P<sign>[<>=!]=|&&|\|\||[][(),*!<>])
           | (?P<number>[-+.0-9][^][(),!<>=&|\s]*)
           | (?P<word>\S[^][(),.!<>=&|\s]*))""",
    re.VERBOSE,
)
_DOT = re.compile(r"\s*(?P<sign>\.)")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_CONSTANTS: dict[str, Value] = {"null": None, "true": True, "false": False, "NaN": math.nan, "Infinity": math.inf}
_LEVELS = (("||",), ("&&",), ("==", "!="), ("<", "<=", ">", ">="))


class Tree(NamedTuple):
    kind: Literal["constant", "context", "call", "operator", "index", "star"]
    name: str = ""
    operands: tuple["Tree", ...] = ()
    value: Value = None
    depth: int = 1

    def walk(self) -> Iterator["Tree"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()


class _Token(NamedTuple):
    kind: str
    spelling: str
    position: int


def parse(source: str, contexts: Collection[str]) -> Tree:
    """`contexts` are the names that it may start from, in lower case."""
    if len(source) > MAX_LENGTH:
        raise ExpressionError(f"it is longer than {MAX_LENGTH:,} characters", 0)
    if not source.strip():
        return Tree("constant")
    return _Parser(source, contexts).whole()


def _tokens(source: str) -> Iterator[_Token]:
    position, after_value = 0, False
    # A dot after a value picks a property. Anywhere else it starts a number.
    while match := (after_value and _DOT.match(source, position)) or _TOKEN.match(source, position):
        kind = str(match.lastgroup)
        yield _Token(kind, match[kind], match.start(kind))
        position, after_value = match.end(), kind != "sign" or match[kind] in ")]*"


class _Parser:
    def __init__(self, source: str, contexts: Collection[str]) -> None:
        self._contexts = contexts
        self._tokens = list(_tokens(source))
        self._next = 0
        self._open = 0

    def whole(self) -> Tree:
        tree = self._operation()
        if self._next < len(self._tokens):
            raise _unexpected(self._take())
        return tree

    def _take(self) -> _Token:
        if self._next == len(self._tokens):
            last = self._tokens[-1]
            raise ExpressionError(f"it ends too soon, after {last.spelling}", last.position)
        self._next += 1
        return self._tokens[self._next - 1]

    def _skip(self, *signs: str) -> str:
        ahead = self._tokens[self._next : self._next + 1]
        return self._take().spelling if ahead and ahead[0].kind == "sign" and ahead[0].spelling in signs else ""

    def _expect(self, sign: str) -> None:
        if not self._skip(sign):
            raise _unexpected(self._take())

    def _operation(self, level: int = 0) -> Tree:
        if level == len(_LEVELS):
            return self._negation()
        operands = [self._operation(level + 1)]
        while sign := self._skip(*_LEVELS[level]):
            operands.append(self._operation(level + 1))
            if sign not in ("&&", "||"):
                operands = [_joined(Tree("operator", sign, tuple(operands)))]
        # A chain of && or of || is one node, so its length does not count as depth.
        return operands[0] if len(operands) == 1 else _joined(Tree("operator", _LEVELS[level][0], tuple(operands)))

    def _negation(self) -> Tree:
        count = 0
        while self._skip("!"):
            count += 1
        tree = self._path(self._atom())
        for _ in range(count):
            tree = _joined(Tree("operator", "!", (tree,)))
        return tree

    def _path(self, tree: Tree) -> Tree:
        while sign := self._skip(".", "["):
            if self._skip("*"):
                tree = _joined(Tree("star", operands=(tree,)))
            else:
                tree = _joined(Tree("index", operands=(tree, self._inner() if sign == "[" else self._property())))
            if sign == "[":
                self._expect("]")
        return tree

    def _property(self) -> Tree:
        token = self._take()
        if not _NAME.fullmatch(token.spelling):
            raise _unexpected(token)
        return Tree("constant", value=token.spelling)

    def _inner(self) -> Tree:
        self._open += 1
        if self._open > MAX_DEPTH:
            raise ExpressionError(_TOO_DEEP, 0)
        tree = self._operation()
        self._open -= 1
        return tree

    def _atom(self) -> Tree:
        if self._skip("("):
            tree = self._inner()
            self._expect(")")
            return tree
        token = self._take()
        if token.kind == "text":
            return Tree("constant", value=token.spelling[1:-1].replace("''", "'"))
        if token.spelling in _CONSTANTS:
            return Tree("constant", value=_CONSTANTS[token.spelling])
        if (number := spelled_number(token.spelling)) is not None:
            return Tree("constant", value=number)
        if not _NAME.fullmatch(token.spelling):
            raise _unexpected(token)
        if self._skip("("):
            return self._call(token)
        if token.spelling.lower() not in self._contexts:
            raise ExpressionError(f"there is no context named {token.spelling}", token.position)
        return Tree("context", token.spelling.lower())

    def _call(self, token: _Token) -> Tree:
        name = token.spelling.lower()
        if name not in ARITIES:
            raise ExpressionError(f"there is no function named {token.spelling}", token.position)
        arguments = []
        if not self._skip(")"):
            arguments.append(self._inner())
            while self._skip(","):
                arguments.append(self._inner())
            self._expect(")")
        if len(arguments) not in ARITIES[name]:
            raise ExpressionError(
                f"{token.spelling} cannot take {len(arguments)} as its number of arguments", token.position
            )
        return _joined(Tree("call", name, tuple(arguments)))


def _joined(tree: Tree) -> Tree:
    depth = 1 + max((operand.depth for operand in tree.operands), default=0)
    if depth > MAX_DEPTH:
        raise ExpressionError(_TOO_DEEP, 0)
    return tree._replace(depth=depth)


def _unexpected(token: _Token) -> ExpressionError:
    return ExpressionError(f"{token.spelling} is not expected there", token.position)
