"""Checking a call of deliver()."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from keyrun.define import values
from keyrun.define.values import Invalid
from keyrun.model.errors import Location, did_you_mean
from keyrun.model.task import ENVIRONMENT_NAME, Deliver, Task
from keyrun.plan.graph import with_dependencies

_MAX_ARTIFACTS = 50
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
"""Of a repository's name, in the OCI distribution specification."""


def deliver(at: Location, fields: Sequence[Any], tasks: Mapping[str, Task]) -> Deliver:
    name, listed, environment, on = fields
    values.one_of("on", on, ["verified", "manual"])
    if not re.fullmatch(ENVIRONMENT_NAME, environment):
        raise Invalid(f"{environment[:200]!r} cannot name an environment", 'Use letters, digits, ".", "_" and "-".')
    if not 0 < len(listed) <= _MAX_ARTIFACTS:
        raise Invalid(f"it must have 1 to {_MAX_ARTIFACTS} artifacts", "List the tasks whose outputs are delivered.")
    artifacts: dict[str, str] = {}
    for given, task in listed:
        _check_task(task, tasks)
        image = "-".join(re.findall("[a-z0-9]+", task.lower())) if given is None else given
        if image in artifacts or len(image) > 100 or not re.fullmatch(f"{_PART}(?:/{_PART})*", image):
            hint = 'Give each its own, in lower case: artifacts = {"web": task}.'
            raise Invalid(f'{image[:200]!r} cannot be the name of "{task}" in a registry', hint)
        artifacts[image] = task
    return Deliver(values.name(name), at, tuple(artifacts.items()), environment, on)


def _check_task(name: str, tasks: Mapping[str, Task]) -> None:
    if name not in tasks:
        raise Invalid(f'there is no task "{name}"', did_you_mean(name, tasks, "Define it."), "unknown_task")
    if not tasks[name].recipe.outputs:
        raise Invalid(f'"{name}" has no outputs', "Deliver the task that builds the files or the image.")
    if keeper := next((task for task in with_dependencies(tasks, [name]).values() if task.recipe.secrets), None):
        message = f'"{keeper.name}" has secrets, which could end up in what is delivered'
        raise Invalid(message, "The server pushes it. Give that its login with `keyrun environment set`.")
