"""Trust tiers: where a result was made, and who may read it."""

from typing import Literal, NamedTuple

Tier = Literal["local", "untrusted", "shared", "protected"]


class Origin(NamedTuple):
    repository: str
    tier: Tier
    scope: str = ""
    """Narrows the readers to one pull request or one run."""

    @property
    def readable(self) -> tuple["Origin", ...]:
        """What work of this origin may reuse or join, the most trusted first."""
        above: dict[Tier, tuple[Tier, ...]] = {
            "local": (),
            "protected": ("protected",),
            "shared": ("protected", "shared"),
            "untrusted": ("protected", "shared"),
        }
        return tuple(dict.fromkeys([*(Origin(self.repository, tier) for tier in above[self.tier]), self]))


LOCAL = Origin("", "local")
"""All clones under one home share their results."""

WORKER_REVOKED = "the worker that ran it was revoked"
