"""`keyrun cache exec` itself."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.cache import FAULTS, Identity, failing
from tests.support.cache_protocols import PROTOCOLS, TURBO, send
from tests.support.repo import KEYRUN, Repo, clean_env, wait_until
from tests.support.services import free_port

OVER_HTTP = {name: protocol for name, protocol in PROTOCOLS.items() if name not in ("reapi", "gocache")}
IMPATIENT = {"KEYRUN_CACHE_DEADLINE": "2s"}


@pytest.mark.parametrize("fault", [*FAULTS, "stalls"])
def test_an_outage_makes_reads_miss_and_writes_seem_to_work_and_is_told_once(repo, fault):
    main, data = repo.token("protected"), os.urandom(1 << 20)
    for name, protocol in OVER_HTTP.items():
        protocol.put(main, name, data)
    with failing(repo.site.url, None) as link, repo.gateway(main, server=link.url, env=IMPATIENT) as job:
        link.fault = fault
        assert {protocol.get(job, name) for name, protocol in OVER_HTTP.items()} == {None}
        asked = link.faulted
        for name, protocol in OVER_HTTP.items():
            protocol.put(job, f"{name} again", data)
            assert protocol.get(job, f"{name} again") == data
        assert link.faulted - asked < len(OVER_HTTP), "it has stopped asking"
    assert job.said.count("the cache server has failed") == 1 and "could not be stored" in job.said
    assert not list(repo.folder.glob("node/sessions/*"))


def test_a_server_that_comes_back_is_used_again_and_gets_what_was_written_meanwhile(repo):
    TURBO.put(main := repo.token("protected"), "old", b"old")
    with failing(repo.site.url, "500", fails_sessions=True) as link, repo.gateway(main, server=link.url) as job:
        TURBO.put(job, "new", b"new")
        assert TURBO.get(job, "old") is None
        link.fault = None
        wait_until(lambda: TURBO.get(job, "old"), pause_s=0.2)
    assert TURBO.get(main, "new") == b"new"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"KEYRUN_SERVER": ""}, "KEYRUN_SERVER is not set"),
        ({"KEYRUN_SERVER": f"127.0.0.1:{free_port()}"}, "it could not be reached"),
        ({"KEYRUN_SERVER": "http://[no"}, "going on without"),
        ({"KEYRUN_CACHE_TOKEN": "wrong"}, "the token is unknown, revoked or expired"),
        ({"KEYRUN_CACHE_TOKEN": ""}, "the job has no `id-token: write`"),
        ({"KEYRUN_HOME": "/dev/null/home"}, "gateway cannot start"),
    ],
    ids=["no server", "refused", "bad address", "wrong token", "no token", "no home"],
)
def test_the_command_runs_whatever_is_wrong_with_the_cache(repo, change, said):
    shell = Repo(repo.folder, clean_env(repo.folder) | repo.env(repo.token("fork")) | change)
    done = shell.keyrun("cache", "exec", "sh", "-c", 'echo "$1"; exit 7', "-", "--json", status=7)
    assert done.text == "--json\n" and said in done.stderr and done.stderr.count("\n") == 1


def test_a_signal_reaches_the_command_and_publishes_nothing_even_if_it_then_passes(repo):
    for_jobs = repo.token("protected", for_jobs=True)
    request = "r.Request(os.environ['KEYRUN_CACHE_URL'] + '/cache/webdav/k', b'x', method='PUT')"
    write = f'{sys.executable} -c "import os, urllib.request as r; r.urlopen({request})"'
    command = [
        *KEYRUN,
        "cache",
        "exec",
        "--",
        "sh",
        "-c",
        f"trap 'echo got it; exit 0' TERM; {write}; while :; do sleep 0.05; done",
    ]
    with subprocess.Popen(command, env=clean_env(repo.folder) | repo.env(for_jobs), stdout=subprocess.PIPE) as process:
        wait_until(lambda: for_jobs.details()["entries"])
        process.send_signal(signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == (b"got it\n", 0)
    assert not for_jobs.details()["entries"]


def test_another_process_on_the_machine_cannot_use_a_jobs_gateway(repo):
    with repo.gateway(main := repo.token("protected")) as job:
        stranger = Identity(repo.site, main.token)
        for path in ("/cache/webdav/k", "/x/cache/webdav/k", "/v2/x/app/manifests/k", "/cache/keyrun/finish"):
            assert send(stranger, "PUT", job.url + path, content=b"{}").status_code == 401
        address = job.env["PIP_PROXY"].rpartition("@")[2]
        assert job.http.get(f"http://{address}/").status_code == 407
    assert not main.details()["entries"]


def test_a_fork_keeps_its_writes_to_its_own_job_and_a_release_can_be_asked_for(repo):
    TURBO.put(main := repo.token("protected"), "shared", b"shared")
    for identity, options, shared in ((repo.token("fork"), (), b"shared"), (main, ("--class", "release"), None)):
        with repo.gateway(identity, *options) as job:
            assert TURBO.put(job, "own", b"own").status_code == 200
            assert (TURBO.get(job, "own"), TURBO.get(job, "shared")) == (b"own", shared)
        assert job.said == "" and TURBO.get(main, "own") is None


def test_it_changes_no_file_of_the_users_and_keeps_their_settings(repo):
    home = repo.folder / "user"
    files = {
        ".gradle/gradle.properties": "a=b",
        ".gradle/init.d/own.gradle": "",
        ".config/containers/registries.conf": '[[registry]]\nlocation = "own.example.test"\nblocked = true',
        ".npmrc": "\ufeffproxy=http://127.0.0.1:1\r\n",
    }
    Repo(home, {}).write(files)
    before = {path: path.is_file() and path.read_bytes() for path in home.rglob("*")}
    env = repo.site.client_env | {"HOME": str(home), "BAZELRC": "own.rc", "SCCACHE_WEBDAV_ENDPOINT": "own"}
    with repo.gateway(repo.token("fork"), "--without", "sccache", env=env) as job:
        gradle = repo.folder / job.env["GRADLE_USER_HOME"]
        assert (gradle / "gradle.properties").read_text() == "a=b"
        assert sorted(os.listdir(gradle / "init.d")) == ["keyrun.gradle", "own.gradle"]
        assert "own.example.test" in (repo.folder / job.env["CONTAINERS_REGISTRIES_CONF"]).read_text()
        assert job.env["BAZELRC"].startswith("own.rc,") and job.env["SCCACHE_WEBDAV_ENDPOINT"] == "own"
        assert not {"npm_config_proxy", "HTTPS_PROXY", "https_proxy", "UV_INDEX_URL"} & job.env.keys()
    assert job.said == "keyrun: npm does not use the cache: it has a proxy or an authority of its own in .npmrc\n"
    assert {path: path.is_file() and path.read_bytes() for path in home.rglob("*")} == before
