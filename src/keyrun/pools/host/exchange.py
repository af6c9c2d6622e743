"""One HTTP request from a sandbox, and its answer. Bodies are streamed."""

import socket
from collections.abc import Callable, Iterator, Mapping
from http.client import responses

import h11
import httpx

from keyrun.model.units import MIB

_PIECE = 1 << 18
_OF_ONE_HOP = {"connection", "keep-alive", "transfer-encoding", "te", "upgrade", "expect", "proxy-connection"}
_TIMEOUTS = {"connect": 30, "read": 3600, "write": 3600, "pool": None}


class TooLarge(ValueError): ...


class Exchange:
    def __init__(
        self, client: socket.socket, connection: h11.Connection, head: h11.Request, on_bytes: Callable[[], None]
    ) -> None:
        self.client, self._connection, self._on_bytes = client, connection, on_bytes
        self.method, self.target = head.method.decode(), head.target.decode("latin-1")
        self._headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
        self.headers = dict(self._headers)
        self.sent = self.received = 0

    @classmethod
    def receive(
        cls, client: socket.socket, connection: h11.Connection, on_bytes: Callable[[], None]
    ) -> "Exchange | None":
        head = _next_event(client, connection)
        on_bytes()
        return cls(client, connection, head, on_bytes) if isinstance(head, h11.Request) else None

    @property
    def is_answered(self) -> bool:
        return self._connection.our_state is not h11.SEND_RESPONSE

    def chunks(self, limit: float = float("inf")) -> Iterator[bytes]:
        if self._connection.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, headers=[]))
        while self._connection.their_state is h11.SEND_BODY:
            if isinstance(event := _next_event(self.client, self._connection), h11.Data):
                self.sent += len(event.data)
                if self.sent > limit:
                    raise TooLarge
                self._on_bytes()
                yield bytes(event.data)

    def read(self) -> bytes:
        return b"".join(self.chunks(MIB))

    def answer(self, status: int, body: bytes | str = b"", headers: Mapping[str, str] | None = None) -> None:
        data = body.encode(errors="replace") if isinstance(body, str) else body
        listed = {"content-type": "text/plain", **(headers or {})} | (
            {} if status == 204 else {"content-length": str(len(data))}
        )
        self._respond(
            status, [(name.encode(), value.encode("latin-1")) for name, value in listed.items()], iter([data])
        )

    def become_tunnel(self) -> bytes:
        """Returns what the client has sent ahead."""
        self.read()
        self._send(h11.Response(status_code=200, headers=[], reason="Connection established"))
        return self._connection.trailing_data[0]

    def request_to(self, url: str, replaced: Mapping[str, str], body: bytes | None = None) -> httpx.Request:
        """A header that is replaced by nothing is left out."""
        dropped = {*_OF_ONE_HOP, "proxy-authorization", *replaced, *["content-length"] * (body is not None)}
        headers = [(name, value) for name, value in self._headers if name not in dropped]
        headers += [(name, value) for name, value in replaced.items() if value]
        has_body = self.headers.get("content-length", "0") != "0" or "transfer-encoding" in self.headers
        content = body if body is not None else self.chunks() if has_body else self.read()
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers]
        return httpx.Request(self.method, url, headers=encoded, content=content, extensions={"timeout": _TIMEOUTS})

    def forward(self, transport: httpx.HTTPTransport, request: httpx.Request) -> None:
        response = transport.handle_request(request)
        try:
            headers = [
                (name, value) for name, value in response.headers.raw if name.lower().decode() not in _OF_ONE_HOP
            ]
            self._respond(response.status_code, headers, response.iter_raw())
        finally:
            response.close()

    def _respond(self, status: int, headers: list[tuple[bytes, bytes]], chunks: Iterator[bytes]) -> None:
        self._send(h11.Response(status_code=status, headers=headers, reason=responses.get(status, "")))
        for chunk in chunks:
            if chunk and self.method != "HEAD":
                self.received += len(chunk)
                self._send(h11.Data(chunk))
        self._send(h11.EndOfMessage())

    def _send(self, event: h11.Event) -> None:
        self.client.sendall(self._connection.send(event) or b"")
        self._on_bytes()


def _next_event(client: socket.socket, connection: h11.Connection) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(client.recv(_PIECE))
    return event
