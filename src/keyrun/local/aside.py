"""Running tasks to answer a question. Their results are stored, but they belong to no run."""

from collections.abc import Collection, Set

from keyrun.local.driver import Driver
from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.model.errors import Canceled
from keyrun.model.observer import Observer
from keyrun.model.results import TaskRun
from keyrun.plan import graph
from keyrun.toolchains.resolve import Resolver


def run_aside(
    project: Project, names: Collection[str], *, afresh: Set[str] = frozenset(), jobs: int | None = None
) -> dict[str, TaskRun]:
    session = project.session
    tasks = graph.with_dependencies(project.definitions.tasks, names)
    project.prepare(tasks.values(), Resolver(session.store.results, session.solve))
    ended = Driver(project, tasks, Lookup(project, afresh), Observer(), jobs).drive()
    if session.cancel.is_set():
        raise Canceled
    return {task.task: task for task in ended}
