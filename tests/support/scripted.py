"""A server on loopback that answers as it is told."""

import json
import queue
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Scripted(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.received.put((self.path, {name.lower(): value for name, value in self.headers.items()}, body))
        status, headers, content = self.server.answers[0]
        del self.server.answers[: min(1, len(self.server.answers) - 1)]
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"content-length": str(len(content))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass


@contextmanager
def scripted(*answers):
    """Gives its answers in turn, and then repeats the last."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.answers, server.received = list(answers), queue.Queue()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
