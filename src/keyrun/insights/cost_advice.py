"""Advice on where jobs run, and on what that costs."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from keyrun.insights.definitions import is_job
from keyrun.insights.queue_advice import ENOUGH_JOBS
from keyrun.insights.tallies import spread
from keyrun.insights.usage import TINY_S, AtPlace, Bill, Usage
from keyrun.insights.values import Advice, Numbers
from keyrun.model.errors import Location
from keyrun.model.units import format_span
from keyrun.model.wording import counted
from keyrun.workflows import situations
from keyrun.workflows.placement import Placement

IDLE_BELOW = 0.25
PUBLIC_WAIT_S = 60
MANY_TINY = 20
TINY_SHARE = 0.1
MOST_PINNED = 10


def cost_advice(usage: Usage, paid_share: float, busy_shares: Mapping[str, float]) -> list[Advice]:
    adviser = _Adviser(usage, paid_share)
    return [
        *adviser.exposed(),
        *adviser.idle(busy_shares),
        *adviser.queueing(),
        *adviser.unset(),
        *adviser.tiny(),
        *adviser.pinned(),
    ]


class _Adviser:
    def __init__(self, usage: Usage, paid_share: float) -> None:
        self._usage, self._paid_share, self._window = usage, paid_share, usage.window
        self._repo, self._facts = usage.window.name, usage.window.facts
        self._own = [at for at in usage.places.values() if at.place.side == "own"]

    def idle(self, busy_shares: Mapping[str, float]) -> Iterator[Advice]:
        for system, bill in sorted(self._usage.by_system.items()):
            able = [at for at in self._own if at.place.system == system and not self._is_away(at)]
            idlest = min((at.place.name for at in able), key=busy_shares.__getitem__, default=None)
            if (
                idlest
                and busy_shares[idlest] < IDLE_BELOW
                and (usd := bill.usd(self._paid_share)) >= 0.01
                and self._usage.is_private
            ):
                message = (
                    f"An estimated ${usd:,.2f} went to {bill.minutes:,} minutes on GitHub's {system} runners, while "
                    f"{idlest} was busy {busy_shares[idlest]:.0%} of the time. Move jobs to it."
                )
                numbers: Numbers = {"machine": idlest, "busy_share": round(busy_shares[idlest], 4), "system": system}
                yield Advice("idle_own_runner", message, numbers | self._numbers(bill), self._repo)

    def queueing(self) -> Iterator[Advice]:
        for at in () if self._usage.is_private else self._own:
            p50, p95 = (each or 0 for each in spread(at.tally.waits))
            if at.tally.jobs >= ENOUGH_JOBS and p95 > PUBLIC_WAIT_S:
                message = (
                    f"This public repository queues for {at.place.name}: p95 of the wait is {format_span(p95)} over "
                    f"{counted(at.tally.jobs, 'job')}. GitHub's standard runners are free for it, and have 4 cores."
                )
                numbers: Numbers = {
                    "machine": at.place.name,
                    "jobs": at.tally.jobs,
                    "wait_p50_s": p50,
                    "wait_p95_s": p95,
                }
                yield Advice("public_queueing", message, numbers, self._repo)

    def exposed(self) -> Iterator[Advice]:
        """A fork's workflow can name any label, whatever the repository's own workflows say."""
        lasting = [at for at in self._own if not at.place.is_fleeting or at.fork_jobs]
        forks, policy = sum(at.fork_jobs for at in lasting), self._facts.fork_approval or "unknown"
        is_gated = policy == "all_external_contributors"
        if self._usage.is_private or not lasting or (is_gated and not forks):
            return
        names = ", ".join(sorted(at.place.name for at in lasting)[:5]) + (" and more" if len(lasting) > 5 else "")
        step = "Read each before you approve it" if is_gated else "Require approval for all outside contributors"
        message = (
            f"This repository is public, so a fork's pull request can run code on {names}; "
            f"{counted(forks, 'job')} of forks did. {step}, or move to GitHub's runners, which are free for it."
        )
        numbers: Numbers = {"machines": len(lasting), "fork_jobs": forks, "approval_policy": policy}
        yield Advice("exposed_to_forks", message, numbers, self._repo)

    def unset(self) -> Iterator[Advice]:
        known = self._facts.variables
        for name, places in sorted(self._readers.items()):
            if known is not None and not known.get(name):
                first, jobs = min(places), self._bill_at(places)
                there = (runner for each in self._placements if each.at in places for runner in each.runners)
                labels = sorted({", ".join(runner.labels) or runner.group or "no runner at all" for runner in there})
                message = (
                    f"The variable {name}, which `runs-on` reads in {counted(len(places), 'place')}, is not set, "
                    f"so those jobs ask for {' or '.join(labels[:3]) or 'their fallback'}. GitHub's runners took "
                    f"{jobs.jobs:,} of them, for an estimated ${jobs.usd(self._paid_share):,.2f}."
                )
                numbers: Numbers = {"variable": name, "lines": len(places)}
                yield Advice("unset_runner_variable", message, numbers | self._numbers(jobs), self._repo, *first)

    def pinned(self) -> Iterator[Advice]:
        """Only where there is somewhere else to go."""
        free_to_move = {at for places in self._readers.values() for at in places}
        found = []
        for _, job in self._window.definitions.jobs() if self._own or self._readers else ():
            node = job.node["runs-on"]
            asked = [each.runners for each in self._placements if each.at == node.at]
            labels = {runner.labels for runners in asked for runner in runners}
            labels = labels if asked else {tuple(str(each.content) for each in node.strings())}
            if (
                not job.uses
                and node.at not in free_to_move
                and labels
                and all(asked)
                and all(map(self._window.places.kind_of, labels))
            ):
                found.append((self._bill_at({node.at}), job.id, node, sorted(each[0] for each in labels)))
        found.sort(key=lambda each: (-each[0].list_usd, -each[0].minutes))
        for bill, name, node, named in (each for each in found[:MOST_PINNED] if each[0].jobs):
            why = f"Its comment says: {node.remark[:300]}" if node.remark else "No comment beside `runs-on` says why."
            message = (
                f'"{name}" is pinned to GitHub\'s {", ".join(named)}: {counted(bill.jobs, "job")}, '
                f"{bill.minutes:,} minutes, an estimated ${bill.usd(self._paid_share):,.2f}. {why}"
            )
            numbers: Numbers = {"job": name, "reason": node.remark[:300]}
            yield Advice("pinned_to_github", message, numbers | self._numbers(bill), self._repo, *node.at)

    def tiny(self) -> Iterator[Advice]:
        tiny = self._usage.tiny
        if tiny.jobs >= MANY_TINY and tiny.minutes >= TINY_SHARE * self._usage.bill.minutes:
            ((path, name), _), *_ = self._usage.tiny_by_job.most_common(1)
            message = (
                f"{tiny.jobs:,} jobs of up to {TINY_S} seconds took {tiny.seconds / 60:,.0f} minutes and were billed "
                f"{tiny.minutes:,}, an estimated ${tiny.list_usd:,.2f} before included minutes. "
                f'Most often it is "{name}". Join them into one job, or run them on ubuntu-slim.'
            )
            numbers: Numbers = {"job": name, "minutes": round(tiny.seconds / 60, 1)}
            yield Advice("tiny_jobs", message, numbers | self._numbers(tiny), self._repo, path)

    @cached_property
    def _placements(self) -> list[Placement]:
        definitions = self._window.definitions
        occasions = [
            make(definitions.repository) for make in (situations.main, situations.pull_request, situations.dependabot)
        ]
        placed = (definitions.placements(w, each) for w in definitions.workflows.by_path.values() for each in occasions)
        return [each for listed in placed for each in listed if each.runs is not False]

    @cached_property
    def _readers(self) -> dict[str, set[Location]]:
        """Each variable that a `runs-on` reads, with where."""
        found: dict[str, set[Location]] = {}
        nodes = (job.node["runs-on"] for _, job in self._window.definitions.jobs())
        direct = ((key.upper(), node.at) for node in nodes for context, key in node.references() if context == "vars")
        for name, at in (*direct, *((name, each.at) for each in self._placements for name in each.variables)):
            found.setdefault(name, set()).add(at)
        return {name: places for name, places in found.items() if name != "*"}

    def _bill_at(self, places: set[Location]) -> Bill:
        total = Bill()
        jobs = [is_job(w, job) for w, job in self._window.definitions.jobs() if job.node["runs-on"].at in places]
        for key, bill in self._usage.by_job.items():
            if any(matches(*key) for matches in jobs):
                total.add(bill)
        return total

    def _is_away(self, at: AtPlace) -> bool:
        listed = [r for r in self._facts.runners or () if self._window.places.of_listed(r).name == at.place.name]
        return at.place.is_fleeting or (bool(listed) and all(runner.status == "offline" for runner in listed))

    def _numbers(self, bill: Bill) -> Numbers:
        money = {"list_usd": round(bill.list_usd, 4), "estimated_usd": round(bill.usd(self._paid_share), 4)}
        return {"jobs": bill.jobs, "billed_minutes": bill.minutes, **money}
