"""A part of pnpm-lock.yaml, version 9.

It is cut along its indentation and never parsed as YAML, which would take a tenth of a second.
What pnpm would not have written is left whole.
"""

import re
from collections.abc import Iterator, Mapping, Set
from functools import lru_cache
from typing import NamedTuple

_SECTIONS = ("catalogs", "importers", "packages", "snapshots")
_TOP_LEVEL = re.compile(r"\n(?=[^ \n])")
_ENTRY = re.compile(r"\n  (?=[^ \n])")
_KEY = re.compile(r"""(?:'([^']*)'|([^'"\s?#].*?)):(?: |\n|$)""")
_IMPORTED = re.compile(r"^      '?([^ ']+)'?:\n        specifier: .*\n        version: '?([^'\n]*)'?\n", re.MULTILINE)
_DEPENDENCY = re.compile(r"^      '?([^ ']+)'?: '?(.*?)'?$", re.MULTILINE)
_IN_CATALOG = re.compile(r"^    '?([^ ']+)'?:\n(?:      .*\n?)+", re.MULTILINE)
_EMPTY_GROUP = re.compile(r"^    \w*[dD]ependencies:\n(?!      )", re.MULTILINE)


class Lock(NamedTuple):
    head: str
    catalogs: Mapping[str, str]
    importers: Mapping[str, str]
    packages: Mapping[str, str]
    snapshots: Mapping[str, str]
    """Each holds its entries' text by their keys."""


def parse(text: str, path: str) -> Lock | None:
    text = re.sub(r"^ *#.*\n", "", text, flags=re.MULTILINE) if "# " in text else text
    *earlier, text = f"\n{text}".split("\n---\n")
    if any(re.search(r"configDependencies:\n", document) for document in earlier):
        return None
    head = []
    sections: dict[str, dict[str, str]] = {name: {} for name in _SECTIONS}
    for block in _TOP_LEVEL.split(f"\n{text.strip()}")[1:]:
        name = re.match(r"(\w+):", block)
        if name is None:
            return None
        if name[1] not in sections:
            head.append(block.rstrip())
            continue
        for entry in _ENTRY.split(block)[1:]:
            if (key := _KEY.match(entry)) is None:
                return None
            sections[name[1]][key[1] or key[2]] = f"  {entry.rstrip()}\n"
    is_known = head[:1] == ["lockfileVersion: '9.0'"] and not any(each.startswith("pnpmfile") for each in head)
    return Lock("\n\n".join(head), *sections.values()) if is_known and "@file:" not in text else None


def pruned(lock: Lock, kept: Mapping[str, Set[str]], in_catalogs: Set[str]) -> str | None:
    """`kept` has the names to keep for each importer. None if the lockfile contradicts itself."""
    importers = []
    pending: list[tuple[str, str]] = []
    for folder, entry in lock.importers.items():
        if folder in kept:
            text, dependencies = _importer(entry, frozenset(kept[folder]))
            importers.append(text)
            pending += dependencies
    reached = set()
    while pending:
        name, version = pending.pop()
        key = f"{name}@{version}" if f"{name}@{version}" in lock.snapshots else version  # the latter for an alias
        if key not in reached and not version.startswith("link:"):
            if key not in lock.snapshots or key.partition("(")[0] not in lock.packages:
                return None
            reached.add(key)
            pending += _dependencies(lock.snapshots[key])
    sections = {
        "catalogs": list(_catalogs(lock, in_catalogs)),
        "importers": importers,
        "packages": [lock.packages[key] for key in sorted({key.partition("(")[0] for key in reached})],
        "snapshots": [lock.snapshots[key] for key in sorted(reached)],
    }
    return "\n".join(
        [f"{lock.head}\n", *(f"{name}:\n{''.join(listed)}" for name, listed in sections.items() if listed)]
    )


@lru_cache(maxsize=1 << 12)
def _importer(entry: str, kept: frozenset[str]) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Its text with only those dependencies, and their names and versions."""
    entry = _EMPTY_GROUP.sub("", _IMPORTED.sub(lambda match: match[0] if match[1] in kept else "", entry))
    return entry.replace(":\n", ": {}\n") if entry.count("\n") == 1 else entry, tuple(_IMPORTED.findall(entry))


@lru_cache(maxsize=1 << 15)
def _dependencies(snapshot: str) -> tuple[tuple[str, str], ...]:
    return tuple(_DEPENDENCY.findall(snapshot))


def _catalogs(lock: Lock, names: Set[str]) -> Iterator[str]:
    for entry in lock.catalogs.values():
        if kept := [match[0] for match in _IN_CATALOG.finditer(entry) if match[1] in names]:
            yield "".join([entry.partition("\n")[0], "\n", *kept])
