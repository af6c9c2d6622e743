"""Small servers on loopback: one that takes webhooks, and a proxy that sees each write to what is behind it."""

import hmac
import json
import threading
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer

from tests.support.github import Handler
from tests.support.services import loopback_client

_HOP_BY_HOP = ("connection", "transfer-encoding", "content-length")


@contextmanager
def _serving(respond):
    class Own(Handler):
        def answer(self):
            if answer := respond(self, self.read_body()):
                status, headers, content = answer
                with suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in ({"content-length": str(len(content))} | headers).items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(content)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Own) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Heard(list):
    refusals = 0
    """How many are answered with 503 first."""


@contextmanager
def listener(project, name="team", **about):
    """Yields the bodies of the webhooks that it has taken. Each must be signed."""
    heard, unsigned = Heard(), []

    def respond(request, body):
        if (
            request.headers["x-keyrun-signature-256"]
            != f"sha256={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"
        ):
            unsigned.append(body)
        if heard.refusals:
            heard.refusals -= 1
            return 503, {}, b""
        heard.append(json.loads(body))
        return 204, {}, b""

    with _serving(respond) as url:
        secret = project.api("PUT", "/listeners", body={"name": name, "url": f"{url}/a-secret-path", **about})["secret"]
        yield heard
    assert not unsigned


@contextmanager
def proxy(to, after):
    """`after(method, path, body, status)` is called before each answer, which is lost if it returns true."""

    def respond(request, body):
        headers = [each for each in request.headers.items() if each[0].lower() not in _HOP_BY_HOP]
        with client.stream(request.command, to + request.path, headers=headers, content=body) as response:
            content = b"".join(response.iter_raw())
        kept = {
            n: v for n, v in response.headers.items() if n not in _HOP_BY_HOP[: 2 if request.command == "HEAD" else 3]
        }
        return (
            None
            if after(request.command, request.path, body, response.status_code)
            else (response.status_code, kept, content)
        )

    with loopback_client() as client, _serving(respond) as url:
        yield url
