"""The part of the gate that needs a run: emitted tasks are known only once their emitters have passed."""

from contextlib import suppress

from keyrun.local.driver import Driver
from keyrun.local.lookup import Lookup
from keyrun.local.selection import Selected
from keyrun.model.errors import DefinitionError, MachineError, UsageError
from keyrun.model.observer import Observer
from keyrun.model.task import unsharded
from keyrun.plan import graph


def dropped_emitted_tasks(selected: Selected, targets: list[str]) -> list[str]:
    """Those that the same check has at the base, and that this run, which has passed, has not."""
    session = selected.project.session
    with suppress(DefinitionError, UsageError):
        if selected.base and any(task.recipe.emits for task in selected.base.definitions.tasks.values()):
            base = Selected(session, targets, selected.base.commit, None)
            _run_emitters(base)
            emitted = base.tasks.keys() - base.project.definitions.tasks.keys()
            kept = set(map(unsharded, [*selected.tasks, *selected.project.definitions.tasks]))
            return sorted(set(map(unsharded, emitted)) - kept)
    return []


def _run_emitters(base: Selected) -> None:
    tried: set[str] = set()
    while True:
        outputs = base.follow_hits(Lookup(base.project))[1]
        needs = {
            name: graph.with_dependencies(base.tasks, [name])
            for name, task in base.tasks.items()
            if task.recipe.emits and name not in outputs and name not in tried
        }
        runnable = [name for name, tasks in needs.items() if all(t.recipe.level != "open" for t in tasks.values())]
        if not runnable:
            return
        tried.update(runnable)
        tasks = graph.with_dependencies(base.tasks, runnable)
        for ended in Driver(base.project, tasks, Lookup(base.project), Observer(), None).drive():
            if ended.verdict == "machine":
                raise MachineError("machine", f'"{ended.task}" could not be run at the base: {ended.message}', "Rerun.")
