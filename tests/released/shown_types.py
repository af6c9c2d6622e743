"""Which values a command prints with --json, or an MCP tool answers with, read from its source.

Running them all would need a forge, a registry, a pool and a guest.
"""

import ast
import inspect
import sys
import textwrap
from contextlib import suppress
from functools import cache
from typing import get_args

from keyrun.model.plain import fields_of

_PRINTERS = ("show", "perform", "ask", "here_or_there")


def printed_by(function):
    """The type that is named to whatever takes `as_json`; else what its renderer takes, or its operation returns."""
    tree, names = _read(function)
    for call in _calls(tree):
        if not any(isinstance(each, ast.Name) and each.id == "as_json" for each in call.args):
            continue
        callee, given = _resolve(call.func, names), [_resolve(each, names) for each in call.args]
        if named := _values(given):
            yield from named
        elif callee.__name__ not in _PRINTERS:
            yield from printed_by(callee)
        else:
            rendered = _hinted(given[-1], 0)
            returned = _returned_in(call.args[0], names) or _returned_in(tree, names)
            yield from rendered or returned or _values(_resolve(each, names) for each in ast.walk(tree))


def answered_by(method, sources, delegates, routes, seen=frozenset()):
    """`sources` and `delegates` are classes whose methods it may call; `routes` gives a route's types."""
    tree, names = _read(method)
    yield from _returned_in(tree, names)
    for call in _calls(tree):
        name = getattr(call.func, "attr", "")
        for source in sources:
            yield from _hinted(getattr(source, name, None), "return")
        for other in {getattr(each, name) for each in delegates if name and hasattr(each, name)} - {method, *seen}:
            yield from answered_by(other, sources, delegates, routes, seen | {method})
        for argument in call.args:
            pieces = argument.values if isinstance(argument, ast.JoinedStr) else [argument]
            path = "".join(str(each.value) if isinstance(each, ast.Constant) else "{}" for each in pieces)
            yield from routes.get(f"{'POST' if name == 'post' else 'GET'} /api/v1{path}", ())


def _read(function):
    function = inspect.unwrap(function)
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return tree, _names_of(function.__module__) | _imported(ast.walk(tree))


@cache
def _names_of(module):
    """With those that it imports only for the type checker."""
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    guarded = (each for node in tree.body if isinstance(node, ast.If) for each in node.body)
    return _imported(guarded) | vars(sys.modules[module])


def _imported(nodes):
    names = {}
    exec(ast.unparse([node for node in nodes if isinstance(node, ast.ImportFrom)]), names)
    return names


def _calls(tree):
    return (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def _resolve(node, names):
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(node.value, names), node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _returned_in(tree, names):
    return [kind for node in ast.walk(tree) for kind in _hinted(_resolve(node, names), "return")]


def _hinted(function, which):
    """The values among the types of a function's result, or of the parameter at that position."""
    if not inspect.isfunction(function) or not function.__module__.startswith("keyrun."):
        return []
    hints = function.__annotations__
    hint = hints.get(which) if which == "return" else list(hints.values())[which]
    if isinstance(hint, str):
        with suppress(NameError):
            hint = eval(hint, dict(_names_of(function.__module__)))
    return _values(get_args(hint) or [hint])


def _values(things):
    return [each for each in things if isinstance(each, type) and fields_of(each)]
