"""Who is calling, and what each role may do."""

from typing import Literal, NamedTuple

from keyrun.model.errors import UsageError

Role = Literal["viewer", "member", "admin", "owner", "agent", "worker", "monitor", "health", "pool"]
PersonRole = Literal["viewer", "member", "admin", "owner"]
PERSON_ROLES: tuple[PersonRole, ...] = ("viewer", "member", "admin", "owner")
WorkerTier = Literal["untrusted", "shared", "protected", "mixed"]
"""Only the server's own worker is mixed: it runs shared and protected work, and forks' in microVMs."""
Right = Literal["read", "run", "administer", "own", "work", "monitor", "report", "host"]

RIGHTS: dict[Role, frozenset[Right]] = {
    "viewer": frozenset({"read"}),
    "agent": frozenset({"read", "run"}),
    "member": frozenset({"read", "run"}),
    "admin": frozenset({"read", "run", "administer", "monitor"}),
    "owner": frozenset({"read", "run", "administer", "monitor", "own"}),
    "worker": frozenset({"work"}),
    "monitor": frozenset({"monitor"}),
    "health": frozenset({"report"}),
    "pool": frozenset({"host"}),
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
    pool: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.id})" if self.id else self.name

    def sees(self, repository: str) -> bool:
        return self.repositories is None or repository in self.repositories

    def may(self, right: Right) -> bool:
        return right in RIGHTS[self.role]

    def require(self, right: Right, what: str = "do this") -> None:
        if not self.may(right):
            raise Forbidden(f"a token with the role {self.role} may not {what}")

    def require_person(self, what: str) -> None:
        if not isinstance(self, Person):
            raise Forbidden(f"only a person who has signed in may {what}, and no token", "Sign in to the console.")

    def require_every_repository(self, what: str) -> None:
        if self.repositories is not None:
            raise Forbidden(f"a token that is limited to some repositories may not {what}")


class Person(Caller):
    """Somebody who has signed in. No token stands for one, whatever its role."""

    def require(self, right: Right, what: str = "do this") -> None:
        if not self.may(right):
            needed = next((role for role in PERSON_ROLES if right in RIGHTS[role]), "worker")
            raise Forbidden(f"your role is {self.role}, so you may not {what}", f"That takes the role {needed}.")


OPERATOR = Person("", "", "the server's machine", "owner")
"""Whoever can read KEYRUN_HOME, and the server itself."""
