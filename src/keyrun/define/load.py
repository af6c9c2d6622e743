"""A tree's definitions, cached by the IDs of all that they looked at and by the answers that their rules got."""

import marshal
import os
import sys
from collections.abc import Collection, Mapping
from functools import cached_property
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any, NamedTuple

from keyrun.define.tree import DefinitionsTree, FileSets
from keyrun.define.values import Invalid
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.files import Node
from keyrun.model.ids import Digest, canonical_json, digest_of
from keyrun.model.observer import Observer
from keyrun.model.task import Check, Definitions, Deliver, Needs, Patterns, Recipe, Service, Task
from keyrun.store.store import Store

if TYPE_CHECKING:
    from keyrun.define.analysis.view import Memory

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_CODE = ("define", "model", "plan")
_SPARE_SCANS = 20_000
"""Scans of blobs that this tree lacks are kept for other branches, up to this many."""


class Evaluated(NamedTuple):
    files: dict[str, Node | None]
    globs: tuple[tuple[Any, Digest], ...]
    answers: dict[tuple[str, str], Digest]
    definitions: Definitions
    """Its inputs still hold handles in place of what rules found."""


class Loader:
    """One for all the trees of a session, so that each costs only what differs from the last."""

    def __init__(
        self, store: Store, checkout: str, observer: Observer, evaluated: dict[str, Evaluated] | None = None
    ) -> None:
        """Loaders of one repository may share `evaluated`."""
        self._store = store
        self._checkout = checkout
        self._observer = observer
        self._evaluated = {} if evaluated is None else evaluated
        self._memory: Memory | None = None
        self._scans_stored = 0
        self.files_read: Collection[str] = ()
        """By the definitions that were loaded last."""
        self.keeps = True
        """Whether to store what it works out. A walk through history would only push out what is in use."""

    def load(self, tree: DefinitionsTree) -> Definitions:
        """With the emitted file in place of the repository's own, if the tree has one."""
        if tree.has_own_pins:  # they follow from no file, so the result must not be cached
            from keyrun.define.evaluate import evaluate

            return _bound(evaluate(tree, self._observer), tree.file_sets())
        entries = tree.entry_ids()
        name = self._name(entries or self._checkout)
        sets_name = self._name([entries, tree.root])
        evaluated = self._evaluated.get(name) or self._recall(name)
        if not (evaluated and _reads_hold(evaluated, tree)):
            evaluated = self._evaluate(name, tree)
        elif evaluated.answers and (sets := self._recall_sets(sets_name, evaluated)) is not None:
            self.files_read = evaluated.files.keys()
            return _bound(evaluated.definitions, sets)
        elif not _answers_hold(evaluated, tree):
            evaluated = self._evaluate(name, tree)
        self._evaluated[name] = evaluated
        self.files_read = evaluated.files.keys()
        if not evaluated.answers:
            return evaluated.definitions
        if self.keeps:
            self._store.remember(sets_name, marshal.dumps((evaluated.answers, tree.file_sets())))
            self._keep_scans()
        return _bound(evaluated.definitions, tree.file_sets())

    def memory(self) -> "Memory":
        if self._memory is None:
            from keyrun.define.analysis.view import Memory

            stored = self._store.recall(self._name(["scans", self._checkout]))
            self._memory = Memory(marshal.loads(stored) if stored else {})
            self._scans_stored = len(self._memory.scans)
        return self._memory

    def _evaluate(self, name: str, tree: DefinitionsTree) -> Evaluated:
        from keyrun.define.evaluate import evaluate

        tree.answers_seen.clear()
        definitions = evaluate(tree, self._observer)
        evaluated = Evaluated(
            dict(tree.files_seen), _plain(tuple(tree.globs_seen.items())), dict(tree.answers_seen), definitions
        )
        if self.keeps:
            tasks, checks, *rest = definitions
            plain = _plain((tuple(tasks.values()), tuple(checks.values()), *rest))
            self._store.remember(name, marshal.dumps((*evaluated[:3], *plain)))
        return evaluated

    def _recall(self, name: str) -> Evaluated | None:
        if (memo := self._store.recall(name)) is None:
            return None
        files, globs, answers, tasks, checks, notes, listed = marshal.loads(memo)
        deliveries = tuple(Deliver(name, Location._make(at), *rest) for name, at, *rest in listed)
        definitions = Definitions(
            {t[0]: _task(*t) for t in tasks}, {c[0]: _check(*c) for c in checks}, notes, deliveries
        )
        return Evaluated(files, globs, answers, definitions)

    def _recall_sets(self, name: str, evaluated: Evaluated) -> FileSets | None:
        """Those of a tree that has been analysed before."""
        answers, sets = marshal.loads(memo) if (memo := self._store.recall(name)) else (None, None)
        return sets if answers == evaluated.answers else None

    def _keep_scans(self) -> None:
        memory = self.memory()
        if len(memory.scans) > self._scans_stored:
            self._scans_stored = len(memory.scans)
            spare = [scan for scan in memory.scans if scan not in memory.scans_used][-_SPARE_SCANS:]
            kept = {scan: memory.scans[scan] for scan in (*spare, *memory.scans_used)}
            self._store.remember(self._name(["scans", self._checkout]), marshal.dumps(kept))

    def _name(self, subject: object) -> str:
        return digest_of(canonical_json([self._code_version, subject]))

    @cached_property
    def _code_version(self) -> Digest:
        """Changes whenever the code that evaluates definitions is replaced or edited."""
        stamps: list[object] = [sys.hexversion]
        folders = [os.path.join(_PACKAGE, folder) for folder in _CODE]
        starlark = PathFinder.find_spec("starlark")
        folders += [os.path.dirname(starlark.origin)] if starlark and starlark.origin else []
        for folder in folders:
            with os.scandir(folder) as listing:
                entries = sorted((entry for entry in listing if entry.name != "__pycache__"), key=lambda e: e.name)
            folders += [entry.path for entry in entries if entry.is_dir()]
            stamps += [(e.name, e.stat().st_size, e.stat().st_ctime_ns) for e in entries if e.is_file()]
        return digest_of(canonical_json(stamps))


def _reads_hold(evaluated: Evaluated, tree: DefinitionsTree) -> bool:
    return all(tree.selector.node(path) == node for path, node in evaluated.files.items()) and all(
        digest_of(canonical_json(tree.glob(Patterns(*wanted)))) == digest for wanted, digest in evaluated.globs
    )


def _answers_hold(evaluated: Evaluated, tree: DefinitionsTree) -> bool:
    """In the order in which they were asked: a later question may make no sense once an earlier answer differs."""
    try:
        for question, digest in evaluated.answers.items():
            tree.answer(*question)
            if tree.answers_seen[question] != digest:
                return False
    except (DefinitionError, Invalid):
        return False  # evaluating gives the error its place
    return True


def _bound(definitions: Definitions, sets: FileSets) -> Definitions:
    return definitions._replace(tasks={name: _with_sets(task, sets) for name, task in definitions.tasks.items()})


def _with_sets(task: Task, sets: Mapping[str, Any]) -> Task:
    inputs = task.inputs
    if not inputs.handles:
        return task
    found = tuple(path for handle, whole in inputs.handles if whole for path in sets[handle][0])
    generated = tuple(file for handle, _ in inputs.handles for file in sets[handle][1]) + inputs.generated
    return task._replace(inputs=inputs._replace(found=found, generated=generated, handles=()))


def _plain(value: tuple[Any, ...]) -> tuple[Any, ...]:
    """marshal takes no named tuples. It is used because it reads tuples back fast, and runs no code."""
    return tuple([_plain(item) if item and isinstance(item, tuple) else item for item in value])


def _task(name: str, kind: Any, at: Any, recipe: Any, inputs: Any, needs: Any, *rest: Any) -> Task:
    made = Recipe._make(recipe)
    if made.services:
        made = made._replace(services=tuple(map(Service._make, made.services)))
    return Task(name, kind, Location._make(at), made, Patterns._make(inputs), Needs._make(needs), *rest)


def _check(name: str, at: Any, *rest: Any) -> Check:
    return Check(name, Location._make(at), *rest)
