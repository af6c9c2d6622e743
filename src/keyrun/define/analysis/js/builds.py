"""Which packages have to be built before they can be used, and what their builds write."""

import posixpath

from keyrun.define.analysis import mentions
from keyrun.define.analysis.js import config
from keyrun.define.analysis.js.scripts import preparation, script
from keyrun.define.analysis.js.sources import CODE
from keyrun.define.analysis.js.workspace import MANIFEST, package, relative, root_of, workspace
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import is_within, join


@query
def build_script(view: View, folder: str) -> str | None:
    if not view.is_file(join(folder, MANIFEST)):
        return None
    names = ["build", "compile", *(["prepare"] if "prepare" in preparation(view, folder).unknown else [])]
    found = ((name, script(view, folder, name)) for name in names)
    return next((name for name, run in found if run.is_worth_running and not run.only_fans_out), None)


@query
def unbuilt(view: View, folder: str) -> tuple[str, ...]:
    """The folders and files that hold entry points which the tree lacks."""
    if not view.is_file(join(folder, MANIFEST)):
        return ()
    found = set()
    for written in package(view, folder).entry_points:
        path = resolve(folder, mentions.fixed_part(written))
        if written.endswith((".d.ts", ".d.mts", ".d.cts")) and not build_script(view, folder):
            continue
        if path is None or path == folder or not is_within(path, folder):
            continue
        if not any(view.mode(path + suffix) for suffix in ("", ".js", ".json")):
            first, _, rest = relative(path, folder).partition("/")
            if rest or "*" in written or first.endswith(CODE) or "." not in first:
                is_stem = not rest and "." not in first and any(view.mode(path + suffix) for suffix in CODE)
                found.add(f"{path}.js" if is_stem else join(folder, first))
    return tuple(sorted(found))


@query
def outputs(view: View, folder: str) -> tuple[str, ...]:
    """Of the package's build. At a workspace's root, also what the members with no build of their own lack."""
    space = workspace(view, root_of(view, folder))
    others = [member for member in space.members if folder == space.root and not build_script(view, member)]
    return tuple(sorted({path for each in (folder, *others) for path in _written(view, each)} - {*space.folders}))


def _written(view: View, folder: str) -> set[str]:
    named = [resolve(folder, mentions.fixed_part(glob).lstrip("/")) for glob in package(view, folder).published]
    for name in filter(config.TYPESCRIPT.fullmatch, view.children(folder)):
        named += view.parsed(join(folder, name), config.typescript).out
    inner = (relative(path, folder).partition("/")[0] for path in named if path and is_within(path, folder))
    folders = {join(folder, name) for name in inner if name.replace("-", "").isalnum() and name.islower()}
    found = {path for path in folders if not view.mode(path) and posixpath.basename(path) != "node_modules"}
    found.update(unbuilt(view, folder))
    return found or {path for name in ("dist", "build") if not view.mode(path := join(folder, name))}
