"""Verdicts that take other jobs to reach: a later attempt, the base branch, and the jobs that one only reports on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keyrun.forge.actions_values import Job, Run
from keyrun.insights import job_logs
from keyrun.insights.definitions import Definitions
from keyrun.insights.evidence import Evidence, Judgement, failed_steps, judge
from keyrun.insights.records import Examined
from keyrun.model.results import Verdict

MOST_PRESSING: tuple[Verdict, ...] = ("code", "machine", "never_ran", "pre_existing", "canceled", "flaky", "passed")

_OF_CHANGES = ("pull_request", "pull_request_target", "merge_group", "push")
_QUICK_S = 120
"""A job that only sums others up takes no longer."""


class Judged(NamedTuple):
    job: Job
    evidence: Evidence | None
    judgement: Judgement


def stem(job: Job) -> str:
    """Its name without the values of a matrix."""
    return job.name.partition(" (")[0]


class Judge:
    """It is given a repository's runs, the oldest first, and remembers how each job last ended on each target."""

    def __init__(self, default_branch: str, targets: Iterable[str], definitions: Definitions) -> None:
        self._default_branch = default_branch
        self._targets = {default_branch, *targets}
        self._definitions = definitions
        self._at_base: dict[tuple[str, str, str], tuple[Run, Judged] | None] = {}
        self._newest_commit: dict[tuple[str, str], str] = {}

    def judge(self, run: Run, jobs: Sequence[Examined]) -> list[Judged]:
        """Those of its jobs that have a verdict, in the order in which they ended."""
        judged = [Judged(job, evidence, judge(job, evidence)) for job, evidence in jobs if job.has_verdict]
        judged.sort(key=lambda each: each.job.ended_at)
        for position, each in enumerate(judged):
            if not each.job.has_passed:
                judged[position] = each._replace(judgement=self._in_context(run, each, judged, judged[:position]))
        if run.event == "push" and not run.fork and run.branch in self._targets:
            self._newest_commit[run.branch, run.workflow] = run.commit_id
            for each in judged:
                if (verdict := each.judgement.verdict) in ("passed", "flaky", "code"):
                    self._at_base[run.branch, run.workflow, each.job.name] = (run, each) if verdict == "code" else None
                elif each.judgement.cause == "sibling_failed":
                    legs = (o for o in judged if o.judgement.verdict == "code" and stem(o.job) == stem(each.job))
                    if sibling := next(legs, None):
                        self._at_base[run.branch, run.workflow, each.job.name] = run, sibling
        return judged

    def _in_context(self, run: Run, one: Judged, all_jobs: list[Judged], earlier: list[Judged]) -> Judgement:
        job, evidence, own = one
        others = [each for each in all_jobs if each.job.name == job.name and each.job.attempt != job.attempt]
        is_repeated = any(judge(each.job, each.evidence).cause == own.cause for each in others)
        if own.verdict == "machine" and own.cause in ("disk", "out_of_memory", "killed") and is_repeated:
            return own.doubted("it happened in another attempt too, so the job may need more than this runner has")
        if own.verdict != "code":
            return own
        if job.run_s <= _QUICK_S and not (evidence and evidence.shows_a_bug):
            own = self._as_a_report(run, one, earlier)
        if own.cause == "reports_others":
            return own
        for attempt in sorted({each.job.attempt for each in others if each.job.attempt > job.last_attempt}):
            if all(each.job.has_passed for each in others if each.job.attempt == attempt):
                reason = f"it failed, and then passed on the same commit in attempt {attempt}"
                return own.becoming("flaky", "passed_again", reason)
        if own.cause == "timeout" and is_repeated:
            own = own._replace(reason=f"{own.reason.partition(';')[0]}, in more than one attempt", is_certain=True)
        own = self._against_base(run, one._replace(judgement=own))
        is_queued = run.event == "merge_group" and own.verdict == "code"
        return own.doubted("it ran in the merge queue, together with other changes") if is_queued else own

    def _as_a_report(self, run: Run, one: Judged, earlier: list[Judged]) -> Judgement:
        job, _, own = one
        before = {each.job.name: each for each in earlier if each.job.ended_at <= job.started_at}
        unwell = [each for name, each in before.items() if not each.job.has_passed and name != job.name]
        gate = self._definitions.gate(run.workflow, job.name) if unwell else None
        if gate and (reported := [each for each in unwell if gate.needs(each.job.name)]):
            worst = min(reported, key=lambda each: MOST_PRESSING.index(each.judgement.verdict))
            reason = f'it only reports on other jobs, such as "{worst.job.name}": {worst.judgement.reason}'
            taken = worst.judgement._replace(cause="reports_others", reason=reason, evidence=())
            return taken.doubted("but it checks the code out, so it may test some too") if gate.has_code else taken
        # GitHub makes a job only once those that it needs have ended.
        waited_for = (e for e in unwell if e.judgement.verdict != "code" and e.job.ended_at <= job.created_at)
        if other := next(waited_for, None):
            return own.doubted(f'it began after "{other.job.name}" had not passed, and may only report that')
        return own

    def _against_base(self, run: Run, one: Judged) -> Judgement:
        base, own = run.target or self._default_branch, one.judgement
        if run.event not in _OF_CHANGES or (run.branch == base and not run.fork):
            return own
        if not (found := self._at_base.get((base, run.workflow, one.job.name))):
            return own
        there, earlier = found
        where = f"{base} at {there.commit_id[:12]}"
        now, before = (each.evidence and each.evidence.log for each in (one, earlier))
        if not (now and before):
            return own.doubted(f"it also fails on {where}, but without both logs the two cannot be compared")
        if not now.findings.first_error:
            return own.doubted(f"it also fails on {where}, but its log says nothing to compare")
        steps = [[step.name for step in failed_steps(each.job)] for each in (one, earlier)]
        if steps[0] != steps[1] or own.cause != earlier.judgement.cause or job_logs.has_new_errors(now, before):
            return own._replace(evidence=(*own.evidence, f"it also fails on {where}, but not alike"))
        if job_logs.has_new_lines(now, before):
            return own.doubted(f"{where} has the same errors, but this log has further lines, which may tell of more")
        own = own._replace(evidence=(*own.evidence, f"job {earlier.job.id} of run {there.id} has the same errors"))
        alike = own.becoming("pre_existing", "fails_at_base", f"it fails alike on {where}")
        if earlier.job.name != one.job.name:
            return alike.doubted(f'there it was "{earlier.job.name}", whose failure canceled this job')
        is_newest = self._newest_commit[base, run.workflow] == there.commit_id
        return alike if is_newest else alike.doubted(f"a later push to {base} has no result for it")
