"""What an ecosystem's discovery is given, and what it gives."""

import fnmatch
from collections.abc import Mapping
from typing import NamedTuple

from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.view import View, query
from keyrun.model.files import FOLDER, SUBMODULE

_FIXTURES = {"__fixtures__", "__testfixtures__", "fixture", "fixtures", "test-fixtures", "test_fixtures"}
_NO_PROJECTS = _FIXTURES | {"test_data", "testdata", "node_modules", "site-packages", "third_party", "vendor"}


class Toolchains(NamedTuple):
    """A list of toolchains, which gets a constant of its own."""

    constant: str
    specs: tuple[str, ...]


class Call(NamedTuple):
    library: str
    """Such as "go:v1". Empty for `task` itself."""
    rule: str
    fields: Mapping[str, object]
    """Strings, numbers, booleans, lists, dicts and Toolchains. The first is `name`."""
    source: str
    """The file that it follows from, which errors name."""


class Note(NamedTuple):
    """What could not be handled, and what to write."""

    source: str
    message: str


class Scope(NamedTuple):
    excludes: tuple[str, ...]

    def find(self, view: View, *patterns: str) -> list[str]:
        """Files with such names that may mark a project, outermost first. Fixtures and vendored code do not."""
        return [path for path in _named(view, patterns) if self.holds(path)]

    def holds(self, path: str) -> bool:
        return not any(fnmatch.fnmatchcase(above or ".", glob) for glob in self.excludes for above in upwards(path))


def task_name(verb: str, folder: str) -> str:
    return f"{verb}:{folder or '.'}"


@query
def _named(view: View, patterns: tuple[str, ...]) -> tuple[str, ...]:
    by_name = _by_name(view)
    found = [path for pattern in patterns for name in fnmatch.filter(by_name, pattern) for path in by_name[name]]
    wanted = (path for path in set(found) if _NO_PROJECTS.isdisjoint(path.split("/")[:-1]))
    return tuple(sorted(wanted, key=lambda path: (path.count("/"), path)))


@query
def _by_name(view: View) -> Mapping[str, list[str]]:
    by_name: dict[str, list[str]] = {}
    for path, mode in view.files("").items():
        if mode not in (FOLDER, SUBMODULE):
            by_name.setdefault(path.rpartition("/")[2], []).append(path)
    return by_name
