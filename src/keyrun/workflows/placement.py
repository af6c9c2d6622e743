"""Whether each job runs in a situation, and on what. Every job that runs is taken to pass."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from keyrun.model.errors import Location
from keyrun.workflows.document import Node, broken
from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.expressions.templates import sketch
from keyrun.workflows.expressions.values import (
    FAILING,
    FAILING_IF_REACHED,
    Partial,
    Unknown,
    Value,
    causes_of,
    either,
    member,
    truth,
    unknown,
)
from keyrun.workflows.matrix import Leg, legs
from keyrun.workflows.runs_on import Runner, possible_runners
from keyrun.workflows.situations import Situation
from keyrun.workflows.workflow import Job, Workflow, Workflows

# GitHub's limits.
MAX_CALL_DEPTH = 10
MAX_NAME = 100

MAX_PLACEMENTS = 10_000

_NOT_VALID = "a runs-on that is not valid"
_FAULTS = (_NOT_VALID, FAILING, FAILING_IF_REACHED)
_EMPTY_INPUTS: dict[str, Value] = {"boolean": False, "number": 0.0}


@dataclass(frozen=True)
class Placement:
    workflow: str
    """The path of the one that the event starts."""
    event: str
    jobs: tuple[str, ...]
    """The job's ID, after those of the jobs that call its workflow."""
    name: str
    """As GitHub shows it, with ? for what is not known."""
    runs: bool | None
    runs_depend_on: tuple[str, ...]
    runners: tuple[Runner, ...]
    """One if it is known, several if it is one of them, and none if it could be anything."""
    runners_depend_on: tuple[str, ...]
    variables: tuple[str, ...]
    """The `vars` that `runs-on` reads, also through the matrix or inputs."""
    at: Location
    comment: str
    chain: tuple[Job, ...] = field(default=(), compare=False, repr=False)
    """The jobs that `jobs` names."""
    legs: tuple[Leg, ...] = field(default=(), compare=False, repr=False)
    """Which of its matrix each of them is."""
    scope: Scope = field(default_factory=Scope, compare=False, repr=False)

    @property
    def fault(self) -> str | None:
        """Why GitHub would refuse it, if it would."""
        if self.runners == (Runner(()),):
            return "a runs-on that is empty"
        return next((cause for cause in self.runners_depend_on if cause.startswith(_FAULTS)), None)


@dataclass(frozen=True)
class _Call:
    """What a workflow's jobs take from the event, or from the job that calls it."""

    scope: Scope
    runs: Value
    paths: tuple[str, ...]
    jobs: tuple[Job, ...] = ()
    legs: tuple[Leg, ...] = ()
    names: tuple[str, ...] = ()
    input_variables: Mapping[str, frozenset[str]] = field(default_factory=dict)


def place(workflow: Workflow, workflows: Workflows, situation: Situation) -> list[Placement]:
    """The jobs of a workflow and of those that it calls. Empty if the situation does not start it."""
    found: list[Placement] = []
    for event in situation.events or workflow.triggers:
        trigger = workflow.triggers.get(event)
        if trigger and situation.starts(event, trigger):
            contexts = situation.contexts(event, trigger)
            assert isinstance(contexts["github"], dict)
            contexts["github"]["workflow"] = workflow.name
            runs = unknown("the paths that changed") if trigger.has_path_filter else True
            placer = _Placer(workflows, situation, event)
            found += itertools.islice(
                placer.jobs(workflow, _Call(Scope(contexts), runs, (workflow.path,))), MAX_PLACEMENTS + 1
            )
    if len(found) > MAX_PLACEMENTS:
        raise broken(Location(workflow.path), f"it expands to more than {MAX_PLACEMENTS:,} jobs")
    return found


@dataclass(frozen=True)
class _Placer:
    workflows: Workflows
    situation: Situation
    event: str

    def jobs(self, workflow: Workflow, call: _Call) -> Iterator[Placement]:
        ran: dict[str, Value] = {}
        # success() is false below a skipped job however far up that is, even if the jobs between ran.
        all_ran: dict[str, Value] = {}
        for job in workflow.jobs:
            succeeded = _all([all_ran[need] for need in job.needs])
            needs: dict[str, Value] = {need: _needed(need, ran[need]) for need in job.needs}
            status = {"success": succeeded, "failure": False, "cancelled": False}
            scope = replace(call.scope.having(needs=needs), status=status)
            ran[job.id.lower()] = runs = job.node["if"].as_condition(scope)
            all_ran[job.id.lower()] = _all([succeeded, runs])
            strategy = job.node["strategy"].value(scope)
            for leg in legs(member(strategy, "matrix") if isinstance(strategy, dict) else strategy):
                leg_scope = scope.having(matrix=leg.values)
                yield from self._leg(
                    job,
                    replace(
                        call,
                        scope=leg_scope,
                        runs=_all([call.runs, runs, Unknown(leg.doubts) if leg.doubts else True]),
                        jobs=(*call.jobs, job),
                        legs=(*call.legs, leg),
                        names=(*call.names, _name(job, leg, leg_scope)),
                    ),
                )

    def _leg(self, job: Job, call: _Call) -> Iterator[Placement]:
        node = job.node["uses" if job.uses else "runs-on"]
        called = self._called(job.uses, call) if job.uses else None
        if isinstance(called, Workflow):
            yield from self.jobs(called, _entering(called, job, call))
            return
        wanted = unknown(called) if called else node.value(call.scope)
        runners = possible_runners(wanted)
        yield Placement(
            workflow=call.paths[0],
            event=self.event,
            jobs=tuple(each.id for each in call.jobs),
            name=" / ".join(call.names),
            runs=truth(call.runs),
            runs_depend_on=tuple(sorted(causes_of(call.runs))),
            runners=runners,
            runners_depend_on=() if len(runners) == 1 else tuple(sorted(causes_of(wanted) or {_NOT_VALID})),
            variables=tuple(sorted(_variables(node, job, call))),
            at=node.at,
            comment=node.remark,
            chain=call.jobs,
            legs=call.legs,
            scope=call.scope,
        )

    def _called(self, uses: str, call: _Call) -> Workflow | str:
        """The workflow, or why it cannot be followed."""
        repository = self.situation.repository
        target, _, ref = uses.partition("@")
        own = f"{repository.name}/".lower()
        if target.lower().startswith(own) and ref.removeprefix("refs/heads/") == repository.default_branch:
            path = target[len(own) :]
        elif not ref:
            path = uses.removeprefix("./").removeprefix("$/")
        else:
            return f"{uses}, which is in another repository or commit"
        called = self.workflows.by_path.get(path)
        if not called or "workflow_call" not in called.triggers:
            return f"{path}, which is missing, broken or not reusable"
        if path in call.paths or len(call.paths) >= MAX_CALL_DEPTH:
            return f"{path}, which calls itself or is more than {MAX_CALL_DEPTH} calls deep"
        return called


def _all(conditions: list[Value]) -> Value:
    if any(truth(each) is False for each in conditions):
        return False
    causes = causes_of([each for each in conditions if truth(each) is None])
    return either((True, False), causes) if causes else True


def _needed(name: str, ran: Value) -> Value:
    if truth(ran) is False:
        return {"result": "skipped", "outputs": {}}
    result = "success" if truth(ran) else either(("success", "skipped"), causes_of(ran))
    return {"result": result, "outputs": Partial(f"needs.{name}.outputs")}


def _name(job: Job, leg: Leg, scope: Scope) -> str:
    pieces = job.node["name"].template()
    if any(not isinstance(piece, str) for piece in pieces):
        return sketch(pieces, scope).strip() or job.id
    name = job.node["name"].text() or job.id
    if label := leg.label():
        name = f"{name} ({label})"
        return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 3]}..."
    return name


def _entering(called: Workflow, job: Job, call: _Call) -> _Call:
    given = {name.lower(): node for name, node in job.node["with"].mapping().items()}
    inputs: dict[str, Value] = {}
    variables = {}
    for name, definition in called.triggers["workflow_call"].node["inputs"].mapping().items():
        node = given.get(name.lower(), definition["default"])
        value = node.value(call.scope)
        inputs[name] = _EMPTY_INPUTS.get(definition["type"].text(), "") if value is None else value
        variables[name.lower()] = _variables(node, job, call)
    scope = call.scope.having(inputs=inputs, matrix={})
    return replace(call, scope=scope, paths=(*call.paths, called.path), input_variables=variables)


def _variables(node: Node, job: Job, call: _Call) -> frozenset[str]:
    read = node.references()
    for key in [key for context, key in read if context == "matrix"]:
        read |= _matrix_references(job.node["strategy"], key.lower())
    found = {key.upper() for context, key in read if context == "vars" and key != "*"}
    return frozenset(found).union(
        *(call.input_variables.get(key.lower(), ()) for context, key in read if context == "inputs")
    )


def _matrix_references(strategy: Node, key: str) -> set[tuple[str, str]]:
    """What is read by the parts of a matrix that can set this key."""
    matrix = strategy["matrix"] if isinstance(strategy.content, dict) else strategy
    found: set[tuple[str, str]] = set()
    for entry in (matrix, *(matrix["include"].items() if isinstance(matrix.content, dict) else ())):
        is_spelled_out = isinstance(entry.content, dict) and key != "*"
        for node in (
            [each for name, each in entry.mapping().items() if name.lower() == key] if is_spelled_out else [entry]
        ):
            found |= node.references()
    return found
