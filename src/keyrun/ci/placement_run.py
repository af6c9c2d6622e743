"""Carrying out an approved request: claim it, check it again, write the variable, and read it back."""

import time

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci import placement_rows as rows
from keyrun.ci.hub import Hub
from keyrun.ci.insights import actions_for, find_on_github, watched
from keyrun.ci.placement_rows import PLACEMENTS, PlacementRow
from keyrun.ci.placement_watch import begin_watch, is_still_claimed, release, settle_lost_runs
from keyrun.ci.placements import find
from keyrun.ci.sources import active_repo
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.forge.variables import Variable, Variables
from keyrun.insights.fetching import Manners
from keyrun.insights.placement import policy
from keyrun.insights.placement.cautions import named
from keyrun.insights.placement.preview import Previewer, substance
from keyrun.insights.placement.proposal import Proposal
from keyrun.insights.placement.values import Objection, Preview, WholeRequest
from keyrun.model.errors import UsageError
from keyrun.model.times import timestamp

_AGAIN = "Preview the change, and request it again."


def run(hub: Hub, caller: Caller, number: str) -> WholeRequest:
    caller.require("run", "run a placement")
    repo = find_on_github(hub, caller, find(hub, caller, number).repository)
    actions = actions_for(hub, repo)
    settle_lost_runs(hub, actions)
    row = _claim(hub, caller, number)
    try:
        approved = rows.preview_of(hub.db, row)
        proposal = Previewer(hub.db, actions, watched(repo), Manners()).proposal(row.change)
        # The last call before the write, so that the race with another writer is as short as it can be.
        current = actions.repository_variables.find(row.change.variable)
    except Exception:
        release(hub, row)
        raise
    _give_up_if_lapsed(hub, row)
    with hub.db.transaction():
        if not is_still_claimed(hub, row):
            raise UsageError("conflict", f"this run of {row.id} took so long that it was given up", "Run it again.")
        objections = policy.objections(policy.load(hub.db), proposal)
        objection = _moved(approved, current) or next(iter(objections), None) or _changed(approved, proposal)
        row = row._replace(ran_at=time.time())
        PLACEMENTS.update(hub.db, row.id, ran_at=row.ran_at)
    if objection := objection or _write(hub, row, actions.repository_variables, current):
        with hub.db.transaction():
            PLACEMENTS.update(hub.db, row.id, state="refused", refusal=objection, ran_by=None, ran_at=None)
            note(hub.db, caller, "placement.refuse", f"{row.id}, {objection.code}: {objection.message}", repo.name)
        raise UsageError(*objection)
    return rows.whole(hub, row.id)


def _claim(hub: Hub, caller: Caller, number: str) -> PlacementRow:
    """Writers take turns, also across servers, so of two runs only one finds it approved."""
    with hub.db.transaction():
        row = find(hub, caller, number)
        if row.status in ("running", "watching", "done"):
            message = f"{row.id} {'is being' if row.state == 'running' else 'was'} run by {row.ran_by}"
            raise UsageError("ALREADY_RUN", message, f"`keyrun runner placement list {row.id}` shows how it went.")
        if row.status == "expired":
            raise _expired(hub, row)
        if row.refusal:
            raise UsageError(*row.refusal)
        if row.status == "canceled":
            raise UsageError("NOT_APPROVED", f"{row.id} was canceled", _AGAIN)
        if row.status != "approved":
            raise UsageError("NOT_APPROVED", f"{row.id} has not been approved", _ask(hub, row))
        if other := PLACEMENTS.first(hub.db, "source = ? AND state = 'running'", row.source):
            raise UsageError("conflict", f"{other.id} is being run in this repository", "Try again when it has ended.")
        PLACEMENTS.update(hub.db, row.id, state="running", ran_by=caller.label, ran_at=time.time())
        return PLACEMENTS.get(hub.db, row.id)


def _give_up_if_lapsed(hub: Hub, row: PlacementRow) -> None:
    """Reading the repository can take minutes, as under a rate limit."""
    if not active_repo(hub, row.repository):
        release(hub, row)
        with hub.db.transaction():
            rows.cancel_all(hub.db, row.repository)
        raise UsageError("NOT_APPROVED", f"{row.id} was canceled, as its repository was removed", _AGAIN)
    if PLACEMENTS.get(hub.db, row.id).has_lapsed:
        release(hub, row)
        raise _expired(hub, row)


def _expired(hub: Hub, row: PlacementRow) -> UsageError:
    return UsageError("APPROVAL_EXPIRED", f"the approval of {row.id} is more than an hour old", _ask(hub, row))


def _ask(hub: Hub, row: PlacementRow) -> str:
    return f"An admin has to approve it, signed in at {rows.page_of(hub, row)}"


def _moved(approved: Preview, current: Variable | None) -> Objection | None:
    name, before, _ = approved.change
    value, updated_at = (current.value, timestamp(current.updated_at)) if current else (None, None)
    if value != before:
        message = f"{name} is {value or 'not set'} now, and was {before or 'not set'} when the change was requested"
        return Objection("VARIABLE_MOVED", message, _AGAIN)
    if updated_at != approved.variable_updated_at:
        message = f"{name} has the same value, but somebody set it at {updated_at}, after the change was requested"
        return Objection("VARIABLE_MOVED", message, _AGAIN)
    return None


def _changed(approved: Preview, proposal: Proposal) -> Objection | None:
    if approved.is_private != proposal.ground.facts.about.is_private:
        message = f"the repository was made {'public' if approved.is_private else 'private'} after the request"
        return Objection("JOBS_CHANGED", message, _AGAIN)
    differing = substance(approved.jobs) ^ substance(proposal.jobs)
    if jobs := [job for job in (*proposal.jobs, *approved.jobs) if substance([job]) & differing]:
        message = f"the change would not do to {named(jobs)} what was approved: a workflow or another variable differs"
        return Objection("JOBS_CHANGED", message, _AGAIN)
    return None


def _write(hub: Hub, row: PlacementRow, variables: Variables, current: Variable | None) -> Objection | None:
    """Where it stays unknown whether GitHub took the write, the claim is kept, for a later sync to settle."""
    (name, _, after), failure = row.change, None
    try:
        variables.change(name, after, exists=current is not None)
    except ForgeError as error:
        status = error.status if isinstance(error, Refused) else None
        if status == 409:
            return Objection("VARIABLE_MOVED", f"somebody else set {name} at the same moment", _AGAIN)
        # A 404 is for a lack of permission, or for a variable that somebody has just deleted.
        if error.code != "forge_unavailable" and status != 404:
            release(hub, row)
            raise
        failure = error
    unsure = f"Look at the variable on GitHub. In 10 minutes, a sync or another run of {row.id} finds out."
    try:
        stored = variables.find(name)
    except ForgeError as error:
        raise ForgeError(error.code, f"{name} may have been changed, but {error.message}", unsure) from None
    if (stored.value if stored else None) == after:
        begin_watch(hub, row, stored)
        return None
    if stored != current:
        message = f"somebody else changed {name} at the same moment, and it is {stored.value if stored else 'not set'}"
        return Objection("VARIABLE_MOVED", message, _AGAIN)
    if failure:
        release(hub, row)
        raise failure
    raise ForgeError("forge_unavailable", f"GitHub took the change of {name}, but does not show it yet", unsure)
