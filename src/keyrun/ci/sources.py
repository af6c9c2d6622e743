"""Noticing pushes and pull requests. Webhooks and polls only say when to look, so their order does not matter."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from keyrun.admission.lanes import is_agent
from keyrun.ci import policy
from keyrun.ci.endings import wake_verify
from keyrun.ci.forges import forge_of, kind_of
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import CHANGES, REPOS, Change, Repo, new_id
from keyrun.ci.versions import begin, close_ref, current
from keyrun.forge.protocol import PullRequest
from keyrun.model.errors import KeyrunError
from keyrun.model.ids import GitId

_AFTER_A_FAILURE_S = 10
_TARGETS = "SELECT DISTINCT target FROM changes WHERE repository = ? AND kind = 'pull_request' AND is_current = 1"


def poll(hub: Hub, name: str) -> float | None:
    if not (repo := tested_repo(hub, name)):
        return None
    interval_s = hub.config.poll_git if repo.forge == "git" else hub.config.poll_forge
    try:
        with errors_shown(hub, repo):
            if Mirror(hub, repo).remote_heads().branches != known_branches(hub, name):
                hub.wakes.wake("branches", name)
            if forge := forge_of(hub, repo):
                listed = {pull.number: (pull.head, pull.target) for pull in forge.open_pull_requests()}
                changes = CHANGES.select(hub.db, "repository = ? AND kind = 'pull_request' AND is_current = 1", name)
                known = {change.pull_request or 0: (change.commit_id, change.target) for change in changes}
                for number in sorted(listed.keys() | known.keys()):
                    if listed.get(number) != known.get(number):
                        wake_pull(hub, name, number)
    except KeyrunError as error:
        return max(interval_s, getattr(error, "retry_after_s", None) or _AFTER_A_FAILURE_S)
    return interval_s


def wake_pull(hub: Hub, name: str, number: int) -> None:
    hub.wakes.wake("pull", f"{name} {number}", "people")


def active_repo(hub: Hub, name: str) -> Repo | None:
    return REPOS.first(hub.db, "name = ? AND is_active = 1", name)


def tested_repo(hub: Hub, name: str) -> Repo | None:
    return REPOS.first(hub.db, "name = ? AND is_active = 1 AND is_insights_only = 0", name)


def known_branches(hub: Hub, name: str) -> dict[str, GitId]:
    return dict(hub.db.execute("SELECT name, commit_id FROM branches WHERE repository = ?", (name,)))


def sync_branches(hub: Hub, name: str) -> None:
    if not (repo := tested_repo(hub, name)):
        return
    mirror, before = Mirror(hub, repo, is_patient=False), known_branches(hub, name)
    with errors_shown(hub, repo):
        if repo.default_branch is None:
            repo = repo._replace(default_branch=mirror.remote_heads().default)
            REPOS.update(hub.db, name, default_branch=repo.default_branch)
        now = mirror.fetch_branches()
        moved = {branch: commit for branch, commit in now.items() if before.get(branch) != commit}
        changes = [
            change
            for branch, commit in moved.items()
            if not policy.starts_no_run(repo, branch)
            for change in _changes_of(hub, repo, mirror, branch, commit, before.get(branch), now)
        ]
    with hub.db.transaction():
        if known_branches(hub, name) != before or not active_repo(hub, name):
            hub.wakes.wake("branches", name)
            return
        for branch in before.keys() - now.keys():
            hub.db.execute("DELETE FROM branches WHERE repository = ? AND name = ?", (name, branch))
            close_ref(hub, name, f"refs/heads/{branch}")
        note_branches(hub, name, moved)
        for change in changes:
            # Agents open a pull request right after they push, and its run would repeat the branch's.
            awaits_pull = change.lane == "agents" and repo.forge != "git"
            begin(hub, change, delay_s=hub.config.await_pull_request * awaits_pull)
        targets = hub.db.column(_TARGETS, name)
        for branch in {each.removesuffix(policy.VERIFIED) for each in (*moved, *before.keys() - now.keys())}:
            if policy.is_protected(repo, branch):
                wake_verify(hub, name, branch)
            elif branch in targets:
                hub.wakes.wake("recheck", f"{name} {branch}")


def note_branches(hub: Hub, name: str, branches: dict[str, GitId]) -> None:
    query = """INSERT INTO branches VALUES (?, ?, ?)
               ON CONFLICT (repository, name) DO UPDATE SET commit_id = excluded.commit_id"""
    hub.db.executemany(query, [(name, *branch) for branch in branches.items()])


def sync_pull(hub: Hub, subject: str) -> None:
    name, number = subject.split(" ")
    if not (repo := tested_repo(hub, name)) or not (forge := forge_of(hub, repo)):
        return
    with errors_shown(hub, repo):
        pull = forge.pull_request(int(number))
    ref = f"refs/pull/{number}/head"
    with hub.db.transaction():
        if pull is None or not pull.is_open:
            close_ref(hub, name, ref)
        elif not (known := current(hub, name, ref)) or (known.commit_id, known.target) != (pull.head, pull.target):
            begin(hub, _pull_change(name, ref, pull))


def _pull_change(name: str, ref: str, pull: PullRequest) -> Change:
    change = Change(
        new_id("c"), name, "pull_request", ref, pull.head, pull.branch, pull.author, "shared", "people", time.time()
    )
    change = change._replace(target=pull.target, pull_request=pull.number, is_bot=pull.author_is_bot)
    return change._replace(tier="untrusted", scope=ref) if pull.is_fork else change


def _changes_of(
    hub: Hub, repo: Repo, mirror: Mirror, branch: str, commit: GitId, before: GitId | None, branches: dict[str, GitId]
) -> Iterator[Change]:
    ref = f"refs/heads/{branch}"
    change = Change(new_id("c"), repo.name, "branch", ref, commit, branch, "", "shared", "people", time.time())
    own = "repository = ? AND kind = 'pull_request' AND branch = ? AND is_current = 1 AND tier = 'shared'"
    pulls = CHANGES.select(hub.db, own, repo.name, branch)
    for pull in pulls:
        wake_pull(hub, repo.name, pull.pull_request or 0)
    if policy.is_protected(repo, branch):
        change = change._replace(kind="protected", tier="protected", lane=policy.lane_after_merge(repo, branch))
        query = "SELECT commit_id FROM pushes WHERE repository = ? AND ref = ? AND commit_id != ?"
        announced = (
            set(hub.db.column(query, repo.name, ref, commit)) if before and not repo.automation.batches else set()
        )
        # Only a commit that really is on the branch is believed.
        between = mirror.first_parents(commit, before) if announced and mirror.has(before) else []
        yield from (change._replace(id=new_id("c"), commit_id=each) for each in between if each in announced)
        yield change
    elif queued := _in_merge_queue(repo, branch):
        change = change._replace(kind="merge_queue", lane="main", target=queued["target"])
        yield change._replace(tier="untrusted", scope=ref) if _queue_has_a_fork(hub, repo, branches) else change
    elif not pulls:
        by_agent = is_agent(policy.agent_rules(repo), accounts=(), is_bot=False, branch=branch)
        yield change._replace(target=repo.default_branch, lane="agents" if by_agent else "people")


def _in_merge_queue(repo: Repo, branch: str) -> re.Match[str] | None:
    return kind.merge_queue.fullmatch(branch) if (kind := kind_of(repo)) and kind.merge_queue else None


def _queue_has_a_fork(hub: Hub, repo: Repo, branches: dict[str, GitId]) -> bool:
    """Each entry of a merge queue holds the code of those before it."""
    forge = forge_of(hub, repo)
    numbers = {int(entry["number"]) for branch in branches if (entry := _in_merge_queue(repo, branch))}
    return any(pull is None or pull.is_fork for pull in map(forge.pull_request, numbers)) if forge else False


@contextmanager
def errors_shown(hub: Hub, repo: Repo) -> Iterator[None]:
    try:
        yield
    except KeyrunError as error:
        REPOS.update(hub.db, repo.name, error=error.message)
        raise
    REPOS.update(hub.db, repo.name, error=None, synced_at=time.time())
