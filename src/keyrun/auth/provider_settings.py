"""A `[sign_in.NAME]` section of keyrun.toml: where people sign in, and which role each gets."""

import re
from collections.abc import Iterable
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, model_validator

from keyrun.auth.roles import PERSON_ROLES, PersonRole

EVERYONE = "everyone"

_CLAIMS = {
    "oidc": ("id", "email", "domain", "group"),
    "github": ("id", "user", "email", "domain", "group"),
    "gitea": ("id", "user", "group"),
    "forgejo": ("id", "user", "group"),
}
"""People choose their own user name at most OIDC providers, and Gitea does not confirm addresses unless told to."""


class Provider(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["oidc", "github", "gitea", "forgejo"]
    url: str = Field(pattern=r"^https?://[^\s/]+\S*$")
    client_id: str = Field(min_length=1)
    client_secret_file: str
    roles: dict[PersonRole, list[str]] = Field(min_length=1)
    label: str | None = None
    scopes: list[str] | None = None
    groups_claim: str = "groups"

    @model_validator(mode="after")
    def _has_claims_that_can_match(self) -> Self:
        for role, claims in self.roles.items():
            for claim in claims:
                if claim != EVERYONE and not re.fullmatch(rf"({'|'.join(_CLAIMS[self.kind])}):\S.*", claim):
                    kinds = ", ".join(f"{kind}:…" for kind in _CLAIMS[self.kind])
                    raise ValueError(f'"{claim}" can match nobody; for {self.kind}, write {kinds} or {EVERYONE}')
                if claim == EVERYONE and role != "viewer" and urlsplit(self.url).hostname == "github.com":
                    raise ValueError(f"anybody can have an account on github.com, so {EVERYONE} can only be a viewer")
        return self

    def role_for(self, claims: Iterable[str]) -> PersonRole | None:
        """The highest that one of them gets."""
        held = {EVERYONE, *map(self._comparable, claims)}
        matching = (r for r in reversed(PERSON_ROLES) if held & set(map(self._comparable, self.roles.get(r, ()))))
        return next(matching, None)

    def _comparable(self, claim: str) -> str:
        """Only ASCII is folded: other letters would let one name pass for another."""
        is_exact = self.kind == "oidc" and claim.startswith(("id:", "group:"))
        return claim if is_exact or not claim.isascii() else claim.lower()
