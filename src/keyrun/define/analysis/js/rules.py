"""What @keyrun//js:v1 asks."""

import re
from typing import NamedTuple

from keyrun.define.analysis.inputs import FileSet, file_set, upwards
from keyrun.define.analysis.js import builds, jobs, manifests, versions
from keyrun.define.analysis.js import install as js_install
from keyrun.define.analysis.js import tests as js_tests
from keyrun.define.analysis.js.install import Install
from keyrun.define.analysis.js.reach import Job, reach
from keyrun.define.analysis.js.scripts import preparation, script
from keyrun.define.analysis.js.versions import Manager
from keyrun.define.analysis.js.workspace import MANIFEST, PNPM_SETTINGS, as_json, package, packages, root_of, workspace
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.errors import DefinitionError, did_you_mean
from keyrun.model.files import join


class Setup(NamedTuple):
    root: str
    toolchains: tuple[str, ...]
    manager: Manager


class Run(NamedTuple):
    inputs: FileSet
    install: Job | None
    """What to ask `install` for. It is the same for all that share one."""
    generators: tuple[str, ...]
    programs: tuple[str, ...]
    bins: tuple[str, ...]
    """Members' programs, which installing would have made executable."""
    selection: tuple[str, ...]
    """Arguments that keep the runner to one package."""
    outputs: tuple[str, ...]
    runner: str


@query
def setup(view: View, workdir: str) -> Setup:
    root = root_of(view, _folder(view, workdir))
    return Setup(root, versions.toolchains(view, root), versions.manager(view, root))


def install(view: View, root: str, asked: tuple[str, str, str, str | None, tuple[str, ...]] | None) -> Install:
    job = asked and Job(*asked)
    shared = job and jobs.installs(view, root).get(job)
    return js_install.install(view, root, shared[1] if shared else job and reach(view, job).wanted)


@query
def run(view: View, kind: str, workdir: str, name: str, only: str | None, args: tuple[str, ...], whole: bool) -> Run:
    folder = _folder(view, workdir)
    if name not in (scripts := package(view, folder).scripts):
        hint = did_you_mean(name, scripts, "Name one of its scripts, or another folder as workdir.")
        raise DefinitionError("missing_input", f'{join(folder, MANIFEST)} has no script "{name}"', hint)
    root = root_of(view, folder)
    job = Job(kind, folder, name, None if only is None else _folder(view, only), args)
    found = reach(view, job)
    is_sliced = not whole and found.wanted is not None and js_install.can_slice(view, root)
    bins = (path for member in found.members - {root} for path in package(view, member).bins.values())
    return Run(
        _inputs(view, job),
        jobs.installs(view, root).get(job, (job,))[0] if is_sliced else None,
        preparation(view, folder).generators,
        tuple(sorted(found.programs)),
        tuple(sorted(bins)),
        _selection(view, job),
        builds.outputs(view, folder) if kind == "build" else (),
        script(view, folder, name).runner,
    )


def _folder(view: View, written: str) -> str:
    folder = resolve("", written)
    if folder is None or not any(view.is_file(join(folder, name)) for name in (MANIFEST, PNPM_SETTINGS)):
        hint = 'Give the folder of a package, such as workdir = "packages/web".'
        raise DefinitionError("missing_file", f'there is no {MANIFEST} in "{written}"', hint)
    return folder


@query
def _inputs(view: View, job: Job) -> FileSet:
    space, found = workspace(view, root_of(view, job.folder)), reach(view, job)
    paths, generated = set(found.paths), {}
    called = script(view, job.folder, job.script)
    # Yarn and Bun check the manifests against the lockfile, and a script that fans out runs the members' own.
    is_exact = space.manager in ("yarn", "bun") or called.fans_out
    if job.kind == "build" or "npm_package_" in called.text:  # bundlers write the version into what they build
        paths.add(join(job.folder, MANIFEST))
    if space.manager in ("yarn", "bun"):
        paths.update(join(space.root, name) for name in js_install.SETTINGS)
        paths.update(filter(None, [space.lockfile]))
    kept: dict[str, set[str]] = {}
    for folder, name in found.wanted or ():
        kept.setdefault(folder, set()).add(name)
    for folder, each in packages(view, space.root).items():
        path = join(folder, MANIFEST)
        if is_exact or not paths.isdisjoint(upwards(path)):
            paths.add(path)
        elif folder in found.members or folder in kept or folder in (space.root, job.folder):
            names = each.develops_with if found.wanted is None else frozenset(kept.get(folder, ()))
            scripts = frozenset(each.scripts) if found.spawns else called.names if folder == job.folder else frozenset()
            generated[path] = manifests.for_running(view, folder, scripts, names)
        elif job.only is not None:  # the root's configuration may list it
            generated[path] = as_json({"name": each.name} if each.name else {})
    paths.add(join(space.root, ".npmrc"))
    if view.is_file(path := join(space.root, PNPM_SETTINGS)) and paths.isdisjoint(upwards(path)):
        generated[path] = manifests.pnpm_settings_for_running(view, space.root)
    return file_set(view, paths, generated)


def _selection(view: View, job: Job) -> tuple[str, ...]:
    if job.only is None:
        return ()
    runner, space = script(view, job.folder, job.script).runner, workspace(view, job.folder)
    if not runner or job.only not in space.folders:
        message = f'"{job.script}" cannot be kept to the tests of "{job.only or "."}"'
        hint = "That takes a member of the workspace, and a script at its root that is one call of vitest or jest."
        raise DefinitionError("missing_input", message, hint)
    starts = [f"/workspace/{start}" for start in js_tests.filters(view, job.folder, job.only)]
    is_sure = js_tests.surely_has_tests(view, job.folder, job.script, job.only)
    patterns = starts if runner == "vitest" else ["^" + re.sub(r"([^\w/-])", r"\\\1", start) for start in starts]
    return f"--passWithNoTests={'false' if is_sure else 'true'}", *patterns
