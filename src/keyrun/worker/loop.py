"""`keyrun worker`: enroll, claim, keep the leases alive, and drain."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from keyrun.execute.gpus import gpus_here
from keyrun.model.errors import KeyrunError
from keyrun.model.plain import plain, revive
from keyrun.remote.client import Client
from keyrun.remote.messages import Assignment, Claimed, Enrolled, Heartbeat
from keyrun.sandbox.vm.settings import read_vm_settings
from keyrun.store.settings import Settings
from keyrun.store.signer import signer_at
from keyrun.toolchains.host import host_platform
from keyrun.worker.attempt import Attempt
from keyrun.worker.bench import Bench
from keyrun.worker.guests import Guests
from keyrun.worker.joining import Member, exit_status_of, offered, own_folder
from keyrun.worker.logs import Logged

_PULSE_S = 0.25
_MOST_FAILURES = 100

_log = logging.getLogger(__name__)


class Options(NamedTuple):
    name: str | None = None
    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    runs_open: bool | None = None
    is_canary: bool = False


class Worker:
    def __init__(self, client: Client, settings: Settings, options: Options) -> None:
        self._client = client
        self._options = options
        self._member, self._quitting = Member(client), threading.Event()
        self._attempts: dict[str, tuple[Attempt, threading.Thread | None, Bench | None]] = {}
        token = self._member.token("worker", "--tier shared")
        self._is_mixed = token["tier"] == "mixed"
        self._settings, self._slot = own_folder(settings, token["id"])
        tiers = ["shared", "protected", "untrusted"] if self._is_mixed else [token["tier"]]
        self._signers = {tier: signer_at(f"{self._settings.home}/{tier}.key", Logged()) for tier in tiers}
        self._vm = read_vm_settings()
        self._guests = Guests(client, self._settings, self._vm, Logged())

    def run(self) -> None:
        """The first signal lets running tasks end. The second stops them, and they run again elsewhere."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._stop())
        benches = [self._new_bench(is_for_strangers=False)]
        try:
            benches[0].tools(40)  # a machine with no sandbox must not enroll, and fail every task that it is given
            enrolled = self._enroll()
            threading.Thread(target=self._pulse, args=(enrolled,), daemon=True).start()
            while not self._member.draining.is_set():
                self._start(self._claim(enrolled.worker), benches)
                self._tidy(benches)
            _log.info("draining", extra={"tasks": len(self._attempts)})
        except BaseException:
            self._quit()
            raise
        finally:
            for _, thread, _ in list(self._attempts.values()):
                if thread:
                    thread.join()
            for bench in benches:
                bench.close()
            self._guests.close()
            self._slot.release()

    def _stop(self) -> None:
        if self._member.draining.is_set():
            self._quit()
        self._member.draining.set()

    def _quit(self) -> None:
        self._quitting.set()
        for attempt, _, _ in list(self._attempts.values()):
            attempt.cancel.set()

    def _new_bench(self, *, is_for_strangers: bool) -> Bench:
        return Bench(self._settings, Logged(), self._quitting, self._guests.pool, is_for_strangers=is_for_strangers)

    def _bench_for(self, assignment: Assignment, benches: list[Bench]) -> Bench:
        is_for_strangers = self._is_mixed and assignment.origin.tier == "untrusted"
        newest = next((bench for bench in reversed(benches) if bench.is_for_strangers == is_for_strangers), None)
        if newest is None or newest.is_old:
            benches.append(newest := self._new_bench(is_for_strangers=is_for_strangers))
        return newest

    def _enroll(self) -> Enrolled:
        options, kinds = self._options, list(gpus_here(self._vm.gpu).values())
        gpu, gpus = (kinds[0], kinds.count(kinds[0])) if kinds else ("", 0)
        size = offered(options.cpus, options.memory, options.gpus, gpus)
        about = {"name": options.name or os.uname().nodename, "platform": host_platform(), "host": os.uname().nodename}
        keys = {tier: signer.public_key.hex() for tier, signer in self._signers.items()}
        body = (
            about | size._asdict() | {"keys": keys, "runs_open": options.runs_open, "instance": self._member.instance}
        )
        body |= {"isolation": self._settings.isolation or "namespaces", "is_canary": options.is_canary}
        body |= {"gpu": gpu, "passes_gpus": bool(self._vm.gpu)}
        enrolled = revive(Enrolled, self._member.call("POST", "/workers", json=body))
        _log.info("enrolled", extra={"worker": enrolled.worker, "tiers": list(keys), **size._asdict()})
        return enrolled

    def _claim(self, worker: str) -> Assignment | None:
        claimed = self._member.claim(f"/workers/{worker}")
        return revive(Claimed, claimed).assignment if claimed else None

    def _start(self, assignment: Assignment | None, benches: list[Bench]) -> None:
        if assignment is None:
            return
        attempt = Attempt(self._client, assignment, self._quitting)
        self._attempts[attempt.lease] = attempt, None, None
        try:
            bench, signer = self._bench_for(assignment, benches), self._signers[assignment.origin.tier]
            tools = bench.tools(assignment.spec.id_length)
        except (KeyrunError, OSError) as error:
            attempt.fail(error)
            del self._attempts[attempt.lease]
            return

        def perform() -> None:
            try:
                attempt.perform(bench, tools, signer, self._is_mixed)
            finally:
                del self._attempts[attempt.lease]

        thread = threading.Thread(target=perform, name=attempt.lease)
        self._attempts[attempt.lease] = attempt, thread, bench
        thread.start()

    def _tidy(self, benches: list[Bench]) -> None:
        in_use = [bench for _, _, bench in list(self._attempts.values())]
        newest = {bench.is_for_strangers: bench for bench in benches}.values()
        for bench in [bench for bench in benches if bench not in (*in_use, *newest)]:
            benches.remove(bench)
            bench.close()

    def _pulse(self, enrolled: Enrolled) -> None:
        path, due, has_said_so = f"/workers/{enrolled.worker}", 0.0, False
        while True:
            time.sleep(_PULSE_S)
            attempts = {lease: each[0] for lease, each in list(self._attempts.items())}
            with suppress(KeyrunError):
                if self._member.draining.is_set() and not has_said_so:
                    has_said_so = bool(self._client.post(f"{path}/drain", instance=self._member.instance))
                if time.monotonic() > due:
                    for lease in self._beat(path, list(attempts)):
                        attempts[lease].cancel.set()
                    due = time.monotonic() + enrolled.heartbeat_s
            for attempt in attempts.values():
                with suppress(KeyrunError):
                    if time.monotonic() < due:  # a log must not hold a heartbeat up
                        attempt.send_log()

    def _beat(self, path: str, leases: list[str]) -> list[str]:
        """Returns the leases to stop."""
        guests, bad_images = self._guests, self._guests.failures[:_MOST_FAILURES]
        said = {"leases": leases, "vm": plain(guests.state), "bad_images": bad_images}
        answer = revive(Heartbeat, self._client.post(f"{path}/heartbeat", **said))
        del guests.failures[: len(bad_images)]
        guests.obey(answer.images)
        return answer.stop


def work(client: Client, settings: Settings, options: Options) -> int:
    """Returns the exit status."""
    return exit_status_of("worker", lambda: Worker(client, settings, options).run())
