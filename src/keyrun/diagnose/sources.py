"""From the ways in which tools name a file to its path in the repository."""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from keyrun.model import contract
from keyrun.model.files import join

Place = tuple[str, int | None]
"""A file as a tool printed it, and a line."""


class Sources:
    """Nothing is worked out until it is asked for, as most logs name no file."""

    def __init__(self, paths: Iterable[str], workdir: str, read: Callable[[str], bytes]) -> None:
        self._paths = paths
        self._read = read
        self.workdir = workdir

    def find(self, printed: str, near: str | None = None) -> str | None:
        """`near` is a folder that the name may be relative to."""
        printed = printed.removeprefix("file://")
        if printed.startswith("/"):
            inside = posixpath.normpath(printed).removeprefix(contract.WORKSPACE + "/")
            return inside if inside in self._by_name.get(posixpath.basename(inside), ()) else None
        named = self._by_name.get(posixpath.basename(printed), ())
        for folder in (near, self.workdir, ""):
            if folder is not None and (path := posixpath.normpath(join(folder, printed))) in named:
                return path
        ending = "/" + re.sub(r"^(\.\.?/)+", "", printed)
        matches = [path for path in named if f"/{path}".endswith(ending)]
        return matches[0] if len(matches) == 1 else None

    def locate(self, places: Sequence[Place], near: str | None = None) -> tuple[str | None, int | None]:
        """The first that is in the repository, and so not in a library."""
        return next(((path, line) for name, line in places if (path := self.find(name, near))), (None, None))

    def go_folder(self, package: str) -> str | None:
        for module in sorted(self._go_modules, key=len, reverse=True):
            if f"{package}/".startswith(f"{module}/"):
                return posixpath.normpath(join(self._go_modules[module], package[len(module) + 1 :]))
        return None

    def python_file(self, dotted: str) -> tuple[str, list[str]] | None:
        """The module that a dotted name starts with, and the rest of the name."""
        parts = dotted.split(".")
        for length in range(len(parts), 0, -1):
            if path := self.find("/".join(parts[:length]) + ".py"):
                return path, parts[length:]
        return None

    def java_class(self, name: str) -> str:
        """With its package, if the name has none."""
        outer = name.partition("$")[0]
        for suffix in (".java", ".kt", ".groovy", ".scala") if "." not in name else ():
            if found := re.search(r"(?:^|/)(?:java|kotlin|groovy|scala)/(.+)/", self.find(outer + suffix) or ""):
                return f"{found[1].replace('/', '.')}.{name}"
        return name

    @cached_property
    def _by_name(self) -> dict[str, set[str]]:
        by_name: dict[str, set[str]] = {}
        for path in self._paths:
            by_name.setdefault(posixpath.basename(path), set()).add(path)
        return by_name

    @cached_property
    def _go_modules(self) -> dict[str, str]:
        modules = {}
        for path in sorted(self._by_name.get("go.mod", ()), key=lambda path: (-len(path), path)):
            if found := re.search(rb'(?m)^(?:\xef\xbb\xbf)?[^\S\n]*module\s+"?([^\s"]+)', self._read(path)):
                modules[found[1].decode(errors="replace")] = posixpath.dirname(path)
        return modules
