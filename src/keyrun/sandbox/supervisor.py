"""Watching a running sandbox, and telling what the task did from what the machine did to it."""

import threading
import time
from collections.abc import Callable

from keyrun.model.errors import MachineError
from keyrun.sandbox.limits import Usage
from keyrun.sandbox.protocol import NOT_EXECUTABLE, NOT_FOUND, Ending, Job
from keyrun.store import disk

TICK_S = 0.1

_STALL_S = 1.0
"""A longer gap between two looks means that we were suspended, with the task blocked on its log."""
_READING_ALLOWED_S = 10.0
"""A task waits while we read its log, which is not its fault. Bounded, so that endless output still times out."""
_FILLS_IN_A_TICK = 1 << 30
_NO_SPACE = b"o space left on device"
"""Go and Node spell it with a small n."""
_FIRST_WORDS = 2000
"""Enough of the output to hold bubblewrap's own complaint, which it writes in pieces."""


class Supervisor:
    def __init__(self, job: Job, log: Callable[[bytes], None]) -> None:
        self._job = job
        self._log = log
        self._ending: Ending = "exited"
        self._first_words = self._last_words = b""
        self._spoke_of_space = False
        self._reading_s = self._deadline = 0.0
        self._least_free = disk.free_bytes(job.workspace.folder)

    def follow(self, wait: Callable[[float], bool], is_exceeded: Callable[[], bool], cancel: threading.Event) -> None:
        """Returns when the command has ended, or has to be. `wait` takes seconds, and says whether it has ended."""
        looked = time.monotonic()
        self._deadline = looked + self._job.timeout_s
        while not wait(max(0, min(self._deadline + self._reading_s, looked + TICK_S) - time.monotonic())):
            now = time.monotonic()
            if now - looked > _STALL_S:
                self.excuse(now - looked - TICK_S)
            if now >= self._deadline + self._reading_s:
                self._ending = "timeout"
                return
            if now >= looked + TICK_S:
                looked = now
                if cancel.is_set() or self._disk_was_full() or is_exceeded():
                    return

    def excuse(self, seconds: float) -> None:
        self._deadline += seconds

    @property
    def has_timed_out(self) -> bool:
        return self._ending == "timeout"

    def may_have_filled(self, least_free: int) -> bool:
        """A tool that deletes its partial file can fill a disk and free it again between two looks."""
        return least_free < (_FILLS_IN_A_TICK if self._spoke_of_space else disk.MIN_FREE)

    def conclude(self, exit_code: int | None, usage: Usage, cancel: threading.Event) -> tuple[Ending, int | None]:
        """Called when every process is gone."""
        # Even if it exited by itself: the signal that stops us may have reached it too.
        if cancel.is_set():
            return "canceled", None
        if usage.killed_by_host:
            hint = "Run fewer tasks at once with --jobs, or free some memory."
            raise MachineError("host_out_of_memory", "the machine ran out of memory and killed the task", hint)
        if self._disk_was_full():
            return "disk_full", exit_code
        if usage.out_of_memory:
            return "out_of_memory", exit_code
        if self._ending != "exited" or exit_code is not None or usage.hit_process_limit:
            return self._ending, exit_code
        said = self._first_words.decode(errors="replace").strip()
        if said.startswith("bwrap: execvp "):
            return "exited", NOT_FOUND if said.endswith("No such file or directory") else NOT_EXECUTABLE
        message = f"the sandbox failed: {said if said.startswith('bwrap:') else 'it was killed from outside'}"
        raise MachineError("sandbox_failed", message, "Run `keyrun doctor`, then try again.")

    def hear(self, data: bytes) -> None:
        self._first_words += data[: _FIRST_WORDS - len(self._first_words)]
        recent = self._last_words + data
        self._spoke_of_space = self._spoke_of_space or _NO_SPACE in recent
        self._last_words = recent[-len(_NO_SPACE) :]
        began = time.monotonic()
        self._log(data)
        self._reading_s = min(_READING_ALLOWED_S, self._reading_s + time.monotonic() - began)

    def _disk_was_full(self) -> bool:
        self._least_free = min(self._least_free, disk.free_bytes(self._job.workspace.folder))
        return self.may_have_filled(self._least_free)
