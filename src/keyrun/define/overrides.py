"""`override()`: changing tasks that were declared elsewhere, before their fields are checked."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from keyrun.model.errors import DefinitionError, Location, did_you_mean
from keyrun.plan.graph import matching


class Declared(NamedTuple):
    at: Location
    fields: dict[str, Any]
    """The arguments of task()."""


def apply_overrides(tasks: dict[str, Declared], overrides: Iterable[tuple[Location, list[Any]]]) -> None:
    """In the order in which they were written."""
    skipped: dict[str, Location] = {}
    for at, (pattern, changes, extras, skip) in overrides:
        names = matching(pattern, tasks)
        if not names:
            hint = did_you_mean(pattern, tasks, "`keyrun plan '*'` lists the tasks. Is discover() called?")
            hint = (
                "Overrides apply before a task is divided, so leave out the shard's number." if "#" in pattern else hint
            )
            raise DefinitionError("unknown_task", f'override(): no task matches "{pattern}"', hint, at)
        for name in names:
            if changes or any(extras.values()):
                tasks[name] = Declared(at, _changed(tasks[name].fields, changes, extras))
            if skip:
                skipped[name] = at
            elif skip is not None:
                skipped.pop(name, None)
    if skipped:
        _remove(tasks, skipped)


def dep_names(deps: Iterable[str | dict[str, str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(dep if isinstance(dep, str) else dep["name"] for dep in deps))


def _changed(fields: dict[str, Any], changes: dict[str, Any], extras: dict[str, list[Any]]) -> dict[str, Any]:
    changed = fields | changes
    changed["env"] = fields["env"] | changed["env"]
    if "run" in changes:
        changed["sharded_run"] = changes.get("sharded_run")
    if "inputs" in changes:
        # A rule's command cannot work without the files that the rule generates.
        handles = [item | {"generated_only": True} for item in fields["inputs"] if isinstance(item, dict)]
        changed["inputs"] = changes["inputs"] + [item for item in handles if "literal" not in item]
    return changed | {field: changed[field] + added for field, added in extras.items()}


def _remove(tasks: dict[str, Declared], skipped: dict[str, Location]) -> None:
    """Shared tasks go with the last task that needed them."""

    def needed() -> set[str]:
        return {dep for _, fields in tasks.values() for dep in dep_names(fields["deps"] + fields["after"])}

    helpers = {name for name in needed() if name in tasks and tasks[name].fields["shared"]}
    unwanted = set(skipped)
    while unwanted:
        for name in unwanted:
            del tasks[name]
        unwanted = (helpers & tasks.keys()) - needed()
    for name, (_, fields) in tasks.items():
        fields["after"] = [other for other in dep_names(fields["after"]) if other not in skipped]
        if dep := next((dep for dep in dep_names(fields["deps"]) if dep in skipped), None):
            hint = f'Skip it too, or give it other deps with override("{name}", deps = […]).'
            raise DefinitionError("unknown_task", f'task "{name}" needs "{dep}", which is skipped', hint, skipped[dep])
