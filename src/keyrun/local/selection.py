"""Which tasks a command is about: its targets, what they need, and what a base makes needless."""

from collections.abc import Sequence
from dataclasses import dataclass

from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError
from keyrun.model.ids import Fingerprint, GitId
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
            if if_affected:
                at_base = self._fingerprints_at_base(self._base, candidates)
                if_affected &= set(graph.affected(candidates, project.fingerprints(candidates), at_base))
        self.targets = always | if_affected
        self.tasks = graph.with_dependencies(candidates, self.targets) if self._base else candidates
        """In dependency order."""
        if not self.tasks and not (self._base and candidates):
            session.observer.warning("no task was selected; open tasks run only when they are named")

    def changes(self) -> "Changes | None":
        if self._base is None or self._base.commit is None:
            return None
        now, before = self.project.definitions.tasks, self._tasks_at(self._base)
        redefined = (
            name for name in now.keys() & before.keys() if now[name]._replace(at=before[name].at) != before[name]
        )
        return Changes(
            self._base.commit, sorted(now.keys() - before.keys()), sorted(before.keys() - now.keys()), sorted(redefined)
        )

    def _tasks_at(self, base: Project) -> dict[str, Task]:
        try:
            return base.definitions.tasks
        except DefinitionError as error:
            if error.code != "no_definitions":
                self._warn_of_broken_base(error)
            return {}

    def _fingerprints_at_base(self, base: Project, wanted: dict[str, Task]) -> dict[str, Fingerprint]:
        defined = self._tasks_at(base)
        tasks = graph.with_dependencies(defined, wanted.keys() & defined.keys())
        try:
            base.prepare(tasks.values(), self._resolver)
        except DefinitionError as error:
            self._warn_of_broken_base(error)
            return {}
        return base.fingerprints(tasks)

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
