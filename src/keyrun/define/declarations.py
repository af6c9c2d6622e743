"""What the definitions declare, gathered and then checked as a whole."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from keyrun.define import fields, shards, values
from keyrun.define.deliveries import deliver
from keyrun.define.limits import MAX_TASKS
from keyrun.define.overrides import Declared, apply_overrides
from keyrun.define.values import Invalid
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.task import Definitions, Task
from keyrun.plan.graph import in_dependency_order
from keyrun.toolchains.lock import Timings

_NO_TESTS = (
    "NO TEST WAS FOUND, so a pass here says nothing about tests. Write one in .keyrun/ci.star, below discover(): "
    'task(name = "test", kind = "test", run = "./test.sh", inputs = ["."])'
)


class Declarations:
    def __init__(self, *, emitted: bool) -> None:
        self.notes: list[str] = []
        self.discovered = False
        self._emitted = emitted
        self._names: dict[str, Location] = {}
        self._tasks: dict[str, Declared] = {}
        self._checks: list[tuple[Location, list[Any]]] = []
        self._overrides: list[tuple[Location, list[Any]]] = []
        self._deliveries: dict[str, tuple[Location, list[Any]]] = {}
        self._discovers = False

    def add(self, what: str, at: Location, arguments: list[Any]) -> None:
        if self._emitted and what in ("check", "deliver", "discover"):
            hint = "Emitted tasks join their emitter's checks. Call it in .keyrun/*.star."
            raise DefinitionError("bad_emit", f"an emitted file cannot call {what}()", hint, at)
        if what == "override":
            self._overrides.append((at, arguments))
        elif what == "discover":
            self._discover(at, *arguments)
        elif what == "deliver":
            if known := self._deliveries.get(arguments[0]):
                message = f'the delivery "{arguments[0]}" is defined twice, first at {known[0]}'
                raise DefinitionError("duplicate_name", message, "Give each its own name.", at)
            self._deliveries[arguments[0]] = at, arguments
        elif first := self._names.get(name := arguments[0]):
            hint = "Give every task and check its own name."
            if at.line is None:
                hint, first, at = f'It is discovered: rename yours, or write override("{name}", …).', at, first
            raise DefinitionError("duplicate_name", f'"{name}" is defined twice, first at {first}', hint, at)
        elif what == "check":
            self._names[name] = at
            self._checks.append((at, arguments))
        else:
            self._names[name] = at
            self._tasks[name] = Declared(at, dict(zip(fields.TASK_FIELDS, arguments, strict=True)))

    def definitions(self, timings: Callable[[], Mapping[str, Timings]]) -> Definitions:
        apply_overrides(self._tasks, self._overrides)
        tasks = {}
        for name, (at, declared) in self._tasks.items():
            try:
                if declared["shards"] is None:
                    tasks[name] = fields.task(at, declared)
                else:
                    tasks |= {shard.name: shard for shard in _shards(at, declared, timings().get(name))}
                if len(tasks) > MAX_TASKS:
                    raise Invalid(f"its shards bring the tasks past {MAX_TASKS:,}", "Make fewer.", "limit")
            except Invalid as error:
                raise _placed(error, f'task "{name[:200]}"', at) from None
        if any(declared["shards"] for _, declared in self._tasks.values()):
            tasks = shards.with_every_shard(tasks)
        # Emitted tasks may depend on tasks that this file does not know. They are ordered when they join those.
        tasks = tasks if self._emitted else in_dependency_order(tasks)
        checks = {}
        for at, arguments in self._checks:
            with _about(f'check "{arguments[0][:200]}"', at):
                checks[arguments[0]] = fields.check(at, arguments, tasks)
        deliveries = []
        for name, (at, arguments) in self._deliveries.items():
            with _about(f'deliver "{name[:200]}"', at):
                deliveries.append(deliver(at, arguments, tasks))
        if self.discovered and not any(task.kind == "test" and task.recipe.level != "open" for task in tasks.values()):
            self.notes.append(_NO_TESTS)
        return Definitions(tasks, checks, tuple(dict.fromkeys(self.notes)), tuple(deliveries))

    def _discover(self, at: Location, only: list[str], excludes: list[str]) -> None:
        from keyrun.define.discovery.script import ECOSYSTEMS

        if self._discovers:
            raise DefinitionError("duplicate_name", "discover() is called twice", "Keep one call.", at)
        self._discovers = True
        with _about("discover()", at):
            for ecosystem in only:
                values.one_of("only", ecosystem, ECOSYSTEMS)
            for exclude in excludes:
                values.repository_path(exclude)


def _shards(at: Location, declared: dict[str, Any], timings: Timings | None) -> list[Task]:
    if (run := declared["sharded_run"]) is False:
        raise Invalid(
            "its rule cannot divide this command into shards",
            "Give it a `run` that reads KEYRUN_SHARD_INDEX and KEYRUN_SHARD_COUNT.",
        )
    has_own = run not in (None, True)
    task = fields.task(at, declared | {"run": run} if has_own else declared)
    return shards.split(task, declared["shards"], timings, follows_plan=has_own and "KEYRUN_SHARD_PLAN" in str(run))


@contextmanager
def _about(subject: str, at: Location) -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise _placed(error, subject, at) from None


def _placed(error: Invalid, subject: str, at: Location) -> DefinitionError:
    return DefinitionError(error.code, f"{subject}: {error.message}", error.hint, at)
