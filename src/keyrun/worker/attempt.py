"""One lease on a worker: fetch, execute, upload, report."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from keyrun.execute.executor import Executor
from keyrun.execute.search import Search, lacking_inputs
from keyrun.execute.terms import Terms
from keyrun.model.errors import PASSING_FAULTS, Canceled, KeyrunError, MachineError
from keyrun.model.plain import plain, revive
from keyrun.model.results import LIVE_LOG_SIZE, Execution
from keyrun.model.units import MIB
from keyrun.remote.client import Client, Unreachable
from keyrun.remote.inputs import Inputs
from keyrun.remote.messages import Assignment, Started
from keyrun.remote.transfer import Shelf, upload
from keyrun.signing.dsse import Signer
from keyrun.store.disk import as_machine_error
from keyrun.store.store import Store
from keyrun.toolchains import host
from keyrun.worker.bench import Bench

T = TypeVar("T")

_PATIENCE_S = 900
"""How long finished work is kept for a server that is away."""
_ELSEWHERE_MAY_WORK = (
    *PASSING_FAULTS,
    "disk_full",
    "io",
    "git_object",
    "git_failed",
    "no_gpu",
    "gpu_unavailable",
    "vm_unavailable",
    "stopped",
)
_SERVER_LACKS_A_BLOB = ("evicted", "damaged", "bad_result")
"""It may find that it has lost one which it did not ask for. It then asks for it."""
_LOG_PIECE = MIB // 2

_log = logging.getLogger(__name__)


class Attempt:
    def __init__(self, client: Client, assignment: Assignment, quitting: threading.Event) -> None:
        self.lease = assignment.lease
        self.cancel = threading.Event()
        self._client = client
        self._assignment = assignment
        self._quitting = quitting
        self._path = f"/leases/{assignment.lease}"
        self._unsent = bytearray()
        self._logged = self._sent = 0
        self._seconds = self._since = 0.0

    def perform(self, bench: Bench, tools: tuple[Inputs, Executor], signer: Signer, is_mixed_host: bool) -> None:
        try:
            self._execute(bench, *tools, signer, is_mixed_host)
        except Exception as error:
            if getattr(error, "code", None) == "git_object":
                tools[0].forget_all()
            bench.is_spoilt |= getattr(error, "code", None) in PASSING_FAULTS
            self.fail(as_machine_error(error, bench.store.settings.home) if isinstance(error, OSError) else error)

    def fail(self, error: Exception) -> None:
        if isinstance(error, Canceled):
            error = MachineError("stopped", "its worker stopped it", "")
        elif not isinstance(error, KeyrunError):
            _log.exception("a task could not be executed", extra={"lease": self.lease})
            error = MachineError("internal", f"the worker failed: {type(error).__name__}", "Its log has the details.")
        _log.warning(error.message, extra={"lease": self.lease, "task": self._assignment.task})
        why = f"{error.message}. {error.hint}".encode(errors="backslashreplace").decode()[:2000].strip()
        kind = {"is_passing": error.code in _ELSEWHERE_MAY_WORK or isinstance(error, Unreachable)}
        try:
            self._post("failure", why=why, lacks_blob=error.code in ("evicted", "damaged"), **kind)
        except KeyrunError as refusal:
            _log.info(refusal.message, extra={"lease": self.lease})

    def send_log(self) -> None:
        """From the worker's one pulse thread."""
        while piece := bytes(self._unsent[:_LOG_PIECE]):
            self._client.call("POST", f"{self._path}/log", query={"offset": self._sent}, content=piece)
            del self._unsent[: len(piece)]
            self._sent += len(piece)

    def _execute(self, bench: Bench, inputs: Inputs, executor: Executor, signer: Signer, is_mixed_host: bool) -> None:
        assignment, store = self._assignment, bench.store
        work = self._patiently(
            partial(inputs.fetch, Shelf(self._client, self._path), assignment.manifest, assignment.spec)
        )
        executor.install(work)
        root = work.environment.root
        if root.kind == "host" and host.fingerprint(root.host_paths) != root.digest:
            raise MachineError(
                "host_changed", "this host's tools are not those that it was planned with", "Run it again."
            )
        started = revive(Started, self._post("start"))
        _log.info("started a task", extra={"lease": self.lease, "task": assignment.task, **assignment.origin._asdict()})
        needs_vm = assignment.isolation == "microvm" or bench.is_for_strangers
        terms = Terms(
            assignment.origin, signer, is_mixed_host, started.secrets, started.masked, self.cancel,
            on_log=self._note, on_command=self._meter, isolation="microvm" if needs_vm else None,
        )  # fmt: skip
        if assignment.spec.search:
            search = Search.decode(store.blobs.read(assignment.spec.search))
            found = lacking_inputs(executor, work, search, terms, self.cancel)
            self._post("search", found=found, seconds=self._seconds)
            return
        execution = executor.execute(work, terms)
        try:
            self._hand_in(store, execution)
        except KeyrunError as error:
            if error.code not in _SERVER_LACKS_A_BLOB:
                raise
            self._hand_in(store, execution)
        _log.info("ended a task", extra={"lease": self.lease, "task": assignment.task, "verdict": execution.verdict})

    def _hand_in(self, store: Store, execution: Execution) -> None:
        self._patiently(partial(upload, self._client, store, self.lease, execution))
        self._post("result", execution=plain(execution), seconds=self._seconds)

    def _post(self, what: str, **body: Any) -> Any:
        return self._patiently(lambda: self._client.post(f"{self._path}/{what}", **body))

    def _patiently(self, call: Callable[[], T]) -> T:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                return call()
            except Unreachable:
                if time.monotonic() > deadline or self._quitting.wait(1):
                    raise

    def _note(self, data: bytes) -> None:
        piece = data[: LIVE_LOG_SIZE - self._logged]
        self._logged += len(piece)
        self._unsent += piece

    def _meter(self, is_running: bool) -> None:
        now = time.monotonic()
        self._seconds += 0 if is_running else now - self._since
        self._since = now
