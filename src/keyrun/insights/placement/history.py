"""The stored jobs of the last days, in little memory, and matching a run's jobs to those of the workflow files."""

import fnmatch
import glob
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from typing import Generic, NamedTuple, TypeVar

from keyrun.forge.actions_values import Run
from keyrun.insights.placement.values import Move, PlacedJob
from keyrun.insights.places import Place
from keyrun.insights.runner_names import host_of, lasting_name
from keyrun.insights.window import Window

Row = TypeVar("Row", Move, PlacedJob)

_ABOUT_SYNCING = ("not_synced", "days_not_synced", "runs_not_read", "sync_paused", "forge_")


class Series(NamedTuple):
    """What some jobs have in common."""

    workflow: str
    name: str
    occasion: str
    labels: tuple[str, ...]
    place: Place
    runner: str
    """An own runner, or the name that stands for runners that each took one job."""
    sees_variables: bool
    """GitHub gives none to a fork's pull request."""


@dataclass
class Times:
    created: "array[float]" = field(default_factory=lambda: array("d"))
    waits: "array[int]" = field(default_factory=lambda: array("q"))
    runs: "array[int]" = field(default_factory=lambda: array("q"))


class History:
    def __init__(self, window: Window) -> None:
        self.series: defaultdict[Series, Times] = defaultdict(Times)
        self.hosts: dict[str, str] = {}
        """Of the runners that `runner add` set up."""
        self.fork_jobs = 0
        branch = window.facts.about.default_branch
        for run, placed in window.runs(with_steps=False):
            sees_variables = run.fork is None or run.event != "pull_request"
            for job, _, place in (each for each in placed if each.job.was_picked_up):
                runner = lasting_name(job.runner) if place.side == "own" and not place.is_fleeting else place.name
                key = Series(
                    run.workflow, job.name, occasion_of(run, branch), job.labels, place, runner, sees_variables
                )
                if host := host_of(job.runner):
                    self.hosts[runner] = host
                self.series[key].created.append(job.created_at)
                self.series[key].waits.append(job.wait_s)
                self.series[key].runs.append(job.run_s)
                self.fork_jobs += run.fork is not None
        self.gaps = [gap for gap in window.gaps() if gap.code.startswith(_ABOUT_SYNCING)]


def occasion(event: str, *, is_main: bool, is_dependabot: bool) -> str:
    if event == "push":
        return "main" if is_main else "other_push"
    return "dependabot" if is_dependabot and event in ("pull_request", "pull_request_target") else event


def occasion_of(run: Run, default_branch: str) -> str:
    return occasion(run.event, is_main=run.branch == default_branch, is_dependabot=run.branch.startswith("dependabot/"))


class JobIndex(Generic[Row]):
    def __init__(self, rows: Iterable[Row]) -> None:
        self._exact: defaultdict[tuple[str, str, str], list[Row]] = defaultdict(list)
        self._vague: defaultdict[tuple[str, str], list[tuple[str, Row]]] = defaultdict(list)
        for row in rows:
            for each, name in product(row.occasions, row.names):
                self._exact[row.workflow, each, name].append(row)
                if "?" in name:
                    self._vague[row.workflow, each].append(("*".join(map(glob.escape, name.split("?"))), row))

    def find(self, workflow: str, occasion: str, name: str) -> list[Row]:
        """A ? in a row's name stands for what only a run knows. Such rows count only if no other has the name."""
        vague = (
            row for pattern, row in self._vague.get((workflow, occasion), ()) if fnmatch.fnmatchcase(name, pattern)
        )
        return self._exact.get((workflow, occasion, name)) or list(vague)
