"""Giving each GPU to one task at a time, across processes."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from keyrun.model.environment import ANY_GPU
from keyrun.model.errors import Canceled, MachineError
from keyrun.sandbox.gpus import host_gpus
from keyrun.store.locks import FileLock

_POLL_S = 0.1


def gpus_here(passed_through: str | None) -> dict[int, str]:
    """Each one's kind. A machine that names a kind in KEYRUN_VM_GPU offers only those that it passes through."""
    if passed_through is None:
        return host_gpus()
    from keyrun.sandbox.vm.passthrough import free_gpus

    return dict.fromkeys(range(len(free_gpus())), passed_through)


def gpus_of_kind(kind: str, present: Mapping[int, str]) -> list[int]:
    fitting = [gpu for gpu, its_kind in present.items() if kind in (its_kind, ANY_GPU, "")]
    if present and not fitting:
        message = f"the task's key names the GPU {kind}, and this machine has {present[0]}"
        raise MachineError("no_gpu", message, "Run it on such a machine, or pin this one with `keyrun lock --gpu`.")
    return fitting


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
