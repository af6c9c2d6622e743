"""The Python, and the other toolchains, that a project's environment needs."""

import re
from collections.abc import Iterable, Iterator

from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.inputs import found_upwards
from keyrun.define.analysis.python import builds, poetry, uv
from keyrun.define.analysis.python import files as python_files
from keyrun.define.analysis.python.graph import Graph, Request, graph, sources
from keyrun.define.analysis.python.locks import Lock, lock_of, pins
from keyrun.define.analysis.python.manifests import project
from keyrun.define.analysis.python.markers import allows, latest_patch
from keyrun.define.analysis.versions import nearest_to, pinned_version
from keyrun.define.analysis.view import View, query

_PREFERRED = ("3.13", "3.12", "3.14", "3.11", "3.10", "3.9", "3.8", "3.15", "3.7")
"""A fixed order, so that a new release of Python changes no key. Most packages have wheels for the first."""
_NEVER_BUILT = {"psycopg2": ("gcc", "libpq"), "psycopg-c": ("gcc", "libpq"), "uwsgi": ("gcc",)}
"""Common packages that have no wheel for Linux, with what builds them."""
_IN_USE = re.compile(r"(?:FROM \S*python:|^python-|python-version:.*?)(3\.\d+.*)", re.MULTILINE)
_TAGS = re.compile(r"-([^-]+)-([^-]+)-([^-]+)\.whl$")


@query
def toolchains(view: View, request: Request) -> tuple[str, ...]:
    found, lock = graph(view, request), lock_of(view, request.folder)
    python = _pinned(view, request.folder) or _best(view, found, lock)
    locked = _locked(lock, found, python.partition("||")[0])
    others = {name for folder in found.projects for name in builds.compilers(view, folder)}
    others.update(*(python_files.reached(view, each, each == request.folder).programs for each in found.projects))
    others.update("git" for url in _addresses(view, found, locked) if url.startswith("git+"))
    names = {each.name for each in found.needs if not each.is_constraint} | {each["name"] for each in locked}
    others.update(*(_NEVER_BUILT.get(name, ()) for name in names))
    # A package with no wheel for any system is mostly plain Python.
    if any(_wheels(each) and not _has_wheel(each, python) for each in locked):
        others.update(["gcc", "gxx"])
    return (f"python@{python}", "uv", *sorted(others))


@query
def other_hosts(view: View, request: Request) -> list[str]:
    """Those that packages come from without a registry."""
    found, python = graph(view, request), toolchains(view, request)[0].removeprefix("python@").partition("||")[0]
    urls = _addresses(view, found, _locked(lock_of(view, request.folder), found, python))
    return sorted({host[1] for url in urls if (host := re.search(r"https?://(?:[^/@]*@)?([^/]+)", url))})


def _addresses(view: View, found: Graph, locked: list[Table]) -> Iterator[str]:
    yield from (each.url for each in found.needs)
    names = {each.name for each in found.needs}
    written = [
        entry for folder in found.projects for name, (_, entry) in sources(view, folder).items() if name in names
    ]
    for source in [*written, *(package.get("source", {}) for package in locked)]:
        if "git" in source or source.get("type") == "git":
            yield f"git+{source.get('git') or source['url']}"
        elif source.get("type", "url") == "url":
            yield source.get("url", "")


def _pinned(view: View, folder: str) -> str | None:
    written = pinned_version(view, folder, (".python-version",), ("python",)) or ""
    match = re.match(r"(?:c?python[-@]?)?(3\.\d{1,9}(?:\.\d{1,9})?)", written)
    return nearest_to(match[1], 2) if match else None


def _best(view: View, found: Graph, lock: Lock | None) -> str:
    projects = [project(view, folder) for folder in found.projects]
    ranges = [each.requires_python for each in projects]
    ranges += [lock.requires_python] if isinstance(lock, uv.Lock) else []
    exact = re.findall(r"3\.\d{1,9}\.\d{1,9}", " ".join(ranges))
    allowed = [each for each in (*_PREFERRED, *exact) if all(allows(one, latest_patch(each)) for one in ranges)]
    classified = [int(version.split(".")[1]) for version in projects[0].classified_for]
    if not classified and lock is None:
        classified = _in_use(view, projects[0].folder)

    def misfit(python: str) -> tuple[int, int]:
        unbuilt = sum(bool(_wheels(each)) and not _has_wheel(each, python) for each in _locked(lock, found, python))
        minor = int(python.split(".")[1])
        return unbuilt, max(0, minor - max([*classified, 9])) if classified else 0

    best = next((each for each in allowed if misfit(each) == (0, 0)), None) or min(allowed or _PREFERRED, key=misfit)
    return nearest_to(best, 2) or best


@query
def _in_use(view: View, folder: str) -> list[int]:
    """Minor versions that it is deployed or tested with. Pinned packages seldom have wheels for later ones."""
    paths = [*found_upwards(view, folder, "runtime.txt", "Dockerfile"), *view.files(".github/workflows")]
    scanned = (view.scanned(above, (name,), _versions) for above, _, name in (path.rpartition("/") for path in paths))
    return sorted({minor for found in scanned for minors in found.values() for minor in minors})


def _versions(text: str) -> list[int]:
    return [int(minor) for line in _IN_USE.findall(text) for minor in re.findall(r"(?<![\d.])3\.(\d{1,9})", line)]


def _locked(lock: Lock | None, found: Graph, python: str) -> list[Table]:
    wanted = [each for each in (*found.needs, *found.unlisted) if pins(lock, each)]
    if isinstance(lock, uv.Lock):
        return uv.installed_on(uv.reached(lock, wanted), python) if lock.can_be_cut else []
    return [package for package, _ in poetry.reached(lock, wanted, python)] if lock else []


def _wheels(package: Table) -> list[tuple[str, ...]]:
    files: Iterable[Table] = package.get("wheels") or package.get("files", ())
    return [tags.groups() for file in files if (tags := _TAGS.search(file.get("file") or uv.file_name(file)))]


def _has_wheel(package: Table, python: str) -> bool:
    minor = int(re.findall(r"\d+", python)[1])
    for interpreter, abi, system in _wheels(package):
        is_stable = abi == "abi3" and int(re.findall(r"\d+", interpreter)[0][1:] or 0) <= minor
        if (system == "any" or "linux" in system) and (abi in ("none", f"cp3{minor}", f"cp3{minor}m") or is_stable):
            return True
    return False
