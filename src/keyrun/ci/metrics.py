"""What /metrics says of the records. Every server of one database gives the same."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from keyrun.admission.prices import usd
from keyrun.ci import run_totals
from keyrun.ci.hub import Hub
from keyrun.ci.placement_rows import alerting
from keyrun.ci.rows import REPOS
from keyrun.ci.workers import fleet


class Records:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def collect(self) -> Iterator[Metric]:
        db, now = self._hub.db, fleet(self._hub)
        repos = REPOS.select(db, "is_active = 1")
        spent = db.execute("SELECT name, sum(amount) FROM spending WHERE kind = 'project' GROUP BY name")
        states = Counter((worker.tier, worker.state) for worker in now.workers)
        oldest = db.value("SELECT min(created_at) FROM jobs WHERE state != 'done' AND state = 'queued'")
        alerts = Counter(row.repository for row in alerting(db) for _ in row.alerts)
        gauges: dict[tuple[str, str, str], Iterable[Any]] = {
            ("runs", "Runs, by status.", "repo status"): run_totals.by_status(db),
            ("lane_vcpus", "vCPUs in use.", "lane"): [(lane.lane, lane.in_use) for lane in now.lanes],
            ("lane_waiting_tasks", "Tasks that wait.", "lane"): [(lane.lane, lane.waiting) for lane in now.lanes],
            ("oldest_wait_seconds", "The longest that a task has been waiting.", ""): [
                (time.time() - oldest if oldest else 0,)
            ],
            ("workers", "Workers seen in the last week.", "tier state"): [(*key, n) for key, n in states.items()],
            ("spent_usd", "Metered so far, with running tasks' estimates.", "repo"): [
                (r, usd(int(n))) for r, n in spent
            ],
            ("source_failing", "Whether the last fetch or poll failed.", "repo"): [
                (r.name, bool(r.error)) for r in repos
            ],
            ("placement_alerts", "Jobs that landed elsewhere or waited too long after a placement.", "repo"): [
                (r.name, alerts[r.name]) for r in repos if r.forge == "github"
            ],
            ("verified_stopped", "Verified branches that have stopped, or cannot be pushed.", "repo"): db.execute(
                "SELECT repository, count(coalesce(stopped, error)) FROM verified_branches GROUP BY repository"
            ),
            ("breakages", "Tasks that fail on a protected branch.", "repo"): db.execute(
                "SELECT repository, count(*) FROM breakages WHERE closed_at IS NULL AND blocks = 1 GROUP BY repository"
            ),
            ("failing_chores", "Background work that is being retried.", "kind"): db.execute(
                "SELECT kind, count(*) FROM wakes WHERE failures > 0 GROUP BY kind"
            ),
        }
        counters = {
            ("hits_rerun", "Stored passes that an audit ran again.", "repo"): [(r.name, r.hits_rerun) for r in repos],
            ("wrong_hits", "Those of them that were wrong.", "repo"): [(r.name, r.wrong_hits) for r in repos],
        }
        yield from families(GaugeMetricFamily, gauges)
        yield from families(CounterMetricFamily, counters)


def families(
    family: type[GaugeMetricFamily | CounterMetricFamily], listed: Mapping[tuple[str, str, str], Iterable[Any]]
) -> Iterator[Metric]:
    """Each has a name, a meaning and labels, and its rows end in a number."""
    for (name, meaning, labels), rows in listed.items():
        metric = family(f"keyrun_{name}", meaning, labels=labels.split())
        for *values, number in rows:
            metric.add_metric(values, float(number))
        yield metric
