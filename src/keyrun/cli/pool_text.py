"""The pools' values, as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from keyrun.admission.prices import dollars
from keyrun.ci.values import BudgetUse
from keyrun.cli.text import table
from keyrun.model.units import format_size, format_span
from keyrun.model.wording import counted
from keyrun.pools import values

if TYPE_CHECKING:
    from keyrun.pools.forecast import Forecast


def pools(found: values.Pools) -> str:
    rows = [
        (
            each.name, ", ".join(each.labels), counted(sum(host.state == "online" for host in each.hosts), "host"),
            f"{sum(lane.in_use for lane in each.lanes)} vCPUs in use",
            f"{sum(lane.waiting for lane in each.lanes)} waiting", f"{sum(lane.held for lane in each.lanes)} held",
        )
        for each in found.pools
    ]  # fmt: skip
    lines = table(rows) or ["No pools. `keyrun pool create NAME --repo REPO` makes one."]
    return "\n".join([*lines, *(line for each in found.pools for line in _troubles(each)), *_budgets(found.budgets)])


def pool(info: values.PoolInfo) -> str:
    settings = info.settings
    sizes = (f"{size.label()} ({size.described})" for size in settings.sizes)
    facts = {
        "repositories": ", ".join(f"{each.repo} ({each.system})" for each in info.sources) or "none",
        "labels": ", ".join(sizes),
        "jobs run in": "microVMs" if settings.isolation == "microvm" else "namespaces",
        "time limit": format_span(settings.timeout_s),
        "forks": "refused" if settings.is_trusted else "admitted",
        "jobs may reach": ", ".join(["their forge", *settings.allowed_hosts]),
        "also agents'": ", ".join(settings.agent_accounts + settings.agent_branches),
        "overcommit": f"{settings.overcommit:g}" * (settings.overcommit != 1),
        "overflow": f"to {settings.overflow} after {format_span(settings.overflow_after_s)}" * bool(settings.overflow),
    }
    lanes = [
        (
            lane.lane,
            *map(str, (lane.in_use, lane.floor, "none" if lane.cap is None else lane.cap, lane.waiting, lane.held)),
            _span(lane.wait_p95_s),
        )
        for lane in info.lanes
    ]
    hosts = [
        (
            host.name,
            host.state,
            f"{host.size.cpus} vCPUs, {format_size(host.size.memory)}",
            counted(host.runners, "runner"),
            host.problem or "",
        )
        for host in info.hosts
    ]
    parts = (
        [f"Pool {info.name}", *table((f"  {name}", text) for name, text in facts.items() if text)],
        table([("lane", "vCPUs", "floor", "cap", "waiting", "held", "wait p95"), *lanes]),
        table(hosts),
        _troubles(info),
    )
    return "\n\n".join("\n".join(part) for part in parts if part)


def jobs(found: values.PoolJobs) -> str:
    rows = [
        (each.job, _state(each), each.repo, each.name, each.lane, _span(each.wait_s), _span(each.run_s), each.why)
        for each in found.jobs
    ]
    more = [f"and {found.total - len(rows):,} more"] * (found.total > len(rows))
    return (
        "\n".join(table([("job", "status", "repository", "name", "lane", "waited", "ran", ""), *rows]) + more)
        if rows
        else "No jobs."
    )


def job(found: values.PoolJob) -> str:
    about = [f"{found.name}: {_state(found)}" + f"; {found.why}" * bool(found.why)]
    about.append(
        f"{found.repo}, {found.event} on {found.ref}; {found.label} in the {found.lane} lane; {dollars(found.usd)}"
    )
    phases = [(each.phase, _span(each.seconds), _span(each.median_s)) for each in found.phases]
    slower = [
        f"{each.phase} took {_span(each.extra_s)} more: {'; '.join(each.causes) or 'nothing recorded explains it'}"
        for each in found.slower
    ]
    cache, tests = list[str](), list[str]()
    if use := found.cache:
        cache = [f"Cache: {use.hits} restored, {use.misses} missed. It may write {use.may_write}."]
        cache += table(
            (f"  {r.key}", r.tier, format_size(r.bytes), _span(r.seconds), f"written by {r.written_by}")
            for r in use.restores[:10]
        )
    if ran := found.tests:
        tests = [f"Tests: {ran.passed} passed, {ran.failed} failed, {ran.flaky} flaky, {ran.skipped} skipped."]
        tests += [f"  {each.test_id}: {each.message}" for each in ran.failures] + ran.notes
    last = [f"The pool refused {each.host}." for each in found.connections if not each.is_allowed] + _budgets(
        found.budgets
    )
    last += [f"For a shell in its image: {found.box_command}"] * bool(found.box_command and found.verdict != "passed")
    parts = about, table([("phase", "took", "7-day median"), *phases]) + slower, cache, tests, last
    return "\n\n".join("\n".join(part) for part in parts if part)


def forecast(found: "Forecast") -> str:
    lanes = [
        (
            lane.lane,
            f"{lane.jobs:,}",
            *map(_span, (lane.wait_p50_s, lane.wait_p95_s, lane.fcfs_p95_s)),
            f"{lane.put_back:,}",
            f"{lane.never_started:,}",
            dollars(lane.usd),
        )
        for lane in found.lanes
    ]
    head = "lane", "jobs", "wait p50", "p95", "p95 without lanes", "put back", "never started", "cost"
    budgets = [
        (
            f"{each.kind} {each.name}",
            f"at most {dollars(each.most_usd)} of {dollars(each.cap_usd)}",
            f"per {each.period}",
        )
        for each in found.budgets
    ]
    return "\n".join(
        [
            f"{found.jobs:,} jobs on {counted(found.hosts, 'host')} with {found.vcpus:,} vCPUs",
            *table([head, *lanes]),
            *table(budgets),
        ]
    )


def _state(job: values.JobSummary) -> str:
    return job.verdict or job.status if job.status == "ended" else job.status


def _span(seconds: float | None) -> str:
    return "-" if seconds is None else format_span(seconds)


def _troubles(info: values.PoolInfo) -> list[str]:
    lines = [f"incident {each.incident} in {each.repo}: {each.message}" for each in info.incidents]
    return (
        lines
        + [f"{each.repo}: {each.error}" for each in info.sources if each.error]
        + [f"note: {note}" for note in info.notes]
    )


def _budgets(listed: Sequence[BudgetUse]) -> list[str]:
    return [
        f"budget of {b.kind} {b.name}: {dollars(b.left_usd or 0)} of {dollars(b.cap_usd or 0)} left, per {b.period}"
        for b in listed
    ]
