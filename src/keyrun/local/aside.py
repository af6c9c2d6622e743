"""Running tasks to answer a question. Their results are stored, but they belong to no run."""

from collections.abc import Collection, Set
from contextlib import suppress

from keyrun.diagnose.quarantine import Quarantine
from keyrun.local.driver import Driver
from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.model.errors import Canceled, DefinitionError
from keyrun.model.observer import Observer
from keyrun.model.results import TaskRun
from keyrun.plan import graph


def run_aside(
    project: Project, names: Collection[str], *, afresh: Set[str] = frozenset(), jobs: int | None = None
) -> dict[str, TaskRun]:
    session = project.session
    tasks = graph.with_dependencies(project.definitions.tasks, names)
    project.prepare(tasks.values(), session.resolver())

    class Aside(Driver):
        def _quarantine_for(self, name: str) -> Quarantine | None:
            """Those asked about show how they really end. What they need holds them up no more than in a run."""
            with suppress(DefinitionError):
                return None if name in names else project.quarantine
            return None

    ended = Aside(project, tasks, Lookup(project, afresh), Observer(), jobs).drive()
    if session.cancel.is_set():
        raise Canceled
    return {task.task: task for task in ended}
