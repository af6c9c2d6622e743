"""Which of the attempts and runs on one commit count now."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyrun.forge.actions_values import Job, Run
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


def standing(states: list[RunState]) -> list[RunState]:
    """A label or a review starts a workflow again on the same commit. That replaces only what it does again."""
    lines = defaultdict(list)
    for state in reversed(states):
        if state.run.conclusion != "skipped":
            lines[state.run.workflow, state.run.event].append(state)
    return [each for newest, *older in lines.values() for each in (newest, *_left_over(newest, older))]


def _left_over(newest: RunState, older: list[RunState]) -> Iterator[RunState]:
    made = {job.name: job.created_at for job in (*(each.job for each in newest.latest), *newest.unfinished)}
    ever = [each.job.name for state in older for each in state.latest]
    for state in older:
        kept = [each for each in (_if_standing(one, newest, made) for one in state.latest) if each]
        made = {each.job.name: each.job.created_at for each in kept} | made
        never_made = {
            name for name in newest.skipped - state.skipped if not any(_is_among(other, [name]) for other in ever)
        }
        is_cut_short = state.run.conclusion == "cancelled" and bool(never_made)
        if kept or is_cut_short or state.run.conclusion is None:
            is_replaced = not is_cut_short and state.run.conclusion is not None
            yield RunState(state.run, kept, [], state.unfinished, set(), is_replaced)


def _if_standing(one: Judged, newest: RunState, made: dict[str, float]) -> Judged | None:
    job = one.job
    if job.name not in made:
        return one if _is_among(job.name, newest.skipped) else None
    if job.has_passed or one.judgement.verdict == "canceled":
        return None
    if job.created_at > made[job.name]:
        return one
    if newest.run.pull_count > 1:
        why = "it has run since, but that may have been for another pull request of this commit"
        return one._replace(judgement=one.judgement.doubted(why))
    return None


def _is_among(name: str, skipped: Iterable[str]) -> bool:
    """A skipped job's matrix, the expressions in its name, and the workflow that it calls are not spelled out."""
    starts = (each.partition("${{")[0] if "${{" in each else (f"{each} (", f"{each} / ") for each in skipped)
    return name in skipped or any(map(name.startswith, starts))
