"""What a worker and a pool's host do alike to join a server, claim from it and leave it."""

import itertools
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from keyrun.admission.prices import Size
from keyrun.model.errors import KeyrunError, UsageError
from keyrun.remote.client import Client, Unreachable
from keyrun.sandbox.capacity import machine_capacity
from keyrun.store.folders import make_state_folder
from keyrun.store.locks import FileLock
from keyrun.store.settings import Settings
from keyrun.worker.logs import log_as_json

_CLAIM_WAIT_S = 20

_log = logging.getLogger(__name__)


class Member:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.draining = threading.Event()
        self.instance = os.urandom(8).hex()

    def call(self, method: str, path: str, **body: Any) -> Any:
        """Waits for a server that is away, unless this machine is draining."""
        tries = itertools.count()
        while True:
            try:
                return self._client.call(method, path, **body)
            except Unreachable as error:
                if next(tries) % 30 == 0:
                    _log.warning(f"{error.message}; trying again")
                if self.draining.wait(1):
                    raise

    def token(self, role: str, flags: str) -> Any:
        """`flags` are the others that making one takes."""
        if (token := self.call("GET", "/token"))["role"] != role:
            hint = f"Make one with `keyrun token create --role {role} {flags}`."
            raise UsageError("forbidden", f"KEYRUN_TOKEN has the role {token['role']}, and not {role}", hint)
        return token

    def claim(self, path: str) -> Any:
        """The server's answer, or None if it is away while this machine drains."""
        with suppress(Unreachable):
            claimed = self.call("POST", f"{path}/claim", json={"instance": self.instance, "wait_s": _CLAIM_WAIT_S})
            if claimed["is_draining"]:
                self.draining.set()
            return claimed
        return None


def offered(cpus: int | None, memory: int | None, gpus: int | None, gpus_here: int) -> Size:
    """The whole machine, where no flag says otherwise."""
    if (gpus or 0) > gpus_here:
        raise UsageError("usage", f"--gpus is {gpus}, and this machine has {gpus_here}", "See `nvidia-smi`.")
    machine = machine_capacity()
    return Size(cpus or machine.cpus, memory or machine.memory, gpus_here if gpus is None else gpus)


def exit_status_of(what: str, run: Callable[[], None]) -> int:
    log_as_json()
    try:
        run()
    except KeyrunError as error:
        _log.error(f"the {what} has stopped: {error.message}", extra={"code": error.code, "hint": error.hint})
        return error.exit_status
    return 0


def own_folder(settings: Settings, token_id: str) -> tuple[Settings, FileLock]:
    """Each token has its own keys and caches, and so has each of several processes that share one."""
    make_state_folder(settings.home)
    for number in itertools.count(1):
        folder = os.path.join(settings.home, "workers", f"{os.path.basename(token_id)}-{number}")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        if slot := FileLock.try_take(folder + ".lock"):
            return settings._replace(home=folder), slot
    raise AssertionError
