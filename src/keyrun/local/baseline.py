"""How failed tasks fare at the merge base: from the store, or else by running them there."""

from collections.abc import Mapping

from keyrun.local.aside import run_aside
from keyrun.local.evidence import tries_of
from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.model.errors import KeyrunError
from keyrun.model.results import Execution
from keyrun.model.task import Task
from keyrun.plan import graph


def failures_at(
    base: Project, tasks: Mapping[str, Task], names: set[str], jobs: int | None, *, may_run: bool
) -> dict[str, Execution]:
    """`tasks` are prepared. A key that has also passed there is no failure of the base."""
    session, results = base.session, base.session.store.results
    keys, outputs = Lookup(base).follow_hits(graph.with_dependencies(tasks, names))
    found: dict[str, Execution | None] = {}
    unknown = []
    for name in sorted(names - outputs.keys()):
        if name in keys and (execution := results.latest_verdict(keys[name])) and tries_of(session, execution):
            found[name] = execution
        elif may_run and all(task.recipe.level != "open" for task in graph.with_dependencies(tasks, [name]).values()):
            session.observer.checking(name, "running it at the merge base")
            unknown.append(name)
    if unknown:
        try:
            ended = run_aside(base, unknown, jobs=jobs)
            found |= {name: results.execution(ended[name].execution or "") for name in unknown}
            faults = [task.message for task in ended.values() if task.verdict == "machine"]
        except (KeyrunError, OSError) as error:
            faults = [str(error)]
        if faults:
            session.observer.warning(f"the merge base could not be tested, so failures count as new: {faults[0]}")
    return {
        name: execution
        for name, execution in found.items()
        if execution and all(each.verdict == "code" for each in (execution, *results.verdicts_beside(execution)))
    }
