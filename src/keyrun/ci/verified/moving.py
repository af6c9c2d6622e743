"""Moving BRANCH@verified: only forward, only to a commit that has passed, and only from where it was left."""

import time

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci import policy
from keyrun.ci.endings import wake_verify
from keyrun.ci.hub import Hub
from keyrun.ci.markdown import code
from keyrun.ci.mirror import Mirror
from keyrun.ci.notices import telling
from keyrun.ci.notices.rows import Notice
from keyrun.ci.repositories import own_url_for
from keyrun.ci.rows import CHANGES, Change, Repo
from keyrun.ci.sources import known_branches, note_branches
from keyrun.ci.verified import proof
from keyrun.ci.verified.rows import VERIFIED, Verified
from keyrun.model.errors import UsageError
from keyrun.model.ids import GitId


def state_of(hub: Hub, repository: str, branch: str) -> Verified:
    return VERIFIED.find(hub.db, key := f"{repository} {branch}") or Verified(key, repository, branch)


def page_of(hub: Hub, repository: str) -> str:
    return f"{own_url_for(hub, repository)}/verified?repo={repository}"


def follow(hub: Hub, repo: Repo, branch: str) -> None:
    with hub.db.transaction():
        if not VERIFIED.find(hub.db, (state := state_of(hub, repo.name, branch)).id):
            VERIFIED.insert(hub.db, state)
    last, own = CHANGES.get(hub.db, state.change) if state.change else None, branch + policy.VERIFIED
    passed = [
        each
        for each in proof.versions(hub, repo.name, branch, last.number if last else 0)
        if not proof.lack_of(hub, each)
    ]
    known = known_branches(hub, repo.name)
    if state.stopped or (not passed and (known.get(branch), known.get(own)) == (state.head, state.pointer)):
        return None
    mirror = Mirror(hub, repo, is_patient=False)
    branches = mirror.fetch_branches()
    if not (head := branches.get(branch)):
        return None
    if state.head and not mirror.is_ancestor(state.head, head):
        return _stop(hub, state, f"{branch} was rewritten: {state.head[:12]} is no longer on it")
    at, floor = branches.get(own), None if state.is_reset else state.pointer

    def is_ahead(commit: GitId | None) -> bool:
        return bool(commit and mirror.is_ancestor(commit, head) and (not floor or mirror.is_ancestor(floor, commit)))

    # A push of ours may have arrived without its answer.
    if at and at != state.pointer and (ours := next((c for c in passed if c.commit_id == at and is_ahead(at)), None)):
        _arrive(hub, state, ours)
        floor, passed = at, [each for each in passed if each.number > ours.number]
    elif at and state.head is None and (state.is_reset or is_ahead(at)):
        VERIFIED.update(hub.db, state.id, pointer=at)
        floor = None if state.is_reset else at
    elif at and at != state.pointer:
        return _stop(hub, state, f"{own} is at {at[:12]}, where keyrun did not put it")
    VERIFIED.update(hub.db, state.id, head=head)
    deleted = last if last and not at and not proof.lack_of(hub, last) else None
    if newest := next((each for each in passed if is_ahead(each.commit_id)), deleted):
        assert newest.commit_id
        if newest.commit_id != at:
            mirror.push(newest.commit_id, own, at)
        _arrive(hub, state, newest)
    return None


def resume(hub: Hub, caller: Caller, repo: Repo, branch: str) -> None:
    with hub.db.transaction():
        if not (state := state_of(hub, repo.name, branch)).stopped:
            raise UsageError("conflict", f"{branch}{policy.VERIFIED} is not stopped", "See `keyrun verified show`.")
        VERIFIED.update(hub.db, state.id, head=None, pointer=None, change=None, is_reset=True, stopped=None)
        note(hub.db, caller, "verified.resume", f"{branch}: {state.stopped}", repo.name)
        wake_verify(hub, repo.name, branch)


def _arrive(hub: Hub, state: Verified, change: Change) -> None:
    assert change.commit_id
    with hub.db.transaction():
        VERIFIED.update(
            hub.db, state.id, pointer=change.commit_id, change=change.id, moved_at=time.time(), is_reset=False
        )
        note_branches(hub, state.repository, {state.branch + policy.VERIFIED: change.commit_id})
        if hub.db.value("SELECT 1 FROM environments WHERE repository = ? LIMIT 1", state.repository):
            hub.wakes.wake("deliveries", state.repository, "release")


def _stop(hub: Hub, state: Verified, why: str) -> None:
    with hub.db.transaction():
        VERIFIED.update(hub.db, state.id, stopped=why)
        note(hub.db, "keyrun", "verified.stop", why, state.repository)
        text = f"A verified branch of {state.repository} has stopped, until an admin runs `keyrun verified resume`."
        about = {"branch": state.branch, "why": why}
        url = page_of(hub, state.repository)
        telling.tell(
            hub, Notice(state.repository, f"stopped {time.time()}", "verified_stopped", text, url, code(why), about)
        )
