"""What a driver needs from whoever executes its misses: this machine, or a server's workers."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, Protocol

from keyrun.model.ids import Digest, Key
from keyrun.model.results import TaskRun
from keyrun.model.task import Task
from keyrun.plan.scheduler import Priority, priorities
from keyrun.store.history import Latest
from keyrun.store.tests import TestRecord


class Ended(NamedTuple):
    task: TaskRun
    log_tail: bytes = b""
    lost_inputs: bool = False
    """It could not start, because a dependency's stored outputs turned out to be gone."""


class Backlog(Protocol):
    def add(self, task: Task, key: Key, outputs: Mapping[str, Digest]) -> None: ...

    @property
    def is_busy(self) -> bool: ...

    def advance(self) -> Iterator[Ended]: ...

    def unstarted(self) -> Iterator[TaskRun]: ...

    def close(self) -> None: ...


def ranking(
    tasks: Mapping[str, Task], records: Mapping[str, TestRecord], latest: Mapping[str, Latest]
) -> Callable[[], dict[str, Priority]]:
    """To be called again when the tasks have grown."""
    chances = {name: record.recent_failures / (record.recent_runs + 1) for name, record in records.items()}
    chances |= {name: 1.0 for name, last in latest.items() if last.failed}
    durations = {name: record.duration_s for name, record in records.items() if record.duration_s}
    durations |= {name: last.duration_s for name, last in latest.items() if last.duration_s}
    return partial(priorities, tasks, chances, durations)
