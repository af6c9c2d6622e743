"""How much each space may hold."""

from collections.abc import Mapping
from typing import NamedTuple

from keyrun.cache.rule import Space
from keyrun.model.units import GIB, KIB

OVERHEAD = KIB
"""Each entry counts for this much more than its size, which bounds the records too."""


class Quota(NamedTuple):
    shared: int = 50 * GIB
    overlay: int = 10 * GIB
    overlays: int = 50 * GIB
    """All of one repository's together."""


class Quotas(NamedTuple):
    default: Quota
    by_repository: Mapping[str, Quota]
    downloads: int

    def of_repository(self, repository: str) -> Quota:
        return self.by_repository.get(repository, self.default)

    def of(self, space: Space) -> int:
        quota = self.of_repository(space.repository)
        match space.kind:
            case "shared" | "pending":
                return quota.shared
            case "overlay":
                return min(quota.overlay, quota.overlays)
            case "parts":
                return 2 * (quota.shared if space.scope == "shared" else quota.overlays)
            case "downloads" | "unverified":
                return self.downloads

    def max_entry(self, space: str) -> int:
        return max(0, self.of(Space.named(space)) - OVERHEAD)
