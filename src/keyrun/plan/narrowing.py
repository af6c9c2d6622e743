"""From a replay's misses to the inputs that cost most, and to what might be done about them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from keyrun.model.files import is_within
from keyrun.model.task import Task
from keyrun.plan.replay import Cause

LISTED = 10

Misses = Mapping[str, Mapping[frozenset[Cause], int]]

_RARELY_READ = re.compile(
    r"(?:.*?/)??(?:\.(?:changeset|circleci|github|vscode)|assets|bench(?:es|marks?|suite)?|changelogs?|ci|docs?|examples?|scripts|(?:web)?site)(?=/)"
    r"|.*\.(?:adoc|md|png|rst|svg)$|(?:.*/)?(?:\.[\w.-]+|[A-Z_-]+(?:\.txt)?)$"
)
_MACHINERY = re.compile(r"(?:^|/)(?:keyrun-|_keyrun/|\.keyrun/out/)")
"""Files that rules generate from others, which are then among the causes too."""
_CODE = re.compile(r"\.(?:go|rs|py|[cm]?[jt]sx?)$")
_DEPENDENCIES = re.compile(
    r"(?:.*/)?(?:.*[.-]lock(?:\.\w+)?|go\.(?:mod|sum|work)|Cargo\.toml|package\.json|pyproject\.toml|.*requirements.*)"
)


class CostlyInput(NamedTuple):
    kind: str
    """As for the reasons of a miss."""
    name: str
    misses: int
    sole_misses: int
    """Those with no other cause."""
    tasks: int
    advice: str


class Narrowing(NamedTuple):
    exclude: str
    tasks: list[str]
    hits_gained: int
    overrides: list[str]


def costly_inputs(misses: Misses) -> list[CostlyInput]:
    total: Counter[Cause] = Counter()
    sole: Counter[Cause] = Counter()
    tasks = defaultdict(set)
    for task, counts in misses.items():
        for causes, count in counts.items():
            for cause in (cause for cause in causes if not _MACHINERY.search(cause[1]) or len(causes) == 1):
                total[cause] += count
                sole[cause] += count * (len(causes) == 1)
                tasks[cause].add(task)
    worst = sorted(total, key=lambda cause: (-total[cause], cause))[:LISTED]
    return [CostlyInput(*c, total[c], sole[c], len(tasks[c]), _advice(*c, len(tasks[c]))) for c in worst]


def narrowings(misses: Misses, tasks: Mapping[str, Task]) -> list[Narrowing]:
    """Exclusions that would have made hits by themselves. Only a person can say that a task never reads the files."""
    gains: dict[str, Counter[str]] = defaultdict(Counter)
    for name in misses.keys() & tasks.keys():
        for causes, count in misses[name].items():
            parts = {_doubtful_part(path, tasks[name]) if kind == "input" else None for kind, path in causes}
            if len(parts) == 1 and (part := parts.pop()):
                gains[part][name] += count
    best = sorted(gains, key=lambda part: (-gains[part].total(), part))[:LISTED]
    return [
        Narrowing(
            part, sorted(gains[part]), gains[part].total(), [_override(name, part) for name in sorted(gains[part])]
        )
        for part in best
    ]


def _doubtful_part(path: str, task: Task) -> str | None:
    if path in task.inputs.paths or _DEPENDENCIES.fullmatch(path):
        return None
    if task.inputs.found and _CODE.search(path):
        return None  # its rule followed an import to it
    if match := _RARELY_READ.match(path):
        return None if is_within(task.name.partition(":")[2] or task.recipe.workdir, match[0]) else match[0]
    takes_everything = "" in task.inputs.paths or not {"*", "**"}.isdisjoint(task.inputs.globs)
    top = path.partition("/")[0]
    return top if takes_everything and top != task.recipe.workdir.partition("/")[0] else None


def _override(task: str, path: str) -> str:
    name, exclusion = (json.dumps(text, ensure_ascii=False) for text in (task, f"!{path}"))
    return f"override({name}, extra_inputs = [{exclusion}])"


def _advice(kind: str, name: str, tasks: int) -> str:
    if kind == "uncached":
        return 'an open task is never a hit; make it "declared" or "sealed"'
    if kind != "input":
        return ""
    if _DEPENDENCIES.fullmatch(name):
        return "update dependencies and versions in fewer commits"
    if _RARELY_READ.match(name):
        return "exclude it if it is never read"
    return f"{tasks} tasks take it; move what changes often to where fewer do" if tasks > 1 else ""
