"""The proxy on a plain loopback listener, with this machine's settings in a temporary home."""

import base64
import http.client
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from keyrun.egress import defaults, upstream
from keyrun.egress.addresses import is_listed
from keyrun.egress.proxy import Proxy
from keyrun.egress.settings import common
from keyrun.model.files import FILE, File
from keyrun.store.settings import Settings
from keyrun.store.store import Store
from tests.support.registries import Crates, GoProxy, Npm, Pypi, Site
from tests.support.repo import wait_until


class Task:
    """Stands where a sandbox would. Its clients know the `usual` addresses."""

    def __init__(self, proxy, files, hosts, usual):
        part = [File(path, FILE, "") for path in files], lambda wanted: ([files[f.path].encode()] for f in wanted)
        self.link = proxy.link(hosts, [part], usual, lambda _: usual.encode())
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.link.serve(listener)

    def get(self, target, timeout=60, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout)) as connection:
            connection.request("GET", target, headers={name.replace("_", "-"): v for name, v in headers.items()})
            response = connection.getresponse()
            return response.status, response.read()

    def account(self, timed_out=False):
        return self.link.account(threading.Event(), timed_out=timed_out)


class Machine:
    def __init__(self, home, stack):
        self.home = home
        self.serve = stack.enter_context
        self._stack = stack
        self.store = stack.enter_context(Store(Settings(str(home / "store"), "", 0, 0, 1 << 20)))
        self._proxy = stack.enter_context(closing(Proxy(self.store)))

    def write(self, path, text):
        (self.home / path).parent.mkdir(parents=True, exist_ok=True)
        (self.home / path).write_text("\ufeff" * (path != ".netrc") + text, newline="\r\n")

    def task(self, files=None, hosts=(), usual=""):
        task = Task(self._proxy, files or {}, hosts, usual)
        self._stack.callback(task.link.stop)
        return task


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name != "PYTEST_CURRENT_TEST":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))

    def open_in_home(path, **options):
        """This machine's real system files must not name an upstream."""
        return open(path if Path(path).is_relative_to(tmp_path) else tmp_path / "absent", **options)

    monkeypatch.setattr(common, "open", open_in_home, raising=False)
    monkeypatch.setattr(upstream, "_PAUSES_S", (0, 0, 0))
    with ExitStack() as stack:
        yield Machine(tmp_path, stack)


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://a.test/x", True),
        ("http://A.test:80/", True),
        ("https://a.test:8443/", False),
        ("https://sub.a.test/", False),
        ("https://a.test@other.test/", False),
        ("https://x.y.b.test/", True),
        ("https://b.test/", False),
        ("https://notb.test/", False),
        ("http://c.test:81/", True),
        ("http://c.test/", False),
        ("http://[::1]:81/", True),
        ("http://[::2]/", True),
    ],
)
def test_hosts(url, allowed):
    assert is_listed(url, ["a.test", "*.b.test", "c.test:81", "[::1]:81", "[::2]"]) == allowed


def test_pip_merges_its_indexes_and_uv_takes_the_first(machine, monkeypatch):
    public, private = machine.serve(Pypi()), machine.serve(Pypi())
    public.publish("lib", "2.0"), private.publish("lib", "1.0")
    public.authorization, private.authorization = basic("from:netrc"), basic("u:p@ss")
    machine.write(".netrc", "machine 127.0.0.1 login from password netrc\n")
    extra = private.index.replace("//", "//u:p%40ss@")
    machine.write(
        ".config/pip/pip.conf", f"[global]\nindex_url = {public.index}\n[install]\nextra-index-url =\n {extra}\n"
    )
    machine.write(
        ".config/uv/uv.toml", f'index-url = "{public.index}"\n[[index]]\nname = "my-own"\nurl = "{private.index}"\n'
    )
    monkeypatch.setenv("UV_INDEX_MY_OWN_USERNAME", "u")
    monkeypatch.setenv("UV_INDEX_MY_OWN_PASSWORD", "p@ss")
    for client, versions in {"pip/26": ["1.0", "2.0"], "uv/0.12": ["1.0"]}.items():
        page = machine.task().get("/pypi/simple/Lib/", user_agent=client, accept="application/vnd.pypi.simple.v1+json")[
            1
        ]
        assert json.loads(page)["versions"] == versions


def test_the_usual_addresses_are_answered_from_the_mirror(machine, monkeypatch):
    mirror, usual, files = machine.serve(Pypi()), machine.serve(Site()), machine.serve(Site())
    wheel = mirror.publish("lib", "1.0")
    monkeypatch.setenv("PIP_INDEX_URL", mirror.index)
    task = machine.task(usual=f"pypi={usual.url}/simple\npypi_files={files.url}\n")
    assert wheel.sha256.encode() in task.get(f"{usual.url}/simple/lib/")[1]
    (listed,) = json.loads(task.get(f"{usual.url}/pypi/lib/1.0/json")[1])["urls"]
    assert task.get(listed["url"]) == task.get(f"{files.url}/ab/cd/{wheel.filename}") == (200, wheel.data)
    assert task.get(f"{usual.url}/account")[0] == 403
    assert usual.requests + files.requests == []


def test_with_no_setting_the_clients_own_default_is_the_upstream(machine):
    usual = machine.serve(Npm())
    tarball = usual.publish("lib", "1.0.0")
    assert machine.task(usual=f"asked=npm\nnpm={usual.url}\n").get(f"/npm{tarball.path}") == (200, tarball.data)
    assert b"has no npm to ask" in machine.task().get("/npm/lib")[1]
    assert defaults.parse("asked=npm\nnpm=\n")[1] is False


def test_npm_scopes_and_tokens_stay_with_their_registry_across_a_redirect(machine, monkeypatch):
    public, private, named_by_the_repository, storage = (machine.serve(kind()) for kind in (Npm, Npm, Npm, Site))
    tarball = private.publish("@corp/lib", "1.0.0")
    public.publish("lib", "1.0.0")
    private.redirects[tarball.path], storage.files["/signed"] = f"{storage.url}/signed?token=1", tarball.data
    private.authorization = "Bearer from-env"
    monkeypatch.setenv("CORP_TOKEN", "from-env")
    monkeypatch.setenv("NPM_CONFIG_REGISTRY", public.url)
    machine.write(
        ".npmrc", f'; note\n@corp:registry = "{private.url}"\n//{private.host}/:_authToken=${{CORP_TOKEN}} # note\n'
    )
    task = machine.task()
    assert task.get("/npm/lib")[0] == 200 and public.authorizations == [None]
    assert task.get(f"/npm{tarball.path}") == (200, tarball.data) and storage.authorizations == [None]
    assert private.host.encode() not in task.get("/npm/@corp%2Flib")[1]

    pinning = {
        "pnpm-lock.yaml": f"packages:\n  '@corp/lib@1.0.0':\n    resolution: {{integrity: {tarball.integrity}}}\n"
    }
    assert machine.task(pinning).get(named_by_the_repository.url + tarball.path) == (200, tarball.data)
    assert task.get(named_by_the_repository.url + tarball.path)[0] == 403
    assert named_by_the_repository.requests == []


@pytest.mark.parametrize(("separator", "status", "expected"), [(",", 404, 200), (",", 500, 424), ("|", 500, 200)])
def test_a_goproxy_list_falls_through_as_go_would(machine, separator, status, expected):
    first, second = machine.serve(GoProxy()), machine.serve(GoProxy())
    first.status, module = status, second.publish("example.test/Lib", "v1.0.0")
    machine.write(".config/go/env", f"GOPROXY={first.url}{separator}{second.url},direct\nGOPRIVATE=*.corp.test\n")
    task = machine.task()
    assert task.get(f"/go{module.path}")[0] == expected
    assert task.get("/go/git.corp.test/secret/@v/list")[0] == 403
    assert not any("secret" in path for path in first.requests + second.requests)


def test_gos_checksum_database_is_proxied_and_tells_a_wrong_go_sum_from_tampering(machine, monkeypatch):
    mirror = machine.serve(GoProxy())
    module = mirror.publish("example.test/lib", "v1.0.0")
    record = f"7\n{module.go_sum}\ngo.sum database tree\n".encode()
    lookup = "/sumdb/sums.test/lookup/example.test/lib@v1.0.0"
    mirror.files |= {"/sumdb/sums.test/supported": b"", lookup: record}
    monkeypatch.setenv("GOPROXY", mirror.url)
    task = machine.task({"go.sum": "example.test/lib v1.0.0 h1:wrong=\n"}, usual="go_sums=sums.test\n")
    assert task.get(f"/go{lookup}") == (200, record)
    assert b"the lockfile is wrong" in task.get(f"/go{module.path}")[1]
    assert task.get("/go/sumdb/other.test/latest")[0] == 403
    assert task.account().outage is None


def test_the_locked_index_shows_only_what_cargo_lock_pins(machine):
    mirror = machine.serve(Crates())
    old, _ = mirror.publish("lib", "1.0.0"), mirror.publish("lib", "1.1.0")
    machine.write(
        ".cargo/config.toml", f'[source.crates-io]\nreplace-with = "m"\n[source.m]\nregistry = "{mirror.index}"\n'
    )
    task = machine.task({"Cargo.lock": f'[[package]]\nname = "lib"\nversion = "1.0.0"\nchecksum = "{old.sha256}"\n'})
    assert json.loads(task.get("/crates-locked/3/l/lib")[1])["vers"] == "1.0.0"
    assert task.get("/crates-locked/ot/he/other")[0] == 404
    assert task.account().reuse_s is None
    assert len(machine.task().get("/crates/3/l/lib")[1].splitlines()) == 2


def test_many_requests_share_one_fetch_and_a_damaged_copy_is_fetched_again(machine, monkeypatch):
    mirror = machine.serve(Npm())
    tarball = mirror.publish("lib", "1.0.0")
    monkeypatch.setenv("npm_config_registry", mirror.url)
    tasks = [machine.task(), machine.task()]
    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(lambda task: task.get(f"/npm{tarball.path}"), tasks * 16)) == {(200, tarball.data)}
    assert mirror.requests.count(tarball.path) == 1
    Path(machine.store.blobs.path(tarball.sha256)).write_bytes(b"x" * len(tarball.data))
    assert tasks[0].get(f"/npm{tarball.path}") == (200, tarball.data)


def test_the_machines_own_proxy_carries_the_fetch(machine, monkeypatch):
    outer, site = machine.serve(Site()), machine.serve(Site())
    outer.files[f"{site.url}/file"] = b"through"
    monkeypatch.setenv("HTTP_PROXY", outer.url)
    assert machine.task(hosts=[site.host]).get(f"{site.url}/file") == (200, b"through")
    assert site.requests == []


def test_a_demand_to_log_in_is_the_machines_fault(machine, monkeypatch):
    outer, index = machine.serve(Site()), machine.serve(Pypi())
    index.redirects["/simple/lib/"], index.files["/login"] = "/login?next=/simple/lib/", b'<a href="/help">Help</a>'
    index.redirects["/simple/empty/"], index.files["/moved/Empty/"] = "/moved/Empty/", b'<a href="../">Up</a>'
    monkeypatch.setenv("PIP_INDEX_URL", index.index)
    task = machine.task()
    assert (task.get("/pypi/simple/empty/")[0], task.get("/pypi/simple/lib/")[0]) == (404, 424)

    site, outer.status = machine.serve(Site()), 407
    monkeypatch.setenv("HTTP_PROXY", outer.url)
    task = machine.task(hosts=[site.host])
    task.get(f"{site.url}/file")
    assert "answered 407" in task.account().outage


@pytest.mark.parametrize(
    ("path", "text", "target", "said"),
    [
        (".config/pip/pip.conf", "[global]\nhttps//u;hush@host\n", "/pypi/simple/a/", "pip.conf:2"),
        (".config/pip/pip.conf", "[global]\nindex-url = file:///hush\n", "/pypi/simple/a/", "not an http"),
        (".config/uv/uv.toml", "\nindex-url = hush\n", "/pypi/simple/a/", "uv.toml:2"),
        (".cargo/credentials.toml", "token = hush\n", "/crates/1/a", "credentials.toml:1"),
        (".cargo/config.toml", '[registries]\nown = "hush"\n', "/crates/1/a", "not laid out"),
        (".config/uv/uv.toml", '[[index]]\nname = "hush"\n', "/pypi/simple/a/", "not laid out"),
        (".config/go/env", "GOPROXY=direct\n", "/go/a.test/@v/list", "names no proxy"),
        (".npmrc", "registry=http://SITE/hush/\n", "/npm/a", "answered 500"),
        (".npmrc", "registry=http://SITE\n//SITE/:_authToken=hush\0\n", "/npm/a", "HTTP forbids"),
    ],
)
def test_a_bad_setting_is_the_machines_fault_and_is_not_quoted(machine, path, text, target, said):
    site, other = machine.serve(Site()), machine.serve(Site())
    site.status, other.files["/file"] = 500, b"fine"
    machine.write(path, text.replace("SITE", site.host))
    task = machine.task(hosts=[other.host])
    assert task.get(f"{other.url}/file") == (200, b"fine")
    assert said.encode() in task.get(target)[1]
    account = task.account()
    assert said in account.outage and "hush" not in repr(account)


def test_a_failure_that_the_task_overcomes_is_forgotten_and_a_size_limit_holds(machine):
    site = machine.serve(Site())
    site.files, site.status = {"/file": b"fine", "/huge": bytes(2 << 20)}, 429
    task = machine.task(hosts=[site.host])
    assert task.get(f"{site.url}/file")[0] == 424
    site.status = None
    assert task.get(f"{site.url}/file")[0] == 200
    assert task.account()[2:] == (None, 86400)
    assert b"larger than 1 MiB" in machine.task(hosts=[site.host]).get(f"{site.url}/huge")[1]


def test_a_timeout_while_an_upstream_is_silent_is_an_outage(machine):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        task = machine.task(hosts=[host])
        with socket.create_connection(("127.0.0.1", task.port)) as client:
            client.sendall(f"GET http://{host}/file HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
            with silent.accept()[0]:
                assert "had not finished" in task.account(timed_out=True).outage
    wait_until(lambda: not any(thread.name == "proxy" for thread in threading.enumerate()))


def test_what_is_not_http_gets_a_400(machine):
    with socket.create_connection(("127.0.0.1", machine.task().port)) as client:
        client.sendall(b"SSH-2.0-client\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 400")
