"""What @keyrun//python:v1 asks."""

import posixpath
import re
from typing import Any, NamedTuple

import tomli_w

from keyrun.define.analysis import formats, mentions
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.inputs import FileSet, file_set, found_upwards, upwards
from keyrun.define.analysis.python import builds as python_builds
from keyrun.define.analysis.python import files, installs, versions
from keyrun.define.analysis.python.choice import for_tests
from keyrun.define.analysis.python.graph import Request, graph
from keyrun.define.analysis.python.layout import import_roots, inner_projects, projects, workspace_root
from keyrun.define.analysis.python.locks import lock_of
from keyrun.define.analysis.python.manifests import project
from keyrun.define.analysis.python.suites import (
    CONFIGURATIONS,
    TEST_FILES,
    collects_documents,
    django_labels,
    django_start,
    settings,
    unittest_start,
    with_test_cases,
)
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.errors import DefinitionError
from keyrun.model.files import is_within, join

_TOOL_SETTINGS = (
    *(".flake8", ".gitignore", ".importlinter", ".isort.cfg", ".mypy.ini", ".pylintrc", ".ruff.toml", "mypy.ini"),
    *("pyrightconfig.json", "ruff.toml", "ty.toml"),
)
_NOT_FOR_TESTS: Table = {
    "dependency-groups": {},
    "project": {name: {} for name in ("dependencies", "optional-dependencies", "version")},
    "tool": {name: {} for name in ("poetry", "ruff", "tox", "uv")},
}


class Environment(NamedTuple):
    install: installs.Install
    builds: tuple[str, ...]
    path: tuple[str, ...]
    """Where the projects that are not installed are imported from."""


class Runner(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    start: str = "."
    """Where it starts, from the project's folder."""


def project_of(view: View, workdir: str) -> str:
    folder = resolve("", workdir)
    if folder is None or (folder and not view.is_folder(folder)):
        hint = 'Give the project\'s folder as workdir, such as workdir = "services/api".'
        raise DefinitionError("missing_file", f'there is no folder "{workdir}"', hint)
    if any(view.is_file(join(folder, name)) for name in ("pyproject.toml", "requirements.txt")):
        return folder
    return next((above for above in upwards(folder) if above in projects(view)), folder)


def toolchains(view: View, request: tuple[Any, ...]) -> tuple[str, ...]:
    return versions.toolchains(view, Request(*request))


@query
def environment(view: View, request: tuple[Any, ...], python: str) -> Environment:
    """`python` is the toolchain that was asked for, if any was."""
    asked = Request(*request)
    version = re.match(r"python@(3\.\d+(?:\.\d+)?)", python) or re.match(
        r"python@([\d.]+)", toolchains(view, request)[0]
    )
    folders = sorted(graph(view, asked).projects)
    builds = [folder for folder in folders if python_builds.is_installed(view, folder)]
    path = [root for folder in folders if folder not in builds for root in import_roots(view, folder)]
    install = installs.install(view, asked, version[1] if version else "")
    return Environment(install, tuple(builds), tuple(sorted(path, key=lambda root: not is_within(root, asked.folder))))


def build(view: View, folder: str) -> python_builds.Build:
    return python_builds.build(view, folder)


@query
def runner(view: View, folder: str) -> Runner:
    found, own = files.own_suite(view, folder), project(view, folder)
    root, is_locked = workspace_root(view, folder), lock_of(view, folder) is not None
    chosen = [each for place in {folder, root} for each in for_tests(view, place, is_locked).needs]
    listed = [*own.needs, *chosen, *(each for needs in own.extras.values() for each in needs)]
    has_conftest = any(found_upwards(view, path, "conftest.py") for path in (folder, *found.for_pytest))
    uses_pytest = settings(view, folder).path or has_conftest or any("pytest" in each.name for each in listed)
    if found.files and not uses_pytest:
        # pytest alone cannot run Django's tests, so a stray script with a test_ function does not decide.
        cases = with_test_cases(view, found.files)
        if (cases or not found.for_pytest) and (start := django_start(view, folder, cases or found.files)) is not None:
            return Runner("django", django_labels(view, start, cases), _from(folder, start))
        if not found.for_pytest and (start := unittest_start(view, folder, found.files)) is not None:
            return Runner("unittest", ("discover", "-s", _from(folder, start)))
    others = files.left_to_others(view, folder)
    ignored = [other for other in others if any(is_within(other, path) for path in found.paths)]
    paths = [_from(folder, path) for path in found.paths] if inner_projects(view, folder) else []
    options = [f"--ignore={_from(folder, other)}" for other in ignored]
    if found.has_unittest_names:
        names = {posixpath.basename(path) for path in found.files if not posixpath.basename(path).startswith("test_")}
        options.append(f"--override-ini=python_files={' '.join(sorted({*TEST_FILES, *names}))}")
    return Runner("pytest", (*options, *paths))


@query
def test_inputs(view: View, request: tuple[Any, ...], args: tuple[str, ...]) -> FileSet:
    """`args` are those that were given by hand."""
    asked = Request(*request)
    paths = _sources(view, asked)
    words = [word.partition("::")[0] for arg in args for word in (arg, arg.partition("=")[2])]
    paths.update(mentions.mentioned(view, [*filter(mentions.names_something, words)], [asked.folder]))
    if collects_documents(args):
        paths.update(files.documents_of(view, asked.folder))
    configs = found_upwards(view, asked.folder, *CONFIGURATIONS, ".coveragerc")
    # A workspace's root lists everybody's dependencies beside pytest's settings.
    unread = [path for path in configs if path.endswith("pyproject.toml") and paths.isdisjoint(upwards(path))]
    cut = {path: tomli_w.dumps(_without(view.parsed(path, formats.toml), _NOT_FOR_TESTS)) for path in unread}
    return file_set(view, paths.union(configs).difference(cut), cut)


@query
def command_inputs(view: View, request: tuple[Any, ...]) -> FileSet:
    asked = Request(*request)
    configs = found_upwards(view, asked.folder, *CONFIGURATIONS, *_TOOL_SETTINGS)
    return file_set(view, _sources(view, asked).union(configs, [asked.folder]))


def _sources(view: View, asked: Request) -> set[str]:
    found = (files.reached(view, folder, folder == asked.folder) for folder in graph(view, asked).projects)
    return {path for each in found for path in each.paths}


def _without(document: Table, unwanted: Table) -> Table:
    kept = {key: value for key, value in document.items() if unwanted.get(key) != {}}
    return kept | {key: _without(kept[key], unwanted[key]) for key in unwanted if isinstance(kept.get(key), dict)}


def _from(folder: str, path: str) -> str:
    relative = posixpath.relpath(f"/{path}", f"/{folder}")
    return f"./{relative}" if relative.startswith(("-", "@")) else relative
