"""HTTP/1.1 on a task's listener, a thread for each connection. A tunnel ends here, so every request is seen."""

import socket
import ssl
from collections.abc import Callable, Mapping
from http.client import responses

import h11

from keyrun.egress.addresses import PROXY, Origin, normalized, origin_of
from keyrun.egress.authority import Authority
from keyrun.egress.messages import Reply, Request, page
from keyrun.egress.sockets import Acceptor
from keyrun.model.units import MIB

_CHUNK = 1 << 18
_TLS_HANDSHAKE = b"\x16"


class Server:
    max_body = 16 * MIB

    def __init__(self, answer: Callable[[Request], Reply], authority: Authority, note: Callable[[str], None]) -> None:
        self._answer = answer
        self._authority = authority
        self._note = note
        self._acceptor = Acceptor("proxy", self._attend)

    def start(self, listener: socket.socket) -> None:
        self._acceptor.start(listener)

    def stop(self) -> None:
        self._acceptor.stop()

    def admits(self, headers: Mapping[str, str]) -> bool:
        """Asked before the body is read. Only the task can reach a task's listener."""
        return True

    def _attend(self, client: socket.socket) -> None:
        if target := self._converse(client, None):
            self.tunnel(client, target)

    def tunnel(self, client: socket.socket, target: Origin) -> None:
        # Some clients tunnel plain HTTP too.
        if client.recv(1, socket.MSG_PEEK) != _TLS_HANDSHAKE:
            self._converse(client, target._replace(scheme="http"))
            return
        try:
            secured = self._authority.context(target.host).wrap_socket(client, server_side=True)
        except ssl.SSLError as error:
            if "ALERT" in str(error.reason):
                self._note(f"a client of {target.authority} does not trust the proxy; point it at $SSL_CERT_FILE")
            return
        with secured:
            self._converse(secured, target)

    def _converse(self, client: socket.socket, tunnel: Origin | None) -> Origin | None:
        """Returns where the client wants a tunnel to, if it does."""
        connection = h11.Connection(h11.SERVER)
        while True:
            try:
                if not (received := self._receive(client, connection, is_admitted=bool(tunnel))):
                    return None
                head, body = received
                method, target = head.method.decode(), head.target.decode()
                if method == "CONNECT" and not tunnel:
                    origin = origin_of(f"https://{target}")
                    client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                    return origin
                url = normalized(f"{tunnel or PROXY}{target}" if target.startswith("/") else target)
            except (h11.RemoteProtocolError, ValueError):
                if tunnel:
                    self._note(f"a client tried to reach {tunnel.authority} with something other than HTTP")
                _send(client, connection, page(b"keyrun: this is not an HTTP request that can be served\n", status=400))
                return None
            request = Request(method, url, _headers(head), body)
            _send(client, connection, self._answer(request), is_head=method == "HEAD")
            if connection.our_state is not h11.DONE:
                return None
            connection.start_next_cycle()

    def _receive(
        self, client: socket.socket, connection: h11.Connection, *, is_admitted: bool
    ) -> tuple[h11.Request, bytes] | None:
        head, body = None, bytearray()
        while len(body) <= self.max_body:
            event = connection.next_event()
            if event is h11.NEED_DATA:
                if connection.they_are_waiting_for_100_continue:
                    client.sendall(connection.send(h11.InformationalResponse(status_code=100, headers=[])))
                connection.receive_data(client.recv(1 << 16))
            elif isinstance(event, h11.Request):
                head = event
                if not is_admitted and not self.admits(_headers(head)):
                    _send(client, connection, page(b"")._replace(status=407, headers={"proxy-authenticate": "Basic"}))
                    return None
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                return (head, bytes(body)) if head else None
        raise ValueError("the request is too large")


def _headers(head: h11.Request) -> dict[str, str]:
    return {name.decode(): value.decode("latin-1") for name, value in head.headers}


def _send(client: socket.socket, connection: h11.Connection, reply: Reply, *, is_head: bool = False) -> None:
    with reply.body:
        headers = [
            (name.encode(), value.encode())
            for name, value in {"content-length": str(reply.size), **reply.headers}.items()
        ]
        head = h11.Response(status_code=reply.status, reason=responses.get(reply.status, ""), headers=headers)
        pending = connection.send(head)
        while not is_head and (chunk := reply.body.read(_CHUNK)):
            client.sendall(pending + connection.send(h11.Data(chunk)))
            pending = b""
        if pending := pending + connection.send(h11.EndOfMessage()):
            client.sendall(pending)
