"""One look at a protected branch, whenever it moves or one of its runs ends."""

from keyrun.ci import policy
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Fetching
from keyrun.ci.sources import tested_repo
from keyrun.ci.verified import breakages, moving
from keyrun.ci.verified.rows import CULPRITS, VERIFIED
from keyrun.ci.versions import current
from keyrun.model.errors import MachineError


def look(hub: Hub, subject: str) -> None:
    name, branch = subject.split(" ", 1)
    if not (repo := tested_repo(hub, name)) or not policy.is_protected(repo, branch):
        return
    if (head := current(hub, name, f"refs/heads/{branch}")) and not head.is_prepared:
        hub.wakes.wake("change", head.id, head.lane)
    if repo.automation.verifies:
        problem = None
        try:
            moving.follow(hub, repo, branch)
        except Fetching:
            raise
        except MachineError as error:  # such as a token that may not push, which must not hold the rest up
            problem = error.message
            hub.wakes.later("verify", subject, 4 * hub.config.poll_proposals)
        if (state := moving.state_of(hub, name, branch)).error != problem:
            VERIFIED.update(hub.db, subject, error=problem)
        if not state.stopped:
            breakages.triage(hub, repo, branch)
        for culprit in CULPRITS.select(hub.db, "repository = ? AND branch = ? AND state = 'proposed'", name, branch):
            hub.wakes.wake("revert", culprit.id)
    if repo.forge != "git":
        hub.wakes.wake("recheck", subject)
