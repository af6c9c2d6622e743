"""The timings that `keyrun lock` pins for tasks with shards."""

import re
from collections import defaultdict

from keyrun.local.evidence import tries_of
from keyrun.local.session import Session
from keyrun.model.ids import Key
from keyrun.plan.manifest import Manifest
from keyrun.store.blobs import BadBlob
from keyrun.toolchains.lock import Timings

MAX_TESTS_PINNED = 500
_LEAST_S = 0.05


def measured(session: Session, name: str) -> Timings | None:
    """From the latest run of each of its shards, or of the task before it had any."""
    store = session.store
    latest = store.history.latest(session.checkout)
    count = _shard_count(session, latest[f"{name}#1"].key) if f"{name}#1" in latest else 0
    names = [f"{name}#{number + 1}" for number in range(count)] or [name]
    total, units = 0.0, defaultdict[str, float](float)
    for shard in names:
        execution = store.results.latest_verdict(latest[shard].key) if shard in latest else None
        tries = tries_of(session, execution)
        if execution is None or not tries or not (tries[-1].passed or tries[-1].only_tests_failed):
            return None
        if count and _shard_count(session, execution.key) != count:  # left from another split
            return None
        total += execution.duration_s / execution.attempts
        for test in tries[-1].tests:
            if test.duration_s and (unit := _unit(test.test_id)):
                units[unit] += test.duration_s
    slowest = sorted(units, key=lambda unit: -units[unit])[:MAX_TESTS_PINNED]
    return Timings(
        round(total, 1), {unit: round(units[unit], 2) for unit in sorted(slowest) if units[unit] >= _LEAST_S}
    )


def _shard_count(session: Session, key: Key) -> int:
    try:
        return int(dict(Manifest.decode(session.store.blobs.read(key)).recipe.env)["KEYRUN_SHARD_COUNT"])
    except BadBlob:
        return 0


def _unit(test_id: str) -> str | None:
    """What the rule library's runners deal out."""
    found = re.fullmatch(r"go://[^#]*#([^/\s]+)|pytest://([^#\t]*#[^:\[\t]+).*", test_id)
    return found and (found[1] or found[2])
