"""After a run's tasks have ended: whose fault each failure is."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

from keyrun.diagnose import sameness, undeclared
from keyrun.diagnose.findings import Findings
from keyrun.diagnose.flakes import WHOLE_TASK
from keyrun.local.baseline import failures_at
from keyrun.local.evidence import details_of, is_same_ending, last_failure
from keyrun.local.forgotten import Finder
from keyrun.local.selection import Selected
from keyrun.local.session import Session
from keyrun.model.results import Blame, Execution, TaskRun
from keyrun.model.task import unsharded


def blame(
    selected: Selected, failed: Sequence[TaskRun], jobs: int | None, *, may_run: bool
) -> Iterator[tuple[TaskRun, Blame]]:
    """Without `may_run`, only the store is asked."""
    project, session = selected.project, selected.project.session
    executions = {task.task: session.store.results.execution(task.execution or "") for task in failed}
    found = {name: last_failure(session, execution) or Findings(False) for name, execution in executions.items()}
    names = {task.task for task in failed if task.verdict == "code"}
    at_base = {}
    if names and selected.base:
        # A test may have been in another shard there.
        tasks, groups = selected.prepared_at_base, set(map(unsharded, names))
        at_base = failures_at(
            selected.base, tasks, {name for name in tasks if unsharded(name) in groups}, jobs, may_run=may_run
        )

    with closing(Finder(project)) as finder:
        for task in sorted(failed, key=lambda task: not undeclared.speaks_of_lack(found[task.task])):
            execution, failure = executions[task.task], found[task.task]
            blamed = Blame(quarantined=[name for name in failure.failing if name in project.quarantine])
            earlier = [each for name, each in at_base.items() if unsharded(name) == unsharded(task.task)]
            if execution and earlier and task.task in names:
                is_old, alike = _against_base(session, execution, failure, earlier, blamed.quarantined)
                blamed = blamed._replace(pre_existing=sorted(alike))
                task = task._replace(verdict="pre_existing") if is_old else task
            if (
                may_run
                and execution
                and task.task in names
                and (lack := finder.find(selected.tasks[task.task], execution, failure))
            ):
                more = f" and {len(lack.paths) - 1} more" if len(lack.paths) > 1 else ""
                message = f'it needs "{lack.paths[0]}"{more}, which it does not declare'
                task = task._replace(failure_kind="UNDECLARED_INPUT", message=message)
                blamed = blamed._replace(undeclared_inputs=lack.paths, line_to_add=lack.line_to_add, hint=lack.hint)
            yield task, blamed


def _against_base(
    session: Session, execution: Execution, failure: Findings, earlier: list[Execution], quarantined: Sequence[str]
) -> tuple[bool, set[str]]:
    """Returns whether all of the failure is old, and which of its tests are."""
    if execution in earlier:
        return True, set(failure.failing)
    before = sameness.together([last_failure(session, each) or Findings(False) for each in earlier])
    alike, grown = sameness.tests_failing_alike(failure, before), set()
    if alike or not failure.failing:
        old = {name: said for each in earlier for name, said in details_of(session, each).items()}
        grown = {name for name, said in details_of(session, execution).items() if said - old.get(name, Counter())}
    alike -= grown
    rest = failure._replace(tests=tuple(t for t in failure.tests if t.test_id in alike or t.test_id not in quarantined))
    ends_alike = any(is_same_ending(execution, each) for each in earlier)
    return ends_alike and grown.isdisjoint(rest.failing or [WHOLE_TASK]) and sameness.is_nothing_new(
        rest, before
    ), alike
