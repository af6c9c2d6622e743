"""Giving each GPU to one task at a time, across processes."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from keyrun.model.errors import Canceled, MachineError
from keyrun.store.locks import FileLock

_POLL_S = 0.1


def take_gpus(
    count: int, present: Sequence[int], folder: str, cancel: threading.Event, cleanup: ExitStack
) -> list[int]:
    if len(present) < count:
        message = f"the task needs gpus = {count}, and this machine has {len(present)}"
        raise MachineError("no_gpu", message, "Run it on a server with such a worker: `keyrun run --remote`.")
    while True:
        with ExitStack() as held:
            taken = []
            for gpu in present:
                if lock := FileLock.try_take(os.path.join(folder, f"gpu-{gpu}.lock")):
                    held.enter_context(lock)
                    taken.append(gpu)
                if len(taken) == count:
                    cleanup.enter_context(held.pop_all())
                    return taken
        if cancel.wait(_POLL_S):
            raise Canceled
