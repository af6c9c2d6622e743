"""A job's verdict by its own evidence. A job can print any of these texts, so none of them makes it pass."""

import re
from typing import Literal, NamedTuple

from keyrun.forge.actions_values import Annotation, Job, Step
from keyrun.insights.job_logs import ALARMS, Reading
from keyrun.model.results import Verdict

Cause = Literal[
    "passed", "failed", "timeout", "wrong_name", "bad_workflow", "passed_again", "fails_at_base", "reports_others",
    "lost_runner", "shutdown", "disk", "out_of_memory", "killed", "download", "runner_failed",
    "no_runner", "billing", "approval", "not_started", "superseded", "sibling_failed", "canceled",
]  # fmt: skip
LogState = Literal["read", "unneeded", "expired", "missing", "too_large", "forbidden", "unavailable"]

_DAY_S = 24 * 3600
_EXIT = re.compile(r"Process completed with exit code (-?\d+)")
_SIGNALS = {"137": "SIGKILL", "143": "SIGTERM"}
_CANCELED = "The operation was canceled."
_LOW_DISK = "You are running out of disk space"
_WRONG_NAME = re.compile(r"(?i)\bnot found\b|\b404\b|unable to (?:resolve action|find version)|manifest unknown")
_OUTAGE = re.compile(r"(?i)\b(?:50[0234]|429)\b|service unavailable|internal server error|time[d ]*out|toomanyreq")

_Rule = tuple[Cause, str, tuple[str, ...]]
_NEVER_RAN: tuple[_Rule, ...] = (
    ("no_runner", "no runner took it in 24 hours", ("maximum execution time while awaiting a runner",)),
    ("no_runner", "no runner took it", ("was not acquired by Runner",)),
    (
        "billing",
        "GitHub did not start it, because of the account's billing",
        ("account payments have failed", "budget is preventing further use", "locked due to a billing issue"),
    ),
    ("not_started", "GitHub did not start it", ("The job was not started because",)),
)
_CANCELLATIONS: tuple[_Rule, ...] = (
    ("superseded", "a newer run replaced it", ("Canceling since a higher priority waiting request",)),
    ("sibling_failed", "another job of its matrix failed", ("The strategy configuration was canceled because",)),
)
_LOSSES: tuple[_Rule, ...] = (
    ("lost_runner", "GitHub lost contact with the runner", ("lost communication with the server",)),
    (
        "shutdown",
        "the runner was shut down",
        ("The runner has received a shutdown signal", "Operating system is shutting down for computer"),
    ),
)
_TIMEOUTS: tuple[_Rule, ...] = (
    ("timeout", "the job ran out of time", ("has exceeded the maximum execution time of",)),
    ("timeout", "a step ran out of time", ("has timed out after",)),
)
_DOWNLOADS: tuple[_Rule, ...] = (
    (
        "download",
        "an action could not be downloaded",
        ("Failed to resolve action download info", "Failed to download archive"),
    ),
    ("download", "an image could not be pulled", ("Docker pull failed with exit code",)),
)


class Evidence(NamedTuple):
    annotations: tuple[Annotation, ...] | None = None
    """None if they could not be read."""
    log: Reading | None = None
    log_state: LogState | None = None


class Judgement(NamedTuple):
    verdict: Verdict
    cause: Cause
    reason: str
    is_certain: bool = True
    evidence: tuple[str, ...] = ()

    def doubted(self, why: str, *evidence: str) -> "Judgement":
        return self._replace(reason=f"{self.reason}; {why}", is_certain=False, evidence=(*self.evidence, *evidence))


PASSED = Judgement("passed", "passed", "it passed")


def failed_steps(job: Job) -> list[Step]:
    return [step for step in job.steps if step.conclusion in ("failure", "timed_out")]


def worth_keeping(annotations: list[Annotation]) -> tuple[Annotation, ...]:
    return tuple(each for each in annotations if each.is_failure or _LOW_DISK in each.text)[:100]


def needs_log(job: Job, annotations: tuple[Annotation, ...] | None) -> bool:
    """Most canceled jobs were only replaced, and their logs say nothing."""
    first = judge(job, Evidence(annotations))
    is_told = first.verdict in ("canceled", "never_ran") or (first.verdict == "machine" and first.is_certain)
    return job.was_picked_up and not (is_told and (job.conclusion == "cancelled" or annotations is not None))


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
        self.exits = {match[1]: text for text in self.texts if (match := _EXIT.search(text))}
        self.failed = failed_steps(job)
        self.has_own_exit = any(code not in _SIGNALS for code in self.exits)
        self.tests_failed = bool(log and log.findings.failing)
        self.has_placed_error = bool(log and log.findings.first_error and log.findings.first_error.path)

    def never_ran(self) -> Judgement | None:
        job = self.job
        if job.conclusion == "action_required":
            return Judgement("never_ran", "approval", "it needs somebody's approval")
        if self.failed or self.exits:
            return None
        if found := self._first("never_ran", _NEVER_RAN):
            return found
        if job.was_picked_up or self._first("canceled", _CANCELLATIONS):
            return None
        if job.wait_s >= _DAY_S - 60:
            return Judgement("never_ran", "no_runner", "no runner took it in 24 hours", True, ("it had no runner",))
        if job.conclusion == "cancelled" or self._first("machine", _LOSSES + _DOWNLOADS + _TIMEOUTS):
            return None
        unstarted = Judgement("never_ran", "not_started", "it failed without a runner", True, tuple(self.texts[:3]))
        return unstarted.doubted("its workflow or its environment's rules may be why")

    def cancellation(self) -> Judgement | None:
        return self._first("canceled", _CANCELLATIONS) if self.job.conclusion == "cancelled" else None

    def machine(self) -> Judgement | None:
        found = self._disk() or self._loss() or self._memory()
        if found and self.has_own_exit and self.tests_failed and not self._said(_LOW_DISK):
            return self._code().doubted(
                f"but there is also a sign that {found.reason.partition(';')[0]}", *found.evidence
            )
        return found

    def timeout(self) -> Judgement | None:
        found = self._first("code", _TIMEOUTS)
        if not found and self.job.conclusion == "timed_out":
            found = Judgement("code", "timeout", "the job ran out of time")
        return found and found.doubted("a slow machine can do that too")

    def download(self) -> Judgement | None:
        if self.has_own_exit or not (found := self._first("machine", _DOWNLOADS)):
            return None
        shown = self.log.findings.excerpt.text if self.log and self.log.findings.excerpt else ""
        said = "\n".join([*self.texts, shown])
        if _OUTAGE.search(said):
            return found._replace(reason=f"{found.reason}, because its service failed")
        if _WRONG_NAME.search(said):
            return found._replace(verdict="code", cause="wrong_name", reason=f"{found.reason}, for it does not exist")
        return found.doubted("either its service failed or its name is wrong")

    def rest(self) -> Judgement:
        is_read = self.evidence.annotations is not None
        if self.job.conclusion == "cancelled":
            canceled = Judgement("canceled", "canceled", "it was canceled", True, tuple(self.texts[:3]))
            return canceled if is_read else canceled.doubted("its annotations were not read, so it may have timed out")
        if self.texts == [_CANCELED]:
            return Judgement("canceled", "canceled", "it was stopped", True, (_CANCELED,)).doubted("nothing says why")
        if self.failed and self.failed[0].name in ("Set up runner", "Complete runner"):
            hook = Judgement("machine", "runner_failed", "a hook of the runner failed", True, tuple(self.texts[:3]))
            return hook.doubted("it may have refused the job on purpose")
        if self.job.steps and not self.failed and not self.texts:
            ended = Judgement("machine", "runner_failed", "it failed though no step did")
            return ended.doubted("that is how a lost runner looks, but nothing says so")
        if not (self.texts or self.log):
            return self._code().doubted("there is no annotation or log to tell why")
        if line := self._alarm("network"):
            return self._code().doubted("its log shows a network error, which may be the cause", f"log: {line}")
        return self._code()

    def _code(self) -> Judgement:
        reason = f'the step "{self.failed[0].name}" failed' if self.failed else "it failed"
        return Judgement("code", "failed", reason, True, tuple(self.texts[-3:]))

    def _loss(self) -> Judgement | None:
        found = self._first("machine", _LOSSES)
        return found.doubted("but a step also failed by itself") if found and self.has_own_exit else found

    def _disk(self) -> Judgement | None:
        full, low, line = self._said("No space left on device"), self._said(_LOW_DISK), self._alarm("disk")
        if not (full or low or line):
            return None
        shown = tuple(filter(None, [full, low, line and f"log: {line}"]))
        found = Judgement("machine", "disk", "the runner's disk was full", True, shown)
        if (low and (full or line)) or (full and not self.has_own_exit):
            return found
        return found.doubted("the runner warned of it, but no error says so" if low else "only the job itself says so")

    def _memory(self) -> Judgement | None:
        signals = [code for code in self.exits if code in _SIGNALS]
        short, killed = self._alarm("out_of_memory"), self._alarm("killed")
        shown = (*(self.exits[code] for code in signals), *(f"log: {line}" for line in (short, killed) if line))
        if short:
            found = Judgement("machine", "out_of_memory", "the runner ran out of memory", True, shown)
            return found if "137" in signals or killed else found.doubted("only the job itself says so")
        # A job that is canceled, or runs out of time, is stopped with these signals.
        if not shown or self.job.conclusion == "cancelled" or self._first("code", _TIMEOUTS):
            return None
        if signals and self.tests_failed:
            return self._code().doubted("tests had failed when a process was killed")
        name = _SIGNALS[signals[0]] if signals else "SIGKILL"
        found = Judgement("machine", "killed", f"a process was killed with {name}", True, shown)
        return found.doubted("a lack of memory does that, but nothing proves it")

    def _alarm(self, kind: str) -> str | None:
        """One that came and went before an error in the code is not the cause."""
        if not self.log or not (line := self.log.alarms.get(kind)):
            return None
        shown = self.log.findings.excerpt
        is_near = bool(shown and ALARMS[kind].search(shown.text))
        return line if is_near or not (self.has_placed_error or self.tests_failed) else None

    def _said(self, part: str) -> str | None:
        return next((text for text in self.texts if part in text), None)

    def _first(self, verdict: Verdict, rules: tuple[_Rule, ...]) -> Judgement | None:
        for cause, reason, parts in rules:
            if text := next(filter(None, map(self._said, parts)), None):
                return Judgement(verdict, cause, reason, True, (text,))
        return None
