"""The scripts of a workspace that are worth running, the builds that each needs, and the installs that they share."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from keyrun.define.analysis.js import tests
from keyrun.define.analysis.js import tools as js_tools
from keyrun.define.analysis.js.builds import build_script, unbuilt
from keyrun.define.analysis.js.install import can_slice
from keyrun.define.analysis.js.parts import folders_by_name
from keyrun.define.analysis.js.reach import Job, Wanted, reach
from keyrun.define.analysis.js.scripts import delegate, script
from keyrun.define.analysis.js.workspace import package, packages, relative, workspace
from keyrun.define.analysis.view import View, query

MAX_INSTALLS = 4
"""For the builds and tests of one workspace. Linters use one more, of the whole lockfile."""
MAX_REPEATED = 12
"""Dependencies that those may install a second time. On vuejs/core, repeating more bought 2 points of hits."""

_UNIT_SCRIPTS = ("test:unit", "test-unit", "unit", "test:node", "test-node")
_CHECKS = {
    "lint": ("lint", "lint:check", "lint:js", "eslint"),
    "typecheck": ("typecheck", "type-check", "check-types", "check:types", "types:check", "lint:types", "tsc", "type"),
    "test-types": ("test:types", "test:type", "test:typescript"),
    "check": ("check",),
    "format-check": ("format:check", "format-check", "check-format", "prettier:check", "fmt:check"),
}
_SAMPLES = re.compile(r"(?:^|/)(?:examples?|samples?|demos?|templates?|playgrounds?|bench(?:marks?)?)(?:/|$)")


class Planned(NamedTuple):
    verb: str
    job: Job
    builds: tuple[str, ...]
    """Folders of the packages to build first."""


class Jobs(NamedTuple):
    planned: tuple[Planned, ...]
    unbuildable: tuple[tuple[Job, str], ...]
    """Each with a package that it needs built, and that has no build."""


def is_sample(path: str) -> bool:
    return bool(_SAMPLES.search(path))


@query
def test_script(view: View, folder: str) -> str | None:
    for name in ("test", *_UNIT_SCRIPTS, "test:ci", "test:run"):
        run = script(view, folder, name)
        if run.is_worth_running and not run.only_fans_out and not tests.needs_browser(view, folder, name):
            return delegate(view, folder, name, () if is_sample(folder) else checks(view, folder).values())
    return None


@query
def checks(view: View, folder: str) -> Mapping[str, str]:
    """Scripts by the verbs of their tasks."""
    found = {}
    for verb, names in _CHECKS.items():
        runs = ((name, script(view, folder, name)) for name in names)
        usable = (name for name, run in runs if run.is_a_check and not run.fans_out and not run.needs_browser)
        if name := next(usable, None):
            found[verb] = name
    return found


@query
def jobs(view: View, root: str) -> Jobs:
    space = workspace(view, root)
    candidates = [found for folder in packages(view, space.root) for found in _candidates(view, root, folder)]
    builds = {job.folder: job for verb, job in candidates if verb == "build"}
    order = {folder: _rank(view, root, job) for folder, job in builds.items()}
    planned, unbuildable = [], []
    for verb, job in candidates:
        needed, lacking = _to_build(view, root, job, builds)
        if job.kind == "build":  # packages may need each other, and tasks may not
            needed = {folder for folder in needed if order[folder] < order[job.folder]}
        if lacking and job.kind == "test" and root in builds:
            needed.add(root)
        elif lacking and job.folder != root and job.kind != "test":
            unbuildable.append((job, min(lacking)))
            continue
        planned.append(Planned(verb, job, tuple(sorted(needed))))
    dropped = {job.folder for job, _ in unbuildable if job.kind == "build"}
    # The root's own build usually builds every member over again.
    idle = {root} - {folder for each in planned for folder in each.builds} if space.members else set()
    kept = (each for each in planned if not (each.verb == "build" and each.job.folder in idle))
    return Jobs(
        tuple(each._replace(builds=tuple(sorted({*each.builds} - dropped))) for each in kept), tuple(unbuildable)
    )


@query
def installs(view: View, root: str) -> Mapping[Job, tuple[Job, Wanted]]:
    """For each job: the first that uses its install, and what that holds."""
    limit = MAX_INSTALLS if workspace(view, root).members else 1
    groups: dict[Wanted, list[Job]] = {}
    siblings = folders_by_name(view, root)
    for job in (each.job for each in jobs(view, root).planned if can_slice(view, root)):
        if (wanted := _wanted(view, job)) is not None:
            groups.setdefault(frozenset(pair for pair in wanted if pair[1] not in siblings), []).append(job)
        if len(groups) > limit:
            _merge_most_alike(groups)
    while _repeated(groups) > MAX_REPEATED:
        _merge_most_alike(groups)
    return {job: (min(listed, key=str), wanted) for wanted, listed in groups.items() for job in listed}


@query
def _wanted(view: View, job: Job) -> Wanted | None:
    return reach(view, job).wanted


def _repeated(groups: Mapping[Wanted, list[Job]]) -> int:
    names = [name for wanted in groups for name in {name for _, name in wanted}]
    return len(names) - len(set(names))


def _merge_most_alike(groups: dict[Wanted, list[Job]]) -> None:
    one, other = min(itertools.combinations(groups, 2), key=lambda pair: _cost_of_sharing(groups, *pair))
    merged = groups.pop(one) + groups.pop(other)
    groups.setdefault(one | other, []).extend(merged)


def _cost_of_sharing(groups: Mapping[Wanted, list[Job]], one: Wanted, other: Wanted) -> int:
    return len(groups[one]) * len(other - one) + len(groups[other]) * len(one - other)


@query
def _candidates(view: View, root: str, folder: str) -> tuple[tuple[str, Job], ...]:
    found = list(_tests(view, root, folder))
    if not is_sample(relative(folder, root)):
        if name := build_script(view, folder):
            found.append(("build", Job("build", folder, name)))
        found += [(verb, Job("lint", folder, name)) for verb, name in checks(view, folder).items()]
    return tuple(found)


def _tests(view: View, root: str, folder: str) -> Iterator[tuple[str, Job]]:
    name = test_script(view, folder)
    if name is None:
        return
    if folder == root and _members_run_them_all(view, root, name):
        return
    if folder != root or not tests.can_divide(view, root, name):
        yield "test", Job("test", folder, name)
        return
    runner = script(view, root, name).runner
    for each in workspace(view, root).folders:
        own = test_script(view, each) if each != root else None
        runs_them_itself = own is not None and runner in script(view, each, own).text
        if tests.has_tests(view, root, name, each) and not runs_them_itself:
            yield (runner if own else "test"), Job("test", root, name, each)


def _members_run_them_all(view: View, root: str, name: str) -> bool:
    """Whether the root's runner only gathers projects, each of which has a script that does the same for itself."""
    last = script(view, root, name).commands[-1]
    if last not in (("jest",), ("vitest",), ("vitest", "run")) or not tests.lists_projects(view, root, name):
        return False
    tested = [folder for folder in workspace(view, root).folders if tests.has_tests(view, root, name, folder)]
    scripts = ((folder, folder != root and test_script(view, folder)) for folder in tested)
    return bool(tested) and all(own and last[0] in script(view, folder, own).text for folder, own in scripts)


@query
def _used_as_built(view: View, job: Job) -> tuple[frozenset[str], bool]:
    """Those packages, and whether a configuration may lead imports of them to their sources."""
    found = reach(view, job)
    own = {job.folder} if job.kind == "build" else set()
    return found.built - own, job.kind == "test" and not found.words.isdisjoint(js_tools.ALIASING)


def _to_build(view: View, root: str, job: Job, builds: Mapping[str, Job]) -> tuple[set[str], set[str]]:
    used, is_aliased = _used_as_built(view, job)
    own = job.folder if job.only is None else job.only
    absent = {folder for folder in used if unbuilt(view, folder) or (folder == own and job.kind == "test")}
    if job.kind != "build" and build_script(view, job.folder) in script(view, job.folder, job.script).names:
        absent.discard(job.folder)
    lacking = {folder for folder in absent - builds.keys() if unbuilt(view, folder) and not is_aliased}
    return absent & builds.keys(), lacking - ({own} if job.kind != "test" else set())


def _rank(view: View, root: str, job: Job) -> tuple[bool, int, int, str]:
    """Lower for a package that is built earlier. Within a cycle, what the manifests say decides."""
    by_name, needed = folders_by_name(view, root), [job.folder]
    for folder in needed:
        named = {other for name in package(view, folder).needs for other in by_name.get(name, ())}
        needed += named.difference(needed)
    tools = sum(name in by_name for name in package(view, job.folder).develops_with)
    return job.folder == root, len(_used_as_built(view, job)[0] | {job.folder}), len(needed) + tools, job.folder
