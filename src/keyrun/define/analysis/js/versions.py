"""The versions of Node.js and of the package manager that a workspace asks for."""

import re
from typing import NamedTuple

from keyrun.define.analysis import formats
from keyrun.define.analysis.js.workspace import MANIFEST, asked_manager, dev_engine, root_manifest, workspace
from keyrun.define.analysis.versions import nearest_to, pinned_version
from keyrun.define.analysis.view import View, query
from keyrun.model.files import join

_LTS = 24
_LTS_NAMES = {"dubnium": 10, "erbium": 12, "fermium": 14, "gallium": 16, "hydrogen": 18, "iron": 20, "jod": 22}
_BY_PREFERENCE = (_LTS, 22, 20, 26, 18, 16, 14, 12, 25, 23, 21, 19, 17)
_COMPARISON = re.compile(r"(?:(<=?|>=?|[=^~])\s*)?v?(\d{1,9})((?:\.\d+)*)[.x*]*")
_PNPM_BY_LOCKFILE = {"5.3": "6", "5.4": "7", "6.0": "8", "6.1": "8"}
_YARN_BY_LOCKFILE = {"4": "2", "5": "3", "6": "3"}


class Manager(NamedTuple):
    name: str
    """npm, pnpm, yarn, bun, or "berry" for Yarn 2 and later."""
    package: str
    """What to fetch from the registry. Empty if a toolchain holds it."""
    checksum: tuple[str, ...]
    """Of that download: an algorithm and hex digits, if the manifest gives them."""


@query
def toolchains(view: View, root: str) -> tuple[str, ...]:
    with formats.reading(join(root, MANIFEST)):
        node = f"nodejs@{_node(view, root)}"
    if workspace(view, root).manager != "bun":
        return (node,)
    asked = asked_manager(view, root)[1] or pinned_version(view, root, (".bun-version",), ("bun",)) or ""
    return node, f"bun@{nearest_to(asked.partition('+')[0], 1) or 1}"


@query
def manager(view: View, root: str) -> Manager:
    space = workspace(view, root)
    name = space.manager
    version, _, checksum = asked_manager(view, root)[1].partition("+")
    with formats.reading(join(root, MANIFEST)):
        data = root_manifest(view, root)
        version = version or str((data.get("volta") or {}).get(name) or "")
        version = version or pinned_version(view, root, (), (name,)) or ""
        version = version or (_engine(data, name) if name == "pnpm" else "")
    if name == "bun" or (name == "npm" and not version):
        return Manager(name, "", ())
    if not version:
        version = _implied_version(view, root, name, view.text(space.lockfile) if space.lockfile else "")
    if name == "yarn" and not re.match(r"\D*[01]\b", version):
        return Manager("berry", f"@yarnpkg/cli-dist@{version}", ())
    digest = re.fullmatch(r"(sha(?:1|224|256|512))\.([0-9a-f]+)", checksum)
    return Manager(name, f"{name}@{version}", digest.groups() if digest else ())


def _implied_version(view: View, root: str, name: str, lockfile: str) -> str:
    if name == "pnpm":
        written = re.search(r"^lockfileVersion: ['\"]?([\d.]+)", lockfile, re.MULTILINE)
        return _PNPM_BY_LOCKFILE.get(written[1] if written else "", "10")
    if written := re.search(r"^__metadata:\n +version: (\d+)", lockfile, re.MULTILINE):
        return _YARN_BY_LOCKFILE.get(written[1], "4")
    return "4" if view.is_file(join(root, ".yarnrc.yml")) and not lockfile else "1"


def _engine(data: formats.Table, name: str) -> str:
    """One major version of those that `engines` allows, as npm would otherwise take the newest of all."""
    engines = data.get("engines")
    allowed = str(engines.get(name, "")) if isinstance(engines, dict) else ""
    if name == "node":
        return allowed
    return next((str(major) for major in (10, 9, 11, 8, 7) if _allows(allowed, major)), allowed) if allowed else ""


def _node(view: View, root: str) -> str:
    data = root_manifest(view, root)
    asked = (
        pinned_version(view, root, (".nvmrc", ".node-version"), ("nodejs", "node"))
        or str((data.get("volta") or {}).get("node") or "")
        or dev_engine(data, "runtime", ["node"])[1]
        or _engine(data, "node")
    )
    return node_version(asked)


def node_version(asked: str) -> str:
    if named := _LTS_NAMES.get(asked.lower().removeprefix("lts/")):
        return str(named)
    return nearest_to(asked, 1) or str(next((major for major in _BY_PREFERENCE if _allows(asked, major)), _LTS))


def _allows(allowed: str, major: int) -> bool:
    """Whether the range takes the latest release of that major version, or is confined to that version."""
    for choice in allowed.split("||"):
        comparisons = _COMPARISON.findall(re.sub(r"(?<!\S)(\S+) +- +(\S+)", r">=\1 <=\2", choice))
        if all(_compares(major, sign, int(first), rest) for sign, first, rest in comparisons):
            return True
    return False


def _compares(major: int, sign: str, first: int, rest: str) -> bool:
    if sign.startswith(">"):
        return major > first or (major == first and (sign == ">=" or bool(rest)))
    if sign.startswith("<"):
        return major < first or (major == first and sign == "<=" and not rest)
    return major == first
