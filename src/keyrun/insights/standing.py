"""Which of the attempts and runs on one commit count now."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyrun.forge.actions_values import Job, Run
from keyrun.insights.definitions import Definitions, Skip
from keyrun.insights.judging import Judged


class RunState(NamedTuple):
    run: Run
    latest: list[Judged]
    earlier: list[Judged]
    unfinished: list[Job]
    skipped: set[str]
    is_replaced: bool = False
    """Only the jobs that are listed count, and not its own conclusion."""


def state_of(run: Run, judged: list[Judged], jobs: list[Job]) -> RunState:
    attempts: defaultdict[str, int] = defaultdict(int)
    for job in jobs:
        attempts[job.name] = max(attempts[job.name], job.attempt)

    def is_latest(job: Job) -> bool:
        if job.last_attempt >= run.attempt:
            return True
        # Either it is being repeated, or the matrix has changed, or GitHub has listed no copy of it.
        is_moot = run.conclusion in (None, "success") and not job.has_passed
        return job.attempt == attempts[job.name] and not is_moot

    earlier = [each for each in judged if not is_latest(each.job) and not each.job.has_passed]
    unfinished = [job for job in jobs if job.conclusion is None]
    skipped = {job.name for job in jobs if job.conclusion == "skipped" and is_latest(job)}
    return RunState(run, [each for each in judged if is_latest(each.job)], earlier, unfinished, skipped)


def standing(states: list[RunState], definitions: Definitions) -> list[RunState]:
    """A label or a review starts a workflow again on the same commit. That replaces only what it does again."""
    lines = defaultdict(list)
    for state in reversed(states):
        is_empty = state.run.conclusion == "skipped" and not state.skipped
        if not is_empty and not (_was_only_stopped(state) and _is_spare(state, states)):
            lines[state.run.workflow, state.run.event].append(state)
    return [each for newest, *older in lines.values() for each in (newest, *_left_over(newest, older, definitions))]


def _was_only_stopped(state: RunState) -> bool:
    verdicts = {each.judgement.verdict for each in state.latest}
    return state.run.conclusion == "cancelled" and verdicts <= {"canceled", "passed"}


def _is_spare(stopped: RunState, states: list[RunState]) -> bool:
    """Whether another run has done all that it was to do. A merge queue stops runs for its own reasons."""
    run, wanted = stopped.run, [each.job.name for each in stopped.latest if not each.job.has_passed]
    is_superseded = any(each.judgement.cause == "superseded" for each in stopped.latest)
    for other in states:
        is_comparable = other.run.event == run.event or run.event == "push" or is_superseded
        if other.run.workflow == run.workflow and other.run.conclusion in ("success", "failure") and is_comparable:
            ended = [each.job.name for each in other.latest]
            has_all = bool(wanted) and all(any(_is_among(name, [each]) for name in ended) for each in wanted)
            is_twin = run.event == "push" and (is_superseded or not wanted)
            if has_all or is_twin or other.run.conclusion == "failure" or not (wanted or other.skipped):
                return True
    return run.event == "merge_group"


def _left_over(newest: RunState, older: list[RunState], definitions: Definitions) -> Iterator[RunState]:
    made = {job.name: job.created_at for job in (*(each.job for each in newest.latest), *newest.unfinished)}
    skips = {name: definitions.why_skipped(newest.run.workflow, name) for name in newest.skipped} if older else {}
    ever = [each.job.name for state in older for each in state.latest]
    owed = [name for name, why in skips.items() if why == "occasion" and not any(_is_among(e, [name]) for e in ever)]
    for state in older:
        kept = list(filter(None, (_if_standing(one, newest.run, made, skips) for one in state.latest)))
        made = {each.job.name: each.job.created_at for each in kept} | made
        is_cut_short = bool(owed) and state.run.conclusion not in ("success", "skipped")
        if kept or is_cut_short or state.run.conclusion is None:
            is_replaced = not is_cut_short and state.run.conclusion is not None
            yield RunState(state.run, kept, [], state.unfinished, set(), is_replaced)


def _if_standing(one: Judged, newest: Run, made: dict[str, float], skips: dict[str, Skip]) -> Judged | None:
    job, is_canceled = one.job, one.judgement.verdict == "canceled"
    if job.name in made:
        if job.has_passed or is_canceled:
            return None
        if job.created_at > made[job.name]:
            return one
        why = "it has run since, but that may have been for another pull request of this commit"
        return _doubted(one, why) if newest.pull_count > 1 else None
    skip = next((why for name, why in skips.items() if _is_among(job.name, [name])), None)
    if skip is None or job.has_passed or skip == "occasion":
        return one if skip else None
    if skip == "labels" or (is_canceled and (skip == "other" or not job.was_picked_up)):
        return None
    return _doubted(one, "a later run skipped it, which GitHub counts as a pass")


def _doubted(one: Judged, why: str) -> Judged:
    return one._replace(judgement=one.judgement.doubted(why))


def _is_among(name: str, skipped: Iterable[str]) -> bool:
    """A skipped job's matrix, the expressions in its name, and the workflow that it calls are not spelled out."""
    starts = (each.partition("${{")[0] if "${{" in each else (f"{each} (", f"{each} / ") for each in skipped)
    return name in skipped or any(map(name.startswith, starts))
