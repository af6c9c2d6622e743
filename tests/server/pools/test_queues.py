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
