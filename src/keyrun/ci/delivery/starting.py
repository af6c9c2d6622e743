"""Starting deliveries: one at a time for each name, and always of a verified commit."""

import time

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller, Forbidden
from keyrun.ci import policy
from keyrun.ci.delivery import environments
from keyrun.ci.delivery.rows import DELIVERIES, ENVIRONMENTS, Delivery
from keyrun.ci.delivery.values import Artifact
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.repositories import find_repo
from keyrun.ci.rows import CHANGES, Change, Repo, new_id
from keyrun.ci.session import open_session
from keyrun.ci.sources import tested_repo
from keyrun.ci.verified import proof
from keyrun.ci.verified.moving import state_of
from keyrun.local.project import Project
from keyrun.model.errors import UsageError, did_you_mean
from keyrun.model.task import Deliver

_OWN = "repository = ? AND name = ? AND environment = ? AND is_dry = ?"


def start_due(hub: Hub, name: str) -> None:
    """Commits that were verified while a delivery was under way go together in the next."""
    if not (repo := tested_repo(hub, name)) or not repo.automation.verifies:
        return
    for environment in ENVIRONMENTS.select(hub.db, "repository = ?", name):
        state = state_of(hub, name, environments.source_of(repo, environment))
        if state.stopped or not state.change:
            continue
        change = CHANGES.get(hub.db, state.change)
        for wanted in _defined(hub, repo, change, is_patient=False):
            if (wanted.environment, wanted.on) == (environment.name, "verified"):
                with hub.db.transaction():
                    known = f"{_OWN} AND (ended_at IS NULL OR change = ?)"
                    if not DELIVERIES.first(hub.db, known, name, wanted.name, environment.name, False, change.id):
                        _start(hub, change, wanted, None, is_dry=False)


def request(
    hub: Hub, caller: Caller, repo_name: str | None, name: str, rev: str | None, branch: str | None, *, is_dry: bool
) -> Delivery:
    repo = find_repo(hub, caller, repo_name)
    if not is_dry:
        caller.require("administer", "start a delivery that is no dry run")
    if caller.role == "agent":
        raise Forbidden("an agent may not start a delivery, which runs in the release lane")
    change = _verified(hub, repo, branch or repo.default_branch or "", rev)
    defined = {each.name: each for each in _defined(hub, repo, change, is_patient=True)}
    if not (wanted := defined.get(name)):
        message = f'the verified commit {str(change.commit_id)[:12]} has no delivery "{name}"'
        raise UsageError(
            "unknown_delivery", message, did_you_mean(name, defined, "Declare it with deliver(), and merge that.")
        )
    if (source := environments.source_of(repo, environments.find(hub, repo.name, wanted.environment))) != change.branch:
        raise UsageError(
            "usage", f"{wanted.environment} gets only what is verified on {source}", f"Give --branch {source}."
        )
    with hub.db.transaction():
        if other := DELIVERIES.first(
            hub.db, f"{_OWN} AND ended_at IS NULL", repo.name, name, wanted.environment, is_dry
        ):
            raise UsageError(
                "conflict", f"{other.id} has not ended", f"Wait for it, or `keyrun deliver cancel {other.id}`."
            )
        started = _start(hub, change, wanted, caller.label, is_dry=is_dry)
        note(
            hub.db,
            caller,
            "delivery.dry_run" if is_dry else "delivery.start",
            f"{name} at {change.commit_id}",
            repo.name,
        )
    return started


def _verified(hub: Hub, repo: Repo, branch: str, rev: str | None) -> Change:
    state, hint = state_of(hub, repo.name, branch), "`keyrun verified show` says why."
    if state.stopped or not (state.change and state.pointer):
        raise UsageError(
            "conflict", f"{branch}{policy.VERIFIED} has {'stopped' if state.stopped else 'no commit yet'}", hint
        )
    if not rev:
        return CHANGES.get(hub.db, state.change)
    (mirror := Mirror(hub, repo)).fetch_branches()
    commit = mirror.repository.commit(rev)
    own = CHANGES.select(hub.db, "repository = ? AND commit_id = ? ORDER BY number", repo.name, commit)
    lack = "it has had no verification of its own"
    if change := next(
        (each for each in reversed(own) if (each.kind, each.branch, each.is_prepared) == ("protected", branch, True)),
        None,
    ):
        lack = proof.lack_of(hub, change) or f"it is not on {branch}{policy.VERIFIED}" * (
            not mirror.is_ancestor(commit, state.pointer)
        )
    elif own and own[-1].tier != "protected":
        lack = f"its results are of the {own[-1].tier} tier, and only protected ones count"
    if lack or not change:
        hint = "Name a verified commit, as `keyrun verified show` does, or leave out --rev."
        raise UsageError("conflict", f"{commit[:12]} is not verified: {lack}", hint)
    return change


def _defined(hub: Hub, repo: Repo, change: Change, *, is_patient: bool) -> tuple[Deliver, ...]:
    assert change.commit_id
    Mirror(hub, repo, is_patient=is_patient).ensure(change)
    with open_session(hub, repo, change) as session:
        return Project.at(session, change.commit_id).definitions.deliveries


def _start(hub: Hub, change: Change, wanted: Deliver, requested_by: str | None, *, is_dry: bool) -> Delivery:
    artifacts = tuple(Artifact(*each) for each in wanted.artifacts)
    about = change.repository, wanted.name, wanted.environment, change.id, artifacts, requested_by, is_dry
    DELIVERIES.insert(hub.db, delivery := Delivery(new_id("d"), *about, time.time(), {}))
    hub.wakes.wake("delivery", delivery.id, "release")
    return delivery
