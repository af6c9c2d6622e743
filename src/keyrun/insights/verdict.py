"""`runner verdict`: whose fault a red pull request is, and what to do about it."""

import shlex
from collections import Counter

from keyrun.diagnose.stable import count_tokens
from keyrun.insights.change import Change
from keyrun.insights.evidence import Judgement, failed_steps
from keyrun.insights.judging import MOST_PRESSING, Judged
from keyrun.insights.phrases import Cause
from keyrun.insights.rerun import MAX_RERUNS, is_capped, wanted_again
from keyrun.insights.standing import RunState
from keyrun.insights.values import ChangeVerdict, JobVerdict, RerunOffer
from keyrun.insights.window import Lacks, unfinished
from keyrun.local.failures import ShownExcerpt
from keyrun.model.results import Verdict
from keyrun.model.wording import counted

_SAID: dict[Verdict, str] = {
    "code": "failed on the code",
    "machine": "failed on the machine",
    "never_ran": "never ran",
    "pre_existing": "failed as on the base branch",
    "canceled": "canceled",
    "flaky": "flaky",
    "passed": "passed",
}
_UNTESTED = ("machine", "never_ran", "canceled")
_TESTING = ("pull_request", "push")
_ASIDE = " None ran for the event pull_request or push, so the code may not have been tested."
_NO_FIX = "Do not change the code for this."


def verdict_of(change: Change, repo: str) -> ChangeVerdict:
    url, lacks = change.facts.about.url, Lacks()
    jobs = [each for state in change.runs for each in _verdicts(state, url)]
    jobs += [_unstarted(change, path) for path in change.unstarted]
    jobs.sort(key=_urgency)
    earlier = [_shown(each, state, url) for state in change.runs for each in state.earlier]
    lacks.add(each for state in change.runs for each in state.latest)
    going = [unfinished(repo, state.run, job) for state in change.runs for job in state.unfinished]
    between_jobs = (each for each in change.runs if not (each.run.conclusion or each.unfinished or each.is_replaced))
    going += [unfinished(repo, state.run, None) for state in between_jobs]
    worst = jobs[0].verdict if jobs else "never_ran"
    verdict = None if going and worst != "code" else worst
    offer = _offer(change, repo)
    # The other events' jobs are mostly labelers and reviewers, which run the base's code.
    is_aside = (
        verdict == "passed"
        and change.pull is not None
        and not any(s.latest and s.run.event in _TESTING for s in change.runs)
    )
    is_tested = bool(jobs) and not (going or is_aside) and not any(job.verdict in _UNTESTED for job in jobs)
    is_certain = verdict is not None and (not jobs or any(job.is_certain for job in jobs if job.verdict == verdict))
    pull, first = change.pull, change.runs[0].run.id if change.runs else None
    return ChangeVerdict(
        repo=repo,
        pull_request=pull.number if pull else change.runs[0].run.pull_request,
        commit=change.commit,
        url=f"{url}/pull/{pull.number}" if pull else f"{url}/actions/runs/{first}",
        status="RUNNING" if going else "PASSED" if worst == "passed" else "FAILED",
        verdict=verdict,
        is_certain=is_certain and not is_aside,
        is_tested=is_tested,
        summary=_summary(verdict, jobs, earlier, len(going)) + _ASIDE * is_aside,
        instruction=_instruction(change, verdict, jobs, offer),
        rerun=offer,
        counts={name: sum(job.verdict == name for job in jobs) for name in MOST_PRESSING} | {"unfinished": len(going)},
        missing=[*(gap._replace(repo=repo) for gap in change.gaps), *lacks.gaps(repo)],
        unfinished=going,
        jobs=jobs,
        earlier=earlier,
    )


def _urgency(job: JobVerdict) -> tuple[object, ...]:
    return MOST_PRESSING.index(job.verdict), job.cause == "reports_others", not job.is_certain, job.workflow, job.name


def _unstarted(change: Change, path: str) -> JobVerdict:
    assert change.pull
    own = Judgement("never_ran", "not_started", "the pull request has run none of its jobs")
    if change.pull.has_conflict:
        own = own._replace(reason=f"{own.reason}, because of a merge conflict")
    else:
        own = own.doubted("it may be about to, or be skipped, as for a draft, or be disabled")
    page = f"{change.facts.about.url}/pull/{change.pull.number}"
    return JobVerdict(None, path, own.verdict, own.reason, own.cause, own.is_certain, (), path, None, 0, page)


def _verdicts(state: RunState, url: str) -> list[JobVerdict]:
    """A run can end badly with no job to show for it, and that must not read as a pass."""
    run, found = state.run, [_shown(each, state, url) for each in state.latest]
    if (
        state.is_replaced
        or run.conclusion in (None, "success", "skipped", "neutral")
        or any(job.verdict != "passed" for job in found)
    ):
        return found
    if run.conclusion == "action_required":
        own = Judgement("never_ran", "approval", "it needs somebody's approval")
    elif run.conclusion in ("cancelled", "stale"):
        own = Judgement("canceled", "canceled", "the run was canceled")
    else:
        own = Judgement("code", "bad_workflow", "the run failed though no job did")
        own = own.doubted("a mistake in the workflow is the usual cause, and the run's page says which")
    about = run.workflow, run.id, run.attempt, f"{url}/actions/runs/{run.id}"
    evidence = (f"its conclusion is {run.conclusion}",)
    return [
        *found,
        JobVerdict(None, run.workflow, own.verdict, own.reason, own.cause, own.is_certain, evidence, *about),
    ]


def _shown(judged: Judged, state: RunState, url: str) -> JobVerdict:
    (job, evidence, (verdict, cause, reason, is_certain, said)), run = judged, state.run
    if run.conclusion == "success" and not job.has_passed and judged in state.latest:
        said = (*said, "its workflow passed all the same, as with continue-on-error")
    about = run.workflow, run.id, job.attempt, f"{url}/actions/runs/{run.id}/job/{job.id}", job.runner or None
    shown = JobVerdict(job.id, job.name, verdict, reason, cause, is_certain, said, *about)
    shown = shown._replace(failed_step=next((step.name for step in failed_steps(job)), None))
    if not (evidence and evidence.log) or cause == "reports_others" or (verdict in _UNTESTED and is_certain):
        return shown
    found = evidence.log.findings
    text, first, last = found.excerpt or ("", 0, 0)
    excerpt = ShownExcerpt(text, count_tokens(text), f"{first}:{last}") if text else None
    first_error = None if verdict == "canceled" else found.first_error
    return shown._replace(first_error=first_error, failing_tests=tuple(found.failing), excerpt=excerpt)


def _offer(change: Change, repo: str) -> RerunOffer | None:
    names = [each.job.name for state in change.runs if not is_capped(state.run) for each in wanted_again(state)]
    which = f"--pull-request {change.pull.number}" if change.pull else f"--run {change.runs[0].run.id}"
    return RerunOffer(f"keyrun runner rerun --repo {shlex.quote(repo)} {which}", names) if names else None


def _summary(verdict: Verdict | None, jobs: list[JobVerdict], earlier: list[JobVerdict], going: int) -> str:
    if not jobs and not going:
        return "No job has run on this commit, so the change was not tested."
    counts = Counter(job.verdict for job in jobs)
    parts = [f"{counts[name]} {_SAID[name]}" for name in MOST_PRESSING if counts[name]]
    parts += [f"{going} not ended"] * bool(going)
    headline = {
        None: "It is still running",
        "passed": "It passed",
        "code": "The code failed",
        "machine": "The machine failed, so the change was not tested",
        "never_ran": "Some jobs never ran, so the change was not tested",
        "canceled": "Some jobs were canceled, so the change was not tested",
        "pre_existing": "It fails alike on the base branch",
    }.get(verdict, "It is flaky")
    if jobs and verdict and not any(job.is_certain for job in jobs if job.verdict == verdict):
        headline += ", though the evidence is weak"
    flakes = len({(job.run, job.name) for job in earlier if job.verdict == "flaky" and job.cause != "reports_others"})
    return f"{headline}. Jobs: {', '.join(parts)}." + (
        f" {counted(flakes, 'job')} passed only when run again." if flakes else ""
    )


def _instruction(change: Change, verdict: Verdict | None, jobs: list[JobVerdict], offer: RerunOffer | None) -> str:
    causes = {job.cause for job in jobs}
    if verdict is None:
        return "Wait, and ask again."
    if change.pull and change.pull.has_conflict and verdict == "never_ran":
        return f"Resolve the merge conflict with {change.pull.target}, and push."
    if not jobs:
        return "If it was just pushed, ask again. Otherwise look at the workflows' filters."
    if verdict == "code":
        others = any(job.verdict not in ("code", "passed") for job in jobs)
        doubt = "" if jobs[0].is_certain else " Read each reason first: the evidence is weak."
        return "Mend the jobs whose verdict is `code`." + " Change nothing for the others." * others + doubt
    if verdict == "passed":
        return "Nothing needs doing."
    if jobs[0].cause == "not_started" and not jobs[0].is_certain:
        return "Read the reason and the evidence. If they show no mistake in a workflow, ask again, or ask a person."
    doubt = "" if jobs[0].is_certain else " The evidence is weak, so if it stays red, read the reason and the log."
    return f"{_NO_FIX} {_next_step(change, verdict, causes, offer)}{doubt}"


def _next_step(change: Change, verdict: Verdict, causes: set[Cause], offer: RerunOffer | None) -> str:
    if verdict == "pre_existing":
        return "Merge or rebase once the base branch is mended."
    if causes & {"billing", "approval"}:
        return f"Ask a person to {'see to the billing' if 'billing' in causes else 'approve the run'}."
    if offer:
        return f"Run the jobs again with `{offer.command}`."
    if any(map(wanted_again, change.runs)):
        return f"It has been run again {MAX_RERUNS} times, so ask a person to look at the runners."
    if any(state.run.event == "merge_group" for state in change.runs):
        return "Put it into the merge queue again."
    return "Ask whoever stopped it, or run it again on GitHub."
