"""Text with expressions in it, as a workflow's values and conditions are written."""

import re
from collections.abc import Iterator
from functools import lru_cache

from keyrun.workflows.expressions.evaluate import Scope, evaluate, over_options
from keyrun.workflows.expressions.functions import STATUS_FUNCTIONS, bounded
from keyrun.workflows.expressions.syntax import Tree, parse
from keyrun.workflows.expressions.values import ExpressionError, Unknown, Value, text, truth

CONTEXTS = (
    "env",
    "github",
    "inputs",
    "job",
    "jobs",
    "matrix",
    "needs",
    "runner",
    "secrets",
    "steps",
    "strategy",
    "vars",
)

Template = tuple[str | Tree, ...]

# Braces inside a quoted string do not close the expression. Python 3.11.2 gets *+ on a group wrong.
_EMBEDDED = re.compile(r"\$\{\{((?:'[^']*'|[^'}]|\}(?!\}))*)\}\}")


@lru_cache(maxsize=4096)
def template(source: str) -> Template:
    pieces: list[str | Tree] = []
    position = 0
    while (start := source.find("${{", position)) >= 0:
        if not (match := _EMBEDDED.match(source, start)):
            raise ExpressionError("${{ is never closed, or a quote inside it is not", start)
        try:
            pieces += source[position:start], parse(match[1], CONTEXTS)
        except ExpressionError as error:
            raise ExpressionError(str(error), match.start(1) + (error.position or 0)) from None
        position = match.end()
    return tuple(piece for piece in (*pieces, source[position:]) if piece != "")


def pieces_as_written(source: str) -> list[str]:
    """Text and the insides of expressions by turns, starting and ending with text."""
    return _EMBEDDED.split(source)


def condition(source: str) -> Template:
    """An `if` needs no braces."""
    return template(source) if "${{" in source else (parse(source, CONTEXTS),) if source.strip() else ()


def fill(pieces: Template, scope: Scope) -> Value:
    """An expression that stands alone keeps its type. Anything beside it, even a line break, makes it text."""
    values = [piece if isinstance(piece, str) else evaluate(piece, scope) for piece in pieces]
    if len(values) == 1:
        return values[0]
    joined = over_options(lambda *known: "".join(bounded(map(text, known))), values)
    if isinstance(joined, Unknown) and joined.others and any(isinstance(value, str) and value for value in values):
        return Unknown(joined.causes, others=frozenset({True}), prefix=values[0] if isinstance(values[0], str) else "")
    return joined


def sketch(pieces: Template, scope: Scope) -> str:
    """The text, with ? for each expression whose value is not known."""
    words = []
    for piece in pieces:
        try:
            value = fill((piece,), scope)
            words.append("?" if isinstance(value, Unknown) else text(value))
        except ExpressionError:
            words.append("?")
    return "".join(words)


def gate(pieces: Template, scope: Scope) -> Value:
    """A condition's value. One that calls no status function also needs success()."""
    if any(tree.kind == "call" and tree.name in STATUS_FUNCTIONS for tree in _trees(pieces)):
        return fill(pieces, scope)
    succeeded = evaluate(Tree("call", "success"), scope)
    if truth(succeeded) is False or not pieces:
        return succeeded
    return evaluate(
        Tree("operator", "&&", tuple(Tree("constant", value=each) for each in (succeeded, fill(pieces, scope)))), scope
    )


def references(pieces: Template) -> set[tuple[str, str]]:
    """Each context that it reads, with the property if that is spelled out, else "*"."""
    found, named = set(), set()
    for tree in _trees(pieces):
        if tree.kind == "index" and tree.operands[0].kind == "context" and tree.operands[1].kind == "constant":
            found.add((tree.operands[0].name, text(tree.operands[1].value)))
            named.add(id(tree.operands[0]))
        elif tree.kind == "context" and id(tree) not in named:
            found.add((tree.name, "*"))
    return found


def _trees(pieces: Template) -> Iterator[Tree]:
    for piece in pieces:
        if isinstance(piece, Tree):
            yield from piece.walk()
