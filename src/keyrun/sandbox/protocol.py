"""What every sandbox back end offers."""

import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from keyrun.model.errors import MachineError
from keyrun.model.results import GUEST_FAILED


@dataclass(frozen=True)
class Workspace:
    folder: str
    """Holds `files`, which the task may change, and leaves room beside it for the back end."""
    layers: Sequence[str] = ()
    """Read-only folders that show through under `files`."""

    @property
    def files(self) -> str:
        return f"{self.folder}/files"


@dataclass(frozen=True)
class Mount:
    """A file or folder of the task's own, which it may usually change."""

    target: str
    source: str
    layer: str | None = None
    """A read-only folder that shows through under `source`."""
    is_read_only: bool = False
    is_kept: bool = False
    """Whether what the task adds to `source` is looked at afterwards."""


@dataclass(frozen=True)
class Listener:
    """An address in the sandbox's own network that is served from outside it."""

    host: str
    port: int
    serve: Callable[[socket.socket], None]
    """Takes over the listening socket before the command starts, and returns at once."""


@dataclass(frozen=True)
class Wanted:
    """What is looked at in the workspace's `files` afterwards. A back end may leave out all else."""

    reports: Sequence[str] = ()
    outputs: Sequence[str] = ()
    """Only if the command exits with 0."""
    watched: Sequence[str] = ()
    """For whether they were read."""
    max_size: int = 0


@dataclass(frozen=True)
class Job:
    argv: Sequence[str]
    env: Mapping[str, str]
    workdir: str
    workspace: Workspace
    root: str
    toolchain: str | None
    host_mounts: Sequence[str]
    network: bool
    timeout_s: float
    memory: int | None
    """With none, only our own limits hold, and the kernel kills one process and not the job."""
    mounts: Sequence[Mount] = ()
    listener: Listener | None = None
    gpus: Sequence[int] = ()
    """Some of those that its back end has. The task sees these alone, numbered from 0."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Variables that win over `env`, and are on no command line, where any user of the host could read them."""
    cpus: int = 1
    wanted: Wanted = Wanted()
    kvm: bool = False
    gpu_kind: str = ""
    suspect_image: str | None = None
    """The microVM image on which this job's guest has just failed."""
    owns_guest: bool = False
    """For a microVM: the command is root there, with every device and a root that it may change."""


NOT_EXECUTABLE, NOT_FOUND = 126, 127
"""Exit codes, as shells give them."""

Ending = Literal["exited", "timeout", "out_of_memory", "disk_full", "canceled", "too_slow"]


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    exit_code: int | None
    cpu_s: float
    peak_memory: int
    limits_enforced: dict[str, str]
    hit_process_limit: bool
    vm_image: str | None = None
    bad_output: str | None = None
    """Why what was wanted did not all come back."""
    was_overdue: bool = False
    """It ran past its timeout, and was excused because it was emulated."""


class GuestFailed(MachineError):
    """A microVM did not start, stopped, fell silent or broke the protocol. It has been destroyed."""

    def __init__(self, why: str, image: str, *, has_started: bool) -> None:
        super().__init__("sandbox_failed", f"{GUEST_FAILED}: {why}", "Run `keyrun doctor`, then try again.")
        self.why = why
        self.image = image
        self.has_started = has_started


class Sandbox(Protocol):
    def max_layers(self, path_length: int) -> int:
        """How many layers a workspace may have. Zero where files can only be copied."""

    def run(self, job: Job, log: Callable[[bytes], None], cancel: threading.Event) -> Outcome:
        """Returns once every process of the job is gone. Raises MachineError if it never started."""

    def attach(self, job: Job, stdout: int) -> int:
        """Runs the job on our own input and output, with no time limit. Returns its exit status."""

    def close(self) -> None: ...
