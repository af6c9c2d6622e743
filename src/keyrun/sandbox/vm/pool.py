"""The warm pool. A guest is started ahead, claimed once and destroyed."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from keyrun.model.errors import Canceled, MachineError
from keyrun.model.observer import Observer
from keyrun.model.units import GIB
from keyrun.sandbox.capacity import machine_capacity
from keyrun.sandbox.vm.demand import Demand
from keyrun.sandbox.vm.images import Image
from keyrun.sandbox.vm.machine import Guest
from keyrun.sandbox.vm.qemu import Shape, shape_for
from keyrun.sandbox.vm.settings import VmSettings
from keyrun.sandbox.vm.starter import Starter

_LOOK_S, _AFTER_A_FAILURE_S = 5, 60
_USUAL_MEMORY = 4 * GIB


class Pool:
    """Safe to share between threads."""

    def __init__(self, starter: Starter, settings: VmSettings, observer: Observer) -> None:
        self.starter, self.settings = starter, settings
        self.image: Image | None = None
        self.fallback: Image | None = None
        self.on_bad_image: Callable[[str], object] = lambda _: None
        """Is told of an image whose guest failed at a job that another image's guest then saw through."""
        self._observer = observer
        self._capacity = machine_capacity()
        self.usual = self.shape_for(1, _USUAL_MEMORY)
        self._demand = Demand(self.usual, *settings.pool, settings.overcommit * self._capacity.memory)
        self._waiting: list[Guest] = []
        self._memory_in_use = 0
        self._lock = threading.Lock()
        self._changed, self._closing = threading.Event(), threading.Event()
        self._filler = threading.Thread(target=self._keep_filled, name="pool", daemon=True)
        self._filler.start()

    def use(self, image: Image | None, fallback: Image | None = None) -> None:
        self.image, self.fallback = image, fallback
        self._changed.set()

    def shape_for(self, cpus: int, memory: int) -> Shape:
        """A task that is larger than the machine runs all the same, as it does in namespaces."""
        return shape_for(min(cpus, self._capacity.cpus), min(memory, self._capacity.memory))

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @contextmanager
    def claim(self, shape: Shape, suspect: str | None, cancel: threading.Event) -> Iterator[Guest]:
        image = self.fallback if self.fallback and self.image and self.image.digest == suspect else self.image
        if image is None:
            raise MachineError("sandbox_failed", "this worker has no microVM image", "See `keyrun vm list --remote`.")
        with self._lock:
            if not shape.devices:
                self._demand.note(shape, time.monotonic())
            self._memory_in_use += shape.memory
            fitting = (each for each in self._waiting if (each.image, each.shape) == (image, shape) and each.is_alive)
            if guest := next(fitting, None):
                self._waiting.remove(guest)
        try:
            guest = guest or self.starter.start(image, shape, cancel)
            yield guest
        finally:
            if guest:
                guest.destroy()
            with self._lock:
                self._memory_in_use -= shape.memory
            self._changed.set()

    def refill(self) -> None:
        """Called once a claimed guest is under way, so that starting the next one does not slow it."""
        self._changed.set()

    def close(self) -> None:
        self._closing.set()
        self._changed.set()
        self._filler.join()
        while self._waiting:
            self._waiting.pop().destroy()

    def _keep_filled(self) -> None:
        while not self._closing.is_set():
            self._changed.clear()
            image, shape = self.image, self._most_lacking()
            if not (image and shape):
                self._changed.wait(_LOOK_S)
                continue
            try:
                guest = self.starter.start(image, shape, self._closing)
            except Canceled:
                return
            except (MachineError, OSError) as error:
                self._observer.warning(f"the pool of microVMs could not be filled: {error}")
                self._closing.wait(_AFTER_A_FAILURE_S)
            else:
                with self._lock:
                    self._waiting.append(guest)

    def _most_lacking(self) -> Shape | None:
        """Destroys those that are not wanted any more."""
        with self._lock:
            lacking: Counter[Shape] = self._demand.wanted(time.monotonic(), self._memory_in_use)
            kept, surplus = list[Guest](), list[Guest]()
            for guest in self._waiting:
                is_wanted = lacking[guest.shape] > 0 and guest.image is self.image and guest.is_alive
                lacking[guest.shape] -= is_wanted
                (kept if is_wanted else surplus).append(guest)
            self._waiting = kept
        for guest in surplus:
            guest.destroy()
        return next((shape for shape, _ in (+lacking).most_common(1)), None)
