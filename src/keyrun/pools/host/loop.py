"""`keyrun pool host`: enroll, start the runners that the server orders, keep in touch, and drain."""

import logging
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import psutil

from keyrun.execute.gpus import gpus_here
from keyrun.execute.sandboxes import Sandboxes
from keyrun.model.errors import KeyrunError, UsageError
from keyrun.model.plain import plain, revive
from keyrun.model.results import Isolation
from keyrun.pools.host.outfitting import Site
from keyrun.pools.host.turn import Turn
from keyrun.pools.messages import Beat, Claimed, Condition, Enrolled, Order
from keyrun.remote.client import Client
from keyrun.sandbox.vm.settings import read_vm_settings
from keyrun.store.settings import Settings
from keyrun.store.store import Store
from keyrun.toolchains.host import host_platform
from keyrun.worker.guests import Guests
from keyrun.worker.joining import Member, exit_status_of, offered, own_folder
from keyrun.worker.logs import Logged

_PULSE_S = 0.1
_LEAST_FREE = 0.05
"""Of its memory. With less, an overcommitted host starts nothing."""
_NO_IMAGE = "the server has no microVM image; run `keyrun vm build --for-pools` and `keyrun vm push`"

_log = logging.getLogger(__name__)


class Options(NamedTuple):
    name: str | None
    cpus: int | None
    memory: int | None
    gpus: int | None
    mounts: Sequence[str]


class Host:
    def __init__(self, client: Client, options: Options) -> None:
        self._client, self._options = client, options
        self._member, self._quitting = Member(client), threading.Event()
        self._turns: dict[str, tuple[Turn, threading.Thread]] = {}
        self._isolation: Isolation | None = None
        self._has_image = False
        self._failure: KeyrunError | None = None

    def run(self, settings: Settings) -> None:
        """The first signal lets running jobs end. The second stops them, and they are run again."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(
                number, lambda *_: self._quit() if self._member.draining.is_set() else self._member.draining.set()
            )
        token = self._member.token("pool", "--pool NAME")
        with ExitStack() as cleanup:
            settings, slot = own_folder(settings, token["id"])
            cleanup.callback(slot.release)
            site = self._open_site(settings, cleanup)
            enrolled = self._enroll(site)
            threading.Thread(target=self._keep_in_touch, args=(enrolled,), name="heartbeat", daemon=True).start()
            try:
                while not self._member.draining.is_set():
                    self._start(site, self._claim(enrolled.host))
                    site.store.keep_within_bound()
                _log.info("draining", extra={"runners": len(self._turns)})
            except BaseException:
                self._quit()
                raise
            finally:
                for _, thread in list(self._turns.values()):
                    thread.join()
        if self._failure:
            raise self._failure

    def _open_site(self, settings: Settings, cleanup: ExitStack) -> Site:
        store, vm = cleanup.enter_context(Store(settings)), read_vm_settings()
        store.clear_dead_sessions()
        # Only guests of the sizes that jobs have asked for are worth keeping warm.
        self._guests = cleanup.enter_context(
            closing(Guests(self._client, settings, vm._replace(pool=(0, vm.pool[1])), Logged()))
        )
        sandboxes = cleanup.enter_context(closing(Sandboxes(store, Logged(), self._quitting, self._guests.pool)))
        os.makedirs(warm_disks := f"{settings.home}/warm-disks", exist_ok=True)
        for folder in (warm_disks, *self._options.mounts):
            sandboxes.namespaces.launcher.expose(folder)
        return Site(store, sandboxes, vm, self._options.mounts, warm_disks)

    def _enroll(self, site: Site) -> Enrolled:
        options = self._options
        size = offered(options.cpus, options.memory, options.gpus, len(gpus_here(site.vm.gpu)))._asdict()
        identity = f"{os.uname().nodename} {options.name} {os.path.basename(site.store.settings.home)}"
        about = {"name": options.name or os.uname().nodename, "platform": host_platform(), "identity": identity[-250:]}
        enrolled = revive(
            Enrolled, self._member.call("POST", "/pool-hosts", json=about | size | {"instance": self._member.instance})
        )
        _log.info("enrolled", extra={"host": enrolled.host, "pool": enrolled.pool, **size})
        return enrolled

    def _claim(self, host: str) -> Order | None:
        claimed = self._member.claim(f"/pool-hosts/{host}")
        return revive(Claimed, claimed).order if claimed else None

    def _start(self, site: Site, order: Order | None) -> None:
        if order is None:
            return
        turn = Turn(self._client, site, order, self._quitting)

        def perform() -> None:
            try:
                turn.perform()
            finally:
                del self._turns[order.runner]

        self._turns[order.runner] = turn, (thread := threading.Thread(target=perform, name=order.runner))
        thread.start()

    def _quit(self) -> None:
        self._member.draining.set()
        self._quitting.set()
        for turn, _ in list(self._turns.values()):
            turn.stop("lost", "its host was stopped")

    def _keep_in_touch(self, enrolled: Enrolled) -> None:
        due, said = 0.0, None
        while True:
            turns = {runner: each[0] for runner, each in list(self._turns.items())}
            for turn in turns.values():
                turn.check()
            news = self._condition(), self._member.draining.is_set()
            if time.monotonic() > due or news != said:
                due, said = time.monotonic() + enrolled.heartbeat_s, news
                self._beat(enrolled.host, turns, *news)
            time.sleep(_PULSE_S)

    def _beat(self, host: str, turns: dict[str, Turn], condition: Condition, is_draining: bool) -> None:
        said = {
            "instance": self._member.instance,
            "runners": list(turns),
            "condition": plain(condition),
            "is_draining": is_draining,
        }
        try:
            beat = revive(Beat, self._client.post(f"/pool-hosts/{host}/heartbeat", **said))
        except UsageError as error:  # its token or its pool is gone
            self._failure = error
            return self._quit()
        except KeyrunError:
            return None
        for runner in turns.keys() & beat.stop:
            turns[runner].stop("stopped", "the server had it stopped")
        for runner in turns.keys() & beat.retire:
            turns[runner].retire()
        self._isolation, self._has_image = beat.isolation, bool(beat.images)
        return self._guests.obey(beat.images)

    def _condition(self) -> Condition:
        memory, vm = psutil.virtual_memory(), self._guests.state
        if memory.available < _LEAST_FREE * memory.total:
            return Condition(problem="it is short of memory")
        if self._isolation != "microvm":
            return Condition(self._isolation)
        if not vm.image:
            return Condition(
                problem=vm.problem or ("it is fetching the microVM image" if self._has_image else _NO_IMAGE)
            )
        return Condition("microvm", vm.image, vm.nests, vm.problem)


def host(client: Client, settings: Settings, options: Options) -> int:
    """Returns the exit status."""
    return exit_status_of("host", lambda: Host(client, options).run(settings))
