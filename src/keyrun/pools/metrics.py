"""What /metrics says of the pools."""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from keyrun.ci.hub import Hub
from keyrun.ci.metrics import families


class PoolRecords:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def collect(self) -> Iterator[Metric]:
        ask, now = self._hub.db.execute, time.time()
        jobs = """SELECT pool, lane, CASE WHEN hold = '' THEN state ELSE 'held' END, count(*) FROM pool_jobs
                  WHERE state IN ('queued', 'starting', 'running') GROUP BY 1, 2, 3"""
        oldest = (
            "SELECT pool, lane, ? - min(queued_at) FROM pool_jobs WHERE state = 'queued' AND hold = '' GROUP BY 1, 2"
        )
        hosts = "SELECT name, (SELECT count(*) FROM pool_hosts WHERE pool = pools.name AND seen_at > ?) FROM pools"
        incidents = (
            "SELECT name, (SELECT count(*) FROM pool_incidents WHERE pool = name AND resolved_at IS NULL) FROM pools"
        )
        gauges = {
            ("pool_jobs", "Jobs that have not ended.", "pool lane status"): ask(jobs),
            ("pool_oldest_wait_seconds", "The longest wait of a job that is not held.", "pool lane"): ask(
                oldest, (now,)
            ),
            ("pool_hosts", "Hosts that are in touch.", "pool"): ask(hosts, (now - self._hub.config.lease,)),
            ("pool_incidents", "Open incidents.", "pool"): ask(incidents),
        }
        return families(GaugeMetricFamily, gauges)
