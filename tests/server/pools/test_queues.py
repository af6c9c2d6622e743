"""Each CI system's client, at the corners that its maker's documents or source describe."""

import base64
import uuid

import pytest

from keyrun.forge.protocol import ForgeError
from keyrun.forge.queues.catalog import open_queue
from keyrun.forge.queues.protocol import Mark
from tests.support.github_actions import Job
from tests.support.other_systems import Buildkite, GitLab
from tests.support.repo import wait_until
from tests.support.scripted import scripted

pytestmark = pytest.mark.pools

WORKFLOW = "on: {}\njobs:\n  {}:\n    runs-on: keyrun-4c\n    steps:\n      - run: 'true'\n"
COMMIT = "a" * 40


def cause_of(queue, job):
    return queue.trigger(job, lambda branch: branch == "main")


def test_gitea_tells_whose_code_runs_whatever_its_file_or_branch_is_called(gitea_server):
    gitea, name = gitea_server, f"q{uuid.uuid4().hex[:10]}"
    ours, theirs = f"/repos/alice/{name}", f"/repos/bob/{name}"

    def add(repository, file, on, job, user="alice", **more):
        content = base64.b64encode(WORKFLOW.format(on, job).encode()).decode()
        gitea.api("POST", f"{repository}/contents/.gitea/workflows/{file}", user, content=content, **more)

    gitea.new_repository(name)
    add(ours, "push.yml", "push", "pushed")
    add(ours, "own.yml", "pull_request_review", "own_review", new_branch="a@refs/heads/main")
    gitea.api("POST", f"{ours}/tags", tag_name="v@refs/heads/main", target="main")
    gitea.user("bob")
    gitea.api("PUT", f"{ours}/collaborators/bob", permission="write")  # or his jobs would wait for an approval
    gitea.api("POST", f"{ours}/forks", "bob", name=name)
    add(theirs, "review.yml", "pull_request_review", "forks_review", "bob", new_branch="theirs")
    add(theirs, "x@refs/heads/main/y.yml", "pull_request", "in_a_folder", "bob", branch="theirs")
    for number, author, head, reviewer in ((1, "alice", "a@refs/heads/main", "bob"), (2, "bob", "bob:theirs", "alice")):
        made = gitea.api("POST", f"{ours}/pulls", author, head=head, base="main", title="A change")
        review = {"event": "COMMENT", "body": "Fine", "commit_id": made["head"]["sha"]}
        gitea.api("POST", f"{ours}/pulls/{number}/reviews", reviewer, **review)

    queue = open_queue("gitea", f"{gitea.url}/api/v1", f"alice/{name}", "", gitea.user("alice"))
    jobs = wait_until(lambda: len(listed := queue.active([])) == 6 and listed, 0.1)
    causes = [(job.name, cause_of(queue, job)) for job in jobs]
    assert sorted((name, cause.ref, cause.workflow, cause.is_fork) for name, cause in causes) == [
        ("forks_review", "refs/pull/2/head", "review.yml", True),
        ("in_a_folder", "refs/pull/2/head", "x@refs/heads/main/y.yml", True),
        ("own_review", "refs/pull/1/head", "own.yml", False),
        ("pushed", "refs/heads/a@refs/heads/main", "push.yml", False),
        ("pushed", "refs/heads/main", "push.yml", False),
        ("pushed", "refs/tags/v@refs/heads/main", "push.yml", False),
    ]

    gitea.api("PATCH", f"{ours}/pulls/2", state="closed")
    assert cause_of(queue, next(job for job in jobs if job.name == "forks_review")).is_fork


def test_giteas_scheduled_run_is_no_push(gitea_server):
    gitea, name = gitea_server, f"q{uuid.uuid4().hex[:10]}"
    gitea.new_repository(name)
    content = base64.b64encode(WORKFLOW.format("{push: {}, schedule: [{cron: '@every 1s'}]}", "test").encode()).decode()
    gitea.api("POST", f"/repos/alice/{name}/contents/.gitea/workflows/ci.yml", content=content)
    queue = open_queue("gitea", f"{gitea.url}/api/v1", f"alice/{name}", "", gitea.user("alice"))
    events = {}

    def has_both():
        gitea.run_task("start_schedule_tasks")
        events.update({int(job.run): cause_of(queue, job).event for job in queue.active([])})
        return len(events) > 1

    wait_until(has_both, 0.3)
    assert sorted(events.values())[:2] == ["push", "schedule"]
    gitea.api("DELETE", f"/repos/alice/{name}")


@pytest.mark.parametrize(
    ("version", "status", "newest", "lost", "outcome", "posted"),
    [
        ("1.25.4", "completed", "b.yml", ["7.1"], "impossible", None),
        ("1.26.0", "completed", "b.yml", ["7.1"], "started", "jobs/7/rerun"),
        ("1.27.0", "completed", "b.yml", ["7.1", "8.1", "9.1"], "started", "rerun-failed-jobs"),
        ("1.27.0", "completed", "b.yml", ["7.1", "8.1"], "impossible", None),
        ("1.27.0", "in_progress", "b.yml", ["7.1"], "later", None),
        ("1.27.0", "completed", "a.yml", ["7.1"], "needless", None),
        ("1.27.0", "completed", "b.yml", ["7.0"], "needless", None),
    ],
)
def test_gitea_runs_only_lost_jobs_again(version, status, newest, lost, outcome, posted):
    run = {"id": 1, "path": "a.yml@refs/heads/main", "status": status}
    runs = {"workflow_runs": [run | {"id": 2, "path": f"{newest}@refs/heads/main"}, run]}
    failed = {"run_id": 1, "status": "completed", "conclusion": "failure", "run_attempt": 1}
    answers = {"version": version}, run, runs, {"jobs": [failed | {"id": each} for each in (7, 8, 9)]}, {"jobs": []}
    with scripted(*((200, {}, answer) for answer in answers)) as server:
        assert open_queue("gitea", server.url, "o/r", "", uuid.uuid4().hex).rerun("1", lost) == outcome
        asked = [path for path, _, _ in server.received.queue if "rerun" in path]
    assert asked == ([f"/repos/o/r/actions/runs/1/{posted}"] if posted else [])


@pytest.mark.parametrize(("version", "while_queued"), [("1.26.0", 1), ("1.27.3", 2), ("1.28.0+dev-5-gabc", 2)])
def test_a_gitea_job_keeps_its_id_when_it_starts(version, while_queued):
    job = {"id": 7, "run_id": 1, "status": "queued", "run_attempt": while_queued}
    answers = job, {"version": version}, job | {"status": "in_progress", "run_attempt": 2}
    with scripted(*((200, {}, answer) for answer in answers)) as server:
        queue = open_queue("gitea", server.url, "o/r", "", uuid.uuid4().hex)
        assert [queue.job("7.2", "1").state for _ in range(2)] == ["queued", "running"]


def test_gitlab_ends_a_hold_in_the_pipeline_that_shows_it():
    with GitLab() as gitlab:
        queue, first = open_queue("gitlab", f"{gitlab.url}/api/v4", gitlab.project, "", gitlab.token), gitlab.queue()
        receipt = queue.mark(Mark(COMMIT, [], "Held: " + "x" * 300, "https://ci.test/"), None)
        receipt = queue.mark(Mark(COMMIT, [], "Held: agent budget", "https://ci.test/"), receipt)
        assert gitlab.pending == {first.pipeline}
        gitlab.queue()
        gitlab.is_locked = True
        with pytest.raises(ForgeError) as raised:
            queue.mark(Mark(COMMIT, [], "", "https://ci.test/"), receipt)
        assert raised.value.code == "forge_unavailable"
        gitlab.is_locked = False
        queue.mark(Mark(COMMIT, [], "", "https://ci.test/"), receipt)
        assert not gitlab.pending


@pytest.mark.parametrize(
    ("car", "is_fork"),
    [
        ({}, False),
        ({"pipeline": None, "status": "idle"}, False),
        ({"pipeline": {"id": 1}, "status": "stale"}, False),
        ({"status": "stale"}, True),
        ({"pipeline": {"id": 3}}, True),
        (None, True),
    ],
)
def test_gitlabs_train_pipeline_may_keep_the_code_of_a_fork_that_left(car, is_fork):
    with GitLab() as gitlab:
        queue = open_queue("gitlab", f"{gitlab.url}/api/v4", gitlab.project, "", gitlab.token)
        fork, behind = gitlab.queue(fork=True, ref="train"), gitlab.queue(fork=False, ref="train")
        gitlab.cars = {fork.id: None, behind.id: car}
        assert cause_of(queue, queue.job(str(behind.id), "")).is_fork == is_fork


def test_a_job_that_gitlab_cannot_retry_does_not_stop_the_others():
    with GitLab() as gitlab:
        queue = open_queue("gitlab", f"{gitlab.url}/api/v4", gitlab.project, "", gitlab.token)
        first, second = gitlab.queue(), gitlab.queue(pipeline=1)
        first.status = second.status = "failed"
        gitlab.retry_refusals[first.id] = "403 Forbidden - Job is not retryable"
        with pytest.raises(ForgeError, match="not retryable"):
            queue.rerun("1", ["1"])
        assert queue.rerun("1", ["1", "2"]) == "started"
        assert second.is_retried


@pytest.fixture
def buildkite():
    with Buildkite() as server:
        server.client = open_queue("buildkite", f"{server.url}/v3", "app", "keyrun", server.token)
        yield server


def test_buildkite_is_asked_about_many_jobs_at_once(buildkite):
    jobs = [buildkite.queue("true") for _ in range(1001)]
    jobs[0].state, jobs[-1].state = "running", "timed_out"
    gone = str(uuid.uuid4())
    seen = list(buildkite.client.jobs(dict.fromkeys([*(job.id for job in jobs), gone], "b")))
    assert [each.state for each in seen] == ["running", *["queued"] * 999, "ended", "ended"]
    assert [each.conclusion for each in seen[-2:]] == ["failed", "canceled"]
    assert buildkite.asked_for_states == 2


@pytest.mark.parametrize(
    ("env", "event"),
    [
        ({}, "push"),
        ({"GITHUB_EVENT": "push"}, "push"),
        ({"GITHUB_EVENT": "check_run"}, "check_run"),
        ({"MERGE_QUEUE_BASE_BRANCH": "main", "BRANCH": "gh-readonly-queue/main/pr-1-a"}, "merge_group"),
        ({"SOURCE": "api", "GITHUB_EVENT": "push"}, "api"),
    ],
)
def test_not_every_webhook_of_buildkites_is_a_push(buildkite, env, event):
    buildkite.queue("true", **env)
    assert cause_of(buildkite.client, *buildkite.client.active([])).event == event


def test_buildkites_stack_is_registered_again_and_its_texts_fit(buildkite):
    queue, job = open_queue("buildkite", f"{buildkite.url}/v3", "app", "q" * 100, buildkite.token), buildkite.queue("")
    buildkite.queue_key = "q" * 100
    queue.mark(Mark(COMMIT, [job.id], "x" * 300, ""), None)
    assert len(job.notes) == 1
    buildkite.stacks.clear()
    with pytest.raises(ForgeError):
        queue.active([])
    assert [each.id for each in queue.active([])] == [job.id]
    queue.turn_away(job.id, "é" * 3000)
    assert job.state == "finished"


@pytest.mark.parametrize("status", ["waiting", "pending"])
def test_github_has_queued_jobs_in_a_run_that_waits_for_something_else(hub, status):
    hub.with_actions("octo/app").run(Job("test", None, runner=None)).held_as = status
    queue = open_queue("github", hub.api_url, "octo/app", "", hub.token)
    assert [(job.name, job.state) for job in queue.active([])] == [("test", "queued")]
