"""Workflows, their jobs and their steps, checked as far as is needed to reason about them."""

import graphlib
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from keyrun.model.errors import DefinitionError, Location
from keyrun.workflows.document import Node, broken, read_document
from keyrun.workflows.triggers import Trigger, read_triggers

FOLDER = ".github/workflows"


@dataclass(frozen=True)
class Step:
    name: str
    uses: str
    run: str
    node: Node


@dataclass(frozen=True)
class Job:
    id: str
    needs: tuple[str, ...]
    """In lower case, as IDs are compared."""
    uses: str
    """The reusable workflow that it calls, in place of steps."""
    steps: tuple[Step, ...]
    node: Node


@dataclass(frozen=True)
class Workflow:
    path: str
    name: str
    triggers: Mapping[str, Trigger]
    jobs: tuple[Job, ...]
    """Each after those that it needs."""
    node: Node


@dataclass(frozen=True)
class Workflows:
    by_path: Mapping[str, Workflow]
    problems: tuple[DefinitionError, ...]
    """One for each file that could not be read."""


def is_workflow(path: str) -> bool:
    return posixpath.dirname(path) == FOLDER and path.endswith((".yml", ".yaml"))


def read_workflows(files: Mapping[str, bytes]) -> Workflows:
    """From a repository's files by path. Those that GitHub would not look at are left out."""
    workflows, problems = {}, []
    for path in sorted(filter(is_workflow, files)):
        try:
            workflows[path] = read_workflow(files[path], path)
        except DefinitionError as error:
            problems.append(error)
    return Workflows(workflows, tuple(problems))


def read_workflow(data: bytes, path: str) -> Workflow:
    root = read_document(data, path)
    for key in ("on", "jobs"):
        if not root[key].content:
            raise broken(root[key].at, f'it has no "{key}"')
    for key in ("run-name", "env", "concurrency"):
        root[key].references()
    jobs: dict[str, Job] = {}
    for name, node in root["jobs"].mapping().items():
        if name.lower() in jobs:
            raise broken(node.at, f"the job {name} is given twice")
        jobs[name.lower()] = _job(name, node)
    return Workflow(path, root["name"].text() or path, read_triggers(root["on"]), _in_order(jobs, path), root)


def _job(name: str, node: Node) -> Job:
    uses = node["uses"].text()
    if not uses and not node["runs-on"].content:
        raise broken(node.at, f'the job {name} has neither "runs-on" nor "uses"')
    _check_expressions(node)
    steps = []
    for step in node["steps"].items():
        _check_expressions(step)
        steps.append(Step(step["name"].text(), step["uses"].text(), step["run"].text(), step))
    if not isinstance(node["strategy"].content, str):
        node["strategy"].mapping()
    for key in ("name", "uses"):
        node[key].text()
    node["with"].mapping()
    return Job(name, tuple(need.lower() for need in node["needs"].texts()), uses, tuple(steps), node)


def _check_expressions(node: Node) -> None:
    node["if"].template(is_condition=True)
    for key, inner in node.mapping().items():
        if key not in ("if", "steps"):
            inner.references()


def _in_order(jobs: Mapping[str, Job], path: str) -> tuple[Job, ...]:
    for job in jobs.values():
        if missing := [need for need in job.needs if need not in jobs]:
            raise broken(job.node["needs"].at, f"{job.id} needs {missing[0]}, and there is no such job")
    order = graphlib.TopologicalSorter(dict.fromkeys(jobs, ()))
    for name, job in jobs.items():
        order.add(name, *job.needs)
    try:
        return tuple(jobs[name] for name in order.static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        at = Location(path, jobs[cycle[0]].node["needs"].at.line)
        raise broken(at, f"its jobs need each other: {' → '.join(cycle)}") from None
