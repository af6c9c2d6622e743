"""A change of one variable, with the jobs and the runners that it touches."""

import time
from functools import cached_property

from keyrun.db.protocol import Records
from keyrun.insights import settings as cost_settings
from keyrun.insights.placement.history import History
from keyrun.insights.placement.jobs import Layout, gained, moves
from keyrun.insights.placement.runners import OwnRunners
from keyrun.insights.placement.survey import Survey
from keyrun.insights.placement.values import Move, Target, VariableChange
from keyrun.insights.placement.variable import asked_by
from keyrun.insights.places import Places
from keyrun.insights.records import Ledger, Watched
from keyrun.insights.values import COST_DAYS, Gap
from keyrun.insights.window import Window
from keyrun.model.times import DAY_S


class Ground:
    """A repository as it is now, with its last days."""

    def __init__(self, db: Records, repo: Watched, survey: Survey) -> None:
        self.repo, self.survey, self.facts = repo, survey, survey.facts
        self.now, self.settings = time.time(), cost_settings.show(db).settings
        since, listed = self.now - COST_DAYS * DAY_S, survey.facts.runners or ()
        window = Window(db, repo, self.settings, since, self.now)
        self.history = History(window)
        by_labels = Ledger(db, repo.source).runners_by_labels(since)
        places = Places(self.settings, listed, by_labels, window.fleet.machine_of_runner)
        self.own_runners = OwnRunners(listed, places, self.history)
        self.layout = Layout(survey.definitions())

    @property
    def gaps(self) -> list[Gap]:
        found = (*self.facts.gaps, *self.layout.definitions.problems(), *self.history.gaps)
        return [gap._replace(repo=self.repo.name) for gap in found]


class Proposal:
    def __init__(self, ground: Ground, change: VariableChange) -> None:
        self.ground, self.change = ground, change
        self.layout = Layout(ground.survey.definitions(change.variable, change.after))
        self.jobs = moves(ground.layout, self.layout, change.variable, ground.own_runners)

    def having(self, *outcomes: str) -> list[Move]:
        return [job for job in self.jobs if job.outcome in outcomes]

    @cached_property
    def named(self) -> list[Target]:
        """By the value that the workflows would see, whether or not any reads it."""
        value = self.change.after or self.ground.survey.inherited.get(self.change.variable)
        return list(map(self.ground.own_runners.target, asked_by(value))) if value else []

    def targets_of(self, job: Move) -> list[Target]:
        """Where it would newly go. One whose runner only a run knows is taken to follow the value."""
        return self.named if job.outcome == "may_move" else gained(job)

    @cached_property
    def targets(self) -> list[Target]:
        moving = self.having("moves", "may_move")
        return list(dict.fromkeys(each for job in moving for each in self.targets_of(job))) if moving else self.named
