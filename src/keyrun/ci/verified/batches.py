"""While enough of a branch's commits are being verified, its head waits, and later merges take its place."""

import time

from keyrun.ci.hub import Hub
from keyrun.ci.rows import IS_UNFINISHED, RUNS, Change, Repo

_COUNTED_S = 3600
"""A run that is stuck must not keep back the commit that mends it."""
_AGAIN_S = 60


def before(hub: Hub, repo: Repo, change: Change) -> list[str]:
    """The changes that it waits for, the oldest first."""
    if change.kind != "protected" or not repo.automation.batches:
        return []
    condition = f"repository = ? AND checkout = ? AND {IS_UNFINISHED} AND started_at > ? ORDER BY number"
    runs = RUNS.select(hub.db, condition, repo.name, change.checkout, time.time() - _COUNTED_S)
    under_way = list(dict.fromkeys(run.change for run in runs if run.request.kind == "check"))
    return under_way if len(under_way) >= repo.automation.batches else []


def must_wait(hub: Hub, repo: Repo, change: Change) -> bool:
    if is_full := bool(before(hub, repo, change)):
        hub.wakes.later("verify", f"{repo.name} {change.branch}", _AGAIN_S)
    return is_full
