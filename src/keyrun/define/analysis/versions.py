"""Toolchain versions from a repository's own files."""

import re

from keyrun.define.analysis import formats
from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.view import View
from keyrun.model.files import join

_MISE = ("mise.toml", ".mise.toml")


def pinned_version(view: View, folder: str, own_files: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    """As written in the nearest version file: the tool's own, such as .nvmrc, or asdf's or mise's under such a name."""
    for above in upwards(folder):
        for path in filter(view.is_file, (join(above, name) for name in (*own_files, ".tool-versions", *_MISE))):
            if version := _version_in(view, path, names):
                return version
    return None


def nearest_to(version: str, parts_kept: int) -> str | None:
    """A request for that version, or else for one that starts with the same parts. None if it is no number."""
    match = re.fullmatch(r"v?(\d+(?:\.\d+)*)(?:\.[x*])*", version)
    if match is None:
        return None
    series = ".".join(match[1].split(".")[:parts_kept])
    return series if series == match[1] else f"{match[1]}||{series}"


def _version_in(view: View, path: str, names: tuple[str, ...]) -> str | None:
    if path.endswith(_MISE):
        with formats.reading(path):
            tools = view.parsed(path, formats.toml).get("tools", {})
            entry = next((tools[name] for name in names if tools.get(name)), None)
            entry = entry[0] if isinstance(entry, list) else entry
            return entry and str(entry["version"] if isinstance(entry, dict) else entry)
    lines = [words for line in view.text(path).split("\n") if (words := line.partition("#")[0].split())]
    if path.endswith(".tool-versions"):
        lines = [words[1:] for words in lines if words[0] in names and len(words) > 1]
    return lines[0][0] if lines else None
