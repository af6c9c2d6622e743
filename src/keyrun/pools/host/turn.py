"""One runner on its host, from an empty folder to the report of how it ended."""

import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress

import httpx

from keyrun.cache.gateway.wiring import Gateway
from keyrun.forge.queues.catalog import system_named
from keyrun.forge.runners import Release
from keyrun.machines.releases import processor
from keyrun.model.errors import Canceled, KeyrunError
from keyrun.model.plain import plain
from keyrun.model.text import printable
from keyrun.model.units import format_size, format_span
from keyrun.pools.host import junit_reports
from keyrun.pools.host.asking import Server
from keyrun.pools.host.caching import JobCache
from keyrun.pools.host.exchange import Exchange, TooLarge
from keyrun.pools.host.gate import Gate, Pulse
from keyrun.pools.host.outbound import Outbound
from keyrun.pools.host.outfitting import Outfit, Site
from keyrun.pools.host.programs import program_for
from keyrun.pools.host.relays import RELAYS, Fetched, Relay
from keyrun.pools.messages import MAX_NOTES, Admission, Ending, Note, Order, Phase, Registration, Report, Secret, Tests
from keyrun.remote.client import Client
from keyrun.sandbox.options import make_owned
from keyrun.sandbox.protocol import Listener, Outcome
from keyrun.store.folders import remove_tree
from keyrun.store.store import Store

_LAST_WORDS = 400
_FETCH_WAITS_S = 2

_log = logging.getLogger(__name__)


class _NotRegistered(Exception):
    """No fault of this host."""


class Turn:
    def __init__(self, client: Client, site: Site, order: Order, quitting: threading.Event) -> None:
        self._client, self._site, self._order, self._quitting = client, site, order, quitting
        self._cancel, self._pulse = threading.Event(), Pulse()
        self._server, self._about = Server(client, order.runner, self._cancel), {"runner": order.runner}
        self._lock = threading.Lock()
        self._stopped: tuple[Ending, str] | None = None
        self._admission: Future[Admission] | None = None
        self._relay: Relay | None = None
        self._notes: list[Note] = []
        self._tests: Tests | None = None
        self._said = b""
        self._started_at: float | None = None
        self._is_listening = self._has_passed = self._may_refresh = False

    def perform(self) -> None:
        folder = make_owned(f"{self._site.store.scratch}/{self._order.runner}")
        report = Report(None, None, 0, 0, 0, 0, 0, 0, [], [], None)
        try:
            with ExitStack() as cleanup:
                ending, why, report = self._run(folder, cleanup)
        except (_NotRegistered, Canceled) as error:
            ending, why = self._stopped or ("stopped", str(error))
        except Exception as error:
            _log.warning(
                f"a runner failed: {error}", extra=self._about, exc_info=not isinstance(error, KeyrunError | OSError)
            )
            ending, why = "failed", str(error)
        finally:
            remove_tree(folder)
        _log.info(f"a runner has ended: {why or ending}", extra=self._about)
        notes = plain(list(dict.fromkeys(self._notes))[:MAX_NOTES])
        with suppress(KeyrunError, Canceled):  # the server then finds that this host does not have it
            self._server.end(self._quitting, ending=ending, why=_line(why), report=plain(report), notes=notes)

    def stop(self, ending: Ending, why: str) -> None:
        self._stopped = self._stopped or (ending, why)
        self._cancel.set()

    def retire(self) -> None:
        if not self._admission and (not self._relay or self._relay.close_if_idle()):
            self.stop("stopped", "it was not needed")

    def check(self) -> None:
        """A runner talks to its system at least once a minute, with a job or without."""
        order, now = self._order, time.monotonic()
        if self._started_at and self._is_listening and now > self._started_at + order.timeout_s:
            self.stop("timeout", f"it ran for longer than the pool's limit of {format_span(order.timeout_s)}")
        elif self._is_listening and now > self._pulse.at + order.hung_after_s:
            self.stop("hung", f"its runner was silent for {format_span(order.hung_after_s)}")

    def _run(self, folder: str, cleanup: ExitStack) -> tuple[Ending, str, Report]:
        order = self._order
        outfit = self._outfit = Outfit(self._site, order, cleanup, folder)
        is_fetched = system_named(order.system).lists_releases
        try:
            release = self._server.once(Release, "program", processor=processor()) if is_fetched else None
        except KeyrunError as error:
            raise _NotRegistered(error.message) from None
        if release and outfit.add_release(release):
            self._note("start", f"the host fetched {release.file} first")
        if not outfit.add_warm_disk() and order.warm_disk:
            self._note("steps", "its host had no warm disk for the repository yet")
        store = cleanup.enter_context(Store(self._site.store.settings))
        outbound = self._outbound = cleanup.enter_context(
            closing(Outbound(order.allowed_hosts, self._about, self._pulse))
        )
        cache = self._cache = cleanup.enter_context(closing(JobCache(store, self._client.url, outbound, self._warn)))
        try:
            settings = self._server.once(Registration, "registration").settings
        except KeyrunError as error:
            raise _NotRegistered(error.message) from None
        self._relay = RELAYS[order.system](settings, outbound, self._admits) if order.system in RELAYS else None
        outcome, failure = None, ""
        try:
            outcome = self._in_sandbox(settings, cleanup)
        except (KeyrunError, OSError) as error:
            failure = str(error)
        except Canceled:
            pass
        self._is_listening = False
        ending, why = self._ending(outcome, failure)
        self._cancel.set()
        if self._admission:
            self._admission.result()
        if self._relay and (ending != "exited" or (outcome and outcome.exit_code)):
            self._relay.fail(why)
        cache.finish(has_passed=self._has_passed, is_interrupted=ending != "exited")
        store.keep_within_bound()
        exit_code, image = (outcome.exit_code, outcome.vm_image) if outcome else (None, None)
        used = cache.cache_s, cache.upload_s, cache.hits, cache.misses, cache.restored_bytes, cache.saved_bytes
        ran_s = self._started_at and round(time.monotonic() - self._started_at, 3)
        return ending, why, Report(exit_code, image, *used, cache.restores, outbound.connections, self._tests, ran_s)

    def _in_sandbox(self, settings: Mapping[str, str], cleanup: ExitStack) -> Outcome:
        order, outfit, prepared = self._order, self._outfit, self._cache.prepared
        questions = {"started": self._started, "ended": self._ended, "reports": self._reports}
        questions |= {"disk": self._disk, "secret": self._secret}
        gate = cleanup.enter_context(
            closing(Gate(outfit.gate, self._pulse, self._outbound, self._cache, questions, self._relay))
        )
        gateway = Gateway(
            outfit.gate, prepared.secret, prepared.token, outfit.files, "", order.upstreams, "", has_session=True,
            authority=prepared.authority.certificate,
        )  # fmt: skip
        host, _, port = outfit.gate.partition(":")
        program = program_for(order, settings, f"http://{outfit.gate}")
        job = outfit.job(program, gateway, Listener(host, int(port), gate.start), self._cancel)
        self._pulse()
        self._is_listening = True
        return outfit.sandbox.run(job, self._hear, self._cancel)

    def _ending(self, outcome: Outcome | None, failure: str) -> tuple[Ending, str]:
        admission = self._admission.result() if self._admission and self._admission.done() else None
        if admission and admission.decision == "refused" and not self._stopped:
            return "refused", admission.why
        if self._stopped or not outcome:
            return self._stopped or ("failed", failure)
        if outcome.ending == "out_of_memory":
            return "out_of_memory", f"it used more than its {format_size(self._order.machine.memory)} of memory"
        if outcome.ending != "exited":
            return "failed", "its host's disk is full" if outcome.ending == "disk_full" else "its sandbox was given up"
        said = self._said.decode(errors="replace").strip().rpartition("\n")[2]
        return "exited", f"its runner ended with status {outcome.exit_code}" + f", saying: {said}" * bool(
            said and not admission
        )

    def _admitted(self, hint: str, *, is_target: bool = False) -> "Future[Admission]":
        """The first question decides. Any later one could be the job's own."""

        def ask(answer: "Future[Admission]") -> None:
            admission = self._server.admission(hint, is_target=is_target)
            try:
                if admission.decision == "admitted" and admission.cache_token:
                    self._started_at = time.monotonic()
                    self._cache.open(admission.cache_token, self._order.name)
            except OSError as error:
                self._warn(f"the cache's gateway cannot start: {error}")
            finally:
                _log.info(f"a job was {admission.decision}", extra=self._about | {"job": admission.url})
                answer.set_result(admission)

        with self._lock:
            if not self._admission:
                self._admission = Future()
                threading.Thread(target=ask, args=(self._admission,), name="admission", daemon=True).start()
            return self._admission

    def _admits(self, job: Fetched) -> bool | None:
        try:
            admission = self._admitted(job.id, is_target=job.is_target).result(_FETCH_WAITS_S)
        except TimeoutError:
            return None
        if admission.decision != "admitted":
            self.stop("refused", admission.why)
        return admission.decision == "admitted"

    def _started(self, exchange: Exchange, query: Mapping[str, str]) -> None:
        admission = self._admitted(query.get("run", "")[:20]).result()
        is_admitted = admission.decision == "admitted"
        exchange.answer(
            200 if is_admitted else 403, f"this job's page is {admission.url}" if is_admitted else _line(admission.why)
        )

    def _ended(self, exchange: Exchange, query: Mapping[str, str]) -> None:
        """A job can say this too, so only its system's word counts. Answers what the host still wants."""
        if not (self._admission and (admission := self._admission.result()).decision == "admitted"):
            return exchange.answer(200)
        is_protected = admission.token_class == "protected"
        conclusion = self._server.conclusion(is_patient=is_protected)
        self._has_passed = conclusion == "passed" or (conclusion == "unknown" and query.get("status") == "0")
        self._may_refresh = is_protected and self._has_passed and self._order.warm_disk > 0
        return exchange.answer(200, "disk" if self._may_refresh else "reports")

    def _reports(self, exchange: Exchange, _: Mapping[str, str]) -> None:
        try:
            self._tests = junit_reports.read_tests(exchange.chunks(junit_reports.MAX_SIZE), self._site.store.scratch)
        except TooLarge:
            self._tests = Tests(0, 0, 0, 0, [], [f"the reports exceed {format_size(junit_reports.MAX_SIZE)}"])
            raise
        exchange.answer(200)

    def _disk(self, exchange: Exchange, _: Mapping[str, str]) -> None:
        if not self._may_refresh:
            return exchange.answer(403, "only a protected job that has passed refreshes the warm disk")
        self._may_refresh = self._is_listening = False
        began = time.monotonic()
        try:
            if version := self._outfit.disk.refresh(exchange.chunks(self._order.warm_disk)):
                self._outfit.ready_for_guests(version)
            self._note(
                "upload",
                f"it refreshed the warm disk with {format_size(exchange.sent)}"
                if version
                else "the warm disk starts again",
            )
        except (KeyrunError, OSError, TooLarge) as error:
            self._note("upload", f"the warm disk could not be refreshed: {str(error) or 'the job has added too much'}")
        finally:
            self._cache.count_as_upload(began)
            self._pulse()
            self._is_listening = True
        return exchange.answer(200)

    def _secret(self, exchange: Exchange, query: Mapping[str, str]) -> None:
        url, _, bearer = exchange.read().decode().partition("\n")
        address = httpx.URL(url).copy_set_param("audience", self._order.audience)
        response = self._outbound.fetch(httpx.Request("GET", address, headers={"authorization": f"Bearer {bearer}"}))
        match response.json() if response.is_success else None:
            case {"value": str(token)}:
                try:
                    exchange.answer(
                        200, self._server.once(Secret, "secret", name=query.get("name", ""), token=token).value
                    )
                except KeyrunError as error:
                    exchange.answer(403, f"{error.message}. {error.hint}")
            case _:
                exchange.answer(403, f"GitHub gave no OIDC token, and answered {response.status_code}")

    def _hear(self, data: bytes) -> None:
        self._said = (self._said + data)[-_LAST_WORDS:]

    def _note(self, phase: Phase, text: str) -> None:
        self._notes += [Note(phase, _line(text))] * (len(self._notes) < 10 * MAX_NOTES)

    def _warn(self, text: str) -> None:
        self._note("steps", text)


def _line(text: str) -> str:
    return " ".join(printable(text).split())[:1000].encode(errors="replace").decode()
