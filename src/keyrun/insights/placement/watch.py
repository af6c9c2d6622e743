"""Whether the first jobs after a change went where they were meant to."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import nsmallest

from keyrun.forge.actions_values import Job, Run
from keyrun.insights.placement.history import JobIndex, occasion_of
from keyrun.insights.placement.runners import folded
from keyrun.insights.placement.values import LONGEST_WAIT_S, WATCHED_JOBS, Alert, Preview, Target, WatchedJob
from keyrun.insights.placement.variable import asked_by
from keyrun.insights.places import Places
from keyrun.insights.records import Examined
from keyrun.model.units import format_span


class Reach:
    """The jobs that a change moves, as far as a run can show that."""

    def __init__(self, preview: Preview) -> None:
        self._index = JobIndex(preview.jobs)
        self._occasions = {each for job in preview.jobs for each in job.occasions}
        self._named = [folded(each.labels) for each in asked_by(preview.change.after or "") if each.labels]
        self._sure = {(job.workflow, job.name) for job in preview.jobs if job.outcome == "moves"}
        self._unsure = {job.workflow for job in preview.jobs if job.outcome == "may_move" and self._named}

    @property
    def is_empty(self) -> bool:
        return not self._sure and not self._unsure

    def covers(self, other: "Reach") -> bool:
        return other._sure <= self._sure and not other._unsure

    def moves(self, workflow: str, name: str) -> bool:
        """On any occasion."""
        return any(row.outcome == "moves" for each in self._occasions for row in self._index.find(workflow, each, name))

    def expected(self, workflow: str, occasion: str, job: Job) -> list[Target]:
        """Empty if it was not to move. One that only might have did, if it asks for the new labels."""
        rows = self._index.find(workflow, occasion, job.name)
        if any(row.outcome == "moves" for row in rows) and all(row.after for row in rows):
            return list(dict.fromkeys(target for row in rows for target in row.after))
        # The jobs of another repository's workflow have names that no row has.
        is_unsure = any(row.outcome == "may_move" for row in rows) if rows else workflow in self._unsure
        has_moved = is_unsure and any(labels <= folded(job.labels) for labels in self._named)
        return [Target(job.labels, "", "unknown")] if has_moved else []


class Watcher:
    def __init__(
        self,
        reach: Reach,
        later: Sequence[tuple[float, Reach]],
        default_branch: str,
        places: Places,
        queued_at: float | None,
    ) -> None:
        """`later` are the changes since, with their times. `queued_at` is when the jobs that are stored as queued were
        last seen so, if that is known."""
        self._reach, self._later, self._branch = reach, later, default_branch
        self._places, self._queued_at = places, queued_at

    def first_jobs(self, runs: Iterable[tuple[Run, list[Examined]]]) -> tuple[list[WatchedJob], list[Alert]]:
        first = nsmallest(WATCHED_JOBS, self._affected(runs), key=lambda each: (each[1].created_at, each[1].id))
        judged = [self._judged(*each) for each in first]
        return [job for job, _ in judged], [alert for _, alerts in judged for alert in alerts]

    def _affected(self, runs: Iterable[tuple[Run, list[Examined]]]) -> Iterator[tuple[Run, Job, list[Target]]]:
        """A fork runs workflow files of its own, so its jobs prove nothing."""
        for run, jobs in (each for each in runs if each[0].fork is None):
            where = run.workflow, occasion_of(run, self._branch)
            for job, _ in jobs:
                if any(run.created_at >= at and other.expected(*where, job) for at, other in self._later):
                    continue
                was_given_up = job.has_verdict and job.labels and job.wait_s > LONGEST_WAIT_S
                is_telling = job.was_picked_up or job.status == "queued" or was_given_up
                if is_telling and (expected := self._reach.expected(*where, job)):
                    yield run, job, expected

    def _judged(self, run: Run, job: Job, expected: list[Target]) -> tuple[WatchedJob, list[Alert]]:
        is_queued, side = job.conclusion is None and not job.was_picked_up, self._places.of(job).side
        wait_s = max(0, round((self._queued_at or 0) - job.created_at)) if is_queued else job.wait_s
        asked = [each for each in expected if folded(each.labels) == folded(job.labels)]
        seen = WatchedJob(
            job.id, run.id, run.workflow, job.name, "queued" if is_queued else "landed", job.labels,
            job.runner or None, wait_s,
        )  # fmt: skip
        subject, labels, alerts = f'"{job.name}" of run {run.id}', " + ".join(job.labels) or "a runner group", []
        if wait_s > LONGEST_WAIT_S:
            message = f"{subject} {'has waited' if is_queued else 'waited'} {format_span(wait_s)} for {labels}."
            alerts.append(Alert("placement_long_wait", message, job.id, run.id))
            seen = seen._replace(outcome="waited")
        if not any(side == "none" or each.side in (side, "unknown") for each in asked):
            meant = " or ".join(map(str, expected))
            did = f"ran on {job.runner}" if asked else f"asked for {labels}"
            message = f"{subject} {did}, and was meant for {meant}" + " at GitHub" * (bool(asked) and side == "own")
            alerts.append(Alert("placement_landed_elsewhere", f"{message}.", job.id, run.id))
            seen = seen._replace(outcome="elsewhere")
        return seen, alerts
