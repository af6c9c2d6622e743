"""The task graph: order, closure and what a target names."""

import fnmatch
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence, Set

from keyrun.model.errors import DefinitionError, UsageError, did_you_mean
from keyrun.model.ids import Fingerprint
from keyrun.model.task import Definitions, Task, unsharded


def in_dependency_order(tasks: Mapping[str, Task]) -> dict[str, Task]:
    """Refuses unknown dependencies and cycles."""
    ordered: dict[str, Task] = {}
    for first in tasks.values():
        trail = {first.name: iter(first.deps)}
        while trail:
            name = next(reversed(trail))
            dep = next((dep for dep in trail[name] if dep not in ordered), None)
            if dep is None:
                ordered[name] = tasks[name]
                trail.popitem()
            elif dep not in tasks:
                hint = did_you_mean(dep, tasks.keys() - {name}, "Define that task, or take it out of deps.")
                message = f'task "{name}" depends on "{dep}", which is not a task'
                raise DefinitionError("unknown_task", message, hint, tasks[name].at)
            elif dep in trail:
                names = list(trail)
                cycle = " -> ".join([*names[names.index(dep) :], dep])
                hint = "Take one of these dependencies out of deps."
                raise DefinitionError("cycle", f"tasks depend on each other: {cycle}", hint, tasks[dep].at)
            else:
                trail[dep] = iter(tasks[dep].deps)
    return ordered


def with_dependencies(tasks: Mapping[str, Task], names: Iterable[str]) -> dict[str, Task]:
    needed = set(names)
    for task in reversed(list(tasks.values())):
        if task.name in needed:
            needed.update(task.deps)
    return {name: task for name, task in tasks.items() if name in needed}


def with_warmers(tasks: Mapping[str, Task], names: Collection[str]) -> dict[str, Task]:
    """With dependencies, and with any sealed task that fills a cache for several of them."""
    chosen = with_dependencies(tasks, names)
    awaited = Counter(
        name
        for task in chosen.values()
        for name in task.after
        if name in tasks and name not in chosen and set(tasks[name].recipe.caches) & set(task.recipe.caches)
    )
    wanted = (tasks[name] for name, count in awaited.items() if count > 1)
    # What only a warmer needs could fail a run that would have passed without it.
    warmers = [task.name for task in wanted if task.recipe.level == "sealed" and chosen.keys() >= set(task.deps)]
    return with_dependencies(tasks, [*names, *warmers]) if warmers else chosen


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """A task's name also stands for its shards."""
    return named(pattern, names) or [
        name
        for name in names
        if fnmatch.fnmatchcase(name, pattern) or ("#" in name and fnmatch.fnmatchcase(unsharded(name), pattern))
    ]


def named(name: str, names: Collection[str]) -> list[str]:
    """That task, or its shards."""
    if name in names:
        return [name]
    return list(itertools.takewhile(names.__contains__, (f"{name}#{number}" for number in itertools.count(1))))


def resolve_targets(definitions: Definitions, targets: Sequence[str]) -> tuple[set[str], set[str], list[str]]:
    """Returns the tasks that are wanted in any case, those wanted only if affected, and the targets that match none."""
    tasks, checks = definitions.tasks, definitions.checks
    if not targets:
        return {name for name, task in tasks.items() if task.recipe.level != "open"}, set(), []
    always: set[str] = set()
    if_affected: set[str] = set()
    unknown = []
    for target in targets:
        if target in tasks:
            always.add(target)
        elif check := checks.get(target):
            always.update(check.always)
            # After a merge, hits do the skipping: else a docs commit on top of a red one would pass.
            (always if check.post_merge else if_affected).update(check.if_affected)
        elif matched := matching(target, tasks):
            always.update(matched)
        else:
            unknown.append(target)
    return always, if_affected - always, unknown


def unknown_target(target: str, known: Iterable[str]) -> UsageError:
    hint = did_you_mean(target, known, "`keyrun plan '*'` lists every task.")
    return UsageError("unknown_target", f'no task or check matches "{target}"', hint)


def affected(tasks: Mapping[str, Task], now: Mapping[str, Fingerprint], at_base: Mapping[str, Fingerprint]) -> Set[str]:
    """An open task can change with no commit, and so can all that is built on it.

    What a declared task fetches and what an emitter's tasks read are in no fingerprint either.
    """
    found: set[str] = set()
    for name, task in tasks.items():
        if task.recipe.level == "open" or now[name] != at_base.get(name) or not found.isdisjoint(task.deps):
            found.add(name)
    return found | {name for name, task in tasks.items() if task.recipe.level == "declared" or task.recipe.emits}
