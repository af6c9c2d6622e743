"""Which tasks a command is about: its targets, what they need, and what a base makes needless."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.ids import Digest, GitId, Key
from keyrun.model.task import Task, unsharded
from keyrun.plan import graph

if TYPE_CHECKING:
    from keyrun.local.emitted import Emitted


class Selected:
    def __init__(
        self,
        session: Session,
        targets: Sequence[str],
        rev: str | None,
        base: str | None,
        affected: Set[str] | None = None,
    ) -> None:
        """`affected` is what the same arguments gave before. It spares looking at the other tasks again."""
        self.project = project = Project.open(session, rev)
        self._resolver = session.resolver()
        defined = project.definitions.tasks
        always, if_affected, self._sought = graph.resolve_targets(project.definitions, targets)
        if_affected = if_affected if affected is None else if_affected & affected
        self._unmatched = set(self._sought)
        # A target that no file defines may be emitted.
        self._searched = {name for name, task in defined.items() if _may_be_searched(task)} if self._sought else set()
        self._emitted: Emitted | None = None
        self._by_default = not targets
        self._check_targets_exist()
        candidates = graph.with_warmers(defined, always | if_affected | self._searched)
        project.prepare(candidates.values(), self._resolver)
        project.check_inputs(candidates.values())

        self.base: Project | None = None
        if base is not None:
            head = project.commit or session.repository.find_commit("HEAD")
            self.base = Project.at(session, session.repository.merge_base(base, head))
        self._candidates = candidates
        if if_affected and self.base and affected is None:
            at_base = self.base.fingerprints(self.prepared_at_base)
            if_affected &= set(graph.affected(candidates, project.fingerprints(candidates), at_base))
        self.affected = frozenset(if_affected)
        self.targets = always | if_affected
        self.tasks = graph.with_warmers(candidates, self.targets | self._searched) if self.base else {**candidates}
        """In dependency order. `grow` adds to them."""
        self.notes = list(project.definitions.notes)
        for note in self.notes:
            session.observer.warning(note)
        for target in targets:
            if (check := project.definitions.checks.get(target)) and not check.always + check.if_affected:
                session.observer.warning(f'check "{target}" has no task; tests() takes only those of kind "test"')
        if not targets and not candidates:
            session.observer.warning("there is nothing to run" + ("; name an open task to run it" * bool(defined)))

    def grow(self, emitter: Task, outputs: Digest) -> dict[str, Task]:
        """Takes in what an emitter that has passed defines. Returns the tasks that are new."""
        from keyrun.local.emitted import Emitted

        if emitter.name not in self.targets and emitter.name not in self._searched:
            return {}
        self._emitted = self._emitted or Emitted(self.project)
        names, known = self._emitted.read(emitter, outputs), self._emitted.tasks
        if emitter.name in self.targets:
            self.targets.update(n for n in names if not self._by_default or known[n].recipe.level != "open")
        for target in self._sought:
            if found := graph.matching(target, names):
                self.targets.update(found)
                self._unmatched.discard(target)
        self._searched.discard(emitter.name)
        self._searched.update(name for name in names if self._unmatched and _may_be_searched(known[name]))
        wanted = graph.with_dependencies(known, self.targets | self._searched)
        new = {name: task for name, task in wanted.items() if name not in self.tasks}
        self.project.prepare(new.values(), self._resolver)
        self.project.check_inputs(new.values())
        self.tasks.update(new)
        self._check_targets_exist()
        return new

    def follow_hits(self, lookup: Lookup) -> tuple[dict[str, Key], dict[str, Digest]]:
        """As the lookup's, with what the emitters among the hits define."""
        while True:
            keys, outputs = lookup.follow_hits(self.tasks)
            emitters = [task for name, task in self.tasks.items() if task.recipe.emits and name in outputs]
            if not [name for task in emitters for name in self.grow(task, outputs[task.name])]:
                return keys, outputs

    def _check_targets_exist(self) -> None:
        if self._unmatched and not self._searched:
            tasks, checks, *_ = self.project.definitions
            first = next(target for target in self._sought if target in self._unmatched)
            raise graph.unknown_target(first, [*(self._emitted.tasks if self._emitted else tasks), *checks])

    def keys_at_base(self) -> dict[str, Key]:
        """By task name: those that are known without running anything."""
        if self.base is None:
            return {}
        at_base, wanted = self.prepared_at_base, set(map(unsharded, self.tasks))
        if not any(task.recipe.emits for task in self.tasks.values()):  # what is emitted may need any other
            at_base = graph.with_dependencies(at_base, [name for name in at_base if unsharded(name) in wanted])
        return Lookup(self.base).follow_hits(at_base)[0]

    def changes(self) -> "Changes | None":
        if self.base is None or self.base.commit is None:
            return None
        now, before = self.project.definitions.tasks, self._defined_at_base
        redefined = (name for name in now.keys() & before.keys() if _as_written(now[name]) != _as_written(before[name]))
        return Changes(
            self.base.commit, sorted(now.keys() - before.keys()), sorted(before.keys() - now.keys()), sorted(redefined)
        )

    @cached_property
    def _defined_at_base(self) -> dict[str, Task]:
        try:
            return self.base.definitions.tasks if self.base else {}
        except DefinitionError as error:
            if error.code != "no_definitions":
                self._warn_of_broken_base(error)
            return {}

    @cached_property
    def prepared_at_base(self) -> dict[str, Task]:
        defined, wanted = self._defined_at_base, set(map(unsharded, self._candidates))
        tasks = graph.with_dependencies(defined, [name for name in defined if unsharded(name) in wanted])
        try:
            if self.base:
                self.base.prepare(tasks.values(), self._resolver)
        except DefinitionError as error:
            self._warn_of_broken_base(error)
            return {}
        return tasks

    def _warn_of_broken_base(self, error: DefinitionError) -> None:
        message = f"the definitions at the base are broken, so every task counts as new: {error.message}"
        self.project.session.observer.warning(message)


def _as_written(task: Task) -> Task:
    """Without its place, and without what its rule found in the tree."""
    inputs = task.inputs._replace(found=(), generated=()) if task.inputs.found else task.inputs
    return task._replace(at=Location(""), inputs=inputs)


def _may_be_searched(task: Task) -> bool:
    return bool(task.recipe.emits) and task.recipe.level != "open"


@dataclass(frozen=True)
class Changes:
    """Task names, against the merge base."""

    merge_base: GitId
    added: list[str]
    removed: list[str]
    redefined: list[str]
