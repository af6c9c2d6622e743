"""What a call to a forge is made with."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from keyrun.forge.limits import Limiter, Quota, limiter_for
from keyrun.forge.protocol import ForgeError


class Credential(NamedTuple):
    token: str | None
    limiter: Limiter


class Credentials(Protocol):
    def current(self) -> Credential: ...

    def discard(self, refused: Credential) -> bool:
        """Whether another is worth trying."""


class Token:
    """A credential that never changes, or none."""

    def __init__(self, api_url: str, token: str | None, quotas: Sequence[Quota] = ()) -> None:
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            message = "the forge's token is empty, or holds a space or a character that no token has"
            raise ForgeError("forge_refused", message, "Copy the token again.")
        self._credential = Credential(token, limiter_for(api_url, token, quotas) if token else Limiter())

    def current(self) -> Credential:
        return self._credential

    def discard(self, refused: Credential) -> bool:
        return False
