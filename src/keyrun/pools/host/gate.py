"""The one address that a sandbox can reach. It is a proxy, the cache, and the way to ask the host."""

import socket
import time
from collections.abc import Callable, Mapping
from urllib.parse import parse_qsl

import h11
import httpx

from keyrun.egress.addresses import normalized, origin_of
from keyrun.egress.sockets import Acceptor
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
        self._acceptor = Acceptor("gate", self._attend)

    def start(self, listener: socket.socket) -> None:
        self._pulse()
        self._acceptor.start(listener)

    def close(self) -> None:
        self._acceptor.stop()

    def _attend(self, client: socket.socket) -> None:
        connection = h11.Connection(h11.SERVER)
        while exchange := Exchange.receive(client, connection, self._pulse):
            self._serve(exchange)
            if (connection.our_state, connection.their_state) != (h11.DONE, h11.DONE):
                return
            connection.start_next_cycle()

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
