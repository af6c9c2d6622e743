"""Real keyrun servers and workers on loopback, and repositories that they watch."""

import itertools
import json
import os
import signal
import subprocess
import uuid
from contextlib import closing, suppress

import tomli_w

from keyrun.db.server import Database
from tests.support.made_up_images import BUILDER
from tests.support.repo import KEYRUN, Repo, Report, clean_env, wait_until
from tests.support.services import answers, free_port, loopback_client

UNFINISHED = ("QUEUED", "RUNNING", "HELD")
SETTINGS = {
    "poll_git": "300ms",
    "poll_forge": "1h",
    "poll_proposals": "500ms",
    "await_pull_request": "10ms",
    "read_forks": "2s",
    "lease": "8s",
    "requests": {"per_token": "100000/second", "per_address": "100000/second"},
    "vm": {"required": [], "keys": [BUILDER.public_key.hex()]},
    "worker": {"cpus": 4, "memory": "16GiB", "drain": "1s"},
}


class Process:
    def __init__(self, folder, env, *args):
        folder.mkdir(exist_ok=True)
        self.home, self.log = folder / "home", folder / "log"
        self.env = env | {"KEYRUN_HOME": str(self.home)}
        self.command = [*KEYRUN, *map(str, args)]
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    def stop(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(60)

    @property
    def lines(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]


class Server(Process):
    def __init__(self, folder, env, settings, port=None):
        self.url = f"http://127.0.0.1:{port or free_port()}"
        super().__init__(folder, env, "serve", "--listen", self.url.removeprefix("http://"))
        self.home.mkdir(exist_ok=True)
        (self.home / "keyrun.toml").write_text(tomli_w.dumps(settings))

    def ready(self):
        wait_until(lambda: self.process.poll() is not None or answers(f"{self.url}/healthz"))
        assert self.process.poll() is None, self.log.read_text()
        return self


class Site:
    """With a database and a bucket, it has two servers, which take turns at requests, and a worker for each tier."""

    def __init__(self, folder, *, database=None, minio=None, env=None, **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.is_scaled = folder, database is not None
        self.env = clean_env(folder) | {"GIT_ALLOW_PROTOCOL": "file:http"} | (env or {})
        self.settings = SETTINGS | settings
        self._server_env = dict(self.env)
        if database:
            key = folder / "master.key"
            key.write_text(os.urandom(32).hex())
            bucket = {"url": f"s3://{minio.new_bucket()}", "endpoint": minio.endpoint, "region": "us-east-1"}
            self.settings |= {"database": database, "bucket": bucket, "master_key_file": str(key)}
            self.settings["worker"] = {"enabled": False}
            self._server_env |= {"AWS_ACCESS_KEY_ID": minio.access_key, "AWS_SECRET_ACCESS_KEY": minio.secret_key}
        self.servers = [
            Server(folder / f"server-{n}", self._server_env, self.settings) for n in range(1 + self.is_scaled)
        ]
        self.workers, self.tiers = [], ("protected", "shared", "untrusted") if self.is_scaled else ()
        self._turns = itertools.count()
        self.http = loopback_client()
        self.may_log_errors = False

    def __enter__(self):
        try:
            for server in self.servers:
                server.start()
            self.owner = self.on_server("token", "create", "--role", "owner")["token"]
            for server in self.servers:
                server.ready()
            for tier in self.tiers:
                self.add_worker(tier)
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def __exit__(self, failed, *_):
        self.http.close()
        for each in (*self.workers, *self.servers):
            if each.process:
                each.stop()
        crashes = [line for each in (*self.servers, *self.workers) for line in each.lines if "error" in line]
        assert failed or self.may_log_errors or not crashes, crashes[0]["error"]

    @property
    def url(self):
        live = [server for server in self.servers if server.process.poll() is None]
        return live[next(self._turns) % len(live)].url

    def on_server(self, *args, status=0):
        return Repo(self.folder, self.servers[0].env).json(*args, status=status)

    def records(self):
        return closing(Database(self.settings.get("database") or f"sqlite:///{self.servers[0].home}/server/records.db"))

    def request(self, method, path, token=None, **options):
        headers = {"Authorization": f"Bearer {token or self.owner}"} | options.pop("headers", {})
        return self.http.request(method, f"{self.url}/api/v1{path}", headers=headers, **options)

    def api(self, method, path, token=None, status=200, body=None, **query):
        response = self.request(method, path, token, params=query, json=body)
        assert response.status_code == status, f"{method} {path}: {response.text}"
        return Report(response.json())

    def token(self, role, **fields):
        return self.api("POST", "/tokens", body={"role": role, **fields})["token"]

    def add_worker(self, tier, *args, server=-1, **scope):
        name = f"{tier}-{len(self.workers)}"
        made = self.api("POST", "/tokens", body={"role": "worker", "tier": tier, **scope})
        env = self.env | {"KEYRUN_SERVER": self.servers[server].url, "KEYRUN_TOKEN": made["token"]}
        worker = Process(self.folder / name, env, "worker", "--name", name, "--cpus", 4, "--memory", "16GiB", *args)
        worker.name, worker.token_id = name, made["id"]
        self.workers.append(worker.start())
        return worker

    def worker_for(self, tier):
        """The one that is running, or else a new one."""
        live = (each for each in self.workers if each.name.startswith(tier) and each.process.poll() is None)
        return next(live, None) or self.add_worker(tier)

    def project(self, folder, starlark, files=None):
        """A clone with a first commit, which has not been pushed. The clone is a laptop with the owner's token."""
        name = f"p{uuid.uuid4().hex[:10]}"
        env = clean_env(folder) | {"GIT_ALLOW_PROTOCOL": "file:http", "KEYRUN_REPO": name}
        env |= {"KEYRUN_SERVER": self.url, "KEYRUN_TOKEN": self.owner}
        project = Project.create(folder / name, env)
        project.site, project.name = self, name
        project.define(starlark, files).commit()
        return project


class Project(Repo):
    site: Site
    name: str

    def watch(self, url=None, push_url=None, **settings):
        """With no URL, in a bare repository that is polled."""
        if url is None:
            url = str(self.path.parent / f"{self.name}.git")
            self.git(
                "init",
                "-q",
                "--bare",
                "-b",
                "main",
                f"--object-format={self.git('rev-parse', '--show-object-format')}",
                url,
            )
        self.git("remote", "add", "origin", push_url or url)
        self.git("push", "-q", "origin", "main")
        self.added = self.site.api("POST", "/repos", body={"name": self.name, "url": url, **settings})
        return self

    def api(self, method, path, **options):
        return self.site.api(method, path, repo=self.name, **options)

    def push(self, branch, files=None, message="Change", start=None):
        self.git("checkout", "-q", "-B", branch, *filter(None, [start]))
        self.write(files or {}).git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        self.git("push", "-q", "-f", "origin", branch)
        return self.head

    @property
    def head(self):
        return self.git("rev-parse", "HEAD")

    def runs(self, commit=None, **fields):
        fields |= {"commit": commit} if commit else {}
        return [run for run in self.api("GET", "/runs")["runs"] if fields.items() <= run.items()]

    def reaches(self, commit, *statuses, **fields):
        """The newest run of the commit, in full, once it has one of these statuses."""

        def found():
            return next((run for run in self.runs(commit, **fields)[:1] if run["status"] in statuses), None)

        try:
            return self.shown(wait_until(found, pause_s=0.1))
        except AssertionError:
            raise AssertionError([self.shown(run) for run in self.runs()]) from None

    def verdict(self, commit=None, **fields):
        return self.reaches(commit or self.head, "PASSED", "FAILED", "CANCELED", **fields)

    def shown(self, run):
        return self.site.api("GET", f"/runs/{run['run']}")

    @property
    def verified(self):
        return self.api("GET", "/verified")["branches"][0]

    def until_verified(self, is_reached, seconds=60):
        """`is_reached` is a commit, or a function of the branch's record."""

        def found():
            for branch in self.api("GET", "/verified")["branches"][:1]:
                return (is_reached(branch) if callable(is_reached) else branch["verified"] == is_reached) and branch
            return None

        try:
            return wait_until(found, 0.2, seconds)
        except AssertionError:
            runs = [(run["check"], run["ref"], run["status"], run["error"]) for run in self.runs()]
            raise AssertionError((self.verified, runs)) from None

    def notices(self, **fields):
        """The oldest first."""
        listed = self.api("GET", "/notices", limit=1000)["notices"]
        return [each for each in reversed(listed) if fields.items() <= each.items()]

    def gate(self, name="gate", until=None):
        """Waits for a task to reach `held(name)`. Returns the file that lets it go when it is written to."""

        def waiting():
            for home in (each.home for each in (*self.site.servers, *self.site.workers) if each.process.poll() is None):
                with suppress(FileNotFoundError):
                    for pattern in ("workers", "server/workers"):
                        for gate in home.glob(f"{pattern}/*/sessions/*/task-*/files/{name}-{self.unique}"):
                            if not gate.stat().st_size and gate not in self.gates_seen:
                                return gate
            return None

        found = wait_until(lambda: waiting() or (until and until.is_set()), seconds=300 if until else 60)
        self.gates_seen.append(found)
        return None if found is True else found

    def __init__(self, *args):
        super().__init__(*args)
        self.gates_seen = []
        self.unique = unique_to(self.path.parent)


def unique_to(folder):
    return uuid.uuid5(uuid.NAMESPACE_URL, str(folder)).hex[:12]


def held(folder, name="gate"):
    """A command that waits until the test lets it go."""
    file = f"{name}-{unique_to(folder)}"
    return f"touch {file}; until [ -s {file} ]; do sleep 0.05; done"
