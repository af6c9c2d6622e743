"""Pools on a real server: their real hosts, hosts that a test plays, and repositories on the GitHub stand-in."""

import io
import itertools
import tarfile
import threading
import uuid
from pathlib import Path

from keyrun.model.units import GIB
from tests.support import runner_programs
from tests.support.github_actions import sha
from tests.support.repo import wait_until
from tests.support.site import Process

SETTINGS = {"worker": {"enabled": False}, "pools": {"poll": "300ms", "hung_after": "10m"}, "lease": "6s"}
SMALL = {"name": "4c", "cpus": 4, "memory": GIB}
NO_REPORT = dict.fromkeys(("cache_s", "upload_s", "hits", "misses", "restored_bytes", "saved_bytes"), 0)
NO_REPORT |= {"exit_code": 0, "image": None, "restores": [], "connections": [], "tests": None}
_PROGRAM = Path(runner_programs.__file__).read_bytes()


def light_release(version=""):
    """The stand-in for GitHub's runner, which costs a tenth of the real one."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, data in {"bin/Runner.Listener": _PROGRAM, "version": version.encode()}.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def programs_in(folder):
    (folder / "bin").mkdir(parents=True)
    for name in runner_programs.PROGRAMS:
        (folder / "bin" / name).write_bytes(_PROGRAM)
        (folder / "bin" / name).chmod(0o755)
    return folder


def by_name(url):
    """Clients go round their proxy for an address that is plainly loopback."""
    return url.replace("127.0.0.1", "forge.localhost")


class Pool:
    """For one repository of the same name, which has been added. All of it is removed afterwards."""

    def __init__(self, site, name, **settings):
        self.site, self.name, self._hosts = site, name, []
        usual = {"repositories": [name], "isolation": "namespaces", "spares": 0, "sizes": [SMALL]}
        # Usually localhost is there too, which most clients take to cover the names below it.
        settings["env"] = [
            *(f"{name}=127.0.0.1,10.0.2.100" for name in ("no_proxy", "NO_PROXY")),
            *settings.get("env", ()),
        ]
        self.created = site.api("POST", "/pools", body={"name": name} | usual | settings)
        self.token = site.token("pool", pool=name)

    def close(self):
        for host in self._hosts:
            host.stop()
        if self.site.request("GET", "/repos").is_success and self.name in self.shown["settings"]["repositories"]:
            self.site.api("DELETE", "/repos", repo=self.name)

    def set(self, **settings):
        return self.site.api("PATCH", f"/pools/{self.name}", body=settings)

    @property
    def shown(self):
        return self.site.api("GET", f"/pools/{self.name}")

    def host(self, *args, cpus=4, env=None):
        folder = self.site.folder / f"{self.name}-host-{len(self._hosts)}"
        env = self.site.env | {"KEYRUN_SERVER": self.site.servers[0].url, "KEYRUN_TOKEN": self.token} | (env or {})
        host = Process(folder, env, "pool", "host", "--name", f"box{len(self._hosts)}", "--cpus", cpus, *args)
        self._hosts.append(host.start())
        self.site.workers.append(host)
        return host

    def hand_host(self, **size):
        self._hosts.append(host := HandHost(self, **size))
        return host

    def jobs(self, **fields):
        """The oldest first."""
        listed = self.site.api("GET", "/pool-jobs", repo=self.name)["jobs"]
        return [job for job in reversed(listed) if fields.items() <= job.items()]

    def job(self, *, saying="", number=-1, seconds=60, **fields):
        """In full, once there is such a job."""

        def found():
            return [job for job in self.jobs(**fields) if saying in job["why"]][number:][:1]

        try:
            return self.site.api("GET", f"/pool-jobs/{wait_until(found, 0.1, seconds)[0]['job']}")
        except AssertionError:
            logs = [line for host in self._hosts for line in getattr(host, "lines", ()) if "to" not in line]
            raise AssertionError("\n".join(map(str, [*self.jobs(), self.shown["sources"], *logs]))) from None


class GitHubPool(Pool):
    def __init__(self, site, hub, *, has_app=False, name=None, **settings):
        name = name or f"p{uuid.uuid4().hex[:10]}"
        self.hub, self.slug = hub, f"octo/{name}"
        self.actions = hub.with_actions(self.slug)
        self.actions.refs["heads/main"] = [sha("main")]
        hub.runners_url, hub.release = by_name(hub.url), light_release()
        about = {"name": name, "url": f"{hub.url}/{self.slug}.git", "forge": "github", "pools_only": True}
        self.added = site.api("POST", "/repos", body=about | ({} if has_app else {"token": hub.token}))
        allowed = [hub.runners_url.removeprefix("http://"), *settings.pop("allowed_hosts", ())]
        super().__init__(site, name, allowed_hosts=allowed, **settings)

    def queue(self, *steps, label="keyrun-4c", **about):
        """With nothing said, it is of a push to main."""
        about.setdefault("commit", self.actions.refs["heads/main"][-1])
        return self.hub.queue_job(self.slug, *steps, labels=(label,) if isinstance(label, str) else label, **about)

    def pull(self, *steps, actor="alice", branch="work", fork=False, **about):
        number = self.hub.pull_at(self.slug, commit := self.commit(), branch, fork=fork, author=actor)
        return self.queue(*steps, actor=actor, branch=branch, pull=number, fork=fork, commit=commit, **about)

    def commit(self):
        """A real one, since a status needs that."""
        repository = self.hub.repositories[self.slug]
        who = "-c", "user.name=a", "-c", "user.email=a@example.invalid"
        tree = repository.git("mktree", text="").strip()
        return repository.git(*who, "commit-tree", "-m", uuid.uuid4().hex, tree).strip()

    def announce(self, queued, action="queued"):
        job = {"id": queued.job.id, "run_id": queued.run.id, "labels": list(queued.job.labels)}
        payload = {"action": action, "workflow_job": job, "repository": {"full_name": self.slug}}
        payload["sender"] = {"login": "alice", "type": "User"}
        url = f"{self.site.url}/api/v1/hooks/repos/{self.name}"
        assert self.hub.deliver(url, self.added["webhook_secret"], "workflow_job", payload) == 200

    def of(self, queued, **fields):
        return self.job(run=str(queued.run.id), **fields)

    def has_no_runners(self):
        return not self.actions.runners and not any(host["runners"] for host in self.shown["hosts"])


class HandHost:
    """It keeps in touch by itself. The test claims, registers, asks for admission and ends."""

    _numbers = itertools.count(1)

    def __init__(self, pool, cpus=4, memory=64 * GIB, gpus=0, **condition):
        self.pool, self.held, self.beat = pool, [], None
        self.condition = {"isolation": "namespaces", "image": None, "nests": False, "problem": None} | condition
        about = {"name": f"hand{next(self._numbers)}", "platform": "linux/amd64", "instance": "1"}
        about |= {"identity": about["name"], "cpus": cpus, "memory": memory, "gpus": gpus}
        self.id = self.post("/pool-hosts", **about)["host"]
        self._stopping = threading.Event()
        self.heartbeat()
        self._thread = threading.Thread(target=self._keep_in_touch)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def post(self, path, status=200, **body):
        return self.pool.site.api("POST", path, self.pool.token, status, body or None)

    def heartbeat(self):
        said = {"instance": "1", "runners": list(self.held), "condition": self.condition, "is_draining": False}
        self.beat = self.post(f"/pool-hosts/{self.id}/heartbeat", **said)
        return self.beat

    def claim(self, wait_s=0):
        if order := self.post(f"/pool-hosts/{self.id}/claim", instance="1", wait_s=wait_s)["order"]:
            self.held.append(order["runner"])
        return order

    def start(self):
        """Returns the order of a runner that is now registered."""
        order = wait_until(lambda: self.claim(1))
        self.ask(order, "registration")
        return order

    def ask(self, order, question, status=200, **body):
        return self.post(f"/pool-runners/{order['runner']}/{question}", status, **body)

    def take(self, order, queued):
        self.pool.hub.hand_to(queued, order["name"])
        return self.ask(order, "admission", hint=str(queued.run.id))

    def end(self, order, ending="exited", why="", notes=(), **report):
        self.ask(order, "end", ending=ending, why=why, report=NO_REPORT | report, notes=list(notes))
        self.held.remove(order["runner"])

    def finish(self, order, queued, conclusion="succeeded", **report):
        self.pool.hub.complete(queued, conclusion)
        self.ask(order, "conclusion")
        self.end(order, **report)

    def run(self, queued, conclusion="succeeded", **report):
        """Returns its admission."""
        admission = self.take(order := self.start(), queued)
        self.finish(order, queued, conclusion if admission["decision"] == "admitted" else "failed", **report)
        return admission

    def _keep_in_touch(self):
        while not self._stopping.wait(1):
            try:
                self.heartbeat()
            except Exception:  # the server may have been killed
                continue
