"""Running the interpreter over a tree's definitions, and checking what they declare."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

from keyrun.define import fields, messages
from keyrun.define.limits import MAX_DECLARED_SIZE, MAX_LOAD_DEPTH, MAX_TASKS, WALL_LIMIT_S
from keyrun.define.tree import DefinitionsTree
from keyrun.define.values import Invalid
from keyrun.model.errors import DefinitionError, Location, MachineError
from keyrun.model.observer import Observer
from keyrun.model.task import Check, Definitions, Task
from keyrun.model.units import format_size
from keyrun.plan.graph import in_dependency_order


def evaluate(tree: DefinitionsTree, observer: Observer) -> Definitions:
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "keyrun.define.interpreter", *map(json.dumps, tree.entry_files())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        # Its own limit is on processor time, which does not cover the globs that it has us match.
        watchdog = threading.Timer(WALL_LIMIT_S, process.kill)
        watchdog.start()
        try:
            return _Evaluation(tree, observer).follow(process)
        finally:
            watchdog.cancel()
            process.kill()


class _Evaluation:
    def __init__(self, tree: DefinitionsTree, observer: Observer) -> None:
        self._tree = tree
        self._observer = observer
        self._file = ""
        self._refusal: tuple[Invalid, str | None] | None = None
        """What we refused, and the label of the load() if it was one."""
        self._names: dict[str, Location] = {}
        self._tasks: dict[str, Task] = {}
        self._checks: list[tuple[Location, list[Any]]] = []

    def follow(self, process: subprocess.Popen[bytes]) -> Definitions:
        assert process.stdin and process.stdout
        room = MAX_DECLARED_SIZE
        while (line := process.stdout.readline(room)).endswith(b"\n"):
            room -= len(line)
            message = json.loads(line)
            if "done" in message:
                return self._definitions()
            self._handle(message, process.stdin)
        at = Location(self._file)
        if len(line) == room:
            message = f"the tasks take more than {format_size(MAX_DECLARED_SIZE)} to write down"
            raise DefinitionError("limit", message, messages.LESS_WORK, at)
        if not self._file:
            raise MachineError("no_interpreter", "the Starlark interpreter did not start", "Reinstall keyrun.")
        out_of_time = -process.wait() in (signal.SIGKILL, signal.SIGXCPU)
        raise messages.out_of_time(at) if out_of_time else messages.out_of_memory(at)

    def _handle(self, message: dict[str, Any], answers: IO[bytes]) -> None:
        match message:
            case {"ask": question, "about": about}:
                try:
                    answer: dict[str, object] = {"value": self._tree.answer(question, about)}
                except Invalid as refusal:
                    self._refusal = refusal, json.loads(about)[1] if question == "load" else None
                    answer = {"refused": True}
                with suppress(BrokenPipeError):
                    answers.write(json.dumps(answer).encode() + b"\n")
                    answers.flush()
            case {"evaluating": path}:
                self._file = path
            case {"declared": declarations}:
                for what, path, line, arguments in declarations:
                    self._declare(what, Location(path, line), arguments)
            case {"printed": text}:
                self._observer.warning(f"{self._file} printed: {text}")
            case {"too_many_tasks": _}:
                too_many = f"the definitions declare more than {MAX_TASKS:,} tasks"
                self._refusal = Invalid(too_many, "Make fewer, larger tasks.", "limit"), None
            case {"load_trail": trail, "label": label}:
                self._refusal = _load_refusal(trail), label
            case {"error": text}:
                raise self._error(text)

    def _error(self, text: str) -> DefinitionError:
        if self._refusal is None:
            return messages.from_starlark(text, self._file)
        refusal, label = self._refusal
        at = messages.place_in(text, self._file)
        if label is not None:
            lines = enumerate(self._tree.read_text(self._file).split("\n"), 1)
            at = Location(self._file, next((n for n, line in lines if label in line.partition("#")[0]), None))
        return DefinitionError(refusal.code, refusal.message, refusal.hint, at)

    def _declare(self, what: str, at: Location, arguments: list[Any]) -> None:
        name = arguments[0]
        if first := self._names.get(name):
            message = f'"{name}" is defined twice, first at {first.path}:{first.line}'
            raise DefinitionError("duplicate_name", message, "Give every task and check its own name.", at)
        self._names[name] = at
        if what == "check":
            self._checks.append((at, arguments))
            return
        try:
            self._tasks[name] = fields.task(at, arguments)
        except Invalid as error:
            raise DefinitionError(error.code, f'task "{name[:200]}": {error.message}', error.hint, at) from None

    def _definitions(self) -> Definitions:
        tasks = in_dependency_order(self._tasks)
        checks: dict[str, Check] = {}
        for at, arguments in self._checks:
            name = arguments[0]
            try:
                checks[name] = fields.check(at, arguments, tasks)
            except Invalid as error:
                raise DefinitionError(error.code, f'check "{name[:200]}": {error.message}', error.hint, at) from None
        return Definitions(tasks, checks)


def _load_refusal(trail: list[str]) -> Invalid:
    if trail[-1] in trail[:-1]:
        cycle = " -> ".join(trail[trail.index(trail[-1]) :])
        return Invalid(f"files load each other: {cycle}", "Move what they share to a third file.", "cycle")
    return Invalid(f"files load each other more than {MAX_LOAD_DEPTH} deep", "Load them more directly.", "limit")
