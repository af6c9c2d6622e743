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
_QUICK_S = 60


class Judged(NamedTuple):
    job: Job
    evidence: Evidence | None
    judgement: Judgement


class Judge:
    """It is given a repository's runs, the oldest first, and remembers how each job last ended on each target."""

    def __init__(self, default_branch: str, targets: Iterable[str], definitions: Definitions) -> None:
        self._default_branch = default_branch
        self._targets = {default_branch, *targets}
        self._definitions = definitions
        self._at_base: dict[tuple[str, str, str], tuple[Run, Judged] | None] = {}

    def judge(self, run: Run, jobs: Sequence[Examined]) -> list[Judged]:
        """Those of its jobs that have a verdict, in the order in which they ended."""
        judged = [Judged(job, evidence, judge(job, evidence)) for job, evidence in jobs if job.has_verdict]
        judged.sort(key=lambda each: each.job.ended_at)
        for position, each in enumerate(judged):
            if not each.job.has_passed:
                judged[position] = each._replace(judgement=self._in_context(run, each, judged, judged[:position]))
        if run.event == "push" and not run.fork and run.branch in self._targets:
            for each in judged:
                if (verdict := each.judgement.verdict) in ("passed", "flaky", "code"):
                    self._at_base[run.branch, run.workflow, each.job.name] = (run, each) if verdict == "code" else None
        return judged

    def _in_context(self, run: Run, one: Judged, all_jobs: list[Judged], earlier: list[Judged]) -> Judgement:
        job, _, own = one
        others = [each for each in all_jobs if each.job.name == job.name and each.job.attempt != job.attempt]
        is_repeated = any(judge(each.job, each.evidence).cause == own.cause for each in others)
        if own.verdict == "machine" and own.cause in ("disk", "out_of_memory", "killed") and is_repeated:
            return own.doubted("it happened in another attempt too, so the job may need more than this runner has")
        if own.verdict != "code":
            return own
        latest = {
            each.job.name: each for each in earlier if each.job.ended_at <= job.started_at and each.job.name != job.name
        }
        unwell = [each for each in latest.values() if not each.job.has_passed]
        if reported := self._reported(run, job, unwell):
            worst = min(reported, key=lambda each: MOST_PRESSING.index(each.judgement.verdict))
            reason = f'it only reports on other jobs, such as "{worst.job.name}": {worst.judgement.reason}'
            return worst.judgement._replace(cause="reports_others", reason=reason, evidence=())
        for attempt in sorted({each.job.attempt for each in others if each.job.attempt > job.attempt}):
            if all(each.job.has_passed for each in others if each.job.attempt == attempt):
                reason = f"it failed, and then passed on the same commit in attempt {attempt}"
                return Judgement("flaky", "passed_again", reason, True, own.evidence)
        if own.cause == "timeout" and is_repeated:
            own = own._replace(reason=f"{own.reason.partition(';')[0]}, in more than one attempt", is_certain=True)
        untested = [each for each in unwell if each.judgement.verdict in ("machine", "never_ran")]
        if untested and job.run_s < _QUICK_S and job.created_at >= untested[0].job.ended_at:
            own = own.doubted(f'it began after "{untested[0].job.name}" went untested, and may only report that')
        return self._against_base(run, one._replace(judgement=own))

    def _reported(self, run: Run, job: Job, unwell: list[Judged]) -> list[Judged]:
        needed = self._definitions.reported_on(run.workflow, job.name) if unwell else None
        return [each for each in unwell if needed and needed(each.job.name)]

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
        if steps[0] == steps[1] and own.cause == earlier.judgement.cause and job_logs.is_nothing_new(now, before):
            evidence = (*own.evidence, f"job {earlier.job.id} of run {there.id} has the same errors")
            return Judgement("pre_existing", "fails_at_base", f"it fails alike on {where}", True, evidence)
        return own._replace(evidence=(*own.evidence, f"it also fails on {where}, but not alike"))
