"""The `Sandbox` on microVMs."""

import os
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from keyrun.model.errors import Canceled, MachineError
from keyrun.model.units import format_size
from keyrun.sandbox.limits import Usage
from keyrun.sandbox.protocol import NOT_FOUND, Ending, Job, Outcome
from keyrun.sandbox.returns import BadOutput
from keyrun.sandbox.supervisor import Supervisor
from keyrun.sandbox.vm import attaching, passthrough, qemu
from keyrun.sandbox.vm.conversation import Conversation, End
from keyrun.sandbox.vm.disks import Disks
from keyrun.sandbox.vm.emulation import Stretch
from keyrun.sandbox.vm.machine import Guest
from keyrun.sandbox.vm.order import Order
from keyrun.sandbox.vm.pool import Pool
from keyrun.sandbox.vm.receiving import Receiver
from keyrun.store.folders import write_all

_KILLED = 137
_OTHER_DISKS = 5
"""A root, toolchains and three caches."""


class MicroVms:
    def __init__(self, pool: Pool, disks: Disks) -> None:
        self._pool = pool
        self._disks = disks

    def max_layers(self, path_length: int) -> int:
        return len(qemu.SLOTS) - _OTHER_DISKS

    def run(self, job: Job, log: Callable[[bytes], None], cancel: threading.Event) -> Outcome:
        supervisor = Supervisor(job, log)
        with self._begun(job, lambda _, data: supervisor.hear(data), cancel) as (guest, conversation, order):
            idle_cpu_s, refusal = guest.cpu_s, None
            stretch = Stretch(job.timeout_s, lambda: guest.is_computing, supervisor.excuse)
            supervisor.follow(conversation.wait, stretch.look if guest.is_emulated else bool, cancel)
            with suppress(Canceled):
                if supervisor.has_timed_out or stretch.is_spent:
                    conversation.stop()
            end = conversation.end or End(None, Usage(0, False, False), 0)
            ending: Ending = "too_slow"
            exit_code = None
            if not stretch.is_spent or cancel.is_set():
                ending, exit_code = supervisor.conclude(end.exit_code, end.usage, cancel)
            if ending not in ("canceled", "disk_full"):
                self._check_disk(supervisor, end)
                refusal = _bring_back(job, order, conversation, has_passed=(ending, exit_code) == ("exited", 0))
            cpu_s = max(0, guest.cpu_s - idle_cpu_s)
        if job.suspect_image not in (None, guest.image.digest):
            self._pool.on_bad_image(str(job.suspect_image))
        timer = "timer, slowed for emulation" if guest.is_emulated else "timer"
        enforced = {"time": timer, "memory": "microVM", "processes": "microVM"}
        used = cpu_s, end.usage.peak_memory, enforced, end.usage.hit_process_limit
        return Outcome(ending, exit_code, *used, guest.image.digest, refusal, stretch.was_needed)

    def attach(self, job: Job, stdout: int) -> int:
        def show(stream: int, data: bytes) -> None:
            with suppress(OSError):
                return write_all(2 if stream == 2 else stdout, data)
            raise Canceled  # nobody is reading

        size = termios.tcgetwinsize(0) if os.isatty(0) and os.isatty(stdout) else None
        with self._begun(job, show, threading.Event(), is_attached=True, terminal=size) as (guest, conversation, _):
            attaching.follow_terminal(guest, conversation, size) if size else attaching.follow_pipes(conversation)
        assert conversation.end
        if conversation.end.exit_code is None:
            return _KILLED if conversation.end.usage.out_of_memory else NOT_FOUND
        return conversation.end.exit_code

    def close(self) -> None: ...

    @contextmanager
    def _begun(
        self,
        job: Job,
        on_output: Callable[[int, bytes], None],
        cancel: threading.Event,
        *,
        is_attached: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> Iterator[tuple[Guest, Conversation, Order]]:
        pool, shape = self._pool, self._shape(job, cancel)
        with ExitStack() as cleanup:
            order = Order(job, partial(self._disks.image_of, cleanup=cleanup))
            scratch = self._disks.scratch(job.workspace.folder, pool.settings.disk, cleanup)
            guest = cleanup.enter_context(pool.claim(shape, job.suspect_image, cancel))
            conversation = cleanup.enter_context(closing(Conversation(guest, on_output, cancel)))
            if job.listener:
                conversation.connect(job.listener, job.workspace.folder)
            with guest.watched():
                guest.monitor.insert(qemu.SCRATCH, scratch, pool.settings.disk)
                for slot, disk in order.disks.items():
                    guest.monitor.insert(slot, disk)
                conversation.begin(order.document(time.time(), is_attached=is_attached, terminal=terminal))
                pool.refill()
                yield guest, conversation, order

    def _shape(self, job: Job, cancel: threading.Event) -> qemu.Shape:
        pool = self._pool
        if job.kvm and pool.image and not passthrough.can_nest(pool.starter.host(pool.image, cancel)):
            hint = "On amd64, load kvm_intel or kvm_amd with nested=1."
            raise MachineError("vm_unavailable", "the task has kvm = True, and this machine cannot nest VMs", hint)
        devices = tuple(address for index in job.gpus for address in passthrough.free_gpus()[index])
        shape = pool.shape_for(job.cpus, job.memory or 0)
        return shape._replace(has_network=job.network, nests=job.kvm, devices=devices)

    def _check_disk(self, supervisor: Supervisor, end: End) -> None:
        if supervisor.may_have_filled(end.free):
            message = f"the task filled its microVM's disk of {format_size(self._pool.settings.disk)}"
            raise MachineError("vm_disk_full", message, "KEYRUN_VM_DISK raises the limit.")


def _bring_back(job: Job, order: Order, conversation: Conversation, *, has_passed: bool) -> str | None:
    """Returns why not all that is wanted could be, if so."""
    wanted = job.wanted
    with ExitStack() as cleanup:
        files = cleanup.enter_context(closing(Receiver(job.workspace.files)))
        try:
            conversation.fetch(order.workspace, files, wanted.reports, (), wanted.max_size)
        except BadOutput as refusal:
            Receiver(job.workspace.files)  # half of the reports would mislead
            return str(refusal)
        try:
            outputs = wanted.outputs if has_passed else ()
            conversation.fetch(order.workspace, files, outputs, wanted.watched, wanted.max_size)
        except BadOutput as refusal:
            return str(refusal)
        with suppress(BadOutput):  # an entry that a cache does not get costs only time
            for mount in (mount for mount in job.mounts if mount.is_kept):
                added = cleanup.enter_context(closing(Receiver(mount.source)))
                conversation.fetch(order.on_scratch(mount.source), added, [""], (), wanted.max_size)
    return None
