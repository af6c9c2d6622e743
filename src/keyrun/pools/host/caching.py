"""A job's gateway to the cache. It runs on the host, which keeps the token, and opens only once the job is admitted."""

import asyncio
import hmac
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any, TypeVar

import uvloop

from keyrun.cache.core import Found
from keyrun.cache.gateway.link import Link
from keyrun.cache.gateway.serving import Prepared, Serving
from keyrun.cache.gateway.wiring import Gateway
from keyrun.cache.rule import Space
from keyrun.cache.tokens import new_token
from keyrun.egress.addresses import Origin, origin_of
from keyrun.egress.authority import Authority
from keyrun.egress.settings.common import basic
from keyrun.insights.tallies import covered_s
from keyrun.pools.host.exchange import Exchange
from keyrun.pools.host.outbound import Outbound
from keyrun.pools.messages import MAX_RESTORES, Restore
from keyrun.store.store import Store

T = TypeVar("T")

_DEADLINE_S = 5


class JobCache:
    def __init__(self, store: Store, server: str, outbound: Outbound, warn: Callable[[str], None]) -> None:
        self._store, self._server, self._outbound, self._warn = store, server, outbound, warn
        self.prepared = Prepared(
            secrets.token_hex(16),
            new_token("pull-request"),
            Authority("keyrun cache gateway"),
            self._note,
            outbound.refusal_of,
        )
        self.hits = self.misses = self.restored_bytes = self.saved_bytes = 0
        self._restores: list[Restore] = []
        self._reads: list[tuple[float, float]] = []
        self._writes: list[tuple[float, float]] = []
        self._open: tuple[Serving, Gateway] | None = None
        self._cleanup = ExitStack()

    @property
    def restores(self) -> list[Restore]:
        return sorted(self._restores, key=lambda each: -each.seconds)[:MAX_RESTORES]

    @property
    def cache_s(self) -> float:
        return _covered_s(self._reads)

    @property
    def upload_s(self) -> float:
        return _covered_s(self._writes)

    def open(self, token: str, job: str) -> None:
        self._loop = uvloop.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="gateway", daemon=True)
        thread.start()
        for last_to_first in (self._loop.close, thread.join, lambda: self._loop.call_soon_threadsafe(self._loop.stop)):
            self._cleanup.callback(last_to_first)
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="keyrun-", dir="/tmp"))
        link = Link(self._server, _DEADLINE_S, credential=token)
        serving = Serving(self._store, link, {"job": job}, self._warn, self.prepared)
        self._cleanup.callback(lambda: self._done(serving.close()))
        self._open = serving, self._done(serving.start(folder, os.devnull, with_grpc=False))

    def finish(self, *, has_passed: bool, is_interrupted: bool) -> None:
        if self._open:
            began, (serving, _), self._open = time.monotonic(), self._open, None
            self._done(serving.finish(has_passed=has_passed, is_interrupted=is_interrupted))
            self.count_as_upload(began)

    def count_as_upload(self, began: float) -> None:
        self._writes.append((began, time.monotonic()))

    def close(self) -> None:
        self._cleanup.close()

    def has_route(self, target: str) -> bool:
        return target.startswith(("/cache/", "/v2/", f"/{self.prepared.secret}/"))

    def serve(self, exchange: Exchange, target: str) -> None:
        """Only this job can reach its gate, so it needs no token. actions/cache would send GitHub's."""
        if not self._open:
            return exchange.answer(403, "keyrun: the cache is only for a job that has been admitted\n")
        began, url = time.monotonic(), f"http://{self._open[1].address}"
        request = exchange.request_to(url + target, {"authorization": f"Bearer {self.prepared.token}"})
        exchange.forward(self._outbound.transport(origin_of(url), is_direct=True), request)
        if exchange.method in ("PUT", "PATCH", "POST"):
            self.saved_bytes += exchange.sent
            self.count_as_upload(began)
        return None

    def proxy_for(self, exchange: Exchange, target: Origin) -> str | None:
        """Only the package managers have this login, and only they have been told to trust the gateway's authority."""
        given = exchange.headers.get("proxy-authorization", "").encode("latin-1")
        if not self._open or not hmac.compare_digest(given, basic("keyrun", self.prepared.secret).encode()):
            return None
        gateway = self._open[1]
        mirrored = (
            url for each in gateway.upstreams if each.protocol in ("npm", "pypi") for url in (each.url, each.files)
        )
        return gateway.proxy if target[1:] in {origin_of(url)[1:] for url in mirrored if url} else None

    def _note(self, found: Found | None, size: int, seconds: float) -> None:
        if not found:
            self.misses += 1
            return
        entry, now = found.entry, time.monotonic()
        self.hits, self.restored_bytes = self.hits + 1, self.restored_bytes + size
        key = entry.key.partition("/")[2] if entry.protocol == "actions" else entry.key
        self._restores.append(
            Restore(entry.protocol, key[-250:], found.tier, size, round(seconds, 4), Space.named(entry.space).kind)
        )
        self._restores = self.restores if len(self._restores) > 2 * MAX_RESTORES else self._restores
        self._reads.append((now - seconds, now))

    def _done(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _covered_s(spans: list[tuple[float, float]]) -> float:
    return round(covered_s([start for start, _ in spans], [end for _, end in spans]), 3)
