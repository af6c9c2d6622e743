"""Placement, as text for people."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence

from keyrun.cli.runner_text import missing, sections, wrapped
from keyrun.cli.text import labelled, table
from keyrun.insights.placement import wording
from keyrun.insights.placement.policy import CiPolicy
from keyrun.insights.placement.values import KnownRunner, Move, PlacementRequests, Placements, Preview, WholeRequest
from keyrun.model.units import format_span

_MOST_ROWS = 40
_HEADINGS = {"breaks": "Would fail", "moves": "Move", "may_move": "May move", "ends": "Run no more", "stays": "Stay"}


def placements(value: Placements) -> str:
    variables = [(each.name, each.value or "not set", each.set_by or "", f"{each.jobs:,}") for each in value.variables]
    jobs = [
        (
            _job(job.workflow, job.name),
            ", ".join(job.occasions),
            wording.targets(job.asks),
            ", ".join(job.variables),
            ", ".join(f"{place} ({count:,})" for place, count in job.ran_on[:3]),
        )
        for job in value.jobs
    ]
    heads = "job", "on", "asks for", "reads", f"ran on, in {value.days} days"
    return sections(
        [value.repo],
        table([("variable", "value", "set by", "jobs"), *variables]) if variables else [],
        _capped([heads, *jobs], 5 * _MOST_ROWS) if jobs else ["The default branch has no workflow."],
        _runners(value.runners) or ["No own runner is known."],
        missing(value.missing, False),
    )


def preview(value: Preview) -> str:
    return sections([f"{value.repo}, {value.change}", f"{value.summary}. Nothing has been changed."], *_foreseen(value))


def request(value: WholeRequest) -> str:
    facts = [("change", str(value.change)), ("jobs", value.summary)]
    facts += [(name, text) for name, text in (("reason", value.reason), ("reverts", value.reverts)) if text]
    events = ("requested", value.requested), ("approved", value.approved), ("run", value.ran)
    facts += [(name, f"{event.at} by {event.by}") for name, event in events if event]
    facts += [("expires", value.approval_expires_at or "")] if value.status in ("approved", "expired") else []
    facts += [("refused", f"{value.refusal.code}: {value.refusal.message}")] if value.refusal else []
    watched = [
        (job.outcome, _job(job.workflow, job.name), f"{job.run}", format_span(job.wait_s), job.runner or "")
        for job in value.watched
    ]
    return sections(
        [f"{value.id} for {value.repo}: {value.status}", *table(facts)],
        *_foreseen(value.preview) if value.status in ("requested", "approved", "expired") else (),
        table([("watched", "job", "run", "wait", "runner"), *watched]) if watched else [],
        _bullets("Alerts", (alert.message for alert in value.alerts)),
        [value.next_step, value.url],
    )


def requests(value: PlacementRequests) -> str:
    rows = [
        (each.id, each.status + ", alert" * each.is_alerting, each.repo, each.requested.at, str(each.change))
        for each in value.requests
    ]
    return "\n".join(
        table([("request", "status", "repository", "requested", "change"), *rows])
        if rows
        else ["No placement has been requested."]
    )


def policy(value: CiPolicy) -> str:
    paid = "refused for private repositories" if value.no_paid_minutes else "allowed"
    rows = [("paid minutes", paid), *labelled("except for", value.paid_exceptions)]
    rows += [*labelled("read-only", value.controlled or ["none"]), *labelled("standby", value.standby or ["none"])]
    return "\n".join(table(rows))


def _foreseen(value: Preview) -> Iterator[Iterable[str]]:
    for outcome, heading in _HEADINGS.items():
        if jobs := [job for job in value.jobs if job.outcome == outcome]:
            yield [heading, *_capped([("", *_move(job)) for job in jobs], _MOST_ROWS)]
    yield _runners(value.runners)
    yield table([*labelled("waits", wording.waits(value)), *labelled("cost", wording.cost(value))])
    yield _bullets("Warnings", (each.message for each in value.warnings))
    yield missing(value.missing, False)
    refusals = (f"{each.code}: {each.message}. {each.hint}" for each in value.refusals)
    yield _bullets("A request would be refused", refusals)


def _move(job: Move) -> tuple[str, ...]:
    return _job(job.workflow, job.name), ", ".join(job.occasions), wording.route(job), job.reason


def _job(workflow: str, name: str) -> str:
    return f"{posixpath.basename(workflow)}: {name}"


def _runners(runners: Sequence[KnownRunner]) -> list[str]:
    rows = [(each.name, each.status.replace("unlisted", "seen in jobs"), ", ".join(each.labels)) for each in runners]
    return _capped([("runner", "status", "labels"), *rows], _MOST_ROWS) if rows else []


def _capped(rows: Sequence[Sequence[str]], most: int) -> list[str]:
    return [*table(rows[:most]), *[f"and {len(rows) - most:,} more, which --json lists"] * (len(rows) > most)]


def _bullets(heading: str, texts: Iterable[str]) -> list[str]:
    lines = [line for text in texts for line in wrapped(text, "  - ")]
    return [heading, *lines] if lines else []
