"""Each system's verdict, time and cost for each commit."""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keyrun.admission.prices import usd
from keyrun.db.protocol import Records
from keyrun.forge.actions_values import Run
from keyrun.insights.judging import MOST_PRESSING
from keyrun.insights.prices import system_of
from keyrun.insights.settings import CostSettings
from keyrun.insights.usage import bill_for
from keyrun.insights.window import Placed, Window
from keyrun.migrate.shadow.values import Occasion, Side
from keyrun.model.results import UNFINISHED, Verdict

Subject = tuple[str, Occasion]

_OCCASIONS: dict[str, Occasion] = {"pull_request": "pull_request", "push": "push", "merge_group": "merge_group"}
_KINDS: dict[str, Occasion] = {
    "pull_request": "pull_request",
    "protected": "push",
    "branch": "pull_request",
    "merge_queue": "merge_group",
}
_NAMED = 10
_RUNS = """SELECT c.id, c.commit_id, c.kind, c.pull_request, c.created_at, r.id, r.number, r.check_name, r.status,
                  r.started_at + coalesce(r.duration_s, 0), r.error, (SELECT sum(cost) FROM leases WHERE run = r.id)
           FROM changes AS c LEFT JOIN runs AS r ON r.change = c.id AND r.request LIKE '%"kind": "check"%'
           WHERE c.repository = ? AND c.created_at >= ? AND c.is_prepared = 1 ORDER BY c.number, r.number"""


class _Row(NamedTuple):
    change: str
    commit: str
    kind: str
    pull_request: int | None
    created_at: float
    run: str | None
    number: int
    check: str
    status: str
    ended_at: float
    error: str | None
    cost: int | None


class OnActions:
    def __init__(
        self, window: Window, settings: CostSettings, ignored: Sequence[str], is_protected: Callable[[str], bool]
    ) -> None:
        def occasion_of(run: Run) -> Occasion | None:
            """The checks of a push to a pull request's branch gate it too."""
            return "pull_request" if run.event == "push" and not is_protected(run.branch) else _OCCASIONS.get(run.event)

        self._window, self._settings = window, settings
        self.compared: set[str] = set()
        self.staying: set[str] = set()
        """The names of pull requests' checks."""
        self.workflows: set[str] = set()
        found: defaultdict[Subject, list[tuple[Run, Placed]]] = defaultdict(list)
        for run, jobs in window.runs(with_steps=False):
            if not (occasion := occasion_of(run)):
                continue
            for each in jobs:
                names = each.job.name, run.workflow.rpartition("/")[2]
                stays = system_of(each.job.labels) != "linux" or any(
                    fnmatch.fnmatchcase(n, p) for n in names for p in ignored
                )
                if occasion == "pull_request":
                    (self.staying if stays else self.compared).add(each.job.name)
                if not stays:
                    self.workflows.add(run.workflow)
                    found[run.commit_id, occasion].append((run, each))
        going_on = {(run.commit_id, occasion_of(run)) for run in window.going_on()}
        self.sides = {subject: self._side(jobs) for subject, jobs in found.items() if subject not in going_on}

    def _side(self, jobs: list[tuple[Run, Placed]]) -> Side:
        """A job's last word counts. One that only sums others up may speak for those that are not compared."""
        in_order = sorted(jobs, key=lambda each: (each[1].judgement.verdict != "canceled", each[1].job.ended_at))
        own = [(run, each) for run, each in in_order if each.judgement.cause != "reports_others"] or in_order
        newest = {(run.workflow, run.event, each.job.name): (run.id, each.job.attempt) for run, each in own}
        last = [(r, e) for r, e in own if newest[r.workflow, r.event, e.job.name] == (r.id, e.job.attempt)]
        last += [(run, each) for run, each in own if each.judgement.verdict == "flaky"]
        run, worst = min(last, key=lambda each: MOST_PRESSING.index(each[1].judgement.verdict))
        verdict = worst.judgement.verdict
        alike = [each for _, each in last if each.judgement.verdict == verdict != "passed"]
        started_at = min(run.created_at for run, _ in jobs)
        is_private = self._window.facts.about.is_private
        return Side(
            verdict,
            sorted({each.job.name for each in alike})[:_NAMED],
            worst.judgement.reason,
            all(each.judgement.is_certain for each in alike),
            started_at,
            max(0, max(each.job.ended_at for _, each in jobs) - started_at),
            sum(
                bill_for(*each, self._settings, is_private=is_private).list_usd
                for each in jobs
                if each[1].place.side == "github"
            ),
            str(run.id),
        )


def on_keyrun(db: Records, repository: str, since: float) -> dict[Subject, tuple[Side, int | None]]:
    """With the pull request. One that is checked again onto a newer target is no longer what Actions tested."""
    changes: defaultdict[str, list[_Row]] = defaultdict(list)
    for row in map(_Row._make, db.execute(_RUNS, (repository, since))):
        changes[row.change].append(row)
    found: dict[Subject, tuple[Side, int | None]] = {}
    for first, *rest in sorted(changes.values(), key=lambda rows: rows[0].kind == "branch"):
        if (
            first.kind in _KINDS
            and (subject := (first.commit, _KINDS[first.kind])) not in found
            and (side := _side(db, [first, *rest]))
        ):
            found[subject] = side, first.pull_request
    return found


def _side(db: Records, rows: list[_Row]) -> Side | None:
    first, last = rows[0], list({row.check: row for row in rows}.values())
    if first.run is None:  # nothing would stand in the way of its merge
        return (
            Side("passed", [], "no check runs before a merge", True, first.created_at, 0, 0, "")
            if first.kind == "pull_request"
            else None
        )
    if any(row.status in (*UNFINISHED, "CANCELED") for row in last):
        return None
    failures = [each for row in last if row.status == "FAILED" for each in _failures(db, row)]
    earlier = (row for row in rows if row.status == "FAILED" and row not in last)
    if not failures:
        failures = [
            ("flaky", name, "it passed when it was run again", row)
            for row in earlier
            for v, name, _, _ in _failures(db, row)
            if v != "machine"
        ]
    worst = min(failures, key=lambda each: MOST_PRESSING.index(each[0]), default=None)
    verdict, _, reason, row = worst or ("passed", "", "it passed", last[0])
    seconds, cost = (
        max(each.ended_at for each in rows) - first.created_at,
        usd(sum(int(each.cost or 0) for each in rows)),
    )
    names = sorted({name for each, name, _, _ in failures if each == verdict})[:_NAMED]
    return Side(verdict, names, reason, True, first.created_at, max(0, seconds), cost, row.run or "")


def _failures(db: Records, row: _Row) -> list[tuple[Verdict, str, str, _Row]]:
    if error := row.error and json.loads(row.error):
        return [("machine" if error["exit_status"] == 3 else "code", row.check, error["message"], row)]
    query = "SELECT verdict, task FROM run_tasks WHERE run = ? AND status = 'FAILED' ORDER BY task"
    found: list[tuple[Verdict, str, str, _Row]] = [
        (verdict or "code", task, f"{task} failed", row) for verdict, task in db.execute(query, (row.number,))
    ]
    return found or [("code", row.check, f"{row.check} failed", row)]
