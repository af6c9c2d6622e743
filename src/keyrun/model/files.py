"""Files, as git trees and output trees list them.

Paths are relative, with "/" between names, and "" is the root. Bytes that are not UTF-8 are
kept as surrogates, whatever the host's locale.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from keyrun.model.ids import GitId

FILE = "100644"
EXECUTABLE = "100755"
LINK = "120000"
FOLDER = "40000"
SUBMODULE = "160000"

Node = tuple[str, GitId]
"""A git mode and the ID of the object."""

Selection = dict[str, Node]
"""Files and whole folders, by path. None is inside another."""


class File(NamedTuple):
    path: str
    mode: str
    content: str
    """A git ID or a blob's digest. Empty for a folder."""
    size: int = 0


Contents = Callable[[Sequence[File]], Generator[Iterable[bytes], None, None]]
"""Gives each file's bytes in turn, in chunks, and raises if they are not the bytes that it names."""


class TreeReader(Protocol):
    def entries(self, tree: GitId) -> Mapping[str, Node]: ...


def path_bytes(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def path_text(path: bytes) -> str:
    return path.decode("utf-8", "surrogateescape")


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def parents(path: str) -> Iterator[str]:
    """Nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def is_within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(folder + "/")
