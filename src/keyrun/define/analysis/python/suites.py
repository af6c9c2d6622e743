"""A project's tests: which files they are in, how pytest is set up for them, and what runs them."""

import fnmatch
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyrun.define.analysis import formats
from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.python import setup
from keyrun.define.analysis.python.manifests import table
from keyrun.define.analysis.python.sources import Scan, scans
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import FOLDER, is_within, join

CONFIGURATIONS = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
"""In the order in which pytest looks."""
TEST_FOLDERS = ("test", "tests", "testing")
TEST_FILES = ("test_*.py", "*_test.py")
UNITTEST_FILES = ("test.py", "tests.py", "tests_*.py")

_FOR_DOCUMENTS = re.compile(
    r"--(?:doctest-(?:modules|glob|only|plus|rst)|xdoctest|markdown-docs|codeblocks|nbmake|nbval)"
)
_NEVER_ENTERED = ("*.egg", ".*", "_darcs", "build", "CVS", "dist", "node_modules", "venv", "{arch}")


class Settings(NamedTuple):
    path: str | None = None
    testpaths: tuple[str, ...] = ()
    """Patterns, from the repository's root."""
    pythonpath: tuple[str, ...] = ()
    python_files: tuple[str, ...] = TEST_FILES
    norecursedirs: tuple[str, ...] = _NEVER_ENTERED
    addopts: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    """Of all that is set."""
    words: tuple[str, ...] = ()
    """In all of the values."""

    @property
    def runs_doctests(self) -> bool:
        return collects_documents(self.addopts)


class Suite(NamedTuple):
    files: tuple[str, ...]
    paths: tuple[str, ...]
    """Where pytest starts."""
    for_pytest: tuple[str, ...]
    """Those files that no other runner would run in full."""
    has_unittest_names: bool
    """Such as tests.py, which pytest passes over unless it is told."""


def collects_documents(options: Iterable[str]) -> bool:
    """Whether these options have pytest or a plugin take tests from files that are not named as tests."""
    return any(map(_FOR_DOCUMENTS.match, options))


@query
def settings(view: View, folder: str) -> Settings:
    for path in (join(above, name) for above in upwards(folder) for name in CONFIGURATIONS):
        if view.is_file(path) and (written := _section(view, path)) is not None:
            with formats.reading(path):
                values = {key: _words(value) for key, value in written.items()}
            places = {
                key: tuple(
                    found for word in values[key] if (found := resolve(posixpath.dirname(path), word)) is not None
                )
                for key in ("testpaths", "pythonpath")
                if key in values
            }
            plain = {key: values[key] for key in ("python_files", "norecursedirs", "addopts") if key in values}
            everything = tuple(word for words in values.values() for word in words)
            return Settings(path, **places, **plain, names=tuple(values), words=everything)
    return Settings()


@query
def suite(view: View, folder: str, others: tuple[str, ...]) -> Suite:
    """`others` are folders inside it whose tests are not its own."""
    found = settings(view, folder)
    starts = own_testpaths(view, folder) or [folder]
    starts = [start for start in starts if not any(is_within(start, other) for other in others)]
    patterns = found.python_files if found.path else (*TEST_FILES, *UNITTEST_FILES)
    files: dict[str, bool] = {}
    for start in starts:
        files |= (
            _tests_in(view, start, patterns, found.norecursedirs, others) if view.is_folder(start) else {start: True}
        )
    for_pytest = tuple(sorted(path for path, needs_pytest in files.items() if needs_pytest))
    unusual = not found.path and not all(_matches(path, TEST_FILES) for path in files)
    return Suite(tuple(sorted(files)), tuple(starts), for_pytest, unusual)


def own_testpaths(view: View, folder: str) -> list[str]:
    """pytest heeds them only when it is started beside its settings."""
    found = settings(view, folder)
    is_here = found.path is not None and posixpath.dirname(found.path) == folder
    return [path for pattern in found.testpaths for path in expanded(view, pattern)] if is_here else []


def unittest_start(view: View, folder: str, files: tuple[str, ...]) -> str | None:
    """The folder from which unittest would find every one of the files, if there is one."""
    starts = {_above_packages(view, posixpath.dirname(path), folder) for path in files}
    named_well = all(posixpath.basename(path).startswith("test") for path in files)
    return starts.pop() if named_well and len(starts) == 1 else None


def with_test_cases(view: View, files: Iterable[str]) -> tuple[str, ...]:
    return tuple(path for path in files if scans(view, posixpath.dirname(path))[path].has_test_cases)


def django_start(view: View, folder: str, files: tuple[str, ...]) -> str | None:
    """The folder of a manage.py that has all of the files below it, if there is one."""
    places = (above for above in upwards(posixpath.dirname(files[0])) if is_within(above, folder))
    scripts = (join(above, "manage.py") for above in places if all(is_within(path, above) for path in files))
    found = (path for path in scripts if view.is_file(path) and "django" in view.text(path))
    return next(map(posixpath.dirname, found), None)


def django_labels(view: View, start: str, files: Iterable[str]) -> tuple[str, ...]:
    """Django passes with no test at all, and looks only at test*.py, in packages. So the other modules are named."""
    missed = [path for path in files if unittest_start(view, start, (path,)) != start]
    modules = [path.removeprefix(start).lstrip("/").removesuffix(".py").replace("/", ".") for path in missed]
    return (".", *modules) if modules else ()


def expanded(view: View, pattern: str) -> list[str]:
    """The paths that a glob from the root matches."""
    found = [""]
    for part in filter(None, pattern.split("/")):
        if part == "**":
            found = [below for folder in found for below in _folders(view, folder)]
        else:
            found = [join(folder, name) for folder in found for name in fnmatch.filter(view.children(folder), part)]
    return sorted(set(found))


def _folders(view: View, folder: str) -> Iterator[str]:
    yield folder
    for name, mode in view.children(folder).items():
        if mode == FOLDER:
            yield from _folders(view, join(folder, name))


def _above_packages(view: View, folder: str, top: str) -> str:
    return next(above for above in upwards(folder) if above in (top, "") or not view.mode(join(above, "__init__.py")))


@query
def _tests_in(
    view: View, folder: str, patterns: tuple[str, ...], skipped: tuple[str, ...], others: tuple[str, ...]
) -> dict[str, bool]:
    """By path: whether it takes pytest to run the file."""
    entries = view.children(folder)
    named = [path for name in entries if name.endswith(".py") and _matches(path := join(folder, name), patterns)]
    scanned = scans(view, folder) if named else {}
    found = {
        path: _needs_pytest(scanned[path])
        for path in named
        if path in scanned and _has_tests(path, scanned[path], patterns)
    }
    for name, mode in entries.items():
        if mode == FOLDER and (path := join(folder, name)) not in others and not _matches(path, skipped):
            found |= _tests_in(view, path, patterns, skipped, others)
    return dict.fromkeys(found, True) if "conftest.py" in entries else found


def _has_tests(path: str, found: Scan, patterns: tuple[str, ...]) -> bool:
    is_a_guess = UNITTEST_FILES[0] in patterns[1:] and not _matches(path, TEST_FILES)
    return found.has_tests and (found.has_test_cases or not is_a_guess)


def _needs_pytest(found: Scan) -> bool:
    return found.has_plain_tests or "pytest" in found.imports


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    name = posixpath.basename(path)
    return any(
        fnmatch.fnmatchcase(f"/{path}", f"*/{pattern}") if "/" in pattern else fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
    )


def _section(view: View, path: str) -> formats.Table | None:
    name = posixpath.basename(path)
    if name == "pyproject.toml":
        tools = table(view.parsed(path, formats.toml), "tool")
        return table(tools, "pytest.ini_options") or table(tools, "pytest") if "pytest" in tools else None
    if name.endswith(".toml"):
        return table(view.parsed(path, formats.toml), "pytest")
    sections = view.parsed(path, setup.ini)
    return sections.get("tool:pytest" if name == "setup.cfg" else "pytest", {} if "pytest" in name else None)


def _words(value: object) -> tuple[str, ...]:
    if isinstance(value, list):
        return tuple(map(str, value))
    try:
        return tuple(shlex.split(str(value)))
    except ValueError:  # prose, such as a marker's description
        return tuple(str(value).split())
