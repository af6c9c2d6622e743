"""What every sandbox back end offers."""

import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol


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


@dataclass(frozen=True)
class Listener:
    """An address in the sandbox's own network that is served from outside it."""

    host: str
    port: int
    serve: Callable[[socket.socket], None]
    """Takes over the listening socket before the command starts, and returns at once."""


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
    """Some of `host_gpus()`. The task sees these alone, numbered from 0."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Variables that win over `env`, and are on no command line, where any user of the host could read them."""


NOT_EXECUTABLE, NOT_FOUND = 126, 127
"""Exit codes, as shells give them."""

Ending = Literal["exited", "timeout", "out_of_memory", "disk_full", "canceled"]


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    exit_code: int | None
    cpu_s: float
    peak_memory: int
    limits_enforced: dict[str, str]
    hit_process_limit: bool


class Sandbox(Protocol):
    def max_layers(self, path_length: int) -> int:
        """How many layers a workspace may have. Zero where files can only be copied."""

    def run(self, job: Job, log: Callable[[bytes], None], cancel: threading.Event) -> Outcome:
        """Returns once every process of the job is gone. Raises MachineError if it never started."""

    def attach(self, job: Job, stdout: int) -> int:
        """Runs the job on our own input and output, with no time limit. Returns its exit status."""

    def close(self) -> None: ...
