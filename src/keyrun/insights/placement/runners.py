"""The own runners that are known, and whose runners some labels ask for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from keyrun.forge.actions_values import Runner
from keyrun.insights.placement.history import History
from keyrun.insights.placement.values import KnownRunner, Side, Target
from keyrun.insights.places import Places
from keyrun.insights.prices import guessed_kind, is_rented
from keyrun.insights.runner_names import host_label, lasting_name
from keyrun.model.times import timestamp
from keyrun.workflows import runs_on

_ORDER = ("online", "busy", "unlisted", "offline")
_PROCESSORS = frozenset({"x64", "arm", "arm64"})


class OwnRunners:
    def __init__(self, listed: Sequence[Runner], places: Places, history: History) -> None:
        self._places = places
        self._hosted = {folded(each.labels) for each in history.series if each.place.side == "github"}
        last: defaultdict[str, float] = defaultdict(float)
        labels: defaultdict[str, set[str]] = defaultdict(set)
        machines = {}
        for series, times in history.series.items():
            if series.place.side == "own":
                name, machines[series.runner] = series.runner, series.place.name
                last[name] = max(last[name], *map(sum, zip(times.created, times.waits, times.runs, strict=True)))
                labels[name] |= folded([*series.labels, "self-hosted", series.place.system])
                labels[name] |= {host_label(history.hosts[name])} if name in history.hosts else set()
        known = []
        for runner in listed:
            labels.pop(name := lasting_name(runner.name), None)
            ended = timestamp(last[name]) if name in last else None
            known.append(KnownRunner(runner.name, runner.status, runner.labels, places.of_listed(runner).name, ended))
        for name, seen in labels.items():
            known.append(KnownRunner(name, "unlisted", tuple(sorted(seen)), machines[name], timestamp(last[name])))
        self.known = sorted(known, key=lambda runner: (_ORDER.index(runner.status), runner.name))
        self._targets: dict[runs_on.Runner, Target] = {}

    def target(self, asked: runs_on.Runner) -> Target:
        if asked not in self._targets:
            self._targets[asked] = Target(asked.labels, asked.group, self._side(asked.labels))
        return self._targets[asked]

    def matching(self, targets: Iterable[Target]) -> list[KnownRunner]:
        """GitHub does not list a runner's group, so only labels count."""
        wanted = {folded(target.labels) for target in targets}
        return [runner for runner in self.known if any(_takes(runner, labels) for labels in wanted)]

    def price_kind(self, target: Target) -> str | None:
        return self._places.kind_of(target.labels) or guessed_kind(target.labels)

    def _side(self, labels: tuple[str, ...]) -> Side:
        wanted = folded(labels)
        if self._places.kind_of(labels) and "self-hosted" not in wanted:
            return "github"
        if "self-hosted" in wanted or is_rented(labels) or any(label.startswith("keyrun-") for label in wanted):
            return "own"
        if wanted and wanted in self._hosted:
            return "github"
        return "own" if wanted and any(_takes(runner, wanted) for runner in self.known) else "unknown"


def folded(labels: Iterable[str]) -> frozenset[str]:
    """As GitHub compares them."""
    return frozenset(label.lower() for label in labels)


def _takes(runner: KnownRunner, wanted: frozenset[str]) -> bool:
    """Of one that is not listed, only the labels that its jobs asked for are known."""
    has = folded(runner.labels)
    return wanted <= (has | _PROCESSORS if runner.status == "unlisted" and not has & _PROCESSORS else has)
