"""A culprit's way from being found to being reverted and offered again. Each step may be repeated after a crash."""

import re
import time
from collections.abc import Callable
from typing import Any

from keyrun.auth.audit_log import note
from keyrun.ci import policy
from keyrun.ci.endings import wake_verify
from keyrun.ci.hub import Hub
from keyrun.ci.proposals import Proposer
from keyrun.ci.rows import CHANGES, Change, Repo, RunRow
from keyrun.ci.runs import latest_runs, pull_ref
from keyrun.ci.sources import tested_repo, wake_pull
from keyrun.ci.verified import evidence, moving, own_pulls, stalls
from keyrun.ci.verified.rows import CULPRITS, Culprit
from keyrun.ci.verified.values import CulpritState
from keyrun.ci.versions import current
from keyrun.forge.http import Refused
from keyrun.forge.pulls import Pull
from keyrun.model.errors import KeyrunError, MachineError, UsageError
from keyrun.model.ids import GitId
from keyrun.model.times import DAY_S
from keyrun.model.wording import counted
from keyrun.source.repository import GitFailed

_TRIES = 5
_SOON_S, _SOON_FOR_S = 1, 30
"""A forge refuses a merge until it has the check's result."""
_A_REVERT = re.compile(r"\A\s*revert\b|^this reverts commit [0-9a-f]{7}", re.IGNORECASE | re.MULTILINE)


def tend(hub: Hub, culprit_id: str) -> None:
    culprit = CULPRITS.get(hub.db, culprit_id)
    if repo := tested_repo(hub, culprit.repository):
        _Reverting(hub, repo, culprit).advance()


class _Reverting:
    def __init__(self, hub: Hub, repo: Repo, culprit: Culprit) -> None:
        self._hub, self._repo, self._culprit = hub, repo, culprit
        self._git = Proposer(hub, repo)

    def advance(self) -> None:
        steps: dict[CulpritState, Callable[[], None]] = {"found": self._decide, "reverting": self._propose}
        steps |= {"proposed": self._follow, "merged": self._offer_again}
        while step := steps.pop(self._culprit.state, None):
            step()

    def _decide(self) -> None:
        hub, culprit, mirror = self._hub, self._culprit, self._git.mirror
        mirror.fetch_branches()
        try:
            pull = self._git.pulls.merged_with(culprit.commit_id, culprit.branch) if self._git.pulls else None
        except Refused:
            pull = None
        if (
            pull
            and (first := own_pulls.offered_on(hub, culprit.repository, culprit.branch, pull.branch))
            and first.pull
        ):
            pull = pull._replace(author=first.pull.author, author_is_bot=first.pull.author_is_bot)
        written = mirror.git("log", "-1", "--format=%ae", culprit.commit_id, "--").decode(errors="replace").strip()
        is_revert = self._is_a_revert(pull)
        with hub.db.transaction():
            why = "it is a revert itself" if is_revert else self._obstacle()
            self._change(pull=pull, author=pull.author if pull else written[:200])
            if why:
                self._keep(why)
            else:
                self._change(state="reverting", why="", reverted_at=time.time())

    def _is_a_revert(self, pull: Pull | None) -> bool:
        """A merge is one if all that it brings are."""
        commit = self._culprit.commit_id
        listed = self._git.mirror.git("log", "-z", "--no-merges", "--format=%B", f"{commit}^..{commit}", "--")
        messages = listed.decode(errors="replace").split("\0")[:-1]
        is_ours = CULPRITS.first(self._hub.db, "repository = ? AND merged_as = ?", self._repo.name, commit)
        is_named = pull and (_A_REVERT.search(pull.title) or pull.branch.startswith("keyrun/revert-"))
        return bool(is_ours or is_named or (messages and all(map(_A_REVERT.search, messages))))

    def _obstacle(self) -> str | None:
        settings, broken = self._repo.automation, evidence.breakages_of(self._hub, self._culprit)
        query = "SELECT count(*) FROM culprits WHERE repository = ? AND reverted_at > ? AND state != 'kept'"
        if settings.reverts == "off":
            return "reverts are off for this repository"
        if not any(each.blocks for each in broken):
            return "what it broke is in no post_merge check"
        if self._is_mended():
            return "the branch has been mended since"
        if self._hub.db.value(query, self._repo.name, time.time() - DAY_S) >= settings.reverts_per_day:
            return f"the repository has had its {counted(settings.reverts_per_day, 'revert')} of these 24 hours"
        return None

    def _is_mended(self) -> bool:
        return all(each.closed_at for each in evidence.breakages_of(self._hub, self._culprit))

    def _propose(self) -> None:
        culprit, proposal = self._culprit, evidence.revert_of(self._hub, self._culprit)

        def make(head: GitId) -> GitId:
            if not self._git.mirror.is_ancestor(culprit.commit_id, head):
                raise UsageError("conflict", "it is no longer on the branch", "")
            message = f"{proposal.title}\n\nThis reverts commit {culprit.commit_id}.\n"
            made = self._commit(culprit.commit_id, f"{culprit.commit_id}^", head, message)
            self._change(revert_commit=made)
            return made

        try:
            pull = self._git.propose(proposal, make)
        except KeyrunError as error:
            self._raise_unless_lasting(error)
            return self._keep(
                error.message.replace("it conflicts with its target", "its revert conflicts with the branch")
            )
        with self._hub.db.transaction():
            self._change(state="proposed", revert=pull)
            note(self._hub.db, "keyrun", "revert.propose", f"{culprit.commit_id} on {culprit.branch}", self._repo.name)
            evidence.tell_author(self._hub, self._culprit)
            if pull:
                wake_pull(self._hub, self._repo.name, pull.number)
        return None

    def _follow(self) -> None:
        culprit, pulls = self._culprit, self._git.pulls
        if not (pulls and culprit.revert):
            return self._follow_branch()
        pull = pulls.get(culprit.revert.number) or culprit.revert._replace(state="closed")
        if pull.state == "open" and self._is_mended():
            pulls.close(pull.number)
            return self._end("withdrawn", why="the branch was mended first", revert=pull._replace(state="closed"))
        if pull.state == "open" and self._merge(pull):
            pull = pulls.get(pull.number) or pull
        if pull.state == "merged":
            return self._end("merged", why="", revert=pull, merged_as=pull.merged_as)
        if pull.state == "closed":
            return self._end("withdrawn" if self._is_mended() else "declined", why="its revert was closed", revert=pull)
        return self._hub.wakes.later("revert", culprit.id, self._hub.config.poll_proposals)

    def _follow_branch(self) -> None:
        """On a plain git remote, where a person merges it."""
        culprit, branches = self._culprit, self._git.mirror.fetch_branches()
        head = branches.get(culprit.branch)
        if head and culprit.revert_commit and self._git.mirror.is_ancestor(culprit.revert_commit, head):
            self._end("reverted", merged_as=culprit.revert_commit)
        elif self._is_mended():
            self._end("withdrawn", why="the branch was mended otherwise")
        elif culprit.revert_branch not in branches:
            self._end("declined", why="its revert's branch was deleted")

    def _merge(self, pull: Pull) -> bool:
        hub, culprit = self._hub, self._culprit
        change = current(hub, self._repo.name, pull_ref(pull.number))
        runs = latest_runs(hub, change) if change and change.is_prepared else []
        required = [
            run for run in runs if change and (run.request.kind == "check" or run.check_name in change.required)
        ]
        settings = self._repo.automation
        if change and (failed := next((run for run in required if run.status in ("FAILED", "CANCELED")), None)):
            why = f'the check "{failed.check_name}" of its revert did not pass, in {failed.id}'
            self._try_again(change, failed, why)
        elif (
            settings.reverts != "automatic"
            or not settings.verified
            or moving.state_of(hub, self._repo.name, culprit.branch).stopped
        ):
            why = "its revert waits for a person to merge it"
        elif not (change and change.is_prepared) or any(run.status != "PASSED" for run in required):
            why = "its revert is being checked"
        elif change.commit_id != culprit.revert_commit or change.target != culprit.branch or not change.commit_id:
            why = "somebody has changed its revert, so a person must merge it"
        else:
            try:
                assert self._git.pulls
                self._git.pulls.merge(pull.number, change.commit_id)
            except Refused as refusal:
                why = f"its revert cannot be merged: {refusal.message}"
                if any(time.time() < run.started_at + (run.duration_s or 0) + _SOON_FOR_S for run in required):
                    hub.wakes.later("revert", culprit.id, _SOON_S)
            else:
                note(hub.db, "keyrun", "revert.merge", f"#{pull.number}", self._repo.name)
                return True
        self._change(why=why)
        return False

    def _try_again(self, change: Change, failed: RunRow, why: str) -> None:
        """Nobody has written a revert, so nobody would rerun it after a flake."""
        hub, query = (
            self._hub,
            "SELECT 1 FROM run_tasks WHERE run = ? AND status = 'FAILED' AND verdict != 'pre_existing'",
        )
        with hub.db.transaction():
            is_newest = failed in latest_runs(hub, change) and CHANGES.get(hub.db, change.id).is_current
            if failed.status != "FAILED" or not is_newest:
                return
            if not hub.db.value(query, failed.number) or stalls.try_again(hub, change, failed):
                self._alert(why)

    def _alert(self, why: str) -> None:
        culprit = self._culprit
        stalls.alert(
            self._hub, self._repo.name, culprit.branch, culprit.id, f"{culprit.commit_id[:12]} broke it, and {why}"
        )

    def _offer_again(self) -> None:
        """No forge can reopen a pull request that has been merged."""
        culprit, proposal = self._culprit, evidence.reland_of(self._hub, self._culprit)
        if not culprit.pull or policy.is_protected(self._repo, proposal.branch):
            return self._change(state="reverted")
        if self._came_from_a_fork(culprit.pull):
            return self._change(state="reverted", why="its author may offer it again from their fork")

        def make(head: GitId) -> GitId:
            return self._commit(f"{culprit.commit_id}^", culprit.commit_id, head, f"{proposal.title}\n")

        try:
            pull = self._git.propose(proposal, make)
        except KeyrunError as error:
            self._raise_unless_lasting(error)
            return self._change(state="reverted", why=f"it could not be offered again: {error.message}")
        self._change(state="reverted", reland=pull)
        return wake_pull(self._hub, self._repo.name, pull.number) if pull else None

    def _came_from_a_fork(self, pull: Pull) -> bool:
        """Its author could not push to a branch here."""
        query = "SELECT 1 FROM changes WHERE repository = ? AND ref = ? AND tier = 'untrusted' LIMIT 1"
        return bool(self._hub.db.value(query, self._repo.name, pull_ref(pull.number)))

    def _commit(self, before: str, after: str, head: GitId, message: str) -> GitId:
        if (tree := self._git.applied(before, after, head)) == self._git.tree_of(head):
            raise UsageError("conflict", "that has been done on the branch already", "")
        return self._git.commit(tree, head, message, self._culprit.found_at)

    def _raise_unless_lasting(self, error: KeyrunError) -> None:
        """git does not tell a refusal from an outage."""
        query = "SELECT failures FROM wakes WHERE kind = 'revert' AND subject = ?"
        is_spent = isinstance(error, GitFailed) and (self._hub.db.value(query, self._culprit.id) or 0) >= _TRIES
        if isinstance(error, MachineError) and not isinstance(error, Refused) and not is_spent:
            raise error

    def _keep(self, why: str) -> None:
        with self._hub.db.transaction():
            self._end("kept", why=why)
            evidence.tell_author(self._hub, self._culprit)
            if self._repo.automation.reverts != "off" and not self._is_mended():
                self._alert(f"is not reverted: {why}")

    def _end(self, state: CulpritState, **changes: Any) -> None:
        with self._hub.db.transaction():
            self._change(state=state, **changes)
            wake_verify(self._hub, self._repo.name, self._culprit.branch)

    def _change(self, **changes: Any) -> None:
        CULPRITS.update(self._hub.db, self._culprit.id, **changes)
        self._culprit = self._culprit._replace(**changes)
