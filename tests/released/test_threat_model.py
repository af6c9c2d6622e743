"""Each promise of the threat model names tests that exist, and says rightly whether CI runs them."""

import ast
import re
import tomllib
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]


@cache
def markers_in(path):
    """By test. A marker of only some parameters is not the test's."""
    body = ast.parse((ROOT / "tests" / path).read_text()).body
    assigned = (node for node in body if isinstance(node, ast.Assign))
    of_module = [node.value for node in assigned if getattr(node.targets[0], "id", "") == "pytestmark"]
    shared = [mark for value in of_module for mark in getattr(value, "elts", [value])]
    return {
        node.name: {mark.attr for mark in (*shared, *node.decorator_list) if isinstance(mark, ast.Attribute)}
        for node in body
        if isinstance(node, ast.FunctionDef)
    }


def test_each_promise_names_its_tests_and_whether_ci_runs_them():
    options = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]["addopts"]
    left_out = set(re.findall(r"not (\w+)", options[options.index("-m") + 1]))
    promises = (ROOT / "docs/threat-model.md").read_text().partition("\n## Promises\n")[2]
    rows = re.findall(r"(?m)^\| (?!Promise \|)(.+) \| (.+) \| (.+) \|$", promises)
    assert rows
    for promise, cell, in_ci in rows:
        for path, name in (test.split("::") for test in cell.replace("`", "").split(", ")):
            assert name in markers_in(path), f"{path} has no {name}, which backs this: {promise}"
            assert (markers_in(path)[name] & left_out or {"yes"}) == {in_ci.strip("`")}, name
