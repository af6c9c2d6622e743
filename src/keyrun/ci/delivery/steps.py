"""Taking a delivery as far as it can go now. A step may be repeated after a crash, and then repeats nothing outside."""

import time
from collections.abc import Callable

from keyrun.auth.audit_log import note
from keyrun.ci.delivery import analysis, building, editing, gates
from keyrun.ci.delivery.course import Course, Record, Stops, Waits
from keyrun.ci.delivery.rows import DELIVERIES, ENVIRONMENTS
from keyrun.ci.delivery.values import Step
from keyrun.ci.endings import end_run
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Fetching
from keyrun.ci.rows import RUNS
from keyrun.model.errors import Canceled, KeyrunError, MachineError

_PATIENCE = 40
"""In polls."""
STEPS: dict[Step, Callable[[Course], None]] = {
    "build": building.build,
    "rebuild": building.rebuild,
    "push": building.push,
    "gates": gates.gates,
    "canary": editing.canary,
    "analysis": analysis.analysis,
    "rollout": editing.rollout,
}


def advance(hub: Hub, delivery_id: str) -> float | None:
    if (delivery := DELIVERIES.get(hub.db, delivery_id)).ended_at:
        return None
    if not (environment := ENVIRONMENTS.find(hub.db, f"{delivery.repository} {delivery.environment}")):
        _end(Record(hub, delivery), Stops("its environment was removed", "CANCELED"))
        return None
    course = Course(hub, delivery, environment)
    try:
        _end(course, _roll_back(course) if delivery.step == "rollback" else _go_forward(course))
    except Waits as waits:
        _wait(course, waits)
    except (Fetching, Canceled):
        return 1
    except MachineError as error:  # of a registry, a forge or a git remote, which may be mended meanwhile
        _wait(course, course.polls(f"{error.message}. {error.hint}", is_trouble=True))
    return None


def _go_forward(course: Course) -> Stops:
    order = list(STEPS)
    try:
        for step in order[order.index(course.delivery.step) :]:
            course.delivery = DELIVERIES.get(course.hub.db, course.delivery.id)
            if course.delivery.canceled_by:
                raise Stops(f"{course.delivery.canceled_by} canceled it", "CANCELED", is_conclusive=True)
            if step != course.delivery.step:
                course.change(step=step, status="RUNNING", why="", troubled_since=None)
            STEPS[step](course)
        return Stops("", "PASSED", is_conclusive=True)
    except Stops as stops:
        ending = stops
    except MachineError:
        raise
    except KeyrunError as error:
        ending = Stops(error.message)
    editing.withdraw(course)
    canary, rollout = course.delivery.edit_of("canary"), course.delivery.edit_of("rollout")
    if rollout and rollout.landed_at and not course.delivery.is_dry:  # before it could be withdrawn
        return Stops("", "PASSED", is_conclusive=True)
    if not (canary and canary.commit and canary.landed_at):
        return ending
    with course.hub.db.transaction():
        course.note(ending.why)
        course.change(step="rollback", status="RUNNING", why="", is_conclusive=ending.is_conclusive)
        course.note(ending.why)
        course.tell("delivery_failed", "has stopped, and its canary is being rolled back", ending.why)
    return _roll_back(course)


def _roll_back(course: Course) -> Stops:
    try:
        editing.rollback(course)
        outcome = "the canary has its previous digests again"
    except Stops as stops:
        outcome = f"the canary was not rolled back: {stops.why}"
    except MachineError:
        raise
    except KeyrunError as error:
        outcome = f"the canary was not rolled back: {error.message}"
    delivery = course.delivery
    return Stops(
        f"{course.cause}; {outcome}",
        "CANCELED" if delivery.canceled_by else "FAILED",
        is_conclusive=delivery.is_conclusive,
    )


def _wait(course: Course, waits: Waits) -> None:
    if (waits.status, waits.why) != (course.delivery.status, course.delivery.why):
        course.change(status=waits.status, why=waits.why)
    since = course.delivery.troubled_since
    if waits.is_trouble != bool(since):
        course.change(troubled_since=time.time() if waits.is_trouble else None)
    elif since and time.time() > since + _PATIENCE * course.hub.config.poll_proposals and not course.delivery.is_dry:
        course.tell("delivery_waits", f"is stuck at its {course.delivery.step}", waits.why)
    if waits.again_in_s:
        course.hub.wakes.later("delivery", course.delivery.id, waits.again_in_s)


def _end(record: Record, ending: Stops) -> None:
    hub, delivery = record.hub, record.delivery
    with hub.db.transaction():
        record.change(status=ending.status, why=ending.why, is_conclusive=ending.is_conclusive, ended_at=time.time())
        for run in delivery.runs.values():
            end_run(hub, RUNS.get(hub.db, run), "CANCELED")
        if delivery.is_dry:
            return
        hub.wakes.wake("deliveries", delivery.repository, "release")
        if ending.status == "FAILED":
            record.tell("delivery_failed", "has failed", ending.why)
        elif ending.status == "PASSED":
            said = ", ".join(each.reference for each in delivery.artifacts)
            note(hub.db, "keyrun", "delivery.end", f"{delivery.environment}: {said}"[:2000], delivery.repository)
