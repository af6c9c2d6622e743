"""Real build tools through the gateway: storing and restoring, and going on when the server fails."""

import base64
import json
import shlex
import subprocess
from datetime import UTC, datetime

import pytest

from tests.support.cache import FAULTS, failing
from tests.support.clients import CLIENTS
from tests.support.repo import KEYRUN

EXEC = [*KEYRUN, "cache", "exec", "--"]
SLOW = pytest.mark.slow_clients
WITH_GRPC = [*EXEC[:-1], "--bazel-grpc", "--"]


def clients(*slow):
    return [pytest.param(name, marks=[SLOW] * (name in slow)) for name in CLIENTS]


@pytest.mark.parametrize("name", clients("gradle"))
def test_a_cold_build_stores_and_a_clean_build_on_another_node_restores(repo, tmp_path, name):
    client = CLIENTS[name](tmp_path / "client")
    assert not client.build(EXEC, repo.env(repo.token("protected", for_jobs=True))).restored
    second = client.build(WITH_GRPC if name == "bazel" else EXEC, repo.env(repo.token("fork"), node="other"))
    assert second.restored and "keyrun:" not in second.output, second.output
    assert {tier["tier"] for tier in repo.stats()["tiers"]} >= {"server"}


@SLOW
def test_bazel_stores_over_grpc_too(repo, tmp_path):
    client, main = CLIENTS["bazel"](tmp_path / "client"), repo.token("protected")
    assert not client.build(WITH_GRPC, repo.env(main)).restored
    assert client.build(EXEC, repo.env(main, node="other")).restored


@pytest.mark.parametrize("name", clients("gradle", "bazel", "actions-v1", "nx", "ccache"))
def test_a_build_passes_whatever_goes_wrong_with_the_server(repo, tmp_path, name):
    client, main = CLIENTS[name](tmp_path / "client"), repo.token("protected")
    client.build(EXEC, repo.env(main))
    for fault in FAULTS:
        with failing(repo.site.url, fault) as link:
            env = repo.env(main, fault, link.url) | ({"KEYRUN_CACHE_DEADLINE": "2s"} if fault == "hangs" else {})
            assert not client.build(EXEC, env).restored, fault
            assert link.faulted or fault == "hangs"


@pytest.mark.parametrize(
    ("name", "prefix", "blobs"),
    [pytest.param("bazel", each, "key=cas", marks=SLOW) for each in (EXEC, WITH_GRPC)]
    + [("buildah", EXEC, "key=blobs")],
)
def test_a_build_passes_if_the_server_fails_between_a_hit_and_its_blobs(repo, tmp_path, name, prefix, blobs):
    client, main = CLIENTS[name](tmp_path / "client"), repo.token("protected")
    client.build(prefix, repo.env(main))
    with failing(repo.site.url, "500", only=blobs) as link:
        assert not client.build(prefix, repo.env(main, "other", link.url)).restored
    assert link.faulted


def test_go_keeps_its_own_cache_in_an_outage_and_is_told_when_an_entry_was_made(repo, tmp_path):
    client, own = CLIENTS["gocacheprog"](tmp_path / "client"), {"GOCACHE": tmp_path / "go"}
    main = repo.token("protected")
    assert not client.build((), own).restored
    for from_the_start in (True, False):
        with failing(repo.site.url, "refuses", fails_sessions=from_the_start) as link:
            assert client.build(EXEC, repo.env(main, server=link.url) | own).restored

    def ask(job, **request):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(shlex.split(job.env["GOCACHEPROG"]), **pipes) as relay:
            print(json.dumps({"ID": 1, "ActionID": "AAAA", **request}), file=relay.stdin, flush=True)
            _, answer = relay.stdout.readline(), relay.stdout.readline()
        return json.loads(answer)

    before = datetime.now(UTC)
    with repo.gateway(main) as job:
        ask(job, Command="put", OutputID="AAAA")
    after = datetime.now(UTC)
    with repo.gateway(main, node="other") as job:
        assert before < datetime.fromisoformat(ask(job, Command="get")["Time"]) < after


@pytest.mark.parametrize("name", ["actions-v1", "actions-v2", "turbo", "nx", "sccache", "ccache", "buildah"])
def test_a_client_can_also_be_given_the_servers_own_routes(repo, tmp_path, name):
    def env(who):
        (registries := tmp_path / "registries.conf").write_text(f'[[registry]]\nlocation = "{host}"\ninsecure = true')
        login = base64.b64encode(f"keyrun:{who.token}".encode()).decode()
        (logins := tmp_path / "auth.json").write_text(json.dumps({"auths": {host: {"auth": login}}}))
        tokens = "TURBO_TOKEN NX_SELF_HOSTED_REMOTE_CACHE_ACCESS_TOKEN SCCACHE_WEBDAV_TOKEN ACTIONS_RUNTIME_TOKEN"
        return dict.fromkeys(tokens.split(), who.token) | {
            "TURBO_API": f"{url}/cache/turbo",
            "TURBO_TEAM": "any",
            "ACTIONS_CACHE_URL": f"{url}/cache/actions/",
            "ACTIONS_RESULTS_URL": url,
            "NX_SELF_HOSTED_REMOTE_CACHE_SERVER": f"{url}/cache/nx",
            "SCCACHE_WEBDAV_ENDPOINT": f"{url}/cache/webdav",
            "CCACHE_REMOTE_STORAGE": f"{url}/cache/webdav|bearer-token={who.token}",
            "KEYRUN_CACHE_REGISTRY": host,
            "CONTAINERS_REGISTRIES_CONF": registries,
            "REGISTRY_AUTH_FILE": logins,
        }

    client, url = CLIENTS[name](tmp_path / "client"), repo.site.url
    host = url.removeprefix("http://")
    assert not client.build((), env(repo.token("protected"))).restored
    assert client.build((), env(repo.token("pull-request"))).restored


@SLOW
@pytest.mark.parametrize("name", ["actions-v1", "actions-v2"])
def test_an_archive_that_is_sent_in_pieces_comes_back_whole(repo, tmp_path, name):
    client, main = CLIENTS[name](tmp_path / "client", size=135 << 20), repo.token("protected")
    direct = {"ACTIONS_CACHE_URL": f"{main.url}/cache/actions/", "ACTIONS_RESULTS_URL": main.url}
    assert client.build((), direct | {"ACTIONS_RUNTIME_TOKEN": main.token}).saved
    assert client.build(EXEC, repo.env(main)).restored
