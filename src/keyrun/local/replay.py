"""`keyrun replay`: what would have been hits over recent history. It runs nothing and resolves no toolchain."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError, UsageError
from keyrun.model.ids import GitId
from keyrun.model.task import Task
from keyrun.plan import graph
from keyrun.plan.narrowing import CostlyInput, Narrowing, costly_inputs, narrowings
from keyrun.plan.replay import Planned, Tally
from keyrun.toolchains.resolve import Resolver, UnsolvedResolver


class Share(NamedTuple):
    planned: int
    hits: int
    share: float | None
    """From 0 to 1. None if nothing was planned."""


class TaskShare(NamedTuple):
    task: str
    kind: str
    planned: int
    hits: int
    share: float | None


class Unplanned(NamedTuple):
    commit: GitId
    message: str


@dataclass(frozen=True)
class Replay:
    commits: int
    """Those that were counted."""
    all: Share
    tests: Share
    tasks: list[TaskShare]
    inputs: list[CostlyInput]
    narrowings: list[Narrowing]
    unplanned: list[Unplanned]


def replay(session: Session, commits: int, *, rev: str | None, current_definitions: bool) -> Replay:
    repository = session.repository
    head = repository.commit(rev or "HEAD")
    current = Project.at(session, head) if rev or repository.worktree is None else Project.open(session, None)
    tasks_now = current.definitions.tasks
    listed = repository.git("rev-list", "--first-parent", "--reverse", f"--max-count={commits + 1}", head, "--")
    session.loader.keeps = False
    resolver, tally = UnsolvedResolver(session.store.results, session.solve), Tally(session.objects)
    unplanned, planned = [], 0
    for commit in map(GitId, listed.decode().split()):
        project = Project.at(session, commit)
        if current_definitions or (current.has_files and not project.has_files):
            project = project.with_definitions_of(current)
        try:
            tally.add(_plan(project, resolver))
            planned += 1
        except DefinitionError as error:
            unplanned.append(Unplanned(commit, f"{error.at}: {error.message}" if error.at else error.message))
    if planned < 2:
        why = f": {unplanned[-1].message}" if unplanned else ""
        hint = "Try it where there is more history. A shallow clone needs `git fetch --unshallow`."
        raise UsageError("no_history", f"replay needs two commits that can be planned, and found {planned}{why}", hint)
    names = sorted(tally.planned)
    return Replay(
        commits=planned - 1,
        all=_share(tally, names),
        tests=_share(tally, [name for name in names if tally.kinds[name] == "test"]),
        tasks=[TaskShare(name, tally.kinds[name], *_share(tally, [name])) for name in names],
        inputs=costly_inputs(tally.misses),
        narrowings=narrowings(tally.misses, tasks_now),
        unplanned=unplanned,
    )


def _plan(project: Project, resolver: Resolver) -> Planned:
    """What a bare `keyrun run` takes."""
    wanted = graph.resolve_targets(project.definitions, ())[0]
    tasks: dict[str, Task] = graph.with_dependencies(project.definitions.tasks, wanted)
    project.prepare(tasks.values(), resolver)
    return Planned(tasks, project.fingerprints(tasks), partial(project.manifest, dep_outputs=()))


def _share(tally: Tally, names: Collection[str]) -> Share:
    planned, hits = (sum(counts[name] for name in names) for counts in (tally.planned, tally.hits))
    return Share(planned, hits, round(hits / planned, 4) if planned else None)
