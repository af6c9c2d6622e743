"""npm, pnpm, Yarn and Bun packages and workspaces: a task for each package and script."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress

from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.js import jobs as js_jobs
from keyrun.define.analysis.js import tests, versions
from keyrun.define.analysis.js.builds import build_script
from keyrun.define.analysis.js.scripts import preparation, script
from keyrun.define.analysis.js.sources import test_part
from keyrun.define.analysis.js.workspace import (
    MANIFEST,
    PNPM_SETTINGS,
    is_left_out,
    package,
    packages,
    relative,
    workspace,
)
from keyrun.define.analysis.view import View, query
from keyrun.define.discovery.calls import Call, Note, Scope, Toolchains, task_name
from keyrun.model.errors import DefinitionError
from keyrun.model.files import join

_TEST_SCRIPT = re.compile(r"test(?:[:-].*)?")
_VARIANT = re.compile(r"[:-](?:(?:watch|cov|debug|update|snap)|(?:dev|ui)(?:[:-]|$)|(?:ci|run|all)$)")


def discover(view: View, scope: Scope) -> Iterator[Call | Note]:
    roots: list[str] = []
    for folder in dict.fromkeys(map(posixpath.dirname, scope.find(view, MANIFEST, PNPM_SETTINGS))):
        if any(folder in workspace(view, root).members for root in roots):
            continue
        outer = next((above for above in upwards(folder)[1:] if above in roots), None)
        inner = relative(folder, outer or "")
        if "/." in f"/{inner}" or (outer is not None and is_left_out(view, outer, folder)):
            continue
        if js_jobs.is_sample(inner) or test_part(inner):
            is_one_of_many = js_jobs.is_sample(posixpath.dirname(inner)) or test_part(inner) not in (None, inner)
            yield from () if is_one_of_many else _passed_over(view, folder)
            continue
        has_tests = view.is_file(join(folder, MANIFEST)) and js_jobs.test_script(view, folder)
        if outer is None or (has_tests and workspace(view, folder).lockfile):
            roots.append(folder)
            yield from _workspace(view, scope, folder)
        elif has_tests:
            message = (
                "this package has tests, but no lockfile and no place in a workspace, so it is taken for a fixture."
            )
            yield Note(join(folder, MANIFEST), f"{message} {_to_run('js_test', 'test', folder, 'test')}")


def _passed_over(view: View, folder: str) -> Iterator[Note]:
    with suppress(DefinitionError):  # a template's manifest need not be JSON
        name = view.is_file(path := join(folder, MANIFEST)) and js_jobs.test_script(view, folder)
        if name and workspace(view, folder).lockfile:
            message = "this package has tests, but its folder's name marks it as an example or a fixture."
            yield Note(path, f"{message} {_to_run('js_test', 'test', folder, name)}")


@query
def _workspace(view: View, scope: Scope, root: str) -> tuple[Call | Note, ...]:
    jobs = js_jobs.jobs(view, root)
    toolchains = Toolchains("NODE", versions.toolchains(view, root))
    found: list[Call | Note] = []
    for verb, job, builds in jobs.planned:
        own = job.folder if job.only is None else job.only
        if scope.holds(join(own, MANIFEST)):
            fields: dict[str, object] = {"name": task_name(verb, own)}
            fields |= {"workdir": job.folder} if job.folder else {}
            fields |= {"script": job.script} if job.script != job.kind else {}
            fields |= {"only": job.only or "."} if job.only is not None else {}
            if deps := [task_name("build", folder) for folder in builds if scope.holds(join(folder, MANIFEST))]:
                fields["deps"] = deps
            found.append(Call("js:v1", f"js_{job.kind}", fields | {"toolchains": toolchains}, join(own, MANIFEST)))
    for job, lacking in jobs.unbuildable:
        if scope.holds(path := join(job.folder, MANIFEST)):
            message = f'"{job.script}" is left out: it needs "{lacking}" built, which has no build script of its own.'
            advice = _to_run(f"js_{job.kind}", job.script, job.folder, job.script, ", deps = […]")
            found.append(Note(path, f"{message} {advice}"))
    members = workspace(view, root).members
    is_built = any(each.verb == "build" and each.job.folder == root for each in jobs.planned)
    if members and not is_built and (name := build_script(view, root)):
        message = f'"{name}" is left out, as it builds the whole workspace and no test needs that.'
        found.append(Note(join(root, MANIFEST), f"{message} {_to_run('js_build', 'build', root, name)}"))
    for folder in packages(view, root):
        found += _left_out(view, folder) if scope.holds(join(folder, MANIFEST)) else ()
    return tuple(found)


@query
def _left_out(view: View, folder: str) -> tuple[Note, ...]:
    path, chosen = join(folder, MANIFEST), js_jobs.test_script(view, folder)
    planned = filter(None, [chosen, build_script(view, folder), *js_jobs.checks(view, folder).values()])
    covered = {name for each in planned for name in script(view, folder, each).names}
    asked, usual = _asked_from_above(view, folder), script(view, folder, "test")
    names = (name for name in package(view, folder).scripts if _TEST_SCRIPT.fullmatch(name) or name in asked)
    runs = {name: script(view, folder, name) for name in names if name not in covered}
    runs = {name: run for name, run in runs.items() if run.is_worth_running and not run.only_fans_out}
    in_browser = [name for name in runs if tests.needs_browser(view, folder, name)]
    has_original = chosen is not None or usual.fans_out or bool(in_browser)
    variants = {name for name in runs if has_original and _VARIANT.search(name) and name not in asked}
    browser = [name for name in in_browser if name not in variants] or (in_browser if chosen is None else [])
    done = {command for name in covered for command in script(view, folder, name).commands}
    called = {other for name, run in runs.items() for other in run.names - {name} if name not in browser}
    others = [name for name in runs if name not in (*in_browser, *called, *variants)]
    others = [name for name in others if not done.issuperset(runs[name].commands)]
    notes = []
    if browser:
        instead = f' Only "{chosen}" runs.' if chosen else ""
        advice = _to_run("js_test", "browser", folder, browser[-1], ", root = oci_root(…)")
        notes.append(f"TESTS ARE LEFT OUT: {_listed(browser)} would need a browser.{instead} {advice}")
    if chosen is None and usual.watches:
        notes.append('TESTS ARE LEFT OUT: "test" waits for changes. Add a script "test:ci" that runs them once.')
    if others:
        notes.append(f"no task runs {_listed(others)}. {_to_run('js_test', others[0], folder, others[0])}")
    if unknown := [name for name in preparation(view, folder).unknown if name.endswith("install")]:
        advice = "If tasks need what it writes, make it a js_build() with outputs, and add that with extra_deps."
        notes.append(f"installing does not run {_listed(unknown)}. {advice}")
    return tuple(Note(path, note) for note in notes)


def _asked_from_above(view: View, folder: str) -> set[str]:
    """Words that may name its scripts, where the tests of a package above it only start others' scripts."""
    outer = (above for above in upwards(folder)[1:] if view.is_file(join(above, MANIFEST)))
    runs = (script(view, above, "test") for above in outer)
    return {word for run in runs if run.only_fans_out for command in run.commands for word in command[1:]}


def _listed(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _to_run(rule: str, verb: str, folder: str, name: str, more: str = "") -> str:
    place = f', workdir = "{folder}"' if folder else ""
    return f'To run it, write {rule}(name = "{task_name(verb, folder)}"{place}, script = "{name}"{more}).'
