"""Running one command behind a gateway. Whatever becomes of the cache, the command runs, and its status is ours."""

import asyncio
import logging
import os
import signal
import sqlite3
import subprocess
import tempfile
import threading
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

import httpx
import uvloop

from keyrun.cache.catalog import build_tools
from keyrun.cache.gateway.identity import HELD
from keyrun.cache.gateway.link import Link
from keyrun.cache.gateway.package_wiring import PACKAGE_MANAGERS
from keyrun.cache.gateway.serving import Serving
from keyrun.cache.gateway.wiring import Env, Gateway, Unwired, addresses
from keyrun.cache.protocols.webdav import SCCACHE_SOCKET
from keyrun.cache.rule import TokenClass
from keyrun.egress.messages import BadSetting
from keyrun.model.errors import MachineError, UsageError
from keyrun.remote.naming import identity_of, remote_addresses
from keyrun.store.settings import read_settings
from keyrun.store.store import Store

T = TypeVar("T")

_LONGEST_SOCKET = 90
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Options(NamedTuple):
    repo: str | None
    token_class: TokenClass | None
    job: str | None
    scope: str | None
    without: Collection[str]
    deadline_s: float
    with_grpc: bool


def run(command: Sequence[str], workdir: str, options: Options, say: Callable[[str], None]) -> int:
    warn, env = cache(say), {name: value for name, value in os.environ.items() if name not in HELD}
    if os.environ.get("KEYRUN_CACHE_URL") and not any(map(os.environ.get, HELD)):
        if options.token_class or options.scope:
            hint = "Give --class and --scope to the outer one."
            raise UsageError("usage", "this is inside another `keyrun cache exec`, whose rights it cannot change", hint)
        return _wait_for(command, workdir, env)[0]
    if not (url := os.environ.get("KEYRUN_SERVER", "").strip().rstrip("/")):
        warn("KEYRUN_SERVER is not set; going on without the cache")
        return _wait_for(command, workdir, env)[0]
    logging.disable()  # the command's output is not the place for a library's
    with ExitStack() as cleanup:
        loop = uvloop.new_event_loop()
        threading.Thread(target=loop.run_forever, name="gateway", daemon=True).start()

        def done(work: Coroutine[Any, Any, T]) -> T:
            return asyncio.run_coroutine_threadsafe(work, loop).result()

        try:
            store = cleanup.enter_context(Store(read_settings()))
            short = "/tmp" if len(tempfile.gettempdir()) > _LONGEST_SOCKET - 30 else None
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="keyrun-", dir=short))
            link = Link(url if "://" in url else f"http://{url}", options.deadline_s)
            serving = Serving(store, link, _asked(workdir, options), warn)
            gateway = done(serving.start(folder, workdir, with_grpc=options.with_grpc))
        except (OSError, MachineError, httpx.InvalidURL, sqlite3.Error) as error:
            warn(f"the cache's gateway cannot start: {error}; going on without the cache")
            return _wait_for(command, workdir, env)[0]
        status, is_interrupted, env = None, True, env | _wired(gateway, options.without, warn)
        try:
            status, is_interrupted = _wait_for(command, workdir, env)
            _stop_sccache(gateway, env)
        finally:
            done(serving.finish(has_passed=status == 0 and not is_interrupted, is_interrupted=is_interrupted))
        with suppress(OSError, MachineError, sqlite3.Error):
            store.clear_dead_sessions()
            store.keep_within_bound()
        return status


def _asked(workdir: str, options: Options) -> dict[str, object]:
    repo, remotes = options.repo or os.environ.get("KEYRUN_REPO") or None, []
    if not repo:
        with suppress(MachineError, OSError):
            remotes = [name for name in map(identity_of, remote_addresses(workdir)) if name and name.isprintable()]
    given = {"token_class": options.token_class, "job": options.job, "scope": options.scope}
    return {"repo": repo, "remotes": remotes[:20], **given}


def _wired(gateway: Gateway, without: Collection[str], warn: Callable[[str], None]) -> Env:
    env = addresses(gateway)
    for tool, wire in (build_tools() | PACKAGE_MANAGERS).items():
        try:
            env |= {} if tool in without else wire(gateway)
        except (Unwired, BadSetting, OSError) as error:
            warn(f"{tool} does not use the cache: {error}")
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        # Or this machine's proxy would be asked for the gateway.
        own = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        env |= {} if own == "*" else dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, [own, "127.0.0.1"])))
    return env


def _wait_for(command: Sequence[str], workdir: str, env: Env) -> tuple[int, bool]:
    """Its status as a shell gives it, and whether a signal came."""
    signals: list[int] = []
    try:
        # It may have been given more than three files, as by make.
        process = subprocess.Popen(command, cwd=workdir, env=env, close_fds=False)
    except OSError as error:
        raise UsageError("usage", f"cannot run {command[0]}: {error.strerror}", "Check its name, and PATH.") from None

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_at_terminal():
            process.send_signal(number)

    before = {
        number: signal.signal(number, pass_on) for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        status = process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status, bool(signals)


def _is_at_terminal() -> bool:
    """Whose keys reach the command without us."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _stop_sccache(gateway: Gateway, env: Env) -> None:
    """Its daemon writes in the background, and would outlive the gateway."""
    if os.path.exists(os.path.join(gateway.folder, SCCACHE_SOCKET)):
        wrapper = env.get("RUSTC_WRAPPER", "")
        with suppress(OSError, subprocess.TimeoutExpired):
            program = wrapper if os.path.basename(wrapper) == "sccache" else "sccache"
            subprocess.run(
                [program, "--stop-server"], env=env, capture_output=True, stdin=subprocess.DEVNULL, timeout=5
            )
