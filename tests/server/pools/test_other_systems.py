"""Real Gitea, and stand-ins for the other systems. Each runner's program is a stand-in, in a real sandbox."""

import base64
import subprocess
import uuid
from contextlib import closing

import pytest

from tests.support.other_systems import Buildkite, Forgejo, GitLab
from tests.support.pools import Pool, programs_in
from tests.support.repo import wait_until

pytestmark = pytest.mark.pools

WORKFLOW = """on: [push, pull_request, pull_request_target]
jobs:
  test:
    runs-on: keyrun-4c
    steps:
      - run: grep -rl "$(echo relay)ed" /workspace/_keyrun/runner.json
"""


@pytest.fixture
def connected(pooled, cleanup, tmp_path):
    """The repository's own address is a folder, since pools never fetch it."""

    def connect(server, system, **about):
        name, folder = f"p{uuid.uuid4().hex[:10]}", tmp_path / "repo.git"
        subprocess.run(["git", "init", "-q", "-b", "main", folder], check=True)
        who = "-c", "user.name=a", "-c", "user.email=a@example.invalid"
        subprocess.run(["git", "-C", folder, *who, "commit", "-qm", "a", "--allow-empty"], check=True)
        pooled.api("POST", "/repos", body={"name": name, "url": str(folder), "pools_only": True})
        refused = pooled.api("POST", "/pools", status=400, body={"name": name, "repositories": [name]})
        assert f"keyrun pool connect {name}" in refused["error"]["hint"]
        body = {"system": system, "url": server.url, "token": server.token} | about
        assert (
            "401"
            in pooled.api("PUT", "/pool-sources", status=400, body=body | {"token": "x"}, repo=name)["error"]["message"]
        )
        pooled.api("PUT", "/pool-sources", body=body, repo=name)
        # Nothing is then too near to go through the gate.
        pool = cleanup.enter_context(closing(Pool(pooled, name, env=["no_proxy=", "NO_PROXY="])))
        pool.host("--mount", programs_in(tmp_path / "programs"), cpus=8)
        return pool

    return connect


def test_gitea_runs_members_jobs_and_a_forks_or_a_targets_never_enters_the_sandbox(
    pooled, gitea_server, cleanup, tmp_path
):
    gitea, name = gitea_server, f"p{uuid.uuid4().hex[:10]}"
    path, url = f"/repos/alice/{name}", gitea.new_repository(name)

    def commit(repository, file, text, user="alice", **more):
        gitea.api(
            "POST", f"{repository}/contents/{file}", user, content=base64.b64encode(text.encode()).decode(), **more
        )

    commit(path, "README", "x")
    pooled.api("POST", "/repos", body={"name": name, "url": url, "token": gitea.user("alice"), "pools_only": True})
    pool = cleanup.enter_context(closing(Pool(pooled, name)))
    assert "workflow_job" in gitea.api("GET", f"{path}/hooks")[0]["events"]
    pool.host("--mount", programs_in(tmp_path / "programs"), cpus=8)
    commit(path, ".gitea/workflows/ci.yml", WORKFLOW)
    assert pool.job(verdict="passed", ref="refs/heads/main")["cache"]["token_class"] == "protected"

    gitea.user("bob")
    gitea.api("PUT", f"{path}/collaborators/bob", permission="write")  # or his jobs would wait for an approval
    gitea.api("POST", f"{path}/forks", "bob", name=name)
    commit(f"/repos/bob/{name}", "theirs", "x", "bob", new_branch="theirs")
    gitea.api("POST", f"{path}/pulls", "bob", head="bob:theirs", base="main", title="A fork's")
    commit(path, "ours", "x", new_branch="claude/work")
    gitea.api("POST", f"{path}/pulls", head="claude/work", base="main", title="An agent's")
    wait_until(lambda: len([job for job in pool.jobs() if job["verdict"]]) == 6, 0.2)

    def ended(ref):
        return sorted((job["verdict"], job["why"].partition(",")[0]) for job in pool.jobs(ref=ref))

    assert ended("refs/pull/1/head") == [("never_ran", "this job is from a fork")] * 2
    assert ended("refs/pull/2/head") == [("never_ran", "this job is on pull_request_target"), ("passed", "")]
    assert pool.job(ref="refs/heads/claude/work")["lane"] == "agents"
    theirs = wait_until(
        lambda: (
            (jobs := gitea.api("GET", f"{path}/actions/jobs")["jobs"])
            and all(j["status"] == "completed" for j in jobs)
            and jobs
        )
    )
    assert sorted(job["conclusion"] for job in theirs) == ["failure"] * 3 + ["success"] * 3
    for job in theirs:
        log = gitea.request("GET", f"{path}/actions/jobs/{job['id']}/logs").text
        assert ("the runner had the job" in log, "keyrun: this job is" in log) == (
            job["conclusion"] == "success",
            job["conclusion"] == "failure",
        )
    wait_until(lambda: not gitea.api("GET", f"{path}/actions/runners")["runners"])


def test_gitlab_keeps_the_runners_token_out_of_the_job_refuses_forks_and_retries_a_lost_one(connected, cleanup):
    gitlab = cleanup.enter_context(GitLab())
    pool = connected(gitlab, "gitlab", project=gitlab.project)
    pool.set(env=[])
    again = """curl -s -o /dev/null -w '%{http_code} ' -d '{"token": "x"}' $CI_SERVER_URL/api/v4/jobs/request"""
    first, fork = (
        gitlab.queue(again, "env; cat /proc/*/cmdline /workspace/_keyrun/runner.sh"),
        gitlab.queue("echo ran", fork=True),
    )
    assert pool.job(run=str(first.pipeline), verdict="passed")["cache"]["token_class"] == "protected"
    assert first.trace.startswith(b"204 ") and b"glrt-relayed" in first.trace
    assert gitlab.fetched_with and not any(token.encode() in first.trace for token in gitlab.fetched_with)
    pool.job(run=str(fork.pipeline), verdict="never_ran")
    wait_until(lambda: fork.status == "failed")
    assert fork.trace.startswith(b"keyrun: this job is from a fork")

    fork.ref = fork.ref.replace("/head", "/train")
    behind = gitlab.queue("echo ran", fork=False, ref="train")
    pool.job(run=str(behind.pipeline), verdict="never_ran", saying="from a fork")

    lost = gitlab.queue("kill -9 $PPID", ref="work")
    (incident,) = wait_until(lambda: pool.shown["incidents"], 0.2)
    assert "status 137" in incident["message"]
    assert [job.reason for job in gitlab.jobs.values() if job.pipeline == lost.pipeline] == [
        "runner_system_failure"
    ] * 2

    pool.site.api(
        "PUT", "/budgets", body={"kind": "agent", "name": f"project_7_bot_{pool.name}", "period": "day", "usd": 0}
    )
    gitlab.queue("true", fork=False, user=f"project_7_bot_{pool.name}", tag="keyrun-4c-agent")
    wait_until(lambda: gitlab.statuses == [("pending", "Held: agent budget")])
    wait_until(lambda: not gitlab.runners)


def test_buildkite_gets_an_agent_and_a_token_for_each_job(connected, cleanup):
    buildkite = cleanup.enter_context(Buildkite())
    pool = connected(buildkite, "buildkite", url=f"{buildkite.url}/v3", project="app")
    others = [buildkite.queue("true", pipeline="another") for _ in range(2)]
    good, bad = buildkite.queue("env"), buildkite.queue("exit 3", BRANCH="work")
    fork = buildkite.queue("echo ran", PULL_REQUEST="4", PULL_REQUEST_REPO="https://forge.example/eve/app.git")
    own = buildkite.queue("true", PULL_REQUEST="5", PULL_REQUEST_REPO="https://forge.example/octo/app.git")
    for job, verdict, token_class in (
        (good, "passed", "protected"),
        (bad, "code", "pull-request"),
        (own, "passed", "pull-request"),
    ):
        assert pool.job(run=job.id[::-1], verdict=verdict)["cache"]["token_class"] == token_class
    assert good.token in good.ending["log"] and buildkite.token not in good.ending["log"]
    assert wait_until(lambda: fork.ending)["detail"].startswith("keyrun: this job is from a fork")
    assert [job.state for job in others] == ["scheduled"] * 2

    pool.site.api("PUT", "/budgets", body={"kind": "agent", "name": pool.name, "period": "day", "usd": 0})
    held = buildkite.queue("true", "keyrun-4c-agent", BRANCH="work", BUILD_CREATOR=pool.name)
    wait_until(lambda: held.notes == ["Held: agent budget"])
    buildkite.is_paused = True
    wait_until(lambda: "paused" in (pool.shown["sources"][0]["error"] or ""))
    pool.site.api("PUT", "/budgets", body={"kind": "agent", "name": pool.name, "period": "day", "usd": None})
    pool.job(status="queued", saying="Buildkite cannot be asked")
    buildkite.is_paused = False
    pool.job(run=held.id[::-1], verdict="passed")


def test_forgejo_gets_an_ephemeral_runner_for_each_jobs_handle(connected, cleanup):
    forgejo = cleanup.enter_context(Forgejo())
    pool = connected(forgejo, "forgejo", project="octo/app")
    target, good, bad = (
        forgejo.queue("echo ran", event="pull_request_target"),
        forgejo.queue("echo hi"),
        forgejo.queue("false"),
    )
    for job, verdict in ((good, "passed"), (bad, "code"), (target, "never_ran")):
        pool.job(run=str(job.id), verdict=verdict)
    assert (good.log, target.status) == ("hi\n", "waiting")
    wait_until(lambda: not forgejo.runners)
