"""`keyrun verified`."""

from keyrun.auth.roles import Caller
from keyrun.ci import policy
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo, visible
from keyrun.ci.rows import CHANGES, Repo
from keyrun.ci.sources import known_branches
from keyrun.ci.verified import moving, proof
from keyrun.ci.verified.rows import BREAKAGES, CULPRITS, Breakage, Culprit
from keyrun.ci.verified.values import BreakageInfo, CulpritInfo, VerifiedBranch, VerifiedBranches
from keyrun.ci.versions import current
from keyrun.model.ids import GitId
from keyrun.model.times import timestamp

_LISTED = 20


def show(hub: Hub, caller: Caller, name: str | None) -> VerifiedBranches:
    repos = [find_repo(hub, caller, name)] if name else visible(hub, caller)
    return VerifiedBranches(
        [
            _branch(hub, repo, branch, head)
            for repo in repos
            for branch, head in sorted(known_branches(hub, repo.name).items())
            if policy.is_protected(repo, branch)
        ]
    )


def resume(hub: Hub, caller: Caller, name: str | None, branch: str | None) -> VerifiedBranches:
    repo = find_repo(hub, caller, name)
    moving.resume(hub, caller, repo, branch or repo.default_branch or "")
    return show(hub, caller, repo.name)


def _branch(hub: Hub, repo: Repo, branch: str, head: GitId) -> VerifiedBranch:
    state, newest = moving.state_of(hub, repo.name, branch), current(hub, repo.name, f"refs/heads/{branch}")
    last, own = CHANGES.get(hub.db, state.change) if state.change else None, (repo.name, branch, _LISTED)
    breakages = BREAKAGES.select(hub.db, "repository = ? AND branch = ? ORDER BY number DESC LIMIT ?", *own)
    culprits = CULPRITS.select(hub.db, "repository = ? AND branch = ? ORDER BY found_at DESC LIMIT ?", *own)
    at = last.commit_id if last else None, timestamp(state.moved_at) if state.moved_at else None
    listed = [_breakage(hub, each) for each in breakages], list(map(_culprit, culprits))
    found = VerifiedBranch(repo.name, branch, head, *at, "behind", "", *listed)
    if not repo.automation.verifies:
        return found._replace(state="off", why="`keyrun repo set --verified` turns it on")
    if state.stopped:
        return found._replace(state="stopped", why=f"{state.stopped}. An admin may `keyrun verified resume`")
    if state.error:
        return found._replace(why=f"keyrun cannot move it, and its token must be allowed to push there: {state.error}")
    lack = proof.lack_of(hub, newest) if newest else None
    if found.verified == head and not lack:
        return found._replace(state="current")
    _, runs = next(proof.judged(hub, repo.name, branch), (None, []))
    is_red = any(run.status == "FAILED" for run in runs)
    return found._replace(state="red" if is_red else "behind", why=f"{head[:12]}: {lack or 'it is about to move'}")


def _breakage(hub: Hub, each: Breakage) -> BreakageInfo:
    culprit = CULPRITS.get(hub.db, each.culprit).commit_id if each.culprit else None
    times = timestamp(each.opened_at), timestamp(each.closed_at) if each.closed_at else None
    return BreakageInfo(
        each.task, list(each.tests), each.state, each.why, each.bad, each.run, each.search, culprit, *times
    )


def _culprit(each: Culprit) -> CulpritInfo:
    return CulpritInfo(
        each.commit_id, each.subject, each.author, each.state, each.why, timestamp(each.found_at), each.pull,
        each.revert_branch if each.revert_commit and each.state != "kept" else None, each.revert, each.reland,
    )  # fmt: skip
