"""Insights, as text for people."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from keyrun.cli.text import labelled, table
from keyrun.insights.settings import ShownSettings
from keyrun.insights.values import (
    Advice,
    ChangeVerdict,
    Costs,
    FailureCounts,
    Gap,
    JobVerdict,
    MachineState,
    Overview,
    PlaceCost,
    Report,
    Rerun,
    Spread,
)
from keyrun.model.units import format_size, format_span
from keyrun.model.wording import counted, memory_of, money

FAILURES = 10
_RUNNERS = 30
_WIDTH = 110


def overview(value: Overview) -> str:
    is_many = len(value.repos) > 1
    queued = sum(job.status != "in_progress" for job in value.unfinished)
    facts = [
        ("jobs", f"{value.job_count:,} ended, {len(value.unfinished) - queued:,} running, {queued:,} waiting"),
        ("wait", _spread(value.wait_s)),
        ("run", _spread(value.run_s)),
        ("failures", _failures(value.failures) or "none"),
    ]
    runners = [
        (
            r.name,
            "seen in jobs" if r.status == "unknown" else r.status,
            f"{r.jobs:,}",
            "" if r.busy_share is None else f"{r.busy_share:.0%}",
            ", ".join(r.labels),
        )
        for r in value.runners[:_RUNNERS]
    ]
    more = [f"and {len(value.runners) - _RUNNERS:,} more"] * (len(value.runners) > _RUNNERS)
    failed = [
        (job.verdict + "?" * (not job.is_certain), *[job.repo] * is_many, f"run {job.run}", job.name, job.reason)
        for job in value.jobs
    ]
    return sections(
        [_heading(value), *table(facts)],
        [*table([("runner", "status", "jobs", "busy", "labels"), *runners]), *more]
        if runners
        else ["No own runner is known."],
        _machines(value.machines),
        ["Latest failures" + ("; ? is weak evidence" if value.failures.uncertain else ""), *_indented(failed)]
        if failed
        else [],
        _advice(value.advice, is_many),
        missing(value.missing, is_many),
    )


def costs(value: Costs) -> str:
    is_many = len(value.repos) > 1
    heads = (
        "place",
        "jobs",
        "minutes",
        "billed",
        "wait p50",
        "p95",
        "code",
        "machine",
        "list",
        "estimated",
        "on GitHub",
    )
    rows = [(*[place.repo] * is_many, *_place(place)) for place in value.places]
    notes = [
        f"{each.account} used {each.used_minutes:,} Linux minutes; its {each.plan} plan includes {each.minutes:,}."
        for each in value.included
        if each.used_minutes
    ]
    notes += [
        f"{place.place} took {place.kwh:,.1f} kWh{f' for {place.repo}' * is_many}, and cost an estimated "
        f"{money(place.own_cost, value.currency)}."
        for place in value.places
        if place.own_cost is not None and place.kwh is not None
    ]
    if reruns := sum(place.rerun_minutes for place in value.places):
        notes.append(f"Re-runs took {reruns:,.0f} of the minutes.")
    hint = " `keyrun runner settings --help` says how." * value.uses_examples
    return sections(
        [_heading(value), *(table([(*["repository"] * is_many, *heads), *rows]) if rows else ["No job ran."])],
        [f"Estimated in all: {money(value.estimated_usd)}.", *notes, *wrapped(value.estimate + hint)],
        _advice(value.advice, is_many),
        missing(value.missing, is_many),
    )


def verdict(value: ChangeVerdict) -> str:
    subject = f"{value.repo}#{value.pull_request}" if value.pull_request else value.repo
    flakes = [job for job in value.earlier if job.verdict == "flaky" and job.cause != "reports_others"]
    failed = [job for job in value.jobs if job.verdict not in ("passed", "canceled")]
    brief = [
        (job.verdict + "?" * (not job.is_certain), job.name, job.reason)
        for job in (*value.jobs, *flakes)
        if job.verdict in ("canceled", "flaky")
    ]
    brief += [(job.status.replace("_", " "), job.name, f"since {job.since}") for job in value.unfinished]
    return sections(
        [f"{subject} at {value.commit[:12]}", value.summary],
        *map(_job, failed),
        table(brief),
        missing(value.missing, False),
        [value.instruction],
    )


def rerun(value: Rerun) -> str:
    rows = [(run.outcome.replace("_", " "), f"run {run.run}", ", ".join(run.jobs), run.message) for run in value.runs]
    return "\n".join(table(rows)) or "No job has the verdict machine or never_ran, so nothing was run again."


def settings(value: ShownSettings) -> str:
    own, currency = value.settings, value.settings.currency
    rows = [("plan", ", ".join([own.plan, *(f"{name}: {plan}" for name, plan in own.account_plans.items())]))]
    rows += [("currency", f"{currency}, worth ${own.usd_rate:g}")] if currency != "USD" else []
    rows += [
        ("power", f"{own.kwh_price:g} {currency} a kWh"),
        ("slowdown", f"{own.hosted_slowdown:g} on GitHub's 2 cores"),
    ]
    rows += [("label", f"{label} is {kind}") for label, kind in own.labels.items()]
    machines = [
        (
            name,
            runners,
            f"{p.idle_watts:g} W" if p.is_always_on else "off",
            f"{p.loaded_watts:g} W",
            f"{p.wear_per_hour:g} {currency}",
        )
        for name, runners in (
            *((each.name, ", ".join(each.runners) or each.name) for each in own.machines),
            ("any other", ""),
        )
        for p in [own.power_of(name if runners else "")]
    ]
    prices = ", ".join(f"{each.kind}={each.usd_per_minute:g}{' (yours)' * each.is_edited}" for each in value.prices)
    return sections(
        [] if value.is_saved else ["These are examples, until you change one."],
        table(rows),
        table([("machine", "runners", "idle", "loaded", "wear an hour"), *machines]),
        wrapped(f"Dollars a minute, as read on {value.prices_read_on}: {prices}"),
    )


def _machines(machines: Sequence[MachineState]) -> Iterator[str]:
    heads = "machine", "status", "memory", "swap", "load", "disk free", "jobs", "peak", "kills"
    rows: list[tuple[str, ...]] = [heads]
    for each in machines[:_RUNNERS]:
        now: tuple[str, ...] = ("",) * 4
        if use := each.use:
            memory = memory_of(use.memory_total - use.memory_available, use.memory_total)
            now = memory, format_size(use.swap_used), f"{use.load:.1f} on {use.cores}", format_size(use.disk_free)
        state = {"unknown": "no heartbeat", "silent": f"silent since {each.seen_at}"}.get(each.status, each.status)
        jobs = f"{each.reported_jobs:,}", memory_of(each.peak_memory, None), f"{each.killed_jobs:,}"
        rows.append((each.name, state, *now, *jobs))
        for runner in each.runners:
            kills = "" if runner.oom_kills is None else f"{runner.oom_kills:,}"
            rows.append((f"  {runner.name}", "", memory_of(runner.memory_used, runner.memory_cap), *[""] * 5, kills))
    yield from table(rows) if machines else ()
    yield from [f"and {len(machines) - _RUNNERS:,} more"] * (len(machines) > _RUNNERS)


def _job(job: JobVerdict) -> list[str]:
    rows = [("because", job.reason), *labelled("evidence", job.evidence)]
    if first := job.first_error:
        rows.append(("error", f"{''.join(f'{part}:' for part in first[:2] if part)} {first.message}".lstrip()))
    rows += [*labelled("tests", job.failing_tests), *labelled("runner", filter(None, [job.runner])), ("page", job.url)]
    lines = [f"{job.name}: {job.verdict}" + ", on weak evidence" * (not job.is_certain), *_indented(rows)]
    if job.excerpt:
        lines.append(f"  log, lines {job.excerpt.log_range}")
        lines += [f"  | {line}".rstrip() for line in job.excerpt.text.split("\n")]
    return lines


def _place(place: PlaceCost) -> tuple[str, ...]:
    counts = place.jobs, round(place.minutes), place.billed_minutes
    waits = ("" if each is None else format_span(each) for each in place.wait_s)
    amounts = (
        "" if usd is None else money(usd)
        for usd in (place.list_usd if place.billed_minutes else None, place.estimated_usd, place.on_github_usd)
    )
    return place.place, *(f"{count:,}" for count in counts), *waits, *map(str, place.failures[:2]), *amounts


def _heading(value: Report) -> str:
    subject = value.repos[0].repo if len(value.repos) == 1 else counted(len(value.repos), "repository", "repositories")
    oldest = min((repo.synced_at for repo in value.repos if repo.synced_at), default=None)
    return f"{subject}, the last {counted(value.days, 'day')}" + (f", as of {oldest}" if oldest else "")


def _spread(value: Spread) -> str:
    return (
        "" if value.p50 is None or value.p95 is None else f"p50 {format_span(value.p50)}, p95 {format_span(value.p95)}"
    )


def _failures(value: FailureCounts) -> str:
    said = [
        f"{count:,} {name.replace('_', ' ')}" for name, count in zip(value._fields[:-1], value, strict=False) if count
    ]
    return ", ".join(said) + (f" ({value.uncertain:,} on weak evidence)" if value.uncertain else "")


def _advice(advice: Sequence[Advice], is_many: bool) -> Iterator[str]:
    yield from ["Advice"] * bool(advice)
    for each in advice:
        place = " ".join(
            filter(None, [each.repo * is_many, each.path and each.path + (f":{each.line}" if each.line else "")])
        )
        yield from wrapped(f"{place}: {each.message}" if place else each.message, "  - ")


def missing(gaps: Sequence[Gap], is_many: bool) -> Iterator[str]:
    yield from ["Missing"] * bool(gaps)
    for gap in gaps:
        yield from wrapped(f"{gap.repo}: {gap.message}" if is_many and gap.repo else gap.message, "  - ")


def wrapped(text: str, mark: str = "") -> list[str]:
    indents = {"initial_indent": mark, "subsequent_indent": " " * len(mark)}
    return textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _indented(rows: Iterable[Sequence[str]]) -> list[str]:
    return table(("", *row) for row in rows)


def sections(*sections: Iterable[str]) -> str:
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in sections)))
