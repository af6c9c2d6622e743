"""The write rule. Every entry lies in one space, and the token alone decides which spaces it reads and writes."""

from typing import Literal, NamedTuple

TokenClass = Literal["protected", "pull-request", "fork", "release"]
SpaceKind = Literal["shared", "overlay", "pending", "parts", "downloads", "unverified"]

DOWNLOADS, UNVERIFIED = "downloads", "unverified"
"""Of no repository, and written by the server alone. The second has what no upstream gave a checksum for."""
SERVER = "server"
"""Their writer."""


class Space(NamedTuple):
    kind: SpaceKind
    repository: str = ""
    scope: str = ""

    def __str__(self) -> str:
        """A repository's name has no space in it, so no scope can pass for a part of one."""
        return " ".join(filter(None, self))

    @classmethod
    def named(cls, name: str) -> "Space":
        return cls(*name.split(" ", 2))  # type: ignore[arg-type]


class Grant(NamedTuple):
    reads: tuple[str, ...] = ()
    """The first that has a key answers."""
    writes: str | None = None
    destination: str | None = None
    """Where its entries end up. A protected job writes elsewhere, until it has finished cleanly."""
    parts: str = ""
    """For uploads that come in pieces. Writers share it and its quota, and each sees only its own."""
    downloads: tuple[str, ...] = (DOWNLOADS, UNVERIFIED)


def grant_of(token_class: TokenClass, repository: str, scope: str, writer: str, *, has_job: bool) -> Grant:
    shared = str(Space("shared", repository))
    parts = str(Space("parts", repository, "shared" if token_class == "protected" else "overlays"))
    match token_class:
        case "protected" if has_job:
            pending = str(Space("pending", repository, writer))
            return Grant((pending, shared), pending, shared, parts)
        case "protected":
            return Grant((shared,), shared, shared, parts)
        case "pull-request":
            overlay = str(Space("overlay", repository, scope))
            return Grant((overlay, shared), overlay, overlay, parts)
        case "fork":
            return Grant((shared,))
        case "release":
            return Grant(downloads=(DOWNLOADS,))


def narrowed(allowed: TokenClass, wanted: TokenClass | None) -> TokenClass | None:
    """None if `wanted` could read or write anything that `allowed` cannot."""
    if wanted in (None, allowed):
        return allowed
    return wanted if wanted == "release" or (wanted == "fork" and allowed != "release") else None
