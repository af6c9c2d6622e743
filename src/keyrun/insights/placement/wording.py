"""A preview's parts in words, for the command line and the console alike."""

from collections.abc import Sequence

from keyrun.insights.placement.values import Move, Preview, Target
from keyrun.insights.values import Spread
from keyrun.model.units import format_span
from keyrun.model.wording import counted, money


def targets(asked: Sequence[Target]) -> str:
    return " or ".join(map(str, asked)) or "not known"


def route(job: Move) -> str:
    if job.outcome in ("moves", "breaks") or (job.outcome == "may_move" and job.before):
        return f"{targets(job.before)} → {targets(job.after)}"
    return targets(job.before)


def waits(preview: Preview) -> list[str]:
    now, there, queue, runners = preview.waits
    spreads = (
        (now, "for these jobs so far"),
        (there, "for the jobs that ran there"),
        (queue, f"if the same jobs had queued for the {counted(runners, 'runner')} now online"),
    )
    return [f"{text} {what}" for each, what in spreads if (text := _spread(each))] or ["not known"]


def cost(preview: Preview) -> list[str]:
    figures, days = preview.cost, counted(preview.days, "day")
    if not figures.jobs:
        return [f"not known, as no job that moves is known to have run in {days}"]
    return [
        f"{_difference(figures.change_usd)} in {days}, "
        f"as estimated from {counted(figures.jobs, 'job')} and {counted(figures.minutes, 'minute')}",
        f"GitHub: {_difference(figures.hosted_usd)}; "
        f"before included minutes, {money(figures.list_usd_before)} → {money(figures.list_usd_after)}",
        f"own machines' power and wear: {_difference(figures.own_usd)}",
    ]


def _spread(seconds: Spread) -> str:
    p50, p95 = seconds
    return "" if p50 is None or p95 is None else f"p50 {format_span(p50)}, p95 {format_span(p95)}"


def _difference(usd: float) -> str:
    return f"{money(abs(usd))} {'less' if usd < 0 else 'more'}" if usd else "no change"
