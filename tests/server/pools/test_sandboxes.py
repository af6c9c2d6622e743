"""What a job finds in its sandbox, and what it can reach. Its runner is a stand-in."""

import os
from contextlib import closing

import pytest

from tests.support.actions_oidc import Provider
from tests.support.clients.install import program
from tests.support.mirrored import mirroring
from tests.support.pools import SETTINGS, GitHubPool, by_name
from tests.support.registries import Site as Files
from tests.support.repo import wait_until

pytestmark = pytest.mark.pools

REPORT = """<testsuite><testcase classname="a" name="good"/>
<testcase classname="a" name="bad"><failure message="no"/></testcase></testsuite>"""


def said(pool, queued, verdict="passed"):
    job = pool.of(queued, status="ended")
    assert job["verdict"] == verdict, (job["why"], queued.result and queued.said)
    return queued.said


def test_only_listed_hosts_are_reached_each_connection_is_logged_and_no_token_is_there(new_pool, cleanup):
    listed, unlisted = (cleanup.enter_context(Files()) for _ in range(2))
    listed.files["/f"] = unlisted.files["/f"] = b"hello"
    port = unlisted.host.partition(":")[2]
    pool = new_pool(allowed_hosts=[by_name(listed.host), f"*.any.localhost:{port}", "*"])
    host = pool.host()
    status = "curl -s -o /dev/null -w '%{http_code} %{http_connect}\\n'"
    queued = pool.queue(
        f"curl -s {by_name(listed.url)}/f; curl -s --proxytunnel {by_name(listed.url)}/f; echo",
        f"{status} {by_name(unlisted.url)}/f; {status} --proxytunnel {by_name(unlisted.url)}/f || true",
        f"{status} http://a.any.localhost:{port}/f; {status} {unlisted.url}/f || true",
        "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline | tr '\\0' '\\n'",
        "grep -rh keyrun_ /workspace/_keyrun || true",
    )
    lines = said(pool, queued)
    assert lines[:5] == ["hellohello", "403 000", "000 403", "403 000", "000 000"]
    assert not unlisted.requests
    assert not [line for line in lines if pool.token in line or pool.hub.token in line or "keyrun_" in line]
    connections = {each["host"]: each for each in pool.of(queued)["connections"]}
    assert [connections[by_name(listed.host)][field] for field in ("is_allowed", "times")] == [True, 2]
    assert connections[by_name(listed.host)]["received"] > 10
    assert [connections[by_name(unlisted.host)][field] for field in ("is_allowed", "times")] == [False, 2]
    assert [line["message"] for line in host.lines if line.get("to") == by_name(unlisted.host)] == [
        "connection refused"
    ] * 2


def test_only_a_protected_job_that_passes_refreshes_the_warm_disk_and_publishes_to_the_cache(pool):
    pool.host()
    git = "git -c user.name=a -c user.email=a@example.invalid"

    def leaving(name):
        return f"""
            mkdir -p ../../_tool/{name}/1/x64 ../../_tool/used-{name}/1/x64 $GOCACHE
            echo {name} | tee ../../_tool/{name}/1/x64/tool $GOCACHE/{name} $GOCACHE/same ~/home /tmp/left >{name}.txt
            touch ../../_tool/{name}/1/x64.complete ../../_tool/used-{name}/1/x64.complete
            sleep 0.05; touch ../../_tool/used-{name}/1/x64/installed-later
            git init -q; git config remote.origin.url https://forge.example/a; git config http.extraheader a-token
            git add {name}.txt; {git} commit -qm {name}
            curl -sf -X PUT -d {name} -H "Authorization: Bearer $TURBO_TOKEN" $TURBO_API/v8/artifacts/{name} >/dev/null
            """

    looking = """
        echo $(cd ../.. && ls _tool/*/1/x64/* _cache/go-build/* ~/home /tmp/left 2>/dev/null) \\
            $(cat $GOCACHE/same 2>/dev/null) $(ls -A)
        echo $(git log --format=%s 2>/dev/null; git fsck 2>&1 | grep -v 'not a git\\|Stopping') \\
            $(grep -s a-token .git/config) $(git config remote.origin.fetch | cut -c1-6)
        for name in pull failed first second; do curl -sf $TURBO_API/v8/artifacts/$name || true; done; echo
        """
    forged = """
        . /workspace/_keyrun/call.sh; call 'ended?status=0'; echo
        tar -cf /tmp/a -C /workspace _work; call disk /tmp/a 2>/dev/null || true
        """
    assert said(pool, pool.pull(leaving("pull"), forged)) == [
        "reports",
        "only a protected job that has passed refreshes the warm disk",
    ]
    said(pool, pool.queue(leaving("failed"), "false"), "code")
    assert said(pool, pool.pull(looking)) == ["", "", ""]
    for name in ("first", "second"):
        said(pool, pool.queue(leaving(name)))
    kept = "_cache/go-build/first _cache/go-build/same _cache/go-build/second"
    kept += " _tool/first/1/x64/tool _tool/second/1/x64/tool"
    assert said(pool, pool.pull(looking)) == [f"{kept} second .git", "second first +refs/", "firstsecond"]
    pool.actions.refs["tags/v1"] = pool.actions.refs["heads/main"]
    assert said(pool, pool.queue(looking, label="keyrun-4c-release", branch="v1")) == ["", "", ""]


def test_test_reports_memory_and_time_limits_reach_the_job_page(new_pool):
    pool = new_pool()
    pool.host(cpus=12)
    fixture = "git init -q; cp out/junit.xml junit-fixture.xml; git add junit-fixture.xml"
    tested = pool.queue(f"mkdir out; echo '{REPORT}' >out/junit.xml; echo '<oops' >TEST-b.xml; {fixture}; false")
    tests = pool.of(tested, verdict="code")["tests"]
    assert (tests["passed"], tests["failed"], tests["failures"][0]["message"]) == (1, 1, "no")
    assert [note.partition(":")[0] for note in tests["notes"]] == [f"{pool.name}/{pool.name}/TEST-b.xml"]
    pool.set(timeout_s=1, sizes=[{"name": "4c", "cpus": 4, "memory": 256 << 20}])
    assert pool.of(pool.queue("sleep 600"), verdict="code")["why"] == "it ran for longer than the pool's limit of 1s"
    pool.set(timeout_s=600)
    greedy = pool.queue("python3 -c 'import time; data = b\"x\" * (600 << 20); time.sleep(600)'")
    assert pool.of(greedy, verdict="code")["why"] == "it used more than its 256 MiB of memory"
    assert not pool.jobs(rerun="due")


def test_secrets_go_by_oidc_to_protected_jobs_and_downloads_come_from_the_cache(tmp_path, hub, cleanup):
    provider = cleanup.enter_context(Provider())
    site = cleanup.enter_context(mirroring(tmp_path, SETTINGS, repos={"app": {"oidc_issuer": provider.url}}))
    npm = site.npm
    published = npm.publish("left", "1.0.0")
    pool = cleanup.enter_context(
        closing(GitHubPool(site, hub, name="app", allowed_hosts=[provider.host, npm.url.removeprefix("https://")]))
    )
    node = os.path.dirname(os.path.dirname(os.path.realpath(program("node"))))
    pool.host("--mount", node)
    for task in (".github/workflows/ci.yml", "another"):
        site.api("PUT", "/secrets", repo="app", body={"name": f"KEY_{len(task)}", "value": "two\nlines", "task": task})

    def asking(queued, event, ref, **claims):
        queued.variables = provider.job(pool.slug, event, ref, **{"run_id": str(queued.run.id)} | claims)
        return queued

    script = 'value=$(keyrun-secret KEY_24); echo "got ${#value}"; keyrun-secret KEY_7 || true'
    with hub._lock:
        main = asking(pool.queue(script), "push", "refs/heads/main")
        replayed = asking(pool.queue("keyrun-secret KEY_24 || true"), "push", "refs/heads/main", run_id="1")
        pull = asking(pool.pull("keyrun-secret KEY_24 || true"), "push", "refs/heads/main")
    lines = said(pool, main)
    assert lines[:3] == ["::add-mask::two", "::add-mask::lines", "got 9"] and 'no secret "KEY_7"' in lines[3]
    assert "another run's" in said(pool, replayed)[0]
    assert "only to jobs of protected branches" in said(pool, pull)[0]

    install = f"npm install --silent --no-audit --registry {npm.url} left && ls node_modules"
    for _ in range(2):
        queued = pool.pull(install)
        assert said(pool, queued) == ["left"]
    assert npm.requests.count(published.url.removeprefix(npm.url)) == 1
    (restore,) = pool.of(queued)["cache"]["restores"]
    assert (restore["protocol"], restore["tier"]) == ("npm", "node") and restore["written_by"].startswith("the server")

    pool.set(allowed_hosts=[hub.runners_url.removeprefix("http://")])
    around = pool.pull("curl -s $KEYRUN_CACHE_URL/cache/npm/left; echo")
    assert "is not among the hosts that this pool allows" in said(pool, around)[0]
    assert [each["host"] for each in pool.of(around)["connections"] if not each["is_allowed"]] == [
        npm.url.removeprefix("https://")
    ]
    wait_until(pool.has_no_runners)
