"""A worker's microVMs: following the server's choice of image, and saying what it can boot."""

import logging
import threading
from contextlib import ExitStack, closing

from keyrun.execute.host import open_host
from keyrun.model.errors import Canceled, KeyrunError, MachineError
from keyrun.model.observer import Observer
from keyrun.remote import vm_images
from keyrun.remote.client import Client
from keyrun.remote.messages import ImageOrder, VmState
from keyrun.sandbox.protocol import GuestFailed
from keyrun.sandbox.vm import passthrough
from keyrun.sandbox.vm.images import BadImage, Image, Images
from keyrun.sandbox.vm.pool import Pool
from keyrun.sandbox.vm.settings import VmSettings
from keyrun.sandbox.vm.starter import DOUBTED_S, Starter
from keyrun.store.settings import Settings
from keyrun.store.store import Store
from keyrun.toolchains.host import host_platform

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 300

_log = logging.getLogger(__name__)


class Guests:
    """It outlasts the benches, and so has a launcher of its own."""

    def __init__(self, client: Client, settings: Settings, vm: VmSettings, observer: Observer) -> None:
        self.state = VmState()
        self._pool: Pool | None = None
        self.failures: list[str] = []
        """Images to tell the server of."""
        self._client, self._settings, self._vm, self._observer = client, settings, vm, observer
        self._images = Images(settings.home, vm.keys)
        self._order: ImageOrder | None = None
        self._cleanup = ExitStack()
        self._changed, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="images", daemon=True)
        self._thread.start()

    def pool(self) -> Pool:
        if self._pool is None:
            raise MachineError("vm_unavailable", "this worker has no microVM image", "See `keyrun vm list --remote`.")
        return self._pool

    def obey(self, order: ImageOrder | None) -> None:
        if order != self._order:
            self._order = order
            self._changed.set()

    def close(self) -> None:
        self._closing.set()
        self._changed.set()
        self._thread.join(_FIRST_PAUSE_S)  # a download cannot be stopped, and need not be waited for
        self._cleanup.close()

    def _follow(self) -> None:
        pause_s: float | None = None
        while not self._closing.is_set():
            self._changed.wait(pause_s or DOUBTED_S)
            self._changed.clear()
            try:
                if (order := self._order) and not self._closing.is_set():
                    self._install(order)
                pause_s = None
            except Canceled:
                return
            except (KeyrunError, OSError) as error:
                problem = f"{error} {error.hint if isinstance(error, KeyrunError) else ''}".strip()[:1000]
                if problem != self.state.problem:
                    _log.warning(f"a microVM image cannot be used: {error}")
                self.state = self.state._replace(problem=problem)
                pause_s = min(_LONGEST_PAUSE_S, 2 * pause_s if pause_s else _FIRST_PAUSE_S)

    def _install(self, order: ImageOrder) -> None:
        """An image is offered only once a guest has started from it."""
        pool = self._pool = self._pool or self._open_pool()
        try:
            wanted = self._tried(pool, order.wanted)
        except (GuestFailed, BadImage) as failure:
            if order.fallback:
                self._use(pool, self._tried(pool, order.fallback), None)
                self.failures.extend([order.wanted] * isinstance(failure, GuestFailed))
            raise
        pool.starter.reconsider(wanted, self._closing)
        fallback = None
        try:
            fallback = self._fetched(pool, order.fallback) if order.fallback else None
        finally:
            self._use(pool, wanted, fallback)

    def _use(self, pool: Pool, image: Image, fallback: Image | None) -> None:
        if image is not pool.image:
            _log.info("booting microVMs from a new image", extra={"image": image.digest})
        pool.use(image, fallback)
        host = pool.starter.host(image, self._closing)
        self.state = VmState(image.digest, host.accelerator, passthrough.can_nest(host))

    def _tried(self, pool: Pool, digest: str) -> Image:
        if (image := self._fetched(pool, digest)) is not pool.image:
            pool.starter.start(image, pool.usual, self._closing).destroy()
        return image

    def _fetched(self, pool: Pool, digest: str) -> Image:
        held = (image for image in (pool.image, pool.fallback) if image and image.digest == digest)
        return next(held, None) or vm_images.pull(self._client, self._images, digest, host_platform())

    def _open_pool(self) -> Pool:
        with ExitStack() as opened:
            with Store(self._settings) as store:
                sandbox = opened.enter_context(closing(open_host(store, self._observer, self._closing)[1]))
            starter = Starter(sandbox, self._vm, self._settings.cache, self._observer)
            pool = opened.enter_context(closing(Pool(starter, self._vm, self._observer)))
            pool.on_bad_image = self.failures.append
            self._cleanup.enter_context(opened.pop_all())
        return pool
