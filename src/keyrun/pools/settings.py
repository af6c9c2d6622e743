"""A pool's settings. No commit can change them."""

from typing import NamedTuple

from keyrun.admission.lanes import DEFAULT_LIMITS, Lane, Limits
from keyrun.model.results import Isolation
from keyrun.model.units import GIB
from keyrun.pools.labels import STANDARD, Machine


class LaneLimits(NamedTuple):
    lane: Lane
    floor: int
    cap: int | None


_DEFAULT_LANES = tuple(LaneLimits(lane, *limits) for lane, limits in DEFAULT_LIMITS.items())


class Settings(NamedTuple):
    repositories: tuple[str, ...] = ()
    sizes: tuple[Machine, ...] = STANDARD
    isolation: Isolation = "microvm"
    is_trusted: bool = True
    """It refuses forks and pull_request_target."""
    allowed_hosts: tuple[str, ...] = ()
    lanes: tuple[LaneLimits, ...] = _DEFAULT_LANES
    agent_accounts: tuple[str, ...] = ()
    agent_branches: tuple[str, ...] = ()
    """Both add to each repository's own."""
    spares: int = 2
    """The most runners that may wait for a job that has not come yet."""
    overcommit: float = 1.0
    overflow: str | None = None
    overflow_after_s: float = 120
    timeout_s: float = 6 * 3600
    warm_disk: int = 20 * GIB
    reports: tuple[str, ...] = ("*junit*.xml", "*/TEST-*.xml", "*/test-results/*.xml", "*/report.xml")
    env: tuple[str, ...] = ()
    """Each is NAME=VALUE."""

    @property
    def limits(self) -> dict[Lane, Limits]:
        return {each.lane: Limits(each.floor, each.cap) for each in self.lanes}

    def machine(self, name: str) -> Machine | None:
        return next((each for each in self.sizes if each.name == name), None)
