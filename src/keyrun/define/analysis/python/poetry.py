"""Poetry's way to write dependencies, and the part of its lockfile that a project reaches."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from packaging.version import Version

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.python.markers import MACHINES, allows, holds, latest_patch
from keyrun.define.analysis.python.needs import Need, canonical

_KNOWN_LOCKS = ("1.0", "1.1", "2.0", "2.1")
_CLAUSE = re.compile(r"(?:(\^|~=|~|[<>!=]=?=?)\s*)?v?(\d[\w.*+!-]*)")


class Lock(NamedTuple):
    path: str
    is_known: bool
    packages: Mapping[str, list[Table]]
    """By name, newest first."""


def specifiers(constraint: str) -> str:
    """Standard ones, with `||` between alternatives."""
    parts = re.split(r"\|\|?", constraint)
    return "||".join(",".join(_clause(*clause) for clause in _CLAUSE.findall(part)) for part in parts)


def declared(table: Table, folder: str) -> Iterator[tuple[Need, bool]]:
    """Each dependency in the table, and whether only an extra brings it."""
    for name, value in table.items():
        for entry in value if isinstance(value, list) else [value]:
            if name != "python":
                entry = {"version": entry} if isinstance(entry, str) else entry
                yield _need(name, entry, folder), bool(entry.get("optional"))


def lock(text: str, path: str) -> Lock:
    document = formats.toml(text, path)
    packages: dict[str, list[Table]] = {}
    with formats.reading(path):
        metadata = document.get("metadata", {})
        old_files = {canonical(name): files for name, files in metadata.get("files", {}).items()}
        for package in sorted(document.get("package", ()), key=lambda each: Version(each["version"]), reverse=True):
            name = canonical(package["name"])
            packages.setdefault(name, []).append({"files": old_files.get(name, [])} | package)
        return Lock(path, metadata.get("lock-version", "1.0") in _KNOWN_LOCKS, packages)


def reached(locked: Lock, wanted: Iterable[Need], python: str) -> list[tuple[Table, str]]:
    """The packages, each with the marker under which it is installed."""
    machines: dict[tuple[str, str], tuple[Table, list[str]]] = {}
    with formats.reading(locked.path):
        for machine in MACHINES:
            for name, package in _walk(locked, list(wanted), python, machine).items():
                machines.setdefault((name, package["version"]), (package, []))[1].append(machine)
    return [
        (package, "" if len(used_on) > 1 else f'platform_machine == "{used_on[0]}"')
        for _, (package, used_on) in sorted(machines.items())
    ]


def pinned(locked: Lock, package: Table, marker: str) -> Iterator[Need]:
    """Lines of a requirements file that give exactly this package."""
    source, found = package.get("source", {}), Need(canonical(package["name"]), marker=marker)
    hashes = " ".join(sorted({f"--hash={file['hash']}" for file in package["files"]}))
    match source.get("type"):
        case "directory":
            pass
        case "file":
            yield found.at(posixpath.dirname(locked.path), source["url"])
        case "git":
            yield found._replace(url=_git_url(source["url"], source["resolved_reference"], source.get("subdirectory")))
        case "url":
            yield found._replace(url=source["url"], options=hashes)
        case kind:
            if kind == "legacy":
                yield Need("", options=f"--extra-index-url {source['url']}")
            yield found._replace(versions=f"=={package['version']}", options=hashes)


def _walk(locked: Lock, pending: list[Need], python: str, machine: str) -> dict[str, Table]:
    edges: dict[str, set[Need]] = {}
    chosen: dict[str, Table] = {}
    while pending:
        edge = pending.pop()
        seen = edges.setdefault(edge.name, set())
        if edge in seen or edge.name not in locked.packages or not holds(edge.marker, python, machine):
            continue
        seen.add(edge)
        package = chosen[edge.name] = max(
            locked.packages[edge.name], key=lambda each: _fit(each, seen, python, machine)
        )
        extras = {extra for each in seen for extra in each.extras}
        lines = [
            line for name, listed in package.get("extras", {}).items() if canonical(name) in extras for line in listed
        ]
        switched_on = {canonical(re.split(r"[^\w.-]", line)[0]) for line in lines}
        for inner, is_optional in declared(package.get("dependencies", {}), ""):
            if not is_optional or inner.name in switched_on:
                pending.append(inner)
    return chosen


def _fit(package: Table, edges: Iterable[Need], python: str, machine: str) -> tuple[bool, ...]:
    markers = package.get("markers", "")
    return (
        any(
            holds(marker, python, machine) for marker in (markers.values() if isinstance(markers, dict) else [markers])
        ),
        allows(specifiers(package.get("python-versions", "*")), latest_patch(python)),
        all(allows(edge.versions, package["version"]) for edge in edges),
    )


def _need(name: str, entry: Table, folder: str) -> Need:
    extras = tuple(sorted(map(canonical, entry.get("extras", ()))))
    formats.require_texts(marker := entry.get("markers", ""), *extras)
    found = Need(canonical(name), extras, specifiers(entry.get("version", "*")), marker)
    found = found.only_if(_python_marker(entry.get("python", "*")))
    if "platform" in entry:
        found = found.only_if(f'sys_platform == "{entry["platform"]}"')
    if place := entry.get("path") or entry.get("file"):
        return found.at(folder, place)
    if "git" in entry:
        revision = entry.get("rev") or entry.get("tag") or entry.get("branch")
        return found._replace(url=_git_url(entry["git"], revision, entry.get("subdirectory")))
    return found._replace(url=entry.get("url", ""))


def _git_url(url: str, revision: Any, folder: Any) -> str:
    url = url if "://" in url else "ssh://" + url.replace(":", "/", 1)
    return f"git+{url}" + (f"@{revision}" if revision else "") + (f"#subdirectory={folder}" if folder else "")


def _python_marker(constraint: str) -> str:
    def test(operator: str, version: str) -> str:
        is_full = version.count(".") > 1 or "*" in version
        return f'{"python_full_version" if is_full else "python_version"} {operator} "{version}"'

    parts = specifiers(constraint).split("||")
    return " or ".join(" and ".join(test(*clause) for clause in _CLAUSE.findall(part)) for part in parts if part)


def _clause(operator: str, version: str) -> str:
    if operator not in ("^", "~"):
        return ("==" if operator in ("", "=") else operator) + version
    version = version.removesuffix(".*")
    release = Version(version).release
    if operator == "^":
        moved = next((place for place, number in enumerate(release) if number), len(release) - 1)
    else:
        moved = min(1, len(release) - 1)
    return f">={version},<{'.'.join(map(str, [*release[:moved], release[moved] + 1]))}"
