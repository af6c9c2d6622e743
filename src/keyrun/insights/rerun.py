"""`runner rerun`: running again what the machine left untested."""

from keyrun.forge.actions import Actions
from keyrun.forge.actions_values import Run
from keyrun.forge.http import Refused
from keyrun.insights.change import Change
from keyrun.insights.judging import Judged
from keyrun.insights.standing import RunState
from keyrun.insights.values import Rerun, RerunOfRun

MAX_RERUNS = 2
"""Counted by GitHub's own number of attempts, so it holds for every machine and caller together."""


def wanted_again(state: RunState) -> list[Judged]:
    """A run of the merge queue is of no more use once it has failed."""
    untested = (each for each in state.latest if each.judgement.verdict in ("machine", "never_ran"))
    wanted = [each for each in untested if each.judgement.cause not in ("approval", "not_started", "reports_others")]
    return [] if state.run.event == "merge_group" else wanted


def is_capped(run: Run) -> bool:
    return run.attempt > MAX_RERUNS


def rerun(actions: Actions, change: Change, repo: str, *, is_dry: bool, may_deploy: bool) -> Rerun:
    """`may_deploy` lets it repeat runs that are no pull request's, which may release something."""
    wanted = (state for state in change.runs if wanted_again(state))
    runs = [_again(actions, change, state, is_dry, may_deploy) for state in wanted]
    return Rerun(repo, change.pull.number if change.pull else None, runs)


def _again(actions: Actions, change: Change, state: RunState, is_dry: bool, may_deploy: bool) -> RerunOfRun:
    run, wanted = state.run, wanted_again(state)
    done = RerunOfRun(run.id, run.workflow, [each.job.name for each in wanted], "refused", "")
    is_of_a_branch = change.pull and run.event == "push" and run.branch != change.facts.about.default_branch
    if not (may_deploy or run.event == "pull_request" or (is_of_a_branch and not actions.is_protected(run.branch))):
        return done._replace(message=f"it was started by {run.event} on {run.branch}, so only an admin may repeat it")
    if is_capped(run):
        return done._replace(outcome="capped", message=f"it has had {run.attempt} attempts, so a person should look")
    if run.conclusion is None:
        return done._replace(outcome="running", message="GitHub repeats a job only once its whole run has ended")
    unwell = [each for each in state.latest if not each.job.has_passed]
    # GitHub takes one request for a run: for one job, or for all that did not pass.
    is_one = len(wanted) == 1 and not any(each.judgement.cause == "sibling_failed" for each in unwell)
    is_one &= wanted[0].job.attempt == run.attempt
    message = f"attempt {run.attempt + 1} of at most {MAX_RERUNS + 1}"
    if not is_one and any(each.judgement.verdict in ("code", "pre_existing") for each in unwell):
        message += ", with the run's other failed jobs"
    if is_dry:
        return done._replace(outcome="would_start", message=message)
    try:
        actions.rerun_job(wanted[0].job.id) if is_one else actions.rerun_failed_jobs(run.id)
    except Refused as refusal:
        return done._replace(message=f"{refusal.message}. {refusal.hint}")
    return done._replace(outcome="started", message=message)
