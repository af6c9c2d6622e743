"""The files from which other people's packages are installed. They hold only what the project reaches."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import tomli_w

from keyrun.define.analysis.formats import Table, toml
from keyrun.define.analysis.inputs import FileSet, file_set
from keyrun.define.analysis.python import poetry, uv
from keyrun.define.analysis.python.graph import Graph, Request, graph, sources
from keyrun.define.analysis.python.layout import members, workspace_root
from keyrun.define.analysis.python.locks import Lock, lock_of, pins
from keyrun.define.analysis.python.manifests import project, pyproject, table
from keyrun.define.analysis.python.needs import Need
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.contract import WORKSPACE
from keyrun.model.files import join

FOLDER = ".keyrun/python"
"""Where the generated files are, and where the commands start."""

_FOR_BUILDS = (
    *("build-constraint-dependencies", "config-settings", "config-settings-package", "extra-build-dependencies"),
    *("extra-build-variables", "no-binary-package", "no-build-isolation-package"),
)
_FOR_RESOLVING = (
    *("constraint-dependencies", "exclude-dependencies", "exclude-newer", "extra-index-url", "index", "index-strategy"),
    *("index-url", "override-dependencies", "prerelease"),
)


class Install(NamedTuple):
    inputs: FileSet
    commands: tuple[tuple[str, ...], ...]
    computed: tuple[tuple[str, tuple[str, ...]], ...]
    """Projects, with their extras, whose built metadata adds to the requirements of the last command."""
    notes: tuple[str, ...]


@query
def install(view: View, request: Request, python: str) -> Install:
    found, lock = graph(view, request), lock_of(view, request.folder)
    wanted = [*found.needs, *found.unlisted]
    pinned, loose = [each for each in wanted if pins(lock, each)], [each for each in wanted if not pins(lock, each)]
    settings = _settings(view, request.folder)
    stand_in: Table = {"project": dict(uv.STAND_IN), "tool": {"uv": _only(settings, _FOR_BUILDS)}}
    files: dict[str, str] = {}
    paths: list[str] = []
    commands: list[tuple[str, ...]] = []

    if isinstance(lock, uv.Lock) and not lock.can_be_cut:
        paths += _whole_workspace(view, lock)
        commands.append(_sync_whole(view, request.folder, found, lock))
        loose = list(found.unlisted)
    elif isinstance(lock, uv.Lock) and pinned:
        packages = uv.reached(lock, pinned)
        files["uv.lock"] = tomli_w.dumps({"version": 1, "requires-python": ">=3.7", "package": packages})
        stand_in["project"]["requires-python"] = ">=3.7"
        paths += uv.local_files(packages)
        commands.append(("uv", "sync", "--frozen"))
    elif isinstance(lock, poetry.Lock):
        exact = [line for each in poetry.reached(lock, pinned, python) for line in poetry.pinned(lock, *each)]
        files["locked-requirements.txt"] = _lines(exact)
        paths += [each.path for each in exact if each.path] + [lock.path] * (not lock.is_known)
        # Hashes say which file is meant, so it does not matter which index has it.
        commands += [
            ("uv", "pip", "install", "--no-deps", "--index-strategy=unsafe-best-match", "-r", "locked-requirements.txt")
        ] * bool(exact)

    computed = [] if isinstance(lock, uv.Lock) else [*found.projects.items()]
    computed = [(folder, extras) for folder, extras in computed if project(view, folder).is_computed]
    if computed or any(each.name or each.url for each in loose if not each.is_constraint):
        elsewhere = _sources(view, found, loose)
        stand_in["project"]["dependencies"] = sorted({_standard(n).line() for n in loose if n.name in elsewhere})
        stand_in["tool"]["uv"] |= _only(settings, _FOR_RESOLVING) | {"sources": elsewhere}
        files |= _unpinned(view, request.folder, found, [each for each in loose if each.name not in elsewhere])
        paths += [each.path for each in loose if each.path]
        command = ("uv", "pip", "install", "-r", "requirements.txt", "-c", "constraints.txt", "--excludes", "own.txt")
        commands.append(command + ("-r", "pyproject.toml") * bool(elsewhere))
    files["pyproject.toml"] = tomli_w.dumps(stand_in)
    inputs = file_set(view, paths, {f"{FOLDER}/{name}": text for name, text in files.items()})
    return Install(inputs, tuple(commands), tuple(computed), tuple(_notes(request.folder, lock, found, loose)))


def _unpinned(view: View, folder: str, found: Graph, loose: list[Need]) -> dict[str, str]:
    written = pyproject(view, folder).get("tool", {}).get("poetry", {}).get("source", ())
    indexes = [Need("", options=f"--extra-index-url {each['url']}") for each in written if "url" in each]
    # pytest needs pluggy, and pluggy's own tests must not get its last release.
    own = [Need(name) for other in found.projects if (name := project(view, other).name)]
    return {
        "requirements.txt": _lines(indexes + [each for each in loose if not each.is_constraint]),
        "constraints.txt": _lines([each._replace(extras=()) for each in loose if each.is_constraint]),
        "own.txt": _lines(own),
    }


def _lines(needs: list[Need]) -> str:
    """Options keep their order, which ranks indexes."""
    options = dict.fromkeys(each.line() for each in needs if not each.name)
    return "".join(f"{line}\n" for line in [*options, *sorted({_standard(each).line() for each in needs if each.name})])


def _standard(wanted: Need) -> Need:
    """Only Poetry can say "or". The last alternative is the newest, as people write them."""
    return wanted._replace(versions=wanted.versions.rpartition("||")[2])


def _settings(view: View, folder: str) -> Table:
    root = workspace_root(view, folder)
    own_file = view.parsed(path, toml) if view.is_file(path := join(root, "uv.toml")) else {}
    return table(pyproject(view, root), "tool.uv") | own_file


def _only(settings: Table, names: tuple[str, ...]) -> Table:
    return {name: settings[name] for name in names if name in settings}


def _sources(view: View, found: Graph, loose: list[Need]) -> Table:
    names = {each.name for each in loose if not each.url and not each.is_constraint}
    written = {name: entry for folder in reversed(found.projects) for name, (_, entry) in sources(view, folder).items()}
    kept = {name: entry for name, entry in written.items() if name in names and {"git", "url", "index"} & entry.keys()}
    return {name: {key: entry[key] for key in entry if key not in ("extra", "group")} for name, entry in kept.items()}


def _whole_workspace(view: View, lock: uv.Lock) -> Iterator[str]:
    root = posixpath.dirname(lock.path)
    yield from (lock.path, join(root, "uv.toml"))
    yield from (join(member, "pyproject.toml") for member in (root, *members(view, root)))
    places = (package.get("source", {}).get("path") for versions in lock.packages.values() for package in versions)
    yield from filter(None, (resolve(root, place) for place in places if place))


def _sync_whole(view: View, folder: str, found: Graph, lock: uv.Lock) -> tuple[str, ...]:
    root, own = posixpath.dirname(lock.path), project(view, folder)
    groups = [name for name in found.choice.groups if name in own.groups]
    extras = [name for name in found.choice.extras if name in own.extras]
    return (
        *("uv", "sync", "--frozen", "--no-install-local", "--directory", f"{WORKSPACE}/{root}"),
        *(["--all-packages"] if members(view, root) else []),
        *(f"--group={name}" for name in groups),
        *(f"--extra={name}" for name in extras),
    )


def _notes(folder: str, lock: Lock | None, found: Graph, loose: list[Need]) -> Iterator[str]:
    listed = [each for each in loose if each in found.needs and not each.is_constraint]
    if lock and (names := sorted({each.name + each.versions for each in listed if each.name and not each.marker})):
        yield f"{lock.path}: it does not pin {', '.join(names)}, so the newest that fits is installed. Lock again."
    for each in listed:
        if each.url.startswith("file:") and not each.url.startswith("file://"):
            place = each.url.removeprefix("file:")
            yield f'{folder or "."}: it needs "{place}", which is not among the repository\'s own files.'
