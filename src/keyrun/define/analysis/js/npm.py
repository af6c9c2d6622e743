"""A part of package-lock.json, versions 2 and 3."""

import json
from collections.abc import Mapping, Set

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.js.workspace import DEPENDENCY_FIELDS
from keyrun.model.files import join

Lock = Mapping[str, Table]
"""Entries by the folder that they are installed in, from the workspace's root."""

_DEPENDS_ON_THE_REST = ("dev", "devOptional", "peer", "extraneous")


def parse(text: str, path: str) -> Lock | None:
    data = formats.json_object(text, path)
    entries = data.get("packages")
    is_known = data.get("lockfileVersion") in (2, 3) and isinstance(entries, dict) and "" in entries
    return entries if is_known else None


def found_from(lock: Lock, folder: str, name: str) -> str | None:
    """As Node.js looks for it."""
    return next((path for above in upwards(folder) if (path := join(above, f"node_modules/{name}")) in lock), None)


def pruned(lock: Lock, manifests: Mapping[str, Table]) -> str:
    """What those manifests reach. They are given by their folders, and stand in for their own entries."""
    entries = {folder: _own_entry(manifest) for folder, manifest in manifests.items()}
    entries |= {path: entry for path, entry in lock.items() if entry.get("link") and entry["resolved"] in manifests}
    pending = list(manifests)
    while pending:
        folder = pending.pop()
        for name in _needed(entries[folder], folder in manifests):
            if (path := found_from(lock, folder, name)) and path not in entries:
                entries[path] = {key: value for key, value in lock[path].items() if key not in _DEPENDS_ON_THE_REST}
                pending.append(path)
    lines = (f"{json.dumps(path)}: {json.dumps(entries[path])}" for path in sorted(entries))
    return '{"lockfileVersion": 3, "requires": true, "packages": {\n' + ",\n".join(lines) + "\n}}\n"


def _own_entry(manifest: Table) -> Table:
    fields = ("name", "version", "workspaces", "bin", *DEPENDENCY_FIELDS, "peerDependenciesMeta")
    return {field: manifest[field] for field in fields if field in manifest}


def _needed(entry: Table, is_own: bool) -> Set[str]:
    fields = (field for field in DEPENDENCY_FIELDS if is_own or field != "devDependencies")
    return {name for field in fields for name in entry.get(field) or ()}
