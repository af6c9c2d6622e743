"""`runner serve`: register, run one job in a fresh sandbox, and again. Its supervisor restarts it after an error."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path

from keyrun.forge.actions import Actions
from keyrun.forge.github_login import Login
from keyrun.forge.protocol import ForgeError
from keyrun.forge.runners import Registration, Runners
from keyrun.insights.runner_names import new_name
from keyrun.machines.inner_hooks import metered
from keyrun.machines.job_sandbox import JobSandbox
from keyrun.machines.key import find_key
from keyrun.machines.memory_group import MemoryGroup
from keyrun.machines.meter import Meter, Reporter, Subject
from keyrun.machines.releases import current_release, install_release
from keyrun.machines.secret_files import read_secret, service_token
from keyrun.machines.wanted import Wanted, refuse_public
from keyrun.model.errors import MachineError, UsageError
from keyrun.model.observer import Observer
from keyrun.store.folders import make_state_folder
from keyrun.store.locks import FileLock
from keyrun.store.settings import read_settings

_LOOK_AGAIN_S = 120
"""At whether the repository is still private."""
_RENEW_S = 6 * 3600
"""An idle runner is replaced by then, so that it is never too old."""
_HAS_A_JOB = b"Running job: "


def serve(
    wanted: Wanted, observer: Observer, log: Callable[[bytes], None], stopping: threading.Event, *, once: bool
) -> None:
    login, settings = Login(), read_settings()
    folder = f"{settings.home}/runners/{wanted.instance}"
    make_state_folder(settings.home)
    os.makedirs(folder, exist_ok=True)
    if not (lock := FileLock.try_take(f"{folder}/lock")):
        raise UsageError("conflict", f"{wanted.runner} is already running", "Give another --slot for a second one.")
    with lock, ExitStack() as cleanup:
        token = read_secret(wanted.token_file) if wanted.token_file else service_token(login.host)
        api = cleanup.enter_context(closing(login.open(token)))
        sandbox = JobSandbox(f"{folder}/jobs", f"{folder}/releases", settings.cache, wanted.mounts, observer)
        cleanup.callback(sandbox.close)
        if not ((group := MemoryGroup.of(os.getpid())) and group.cap()):
            observer.warning("no memory cap is in force, so a job can take all of this machine's memory")
        actions, runners = Actions(api, login.api_url, wanted.repo), Runners(api, wanted.repo)
        reporter = cleanup.enter_context(closing(Reporter(key, observer))) if (key := find_key()) else None
        service = _Service(wanted, folder, actions, runners, sandbox, reporter, observer, stopping)
        while not stopping.is_set():
            service.take_turn(log)
            if once:
                break


class _Service:
    def __init__(
        self,
        wanted: Wanted,
        folder: str,
        actions: Actions,
        runners: Runners,
        sandbox: JobSandbox,
        reporter: Reporter | None,
        observer: Observer,
        stopping: threading.Event,
    ) -> None:
        self._wanted, self._folder, self._observer, self._stopping = wanted, folder, observer, stopping
        self._actions, self._runners, self._sandbox = actions, runners, sandbox
        self._registered = Path(f"{folder}/registered")
        self._reporter = reporter

    def take_turn(self, log: Callable[[bytes], None]) -> None:
        wanted = self._wanted
        self._deregister()
        refuse_public(about := self._actions.about(), wanted)
        release = install_release(current_release(self._runners), f"{self._folder}/releases", self._observer)
        registration = self._runners.register(new_name(wanted.host, wanted.slot), wanted.all_labels)
        self._registered.write_text(str(registration.id))
        turn = _Turn(log)
        keeper = threading.Thread(target=self._retire_in_time, args=(registration, turn))
        keeper.start()
        try:
            with self._sandbox.fresh_folder() as folder:
                subject = partial(Subject, wanted.host, registration.name, about.name)
                hooks = metered(folder, Meter(self._reporter), subject) if self._reporter else None
                with hooks or nullcontext(((), dict[str, str]())) as given:
                    outcome = self._sandbox.run(
                        folder, release, registration.configuration, given, turn.log, turn.cancel
                    )
        finally:
            turn.has_ended.set()
            keeper.join()
            with suppress(ForgeError):  # the next turn tries again
                self._deregister()
        if outcome.ending == "disk_full":
            raise MachineError("disk_full", "the disk is full, so the runner was stopped", "Free some space.")
        if not turn.has_job and turn.has_listened and outcome.exit_code == 0:
            self._stopping.wait(5)  # its job was canceled on the way
        elif not turn.has_job and outcome.ending != "canceled":
            message = f"GitHub's runner ended with status {outcome.exit_code} before it had a job"
            raise MachineError("runner_failed", message, "Mend what it reports above, and start the service again.")

    def _retire_in_time(self, registration: Registration, turn: "_Turn") -> None:
        """GitHub is asked first, for only it knows that no job is on its way."""
        began = looked = time.monotonic()
        is_due = False
        while not turn.has_ended.wait(0.2) and not turn.has_job:
            now = time.monotonic()
            if now - looked > _LOOK_AGAIN_S:
                looked, is_due = now, now - began > _RENEW_S or self._has_turned_public()
            if is_due or self._stopping.is_set():
                with suppress(ForgeError):
                    if not self._runners.deregister(registration.id):
                        turn.has_ended.wait(5)
                        continue
                if not turn.has_job:
                    turn.cancel.set()
                return

    def _has_turned_public(self) -> bool:
        with suppress(ForgeError):
            return not self._wanted.allow_public and not self._actions.about().is_private
        return False

    def _deregister(self) -> None:
        """Also what a crash left. One that GitHub still takes for busy, it removes within a day."""
        with suppress(FileNotFoundError):
            if (noted := self._registered.read_text()).isdecimal():
                self._runners.deregister(int(noted))
            self._registered.unlink()


class _Turn:
    def __init__(self, log: Callable[[bytes], None]) -> None:
        self.cancel, self.has_ended = threading.Event(), threading.Event()
        self.has_job = self.has_listened = False
        self._log, self._recent = log, b""

    def log(self, data: bytes) -> None:
        self._recent = self._recent[-100:] + data
        self.has_job = self.has_job or _HAS_A_JOB in self._recent
        if not self.has_listened and b"Listening for Jobs" in self._recent:
            self.has_listened = True
            _tell_systemd(b"READY=1")
        self._log(data)


def _tell_systemd(state: bytes) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(state, "\0" + address[1:] if address.startswith("@") else address)
