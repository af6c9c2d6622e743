"""One new file adds an ecosystem, a cache protocol, a forge or a CI system."""

from contextlib import closing

from tests.support.cache import Cached
from tests.support.github_site import OnGitHub
from tests.support.pools import SETTINGS, Pool
from tests.support.repo import Repo, clean_env, wait_until
from tests.support.site import Site

SHELL = """
import posixpath

from keyrun.define.discovery.calls import Call, task_name


def discover(view, scope):
    for path in scope.find(view, "build.sh"):
        folder = posixpath.dirname(path)
        fields = {"name": task_name("build", folder), "run": "bash build.sh", "workdir": folder, "inputs": [folder]}
        yield Call("", "task", fields, path)
"""

NOTES = """
from keyrun.cache.catalog import Protocol, Route, as_text
from keyrun.cache.reading import read


async def serve(call, cache, path):
    if call.method != "PUT":
        return await read(call, cache, "notes", path)
    await cache.put("notes", path, call.chunks(cache.max_entry), call.headers_from("x-note-"))
    await call.answer(201)


def noter(gateway):
    return {"NOTES_URL": f"{gateway.url}/cache/notes"}


PROTOCOLS = [Protocol("notes", [Route("/cache/notes/", serve, as_text)], [noter], headers="x-note-.+")]
"""

ANVIL = """
from keyrun.forge.catalog import Kind, Webhooks
from keyrun.forge.kinds.github import GitHub
from keyrun.forge.protocol import Event


class Anvil(GitHub):
    def post(self, commit, report, earlier):
        return super().post(commit, report._replace(context=f"anvil {report.context}"), earlier)


KIND = Kind(
    "Anvil",
    lambda site: f"{site}/api/v3",
    Anvil,
    lambda site: site.probe("/api/v3/meta").status == 200,
    webhooks=Webhooks(
        lambda secret, body, headers: headers.get("x-anvil") == secret,
        lambda body, headers: Event("pull_request", "", "", False, pull_request=int(body)),
    ),
)
"""

BELT = """
from keyrun.forge.queues.catalog import CiSystem, Place, Program
from keyrun.forge.queues.protocol import Queue, Registered, Seen, Trigger


class Belt(Queue):
    hosts, binds = (), True

    def __init__(self, place, token):
        self.seen = Seen("1", "1", place.project, ("keyrun-4c",), "queued")

    def active(self, labels):
        return [self.seen]

    def trigger(self, job, is_protected):
        return Trigger("push", "refs/heads/main", "main", "a" * 40, "belt.yml")

    def register(self, name, label, job):
        return Registered(name, {"status": "0"})

    def taken_by(self, runner, hint, job):
        return self.seen

    def job(self, job, run):
        return self.seen._replace(state="ended", conclusion="unknown")

    def registrations(self):
        return {}


def program(launch):
    return Program(f"{launch.once_admitted}exit {launch.settings['status']}")


SYSTEM = CiSystem("Belt", lambda given: Place("http://127.0.0.1", given.project), Belt, program)
"""


def with_file(folder, package, name, source):
    """The variables under which keyrun has one more file in that package."""
    (added := folder / "added").mkdir()
    (added / name).write_text(source)
    (folder / "sitecustomize.py").write_text(f"import {package}\n{package}.__path__.append({str(added)!r})\n")
    return {"PYTHONPATH": str(folder)}


def test_an_ecosystem_is_one_file(tmp_path):
    env = with_file(tmp_path, "keyrun.define.discovery", "shell.py", SHELL)
    repo = Repo.create(tmp_path / "repo", clean_env(tmp_path) | env)
    repo.write({"a/build.sh": "echo a", "b/build.sh": "echo b"})
    assert repo.run().ran == {"build:a", "build:b"}
    assert repo.write({"b/build.sh": "echo c"}).run().ran == {"build:b"}
    assert repo.define('discover(only = ["shell"], exclude = ["b"])').plan().each("task").keys() == {"build:a"}


def test_a_cache_protocol_is_one_file(tmp_path):
    env = with_file(tmp_path, "keyrun.cache.protocols", "notes.py", NOTES)
    with Site(tmp_path / "site", env=env, worker={"enabled": False}) as site:
        cached = Cached(site, tmp_path)
        with cached.gateway(cached.token("protected"), env=env) as job:
            sent = site.http.put(f"{job.env['NOTES_URL']}/a", content=b"kept", headers={"x-note-by": "main"})
            assert sent.status_code == 201
        url, fork = f"{site.url}/cache/notes/a", {"authorization": f"Bearer {cached.token('fork').token}"}
        refused = site.http.put(url, content=b"poison", headers=fork)
        assert (refused.status_code, refused.text) == (403, "this token may not write to the cache\n")
        found = site.http.get(url, headers=fork)
        assert (found.content, found.headers["x-note-by"]) == (b"kept", "main")
        with cached.gateway(cached.token("fork"), "--without", "noter", env=env) as job:
            assert "NOTES_URL" not in job.env


def test_a_forge_is_one_file(tmp_path, hub):
    env = with_file(tmp_path, "keyrun.forge.kinds", "anvil.py", ANVIL)
    with Site(tmp_path / "site", env=env, worker={"enabled": False}) as site:
        repo = OnGitHub(site, hub, tmp_path)
        assert repo.project.added["forge"] == "anvil"
        head = repo.project.push("work", {"README": "x"})
        number = hub.open_pull(repo.slug, "work")
        for secret, status in (("wrong", 401), (repo.secret, 200)):
            sent = site.request("POST", repo.hook, content=str(number), headers={"x-anvil": secret})
            assert sent.status_code == status
        wait_until(lambda: "anvil keyrun/verdict" in hub.statuses(repo.slug, head), 0.1)
        assert b"anvil|forgejo" in Repo(tmp_path, site.env).keyrun("repo", "add", "--help").stdout


def test_a_ci_system_is_one_file(tmp_path):
    env = with_file(tmp_path, "keyrun.forge.queues.systems", "belt.py", BELT)
    with Site(tmp_path / "site", env=env, **SETTINGS) as site:
        (repo := Repo.create(tmp_path / "repo", site.env)).write({"README": "x"}).commit()
        site.api("POST", "/repos", body={"name": "app", "url": str(repo.path), "pools_only": True})
        site.api("PUT", "/pool-sources", body={"system": "belt", "project": "line", "token": "t"}, repo="app")
        with closing(Pool(site, "app")) as pool:
            pool.host()
            assert pool.job(name="line", verdict="passed")["cache"]["token_class"] == "protected"
