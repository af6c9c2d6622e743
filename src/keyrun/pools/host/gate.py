"""The one address that a sandbox can reach. It is a proxy, the cache, and the way to ask the host."""

import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from urllib.parse import parse_qsl

import h11
import httpx

from keyrun.egress.addresses import normalized, origin_of
from keyrun.egress.server import MAX_CONNECTIONS
from keyrun.pools.host.caching import JobCache
from keyrun.pools.host.exchange import Exchange, TooLarge
from keyrun.pools.host.outbound import NotAllowed, Outbound

Question = Callable[[Exchange, Mapping[str, str]], None]

_OWN = "/_keyrun/"


class Pulse:
    """When the sandbox was last heard from."""

    def __init__(self) -> None:
        self.at = time.monotonic()

    def __call__(self) -> None:
        self.at = time.monotonic()


class Gate:
    def __init__(
        self,
        address: str,
        pulse: Pulse,
        outbound: Outbound,
        cache: JobCache,
        questions: Mapping[str, Question],
        relay: Callable[[Exchange, str], None] | None,
    ) -> None:
        self._address, self._pulse, self._outbound, self._cache = address, pulse, outbound, cache
        self._questions, self._relay = questions, relay
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        self._listener: socket.socket | None = None

    def start(self, listener: socket.socket) -> None:
        self._listener = listener
        self._pulse()
        threading.Thread(target=self._accept, args=(listener,), name="gate", daemon=True).start()

    def close(self) -> None:
        if self._listener:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        with listener, suppress(OSError):
            while self._room.acquire():
                threading.Thread(target=self._attend, args=(listener.accept()[0],), name="gate", daemon=True).start()

    def _attend(self, client: socket.socket) -> None:
        try:
            with client, suppress(OSError, h11.ProtocolError):
                if client.family != socket.AF_UNIX:  # which a microVM's are
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection = h11.Connection(h11.SERVER)
                while exchange := Exchange.receive(client, connection, self._pulse):
                    self._serve(exchange)
                    if (connection.our_state, connection.their_state) != (h11.DONE, h11.DONE):
                        return
                    connection.start_next_cycle()
        finally:
            self._room.release()

    def _serve(self, exchange: Exchange) -> None:
        try:
            return self._route(exchange)
        except NotAllowed as refusal:
            status, problem = 403, str(refusal)
        except TooLarge:
            status, problem = 413, "this is too large"
        except (ValueError, httpx.InvalidURL):
            status, problem = 400, "this is not a request that can be served"
        except (httpx.HTTPError, OSError) as error:
            status, problem = 502, f"the other side could not be reached: {type(error).__name__}"
        if not exchange.is_answered:
            exchange.answer(status, f"keyrun: {problem}\n", {"connection": "close"})
        return None

    def _route(self, exchange: Exchange) -> None:
        target = exchange.target.removeprefix(f"http://{self._address}") if "/" in exchange.target else exchange.target
        if exchange.method == "CONNECT":
            origin = origin_of(f"https://{target}")
            self._outbound.tunnel(exchange, origin, self._cache.proxy_for(exchange, origin))
        elif not target.startswith("/"):
            self._outbound.forward(exchange, normalized(target), self._cache.proxy_for(exchange, origin_of(target)))
        elif target.startswith(_OWN):
            name, _, query = target.removeprefix(_OWN).partition("?")
            if exchange.method != "POST" or name not in self._questions:
                raise ValueError
            self._questions[name](exchange, dict(parse_qsl(query)))
        elif self._cache.has_route(target):
            self._cache.serve(exchange, target)
        elif self._relay:
            self._relay(exchange, target)
        else:
            raise ValueError
