"""One look at a delivery: what its steps share, and the two ways in which a step does not end."""

import time
from typing import Any

from keyrun.admission.budgets import Account
from keyrun.ci import preflights
from keyrun.ci.delivery.attesting import page_of
from keyrun.ci.delivery.rows import DELIVERIES, Delivery, Environment
from keyrun.ci.delivery.values import Event as Happening
from keyrun.ci.hub import Hub
from keyrun.ci.notices import telling
from keyrun.ci.notices.rows import Notice
from keyrun.ci.notices.values import Event
from keyrun.ci.rows import CHANGES, RUNS, Change, Request, RunRow, new_id
from keyrun.model.results import UNFINISHED, Status
from keyrun.model.times import timestamp


class Waits(Exception):
    def __init__(
        self, why: str, status: Status = "HELD", *, again_in_s: float | None = None, is_trouble: bool = False
    ) -> None:
        """With no `again_in_s`, something will wake it. Trouble may need a person, if it lasts."""
        self.why, self.status, self.again_in_s, self.is_trouble = why, status, again_in_s, is_trouble


class Stops(Exception):
    def __init__(self, why: str, status: Status = "FAILED", *, is_conclusive: bool = False) -> None:
        self.why, self.status, self.is_conclusive = why, status, is_conclusive


class Record:
    def __init__(self, hub: Hub, delivery: Delivery) -> None:
        self.hub, self.delivery = hub, delivery
        self.verified = CHANGES.get(hub.db, delivery.change)

    def change(self, **changes: Any) -> None:
        DELIVERIES.update(self.hub.db, self.delivery.id, **changes)
        self.delivery = self.delivery._replace(**changes)

    def note(self, text: str) -> None:
        step, events = self.delivery.step, self.delivery.events
        if not any(each[1:] == (step, text) for each in events):
            self.change(events=(*events, Happening(timestamp(time.time()), step, text)))

    @property
    def cause(self) -> str:
        """Of its rollback."""
        return next(each.text for each in self.delivery.events if each.step == "rollback")

    def tell(self, event: Event, what: str, why: str) -> None:
        delivery = self.delivery
        text = f"A delivery of {delivery.repository} to {delivery.environment} {what}."
        about = {"delivery": delivery.id, "name": delivery.name, "environment": delivery.environment}
        about |= {"commit": str(self.verified.commit_id), "why": why}
        key, url = f"{event} {delivery.id}" + f" {what}" * (event == "delivery_waits"), page_of(self.hub, delivery)
        with self.hub.db.transaction():
            telling.tell(self.hub, Notice(delivery.repository, key, event, text, url, "", about))


class Course(Record):
    def __init__(self, hub: Hub, delivery: Delivery, environment: Environment) -> None:
        super().__init__(hub, delivery)
        self.environment, self.settings = environment, environment.settings

    def polls(self, why: str, status: Status = "HELD", *, is_trouble: bool = False) -> Waits:
        return Waits(why, status, again_in_s=self.hub.config.poll_proposals, is_trouble=is_trouble)

    def ended_run(self, targets: list[str], request: Request) -> RunRow:
        """This step's, on protected workers. It is started the first time."""
        hub, delivery, verified = self.hub, self.delivery, self.verified
        if delivery.step not in delivery.runs:
            change = Change(
                new_id("c"), delivery.repository, "canary" if delivery.step == "analysis" else "release",
                f"refs/keyrun/delivery/{delivery.environment}", verified.commit_id, verified.branch, "", "protected",
                "release", time.time(), target=verified.branch, accounts=(Account("project", delivery.repository),),
                is_prepared=True, tested=verified.commit_id,
            )  # fmt: skip
            request = request._replace(diagnose=False, then=("delivery", delivery.id))
            with hub.db.transaction():
                started = preflights.start(hub, change, delivery.step, targets, request)
                self.change(runs=delivery.runs | {delivery.step: started.id})
        if (run := RUNS.get(hub.db, self.delivery.runs[delivery.step])).status in UNFINISHED:
            raise Waits("", "RUNNING")
        return run

    def why_not_passed(self, run: RunRow) -> str:
        query = """SELECT task, message FROM run_tasks WHERE run = ? AND status != 'PASSED' AND key IS NOT NULL
                   AND message IS NOT NULL ORDER BY task LIMIT 1"""
        said = (f'"{task}" did not pass: {why}' for task, why in self.hub.db.execute(query, (run.number,)))
        return f"in {run.id}, " + (run.error.message if run.error else next(said, f"which is {run.status.lower()}"))
