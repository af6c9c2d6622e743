"""Moving jobs on a server, up to the approval: previews, requests, and the policy that they must keep."""

import secrets
import time
from dataclasses import replace

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller, Forbidden
from keyrun.ci import placement_rows as rows
from keyrun.ci.hub import Hub
from keyrun.ci.insights import FOR_AN_ANSWER, actions_for, find_on_github, on_github, watched
from keyrun.ci.placement_rows import IS_OPEN, PLACEMENTS, PlacementRow
from keyrun.ci.rows import Repo
from keyrun.db.protocol import marks
from keyrun.insights.placement import policy, variable
from keyrun.insights.placement.policy import CiPolicy
from keyrun.insights.placement.preview import Previewer, show, substance
from keyrun.insights.placement.values import PlacementRequests, Placements, Preview, Wanted, WholeRequest
from keyrun.insights.records import Watched
from keyrun.model.errors import UsageError

MAX_OPEN = 20
"""For one repository, so that no agent can bury the admins in requests."""


def placements_of(hub: Hub, caller: Caller, name: str | None) -> Placements:
    repo = find_on_github(hub, caller, name)
    return show(hub.db, actions_for(hub, repo), watched(repo), FOR_AN_ANSWER)


def preview(hub: Hub, caller: Caller, name: str | None, wanted: Wanted) -> Preview:
    repo, wanted = find_on_github(hub, caller, name), variable.checked(wanted)
    return _previewer(hub, repo).wanted(wanted, _others(hub, caller))


def request(hub: Hub, caller: Caller, name: str | None, wanted: Wanted, reason: str | None) -> WholeRequest:
    caller.require("run", "request a placement")
    repo = find_on_github(hub, caller, name)
    return _requested(hub, caller, repo, preview(hub, caller, repo.name, wanted), reason, None)


def revert(hub: Hub, caller: Caller, number: str, reason: str | None) -> WholeRequest:
    """It only requests the change back."""
    caller.require("run", "request a placement")
    row = find(hub, caller, number)
    if row.state not in ("watching", "done"):
        raise UsageError(
            "conflict",
            f"{row.id} is {row.status}, so there is nothing to revert",
            "One that has not run can be canceled.",
        )
    repo, (name, before, after) = find_on_github(hub, caller, row.repository), row.change
    back = _previewer(hub, repo).setting(name, [before], _others(hub, caller))
    if back.change.before not in (before, after):
        message = f"{name} is {back.change.before or 'not set'} now, which is not what {row.id} left"
        raise UsageError("VARIABLE_MOVED", message, "Request the placement that you want instead.")
    return _requested(hub, caller, repo, back, reason, row.id)


def approve(hub: Hub, caller: Caller, number: str) -> WholeRequest:
    """A request never changes, so this is for exactly the change that its page shows."""
    caller.require("administer", "approve a placement")
    caller.require_person("approve a placement")
    with hub.db.transaction():
        row = find(hub, caller, number)
        if row.status not in ("requested", "expired"):
            raise UsageError("conflict", f"{row.id} is {row.status}, and waits for no approval", "Reload its page.")
        PLACEMENTS.update(hub.db, row.id, state="approved", approved_by=caller.label, approved_at=time.time())
        note(hub.db, caller, "placement.approve", f"{row.id}, {row.change}", row.repository)
    return rows.whole(hub, row.id)


def cancel(hub: Hub, caller: Caller, number: str) -> WholeRequest:
    """Of one that has run, it ends the watch and clears the alerts."""
    with hub.db.transaction():
        row = find(hub, caller, number)
        if row.state in ("requested", "approved"):
            if caller.id != row.requester and not caller.may("administer"):
                raise Forbidden(f"{row.id} was requested by somebody else", "Ask them, or an admin, to cancel it.")
            PLACEMENTS.update(hub.db, row.id, state="canceled")
            note(hub.db, caller, "placement.cancel", f"{row.id}, {row.change}", row.repository)
        elif row.state == "watching" or row.is_alerting:
            caller.require("administer", "end the watch on a placement")
            PLACEMENTS.update(hub.db, row.id, state="done", alerted_at=None)
            note(hub.db, caller, "placement.unwatch", f"{row.id}, {row.change}", row.repository)
        else:
            hint = "One that has run can be reverted."
            raise UsageError("conflict", f"{row.id} is {row.status}, so it cannot be canceled", hint)
    return rows.whole(hub, row.id)


def list_requests(hub: Hub, caller: Caller, name: str | None, limit: int) -> PlacementRequests:
    names = [repo.name for repo in ([find_on_github(hub, caller, name)] if name else on_github(hub, caller))]
    found = PLACEMENTS.select(hub.db, f"repository IN ({marks(names)}) ORDER BY number DESC LIMIT ?", *names, limit)
    return PlacementRequests([rows.shown(hub, row) for row in found])


def show_request(hub: Hub, caller: Caller, number: str) -> WholeRequest:
    return rows.whole(hub, find(hub, caller, number).id)


def find(hub: Hub, caller: Caller, number: str) -> PlacementRow:
    row = PLACEMENTS.find(hub.db, number)
    if row and row.repository in (repo.name for repo in on_github(hub, caller)):
        return row
    hint = "`keyrun runner placement list` shows them."
    raise UsageError("unknown_placement", f'there is no placement request "{number[:100]}"', hint)


def show_policy(hub: Hub, caller: Caller) -> CiPolicy:
    caller.require_every_repository("see the CI policy")
    return policy.load(hub.db)


def save_policy(hub: Hub, caller: Caller, new: CiPolicy) -> CiPolicy:
    caller.require("administer", "change the CI policy")
    caller.require_every_repository("change the CI policy")
    with hub.db.transaction():
        old = policy.load(hub.db)
        if new.version != old.version:
            raise UsageError(
                "conflict", "the CI policy was changed meanwhile", "Look at it again, and start from that."
            )
        if new.is_looser_on_cost_than(old) and not caller.may("own"):
            raise Forbidden("only an owner may allow paid minutes, or add an exception", "Ask an owner.")
        if changed := [f"{name} = {value}" for name, value in vars(new).items() if value != getattr(old, name)]:
            policy.save(hub.db, replace(new, version=old.version + 1))
            note(hub.db, caller, "placement.policy", ", ".join(changed))
        return policy.load(hub.db)


def _previewer(hub: Hub, repo: Repo) -> Previewer:
    return Previewer(hub.db, actions_for(hub, repo), watched(repo), FOR_AN_ANSWER)


def _others(hub: Hub, caller: Caller) -> list[Watched]:
    return list(map(watched, on_github(hub, caller)))


def _requested(
    hub: Hub, caller: Caller, repo: Repo, seen: Preview, reason: str | None, reverts: str | None
) -> WholeRequest:
    """One that is open for the very same change is returned in place of a new one."""
    if seen.refusals:
        raise UsageError(*seen.refusals[0])
    row = PlacementRow(
        f"pl-{secrets.token_hex(4)}", repo.name, watched(repo).source, "requested", seen.change, seen.summary,
        reason, reverts, caller.id, caller.label, time.time(),
    )  # fmt: skip
    with hub.db.transaction():
        waiting = PLACEMENTS.select(hub.db, f"repository = ? AND {IS_OPEN}", repo.name)
        for other in (each for each in waiting if (each.change, each.reverts) == (seen.change, reverts)):
            earlier = rows.preview_of(hub.db, other)
            is_as_then = (earlier.variable_updated_at, earlier.is_private) == (
                seen.variable_updated_at,
                seen.is_private,
            )
            if is_as_then and substance(earlier.jobs) == substance(seen.jobs):
                return rows.whole(hub, other.id)
        if len(waiting) >= MAX_OPEN:
            hint = "`keyrun runner placement list` shows them. Cancel those that are not wanted."
            raise UsageError("conflict", f"{repo.name} has {MAX_OPEN} open requests already", hint)
        rows.insert(hub.db, row, seen)
        note(hub.db, caller, "placement.request", f"{row.id}, {row.change}", repo.name)
    return rows.whole(hub, row.id)
