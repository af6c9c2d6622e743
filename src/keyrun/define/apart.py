"""Analysing a fork's tree in a process of its own. A thread cannot be stopped, and one slow regex halts them all."""

import math
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from keyrun.define.analysing import Analysed, analyse
from keyrun.define.analysis.view import Memory, View
from keyrun.define.limits import MEMORY_LIMIT, set_limit
from keyrun.define.values import Invalid
from keyrun.model.errors import KeyrunError, MachineError
from keyrun.model.ids import GitId
from keyrun.model.units import format_size
from keyrun.plan.inputs import Selector
from keyrun.source.objects import Objects
from keyrun.source.repository import Repository

_OUT_OF_MEMORY = 3
_HINT = "Look for a huge file, or a pattern with many wildcards. If there is none, a member can push it to a branch."


class Apart:
    """Each tree of the repository in `folder` gets `seconds` of processor time."""

    def __init__(self, folder: str, seconds: float) -> None:
        self._folder = folder
        self._seconds = math.ceil(seconds)
        self._process: subprocess.Popen[bytes] | None = None
        self._refused: dict[GitId, Invalid] = {}

    def analyse(self, root: GitId, question: str, about: str, memory: Memory) -> Analysed:
        """Scans of files are taken from `memory`, and added to it."""
        if root in self._refused:
            raise self._refused[root]
        scans = {} if self._process else memory.scans
        self._process = process = self._process or self._start()
        assert process.stdin and process.stdout
        try:
            pickle.dump((root, question, about, scans), process.stdin)
            process.stdin.flush()
            answer, scans = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            self.close()
            self._refused[root] = self._refusal(status)
            raise self._refused[root] from None
        memory.scans.update(scans)
        memory.scans_used.update(scans)
        if isinstance(answer, Analysed):
            return answer
        kind, args, fields = answer
        error: Exception = kind.__new__(kind, *args)
        vars(error).update(fields)
        raise error

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:  # it ends with its input, and waits for its git
                pass

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", __name__, self._folder, str(self._seconds)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def _refusal(self, status: int) -> Invalid:
        """Any other end is the machine's fault, and is worth another try."""
        spent = {-signal.SIGXCPU: f"{self._seconds} s", _OUT_OF_MEMORY: f"{format_size(MEMORY_LIMIT)} of memory"}
        if status not in spent:
            message = f"the process that reads a fork's files ended with status {status}"
            raise MachineError("no_analysis", message, "The server's log has the details.")
        return Invalid(f"reading this fork's files to find its tasks takes more than {spent[status]}", _HINT, "limit")


def _serve(objects: Objects, seconds: int) -> None:
    memory, current = Memory({}), None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        root, question, about, scans = pickle.load(sys.stdin.buffer)
        memory.scans.update(scans)
        if root != current:
            current, view = root, View(Selector(objects, root), objects, memory)
            set_limit(resource.RLIMIT_CPU, math.ceil(time.process_time()) + seconds)
        try:
            answer: object = analyse(view, question, about)
        except (KeyrunError, Invalid) as error:
            answer = type(error), error.args, vars(error)  # pickle would call their constructors wrongly
        if _peak_memory() > MEMORY_LIMIT:
            raise MemoryError
        pickle.dump((answer, {scan: memory.scans[scan] for scan in memory.scans_used}), sys.stdout.buffer)
        sys.stdout.buffer.flush()
        memory.scans_used.clear()


def _peak_memory() -> int:
    """getrusage() would start from the server's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def main() -> None:
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)
    set_limit(resource.RLIMIT_CORE, 0)
    # Readers of Python take a MemoryError for code that nests too deeply. With room to spare, an answer that a real one
    # has spoilt shows by its peak. RLIMIT_AS would also count the packs that git maps.
    set_limit(resource.RLIMIT_DATA, MEMORY_LIMIT * 5 // 4)
    try:
        with closing(Objects(Repository(sys.argv[1]), ())) as objects:
            _serve(objects, int(sys.argv[2]))
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)


if __name__ == "__main__":
    main()
