"""The overview's figures, and each kind of advice: when it is given, with which numbers, and when it is not."""

import pytest

from tests.support.github_actions import DAY, HOUR, Job, ago, failed, sha
from tests.support.insights import SLUG, codes, only

CI = ".github/workflows/ci.yml"
NODE = """\
on: [push, pull_request]
jobs:
  test:
    runs-on: ubuntu-latest
    strategy: {matrix: {node: [22, 24]}}
    steps:
      - uses: actions/setup-node@v4
      - run: npm ci
"""
OWN = {"runner": "box", "labels": ("self-hosted", "linux")}


def queue_up(repo, count=10, **fields):
    """All are made at once, and each waits for those before it."""
    return repo.run(*(Job(f"job {n}", wait=100 * n, seconds=100, **OWN | fields) for n in range(count)))


def test_the_overview_has_runners_percentiles_and_failures(user, repo):
    repo.organization = True
    repo.add_runner("box", "linux", busy=True)
    repo.add_runner("spare", status="offline")
    repo.add_runner("shared", to=repo.organization_runners)
    repo.run(*(Job(str(n), wait=n, seconds=10 * n) for n in range(1, 18)), at=ago(3 * DAY))
    killed = ["Process completed with exit code 137."]
    repo.run(
        failed(wait=18, seconds=6048, **OWN),
        failed("b", said=killed, wait=19, seconds=1),
        Job("c", wait=20, seconds=2, runner="gone"),
    )
    repo.run(
        Job("d", "cancelled", runner=None, wait=999),
        Job("e", "skipped", runner=None),
        Job("f", None, runner=None),
        at=ago(60),
    )
    found = user.status()
    assert (found["job_count"], found["wait_s"], found["run_s"]) == (
        21,
        {"p50": 10, "p95": 19},
        {"p50": 80, "p95": 170},
    )
    assert found["failures"] == {"code": 1, "machine": 1, "flaky": 0, "pre_existing": 0, "never_ran": 0, "uncertain": 1}
    assert [(each["name"], each["status"], each["jobs"], each["busy_share"]) for each in found["runners"]] == [
        ("box", "busy", 1, 0.01),
        ("shared", "online", 0, 0),
        ("spare", "offline", 0, 0),
        ("gone", "unknown", 1, 0),
    ]
    assert (len(found["by_day"]), sum(day["jobs"] for day in found["by_day"]), found["by_day"][4]["jobs"]) == (
        8,
        21,
        17,
    )
    assert ([job["status"] for job in found["unfinished"]], found["advice"]) == (["queued"], [])


def test_a_lone_runner_is_blamed_only_if_jobs_waited_behind_each_other(user, repo):
    queue_up(repo)
    advice = user.status()["advice"]
    assert codes(advice) == ["lone_runner"] and "9 of 10 jobs waited behind another" in advice[0]["message"]
    assert advice[0]["evidence"] == {
        "runner": "box",
        "jobs": 10,
        "jobs_behind_another": 9,
        "wait_p95_s": 900,
        "busy_share": 0.0017,
    }
    repo.add_runner("second", "linux")
    assert codes(user.status()["advice"]) == ["long_waits"]


def test_long_waits_are_told_for_a_runner_that_was_away_and_for_jobs_that_none_takes(user, repo):
    for day in range(1, 6):
        repo.run(Job(wait=400, **OWN), at=ago(day * DAY))
    repo.run(Job("a", "cancelled", runner=None, wait=DAY, labels=("typo",)), at=ago(2 * DAY))
    repo.run(Job("a", None, runner=None, labels=("typo",)), at=ago(HOUR))
    away, untaken = user.status()["advice"]
    assert (away["code"], away["evidence"]["wait_p95_s"], away["evidence"]["jobs"]) == ("long_waits", 400, 5)
    assert (untaken["evidence"]["never_ran"], untaken["evidence"]["queued"]) == (1, 1)
    assert untaken["message"].endswith("No listed runner that has these labels is online.")


def test_a_slow_step_is_named_with_its_share(user, repo):
    for seconds in (500, 600, 700):
        repo.run(Job(seconds=seconds + 200, steps=(("Build", 200), ("Test", seconds))), Job("quick", seconds=299))
    (advice,) = user.status()["advice"]
    assert advice["evidence"] == {"job": "test", "step": "Test", "passes": 3, "mean_s": 600, "share": 0.75}


@pytest.mark.parametrize(
    ("workflow", "where", "is_given"),
    [
        (NODE, {}, True),
        (NODE.replace("@v4", "@v4\n        with: {cache: npm}"), {}, False),
        (NODE.replace("setup-node", "cache"), {}, False),
        (NODE, OWN, False),
    ],
    ids=range(4),
)
def test_dependencies_that_a_fresh_machine_fetches_with_no_cache(user, repo, workflow, where, is_given):
    repo.files[CI] = workflow
    for _ in range(2):
        repo.run(*(Job(f"test ({node})", steps=(("Run npm ci", 45),), **where) for node in (22, 24)))
    given = [(each["code"], each["path"], each["line"], each["evidence"]) for each in user.status()["advice"]]
    numbers = {"job": "test", "passes": 4, "mean_s": 45, "minutes": 3.0}
    assert given == [("uncached_dependencies", CI, 8, numbers)] * is_given


def test_drafts_that_run_everything(user, hub, repo):
    repo.files[CI] = NODE
    draft, ready = hub.pull_at(SLUG, sha(1), "draft", draft=True), hub.pull_at(SLUG, sha(2), "ready")
    for hours in (9, 5):
        repo.run(Job(seconds=240), pull=draft, branch="draft", at=ago(hours * HOUR))
    repo.run(Job(seconds=240), pull=ready, branch="ready")
    assert only(user.status()["advice"], "drafts_run_everything")["evidence"] == {"runs": 2, "jobs": 2, "minutes": 8.0}
    hub.repositories[SLUG].pulls[draft].is_draft = False
    assert codes(user.status()["advice"]) == ["drafts_run_everything"], "those runs were a draft's all the same"
    repo.files[CI] = NODE + "    if: github.event.pull_request.draft == false\n"
    assert user.status()["advice"] == []


def test_superseded_runs_that_nothing_cancels(user, repo):
    repo.files[CI], start = NODE, ago(DAY)
    for branch, ending in (("work", "success"), ("main", "success"), ("stopped", "cancelled")):
        for later in (0, 50, 100):
            repo.run(Job("test", ending, wait=0, seconds=290), branch=branch, at=start + later)
    assert only(user.status()["advice"], "superseded_runs")["evidence"] == {"runs": 2, "minutes": 8.0}
    repo.files[CI] += "concurrency: {group: x, cancel-in-progress: true}\n"
    assert user.status()["advice"] == []


def test_paying_for_minutes_while_an_own_runner_idles(user, repo):
    repo.add_runner("box", "linux")
    repo.run(Job(seconds=2000 * 60), at=ago(5 * DAY))
    assert user.compare()["advice"] == [], "the plan includes them"
    repo.run(Job(seconds=500 * 60), Job("mac", labels=("macos-15",), runner=None, conclusion="cancelled"), at=ago(DAY))
    numbers = only(user.compare()["advice"], "idle_own_runner")["evidence"]
    assert (numbers["machine"], numbers["busy_share"], numbers["billed_minutes"], numbers["estimated_usd"]) == (
        "box",
        0,
        2500,
        3.0,
    )
    repo.runners.clear()
    repo.add_runner("box", "linux", status="offline")
    repo.add_runner("mac", "macOS")
    assert user.compare()["advice"] == []


def test_a_public_repository_that_queues_on_an_own_machine_and_exposes_it(user, repo):
    queue_up(repo, 5)
    assert user.compare()["advice"] == []
    repo.private = False
    advice = user.compare()["advice"]
    assert only(advice, "public_queueing")["evidence"] == {
        "machine": "box",
        "jobs": 5,
        "wait_p50_s": 200,
        "wait_p95_s": 400,
    }
    assert only(advice, "exposed_to_forks")["evidence"]["approval_policy"] == "first_time_contributors"
    repo.fork_approval = "all_external_contributors"
    assert codes(user.compare()["advice"]) == ["public_queueing"]
    repo.run(Job(**OWN), fork=True)
    assert only(user.compare()["advice"], "exposed_to_forks")["evidence"]["fork_jobs"] == 1


def test_an_unset_runner_variable_and_jobs_pinned_to_github(user, repo):
    repo.organization = True
    repo.files[CI] = """\
on: push
jobs:
  test:
    runs-on: ${{ vars.LINUX_RUNNER || 'ubuntu-latest' }}
  release:
    name: Release ${{ github.ref_name }}
    runs-on: ubuntu-24.04  # provenance needs a hosted runner
  matrix:
    strategy: {matrix: {os: [ubuntu-latest, windows-latest]}}
    runs-on: ${{ matrix.os }}
  own: {runs-on: [self-hosted, linux]}
"""
    repo.run(Job(), Job("Release main", seconds=61), Job("matrix (windows-latest)", labels=("windows-latest",)))
    advice = user.compare()["advice"]
    assert [(each["code"], each["line"], each["evidence"]["billed_minutes"]) for each in advice] == [
        ("unset_runner_variable", 4, 1),
        ("pinned_to_github", 7, 2),
        ("pinned_to_github", 10, 1),
    ]
    assert "LINUX_RUNNER" in advice[0]["message"] and "ask for ubuntu-latest" in advice[0]["message"]
    assert [each["evidence"]["reason"] for each in advice[1:]] == ["provenance needs a hosted runner", ""]
    repo.organization_variables = {f"OTHER_{n}": "x" for n in range(40)} | {"LINUX_RUNNER": "box"}
    assert codes(user.compare()["advice"]) == ["pinned_to_github"] * 2


def test_many_tiny_jobs_matter_only_where_minutes_are_billed(user, repo):
    repo.run(*(Job(f"lint {n % 2}", seconds=6, after=n) for n in range(25)))
    numbers = only(user.compare()["advice"], "tiny_jobs")["evidence"]
    assert (numbers["jobs"], numbers["minutes"], numbers["billed_minutes"], numbers["list_usd"]) == (25, 2.5, 25, 0.15)
    repo.private = False
    assert user.compare()["advice"] == []


def test_a_few_rented_pods_are_not_taken_for_machines_that_idle(user, repo):
    repo.run(*(Job(str(n), runner=f"pod-{n}", labels=("blacksmith-4vcpu",), seconds=3600) for n in range(3)))
    found = user.compare()
    assert (found["estimated_usd"], only(found["missing"], "rented_runner")["message"][:11]) == (0.054, "180 minutes")
