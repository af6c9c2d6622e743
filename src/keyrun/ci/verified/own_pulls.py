"""Recognizing the pull requests that keyrun has opened about a culprit."""

import re

from keyrun.ci.hub import Hub
from keyrun.ci.rows import Change
from keyrun.ci.verified.rows import CULPRITS, Culprit
from keyrun.model.task import Definitions
from keyrun.plan import graph

MENDED = "mended"
"""The check that runs what the culprit broke, which may otherwise run only after a merge."""


def reverted(hub: Hub, change: Change) -> Culprit | None:
    """Only for the very commit that keyrun made."""
    if not (_is_from_here(change) and change.branch.startswith("keyrun/revert-")):
        return None
    condition = "repository = ? AND branch = ? AND revert_commit = ?"
    return CULPRITS.first(hub.db, condition, change.repository, change.target, change.commit_id)


def relanded(hub: Hub, change: Change) -> Culprit | None:
    return offered_on(hub, change.repository, change.target or "", change.branch) if _is_from_here(change) else None


def offered_on(hub: Hub, repository: str, target: str, branch: str) -> Culprit | None:
    if not (named := re.fullmatch(r".*-again-([0-9a-f]{12})", branch)):
        return None
    found = CULPRITS.first(
        hub.db, "repository = ? AND branch = ? AND commit_id LIKE ?", repository, target, f"{named[1]}%"
    )
    return found if found and found.reland_branch == branch else None


def tasks_to_mend(hub: Hub, change: Change, own: Definitions) -> list[str]:
    if not (culprit := reverted(hub, change) or relanded(hub, change)):
        return []
    query = "SELECT DISTINCT task FROM breakages WHERE repository = ? AND branch = ? AND culprit = ? ORDER BY task"
    return [
        task
        for task in hub.db.column(query, culprit.repository, culprit.branch, culprit.id)
        if graph.named(task, own.tasks)
    ]


def _is_from_here(change: Change) -> bool:
    return (change.kind, change.tier) == ("pull_request", "shared")
