"""setup.py, setup.cfg and other INI files, as data. Nothing is run."""

import ast
import configparser
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table

UNKNOWN = "<computed>"
"""In place of a value that only running setup.py would give."""

_MAX_NAMES = 500
_LISTS = ("install_requires", "tests_require", "setup_requires")


def ini(text: str, path: str) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True, delimiters=("=", ":"))
    try:
        parser.read_string(text)
    except configparser.Error as error:
        line = getattr(error, "lineno", None) or next(iter(getattr(error, "errors", ())), [None])[0]
        raise formats.broken(path, "this line is no section, setting or comment", line) from None
    except AttributeError:
        raise formats.broken(path, "an indented line follows a name with no value") from None
    return {name: {key: value or "" for key, value in parser[name].items()} for name in parser.sections()}


def setup_cfg(text: str, path: str) -> Table:
    """The arguments of setup() that it gives. Requirements stay as text, which may be `file: PATH`."""
    sections = ini(text, path)
    metadata, options = sections.get("metadata", {}), sections.get("options", {})
    found: Table = {key: options[key] for key in (*_LISTS, "python_requires") if key in options}
    found |= {"name": metadata["name"]} if "name" in metadata else {}
    found |= {"classifiers": metadata["classifiers"].split("\n")} if "classifiers" in metadata else {}
    if extras := sections.get("options.extras_require"):
        found["extras_require"] = extras
    if root := re.search(r"^[^\S\n]*=\s*(\S+)", options.get("package_dir", ""), re.MULTILINE):
        found["package_dir"] = {"": root[1]}
    return found


def setup_py(text: str, path: str) -> Table:
    """The arguments of setup(). One named "**" says that there may be more."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
    # It may be for a newer Python, and building it will tell. The parser's own limit on nesting is a MemoryError.
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {"**": UNKNOWN}
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call) and _callee(node) == "setup"]
    if len(calls) != 1:
        return {"**": UNKNOWN}
    constants = _constants(module)
    found: Table = {}
    for keyword in calls[0].keywords:
        try:
            found[keyword.arg or "**"] = _value(keyword.value, constants, itertools.count())
        except (KeyError, TypeError, ValueError, RecursionError):
            found[keyword.arg or "**"] = UNKNOWN
    return found


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _constants(module: ast.Module) -> dict[str, ast.expr]:
    """Names that are given a value once, at the top level, and that nothing can have changed since."""
    stored: list[str] = []
    for node in ast.walk(module):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            stored.append(node.id)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name):
            stored.append(node.value.id)
        elif isinstance(node, ast.Call):
            stored += [argument.id for argument in node.args if isinstance(argument, ast.Name)]
    assignments = (node for node in module.body if isinstance(node, ast.Assign))
    named = ((target, node.value) for node in assignments for target in node.targets)
    return {
        target.id: value for target, value in named if isinstance(target, ast.Name) and stored.count(target.id) == 1
    }


def _value(node: ast.expr, constants: dict[str, ast.expr], names: Iterator[int]) -> Any:
    """`names` counts those that were followed, for each line such as B = A + A doubles the work."""
    match node:
        case ast.Name() if next(names) < _MAX_NAMES:
            return _value(constants[node.id], constants, names)
        case ast.BinOp(op=ast.Add()):
            return _value(node.left, constants, names) + _value(node.right, constants, names)
        case ast.List() | ast.Tuple():
            return [_value(item, constants, names) for item in node.elts]
        case ast.Dict() if all(node.keys):
            pairs = zip(filter(None, node.keys), node.values, strict=True)
            return {_value(key, constants, names): _value(item, constants, names) for key, item in pairs}
    return ast.literal_eval(node)
