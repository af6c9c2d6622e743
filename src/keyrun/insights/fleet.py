"""The machines that serve one repository, put together from their heartbeats and their jobs' reports."""

from collections import defaultdict
from collections.abc import Iterator

from keyrun.db.protocol import Records
from keyrun.insights import health_records
from keyrun.insights.health import RunnerUse
from keyrun.insights.health_records import Heard, Reported
from keyrun.insights.records import Watched
from keyrun.insights.runner_names import host_of


class Fleet:
    def __init__(self, db: Records, repo: Watched, since: float) -> None:
        self._db, self._repo, self._since = db, repo, since
        allowed = (e for e in health_records.heard(db) if e.repositories is None or repo.name in e.repositories)
        latest = {(each.heartbeat.host, each.heartbeat.installation): each for each in allowed}.values()
        on_one_kernel = defaultdict[str, list[str]](list)
        for each in latest:
            on_one_kernel[each.heartbeat.boot].append(each.heartbeat.host)
        self._names = {host: min(hosts) for hosts in on_one_kernel.values() for host in hosts}
        self._hosts = health_records.hosts_of_runners(db, repo.source, since)
        self.heard = defaultdict[str, list[Heard]](list)
        """By machine, with only this repository's runners."""
        for each in latest:
            beat = each.heartbeat
            runners = tuple(filter(self._serves, beat.runners))
            if runners or not beat.runners or beat.host in self._hosts.values():
                self.heard[self.machine_of(beat.host)].append(each._replace(heartbeat=beat._replace(runners=runners)))
                self._hosts |= {runner.name: beat.host for runner in runners}

    def machine_of(self, host: str) -> str:
        return self._names.get(host, host)

    def machine_of_runner(self, runner: str) -> str | None:
        host = host_of(runner) or self._hosts.get(runner)
        return host and self.machine_of(host)

    def reports(self) -> Iterator[Reported]:
        """The oldest first."""
        return health_records.reported_since(self._db, self._repo.source, self._since)

    def _serves(self, runner: RunnerUse) -> bool:
        """An organization's runner names only the owner."""
        slug = self._repo.source.partition("/")[2]
        return runner.repo is None or runner.repo.lower() in (slug, slug.partition("/")[0])
