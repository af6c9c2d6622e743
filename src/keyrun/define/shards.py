"""A task with `shards` becomes several. Nothing decides the split but the tree, the definition and the lock."""

import math
from collections.abc import Mapping

from keyrun.define import values
from keyrun.define.limits import MAX_SHARDS
from keyrun.define.values import Invalid
from keyrun.model import contract
from keyrun.model.task import Task
from keyrun.plan.graph import named
from keyrun.toolchains.lock import Timings

AUTO_SHARD_S = 60
AUTO_UNTIMED, AUTO_MOST = 2, 32
_PLAN = ".keyrun/shard-plan"


def split(task: Task, shards: int | str, timings: Timings | None, *, follows_plan: bool) -> list[Task]:
    if isinstance(shards, str):
        values.one_of("shards", shards, ["auto"])
        shards = max(1, min(AUTO_MOST, math.ceil(timings.seconds / AUTO_SHARD_S))) if timings else AUTO_UNTIMED
    count = values.within("shards", shards, 1, MAX_SHARDS)
    if task.recipe.outputs:
        raise Invalid(
            "a task with shards cannot have outputs", "Build them in a task of their own, and add that to deps."
        )
    env, inputs = dict(task.recipe.env) | {"KEYRUN_SHARD_COUNT": str(count)}, task.inputs
    if follows_plan and timings and timings.tests:
        env["KEYRUN_SHARD_PLAN"] = f"{contract.WORKSPACE}/{_PLAN}"
        inputs = inputs._replace(generated=(*inputs.generated, (_PLAN, _plan(timings.tests, count))))
    made = []
    for index in range(count):
        recipe = task.recipe._replace(env=tuple(sorted((env | {"KEYRUN_SHARD_INDEX": str(index)}).items())))
        made.append(task._replace(name=f"{task.name}#{index + 1}", recipe=recipe, inputs=inputs))
    return made


def with_every_shard(tasks: dict[str, Task]) -> dict[str, Task]:
    """To depend on a task is to depend on all of its shards."""

    def spread(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(shard for name in names for shard in named(name, tasks) or [name])

    return {name: task._replace(deps=spread(task.deps), after=spread(task.after)) for name, task in tasks.items()}


def _plan(seconds: Mapping[str, float], count: int) -> str:
    """The slowest first, each to the shard with least to do."""
    loads, lines = [0.0] * count, []
    for unit in sorted(seconds, key=lambda unit: (-seconds[unit], unit)):
        index = loads.index(min(loads))
        loads[index] += seconds[unit]
        lines.append(f"{index}\t{unit}\n")
    return "".join(lines)
