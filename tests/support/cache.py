"""A server's cache as tests use it: tokens, gateways, and a link to the server that can be made to fail."""

import json
import re
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.support.repo import KEYRUN, clean_env, wait_until
from tests.support.services import loopback_client

_READS = re.compile("/cache/keyrun/(entry|find|search|download)")
FAULTS = ("refuses", "500", "hangs", "damages")
_HOLD = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.exit(int(sys.stdin.read() or 0))"


class Cached:
    """One repository's part of a site's cache."""

    def __init__(self, site, folder, name=None):
        self.site, self.folder, self.name = site, folder, name or f"c{uuid.uuid4().hex[:10]}"

    def token(self, token_class, **fields):
        made = self.site.api("POST", "/cache/tokens", body={"repo": self.name, "token_class": token_class, **fields})
        return Identity(self.site, made["token"], made["writer"])

    def stats(self):
        return self.site.api("GET", "/cache/stats", repo=self.name)

    def env(self, identity, node="node", server=None):
        """Its deadline is long, for a busy machine must not look like an outage."""
        own = {"KEYRUN_SERVER": server or self.site.url, "KEYRUN_HOME": str(self.folder / node)}
        token = getattr(identity, "token", identity)
        return own | {"KEYRUN_CACHE_DEADLINE": "60s"} | ({"KEYRUN_CACHE_TOKEN": token} if token else {})

    @contextmanager
    def gateway(self, identity, *options, status=0, env=None, **where):
        """`keyrun cache exec`, with a command that waits for the block to end."""
        command = [*KEYRUN, "cache", "exec", *options, "--", sys.executable, "-c", _HOLD]
        env = clean_env(self.folder) | self.env(identity, **where) | (env or {})
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, env=env, cwd=self.folder, text=True, **pipes) as process:
            try:
                given = json.loads(process.stdout.readline() or sys.exit(process.stderr.read()))
                job = SimpleNamespace(process=process, env=given, http=self.site.http, token=given["TURBO_TOKEN"])
                job.url, job.grpc = given["ACTIONS_RESULTS_URL"].rstrip("/"), None
                yield job
            except BaseException:
                process.kill()
                raise
            job.said = process.communicate(str(status), 120)[1]
            assert process.returncode == status, job.said


class Identity:
    def __init__(self, site, token, writer=None):
        self.site, self.token, self.writer, self.http = site, token, writer, site.http
        self.grpc = site.settings.get("cache", {}).get("grpc_listen")

    @property
    def url(self):
        return self.site.url

    def details(self):
        return self.site.api("GET", f"/cache/writers/{self.writer}")

    def end(self, outcome, status=200):
        return self.site.api("POST", f"/cache/writers/{self.writer}/end", body={"outcome": outcome}, status=status)

    def finish(self):
        """As a session's gateway does."""
        headers = {"authorization": f"Bearer {self.token}"}
        return self.http.post(f"{self.url}/cache/keyrun/finish", headers=headers, json={"passed": True})

    def purge(self, **query):
        return self.site.api("POST", f"/cache/writers/{self.writer}/purge", **query)

    def tiers(self, count):
        """Of its restores, the oldest first, once that many are on record."""

        def listed():
            tiers = [each["tier"] for each in reversed(self.details()["restores"]) for _ in range(each["times"])]
            return len(tiers) >= count and tiers

        return wait_until(listed)


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        link = self.server.link
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        is_spared = link.only not in self.path or (self.path.endswith("/sessions") and not link.fails_sessions)
        fault = None if is_spared else link.fault
        link.faulted += bool(fault and _READS.match(self.path) and (self.command == "GET" or "?" not in self.path))
        if fault in ("refuses", "hangs"):
            fault == "hangs" and link.closed.wait()
            self.close_connection = True
            return
        status, headers, data = 500, {}, b"no"
        if fault != "500":
            sent = {name: value for name, value in self.headers.items() if name.lower() != "host"}
            answer = link.http.request(self.command, link.target + self.path, headers=sent, content=body)
            status, headers, data = answer.status_code, dict(answer.headers), answer.content
        if fault == "damages" and data:
            data = data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 0x55]) + data[len(data) // 2 + 1 :]
        self.send_response(status)
        for name, value in (headers | {"content-length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "stalls" else data)
        if fault == "stalls" and data:
            link.closed.wait()

    do_GET = do_PUT = do_POST = relay

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """A gateway hangs up when its patience ends."""


@contextmanager
def failing(target, fault, *, fails_sessions=False, only=""):
    """Passes requests on to a real server, until `fault` is set. By default a job still gets its session.

    `faulted` counts the reads that met the fault."""
    with _Server(("127.0.0.1", 0), _Relay) as server, loopback_client() as http:
        link = server.link = SimpleNamespace(target=target, fault=fault, fails_sessions=fails_sessions, faulted=0)
        link.only = only
        link.http, link.closed, link.url = http, threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield link
        finally:
            link.closed.set()
            with suppress(OSError):
                server.shutdown()
