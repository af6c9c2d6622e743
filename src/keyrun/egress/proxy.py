"""The proxy as the executor sees it: one for a run, and a connection to it for each attempt of a task."""

import socket
import threading
from collections.abc import Callable, Sequence

from keyrun.egress import clients, defaults
from keyrun.egress.authority import Authority
from keyrun.egress.defaults import Defaults
from keyrun.egress.ledger import Account, Ledger
from keyrun.egress.once import Once
from keyrun.egress.pins import Pins
from keyrun.egress.router import Router
from keyrun.egress.routes.context import Context
from keyrun.egress.server import Server
from keyrun.egress.upstream import Upstream
from keyrun.egress.verifier import Verifier
from keyrun.model.files import Contents, File
from keyrun.model.ids import canonical_json, digest_of
from keyrun.store.downloads import Downloads
from keyrun.store.store import Store

RunSealed = Callable[[str], bytes]
"""Runs a shell script on the task's root and toolchains, with no inputs and no network, and gives its output."""


class Link:
    """One attempt's network."""

    def __init__(self, router: Router, ledger: Ledger, authority: Authority, hosts: Sequence[str]) -> None:
        self.env = clients.environment(hosts)
        self.files = clients.files(authority.certificate, router.crates.locked_registries())
        self._ledger = ledger
        self._server = Server(lambda request: ledger.record(request, router.answer), authority, ledger.note)

    def serve(self, listener: socket.socket) -> None:
        self._server.start(listener)

    def stop(self) -> None:
        self._server.stop()

    def account(self, cancel: threading.Event, *, timed_out: bool) -> Account:
        """Called when the task's processes are gone."""
        self.stop()
        return self._ledger.close(cancel, timed_out=timed_out)


class Proxy:
    """Safe to share between threads."""

    def __init__(self, store: Store, *, has_logins: bool = True) -> None:
        self._store = store
        self._authority = Authority()
        self._upstream = Upstream(store.scratch, store.settings.output_size, has_logins=has_logins)
        self._downloads = Downloads(store)
        self._verifier = Verifier(self._downloads)
        self._defaults: Once[Defaults] = Once(keep=True)

    def link(
        self,
        hosts: Sequence[str],
        files: Sequence[tuple[Sequence[File], Contents]],
        environment: object,
        run_sealed: RunSealed,
    ) -> Link:
        """`environment` identifies the root and toolchains."""

        def usual() -> Defaults:
            return self._defaults.get(memo, lambda: self._ask_clients(memo, run_sealed))

        memo = digest_of(canonical_json(["registries", defaults.SCRIPT, environment]))
        ledger = Ledger()
        context = Context(self._upstream, self._verifier, self._downloads, Pins(files, ledger.note), usual)
        return Link(Router(context, hosts), ledger, self._authority, hosts)

    def close(self) -> None:
        self._upstream.close()

    def _ask_clients(self, memo: str, run_sealed: RunSealed) -> Defaults:
        remembered = self._store.recall(memo)
        said = remembered or run_sealed(defaults.SCRIPT)
        found, is_complete = defaults.parse(said.decode(errors="replace"))
        if is_complete and not remembered:
            self._store.remember(memo, said + b"\n")
        return found
