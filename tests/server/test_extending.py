"""One new file adds an ecosystem or a cache protocol."""

from tests.support.cache import Cached
from tests.support.repo import Repo, clean_env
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
