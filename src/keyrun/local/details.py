"""One task of a run: how it stands, its tests, its earlier runs, and what changed in its key."""

import difflib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from keyrun.diagnose.findings import TestStatus
from keyrun.local.evidence import tries_of
from keyrun.local.failures import BLAMED, Failure, failure_of
from keyrun.local.history import execution_of, find_task
from keyrun.local.logs import UNTRUSTED
from keyrun.local.overview import TaskRow, task_row
from keyrun.local.view import RunView
from keyrun.model.errors import KeyrunError
from keyrun.model.ids import GitId, Key
from keyrun.model.results import ActiveTask, Reason, Source, Status, Verdict
from keyrun.model.times import timestamp
from keyrun.plan.manifest import Manifest
from keyrun.plan.reasons import changed_files
from keyrun.store.blobs import BadBlob
from keyrun.store.courses import RUNS_SEARCHED, Earlier

TESTS_PAGE = 200
_HISTORY = 50
_MAX_DIFFERENCES = 400
_FAILING_FIRST: tuple[TestStatus, ...] = ("failed", "flaky", "passed", "skipped")


@dataclass(frozen=True)
class TaskDetail:
    run: str
    task: str
    deps: list[str]
    result: TaskRow | None
    active: ActiveTask | None
    """With neither, it has not started."""
    failure: Failure | None
    open_tasks: list[str]
    """Among it and all that it needs. Running it again runs these again too."""


class TaskTest(NamedTuple):
    test_id: str
    status: TestStatus
    duration_s: float | None
    message: str | None
    log_line: int | None


@dataclass(frozen=True)
class TaskTests:
    counts: dict[str, int]
    tests: list[TaskTest]
    untrusted: str = UNTRUSTED


class Occurrence(NamedTuple):
    run: str
    ref: str | None
    commit: GitId | None
    started_at: str
    status: Status
    source: Source | None
    verdict: Verdict
    key: Key | None
    duration_s: float | None


@dataclass(frozen=True)
class TaskHistory:
    runs: list[Occurrence]


class Difference(NamedTuple):
    field: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class KeyChange:
    key: Key | None
    previous: Occurrence | None
    """The latest earlier run that had another key for it: on this ref, or else on its target."""
    differences: list[Difference] | None
    """None if either manifest is no longer stored."""
    truncated: bool = False
    files: Sequence[Reason] = ()
    """What differs inside its inputs, of which the manifest names a folder by one ID."""


def task_detail(view: RunView, name: str) -> TaskDetail:
    written = view.courses.one(view.run, name)
    active = next((each for each in view.active if each.task == name), None)
    if not (written or active or name in view.planned.graph):
        find_task(view.session, name, view.run.id)  # it says why there is none
    failure = None
    if written and written.task.verdict in BLAMED:
        failure = view.pointed(failure_of(view.session, view.run, written.task))
    deps = list(view.planned.graph.get(name, ()))
    result = written and task_row(view, written)
    return TaskDetail(view.run.id, name, deps, result, active, failure, _open_tasks(view, name))


def _open_tasks(view: RunView, name: str) -> list[str]:
    needed = {name}
    for each, deps in reversed(list(view.planned.graph.items())):
        needed.update(deps if each in needed else ())
    misses = view.session.store.history.tasks(view.run, with_hits=False).values()
    return [t.task for t in misses if t.task in needed and ("uncached", "open") in (each[:2] for each in t.reasons)]


def task_tests(view: RunView, name: str, offset: int = 0, limit: int = TESTS_PAGE) -> TaskTests:
    """Of its last try: failures first, and then the slowest. One that failed only in an earlier try is flaky."""
    execution = execution_of(view.session, find_task(view.session, name, view.run.id)[1])
    if not (tries := tries_of(view.session, execution)) and execution:
        view.session.store.blobs.read(execution.findings or execution.log)  # it says what became of them
    tests = {test.test_id: test._replace(status="flaky") for each in tries[:-1] for test in each.failing.values()}
    if tries and not tries[-1].passed:
        tests.clear()
    for test in tries[-1].tests if tries else ():
        if test.status != "passed" or test.test_id not in tests:
            tests[test.test_id] = test
    ordered = sorted(tests.values(), key=lambda t: (_FAILING_FIRST.index(t.status), -(t.duration_s or 0), t.test_id))
    listed = [
        TaskTest(t.test_id, t.status, t.duration_s, t.problem and t.problem.message, t.span and t.span.at)
        for t in ordered[offset : offset + limit]
    ]
    return TaskTests(dict(Counter(test.status for test in ordered)), listed)


def task_history(view: RunView, name: str) -> TaskHistory:
    """The newest first."""
    return TaskHistory([_occurrence(view, each) for each in view.courses.of_task(view.among, name, _HISTORY)])


def key_change(view: RunView, name: str) -> KeyChange:
    key = find_task(view.session, name, view.run.id)[1].key
    searches = (view.courses.of_task(a, name, RUNS_SEARCHED, before=view.run.number) for a in view.forerunners)
    previous = next((each for found in searches for each in found if each.key not in (None, key)), None)
    if key is None or previous is None or previous.key is None:
        return KeyChange(key, None, [])
    with suppress(BadBlob):
        texts, files = [view.session.store.blobs.read(each) for each in (previous.key, key)], []
        for run in (previous.run, view.run.id):
            view.fetch_code_of(run)
        with suppress(KeyrunError, OSError):  # the repository may be gone
            files = changed_files(Manifest.decode(texts[0]), Manifest.decode(texts[1]), view.session.objects)
        before, after = map(json.loads, texts)
        found = _differences("", *({**each["task"], "deps": each["deps"]} for each in (before, after)))
        return KeyChange(
            key, _occurrence(view, previous), found[:_MAX_DIFFERENCES], len(found) > _MAX_DIFFERENCES, files
        )
    return KeyChange(key, _occurrence(view, previous), None)


def _differences(field: str, before: Any, after: Any) -> list[Difference]:
    if before == after:
        return []
    if field == "env":
        before, after = dict(before), dict(after)
    if isinstance(before, dict) and isinstance(after, dict):
        names = sorted(before.keys() | after.keys())
        return [each for n in names for each in _differences(f"{field} {n}".lstrip(), before.get(n), after.get(n))]
    if isinstance(before, list) and isinstance(after, list) and not field.startswith("inputs"):
        was, now = (list(map(_text, each)) for each in (before, after))
        edits = difflib.SequenceMatcher(None, was, now).get_opcodes()
        return [
            Difference(field, "\n".join(was[a:b]) or None, "\n".join(now[c:d]) or None)
            for tag, a, b, c, d in edits
            if tag != "equal"
        ]
    return [Difference(field, *(None if each is None else _text(each) for each in (before, after)))]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value)


def _occurrence(view: RunView, earlier: Earlier) -> Occurrence:
    return Occurrence(
        earlier.run, view.ref_of(earlier.checkout), earlier.commit, timestamp(earlier.started_at), *earlier[5:]
    )
