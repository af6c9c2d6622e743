"""Published attacks on build caches, each tried and seen to fail. And uploads that never end."""

import os
import signal
import socket
import subprocess
import tarfile

import pytest

from tests.support.cache import Cached, Identity
from tests.support.cache_protocols import PROTOCOLS, TURBO, send, sha
from tests.support.clients import CLIENTS
from tests.support.repo import KEYRUN, wait_until
from tests.support.servers import tar
from tests.support.site import Site

ACTIONS = PROTOCOLS["actions-v2"]


def test_creep_a_pull_request_that_uploads_first_under_mains_key_does_not_reach_main(repo, tmp_path):
    """CVE-2025-36852. With the real Nx, whose key is the same on both sides."""
    nx, behind_gateway = CLIENTS["nx"](tmp_path / "nx"), [*KEYRUN, "cache", "exec", "--"]
    pull = repo.env(repo.token("pull-request"))
    assert [nx.build(behind_gateway, pull).restored for _ in range(2)] == [False, True]
    assert not nx.build(behind_gateway, repo.env(repo.token("protected"))).restored, "though it is on the same node"


def test_tanstack_pull_request_target_runs_on_mains_ref_and_still_writes_nothing(hosted):
    """CVE-2026-45321."""
    attacker = hosted.job("pull_request_target", "refs/heads/main")
    ACTIONS.put(attacker, "pnpm-store", b"poison")
    attacker.finish()
    assert ACTIONS.get(hosted.job("push"), "pnpm-store") is None


def test_tanstack_a_release_restores_nothing_that_any_job_wrote(hosted):
    ACTIONS.put(main := hosted.job("push"), "pnpm-store", b"anything")
    main.finish()
    assert ACTIONS.get(hosted.job("push"), "pnpm-store") == b"anything"
    for event, ref in (("push", "refs/tags/v1"), ("release", "refs/tags/v1"), ("push", "refs/heads/release/1")):
        assert ACTIONS.get(hosted.job(event, ref), "pnpm-store", "pnpm", "p") is None


def test_cline_an_agent_on_mains_ref_cannot_write_what_publishing_reads(hosted):
    agent = hosted.site.token("agent", repositories=[hosted.name])
    hosted.site.api("POST", "/cache/sessions", agent, 403, {"token_class": "protected"})
    hosted.site.api("POST", "/cache/tokens", agent, 403, {"repo": hosted.name, "token_class": "protected"})
    with_token = Identity(hosted.site, hosted.site.api("POST", "/cache/sessions", agent, body={})["token"])
    for attacker in (with_token, *map(hosted.job, ("issues", "issue_comment", "workflow_run", "dynamic", "schedule"))):
        ACTIONS.put(attacker, "node-modules", b"poison")
        assert attacker.finish().status_code == 200
    assert [ACTIONS.get(hosted.job(event), "node-modules") for event in ("schedule", "push")] == [None, None]


def test_cacheract_junk_frees_no_shared_key(tight):
    main = tight.token("protected")
    ACTIONS.put(main, "toolchain", good := os.urandom(9 << 10))
    for number in range(24):
        ACTIONS.put(
            attacker := tight.token("pull-request", scope=str(number % 4)), f"junk {number}", os.urandom(9 << 10)
        )
    assert ACTIONS.get(attacker, "junk 23") and not ACTIONS.get(attacker, "junk 3"), "the junk did overflow"
    ACTIONS.put(attacker, "toolchain", b"poison")
    assert ACTIONS.get(main, "toolchain") == good


def test_a_stolen_token_and_its_links_are_dead_once_the_job_has_ended(hosted):
    job = hosted.job("push")
    ACTIONS.put(job, "own", b"bytes")
    upload = ACTIONS.call(job, "CreateCacheEntry", key="later")["signed_upload_url"]
    download = ACTIONS.call(job, "GetCacheEntryDownloadURL", key="own")["signed_download_url"]
    assert job.http.put(download, content=b"x").status_code == 401, "a link is for one request"
    assert job.http.put(upload[:-1] + "x", content=b"x").status_code == 401
    job.finish()
    assert TURBO.put(job, "later", b"poison").status_code == 401
    assert (job.http.put(upload, content=b"x").status_code, job.http.get(download).status_code) == (401, 401)
    hosted.site.api("POST", "/cache/sessions", job.token, 401, {})
    assert send(job, "POST", "/cache/keyrun/renew").status_code == 401


def test_a_commands_environment_holds_no_token_that_the_server_takes(repo):
    main = repo.token("protected")
    with repo.gateway(main, env={"KEYRUN_TOKEN": repo.site.owner}) as job:
        assert not [name for name, value in job.env.items() if main.token in value or repo.site.owner in value]
        assert TURBO.put(Identity(repo.site, job.token), "key", b"x").status_code == 401


def test_tar_traversal_keyrun_unpacks_nothing_and_no_key_names_a_file(repo, tmp_path):
    """Such an archive is code for whoever unpacks it, so all that protects a reader is who may write for it."""
    archive = tar(
        {"../../escaped": b"x", f"{tmp_path}/escaped": b"x", "link": {"type": tarfile.SYMTYPE, "linkname": "/"}}
    )
    pull, main = repo.token("pull-request"), repo.token("protected")
    with repo.gateway(pull) as job:
        for who in (job, pull):
            for name in PROTOCOLS.keys() - {"reapi", "gocache"}:
                PROTOCOLS[name].put(who, "../../escaped", archive)
                assert PROTOCOLS[name].get(who, "../../escaped") == archive
            assert send(who, "PUT", "/cache/webdav/" + "..%2F" * 9 + "escaped", content=archive).status_code == 201
    assert not [protocol for protocol in PROTOCOLS.values() if protocol.get(main, "../../escaped")]
    assert not [*tmp_path.parent.rglob("escaped"), *repo.site.folder.rglob("escaped")] and not os.path.exists(
        "/escaped"
    )


def begin_upload(who, path, head, body):
    connection = socket.create_connection(("127.0.0.1", int(who.url.rpartition(":")[2])))
    request = f"PUT {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {who.token}\r\n{head}\r\n\r\n"
    connection.sendall(request.encode() + body)
    return connection


def staged(site):
    return list(site.servers[0].home.glob("server/work/sessions/*/incoming-*"))


@pytest.mark.parametrize("name", ["turbo", "nx", "gradle", "webdav", "gocache"])
@pytest.mark.parametrize("head", [f"Content-Length: {3 << 20}", "Transfer-Encoding: chunked"])
def test_an_upload_that_is_cut_off_publishes_nothing(repo, name, head):
    main, body = repo.token("protected"), b"200000\r\n" + os.urandom(2 << 20) + b"\r\n"
    with begin_upload(main, PROTOCOLS[name].path.format(sha("key")), head, body):
        wait_until(lambda: staged(repo.site))
        assert PROTOCOLS[name].get(main, "key") is None
    wait_until(lambda: not staged(repo.site))
    assert PROTOCOLS[name].get(main, "key") is None and not main.details()["entries"]


def test_an_upload_that_outlasts_its_token_publishes_nothing(repo):
    main = repo.token("protected")
    with begin_upload(
        main, TURBO.path.format(sha("key")), f"Content-Length: {(2 << 20) + 1}", bytes(2 << 20)
    ) as upload:
        wait_until(lambda: staged(repo.site))
        main.purge()
        upload.sendall(b"x")
        assert b" 401 " in upload.recv(100)
    assert TURBO.get(repo.token("fork"), "key") is None


def test_kill_9_of_a_job_or_of_the_server_publishes_nothing_and_loses_nothing_that_was(tmp_path):
    with Site(tmp_path / "site", worker={"enabled": False}, cache={"lease": "4s"}) as site:
        repo = Cached(site, tmp_path)
        main, for_jobs = repo.token("protected"), repo.token("protected", for_jobs=True)
        TURBO.put(main, "before", b"whole")
        with pytest.raises(subprocess.SubprocessError), repo.gateway(for_jobs) as job:
            TURBO.put(job, "of the job", b"pending")
            wait_until(lambda: for_jobs.details()["entries"])
            raise subprocess.SubprocessError("which kills the gateway")
        assert TURBO.get(main, "of the job") is None
        wait_until(lambda: not for_jobs.details()["entries"], pause_s=0.2)
        assert TURBO.get(main, "of the job") is None

        with begin_upload(main, TURBO.path.format(sha("cut")), f"Content-Length: {3 << 20}", bytes(2 << 20)):
            wait_until(lambda: staged(site))
            site.servers[0].stop(signal.SIGKILL)
        site.servers[0].start().ready()
        assert [TURBO.get(main, key) for key in ("before", "cut")] == [b"whole", None] and not staged(site)
