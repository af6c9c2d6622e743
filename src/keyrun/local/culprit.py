"""`keyrun culprit`: the commit that broke a task."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.diagnose.culprit import Record, Search
from keyrun.diagnose.findings import Findings
from keyrun.local.aside import run_aside
from keyrun.local.evidence import last_failure
from keyrun.local.interrupts import signals_cancel
from keyrun.local.lookup import Lookup
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError, MachineError, UsageError
from keyrun.model.ids import GitId
from keyrun.model.results import Execution, TaskRun
from keyrun.model.task import Task, unsharded
from keyrun.plan import graph
from keyrun.toolchains.resolve import Resolver, UnsolvedResolver

MAX_COMMITS = 10_000
MAX_STEPS = 60

Outcome = Literal["passed", "failed", "untestable"]
Reason = Literal["found", "passes_at_bad", "fails_at_good", "unchanged", "untestable"]


class Step(NamedTuple):
    commit: GitId
    outcome: Outcome
    source: Literal["stored", "ran"]


@dataclass(frozen=True)
class Culprit:
    task: str
    culprit: GitId | None
    subject: str | None
    confidence: float
    reason: Reason
    suspects: list[GitId]
    """Several, where the task cannot be tested between them."""
    commits: int
    candidates: int
    executions: int
    steps: list[Step]


def culprit(session: Session, name: str, good: str, bad: str, *, test: str | None, jobs: int | None) -> Culprit:
    commits = _commits(session, good, bad)
    session.loader.keeps = False
    last = Project.at(session, commits[-1])
    if not graph.named(name, last.definitions.tasks):
        raise graph.unknown_target(name, last.definitions.tasks)
    name = unsharded(name)  # tests move between shards
    changes = dict(_changes(session, commits, name))
    states = list(changes)
    if len(states) == 1:
        return Culprit(name, None, None, 1.0, "unchanged", [], len(commits) - 1, 0, 0, [])
    inquiry = _Inquiry(session, name, changes, test, jobs)
    with signals_cancel(session):
        indices, confidence = inquiry.search()
    suspects = [states[index] for index in indices if 0 < index < len(states)]
    reason: Reason = "found"
    if len(indices) > 1:
        reason = "untestable"
        if indices[0] == 0 and len(indices) == 2 and inquiry.is_absent(0):  # the commit that added it
            reason = "found"
    elif not suspects:
        reason = "passes_at_bad" if indices[0] else "fails_at_good"
    found = suspects[0] if reason == "found" and suspects else None
    subject = found and session.repository.git("log", "-1", "--format=%s", found, "--").decode(errors="replace").strip()
    counts = len(commits) - 1, len(states) - 1, inquiry.executions
    return Culprit(name, found, subject, round(confidence, 4), reason, suspects, *counts, inquiry.steps)


def candidates(session: Session, name: str, good: str, bad: str) -> list[GitId]:
    """The commits after `good` that change the task, the oldest first."""
    return [commit for commit, _ in _changes(session, _commits(session, good, bad), name)][1:]


def _commits(session: Session, good: str, bad: str) -> list[GitId]:
    repository = session.repository
    first, last = repository.commit(good), repository.commit(bad)
    if first == last or repository.merge_base(good, last) != first:
        raise UsageError("bad_range", f'"{good}" does not come before "{bad}"', "--good must be an ancestor of --bad.")
    listed = repository.git(
        "rev-list", "--first-parent", "--ancestry-path", "--reverse", f"{first}..{last}", "--"
    ).split()
    listed = listed or repository.git("rev-list", "--first-parent", "--reverse", f"{first}..{last}", "--").split()
    if len(listed) > MAX_COMMITS:
        raise UsageError("limit", f"there are more than {MAX_COMMITS:,} commits between them", "Name a later --good.")
    return [first, *(GitId(commit.decode()) for commit in listed)]


def _changes(session: Session, commits: list[GitId], name: str) -> Iterator[tuple[GitId, list[str]]]:
    """The first commit, and those that change the task's fingerprint. An open task's says too little."""
    resolver = UnsolvedResolver(session.store.results, session.solve)
    before: object = object()
    for commit in commits:
        project = Project.at(session, commit)
        tasks = _prepared(project, name, resolver)
        fingerprints = project.fingerprints(tasks)
        if (now := [str(fingerprints[each]) for each in graph.named(name, tasks)]) != before:
            yield commit, now
        before = now


def _prepared(project: Project, name: str, resolver: Resolver) -> dict[str, Task]:
    """Empty where the task does not exist, or the definitions are broken."""
    try:
        defined = project.definitions.tasks
        tasks = graph.with_dependencies(defined, graph.named(name, defined))
        project.prepare(tasks.values(), resolver)
    except DefinitionError:
        return {}
    return tasks


class _Inquiry:
    def __init__(
        self, session: Session, name: str, changes: dict[GitId, list[str]], test: str | None, jobs: int | None
    ) -> None:
        self.steps: list[Step] = []
        self.executions = 0
        self._session = session
        self._name = name
        self._states = list(changes)
        self._fingerprints = list(changes.values())
        self._jobs = jobs
        self._planned: dict[int, tuple[Project, dict[str, Task]]] = {}
        self._sought_tests = {test} if test else set()
        self._is_told = test is not None
        self._sought_tasks: set[str] = set()
        """With those, what fails at the bad commit. Another failure on the way is not the one that is sought."""
        records = session.store.tests.of_tasks(session.clone)
        own = [records[each] for each in graph.named(name, records)]
        flakes = sum(record.recent_flakes for record in own)
        tries = min((record.recent_runs - record.recent_failures for record in own), default=0) + flakes
        self._is_flaky = any(record.flakes for record in own)
        self._record = Record(tries, flakes)
        self._failing_at_good: set[str] = set()
        self._consulted: set[str] = set()

    def search(self) -> tuple[range, float]:
        best = self._search()
        if best[0] == range(1) and self._failing_at_good and (newer := self._sought_tests - self._failing_at_good):
            self._sought_tests, self._is_told = newer, True
            self._consulted.clear()
            if (narrower := self._search())[0].start not in (0, len(self._states)):
                return narrower
        return best

    def _search(self) -> tuple[range, float]:
        last = len(self._states) - 1
        search = Search(last, self._record)
        if "passed" not in self._observe(search, last, may_run=True):
            # All that the store knows comes first, back to its latest pass.
            for state in () if self._is_flaky else reversed(range(last)):
                if "passed" in self._observe(search, state, may_run=False):
                    break
                del self._planned[state]
        for _ in range(MAX_STEPS):
            if (wanted := search.next_state()) is None:
                break
            self._observe(search, wanted, may_run=True)
        return search.best()

    def _observe(self, search: Search, state: int, *, may_run: bool) -> list[Outcome]:
        stored = [] if self._is_flaky else self._stored(state)
        outcomes = stored or ([self._run(state)] if may_run else [])
        for outcome in outcomes:
            self.steps.append(Step(self._states[state], outcome, "stored" if stored else "ran"))
            if outcome == "untestable":
                search.skip(state)
            elif outcome == "failed":
                search.observe(state, passed=False)
            else:  # which holds too where a revert brought this state back
                alike = (n for n, each in enumerate(self._fingerprints) if each == self._fingerprints[state])
                search.observe(max(alike), passed=True)
        return outcomes

    def is_absent(self, state: int) -> bool:
        return not self._plan(state)[1]

    def _plan(self, state: int) -> tuple[Project, dict[str, Task]]:
        if state not in self._planned:
            project, session = Project.at(self._session, self._states[state]), self._session
            self._planned[state] = (
                project,
                _prepared(project, self._name, session.resolver()),
            )
        return self._planned[state]

    def _stored(self, state: int) -> list[Outcome]:
        """Each stored failure counts once."""
        project, tasks = self._plan(state)
        if not tasks:
            return ["untestable"]
        keys, outputs = Lookup(project).follow_hits(tasks)
        if outputs.keys() == tasks.keys():
            return ["passed"]
        results, outcomes = self._session.store.results, []
        for name in [name for name in keys if name not in outputs and tasks[name].recipe.level != "open"]:
            latest = results.latest_verdict(keys[name])
            for execution in [latest, *results.verdicts_beside(latest)] if latest else []:
                if execution.verdict == "code" and f"{state}{execution.id}" not in self._consulted:
                    self._consulted.add(f"{state}{execution.id}")
                    outcomes.append(self._outcome(state, {name: execution}))
        # One shard that failed otherwise says nothing of the rest.
        return [outcome for outcome in outcomes if outcome == "failed"]

    def _run(self, state: int) -> Outcome:
        project, tasks = self._plan(state)
        if not tasks:
            return "untestable"
        names = graph.named(self._name, tasks)
        self._session.observer.checking(self._name, f"running it at {self._states[state][:12]}")
        ended = run_aside(project, names, afresh=set(names) if self._is_flaky else set(), jobs=self._jobs)
        self.executions += any(
            task.source == "ran" and (name in names or task.status == "FAILED") for name, task in ended.items()
        )
        if broken := next((task for task in ended.values() if task.verdict == "machine"), None):
            hint = "Mend that, and search again: results so far are kept."
            raise MachineError("machine", f'"{broken.task}" could not be run: {broken.message}', hint)
        self._is_flaky |= any(ended[name].flaky for name in names)
        failed = {name: execution for name, task in ended.items() if (execution := self._failed(task))}
        self._consulted.update(f"{state}{execution.id}" for execution in failed.values())
        return self._outcome(state, failed) if failed else "passed"

    def _failed(self, task: TaskRun) -> Execution | None:
        return self._session.store.results.execution(task.execution or "") if task.status == "FAILED" else None

    def _outcome(self, state: int, failed: dict[str, Execution]) -> Outcome:
        found = [last_failure(self._session, execution) or Findings(False) for execution in failed.values()]
        failing = {name for each in found for name in each.failing}
        tasks = set(map(unsharded, failed))
        self._failing_at_good |= failing if state == 0 else set()
        if state == len(self._states) - 1 and not self._is_told:
            with suppress(DefinitionError):
                failing = {name for name in failing if name not in self._plan(state)[0].quarantine} or failing
            self._sought_tests |= failing
            self._sought_tasks |= tasks
            return "failed"
        if state == len(self._states) - 1 and failing and not self._sought_tests & failing:
            known = {record.test_id for record in self._session.store.tests.of_tests(self._session.clone, self._name)}
            if not self._sought_tests & known:
                message = f'"{self._name}" has no known test "{min(self._sought_tests)}"'
                raise UsageError("unknown_test", message, f"One that fails at the bad commit is {min(failing)}.")
        if self._sought_tests & failing or (not self._sought_tests and not failing and self._sought_tasks & tasks):
            return "failed"
        is_own = tasks == {self._name}
        return "passed" if is_own and all(each.only_tests_failed for each in found) else "untestable"
