"""Which tasks a command is about: its targets, what they need, and what a base makes needless."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError
from keyrun.model.ids import GitId, Key
from keyrun.model.task import Task
from keyrun.plan import graph
from keyrun.toolchains.resolve import Resolver


class Selected:
    def __init__(self, session: Session, targets: Sequence[str], rev: str | None, base: str | None) -> None:
        self.project = project = Project.open(session, rev)
        self._resolver = Resolver(session.store.results, session.solve)
        defined = project.definitions.tasks
        always, if_affected = graph.resolve_targets(project.definitions, targets)
        candidates = graph.with_dependencies(defined, always | if_affected)
        project.prepare(candidates.values(), self._resolver)
        project.check_inputs(candidates.values())

        self._base: Project | None = None
        if base is not None:
            head = project.commit or session.repository.find_commit("HEAD")
            self._base = Project.at(session, session.repository.merge_base(base, head))
        self._candidates = candidates
        if if_affected and self._base:
            at_base = self._base.fingerprints(self._prepared_at_base)
            if_affected &= set(graph.affected(candidates, project.fingerprints(candidates), at_base))
        self.targets = always | if_affected
        self.tasks = graph.with_dependencies(candidates, self.targets) if self._base else candidates
        """In dependency order."""
        self.notes = list(project.definitions.notes)
        if not project.has_files and not any(task.kind == "test" for task in defined.values()):
            self.notes.append("NO TEST WAS FOUND, so a pass says nothing about tests. `keyrun init` shows what was.")
        for note in self.notes:
            session.observer.warning(note)
        for target in targets:
            if (check := project.definitions.checks.get(target)) and not check.always + check.if_affected:
                session.observer.warning(f'check "{target}" has no task; tests() takes only those of kind "test"')
        if not targets and not candidates:
            session.observer.warning("there is nothing to run" + ("; name an open task to run it" * bool(defined)))

    def passes_at_base(self) -> dict[str, Key]:
        """By task name: the keys that the store has a pass for."""
        if self._base is None:
            return {}
        keys, outputs = Lookup(self._base).follow_hits(self._prepared_at_base)
        return {name: keys[name] for name in outputs}

    def changes(self) -> "Changes | None":
        if self._base is None or self._base.commit is None:
            return None
        now, before = self.project.definitions.tasks, self._defined_at_base
        redefined = (
            name for name in now.keys() & before.keys() if now[name]._replace(at=before[name].at) != before[name]
        )
        return Changes(
            self._base.commit, sorted(now.keys() - before.keys()), sorted(before.keys() - now.keys()), sorted(redefined)
        )

    @cached_property
    def _defined_at_base(self) -> dict[str, Task]:
        try:
            return self._base.definitions.tasks if self._base else {}
        except DefinitionError as error:
            if error.code != "no_definitions":
                self._warn_of_broken_base(error)
            return {}

    @cached_property
    def _prepared_at_base(self) -> dict[str, Task]:
        defined = self._defined_at_base
        tasks = graph.with_dependencies(defined, self._candidates.keys() & defined.keys())
        try:
            if self._base:
                self._base.prepare(tasks.values(), self._resolver)
        except DefinitionError as error:
            self._warn_of_broken_base(error)
            return {}
        return tasks

    def _warn_of_broken_base(self, error: DefinitionError) -> None:
        message = f"the definitions at the base are broken, so every task counts as new: {error.message}"
        self.project.session.observer.warning(message)


@dataclass(frozen=True)
class Changes:
    """Task names, against the merge base."""

    merge_base: GitId
    added: list[str]
    removed: list[str]
    redefined: list[str]
