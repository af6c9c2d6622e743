"""A pull request's verdict, and running jobs again."""

import pytest

from keyrun.model.errors import KeyrunError
from tests.support.github_actions import EXPIRED, HOUR, Job, ago, failed, sha
from tests.support.github_schemas import Refusal
from tests.support.insights import HEAD, SLUG, codes, pytest_log

LOST = "The hosted runner lost communication with the server."
CTEST = "The following tests FAILED:\n  3 - parse (Failed)"
OCCASIONS = """
on: {pull_request: {types: [opened, synchronize, labeled, closed]}}
jobs:
  test: {runs-on: x, if: "github.event.action != 'labeled'"}
  title: {runs-on: x}
  changelog: {runs-on: x, if: "!contains(github.event.pull_request.labels.*.name, 'skip')"}
  deploy: {runs-on: x, if: "github.ref == 'refs/heads/main'"}
  tidy: {runs-on: x, if: "github.event.action == 'closed'"}
"""
SUPERSEDED = ("Canceling since a higher priority waiting request for ci exists",)
UNFORMATTED = "".join(f"{name}.go\n" for name in "abcdefghijkl") + "Error: these files are not formatted"
TOX = "\npy312: FAIL code 1 ({0}=setup[1.20]+cmd[{0}] seconds)"
GATED = """
on: pull_request
jobs:
  test:
    runs-on: ubuntu-latest
    strategy: {matrix: {os: [a, b]}}
  build: {needs: test, runs-on: ubuntu-latest}
  other: {runs-on: ubuntu-latest}
  gate:
    name: All green
    if: always()
    needs: build
    runs-on: ubuntu-latest
    steps:
      - run: test '${{ contains(needs.*.result, 'success') }}' = true
"""


def lost(name="test", **fields):
    return Job(name, "failure", (LOST,), steps=(("Run tests", 60, None),), **fields)


def skip(name):
    return Job(name, "skipped", runner=None)


@pytest.fixture
def pull(hub, repo):
    return hub.pull_at(SLUG, HEAD)


@pytest.fixture
def push(repo, pull):
    return lambda *jobs, **fields: repo.run(*jobs, **{"commit": HEAD, "pull": pull} | fields)


def verdicts(found, field="jobs"):
    return {job["name"]: job["verdict"] for job in found[field]}


def test_a_machine_verdict_says_untested_offers_a_rerun_and_is_capped(user, repo, pull, push):
    run = push(lost(), Job("lint"))
    for attempt in (1, 2):
        found = user.verdict(pull)
        assert (found["verdict"], found["status"], found["is_tested"], found["exit"]) == ("machine", "FAILED", False, 3)
        assert "not tested" in found["summary"] and found["instruction"].startswith("Do not change the code")
        assert found["rerun"] == {"command": f"keyrun runner rerun --repo {SLUG} --pull-request 1", "jobs": ["test"]}
        assert user.rerun(pull, is_dry=True)[0]["outcome"] == "would_start" and len(repo.reruns) == attempt - 1
        assert user.rerun(pull)[0]["outcome"] == "started" and repo.reruns == [["test"]] * attempt
        going = user.verdict(pull)
        assert (going["verdict"], going["status"], going["exit"], user.rerun(pull)) == (None, "RUNNING", 3, [])
        vars(run.jobs[-1]).update(conclusion="failure", said=(LOST,), runner="GitHub Actions 2", steps=())
    found = user.verdict(pull)
    assert (found["verdict"], found["rerun"], len(found["earlier"])) == ("machine", None, 2)
    assert "ask a person" in found["instruction"]
    assert (user.rerun(pull)[0]["outcome"], len(repo.reruns)) == ("capped", 2)


def test_a_rerun_repeats_no_more_than_it_must_and_says_why_it_cannot(user, repo, pull, push):
    sibling = Job("b", "cancelled", ('The strategy configuration was canceled because "a" failed',))
    push(lost("one"), failed("broken"), workflow="one.yml")
    push(lost("a"), sibling, Job("fine"), workflow="two.yml")
    push(lost("early"), Job("slow", None), workflow="three.yml")
    push(failed("only code"), workflow="four.yml")
    repo.forbidden.add("actions: write")
    assert sum("Actions (write)" in run["message"] for run in user.rerun(pull)) == 2
    repo.forbidden.clear()
    outcomes = {run["jobs"][0]: run["outcome"] for run in user.rerun(pull)}
    assert outcomes == {"one": "started", "a": "started", "early": "running"}
    assert sorted(repo.reruns) == [["a", "b"], ["one"]]


def test_code_comes_before_machine_and_only_the_newest_commit_counts(user, repo, pull, push):
    push(failed("old"), commit=sha("older"))
    push(lost("e2e"), failed("unit", pytest_log()), Job("lint"), Job("docs", "skipped", runner=None))
    push(failed("nightly"), event="schedule", workflow="nightly.yml")
    found = user.verdict(pull)
    assert list(verdicts(found).items()) == [("unit", "code"), ("e2e", "machine"), ("lint", "passed")]
    assert (found["verdict"], found["exit"], found["rerun"]["jobs"]) == ("code", 1, ["e2e"])
    assert found["instruction"] == "Mend the jobs whose verdict is `code`. Change nothing for the others."


def test_a_failure_that_passes_in_a_later_attempt_is_flaky_and_a_copied_pass_is_no_new_job(user, repo, pull, push):
    run = push(failed(log=pytest_log()), Job("lint"), lost("e2e"))
    assert user.verdict(pull)["verdict"] == "code"
    run.attempt_with(Job("e2e"))
    assert verdicts(user.verdict(pull)) == {"test": "code", "lint": "passed", "e2e": "passed"}
    run.attempt_with(Job("test"))
    found = user.verdict(pull)
    assert (found["verdict"], found["exit"], verdicts(found, "earlier")) == (
        "passed",
        0,
        {"test": "flaky", "e2e": "machine"},
    )
    assert "1 job passed only when run again" in found["summary"]
    status = user.status()
    assert (status["job_count"], status["failures"]["flaky"], status["failures"]["code"]) == (5, 1, 0)


def test_a_pass_on_another_commit_or_of_a_namesake_is_no_flake(user, repo, pull, push):
    push(failed(), Job()).attempt_with(failed(seconds=50), Job(seconds=50))
    push(Job(), commit=sha("later"), at=ago(HOUR))
    assert user.status()["failures"] | {"uncertain": 0} == dict.fromkeys(user.status()["failures"], 0) | {"code": 2}


@pytest.mark.parametrize(
    ("at_base", "here", "expected"),
    [
        ([failed(log=pytest_log())], pytest_log(), "pre_existing"),
        ([failed(log=pytest_log()), Job("test", "cancelled"), lost()], pytest_log(), "pre_existing ?"),
        ([failed(log=pytest_log())], pytest_log("test_other"), "code"),
        ([failed(log=pytest_log())], pytest_log(said="assert 5 == 4"), "code"),
        ([failed(log=pytest_log(said="assert a == b\nE    - 1"))], pytest_log(said="assert a == b\nE    - 2"), "code"),
        ([failed(log=pytest_log()), Job()], pytest_log(), "code"),
        ([failed("other", pytest_log())], pytest_log(), "code"),
        ([failed(log=pytest_log(), steps=(("Other step", 60, "failure"),))], pytest_log(), "code"),
        ([failed(log=EXPIRED)], pytest_log(), "code ?"),
        ([failed(log="")], "", "code ?"),
        ([failed(log=pytest_log(), said=["Process completed with exit code 2."])], pytest_log(), "code"),
        ([failed(log=pytest_log())], pytest_log() + "\nunformatted: new.py", "code ?"),
        ([failed(log=CTEST)], CTEST, "pre_existing"),
        ([failed(log=CTEST)], CTEST + "\n  4 - new (SEGFAULT)", "code ?"),
        ([failed(log="fatal: Could not resolve host: x")], "fatal: Could not resolve host: x", "pre_existing ?"),
        ([failed(log=UNFORMATTED)], "new.go\n" + UNFORMATTED, "code ?"),
        ([failed(log=pytest_log() + TOX.format(3.21))], pytest_log() + TOX.format(12.5), "pre_existing"),
    ],
    ids=range(17),
)
def test_a_failure_is_pre_existing_only_if_the_base_fails_alike(user, repo, pull, push, at_base, here, expected):
    for position, job in enumerate(at_base):
        repo.run(job, at=ago((9 - position) * HOUR))
    repo.run(failed(log=here), at=ago(3 * HOUR), branch="elsewhere")
    own = push(failed(log=here)).jobs[0].id
    repo.run(failed(log=here), at=ago(HOUR))  # it came later, so the pull request was not built on it
    found = user.verdict(pull)
    assert (found["verdict"] + " ?" * (not found["is_certain"]), found["exit"]) == (expected, 1)
    assert [job["verdict"] for job in user.status()["jobs"] if job["id"] == own] == [found["verdict"]]


def test_a_fork_s_runs_are_found_and_compared_with_its_own_target(user, hub, repo):
    pull = hub.pull_at(SLUG, HEAD, branch="main", target="release", fork=True)
    repo.run(failed(log=pytest_log()), branch="release", at=ago(5 * HOUR))
    repo.run(failed(log=pytest_log()), branch="main", fork=True, commit=HEAD)
    assert user.verdict(pull)["jobs"][0]["reason"].startswith("it fails alike on release at ")
    assert (user.status()["jobs"][0]["pull_request"], user.status()["jobs"][0]["verdict"]) == (pull, "pre_existing")


def test_a_job_that_only_sums_others_up_takes_their_verdict(user, repo, pull, push):
    repo.files[".github/workflows/ci.yml"] = GATED
    gate = failed("All green", after=100, seconds=3)
    push(lost("test (a)"), Job("test (b)"), Job("build", "skipped", runner=None), gate)
    found = user.verdict(pull)
    assert (found["verdict"], verdicts(found)["All green"], found["rerun"]["jobs"]) == (
        "machine",
        "machine",
        ["test (a)"],
    )
    assert user.status()["failures"]["code"] == 0
    assert verdicts(user.verdict(run=repo.run(lost("other"), gate)))["All green"] == "code", "it does not need that"
    for tester in (failed("All green", pytest_log(), after=100), failed("All green", after=100, seconds=900)):
        assert verdicts(user.verdict(run=repo.run(lost("test (a)"), tester)))["All green"] == "code"
    repo.files[".github/workflows/called.yml"] = GATED.replace("pull_request", "workflow_call")
    called = repo.run(Job("fuzz / build", "cancelled"), failed("fuzz / All green", after=100), workflow="other.yml")
    assert set(verdicts(user.verdict(run=called)).values()) == {"canceled"}

    repo.forbidden.add("contents")
    user.status()
    found = user.verdict(pull)
    assert (found["verdict"], found["is_certain"], codes(found["missing"])) == ("code", False, ["workflows_not_read"])


@pytest.mark.parametrize(
    ("jobs", "conclusion", "expected"),
    [
        ([], "startup_failure", "code"),
        ([Job()], "failure", "code"),
        ([], "action_required", "never_ran"),
        ([], "cancelled", "canceled"),
        ([Job("test", "skipped", runner=None)], None, "never_ran"),
        ([failed()], "success", "code"),
        ([Job(), Job("slow", None)], None, None),
    ],
)
def test_nothing_but_passed_jobs_reads_as_a_pass(user, pull, push, jobs, conclusion, expected):
    assert (user.verdict(pull)["verdict"], user.verdict(pull)["exit"]) == ("never_ran", 3)
    push(*jobs, conclusion=conclusion)
    found = user.verdict(pull)
    assert (found["verdict"], found["status"] != "PASSED", found["exit"] != 0) == (expected, True, True)


def test_a_later_run_on_the_same_commit_replaces_only_the_jobs_that_it_ran(user, pull, push):
    push(failed("test (a)"), failed("title"), at=ago(5 * HOUR))
    push(Job("test", "skipped", runner=None), Job("title"), at=ago(4 * HOUR))
    push(Job("test", "skipped", runner=None), Job("title", "skipped", runner=None), at=ago(3 * HOUR))
    assert verdicts(user.verdict(pull)) == {"test (a)": "code", "title": "passed"}
    push(Job("test (a)"), Job("title"))
    assert user.verdict(pull)["status"] == "PASSED"


def test_a_verdict_is_never_given_from_part_of_the_runs(user, hub, pull, push):
    push(Job())
    assert user.verdict(pull)["status"] == "PASSED"
    second = push(failed(), workflow="second.yml")

    def fail(path):
        if path.endswith(f"{second.id}/jobs"):
            raise Refusal(502, "Server Error")

    hub.before_call = fail
    for number, code in ((pull, "forge_unavailable"), (99, "unknown_pull_request")):
        with pytest.raises(KeyrunError) as raised:
            user.verdict(number)
        assert raised.value.code == code


def test_a_label_s_run_that_skips_the_tests_does_not_stand_in_for_them(user, repo, pull, push):
    repo.files[".github/workflows/ci.yml"] = OCCASIONS
    first = push(Job("test", None), at=ago(5 * HOUR))
    push(Job("test", "skipped", runner=None), Job("title"), at=ago(4 * HOUR))
    assert user.verdict(pull)["status"] == "RUNNING"
    first.jobs, first.forced_conclusion = [], "cancelled"
    assert user.verdict(pull)["verdict"] == "canceled"
    first.forced_conclusion = "action_required"
    assert user.verdict(pull)["verdict"] == "never_ran"
    first.forced_conclusion = None
    first.attempt_with(Job("test"), failed("title"), at=ago(HOUR))
    listed = [(job["name"], job["verdict"]) for job in user.verdict(pull)["jobs"]]
    assert listed == [("title", "code"), ("test", "passed"), ("title", "passed")], "the older run's failure is newer"


def test_a_labeler_s_pass_is_no_pass_if_the_tests_workflow_never_started(user, hub, repo, pull, push):
    push(Job("label"), event="pull_request_target", workflow="label.yml")
    repo.files[".github/workflows/ci.yml"] = GATED.replace("pull_request", "{pull_request: {paths: [src]}}")
    found = user.verdict(pull)
    assert (found["status"], found["is_certain"], found["is_tested"]) == ("PASSED", False, False)
    skipped = push(skip("test"))
    assert user.verdict(pull)["verdict"] == "never_ran"
    del repo.runs[skipped.id]
    repo.files[".github/workflows/ci.yml"] = GATED
    found = user.verdict(pull)
    assert (found["verdict"], found["is_certain"], found["is_tested"], found["rerun"]) == (
        "never_ran",
        False,
        False,
        None,
    )
    hub.repositories[SLUG].pulls[pull].has_conflict = True
    assert user.verdict(pull)["instruction"] == "Resolve the merge conflict with main, and push."


def test_a_failure_in_the_merge_queue_counts_until_it_is_queued_again(user, repo, pull, push):
    push(Job(), at=ago(5 * HOUR))
    repo.run(failed(), event="merge_group", branch=f"gh-readonly-queue/main/pr-{pull}1-abc", at=ago(4 * HOUR))
    assert user.verdict(pull)["status"] == "PASSED"
    entry = {"event": "merge_group", "branch": f"gh-readonly-queue/main/pr-{pull}-abc"}
    repo.run(lost(), at=ago(3 * HOUR), **entry)
    found = user.verdict(pull)
    assert (found["verdict"], found["rerun"]) == ("machine", None) and "merge queue again" in found["instruction"]
    repo.run(Job("test", "cancelled", ("The job has exceeded the maximum execution time of 1m0s",)), **entry)
    assert user.verdict(pull)["jobs"][0]["cause"] == "timeout"
    repo.run(Job("test", "cancelled"), at=ago(HOUR), **entry)
    assert user.verdict(pull)["status"] == "PASSED"


@pytest.mark.parametrize("names_both", [False, True])
def test_another_pull_request_s_pass_on_the_same_commit_hides_no_failure(user, pull, push, names_both):
    runs = push(failed(), at=ago(3 * HOUR)), push(Job(), pull=2, target="release")
    for run in runs if names_both else ():
        run.other_pulls = (3 - run.pull,)
    found = user.verdict(pull)
    assert (found["verdict"], found["is_certain"]) == ("code", not names_both)


def test_a_failure_that_a_rerun_did_not_repeat_stands_and_one_that_is_being_repeated_does_not(user, pull, push):
    run = push(failed(seconds=50), lost(), conclusion="success")
    run.attempt_with(Job(), kept=run.jobs[:1])
    found = user.verdict(pull)
    assert [(job["verdict"], job["attempt"]) for job in found["jobs"]] == [("code", 1), ("passed", 2)]
    run.forced_conclusion = None
    run.attempt_with(Job("first", None), kept=[])
    assert user.verdict(pull)["verdict"] is None


@pytest.mark.parametrize(
    ("older", "newer", "expected"),
    [
        ([], [Job(), skip("deploy"), skip("tidy")], "passed"),
        ([Job("test", "cancelled"), Job("deploy", "cancelled", runner=None)], [Job(), skip("deploy")], "passed"),
        ([Job(), failed("changelog")], [skip("test"), skip("changelog"), Job("title")], "passed"),
        ([failed("deploy")], [Job(), skip("deploy")], "code ?"),
        ([Job("test", "cancelled")], [skip("test"), Job("title")], "canceled ?"),
        ([Job()], [Job("test", "cancelled", SUPERSEDED)], "passed"),
        ([failed()], [], "code"),
        ([Job("title"), skip("test")], [Job("test", "cancelled", SUPERSEDED)], "canceled"),
    ],
    ids=range(8),
)
def test_two_runs_of_one_commit_are_weighed_by_why_a_job_was_left_out(user, repo, pull, push, older, newer, expected):
    repo.files[".github/workflows/ci.yml"] = OCCASIONS
    for hours, jobs in ((3, older), (2, newer)):
        push(*jobs, at=ago(hours * HOUR), conclusion=None if jobs else "cancelled")
    found = user.verdict(pull)
    assert found["verdict"] + " ?" * (not found["is_certain"]) == expected


def test_runs_that_only_share_its_commit_are_not_held_against_a_pull_request(user, repo, pull, push):
    push(Job("test", "cancelled", SUPERSEDED), event="push")
    repo.run(failed("Dependabot"), event="dynamic", commit=HEAD, workflow="dynamic/dependabot/updates")
    push(Job())
    assert verdicts(user.verdict(pull)) == {"test": "passed"}


def test_a_failure_may_be_pre_existing_though_the_base_s_matrix_stopped_at_another_job(user, repo, pull, push):
    stopped = ('The strategy configuration was canceled because "a" failed',)
    repo.run(failed("test (a)", pytest_log()), Job("test (b)", "cancelled", stopped), at=ago(5 * HOUR))
    push(failed("test (b)", pytest_log()), Job("test (a)", "cancelled", stopped))
    found = user.verdict(pull)
    assert (found["verdict"], found["is_certain"]) == ("pre_existing", False)
