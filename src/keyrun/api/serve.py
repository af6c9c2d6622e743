"""`keyrun serve`: the API, the console, the background work and a worker, until a signal comes."""

import gc
import logging
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

import uvicorn

from keyrun.api.app import behind_the_cache, make_app
from keyrun.api.guard import Pages
from keyrun.api.listening import bind, url_of
from keyrun.api.own_worker import OwnWorker
from keyrun.cache.server.tally import FLUSH_S
from keyrun.cache.server.upkeep import DiskInFront
from keyrun.cache.transport import Http
from keyrun.ci import chores
from keyrun.ci.durable import LOOK_S, Durable
from keyrun.ci.expiry import tidy_this_machine
from keyrun.ci.home import Home
from keyrun.ci.hub import Hub, database_errors
from keyrun.ci.invitations import first_link
from keyrun.model.errors import MachineError
from keyrun.pools import chores as pool_chores
from keyrun.source.repository import git_environment, run_git
from keyrun.store.disk import as_machine_error
from keyrun.worker.logs import log_as_json

_OLDEST_GIT = (2, 38)
"""The first that merges with no working tree."""
_STEP_S, _ABORT_S, _TIDY_S = 0.1, 5, 24 * 3600

_log = logging.getLogger(__name__)


def serve(home: Home, listener: socket.socket, console: Callable[[Hub], Pages]) -> None:
    _check_git()
    log_as_json()
    gc.set_threshold(50_000)
    sys.setswitchinterval(0.001)  # each query of a request waits this long for a thread that is planning
    with database_errors(), Hub(home) as hub, ExitStack() as cleanup:
        _ = hub.vault, hub.blobs, hub.downloads  # a wrong key or bucket stops the start
        if address := hub.config.cache.grpc_listen:
            bind(address).close()  # and so does a port that is taken
        pages = console(hub)
        try:
            home.remember_config()
            url, server = url_of(listener), home.server_id()
            home.remember_url(url)
        except OSError as error:
            raise as_machine_error(error, home.folder) from None
        durable, worker = Durable(hub, chores.CHORES | pool_chores.CHORES, server), OwnWorker(hub, server, url)
        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        durable.start()
        cleanup.callback(durable.stop)
        chores.start(hub)
        pool_chores.start(hub)
        worker.keep_running()
        cleanup.callback(worker.close)
        cleanup.callback(_logging_errors, "the cache's tally", hub.cache.tally.flush)
        http = _listen(hub, pages, listener, url, cleanup)
        cleanup.callback(hub.stopping.set)
        _repeat(hub, "the look at the queues", LOOK_S, durable.look)
        _repeat(hub, "pulse", hub.config.lease / 10, durable.pulse)
        _repeat(hub, "tidying", _TIDY_S, lambda: tidy_this_machine(hub))
        _repeat(hub, "the cache's tally", FLUSH_S, hub.cache.tally.flush)
        if hub.config.bucket:
            _repeat(hub, "the cache's disk", hub.config.lease / 4, DiskInFront(hub.cache, hub.config.cache.disk).tidy)
        if hub.db.value("SELECT 1 FROM cache_writers LIMIT 1"):  # or the first job would wait for this
            threading.Thread(target=hub.downloads.upstreams, daemon=True).start()
        gc.freeze()
        _log.info(f"listening on {url}", extra={"url": url, "server": server})
        if link := first_link(hub, url):
            _log.info(f"open {link.url} to sign in as the owner; it works once, for a day", extra={"link": link.url})
        if not hub.db.value("SELECT 1 FROM tokens WHERE role != 'worker'"):
            _log.info("there is no token yet: on this machine, run `keyrun token create --role owner`")
        while not signals and http.is_alive():
            _logging_errors("the own worker's start", worker.keep_running)
            time.sleep(_STEP_S)
        _log.info("stopping")
        for seconds in (hub.config.worker.drain, _ABORT_S):
            worker.ask_to_stop()
            deadline, seen = time.monotonic() + seconds, len(signals)
            while worker.is_running and time.monotonic() < deadline and len(signals) == seen:
                time.sleep(_STEP_S)


def _listen(hub: Hub, pages: Pages, listener: socket.socket, url: str, cleanup: ExitStack) -> threading.Thread:
    config = uvicorn.Config(
        behind_the_cache(make_app(hub, url, pages), hub), http=Http, ws="none",
        log_config=None, access_log=False, server_header=False,
        timeout_keep_alive=75, proxy_headers=False, timeout_graceful_shutdown=2,
    )  # fmt: skip
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    cleanup.callback(thread.join, _ABORT_S)
    cleanup.callback(setattr, server, "should_exit", True)
    return thread


def _repeat(hub: Hub, name: str, interval_s: float, work: Callable[[], None]) -> None:
    """For what each server must do for itself, which no shared queue can."""

    def loop() -> None:
        _logging_errors(name, work)
        while not hub.stopping.wait(interval_s):
            _logging_errors(name, work)

    threading.Thread(target=loop, name=name, daemon=True).start()


def _logging_errors(name: str, work: Callable[[], None]) -> None:
    try:
        work()
    except Exception:
        _log.exception(f"{name} failed")


def _check_git() -> None:
    said = run_git(["--version"], "/", git_environment())
    if tuple(map(int, re.findall(rb"\d+", said)[:2])) < _OLDEST_GIT:
        raise MachineError(
            "no_git", f"a server needs git 2.38 or later, and this is {said.decode().strip()}", "Upgrade git."
        )
