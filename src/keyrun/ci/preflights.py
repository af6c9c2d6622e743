"""Runs that a caller asks for, of work that need not have been pushed. No forge hears of them."""

import time
from collections.abc import Sequence

from keyrun.admission.budgets import Account
from keyrun.auth.roles import Caller
from keyrun.ci import holdings
from keyrun.ci.endings import start_run
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import CHANGES, Change, Repo, Request, RunRow, new_id
from keyrun.ci.values import SharedHistory
from keyrun.model.errors import UsageError
from keyrun.model.ids import GitId
from keyrun.source.repository import GitFailed


def shared_history(hub: Hub, repo: Repo, commits: Sequence[GitId]) -> SharedHistory:
    """`commits` are a clone's, the newest first. The answer is on the default branch, which every server can fetch."""
    mirror, head = fetched_mirror(hub, repo)
    on_branch = set(mirror.git("rev-list", "-20000", head, "--").decode().split())
    return SharedHistory(next((commit for commit in commits if commit in on_branch), None))


def fetched_mirror(hub: Hub, repo: Repo) -> tuple[Mirror, GitId]:
    """With the head of the default branch."""
    mirror = Mirror(hub, repo)
    if not (head := mirror.fetch_branches().get(repo.default_branch or "")):
        raise UsageError("no_runs", f"{repo.name} has no default branch yet", "Push one first.")
    return mirror, head


def asked_for(caller: Caller, repo: Repo, head: GitId) -> Change:
    accounts = [Account("project", repo.name), *[Account("agent", caller.name)] * (caller.role == "agent")]
    accounts += [Account("session", caller.session)] if caller.session else []
    accounts += [Account("campaign", caller.campaign)] if caller.campaign else []
    change = Change(
        new_id("c"), repo.name, "preflight", f"refs/keyrun/remote/{caller.id or 'server'}", None, "", caller.name,
        "shared", "agents" if caller.role == "agent" else "people", time.time(),
    )  # fmt: skip
    return change._replace(accounts=tuple(accounts), is_prepared=True, tested=head)


def uploaded(
    hub: Hub, caller: Caller, repo: Repo, pack: bytes, head: GitId, base: GitId | None, rev: GitId | None
) -> Change:
    """`head` and `base` are commits in the pack. `rev` is the commit that the caller made `head` from, if any."""
    mirror = fetched_mirror(hub, repo)[0]
    try:
        mirror.unpack(pack)
        mirror.git("rev-list", "--objects", "--quiet", *(f"{each}^{{commit}}" for each in (head, base) if each), "--")
    except GitFailed as error:
        raise UsageError("bad_pack", f"the upload is not whole: {error.stderr}", "Run it again.") from None
    change, written = asked_for(caller, repo, head), mirror.authorship(head, base)
    # The token's word comes before the commit's.
    accounts = [Account("session", written.session)] if written.session and not caller.session else []
    accounts += [Account("campaign", written.campaign)] if written.campaign and not caller.campaign else []
    kept = holdings.keep(hub, repo.name, pack)
    return change._replace(commit_id=rev, base=base, pack=kept, accounts=(*change.accounts, *accounts))


def of_branches(hub: Hub, caller: Caller, repo: Repo, rev: str | None, base: str | None) -> Change:
    mirror, head = fetched_mirror(hub, repo)
    commit = on_a_branch(mirror, rev) if rev else head
    at_base = mirror.merge_base(commit, on_a_branch(mirror, base)) if base else None
    return asked_for(caller, repo, commit)._replace(commit_id=commit, base=at_base)


def like(caller: Caller, repo: Repo, change: Change) -> Change:
    """More work on a pull request's code, which is trusted no further for being asked for by a member."""
    if change.awaits_approval or change.tested is None:
        why = "is waiting for approval" if change.tested else "could not be merged"
        raise UsageError("conflict", f"{change.ref} {why}", "See `keyrun runs show`.")
    asked = asked_for(caller, repo, change.tested)._replace(
        commit_id=change.commit_id, base=change.base, pack=change.pack
    )
    return asked._replace(tier="untrusted", scope=change.scope) if change.tier == "untrusted" else asked


def on_a_branch(mirror: Mirror, rev: str) -> GitId:
    """The mirror also holds forks' commits, which must not get the shared tier by their IDs."""
    commit = mirror.repository.find_commit(rev) or mirror.repository.commit(rev.removeprefix("origin/"))
    if not mirror.git("for-each-ref", "--count=1", "--contains", commit, "refs/heads"):
        raise UsageError("unknown_revision", f'"{rev}" is on no branch', "Push it, or give --pull-request.")
    return commit


def start(hub: Hub, change: Change, check: str, targets: list[str], request: Request) -> RunRow:
    with hub.db.transaction():
        CHANGES.insert(hub.db, change)
        return start_run(hub, change, check, targets, request)
