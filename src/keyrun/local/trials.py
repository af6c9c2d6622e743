"""Executions that belong to no task graph: an audit's, and the search for forgotten inputs."""

from functools import cached_property
from typing import Protocol

from keyrun.execute.executor import Executor, Work
from keyrun.execute.search import Search, lacking_inputs
from keyrun.execute.terms import Terms
from keyrun.local.session import Session
from keyrun.local.tests import add_to_history
from keyrun.model.errors import KeyrunError
from keyrun.model.results import Execution
from keyrun.model.task import Task
from keyrun.toolchains import host


class Trials(Protocol):
    def search(self, task: Task, work: Work, search: Search) -> list[str]: ...

    def repeat(self, task: str, work: Work, stored: Execution) -> Execution:
        """The new execution is recorded, and never reused."""

    def close(self) -> None: ...


class LocalTrials:
    def __init__(self, session: Session) -> None:
        self._session = session

    def search(self, task: Task, work: Work, search: Search) -> list[str]:
        return lacking_inputs(self._executor, work, search, Terms(), self._session.cancel)

    def repeat(self, task: str, work: Work, stored: Execution) -> Execution:
        root, store = work.environment.root, self._session.store
        if root.kind == "host" and host.fingerprint(root.host_paths) != root.digest:
            raise KeyrunError("changed", "this host's tools have changed since it ran", "")
        execution = self._executor.execute(work)
        if says_something(work, execution):
            with store.db.transaction():
                add_to_history(self._session, task, execution, is_comparable=True)
                store.results.record(execution, reusable=False)
        return execution

    def close(self) -> None:
        if "_executor" in vars(self):
            self._executor.close()

    @cached_property
    def _executor(self) -> Executor:
        session = self._session
        return Executor(session.store, session.sources, session.new_objects, session.observer, session.cancel)


def says_something(work: Work, repeated: Execution) -> bool:
    """With no compiler cache, a sound task may pass its limits."""
    is_starved = work.manifest.recipe.caches and repeated.failure_kind in ("TIMEOUT", "OUT_OF_MEMORY")
    return repeated.verdict not in ("canceled", "machine") and not is_starved
