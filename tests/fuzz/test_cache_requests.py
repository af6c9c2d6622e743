"""Requests in each of the cache's protocols, to a real store."""

import asyncio
import time
from urllib.parse import unquote

import pytest

from keyrun.auth.roles import OPERATOR
from keyrun.cache.routes import PREFIXES
from keyrun.ci.cache import create_token
from keyrun.ci.home import Home
from keyrun.ci.hub import Hub
from tests.fuzz.mutation import fuzzed, sample

SERVED = {}


class Connection:
    """Stands in for the socket, which answers with an entry's bytes are written to directly."""

    def __init__(self):
        self.arrived_at, self.status = time.monotonic(), None

    async def send(self, status, *_):
        self.status = status
        return True

    send_file = send


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEYRUN_HOME", str(tmp_path_factory.mktemp("home")))
        with Hub(Home()) as hub, asyncio.Runner() as runner:
            token = create_token(hub, OPERATOR, "app", "protected").token
            SERVED.update(front=hub.cache_front, run=runner.run, token=token.encode())
            yield


def status_of(request):
    """None for what uvicorn would not hand over, and for downloads, which need an upstream."""
    head, _, body = request.partition(b"\n\n")
    first, *lines = head.split(b"\n")
    method, _, target = first.decode("latin-1").partition(" ")
    path, _, query = target.partition("?")
    if not (first.isascii() and method.isalpha() and (path := unquote(path)).startswith(PREFIXES)):
        return None
    if path.startswith(("/cache/go/", "/cache/npm/", "/cache/pypi/", "/cache/keyrun/")):
        return None
    headers = [(name.lower(), value) for name, _, value in (line.partition(b": ") for line in lines)]
    headers += [(b"authorization", b"Bearer " + SERVED["token"]), (b"content-length", b"%d" % len(body))]
    scope = {"method": method, "path": path, "query_string": query.encode(), "headers": headers, "scheme": "http"}
    connection = scope["direct"] = Connection()

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        connection.status = message.get("status", connection.status)

    SERVED["run"](SERVED["front"](scope, receive, send))
    return connection.status


REQUESTS = sample("cache_requests.txt").rstrip().split("\n--\n")


def test_the_samples_reach_the_protocols():
    assert [request for request in REQUESTS if not 200 <= status_of(request.encode()) < 300] == []


@fuzzed(REQUESTS, inputs=300)
def test_no_request_makes_the_cache_fail(data):
    assert (status_of(data) or 0) < 500
