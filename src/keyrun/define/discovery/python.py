"""Python projects and the members of uv workspaces: a task for each that has tests."""

import json
from collections.abc import Iterator
from contextlib import suppress

from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.python import files as python_files
from keyrun.define.analysis.python import graph, versions
from keyrun.define.analysis.python import rules as python
from keyrun.define.analysis.python.layout import MANIFESTS, inner_projects, inner_samples, projects
from keyrun.define.analysis.python.locks import lock_of
from keyrun.define.analysis.python.manifests import project
from keyrun.define.analysis.python.suites import suite
from keyrun.define.analysis.view import View, query
from keyrun.define.discovery.calls import Call, Note, Scope, Toolchains, task_name
from keyrun.model.errors import DefinitionError
from keyrun.model.files import join

_UNREAD = ("Pipfile", "pdm.lock", "pylock.toml")


def discover(view: View, scope: Scope) -> Iterator[Call | Note]:
    for folder in projects(view):
        if scope.holds(folder):
            yield from _discovered(view, folder)
    for sample in inner_samples(view, ""):
        if scope.holds(sample) and _has_tests_that_nothing_runs(view, sample):
            write = f'python_test(name = "{task_name("test", sample)}", workdir = "{sample}")'
            yield Note(sample, f"this looks like an example, so its tests are left out. To run them, write {write}.")


@query
def _has_tests_that_nothing_runs(view: View, sample: str) -> bool:
    outer = next((above for above in upwards(sample) if above in projects(view)), None)
    with suppress(DefinitionError):  # a template's manifest need not be TOML
        ours = () if outer is None else python_files.own_suite(view, outer).files
        return not set(suite(view, sample, inner_projects(view, sample)).files).issubset(ours)
    return False


@query
def _discovered(view: View, folder: str) -> tuple[Call | Note, ...]:
    own, name = project(view, folder), task_name("test", folder)
    files = python_files.own_suite(view, folder).files
    marks = [path for each in (*MANIFESTS, "requirements.txt") if view.is_file(path := join(folder, each))]
    source = next(iter([*marks, *files]), folder)
    fields: dict[str, object] = {"name": name} | ({"workdir": folder} if folder else {})
    by_hand = f'python_test(name = "{name}", workdir = "{folder or "."}"'

    if not files and not (own.name and python_files.has_only_doctests(view, folder)):
        if own.name and not inner_projects(view, folder) and set(projects(view)).isdisjoint(upwards(folder)[1:]):
            advice = f'{by_hand}, args = ["PATH"])'
            return (Note(source, f"no Python tests were found. If it has some, write {advice}."),)
        return ()
    request = graph.Request(folder, with_pytest=python.runner(view, folder).name == "pytest")
    if missing := _unlisted_imports(view, request):
        advice = f'{by_hand}, packages = ["NAME"])'
        return (Note(source, f"the tests import {', '.join(missing)}, and nothing lists packages. Write {advice}."),)
    toolchains = Toolchains("PYTHON", python.toolchains(view, request))
    return (
        Call("python:v1", "python_test", fields | {"toolchains": toolchains}, source),
        *_notes(view, request, source),
    )


def _unlisted_imports(view: View, request: graph.Request) -> list[str]:
    """Where anything is listed, an unknown name may come with it."""
    found, folder = graph.graph(view, request), request.folder
    if found.needs or any(project(view, other).name or project(view, other).is_computed for other in found.projects):
        return []
    imports = graph.outside_imports(view, python_files.imported_by_tests(view, folder))
    here = python_files.names_in(view, python_files.reached(view, folder, True).paths)
    return sorted(imports - here - {"pytest", "_pytest"})


def _notes(view: View, request: graph.Request, source: str) -> Iterator[Note]:
    folder = request.folder
    for name in _UNREAD if lock_of(view, folder) is None else ():
        if view.is_file(path := join(folder, name)):
            yield Note(path, "this file is not read, so versions come from the manifest and requirements files alone.")
    if python.runner(view, folder).name == "django" and (plain := python_files.own_suite(view, folder).for_pytest):
        advice = "List pytest-django and its settings to have pytest run them all."
        yield Note(plain[0], f"manage.py runs only TestCase classes, and this file has other tests. {advice}")
    if hosts := versions.other_hosts(view, request):
        write = f'override("{task_name("venv", folder)}", hosts = {json.dumps(hosts)})'
        yield Note(source, f"some packages are fetched from an address of their own. To allow that, write {write}.")
