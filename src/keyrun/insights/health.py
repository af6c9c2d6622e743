"""What a runner machine tells the server. These fields are all that is ever sent. Sizes are in bytes."""

from typing import Literal, NamedTuple

HEARTBEAT_S = 120
MAX_RUNNERS = 200

Platform = Literal["linux", "wsl2", "macos"]


class MachineUse(NamedTuple):
    cores: int
    load: float
    memory_total: int
    memory_available: int
    swap_total: int
    swap_used: int
    swapped: int
    """In and out, since the machine started."""
    disk_total: int
    disk_free: int


class RunnerUse(NamedTuple):
    """The figures are its cgroup's, if it has one."""

    name: str
    repo: str | None = None
    memory_used: int | None = None
    memory_cap: int | None = None
    oom_kills: int | None = None


class Heartbeat(NamedTuple):
    host: str
    platform: Platform
    boot: str
    """A hash. Every WSL2 distribution of a PC has the same."""
    installation: str
    """A hash, which tells those distributions apart."""
    use: MachineUse
    runners: tuple[RunnerUse, ...]


class JobReport(NamedTuple):
    """A later one with the same ID replaces it."""

    id: str
    host: str
    runner: str
    repo: str
    run: int
    attempt: int
    job: str
    """Its key in the workflow."""
    seconds: float
    """Since it began. The machine's clock may be wrong, so no time of day is sent."""
    peak_memory: int | None
    memory_cap: int | None
    oom_kills: int | None
    swapped: int
    peak_load: float


class HealthKey(NamedTuple):
    id: str
    name: str
