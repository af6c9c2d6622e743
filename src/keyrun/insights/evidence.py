"""A job's verdict by its own evidence. A job can print any of GitHub's phrases, so none of them makes it pass."""

from typing import Literal, NamedTuple

from keyrun.forge.actions_values import Annotation, Job, Step
from keyrun.insights import phrases
from keyrun.insights.job_logs import Reading
from keyrun.insights.phrases import Cause
from keyrun.model.results import Verdict
from keyrun.model.units import format_size
from keyrun.model.wording import counted

LogState = Literal["read", "unneeded", "expired", "missing", "too_large", "forbidden", "unavailable"]

_QUEUE_ENDS_S = range(24 * 3600 - 60, 25 * 3600)
"""GitHub gives a queued job up after a day. It lets one wait much longer for an approval."""


class Kills(NamedTuple):
    """For memory, during the job, as the kernel counted them."""

    processes: int
    memory_cap: int | None

    def __str__(self) -> str:
        under = f", under a cap of {format_size(self.memory_cap)}" if self.memory_cap else ""
        return f"the kernel killed {counted(self.processes, 'process', 'processes')} for memory{under}"


class Evidence(NamedTuple):
    annotations: tuple[Annotation, ...] | None = None
    """None if they could not be read."""
    log: Reading | None = None
    log_state: LogState | None = None
    kills: Kills | None = None
    """From the runner's hooks. It is added on reading, as a report may come after the rest."""

    @property
    def shows_a_bug(self) -> bool:
        """A test failed, or an error has a place in the repository."""
        found = self.log and self.log.findings
        return bool(found and (found.failing or (found.first_error and found.first_error.path)))


class Judgement(NamedTuple):
    verdict: Verdict
    cause: Cause
    reason: str
    is_certain: bool = True
    evidence: tuple[str, ...] = ()

    def doubted(self, why: str, *evidence: str) -> "Judgement":
        return self._replace(reason=f"{self.reason}; {why}", is_certain=False, evidence=(*self.evidence, *evidence))

    def becoming(self, verdict: Verdict, cause: Cause, reason: str) -> "Judgement":
        """It is no surer than what it is built on."""
        other = Judgement(verdict, cause, reason, True, self.evidence)
        return other if self.is_certain else other.doubted(self.reason.rpartition("; ")[2])


PASSED = Judgement("passed", "passed", "it passed")


def failed_steps(job: Job) -> list[Step]:
    return [step for step in job.steps if step.conclusion in ("failure", "timed_out")]


def worth_keeping(annotations: list[Annotation]) -> tuple[Annotation, ...]:
    return tuple(each for each in annotations if each.is_failure or phrases.LOW_DISK in each.text)[:100]


def needs_log(job: Job, annotations: tuple[Annotation, ...] | None) -> bool:
    """Most canceled jobs were only replaced, and their logs say nothing."""
    first = judge(job, Evidence(annotations))
    is_told = first.is_certain and first.verdict != "code"
    return job.was_picked_up and (bool(failed_steps(job)) or not is_told)


def judge(job: Job, evidence: Evidence | None) -> Judgement:
    """Of a job that has a verdict. No evidence means that none has been fetched yet."""
    if job.has_passed:
        return PASSED
    case = _Case(job, evidence or Evidence())
    return case.never_ran() or case.cancellation() or case.machine() or case.timeout() or case.download() or case.rest()


class _Case:
    def __init__(self, job: Job, evidence: Evidence) -> None:
        self.job = job
        self.evidence = evidence
        self.log = log = evidence.log
        self.texts = list(dict.fromkeys([*(a.text for a in evidence.annotations or ()), *(log.errors if log else ())]))
        self.exits = {match[1]: text for text in self.texts if (match := phrases.EXIT.search(text))}
        self.failed = failed_steps(job)
        self.has_own_exit = any(code not in phrases.SIGNALS for code in self.exits)
        self.tests_failed = bool(log and log.findings.failing)
        # A step that is stopped ends as cancelled, so this one had failed before.
        self.is_canceled = job.conclusion == "cancelled" and not (self.failed and self.has_own_exit)

    def never_ran(self) -> Judgement | None:
        job, said = self.job, tuple(self.texts[:3])
        if job.conclusion == "action_required":
            return Judgement("never_ran", "approval", "it needs somebody's approval")
        if self.failed or self.exits:
            return None
        if found := self._first("never_ran", phrases.NEVER_RAN):
            return found
        if job.was_picked_up or self._first("canceled", phrases.CANCELLATIONS + phrases.LOSSES + phrases.TIMEOUTS):
            return None
        if job.wait_s in _QUEUE_ENDS_S:
            given_up = Judgement("never_ran", "no_runner", "it was given up after 24 hours with no runner", True, said)
            return given_up.doubted("GitHub does not say what it waited for")
        if job.conclusion == "cancelled":
            return None
        if said and not job.labels:
            posted = Judgement("code", "failed", "it failed without a runner", True, said)
            return posted.doubted("it looks like a check that another job posted, such as a test report")
        unstarted = Judgement("never_ran", "not_started", "it failed without a runner", True, said)
        return unstarted.doubted("its workflow or its environment's rules may be why")

    def cancellation(self) -> Judgement | None:
        return self._first("canceled", phrases.CANCELLATIONS) if self.is_canceled else None

    def machine(self) -> Judgement | None:
        if reported := self._reported_kills():
            return reported
        found = self._disk() or self._loss() or self._memory()
        # A full disk fails tests too, and only the runner warns of one.
        if found and self.failed and self.tests_failed and not self._said(phrases.LOW_DISK):
            sign = found.reason.partition(";")[0]
            return self._code().doubted(f"but there is also a sign that {sign}", *found.evidence)
        return found

    def timeout(self) -> Judgement | None:
        found = self._first("code", phrases.TIMEOUTS)
        if not found and self.job.conclusion == "timed_out":
            found = Judgement("code", "timeout", "the job ran out of time")
        return found and found.doubted("a slow machine can do that too")

    def download(self) -> Judgement | None:
        found = None if self.has_own_exit else self._first("machine", phrases.DOWNLOADS)
        is_in_set_up = bool(self.failed) and self.failed[0].name == "Set up job"
        if not (found or is_in_set_up):
            return None
        found = found or Judgement("machine", "download", "the job could not be set up", True, tuple(self.texts[-3:]))
        shown = self.log.findings.excerpt.text if self.log and self.log.findings.excerpt else ""
        said = "\n".join([*self.texts, *(line for line in shown.split("\n") if "error" in line.lower())])
        is_down, is_wrong = phrases.OUTAGE.search(said), phrases.WRONG_NAME.search(said)
        if is_down and not is_wrong:
            return found._replace(reason=f"{found.reason}, because a service failed")
        if is_wrong and not is_down:
            return found._replace(verdict="code", cause="wrong_name", reason=f"{found.reason}, for a name is wrong")
        return found.doubted("either a service failed, or the workflow names what it cannot have")

    def rest(self) -> Judgement:
        said = tuple(self.texts[:3])
        if self.is_canceled:
            canceled = Judgement("canceled", "canceled", "it was canceled", True, said)
            if self.evidence.annotations is None:
                return canceled.doubted("its annotations were not read, so it may have timed out")
            is_clear = self.log or self._said(phrases.CANCELED_BY) or not self.job.was_picked_up
            return canceled if is_clear else canceled.doubted("there is no log to tell whether its runner was stopped")
        if self.texts == [phrases.CANCELED]:
            return Judgement("canceled", "canceled", "it was stopped", True, said).doubted("nothing says why")
        if self.failed and self.failed[0].name in ("Set up runner", "Complete runner"):
            hook = Judgement("machine", "runner_failed", "a hook of the runner failed", True, said)
            return hook.doubted("it may have refused the job on purpose")
        if self.job.steps and not (self.failed or self.exits or self.evidence.shows_a_bug):
            ended = Judgement("machine", "runner_failed", "it failed though no step did", True, said)
            return ended.doubted("that is how a lost runner looks, but nothing says so")
        if not self.log:
            return self._code().doubted("its log was not read, and could show another cause")
        if line := self._alarm("service"):
            return self._code().doubted(
                "its log shows a network or a service failing, which may be why", f"log: {line}"
            )
        return self._code()

    def _code(self) -> Judgement:
        reason = f'the step "{self.failed[0].name}" failed' if self.failed else "it failed"
        return Judgement("code", "failed", reason, True, tuple(self.texts[-3:]))

    def _reported_kills(self) -> Judgement | None:
        """A job can outlive a kill, and then fail by itself. So it is sure only if the job ended by one."""
        if not (kills := self.evidence.kills):
            return None
        loss, line = self._first("machine", phrases.LOSSES), self._alarm("killed")
        endings = [self.exits["137"]] if "137" in self.exits and not self.is_canceled else []
        endings += loss.evidence if loss else ()
        shown = f"hooks: {kills}", *endings, *([f"log: {line}"] if line else [])
        found = Judgement("machine", "out_of_memory", str(kills), True, shown)
        if endings and not self.has_own_exit:
            return found.doubted("but its log has other errors too") if self.evidence.shows_a_bug else found
        if self.is_canceled and not endings:
            return None
        if self.evidence.shows_a_bug and not line:
            return self._code().doubted(f"but meanwhile {kills}", *shown)
        return found.doubted("but the job went on, and may have failed for another reason")

    def _loss(self) -> Judgement | None:
        if not (found := self._first("machine", phrases.LOSSES)):
            return None
        usual = (phrases.CANCELED, phrases.LOW_DISK, *(part for *_, parts in phrases.LOSSES for part in parts))
        others = [t for t in self.texts if t not in self.exits.values() and not any(part in t for part in usual)]
        has_failed = self.has_own_exit or (self.failed and others)
        return found.doubted("but a step also failed by itself") if has_failed else found

    def _disk(self) -> Judgement | None:
        full, low, line = self._said(phrases.FULL_DISK), self._said(phrases.LOW_DISK), self._alarm("disk")
        if not (full or low or line):
            return None
        shown = tuple(filter(None, [full, low, line and f"log: {line}"]))
        found = Judgement("machine", "disk", "the runner's disk was full", True, shown)
        is_the_runners = full and not self.has_own_exit and (phrases.RUNNER_CRASHED in full or not self.failed)
        if is_the_runners or (low and (full or line)):
            return found
        return found.doubted("the runner warned of it, but no error says so" if low else "only the job itself says so")

    def _memory(self) -> Judgement | None:
        signals = [code for code in self.exits if code in phrases.SIGNALS]
        short, killed = self._alarm("out_of_memory"), self._alarm("killed")
        shown = (*(self.exits[code] for code in signals), *(f"log: {line}" for line in (short, killed) if line))
        if short:
            found = Judgement("machine", "out_of_memory", "the runner ran out of memory", True, shown)
            return found if "137" in signals or killed else found.doubted("only the job itself says so")
        # A job that is canceled, or runs out of time, is stopped with these signals.
        if not shown or self.is_canceled or self._first("code", phrases.TIMEOUTS):
            return None
        name = phrases.SIGNALS[signals[0]] if signals else "SIGKILL"
        found = Judgement("machine", "killed", f"a process was killed with {name}", True, shown)
        return found.doubted("a lack of memory does that, but nothing proves it")

    def _alarm(self, kind: str) -> str | None:
        """One that came and went, before a bug or before somebody canceled the job, is not the cause."""
        if not self.log or self.is_canceled or not (line := self.log.alarms.get(kind)):
            return None
        shown = self.log.findings.excerpt
        is_near = bool(shown and phrases.ALARMS[kind].search(shown.text))
        return line if is_near or not self.evidence.shows_a_bug else None

    def _said(self, part: str) -> str | None:
        return next((text for text in self.texts if part in text), None)

    def _first(self, verdict: Verdict, rules: phrases.Rules) -> Judgement | None:
        for cause, reason, parts in rules:
            if text := next(filter(None, map(self._said, parts)), None):
                return Judgement(verdict, cause, reason, True, (text,))
        return None
