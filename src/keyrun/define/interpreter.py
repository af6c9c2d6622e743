"""Evaluates Starlark, as a process of its own: a definition can crash it or never end.

It writes JSON lines to stdout. Those that ask for a file or a glob are answered on stdin; the
repository is not otherwise within its reach.
"""

import json
import os
import re
import resource
import signal
import sys
import time
from functools import cache
from typing import Any

import starlark

from keyrun.define import DISCOVERED
from keyrun.define.limits import (
    CPU_LIMIT_S,
    MAX_LOAD_DEPTH,
    MAX_PRINTS,
    MAX_TASKS,
    MEMORY_LIMIT,
    TASKS_PER_EXTRA_S,
    set_limit,
)

PRELUDE = "@keyrun//prelude"

_BATCH = 500
_FRAME = re.compile(r"^ +\* (.+):(\d+), in ", re.MULTILINE)
_EXTENSIONS = ("CallStack", "EnumType", "Filter", "Json", "Map", "Partial", "RecordType", "StructType", "Typing")


class Refusal(Exception):
    """Stops the evaluation. The parent words the error."""


def send(**message: object) -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
    sys.stdout.buffer.flush()


@cache
def ask(question: str, about: str) -> Any:
    send(ask=question, about=about)
    answer = json.loads(sys.stdin.buffer.readline())
    if "refused" in answer:
        raise Refusal("refused")
    return answer["value"]


class Interpreter:
    def __init__(self) -> None:
        self._dialect = starlark.Dialect.extended()
        self._dialect.enable_types = starlark.DialectTypes.ENABLE
        self._dialect.enable_f_strings = True
        extensions = [getattr(starlark.LibraryExtension, name) for name in _EXTENSIONS]
        self._globals = starlark.Globals.extended_by(extensions)
        self._deadline = time.monotonic() + CPU_LIMIT_S
        self._modules: dict[str, starlark.FrozenModule] = {}
        self._loading: list[str] = []
        self._declared: list[object] = []
        self._count = self._prints = 0
        self._shared: dict[str, list[list[Any]]] = {}
        self._remembered: dict[str, object] = {}
        self._rehearsing = False
        self.discovery: object = None
        """The arguments of discover(), if it was called."""

        with open(os.path.join(os.path.dirname(__file__), "prelude.star"), encoding="utf-8") as stream:
            source = stream.read()
        self._shared_at = re.findall(r"^ {8}(\w+): ", source.partition("\ndef task(")[2], re.MULTILINE).index("shared")
        prelude = starlark.Module()
        prelude.add_callable("_task", self._task)
        prelude.add_callable("_rehearse", lambda: setattr(self, "_rehearsing", True))
        prelude.add_callable("_override", lambda stack, fields: self._declare("override", stack, fields))
        prelude.add_callable("_discover", self._discover)
        prelude.add_callable("_check", lambda stack, fields: self._declare("check", stack, fields))
        prelude.add_callable("_deliver", lambda stack, fields: self._declare("deliver", stack, fields))
        prelude.add_callable("_glob", lambda patterns: ask("glob", json.dumps(patterns)))
        prelude.add_callable("_read_file", lambda path: ask("read_file", path))
        starlark.eval(prelude, starlark.parse(PRELUDE, source, self._dialect), self._globals)
        self._prelude = prelude.freeze()
        names = re.findall(r"^(?:def )?([A-Za-z]\w*)(?:\(| =)", source, re.MULTILINE)
        self._import_prelude = f"load({', '.join(map(json.dumps, [PRELUDE, *names]))})"

    def evaluate(self, path: str, source: str | None = None) -> starlark.FrozenModule:
        """Once for each file, however often it is loaded."""
        if path in self._modules:
            return self._modules[path]
        self._loading.append(path)
        send(evaluating=path)
        tree = starlark.parse(path, ask("source", path) if source is None else source, self._dialect)
        loaded = {PRELUDE: self._prelude}
        for label in (load.module_id for load in tree.loads()):
            target = ask("load", json.dumps([path, label]))
            if target in self._loading or len(self._loading) >= MAX_LOAD_DEPTH:
                send(load_trail=[*self._loading, target], label=label)
                raise Refusal("refused")
            loaded[label] = self.evaluate(target)
            send(evaluating=path)
        loader = starlark.FileLoader(loaded.__getitem__)
        module = starlark.Module()
        module.add_callable("print", self._print)
        if path.startswith("@keyrun//"):
            module.add_callable("inspect", lambda *question: ask("inspect", json.dumps(question)))
            module.add_callable("recall", self._remembered.get)  # a frozen module can keep nothing itself
            module.add_callable("remember", self._remembered.setdefault)
            module.add_callable("note", lambda text: send(note=text))
        starlark.eval(module, starlark.parse(PRELUDE, self._import_prelude, self._dialect), self._globals, loader)
        options = starlark.EvalOptions(check_cancelled=self._is_out_of_time)
        starlark.eval_with(options, module, tree, self._globals, loader)
        self._loading.pop()
        self._modules[path] = module.freeze()
        return self._modules[path]

    def flush(self) -> None:
        send(declared=self._declared)
        self._declared = []

    def _is_out_of_time(self) -> bool:
        # The wall clock is much cheaper to read, and never behind the processor's.
        return time.monotonic() > self._deadline and time.process_time() > _seconds_allowed(self._count)

    def _task(self, stack: str, fields: list[Any]) -> str:
        """Returns the task's name."""
        name: str = fields[0]
        if self._rehearsing:
            self._rehearsing = False
            return name
        if fields[self._shared_at]:
            variants = self._shared.setdefault(name, [])
            is_new = fields not in variants
            variants += [fields] * is_new
            number = variants.index(fields) + 1
            name += f":{number}" * (number > 1)
            if not is_new:
                return name
        self._declare("task", stack, [name, *fields[1:]])
        return name

    def _discover(self, stack: str, arguments: list[object]) -> None:
        self.discovery = arguments
        self._declare("discover", stack, arguments)

    def _declare(self, what: str, stack: str, fields: list[object]) -> None:
        self._count += 1
        if self._count > MAX_TASKS:
            send(too_many_tasks=True)
            raise Refusal("refused")
        frames = [frame for frame in _FRAME.findall(stack) if not frame[0].startswith("@")]
        path, line = frames[-1] if frames else (self._loading[0], 1)  # a library may declare tasks as it loads
        self._declared.append([what, path, int(line), fields])
        if self._count % TASKS_PER_EXTRA_S == 0:
            set_limit(resource.RLIMIT_CPU, _seconds_allowed(self._count) + 1)
        if len(self._declared) >= _BATCH:
            self.flush()

    def _print(self, *values: object) -> None:
        self._prints += 1
        if self._prints <= MAX_PRINTS:
            send(printed=" ".join(map(str, values))[:1000])


def _seconds_allowed(tasks: int) -> int:
    return CPU_LIMIT_S + tasks // TASKS_PER_EXTRA_S


def main() -> None:
    # Built-in functions cannot be cancelled, and nothing else bounds memory.
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)
    set_limit(resource.RLIMIT_CPU, CPU_LIMIT_S + 1)
    set_limit(resource.RLIMIT_AS, MEMORY_LIMIT)
    set_limit(resource.RLIMIT_CORE, 0)
    interpreter = Interpreter()
    try:
        for path in map(json.loads, sys.argv[1:]):
            interpreter.evaluate(path)
        if interpreter.discovery or not sys.argv[1:]:
            interpreter.flush()  # has the arguments checked
            interpreter.evaluate(DISCOVERED, ask("discover", json.dumps(interpreter.discovery or [[], []]))[0])
        interpreter.flush()
        send(done=True)
    except (starlark.StarlarkError, Refusal) as error:
        send(error=str(error)[:100_000])
    os._exit(0)  # freeing a large heap takes longer than building it


if __name__ == "__main__":
    main()
