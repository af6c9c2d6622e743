"""The default branch's workflows, matched to the names that runs give their jobs."""

import base64
import fnmatch
import glob
import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from keyrun.insights.records import Facts, WorkflowFile
from keyrun.insights.values import Gap
from keyrun.model.errors import DefinitionError
from keyrun.workflows.placement import Placement, place
from keyrun.workflows.situations import Repository, Situation, pull_request
from keyrun.workflows.workflow import Job, Workflow, Workflows, read_workflows

Matcher = Callable[[str], bool]
Skip = Literal["occasion", "labels", "other", "unknown"]
"""With `occasion`, a push would run the job, and it was skipped for what started this run, such as an edit."""

_AFTER_FAILURE = re.compile(r"(?i)\b(?:always|cancelled|failure)\(")
_RESULTS = re.compile(r"(?i)\bneeds\s*\)|\bneeds\s*(?:\.[\w*-]+|\[[^\]]*\])\.result\b")
_ON_SUCCESS = re.compile(r"(?i)\.result\s*(?:==\s*'(?:success|skipped)'|!=\s*'(?:failure|cancelled)')")
"""Such a condition waits for good results, and reports none."""
_OCCASION = re.compile(r"(?i)\bevent\.(?:action|label\b|changes|review|requested_)")
_CHECKOUT = "actions/checkout@"


class Gate(NamedTuple):
    needs: Matcher
    has_code: bool


class Definitions:
    """Nothing is parsed until it is needed."""

    def __init__(self, facts: Facts) -> None:
        self._files = facts.files or ()
        about = facts.about
        self.repository = Repository(about.name, about.default_branch, about.is_private, facts.variables)
        self._too_large: dict[str, DefinitionError] = {}

    @cached_property
    def workflows(self) -> Workflows:
        return _parsed(self._files)

    def jobs(self) -> Iterator[tuple[Workflow, Job]]:
        return ((workflow, job) for workflow in self.workflows.by_path.values() for job in workflow.jobs)

    def placements(self, workflow: Workflow, situation: Situation) -> list[Placement]:
        try:
            return place(workflow, self.workflows, situation)
        except DefinitionError as error:
            self._too_large[workflow.path] = error
            return []

    def problems(self) -> list[Gap]:
        errors = (*self.workflows.problems, *self._too_large.values())
        return [Gap(error.code, f"{error.at}: {error.message.rpartition(' cannot be read: ')[2]}") for error in errors]

    def always_started(self, target: str, *, or_by_paths: bool) -> list[str]:
        """By each push to a pull request."""
        triggers = ((path, each.triggers.get("pull_request")) for path, each in self.workflows.by_path.items())
        return [
            path
            for path, on in triggers
            if on
            and {"opened", "synchronize"} <= set(on.types)
            and on.takes(target)
            and (or_by_paths or not on.has_path_filter)
        ]

    def why_skipped(self, path: str, name: str) -> Skip:
        workflow = self.workflows.by_path.get(path)
        jobs = {job.id.lower(): job for job in workflow.jobs} if workflow else {}
        named = [job for job in jobs.values() if _pattern(job) == glob.escape(name)]
        if not workflow or len(named := named or [job for job in jobs.values() if shown_as(job)(name)]) != 1:
            return "unknown"
        (job,) = named
        conditions = "\n".join(each.node["if"].text() for each in (job, *map(jobs.__getitem__, _needed(job, jobs))))
        if _OCCASION.search(conditions):
            placed = self.placements(workflow, pull_request(self.repository))
            if not placed or any(each.jobs[0] == job.id and each.runs is not False for each in placed):
                return "occasion"
        return "labels" if "pull_request.labels" in conditions else "other"

    def gate(self, path: str, name: str) -> Gate | None:
        """If the job is one that sums others up for a required check: it runs after failures, and reads results."""
        own, (caller, _, last) = self.workflows.by_path.get(path), name.rpartition(" / ")
        if found := own and _gate(own, name, ""):
            return found
        reusable = (each for each in self.workflows.by_path.values() if caller and "workflow_call" in each.triggers)
        gates = list(filter(None, (_gate(each, last, f"{caller} / ") for each in reusable)))
        return gates[0] if len(gates) == 1 else None


def _gate(workflow: Workflow, name: str, prefix: str) -> Gate | None:
    jobs = {job.id.lower(): job for job in workflow.jobs}
    named = [job for job in jobs.values() if _pattern(job) == glob.escape(name)]
    if len(named) != 1 or not _AFTER_FAILURE.search(named[0].node["if"].text()):
        return None
    texts = (str(each.content) for each in named[0].node.strings())
    if not any(
        _RESULTS.search(_ON_SUCCESS.sub("", text) if text == named[0].node["if"].text() else text) for text in texts
    ):
        return None
    needed = [shown_as(jobs[each]) for each in _needed(named[0], jobs)]
    return Gate(
        lambda other: other.startswith(prefix) and any(matches(other.removeprefix(prefix)) for matches in needed),
        any(step.uses.startswith(_CHECKOUT) for step in named[0].steps),
    )


def shown_as(job: Job) -> Matcher:
    """With the values of a matrix, or the jobs of a workflow that it calls, after the name."""
    name = _pattern(job)
    pattern = re.compile("|".join(fnmatch.translate(name + rest) for rest in ("", " (*", " / *")))
    return lambda shown: pattern.match(shown) is not None


def is_job(workflow: Workflow, job: Job) -> Callable[[str, str], bool]:
    """By a run's workflow and a job's name. A reusable workflow's jobs appear in the runs of its callers."""
    matches, is_reusable = shown_as(job), "workflow_call" in workflow.triggers
    return lambda path, name: (
        (path == workflow.path and matches(name))
        or (is_reusable and " / " in name and matches(name.rpartition(" / ")[2]))
    )


def _pattern(job: Job) -> str:
    pieces = job.node["name"].template() if job.node["name"].text() else [job.id]
    return "".join(glob.escape(piece) if isinstance(piece, str) else "*" for piece in pieces).strip()


def _needed(job: Job, jobs: dict[str, Job]) -> set[str]:
    """Also through others, which are skipped when what they need has failed."""
    found, waiting = set[str](), list(job.needs)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += jobs[name].needs
    return found


@lru_cache(16)
def _parsed(files: tuple[WorkflowFile, ...]) -> Workflows:
    return read_workflows({file.path: base64.b64decode(file.base64) for file in files})
