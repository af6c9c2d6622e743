"""What a lockfile says about one file."""

from typing import Literal, NamedTuple

Ecosystem = Literal["pypi", "npm", "go", "crates"]


class Pin(NamedTuple):
    package: str
    item: str
    """A version or a file's name."""
    checksum: str | None
    url: str = ""
