"""Real PostgreSQL and MinIO on loopback, and what starting any server takes."""

import itertools
import json
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from hashlib import sha256
from hmac import digest
from pathlib import Path

import httpx

CACHE = Path(__file__).resolve().parents[2] / ".cache"
SERVICES = CACHE / "services.json"
PACKAGES = {"gitea": "gitea", "minio-server": "minio", "postgresql@18": "postgres", "prometheus": "prometheus"}
START_LIMIT_S = 180
FOR_TESTS = ("fsync=off", "shared_buffers=32MB")
_PORTS = itertools.count(secrets.randbelow(4_000))


def download():
    from keyrun.cli.progress import Progress
    from keyrun.sandbox.launcher import sandbox_owner
    from keyrun.toolchains.install import Installer

    CACHE.mkdir(exist_ok=True)
    installer = Installer(str(CACHE / "keyrun"), sandbox_owner(), Progress(sys.stderr), threading.Event())
    SERVICES.write_text(json.dumps({name: installer.helper(package, name) for package, name in PACKAGES.items()}))


def program(name):
    assert SERVICES.exists(), "run the tests with scripts/test"
    return Path(json.loads(SERVICES.read_text())[name])


def free_port():
    """Below those that the kernel hands out, and apart for each of pytest's processes, so none is taken meanwhile."""
    first = 12_000 + 4_000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw4")[2:]) % 5)
    while True:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", port := first + next(_PORTS) % 4_000))
            return port


def loopback_client(**options):
    """Ignores proxy settings, and skips loading certificates that plain HTTP never uses."""
    return httpx.Client(trust_env=False, verify=False, timeout=60, **options)


def answers(url):
    with suppress(httpx.TransportError), loopback_client() as client:
        return client.get(url).is_success
    return False


@contextmanager
def running(command, env, log, is_ready, stop=signal.SIGKILL):
    """The server has a process group of its own, and only that group is signalled."""
    with open(log, "wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=env, cwd=log.parent, start_new_session=True, **streams)
    try:
        deadline = time.monotonic() + START_LIMIT_S
        while not is_ready():
            assert process.poll() is None and time.monotonic() < deadline, f"it did not start:\n{log.read_text()}"
            time.sleep(0.05)
        yield
    finally:
        if process.poll() is None:
            os.killpg(process.pid, stop)
        process.wait()


def kill_tree(pid):
    """SIGKILL for a child of ours that has not been waited for, and for its descendants. Returns when all are gone."""
    found, handles = [pid], []
    for each in found:
        with suppress(ProcessLookupError, FileNotFoundError):
            handles.append(os.pidfd_open(each))
            signal.pidfd_send_signal(handles[-1], signal.SIGSTOP)  # or it would start more, and reap these
            found += [int(n) for task in Path(f"/proc/{each}/task").iterdir() for n in _children(task)]
    for handle in handles:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
    for handle in handles:
        select.select([handle], [], [])
        os.close(handle)


def _children(task):
    with suppress(ProcessLookupError, FileNotFoundError):
        return (task / "children").read_text().split()
    return []


class Postgres:
    def __init__(self, folder):
        self.bin = program("postgres").parent
        self.port = free_port()
        self._folder, self._data = folder, folder / "data"
        self._env = {"PATH": os.environ["PATH"], "LC_ALL": "C"}
        # PostgreSQL wants an ordinary ID, and no other user can reach root's .cache or temporary folders.
        self._ordinary = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
        self._running = ExitStack()
        self._numbers = itertools.count()

    def create(self):
        create = [self.bin / "initdb", "--auth=trust", "--username=keyrun", "--encoding=UTF8", "--no-sync", self._data]
        subprocess.run(
            [*self._ordinary, *create], env=self._env, cwd=self._folder, check=True, stdout=subprocess.DEVNULL
        )

    def start(self, tuning=FOR_TESTS):
        settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories="]
        settings += ["max_connections=300", *tuning]
        command = [*self._ordinary, self.bin / "postgres", "-D", self._data, *(f"--{each}" for each in settings)]
        # SIGQUIT is its immediate shutdown, which still ends its children and frees its shared memory.
        self._running.enter_context(running(command, self._env, self._folder / "log", self.is_ready, signal.SIGQUIT))

    def stop(self):
        self._running.close()

    def crash(self):
        """SIGKILL for each of its processes, so that the next start replays its log."""
        kill_tree(int((self._data / "postmaster.pid").read_text().split()[0]))
        self.stop()

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self._execute(f"create database {name}")
        return self._url(name)

    @contextmanager
    def refusing(self, url):
        """Drops the connections to one database, and takes no new ones meanwhile."""
        name = url.rpartition("/")[2]
        self._execute(f"alter database {name} allow_connections false")
        self._execute(f"select pg_terminate_backend(pid, 10000) from pg_stat_activity where datname = '{name}'")
        try:
            yield
        finally:
            self._execute(f"alter database {name} allow_connections true")

    def _execute(self, statement):
        import psycopg

        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def is_ready(self):
        return subprocess.run([self.bin / "pg_isready", "--quiet", "--dbname", self._url("postgres")]).returncode == 0

    def _url(self, database):
        return f"postgresql://keyrun@127.0.0.1:{self.port}/{database}"


@contextmanager
def postgres(folder, tuning=FOR_TESTS):
    folder.mkdir(parents=True, exist_ok=True)
    server = Postgres(folder)
    server.create()
    server.start(tuning)
    try:
        yield server
    finally:
        server.stop()


class Minio:
    region = "us-east-1"

    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.endpoint = f"http://{self.address}"
        self.access_key = "keyrun"
        self.secret_key = secrets.token_hex(16)
        self._numbers = itertools.count()

    def new_bucket(self):
        name = f"test{next(self._numbers)}"
        with loopback_client() as client:
            response = client.put(f"{self.endpoint}/{name}", headers=self._signed_put(f"/{name}"))
        assert response.is_success, response.text
        return name

    def _signed_put(self, path):
        """Signature Version 4, by hand: the product's S3 library cannot make buckets."""
        now, empty = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ"), sha256().hexdigest()
        headers = {"host": self.address, "x-amz-content-sha256": empty, "x-amz-date": now}
        names, scope = ";".join(headers), f"{now[:8]}/{self.region}/s3/aws4_request"
        request = "\n".join(["PUT", path, "", *map(":".join, headers.items()), "", names, empty])
        signature = f"AWS4{self.secret_key}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{sha256(request.encode()).hexdigest()}"):
            signature = digest(signature, part.encode(), "sha256")
        fields = f"Credential={self.access_key}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
        return headers | {"authorization": f"AWS4-HMAC-SHA256 {fields}"}


@contextmanager
def minio(folder):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    server = Minio()
    env = {"HOME": str(folder), "MINIO_ROOT_USER": server.access_key, "MINIO_ROOT_PASSWORD": server.secret_key}
    env |= {"PATH": os.environ["PATH"], "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program("minio"), "server", folder / "data", "--address", server.address]
    with running(command, env, folder / "log", lambda: answers(f"{server.endpoint}/minio/health/cluster")):
        yield server
