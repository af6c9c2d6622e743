"""The default branch's workflows, matched to the names that runs give their jobs."""

import base64
import fnmatch
import glob
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache

from keyrun.insights.records import Facts, WorkflowFile
from keyrun.insights.values import Gap
from keyrun.model.errors import DefinitionError
from keyrun.workflows.placement import Placement, place
from keyrun.workflows.situations import Repository, Situation
from keyrun.workflows.workflow import Job, Workflow, Workflows, read_workflows

Matcher = Callable[[str], bool]

_AFTER_FAILURE = re.compile(r"(?i)\b(?:always|cancelled|failure)\(")
_RESULTS = re.compile(r"(?i)\bneeds\s*\)|\bneeds\s*(?:\.[\w*-]+|\[[^\]]*\])\.result\b")
_CHECKOUT = "actions/checkout@"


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

    def reported_on(self, path: str, name: str) -> Matcher | None:
        """If the job is one that sums up others for a required check, which those are.

        It runs even after they failed, reads their results, and has no code to test."""
        workflow = self.workflows.by_path.get(path)
        jobs = {job.id.lower(): job for job in workflow.jobs} if workflow else {}
        named = [job for job in jobs.values() if _pattern(job) == glob.escape(name)]
        if len(named) != 1 or not _AFTER_FAILURE.search(named[0].node["if"].text()):
            return None
        (gate,) = named
        with suppress(DefinitionError):
            reads_results = any(_RESULTS.search(str(each.content)) for each in gate.node.strings())
            if reads_results and not any(step.uses.startswith(_CHECKOUT) for step in gate.steps):
                needed = [shown_as(jobs[each]) for each in _needed(gate, jobs)]
                return lambda other: any(matches(other) for matches in needed)
        return None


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
