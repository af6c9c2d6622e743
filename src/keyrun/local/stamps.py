"""Telling the tasks that ask for it which commit they build. Only their keys hold it."""

from typing import TYPE_CHECKING

from keyrun.model.contract import FILE_TIME
from keyrun.model.ids import GitId
from keyrun.model.task import Stamp, Task

if TYPE_CHECKING:
    from keyrun.local.session import Session

_NO_COMMIT: dict[Stamp, str] = {"version": "unknown", "commit": "unknown", "time": str(FILE_TIME)}


def stamped(tasks: dict[str, Task], session: "Session", tree: GitId, commit: GitId | None) -> dict[str, Task]:
    if not (asking := [task for task in tasks.values() if task.stamps]):
        return tasks
    values = {what: _value(what, session, tree, commit) for what in {w for task in asking for _, w in task.stamps}}
    return tasks | {task.name: _with(task, values) for task in asking}


def _with(task: Task, values: dict[Stamp, str]) -> Task:
    env = dict(task.recipe.env) | {variable: values[what] for variable, what in task.stamps}
    return task._replace(recipe=task.recipe._replace(env=tuple(sorted(env.items()))))


def _value(what: Stamp, session: "Session", tree: GitId, planned: GitId | None) -> str:
    if not (commit := session.repository.find_commit(planned or "HEAD")):
        return _NO_COMMIT[what]
    if what == "time":
        return session.repository.git("log", "-1", "--no-show-signature", "--format=%ct", commit).decode().strip()
    is_dirty = planned is None and session.objects.tree_of(commit) != tree
    return (session.describe(commit) if what == "version" else commit) + "-dirty" * is_dirty
