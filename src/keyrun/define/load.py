"""A tree's definitions, cached by the IDs of all that they looked at."""

import marshal
import os
import sys
from importlib.machinery import PathFinder
from typing import Any

from keyrun.define.tree import FOLDER_NAME, DefinitionsTree
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.observer import Observer
from keyrun.model.task import Check, Definitions, Needs, Patterns, Recipe, Service, Task
from keyrun.plan.inputs import Selector
from keyrun.store.store import Store

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def load_definitions(tree: DefinitionsTree, selector: Selector, store: Store, observer: Observer) -> Definitions:
    entries = [(path, selector.node(path)) for path in tree.entry_files()]
    if not entries:
        hint = f'Create {FOLDER_NAME}/ci.star, such as: task(name = "test", run = "./test.sh", inputs = ["."])'
        raise DefinitionError("no_definitions", f"this tree has no {FOLDER_NAME}/*.star file", hint)
    name = digest_of(canonical_json([_code_version(), entries]))
    if (memo := store.recall(name)) is not None:
        files, globs, tasks, checks = marshal.loads(memo)
        if all(selector.node(path) == node for path, node in files.items()) and all(
            digest_of(canonical_json(tree.glob(Patterns(*wanted)))) == digest for wanted, digest in globs
        ):
            return Definitions({task[0]: _task(*task) for task in tasks}, {c[0]: _check(*c) for c in checks})

    from keyrun.define.evaluate import evaluate

    definitions = evaluate(tree, observer)
    seen = (tree.files_seen, _plain(tuple(tree.globs_seen.items())))
    store.remember(name, marshal.dumps((*seen, *(_plain(tuple(part.values())) for part in definitions))))
    return definitions


def _code_version() -> list[object]:
    """Changes whenever the code that evaluates definitions is replaced or edited."""
    stamps: list[object] = [sys.hexversion]
    folders = [os.path.join(_PACKAGE, layer) for layer in ("define", "model", "plan")]
    starlark = PathFinder.find_spec("starlark")
    for folder in folders + ([os.path.dirname(starlark.origin)] if starlark and starlark.origin else []):
        with os.scandir(folder) as entries:
            stamps += sorted((e.name, e.stat().st_size, e.stat().st_ctime_ns) for e in entries if e.is_file())
    return stamps


def _plain(value: tuple[Any, ...]) -> tuple[Any, ...]:
    """marshal takes no named tuples. It is used because it reads tuples back fast, and runs no code."""
    return tuple([_plain(item) if item and isinstance(item, tuple) else item for item in value])


def _task(name: str, kind: Any, at: Any, recipe: Any, inputs: Any, needs: Any, deps: Any) -> Task:
    made = Recipe._make(recipe)
    if made.services:
        made = made._replace(services=tuple(map(Service._make, made.services)))
    return Task(name, kind, Location._make(at), made, Patterns._make(inputs), Needs._make(needs), deps)


def _check(name: str, at: Any, *rest: Any) -> Check:
    return Check(name, Location._make(at), *rest)
