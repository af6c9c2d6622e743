"""Listing, showing, approving and canceling deliveries."""

import time
from collections.abc import Iterator

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci.delivery.attesting import page_of
from keyrun.ci.delivery.rows import DELIVERIES, ENVIRONMENTS, Delivery
from keyrun.ci.delivery.steps import STEPS
from keyrun.ci.delivery.values import Approval, Deliveries, DeliveryInfo, Settings, Step, StepInfo
from keyrun.ci.hub import Hub
from keyrun.ci.queue import active_tasks
from keyrun.ci.repositories import names_meant
from keyrun.ci.rows import CHANGES, RUNS
from keyrun.db.protocol import marks
from keyrun.model.errors import UsageError
from keyrun.model.results import Status
from keyrun.model.times import timestamp


def list_deliveries(hub: Hub, caller: Caller, repo: str | None, limit: int, *, with_skipped: bool) -> Deliveries:
    names = names_meant(hub, caller, repo)
    condition = f"repository IN ({marks(names)})" + " AND status != 'SKIPPED'" * (not with_skipped)
    found = DELIVERIES.select(hub.db, f"{condition} ORDER BY number DESC LIMIT ?", *names, limit)
    return Deliveries([_info(hub, each) for each in found])


def show(hub: Hub, caller: Caller, delivery_id: str) -> DeliveryInfo:
    return _info(hub, _find(hub, caller, delivery_id))


def approve(hub: Hub, caller: Caller, delivery_id: str) -> DeliveryInfo:
    """Only once its digests are known, for those are what is approved."""
    caller.require_person("approve a delivery")
    caller.require("administer", "approve a delivery")
    with hub.db.transaction():
        delivery = _find(hub, caller, delivery_id)
        if delivery.ended_at or delivery.is_dry or delivery.step in ("build", "rebuild", "push", "rollback"):
            raise UsageError("conflict", f"{delivery.id} is waiting for no approval", "Reload its page.")
        if any(
            each.person == caller.id or each.name.casefold() == caller.name.casefold() for each in delivery.approvals
        ):
            raise UsageError("conflict", "you have approved it already", "Ask another admin.")
        DELIVERIES.update(
            hub.db,
            delivery.id,
            approvals=(*delivery.approvals, Approval(caller.id, caller.name, timestamp(time.time()))),
        )
        note(hub.db, caller, "delivery.approve", delivery.id, delivery.repository)
        hub.wakes.wake("delivery", delivery.id, "release")
    return show(hub, caller, delivery_id)


def cancel(hub: Hub, caller: Caller, delivery_id: str) -> DeliveryInfo:
    with hub.db.transaction():
        delivery = _find(hub, caller, delivery_id)
        if not delivery.is_dry:
            caller.require("administer", "cancel a delivery")
        if delivery.ended_at or delivery.step == "rollback":
            hint = "Nothing is left to cancel." if delivery.ended_at else "To keep the canary, close that pull request."
            raise UsageError(
                "conflict", f"{delivery.id} {'has ended' if delivery.ended_at else 'is being rolled back'}", hint
            )
        DELIVERIES.update(hub.db, delivery.id, canceled_by=caller.name)
        note(hub.db, caller, "delivery.cancel", delivery.id, delivery.repository)
        hub.wakes.wake("delivery", delivery.id, "release")
    return show(hub, caller, delivery_id)


def _find(hub: Hub, caller: Caller, delivery_id: str) -> Delivery:
    if (found := DELIVERIES.find(hub.db, delivery_id)) and caller.sees(found.repository):
        return found
    raise UsageError("unknown_delivery", f'there is no delivery "{delivery_id}"', "See `keyrun deliver list`.")


def _info(hub: Hub, each: Delivery) -> DeliveryInfo:
    environment = ENVIRONMENTS.find(hub.db, f"{each.repository} {each.environment}")
    settings, (status, why) = environment.settings if environment else Settings(), _standing(hub, each)
    return DeliveryInfo(
        each.id, each.repository, each.name, each.environment, CHANGES.get(hub.db, each.change).commit_id, each.is_dry,
        each.requested_by, status, each.step, why, list(each.artifacts), list(each.approvals), settings.approvals,
        list(_steps(each, settings, status)), page_of(hub, each), timestamp(each.created_at),
        timestamp(each.ended_at) if each.ended_at else None,
    )  # fmt: skip


def _standing(hub: Hub, delivery: Delivery) -> tuple[Status, str]:
    """While a run has it, that knows what it waits for."""
    if delivery.ended_at or delivery.why or delivery.step not in delivery.runs:
        return delivery.status, delivery.why
    with hub.db.snapshot():
        active = active_tasks(hub, run := RUNS.get(hub.db, delivery.runs[delivery.step]))
    if run.held:
        return "HELD", run.held.message
    if active and all(task.detail.endswith(("online", "paused")) for task in active):
        return "HELD", f'"{active[0].task}" is {active[0].detail}'
    return "RUNNING", ""


def _steps(delivery: Delivery, settings: Settings, status: Status) -> Iterator[StepInfo]:
    has_canary = delivery.edit_of("canary") or (settings.canary_file and delivery.step not in ("rollout", "rollback"))
    order: list[Step] = [step for step in STEPS if has_canary or step not in ("canary", "analysis")]
    order = order if delivery.step in (*order, "rollback") else list(STEPS)
    is_undone = delivery.step == "rollback"
    at = (
        next(each.step for each in reversed(delivery.events) if each.step != "rollback") if is_undone else delivery.step
    )
    statuses: list[Status] = ["PASSED"] * order.index(at)
    statuses.append(("CANCELED" if delivery.canceled_by else "FAILED") if is_undone else status)
    statuses += ["SKIPPED" if delivery.ended_at or is_undone else "QUEUED"] * (len(order) - len(statuses))
    if is_undone:
        made = delivery.edit_of("rollback")
        order, statuses = [*order, "rollback"], [*statuses, "PASSED" if made and made.landed_at else status]
    for step, its_status in zip(order, statuses, strict=True):
        notes = [each.text for each in delivery.events if each.step == step][step == "rollback" :]
        yield StepInfo(step, its_status, delivery.runs.get(step), delivery.edit_of(step), notes)
