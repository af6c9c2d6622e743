"""`keyrun plan`: what a run would do, and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.local.lookup import Lookup
from keyrun.local.selection import Changes, Selected
from keyrun.local.session import Session
from keyrun.model.ids import Fingerprint, GitId, Key
from keyrun.model.results import Reason

State = Literal["hit", "joined", "run", "pending"]


class PlannedTask(NamedTuple):
    task: str
    kind: str
    state: State
    key: Key | None
    fingerprint: Fingerprint
    reasons: tuple[Reason, ...]


@dataclass(frozen=True)
class Plan:
    counts: dict[str, int]
    tasks: list[PlannedTask]
    commit: GitId | None
    tree: GitId
    changes: Changes | None
    notes: list[str]


def plan(session: Session, targets: Sequence[str], *, rev: str | None, base: str | None) -> Plan:
    selected = Selected(session, targets, rev, base)
    project, tasks = selected.project, selected.tasks
    lookup = Lookup(project, keys_at_base=selected.keys_at_base)
    lookup.needs_files = False
    keys, outputs = selected.follow_hits(lookup)

    planned = []
    fingerprints = project.fingerprints(tasks)
    for name, task in tasks.items():
        key = keys.get(name)
        if name in outputs:
            planned.append(PlannedTask(name, task.kind, "hit", key, fingerprints[name], ()))
            continue
        state: State = "pending"
        if key:
            state = "joined" if lookup.may_reuse(task) and session.store.is_claimed(key) else "run"
        planned.append(PlannedTask(name, task.kind, state, key, fingerprints[name], lookup.reasons(task, key, outputs)))
    states = Counter(task.state for task in planned)
    counts = {
        "tasks": len(planned),
        "hit": states["hit"],
        "joined": states["joined"],
        "to_run": states["run"],
        "pending": states["pending"],
    }
    unread = [name for name, task in tasks.items() if task.recipe.emits and name not in outputs]
    for name in unread:
        session.observer.warning(f'"{name}" emits tasks, which are not known until it has run')
    return Plan(counts, planned, project.commit, project.tree, selected.changes(), selected.notes)
