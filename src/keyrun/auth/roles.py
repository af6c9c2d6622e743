"""Who is calling, and what each role may do."""

from typing import Literal, NamedTuple

from keyrun.model.errors import UsageError

Role = Literal["viewer", "member", "admin", "owner", "agent", "worker", "health"]
WorkerTier = Literal["untrusted", "shared", "protected", "mixed"]
"""Only the server's own worker is mixed: it runs both shared and protected work."""
Right = Literal["read", "run", "administer", "own", "work", "monitor"]

RIGHTS: dict[Role, frozenset[Right]] = {
    "viewer": frozenset({"read"}),
    "agent": frozenset({"read", "run"}),
    "member": frozenset({"read", "run"}),
    "admin": frozenset({"read", "run", "administer", "monitor"}),
    "owner": frozenset({"read", "run", "administer", "monitor", "own"}),
    "worker": frozenset({"work"}),
    "health": frozenset({"monitor"}),
}


class Forbidden(UsageError):
    def __init__(self, message: str, hint: str = "Ask an admin for a token that may.") -> None:
        super().__init__("forbidden", message, hint)


class Caller(NamedTuple):
    """A token's record."""

    id: str
    hash: str
    name: str
    role: Role
    tier: WorkerTier | None = None
    repositories: list[str] | None = None
    """None is all of them."""
    session: str | None = None
    campaign: str | None = None
    created_at: float = 0
    expires_at: float | None = None
    revoked_at: float | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.id})" if self.id else self.name

    def sees(self, repository: str) -> bool:
        return self.repositories is None or repository in self.repositories

    def require(self, right: Right, what: str = "do this") -> None:
        if right not in RIGHTS[self.role]:
            raise Forbidden(f"a token with the role {self.role} may not {what}")

    def require_every_repository(self, what: str) -> None:
        if self.repositories is not None:
            raise Forbidden(f"a token that is limited to some repositories may not {what}")


OPERATOR = Caller("", "", "the server's machine", "owner")
"""Whoever can read KEYRUN_HOME, and the server itself."""
