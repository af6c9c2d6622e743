"""Dependencies, with the real package managers and skopeo."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from keyrun.store.folders import remove_tree
from tests.support.cache import FAULTS, Cached, failing
from tests.support.cache_protocols import body_of, send
from tests.support.clients import program
from tests.support.clients.packages import Project
from tests.support.mirrored import IMAGES
from tests.support.registries import Npm
from tests.support.repo import KEYRUN, Repo
from tests.support.servers import tar
from tests.support.services import free_port
from tests.support.site import Site

EXEC = [*KEYRUN, "cache", "exec", "--"]


@pytest.mark.parametrize("tool", ["npm", "pnpm", "old pnpm", "pip", "uv", "go"])
def test_a_file_is_fetched_once_for_all_repositories_and_the_lockfile_is_as_it_would_be_anyway(repo, tool):
    project, neighbour = Project(repo, tool), Cached(repo.site, repo.folder)
    locked = project.run(project.lock, EXEC, repo.env(repo.token("fork")))
    assert project.fetches == 1
    project.files |= {project.lockfile: locked} if locked else {}
    assert (
        project.run(project.install, EXEC, neighbour.env(reader := neighbour.token("pull-request"), "other")) == locked
    )
    assert project.fetches == 1 and "server" in reader.tiers(1)
    if locked:
        del project.files[project.lockfile]
        assert project.run(project.lock) == locked


@pytest.mark.parametrize("tool", ["npm", "pnpm", "pip", "uv", "go"])
def test_an_install_falls_back_to_the_upstream_whatever_goes_wrong_with_the_server(repo, tool):
    project, reader = Project(repo, tool), repo.token("fork")
    for fault in FAULTS:
        with failing(repo.site.url, fault) as link:
            env = repo.env(reader, fault, link.url) | ({"KEYRUN_CACHE_DEADLINE": "2s"} if fault == "hangs" else {})
            before = project.fetches
            project.run(project.lock, EXEC, env)
            assert project.fetches > before and (link.faulted or fault == "hangs")


@pytest.mark.parametrize("tool", ["npm", "pip"])
def test_the_server_is_also_a_registry_that_a_client_can_be_given(repo, tool):
    project, token, host = Project(repo, tool), repo.token("fork").token, repo.site.url.removeprefix("http://")
    project.files[".npmrc"] = f"//{host}/:_authToken={token}"
    env = {
        "npm_config_registry": f"http://{host}/cache/npm/",
        "PIP_INDEX_URL": f"http://-:{token}@{host}/cache/pypi/simple/",
    }
    for _ in range(2):
        project.run(project.lock, env=env)
    assert project.fetches == 1


def test_a_registry_that_the_server_does_not_mirror_is_passed_through_unread(repo):
    project = Project(repo, "npm")
    with Npm(repo.site.authority.context("localhost")) as other:
        other.url, other.authorization = other.url.replace("127.0.0.1", "localhost"), "Bearer own"
        theirs = other.publish(project.published.name, "1.0.0", {"index.js": "// another"})
        project.files[".npmrc"] = f"@acme:registry={other.url}/\n{other.url.removeprefix('https:')}/:_authToken=own"
        assert theirs.integrity in project.run(project.lock, EXEC, repo.env(repo.token("fork")))
    assert project.fetches == 0


def test_many_requests_for_one_missing_download_cause_one_fetch(repo):
    published = repo.site.npm.publish(repo.name, "1.0.0", {"large": os.urandom(8 << 20)})
    readers = [repo.token("fork") for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        got = set(pool.map(lambda reader: body_of(send(reader, "GET", f"/cache/npm{published.path}")), readers))
    assert got == {published.data} and repo.site.npm.requests.count(published.path) == 1


def test_no_job_can_write_a_download_and_what_an_upstream_has_changed_is_not_kept(repo):
    main, published = repo.token("protected"), repo.site.npm.publish(repo.name, "1.0.0")
    key = {"protocol": "npm", "key": f"{repo.site.npm.url}/ {published.path[1:]}"}
    assert send(main, "PUT", f"/cache/npm{published.path}", content=b"x").status_code == 404
    assert send(main, "PUT", "/cache/keyrun/entry", params=key, content=b"x").status_code == 400
    assert send(main, "PUT", f"/v2/{IMAGES}/app/manifests/1", json={}).status_code == 403
    repo.site.npm.tamper(published)
    refused = main.http.get(f"{main.url}/cache/npm{published.path}", headers={"authorization": f"Bearer {main.token}"})
    assert refused.status_code == 502 and "was refused" in refused.text
    repo.site.npm.files[published.path] = published.data
    assert body_of(send(main, "GET", f"/cache/npm{published.path}")) == published.data


def test_a_release_takes_from_the_cache_only_downloads_that_were_verified(repo):
    """The server has no checksum database to ask about Go modules."""
    site, release = repo.site, repo.token("release")
    verified, unverified = site.npm.publish(repo.name, "1.0.0"), site.go.publish(f"example.test/{repo.name}", "v1.0.0")
    for reader in (release, repo.token("fork"), release):
        assert body_of(send(reader, "GET", f"/cache/npm{verified.path}")) == verified.data
        assert body_of(send(reader, "GET", f"/cache/go{unverified.path}")) == (
            None if reader is release else unverified.data
        )
    assert (site.npm.requests.count(verified.path), site.go.requests.count(unverified.path)) == (1, 1)


def test_a_fork_gets_nothing_that_takes_the_servers_login(tmp_path):
    with Npm() as private:
        private.authorization, published = "Bearer secret", private.publish("inner", "1.0.0")
        env = {"npm_config_registry": private.url, f"npm_config_//{private.host}/:_authToken": "secret"}
        with Site(tmp_path / "site", env=env, worker={"enabled": False}) as site:
            repo = Cached(site, tmp_path)
            for token_class, data in (("pull-request", published.data), ("fork", None)):
                assert body_of(send(repo.token(token_class), "GET", f"/cache/npm{published.path}")) == data
            assert "secret" not in str(repo.stats())


def test_images_are_pulled_through_and_a_tag_is_asked_about_each_time(repo):
    site, name, reader = repo.site, f"{repo.name}/app", repo.token("fork")

    def push():
        (layer := repo.folder / "layer.tar").write_bytes(tar({"file": os.urandom(1 << 20)}))
        return site.crane("append", "--oci-empty-base", "-f", layer, "-t", f"{site.images}/{name}:1").rpartition("@")[2]

    def pull(**where):
        """Nothing listens where the registry itself is said to be, so only the mirror can have answered."""
        own = f'[[registry]]\nprefix = "{IMAGES}"\nlocation = "127.0.0.1:{free_port()}"'
        Repo(repo.folder, {}).write({".config/containers/registries.conf": own})
        remove_tree(str(out := repo.folder / "out"))
        copy = ["sh", "-c", f'{program("skopeo")} --registries-conf "$CONTAINERS_REGISTRIES_CONF" "$@"', "-"]
        copy += ["copy", "--insecure-policy", f"docker://{IMAGES}/{name}:1", f"oci:{out}"]
        env = {"HOME": str(repo.folder), "PATH": "/usr/bin:/bin"} | repo.env(reader, **where)
        done = subprocess.run([*EXEC, *copy], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads((out / "index.json").read_text())["manifests"][0]["digest"]

    digest = push()
    assert [pull(node="a"), pull(node="b")] == [digest, digest]
    assert sorted(reader.tiers(6)) == ["server"] * 3 + ["upstream"] * 3
    assert push() == pull(node="a") != digest
    release = repo.token("release")
    assert send(release, "GET", f"/v2/{IMAGES}/{name}/manifests/1").status_code == 404
    asked = send(release, "HEAD", f"/v2/{name}/manifests/{digest}", params={"ns": IMAGES})
    assert asked.headers["docker-content-digest"] == digest
    with failing(site.url, "500") as link, repo.gateway(reader, server=link.url) as job:
        assert send(job, "GET", f"/v2/{IMAGES}/{name}/manifests/{digest}").status_code == 200
