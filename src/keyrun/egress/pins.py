"""The checksums in a task's inputs. An ecosystem's lockfiles are read when it is first asked about."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from keyrun.egress.addresses import comparable
from keyrun.egress.lockfiles import cargo, go, npm, python
from keyrun.egress.lockfiles.pin import Ecosystem, Pin
from keyrun.egress.once import Once
from keyrun.model.files import EXECUTABLE, FILE, Contents, File

Checksums = Mapping[str, str]
"""Those that a file may have, each with the name of who says so."""

_READERS: dict[Ecosystem, dict[str, Callable[[str], Iterable[Pin]]]] = {
    "pypi": {
        r"uv\.lock|[^/]+\.py\.lock|poetry\.lock|pylock(\.[^./]+)?\.toml": python.toml_lock,
        r"([^/]*(requirements|constraints)[^/]*|requirements/[^/]+)\.(txt|lock)": python.requirements,
    },
    "npm": {
        r"package-lock\.json|npm-shrinkwrap\.json": npm.package_lock,
        r"pnpm-lock\.yaml": npm.pnpm_lock,
        r"yarn\.lock": npm.yarn_lock,
        r"bun\.lock": npm.bun_lock,
        r"package\.json": npm.package_manager,
    },
    "go": {r"go(\.work)?\.sum": go.go_sum},
    "crates": {r"Cargo\.lock": cargo.cargo_lock},
}
_ENDINGS = (".lock", ".toml", ".txt", ".json", ".yaml", ".sum")


class _Table(NamedTuple):
    packages: dict[str, dict[str, dict[str, str]]]
    urls: dict[str, tuple[Pin, dict[str, str]]]

    def add(self, pin: Pin, checksum: str, lockfile: str, ecosystem: Ecosystem) -> None:
        with suppress(ValueError):
            self.urls.setdefault(comparable(str(pin.url)), (pin, {}))[1][checksum] = lockfile
            if ecosystem == "npm" and "/-/" not in pin.url:
                return  # a fork's tarball may have the name and version of a registry's package
        self.packages.setdefault(pin.package, {}).setdefault(pin.item, {})[checksum] = lockfile


class Pins:
    def __init__(self, parts: Sequence[tuple[Sequence[File], Contents]], note: Callable[[str], None]) -> None:
        """Of two parts with one path, the task sees the first."""
        self._parts = parts
        self._note = note
        self._tables: Once[_Table] = Once(keep=True)

    def packages(self, ecosystem: Ecosystem) -> Mapping[str, Mapping[str, Checksums]]:
        return self._table(ecosystem).packages

    def of(self, ecosystem: Ecosystem, package: str, item: str) -> Checksums:
        return self.packages(ecosystem).get(package, {}).get(item, {})

    def at(self, ecosystem: Ecosystem, url: str) -> tuple[Pin, Checksums] | None:
        return self._table(ecosystem).urls.get(comparable(url))

    def _table(self, ecosystem: Ecosystem) -> _Table:
        return self._tables.get(ecosystem, lambda: self._read(ecosystem))

    def _read(self, ecosystem: Ecosystem) -> _Table:
        table = _Table({}, {})
        for pattern, reader in _READERS[ecosystem].items():
            for path, data in self._files(re.compile(f"(?:^|/)(?:{pattern})$")):
                try:
                    for pin in list(reader(data.decode("utf-8-sig").replace("\r\n", "\n"))):
                        if pin.checksum and pin.item:
                            table.add(pin, pin.checksum, path, ecosystem)
                except ValueError as error:
                    self._note(f"{path} pins nothing, because it cannot be read: {error}")
                except (AttributeError, LookupError, TypeError, RecursionError):
                    self._note(f"{path} pins nothing, because it is not laid out as its tool writes it")
        return table

    def _files(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
        seen: set[str] = set()
        for files, contents in self._parts:
            found = [
                file
                for file in files
                if file.path.endswith(_ENDINGS)
                and "node_modules/" not in file.path  # what packages happen to ship binds nobody
                and pattern.search(file.path)
                and file.mode in (FILE, EXECUTABLE)
                and file.path not in seen
            ]
            seen.update(file.path for file in found)
            with closing(contents(found)) as sources:
                read = [b"".join(chunks) for chunks in sources]
            yield from zip((file.path for file in found), read, strict=True)
