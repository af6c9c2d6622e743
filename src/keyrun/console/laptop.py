"""`keyrun console`: the same pages, about one checkout's runs on this machine."""

import hmac
import logging
import secrets
import threading
import time
import webbrowser
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from keyrun.api.listening import bind, url_of
from keyrun.auth.roles import Caller, Person
from keyrun.ci.runs import Filter
from keyrun.ci.values import SetupLink
from keyrun.console import assets
from keyrun.console.app import Console, Section
from keyrun.console.pages import lists, run, task
from keyrun.console.visit import Name, Pages, TheVisit, Visit
from keyrun.local import history, tests
from keyrun.local.background import BackgroundRun
from keyrun.local.hit_rate import HitRate, hit_rate
from keyrun.local.run import Run
from keyrun.local.run import run as run_tasks
from keyrun.local.session import Session, in_session
from keyrun.local.view import RunView
from keyrun.model.errors import KeyrunError, UsageError
from keyrun.model.observer import Observer
from keyrun.sandbox.inheritance import stop_ignoring_signals
from keyrun.store.courses import Among, Courses

T = TypeVar("T")

_STOPPING_S = 10

_log = logging.getLogger(__name__)


def open_console(folder: str, listen: str, announce: Callable[[SetupLink], None], *, in_browser: bool) -> None:
    """Until a signal comes. The runs that were started from it end with it."""
    in_session(folder, Observer(), lambda session: session.checkout)  # outside a repository, it says so now
    stop_ignoring_signals()  # only the main thread can, and runs are on others
    here = _Here(folder)
    console = _LaptopConsole(here)
    with bind(listen) as listener:
        address = f"{url_of(listener)}/sign-in?link="
        announce(SetupLink(address + console.secret))
        if in_browser:
            threading.Thread(target=webbrowser.open, args=(address + console.for_one_use(),), daemon=True).start()
        config = uvicorn.Config(
            console.answer, interface="asgi3", lifespan="off", log_level="error", server_header=False, ws="none",
            timeout_graceful_shutdown=2, http="h11", loop="asyncio",
        )  # fmt: skip
        try:
            with suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listener])
        finally:
            here.stop_runs()


class _LaptopConsole(Console):
    """Other users of the machine, and any page in the browser, can reach loopback. So it asks for its link's secret."""

    sections = Section("runs", "Runs"), Section("tests", "Tests"), Section("hit-rate", "Hit rate")

    def __init__(self, here: "_Here") -> None:
        own = Pages()
        own("GET /", "read")(lists.run_list)
        own("GET /sign-in", None)(self._sign_in)
        super().__init__(assets.router, own.router, *(module.pages.router for module in (run, task, lists)))
        self.secret = secrets.token_urlsafe(32)
        self._unused: set[str] = set()
        self._here = here

    def for_one_use(self) -> str:
        """A browser's command line can be read by everybody."""
        self._unused.add(secret := secrets.token_urlsafe(32))
        return secret

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["caller"] = self.person(scope)
        try:
            await self(scope, receive, send)
        except Exception as error:
            await self.refusal(scope, error)(scope, receive, send)

    def person(self, scope: Scope) -> Caller | None:
        return Person("", "", "This machine", "owner") if self._is_secret(self.cookie(Request(scope)).value) else None

    def records(self, caller: Caller) -> "_Here":
        return self._here

    def ask_to_sign_in(self, visit: Visit) -> Response:
        return visit.page("sign_in", providers=None)

    def _sign_in(self, visit: TheVisit, link: Name = "") -> Response:
        if not (self._is_secret(link) or link in self._unused):
            raise UsageError("unauthorized", "this is not the console's link", "Open the one that it printed.")
        self._unused.discard(link)
        return self.cookie(visit.request).set(visit.go_to(""), self.secret, None)

    def _is_secret(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(errors="replace"), self.secret.encode())


class _Here:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._started: list[BackgroundRun] = []

    def about(self, run: str, operation: Callable[[RunView], T]) -> T:
        return self._ask(lambda session: operation(RunView(session, history.find_run(session, run))))

    def repositories(self) -> list[str]:
        return []

    def runs(self, wanted: Filter, before: str | None, limit: int) -> Sequence[history.RunSummary]:
        return self._ask(lambda session: history.list_runs(session, limit, wanted.status, before)).runs

    def tests(self, repo: str | None, *, flaky: bool, order: tests.Order, limit: int) -> tests.Tests:
        return self._ask(partial(tests.list_tests, flaky=flaky, order=order, limit=limit))

    def hit_rate(self, repo: str | None, days: int) -> HitRate:
        def of(session: Session) -> HitRate:
            courses = Courses(session.store.db)
            return hit_rate(courses, Among("checkout", session.checkout), days, courses.totals_since)

        return self._ask(of)

    def may_steer(self, view: RunView) -> bool:
        return view.planned.checkout == view.session.checkout

    def cancel(self, run: str) -> None:
        self.about(run, RunView.ask_to_stop)

    def rerun(self, run: str, task: str | None) -> str | None:
        """On its commit, or else on the working tree as that is now."""
        record, is_ours = self.about(run, lambda view: (view.run, self.may_steer(view)))
        if not is_ours:
            raise UsageError("conflict", f"run {run} is of another checkout", "Start `keyrun console` there.")
        options = {"base": None, "jobs": None, "fail_fast": False, "rerun": bool(task), "diagnose": True}
        targets = [task] if task else record.targets
        started = BackgroundRun(self._folder, partial(run_tasks, targets=targets, rev=record.commit, **options))  # type: ignore[arg-type]
        self._started = [*(each for each in self._started if not each.result.done()), started]
        while not (started.id or started.result.done()):
            time.sleep(0.02)
        if started.id:
            started.result.add_done_callback(_tell_of_error)
        return started.id or started.result.result().run

    def stop_runs(self) -> None:
        for each in self._started:
            each.stop()
        for each in self._started:
            each.thread.join(_STOPPING_S)

    def _ask(self, operation: Callable[[Session], T]) -> T:
        return in_session(self._folder, Observer(), operation)


def _tell_of_error(result: "Future[Run]") -> None:
    """The request that began the run has long been answered."""
    if error := result.exception():
        is_expected = isinstance(error, KeyrunError)
        _log.error(f"keyrun: a run failed: {error}", exc_info=None if is_expected else error)
