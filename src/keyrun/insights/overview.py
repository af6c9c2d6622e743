"""`runner status`: runners, waits and failures."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from keyrun.db.protocol import Records
from keyrun.forge.actions_values import Run
from keyrun.insights import settings as cost_settings
from keyrun.insights.machine_health import machine_health
from keyrun.insights.queue_advice import QueueAdviser
from keyrun.insights.records import Watched
from keyrun.insights.runner_names import lasting_name
from keyrun.insights.tallies import FAILING, Tally, covered_s, day_name, day_of, spread
from keyrun.insights.values import Advice, Day, ListedJob, Overview, RunnerState, Shown
from keyrun.insights.window import Placed, Window
from keyrun.insights.workflow_advice import WorkflowAdviser
from keyrun.model.times import DAY_S, timestamp

_ORDER = ("busy", "online", "offline", "unknown")


@dataclass
class _Seen:
    machine: str
    is_fleeting: bool
    labels: dict[str, None] = field(default_factory=dict)
    starts: "array[float]" = field(default_factory=lambda: array("d"))
    ends: "array[float]" = field(default_factory=lambda: array("d"))


def overview(
    db: Records, repos: Sequence[Watched], days: int, now: float, show: Shown = "all", limit: int | None = None
) -> Overview:
    since, settings = now - days * DAY_S, cost_settings.show(db).settings
    windows = [Window(db, repo, settings, since, now) for repo in repos]
    whole, by_day = Tally(), defaultdict[int, Tally](Tally)
    seen: dict[str, _Seen] = {}
    jobs: list[ListedJob] = []
    advice: list[Advice] = []
    for window in windows:
        advisers = QueueAdviser(window), WorkflowAdviser(window)
        for run, placed in window.runs(with_steps=True):
            for adviser in advisers:
                adviser.add(run, placed)
            for each in placed:
                job, judgement, place = each
                for tally in (whole, by_day[day_of(job.created_at)]):
                    tally.add(job, judgement, is_timed=job.was_picked_up)
                if place.side == "own":
                    _note(seen, each)
                if limit != 0 and (show == "all" or judgement.verdict in FAILING):
                    jobs.append(_listed(window.name, run, each))
        advice += [each for adviser in advisers for each in adviser.advice()]
    jobs.sort(key=lambda job: job.completed_at)
    jobs.reverse()
    machines, on_health = machine_health(windows, now)
    tallies = ((day, by_day[day]) for day in range(day_of(since), day_of(now) + 1))
    return Overview(
        repos=[window.synced for window in windows],
        days=days,
        since=timestamp(since),
        missing=[gap for window in windows for gap in window.gaps()],
        runners=_runners(windows, seen, now - since),
        machines=machines,
        job_count=whole.jobs,
        wait_s=spread(whole.waits),
        run_s=spread(whole.runs),
        failures=whole.failures,
        by_day=[Day(day_name(day), tally.jobs, spread(tally.waits), tally.failures) for day, tally in tallies],
        advice=on_health + advice,
        unfinished=sorted((job for window in windows for job in window.unfinished), key=lambda job: job.since),
        jobs=jobs[:limit],
    )


def _listed(repo: str, run: Run, placed: Placed) -> ListedJob:
    job, (verdict, cause, reason, is_certain, _), place = placed
    where = repo, sys.intern(run.workflow), run.id, job.attempt, run.pull_request, place.name
    return ListedJob(
        job.id, job.name, verdict, reason, cause, is_certain, *where, timestamp(job.ended_at), job.wait_s, job.run_s
    )


def _note(seen: dict[str, _Seen], placed: Placed) -> None:
    job, _, place = placed
    name = place.name if place.is_fleeting else lasting_name(job.runner)
    runner = seen.get(name) or seen.setdefault(name, _Seen(place.name, place.is_fleeting))
    runner.labels.update(dict.fromkeys(job.labels))
    runner.starts.append(job.started_at)
    runner.ends.append(job.ended_at)


def _runners(windows: list[Window], seen: dict[str, _Seen], span_s: float) -> list[RunnerState]:
    states = {name: RunnerState(name, "unknown", tuple(r.labels), r.machine, 0, None, None) for name, r in seen.items()}
    listed = ((window, runner) for window in windows for runner in window.facts.runners or ())
    # Of two repositories' runners with one name, the livelier is shown.
    for window, runner in sorted(listed, key=lambda each: -_ORDER.index(each[1].status)):
        name, machine = lasting_name(runner.name), window.places.of_listed(runner).name
        states[name] = RunnerState(name, runner.status, runner.labels, machine, 0, 0, None)
    for name, each in seen.items():
        share = None if each.is_fleeting else round(min(1, covered_s(each.starts, each.ends) / span_s), 4)
        states[name] = states[name]._replace(
            jobs=len(each.starts), busy_share=share, last_job_at=timestamp(max(each.ends))
        )
    return sorted(states.values(), key=lambda runner: (_ORDER.index(runner.status), -runner.jobs, runner.name))
