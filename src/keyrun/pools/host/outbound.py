"""A job's way out: only to the hosts that its pool lists, and each connection is logged."""

import ipaddress
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache

import httpx

from keyrun.cache.gateway.passing import connect_to
from keyrun.egress.addresses import Origin, is_listed, origin_of
from keyrun.egress.settings.trust import upstream_context
from keyrun.egress.sockets import copy
from keyrun.egress.upstream import proxy_for
from keyrun.pools.host.exchange import Exchange
from keyrun.pools.messages import MAX_CONNECTIONS, Connection

ANY_HOST = "*"
_UNLISTED = "is not among the hosts that this pool allows"

_log = logging.getLogger(__name__)
_trusting = cache(upstream_context)


class NotAllowed(Exception):
    """Its text reaches the job."""


class Outbound:
    """Safe to share between threads."""

    def __init__(self, allowed: Collection[str], about: Mapping[str, str], on_bytes: Callable[[], None]) -> None:
        self._allowed, self._about, self._on_bytes = allowed, about, on_bytes
        self._lock = threading.Lock()
        self._connections: dict[tuple[str, bool], Connection] = {}
        self._transports: dict[tuple[str | None, bool], httpx.HTTPTransport] = {}
        self._sockets: set[socket.socket] = set()

    @property
    def connections(self) -> list[Connection]:
        with self._lock:
            return sorted(self._connections.values(), key=lambda each: (each.is_allowed, each.host))

    def tunnel(self, exchange: Exchange, target: Origin, proxy: str | None) -> None:
        addresses, failure = self._addresses(target), OSError(f"{target.host} has no address")
        for address in addresses:
            try:
                other = connect_to(target if proxy else target._replace(host=address), proxy or proxy_for(target))
            except OSError as error:
                failure = error
                continue
            with other:
                self._sockets.add(other)
                try:
                    other.sendall(exchange.become_tunnel())
                    upward = threading.Thread(
                        target=self._copy, args=(exchange.client, other, target, "sent"), daemon=True
                    )
                    upward.start()
                    self._copy(other, exchange.client, target, "received")
                    return upward.join()
                finally:
                    self._sockets.discard(other)
        raise failure

    def forward(self, exchange: Exchange, url: str, proxy: str | None, headers: Mapping[str, str] = {}) -> None:
        target = origin_of(url)
        request = self._pinned(exchange.request_to(url, {**headers, "host": target.authority}), target, proxy)
        try:
            exchange.forward(self.transport(target, proxy), request)
        finally:
            self._count(target, True, sent=exchange.sent, received=exchange.received)

    def fetch(self, request: httpx.Request) -> httpx.Response:
        """For the host's own small calls on a job's behalf."""
        request.extensions = {"timeout": dict.fromkeys(("connect", "read", "write", "pool"), 120)}
        target = origin_of(str(request.url))
        response = self.transport(target).handle_request(self._pinned(request, target, None))
        try:
            response.read()
        finally:
            response.close()
        return response

    def refusal_of(self, url: str) -> str | None:
        """For a registry that the server fetches from on the job's behalf."""
        if not self._is_permitted(target := origin_of(url)):
            return str(self._refusal(target, _UNLISTED))
        self._count(target, True, times=1)
        return None

    def transport(self, target: Origin, proxy: str | None = None, *, is_direct: bool = False) -> httpx.HTTPTransport:
        kind = None if is_direct else proxy or proxy_for(target), target.scheme == "https"
        with self._lock:
            if kind not in self._transports:
                verify = _trusting() if kind[1] else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
                self._transports[kind] = httpx.HTTPTransport(verify=verify, proxy=kind[0], limits=limits)
            return self._transports[kind]

    def close(self) -> None:
        for other in list(self._sockets):
            with suppress(OSError):
                other.shutdown(socket.SHUT_RDWR)
        for transport in list(self._transports.values()):
            transport.close()

    def _pinned(self, request: httpx.Request, target: Origin, proxy: str | None) -> httpx.Request:
        """To the address that was checked, since a name can be made to give another the next time."""
        addresses = self._addresses(target)
        if not proxy and not self._is_named(target):
            request.url = request.url.copy_with(host=addresses[0])
            request.extensions = {**request.extensions, "sni_hostname": target.host}
        elif not proxy and target.host.endswith(".localhost"):
            request.url = request.url.copy_with(host=addresses[0])
        return request

    def _is_permitted(self, target: Origin) -> bool:
        return is_listed(f"{target}/", self._allowed) or (ANY_HOST in self._allowed and target.port in (80, 443))

    def _is_named(self, target: Origin) -> bool:
        return is_listed(f"{target}/", (entry for entry in self._allowed if not entry.startswith("*")))

    def _addresses(self, target: Origin) -> list[str]:
        """Only a host that is listed by its whole name may be this machine, and `*` leads into no private network."""
        is_named, is_matched = self._is_named(target), is_listed(f"{target}/", self._allowed)
        if not self._is_permitted(target):
            raise self._refusal(target, _UNLISTED)
        if target.host.endswith(".localhost"):  # RFC 6761 keeps such names from DNS
            found = ["127.0.0.1"]
        elif is_named or (proxy_for(target) and not _is_address(target.host) and target.host != "localhost"):
            self._count(target, True, times=1)
            return [target.host]
        else:
            listed = socket.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM)
            found = sorted({str(each[4][0]) for each in listed}, key=lambda address: ":" in address)
        if not (usable := [each for each in found if is_named or _is_open(each, may_be_private=is_matched)]):
            raise self._refusal(target, "is an address of this machine or its network, and is not listed by name")
        self._count(target, True, times=1)
        return usable

    def _refusal(self, target: Origin, problem: str) -> NotAllowed:
        self._count(target, False, times=1)
        return NotAllowed(f"{target.authority} {problem}. An admin can add it with `keyrun pool set --allow-host`.")

    def _count(self, target: Origin, is_allowed: bool, **amounts: int) -> None:
        host = f"{target.host}:{target.port}"[-260:]
        if "times" in amounts:
            _log.info("connection" if is_allowed else "connection refused", extra={**self._about, "to": host})
        with self._lock:
            if (host, is_allowed) not in self._connections and len(self._connections) >= MAX_CONNECTIONS - 2:
                host = "others"
            known = self._connections.get((host, is_allowed), Connection(host, is_allowed, 0, 0, 0))
            sums = (getattr(known, name) + amounts.get(name, 0) for name in ("times", "sent", "received"))
            self._connections[host, is_allowed] = Connection(host, is_allowed, *sums)

    def _copy(self, source: socket.socket, sink: socket.socket, target: Origin, direction: str) -> None:
        def moved(size: int) -> None:
            self._count(target, True, **{direction: size})
            self._on_bytes()

        copy(source, sink, moved)


def _is_address(host: str) -> bool:
    """In any spelling that a resolver takes for one, such as 0x7f.1."""
    try:
        return bool(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST))
    except (OSError, UnicodeError):
        return False


def _is_open(text: str, *, may_be_private: bool) -> bool:
    address = ipaddress.ip_address(text.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    is_near = address.is_loopback or address.is_link_local or address.is_unspecified or address.is_multicast
    return not is_near and (may_be_private or address.is_global)
