"""Running the interpreter over a tree's definitions, and answering what it asks."""

import json
import math
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from keyrun.define import DISCOVERED, messages
from keyrun.define.declarations import Declarations
from keyrun.define.limits import MAX_DECLARED_SIZE, MAX_LOAD_DEPTH, MAX_TASKS, WALL_LIMIT_S
from keyrun.define.tree import DefinitionsTree
from keyrun.define.values import Invalid
from keyrun.model.errors import DefinitionError, Location, MachineError
from keyrun.model.observer import Observer
from keyrun.model.task import Definitions
from keyrun.model.units import format_size


def evaluate(tree: DefinitionsTree, observer: Observer) -> Definitions:
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "keyrun.define.interpreter", *map(json.dumps, tree.entry_files())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        watchdog = _Watchdog(process)
        try:
            return _Evaluation(tree, observer, watchdog).follow(process)
        finally:
            watchdog.stop()
            process.kill()


class _Watchdog:
    """The interpreter's own limit is on processor time, which does not cover the globs that it has us match."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._deadline = time.monotonic() + WALL_LIMIT_S
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, args=(process,), daemon=True).start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        left, self._deadline = self._deadline - time.monotonic(), math.inf
        try:
            yield
        finally:
            self._deadline = time.monotonic() + left

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        while not self._stopped.wait(0.5):
            if time.monotonic() > self._deadline:
                process.kill()


class _Evaluation:
    def __init__(self, tree: DefinitionsTree, observer: Observer, watchdog: _Watchdog) -> None:
        self._tree = tree
        self._observer = observer
        self._watchdog = watchdog
        self._file = ""
        self._refusal: tuple[Invalid, str | None] | None = None
        """What we refused, and the label of the load() if it was one."""
        self._declarations = Declarations(emitted=tree.emitted is not None)
        self._discovered_from: Mapping[int, str] = {}

    def follow(self, process: subprocess.Popen[bytes]) -> Definitions:
        assert process.stdin and process.stdout
        room = MAX_DECLARED_SIZE
        while (line := process.stdout.readline(room)).endswith(b"\n"):
            room -= len(line)
            message = json.loads(line)
            if "done" in message:
                return self._declarations.definitions(lambda: self._tree.timings)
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
                    answer: dict[str, object] = {"value": self._answer(question, about)}
                except DefinitionError as error:
                    if error.at and error.code != "missing_file":
                        raise
                    self._refusal = Invalid(error.message, error.hint, error.code), None
                    answer = {"refused": True}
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
                    self._declarations.add(what, self._place(Location(path, line)), arguments)
            case {"note": text}:
                self._declarations.notes.append(text)
            case {"printed": text}:
                self._observer.warning(f"{self._file} printed: {text}")
            case {"too_many_tasks": _}:
                too_many = f"the definitions declare more than {MAX_TASKS:,} tasks"
                self._refusal = Invalid(too_many, "Make fewer, larger tasks.", "limit"), None
            case {"load_trail": trail, "label": label}:
                self._refusal = _load_refusal(trail), label
            case {"error": text}:
                mistake = self._error(text)
                mistake.at = mistake.at and self._place(mistake.at)
                raise mistake

    def _error(self, text: str) -> DefinitionError:
        if self._refusal is None:
            return messages.from_starlark(text, self._file)
        refusal, label = self._refusal
        at = messages.place_in(text, self._file)
        if label is not None:
            lines = enumerate(self._tree.source_of(self._file).split("\n"), 1)
            at = Location(self._file, next((n for n, line in lines if label in line.partition("#")[0]), None))
        return DefinitionError(refusal.code, refusal.message, refusal.hint, at)

    def _answer(self, question: str, about: str) -> object:
        if question not in ("inspect", "discover", "load", "source"):
            return self._tree.answer(question, about)
        with self._watchdog.paused():  # a large repository or a slow fetch is no fault of the definitions
            answer = self._tree.answer(question, about)
        if question == "discover":
            self._discovered_from = answer.sources
            self._declarations.discovered = True
            self._declarations.notes += answer.notes
        return answer

    def _place(self, at: Location) -> Location:
        """A discovered task stands where the file is that it follows from."""
        if at.path != DISCOVERED:
            return at
        lines = (line for line in range(at.line or 0, 0, -1) if line in self._discovered_from)
        return Location(self._discovered_from.get(next(lines, 0), "."))


def _load_refusal(trail: list[str]) -> Invalid:
    if trail[-1] in trail[:-1]:
        cycle = " -> ".join(trail[trail.index(trail[-1]) :])
        return Invalid(f"files load each other: {cycle}", "Move what they share to a third file.", "cycle")
    return Invalid(f"files load each other more than {MAX_LOAD_DEPTH} deep", "Load them more directly.", "limit")
