"""A job's five phases against its usual ones, and what was recorded that explains a slow one. No I/O."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from keyrun.model.units import format_size, format_span
from keyrun.model.wording import counted
from keyrun.pools.messages import PHASES, Phase, Report
from keyrun.pools.rows import Event, Job
from keyrun.pools.values import PhaseTime, Slowdown

_NOTICEABLE_S, _NOTICEABLE = 5, 1.25


def phases_of(job: Job, now: float) -> dict[Phase, float]:
    """They add up to the whole. Until its host has reported, all of its run counts as steps."""
    end = job.ended_at or now
    granted, started = min(job.granted_at or end, end), job.started_at or end
    found: dict[Phase, float] = {"wait": granted - job.queued_at}
    if job.granted_at:
        found["start"] = started - granted
    if job.started_at:
        cache_s = min(end - started, job.report.cache_s) if job.report else 0
        upload_s = min(end - started - cache_s, job.report.upload_s) if job.report else 0
        found["steps"] = end - started - cache_s - upload_s
        if job.report:
            found["cache"], found["upload"] = cache_s, upload_s
    return {phase: round(max(0, seconds), 3) for phase, seconds in found.items()}


def compare(
    job: Job, events: Sequence[Event], usual: Sequence[Job], now: float
) -> tuple[list[PhaseTime], list[Slowdown]]:
    own, others = phases_of(job, now), [phases_of(each, now) for each in usual]
    times = [
        PhaseTime(phase, own.get(phase), _median([each[phase] for each in others if phase in each])) for phase in PHASES
    ]
    slower = [
        Slowdown(phase, round(seconds - median_s, 3), list(_causes(phase, job, events, usual, now)))
        for phase, seconds, median_s in times
        if seconds is not None and median_s is not None and _is_slow(seconds, median_s)
    ]
    return times, sorted(slower, key=lambda each: -each.extra_s)


def _causes(phase: Phase, job: Job, events: Sequence[Event], usual: Sequence[Job], now: float) -> Iterator[str]:
    own = [event for event in events if event.phase == phase]
    if phase == "wait":
        until, lasted = job.granted_at or job.ended_at or now, Counter[str]()
        own = [event for event in own if event.at <= until]
        for event, end in zip(own, [*(each.at for each in own[1:]), until], strict=False):
            lasted[event.text] += round(end - event.at)
        yield from (f"{text} ({format_span(seconds)})" for text, seconds in lasted.most_common())
        return
    yield from (event.text for event in own)
    if phase == "steps":
        for step in sorted(job.steps, key=lambda step: -step.seconds):
            median_s = _median([other.seconds for each in usual for other in each.steps if other.name == step.name])
            if median_s is not None and _is_slow(step.seconds, median_s):
                yield f'the step "{step.name}" took {format_span(step.seconds)}, and usually {format_span(median_s)}'
            elif median_s is None and step.seconds >= _NOTICEABLE_S and any(each.steps for each in usual):
                yield f'the step "{step.name}" is new, and took {format_span(step.seconds)}'
    if not (report := job.report):
        return
    for its_phase, measure, said in _MEASURES:
        median = _median([measure(each.report) for each in usual if each.report]) or 0
        if phase == its_phase and measure(report) > median * _NOTICEABLE:
            yield said(measure(report), round(median))
    if phase == "steps":
        yield from (f"the pool refused {each.host}" for each in report.connections if not each.is_allowed)


def _from_afar(report: Report) -> int:
    return sum(each.bytes for each in report.restores if each.tier not in ("job", "node"))


_MEASURES: tuple[tuple[Phase, Callable[[Report], int], Callable[[int, int], str]], ...] = (
    (
        "steps",
        lambda r: r.misses,
        lambda own, usual: f"it had {counted(own, 'cache miss', 'cache misses')}, and usually {usual}",
    ),
    (
        "cache",
        lambda r: r.restored_bytes,
        lambda own, usual: f"it restored {format_size(own)}, and usually {format_size(usual)}",
    ),
    (
        "cache",
        _from_afar,
        lambda own, usual: f"{format_size(own)} were not on its host, and usually {format_size(usual)}",
    ),
    (
        "upload",
        lambda r: r.saved_bytes,
        lambda own, usual: f"it saved {format_size(own)}, and usually {format_size(usual)}",
    ),
)


def _is_slow(seconds: float, median_s: float) -> bool:
    return seconds >= max(median_s + _NOTICEABLE_S, median_s * _NOTICEABLE)


def _median(values: Sequence[float]) -> float | None:
    return round(statistics.median(values), 3) if values else None
