"""Planning, lists and pages, before and after a site's records in PostgreSQL get ten times their history."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

from benchmarks.engine import expect, row
from benchmarks.stage import NAME, Stage, seconds, source, until

TIMES, ROUNDS, WARMING = 10, 31, 3
_RESTING_S = 30
_CONTROL = "`/workers`"
"""It lists no history. A virtual machine's speed drifts by a third within minutes, which is most of what is allowed."""
_UNDER_WAY = "SELECT 1 FROM wakes WHERE kind IN ('change', 'run', 'report', 'recheck', 'verify', 'judged')"
_DAY_S = 24 * 3600
_OWN = "{0} || '-' || copy"
_DIGEST = "substr(encode(sha256(convert_to({0} || copy, 'UTF8')), 'hex'), 1, length({0}))"
_EARLIER = f"{{0}} - copy * {_DAY_S}"
_LOWER = "{0} - copy * 1000000"
_REF = "CASE WHEN {0} LIKE '%main' THEN {0} ELSE {0} || '-' || copy END"
_COLUMNS = {
    **dict.fromkeys(("id", "change", "job", "execution", "run"), _OWN),
    **dict.fromkeys(("key", "commit_id", "digest"), _DIGEST),
    **dict.fromkeys(("created_at", "started_at", "recorded_at", "granted_at", "planned_at", "at"), _EARLIER),
    **dict.fromkeys(("ref", "branch", "checkout"), _REF),
    "number": _LOWER,
    "run_tasks.run": _LOWER,
    "day": "{0} - copy",
    "is_current": "0",
}
"""How a column differs in each copy. The copies are older than what they are made from, a day apart."""
_TABLES = ("changes", "runs", "run_tasks", "jobs", "leases", "executions", "results", "blobs", "reports", "pushes")
_TABLES += ("notices", "cluster_members", "latest_tasks", "spending", "audit_log", "run_totals")


def multiply(stage: Stage) -> None:
    for table in _TABLES:
        query = "SELECT column_name FROM information_schema.columns WHERE table_schema = 'public' AND table_name = ?"
        names = [name for (name,) in stage.rows(query, table)]
        values = [_COLUMNS.get(f"{table}.{name}", _COLUMNS.get(name, "{0}")).format(name) for name in names]
        stage.rows(
            f"""INSERT INTO {table} ({", ".join(names)}) SELECT {", ".join(values)}
                FROM generate_series({TIMES - 1}, 1, -1) copy, {table} ON CONFLICT DO NOTHING"""
        )


def _probes(stage: Stage) -> dict[str, Callable[[], float]]:
    site = stage.site
    run = stage.run_of_main()

    def asked(path: str) -> float:
        began = time.perf_counter()
        site.http.get(site.url + path, headers={"Authorization": f"Bearer {site.owner}"}).raise_for_status()
        return time.perf_counter() - began

    def planned() -> float:
        branch = f"probe-{time.time_ns()}"
        commit, landed = stage.push(branch, {source(999, branch): "// New\n"})
        stage.run_of(commit, lambda run: run["counts"])
        took = time.time() - landed
        expect(stage.posted(commit, "keyrun/pr (push)"), "success")
        stage.git("update-ref", "-d", f"refs/heads/{branch}")
        return took

    def verified() -> float:
        commit, landed = stage.push("main", {"README.md": f"{time.time()}\n"})
        stage.until_verified(commit)
        return time.time() - landed

    lists = ["runs?", "runs?pull_request=7&", "runs?author=alice&", "runs?status=FAILED&", "runs?branch=main&"]
    lists += ["tests?", "hit-rate?", "verified?", "clusters?", "notices?"]
    pages = ["/", *(f"/{page}?repo={NAME}" for page in ("repo", "runs", "tests", "hit-rate", "verified"))]
    pages += ["/queue", "/workers", "/budgets", "/metrics"]
    paths = [*(f"/api/v1/{each}repo={NAME}" for each in lists), *pages, f"/runs/{run}"]
    paths += [f"/runs/{run}/task?task=test:p0999"]
    found = {"Plan ready after a push": planned, "Push to `main@verified`, all hits": verified}
    return found | {f"`{path.replace(run, 'ID')}`": partial(asked, path) for path in paths}


def _timed(stage: Stage) -> dict[str, float]:
    """The probes take turns, each on a site at rest, so that none pays for the load or for another's leftovers."""
    _come_to_rest(stage)
    stage.rows("VACUUM ANALYZE")
    stage.rows("CHECKPOINT")
    os.sync()
    time.sleep(_RESTING_S)
    probes = _probes(stage)
    times = {label: [] for label in probes}
    for _ in range(WARMING + ROUNDS):
        for label, probe in probes.items():
            _come_to_rest(stage)
            times[label].append(probe())
    return {label: statistics.median(each[WARMING:]) for label, each in times.items()}


def _come_to_rest(stage: Stage) -> None:
    until(lambda: not stage.rows(_UNDER_WAY), 0.05)


def measure(stage: Stage) -> None:
    def size() -> str:
        query = "SELECT (SELECT count(*) FROM runs), pg_database_size(current_database()) / 1048576"
        return "{:,} runs, {:,} MiB".format(*stage.rows(query)[0])

    small, before = size(), _timed(stage)
    multiply(stage)
    after = _timed(stage)
    print()
    row("", small, size(), "Ratio", f"Over that of {_CONTROL}")
    row(*["---"] * 5)
    drift = after[_CONTROL] / before[_CONTROL]
    for label in before:
        ratio = after[label] / before[label]
        row(label, seconds(before[label]), seconds(after[label]), f"{ratio:.2f}", f"{ratio / drift:.2f}")
