"""Drafting each job of each workflow, and keeping count of what became of every step."""

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from keyrun.insights.prices import OTHER_SYSTEMS, system_of
from keyrun.migrate.draft.starlark import Leg
from keyrun.migrate.draft.steps import Outcome, Reader
from keyrun.migrate.draft.tasks import Shaper, slug
from keyrun.migrate.draft.toolchains import Toolchains
from keyrun.migrate.draft.work import Artifact, LeftOut
from keyrun.migrate.values import Remark, remark
from keyrun.model.errors import DefinitionError, Location
from keyrun.workflows import situations
from keyrun.workflows.document import Node
from keyrun.workflows.expressions.templates import references
from keyrun.workflows.expressions.values import Unknown, is_primitive, parts, text, truth
from keyrun.workflows.placement import Placement, place
from keyrun.workflows.workflow import Job, Workflow, Workflows

Occasion = Literal["pull_request", "main", "other"]

_PRECEDENCE = ("unmatched", "converted", "skipped")


@dataclass
class Drafted:
    """One job, with all of its matrix."""

    name: str
    at: Location
    checks: set[Occasion] = field(default_factory=set)
    legs: list[Leg] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    gating: list[str] = field(default_factory=list)
    """Those of its tasks that must pass."""
    ends: list[str] = field(default_factory=list)
    """What a job that needs it depends on."""
    artifacts: list[Artifact] = field(default_factory=list)
    to_do: list[Remark] = field(default_factory=list)


class Drafter:
    def __init__(
        self,
        workflows: Workflows,
        repository: situations.Repository,
        catalogue: Toolchains,
        setbacks: Mapping[str, Sequence[str]],
    ) -> None:
        """`setbacks` says why a job's drafts have not planned. After one it uses no rule; after two it is left out."""
        self._workflows, self._repository, self._catalogue, self._setbacks = workflows, repository, catalogue, setbacks
        self._outcomes: dict[tuple[str, str, int], Outcome] = {}
        self._names: set[str] = set()
        self.jobs: list[Drafted] = []
        self.notes: list[Remark] = []
        self.dry: list[Remark] = []
        self.problems: list[Remark] = []
        for workflow in workflows.by_path.values():
            try:
                self._workflow(workflow)
            except DefinitionError as error:
                self.problems.append(remark(error.at or Location(workflow.path), error.message))

    def steps(self) -> Iterator[tuple[Location, Outcome]]:
        """A call of a workflow that cannot be followed counts as one."""
        for path, workflow in self._workflows.by_path.items():
            for job in workflow.jobs:
                never = Outcome("skipped", "no event that was tried starts its job")
                yield from (
                    (step.node.at, self._outcomes.get((path, job.id, n), never)) for n, step in enumerate(job.steps)
                )
                if (
                    job.uses
                    and job.uses.removeprefix("./") not in self._workflows.by_path
                    and (path, job.id, -1) not in self._outcomes
                ):
                    yield (
                        job.node["uses"].at,
                        Outcome("unmatched", f"it calls {job.uses}, whose steps are not in this repository"),
                    )

    def _workflow(self, workflow: Workflow) -> None:
        on: list[tuple[Occasion, situations.Situation]] = [
            ("pull_request", situations.pull_request(self._repository)),
            ("pull_request", situations.branch_push(self._repository)),  # its checks are the pull request's too
            ("main", situations.main(self._repository)),
            ("other", situations.other(self._repository)),
        ]
        placed: dict[tuple[str, ...], dict[Occasion, list[Placement]]] = {}
        for occasion, situation in on:
            for each in place(workflow, self._workflows, situation):
                found = placed.setdefault(each.jobs, {})
                self._outcomes |= {(job.node.at.path, job.id, -1): Outcome("converted") for job in each.chain[:-1]}
                if each.runs is not False and each.event == (found.get(occasion) or [each])[0].event:
                    found.setdefault(occasion, []).append(each)
        stem = self._unique(slug(posixpath.splitext(posixpath.basename(workflow.path))[0]) or "workflow")
        done: dict[tuple[str, ...], Drafted] = {}
        needed = {
            need
            for occasions in placed.values()
            for legs in occasions.values()
            for job in legs[0].chain
            for need in job.needs
        }
        for ids, occasions in placed.items():
            if occasions:
                done[tuple(each.lower() for each in ids)] = self._job(stem, occasions, done, needed)
        self.jobs += done.values()

    def _job(
        self,
        stem: str,
        occasions: Mapping[Occasion, list[Placement]],
        done: Mapping[tuple[str, ...], Drafted],
        needed: Collection[str],
    ) -> Drafted:
        legs = next(iter(occasions.values()))
        first, job = legs[0], legs[0].chain[-1]
        drafted = Drafted(self._unique(":".join([stem, *map(slug, first.jobs)])), job.node.at, set(occasions))
        wanted = [
            (*(each.lower() for each in first.jobs[:n]), need)
            for n, caller in enumerate(first.chain)
            for need in caller.needs
        ]
        before = [each for ids, each in done.items() if any(ids[: len(start)] == start for start in wanted)]
        deps, offered = (
            [*dict.fromkeys(name for each in before for name in each.ends)],
            [a for each in before for a in each.artifacts],
        )
        on_linux = [leg for leg in legs if not job.uses and self._is_on_linux(leg, job)]
        for leg, label in zip(on_linux, _labels(on_linux), strict=True):
            try:
                is_needed = any(each.lower() in needed for each in leg.jobs)
                self._leg(drafted, leg, label, deps, offered, is_alone=len(on_linux) == 1, is_needed=is_needed)
            except LeftOut as why:
                self._leave_out(leg, job, str(why))
        if not drafted.tasks:
            drafted.ends, drafted.artifacts = deps, offered
        elif drafted.checks - {"other"} and (doubts := set(first.runs_depend_on) - {"the paths that changed"}):
            self.notes.append(remark(job.node.at, f"the tasks of {job.id} run whatever {min(doubts)} is"))
        return drafted

    def _leg(
        self,
        drafted: Drafted,
        leg: Placement,
        label: str,
        deps: list[str],
        offered: list[Artifact],
        *,
        is_alone: bool,
        is_needed: bool,
    ) -> None:
        job, setbacks = leg.chain[-1], self._setbacks.get(drafted.name, ())
        if len(setbacks) > 1:
            raise LeftOut(f"its draft does not plan: {setbacks[-1]}")
        workflow = self._workflows.by_path[job.node.at.path]
        reader = Reader(job.node, workflow.node, leg.scope, self._catalogue, offered, is_alone=is_alone)
        outcomes, work = reader.read(), reader.work
        shaper = Shaper(
            work, f"{drafted.name}:{label}" if label else drafted.name, f"{job.id} {leg.name}", deps, self._catalogue
        )
        calls = shaper.calls(may_use_rules=not setbacks, may_have_outputs=is_alone or not is_needed)
        names = [call.name for call in calls if not call.binds]
        if calls := calls + shaper.dry_calls(names):
            drafted.legs.append(Leg(label, calls))
        drafted.tasks += names
        drafted.ends += names
        if leg.event == "pull_request_target" or truth(job.node["continue-on-error"].value(leg.scope)) is True:
            why = "it may fail, or judges no pull request's code"
            self.notes += [remark(job.node.at, f"{name} is in no check: {why}") for name in names]
        else:
            drafted.gating += names
        drafted.artifacts += work.artifacts
        self.notes += work.notes
        self.dry += [remark(each.at, "it publishes or deploys, so its task only prints it") for each in work.dry]
        unmatched = [
            remark(step.node.at, each.reason)
            for step, each in zip(job.steps, outcomes, strict=True)
            if each.state == "unmatched" or (each.state == "skipped" and not _is_for_other_legs(step.node))
        ]
        drafted.to_do += [each for each in (*unmatched, *work.notes) if each not in drafted.to_do]
        self._count(job, outcomes)

    def _is_on_linux(self, leg: Placement, job: Job) -> bool:
        """A runner that cannot be told is taken to be."""
        systems = {system_of(each.labels) for each in leg.runners}
        if systems and "linux" not in systems:
            self._leave_out(
                leg,
                job,
                f"it runs on {' or '.join(sorted(OTHER_SYSTEMS[each] for each in systems))}, and tasks run on Linux",
            )
        return not systems or "linux" in systems

    def _leave_out(self, leg: Placement, job: Job, reason: str) -> None:
        self._count(job, [Outcome("skipped", f"its job is left out: {reason}")] * len(job.steps))
        if any(each.values for each in leg.legs):
            self.notes.append(remark(job.node.at, f"part of the matrix of {job.id} is left out: {reason}"))

    def _count(self, job: Job, outcomes: Sequence[Outcome]) -> None:
        for number, outcome in enumerate(outcomes):
            known = self._outcomes.setdefault(key := (job.node.at.path, job.id, number), outcome)
            self._outcomes[key] = min(known, outcome, key=lambda each: _PRECEDENCE.index(each.state))

    def _unique(self, name: str) -> str:
        name = next(
            each
            for each in (name, *(f"{name}-{n}" for n in range(2, len(self._names) + 4)))
            if each not in self._names | {"dry", "install"}
        )
        self._names.add(name)
        return name


def _is_for_other_legs(step: Node) -> bool:
    read = {context for context, _ in references(step["if"].template(is_condition=True))}
    return bool(read) and read <= {"matrix", "runner"}


def _labels(legs: Sequence[Placement]) -> list[str]:
    """The values that tell them apart."""
    if len(legs) == 1:
        return [""]
    tables = [
        {
            (n, key): value
            for n, leg in enumerate(each.legs)
            if isinstance(leg.shown, dict)
            for key, value in leg.shown.items()
        }
        for each in legs
    ]
    telling = [
        key
        for key in dict.fromkeys(key for table in tables for key in table)
        if len({repr(table.get(key)) for table in tables}) > 1
    ]
    words = (
        [
            text(part)
            for key in telling
            for part in parts(table.get(key))
            if is_primitive(part) and not isinstance(part, Unknown)
        ]
        for table in tables
    )
    labels = [slug("-".join(dict.fromkeys(each))) or "default" for each in words]
    return [label if labels.count(label) == 1 else f"{label}-no{n}" for n, label in enumerate(labels, 1)]
