"""A store and sandboxes for a while. Eviction spares all that a live session has used, so none may live for ever."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from keyrun.execute.executor import Executor
from keyrun.model.observer import Observer
from keyrun.remote.inputs import Inputs
from keyrun.sandbox.vm.pool import Pool
from keyrun.store.eviction import evict
from keyrun.store.settings import Settings
from keyrun.store.store import Store

_LIFE_S = 600


class Bench:
    """Opened, asked for tools and closed on one thread."""

    def __init__(
        self,
        settings: Settings,
        observer: Observer,
        cancel: threading.Event,
        pool: Callable[[], Pool],
        *,
        is_for_strangers: bool,
    ) -> None:
        """What runs for strangers beside a team's own work has a store of its own, and none of the machine's logins."""
        settings = settings._replace(home=f"{settings.home}/forks") if is_for_strangers else settings
        self.is_for_strangers = is_for_strangers
        self._pool = pool
        self._cleanup = ExitStack()
        self.store = self._cleanup.enter_context(Store(settings))
        self.store.clear_dead_sessions()
        self.is_spoilt = False
        """An executor remembers a failed download, which the next task should try again."""
        self._observer = observer
        self._cancel = cancel
        self._opened_at = time.monotonic()
        self._tools: dict[int, tuple[Inputs, Executor]] = {}

    @property
    def is_old(self) -> bool:
        return self.is_spoilt or time.monotonic() - self._opened_at > _LIFE_S

    def tools(self, id_length: int) -> tuple[Inputs, Executor]:
        if id_length not in self._tools:
            inputs = self._cleanup.enter_context(closing(Inputs(self.store, id_length)))
            executor = Executor(
                self.store,
                inputs.sources,
                self.store.scratch,
                self._observer,
                self._cancel,
                self._pool,
                has_logins=not self.is_for_strangers,
            )
            self._tools[id_length] = inputs, self._cleanup.enter_context(closing(executor))
        return self._tools[id_length]

    def close(self) -> None:
        with self._cleanup:
            size, bound = self.store.estimate_size(), self.store.settings.store_size
            if size is None or size > bound:
                evict(self.store, bound * 9 // 10, keep_own=False)
