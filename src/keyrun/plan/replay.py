"""Counting, commit by commit, which tasks would have been hits, and what the others are owed to."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from keyrun.model.files import TreeReader
from keyrun.model.ids import Fingerprint
from keyrun.model.task import Task
from keyrun.plan.manifest import Manifest
from keyrun.plan.reasons import differences

Cause = tuple[str, str]
"""The kind and the name of a reason."""


class Planned(NamedTuple):
    tasks: Mapping[str, Task]
    fingerprints: Mapping[str, Fingerprint]
    manifest: Callable[[Task], Manifest]


class Tally:
    def __init__(self, trees: TreeReader) -> None:
        self.kinds: dict[str, str] = {}
        self.planned: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self.misses: dict[str, Counter[frozenset[Cause]]] = defaultdict(Counter)
        """By task: how often it missed for just those causes."""
        self._trees = trees
        self._seen: set[Fingerprint] = set()
        self._last: Planned | None = None

    def add(self, commit: Planned) -> None:
        """Oldest first. The first commit only fills the imagined store."""
        if self._last:
            self._count(self._last, commit)
        self._seen.update(commit.fingerprints.values())
        self._last = commit

    def _count(self, before: Planned, now: Planned) -> None:
        causes: dict[str, frozenset[Cause]] = {}
        for name, task in now.tasks.items():
            own: set[Cause] = {("uncached", name)} if task.recipe.level == "open" else set()
            if name not in before.tasks:
                own.add(("new", name))
            elif now.fingerprints[name] != before.fingerprints[name]:
                old, new = before.manifest(before.tasks[name]), now.manifest(task)
                own.update(reason[:2] for reason in differences(old, new, {}, task.needs.toolchains, self._trees))
                own.update([("setting", "deps")] if set(task.deps) != set(before.tasks[name].deps) else ())
            causes[name] = frozenset(own.union(*(causes[dep] for dep in task.deps)))
            self.kinds[name] = task.kind
            self.planned[name] += 1
            if now.fingerprints[name] in self._seen and all(kind != "uncached" for kind, _ in causes[name]):
                self.hits[name] += 1
            else:
                self.misses[name][causes[name]] += 1
