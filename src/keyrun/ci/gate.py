"""What a change must pass, by its target's word, and whether it has touched the yardstick. No I/O."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from keyrun.define.tree import FOLDER_NAME
from keyrun.model.files import is_within, path_text
from keyrun.model.task import Definitions, unsharded

UNRELATED = "it shares no history with the default branch"
"""With no merge base, nothing shows that the definitions are the target's."""

_LISTED = 100


def required_checks(at_target: Definitions | None, target: str) -> list[str]:
    """Where the target marks none as required, all that run before a merge are."""
    checks = [check for check in (at_target.checks.values() if at_target else ()) if not check.post_merge]
    marked = [check for check in checks if any(fnmatchcase(target, pattern) for pattern in check.required_on)]
    return [check.name for check in marked or checks]


def definition_changes(
    paths: Iterable[bytes],
    files_read: Collection[str],
    at_base: Definitions | None,
    own: Definitions | None,
    required: list[str],
) -> list[str]:
    """`files_read` are those that the target's definitions load or read. Broken definitions fail by themselves."""
    changed = (path for path in map(path_text, paths) if is_within(path, FOLDER_NAME) or path in files_read)
    found = [f"it changes {path}" for path in changed]
    if at_base and own:
        dropped = _members(at_base, required) - _members(own, required)
        found += map(dropping, sorted({task for _, task in dropped}))
    return found[:_LISTED]


def dropping(task: str) -> str:
    return f'it drops the required task "{task}"'


def _members(definitions: Definitions, required: list[str]) -> set[tuple[str, str]]:
    everything = [name for name, task in definitions.tasks.items() if task.recipe.level != "open"]
    members: set[tuple[str, str]] = set()
    for name in required or [""]:
        check = definitions.checks.get(name)
        members |= {(name, unsharded(task)) for task in (check.always + check.if_affected if check else everything)}
    return members
