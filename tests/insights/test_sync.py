"""Syncing: whole results, or a word on what is missing, and nothing fetched twice."""

import itertools

import pytest

from keyrun.model.errors import KeyrunError
from tests.support.github_actions import DAY, HOUR, Job, ago, failed
from tests.support.github_schemas import Refusal
from tests.support.insights import SLUG, codes, only, pytest_log

WORKFLOW = "on: push\njobs: {test: {runs-on: '${{ vars.LINUX_RUNNER }}'}}"


def refusing(ending, refusal, after=0, times=10**6):
    calls = itertools.count()

    def before_call(path):
        if path.endswith(ending) and after <= next(calls) < after + times:
            raise refusal

    return before_call


def test_more_runs_than_one_list_holds_are_all_found_and_the_next_sync_fetches_only_what_is_new(user, repo):
    noon = ago(2 * DAY) // DAY * DAY + DAY // 2
    runs = [repo.run(Job(), at=noon + 5 * n) for n in range(1050)]
    wide = repo.run(*(Job(f"shard {n}") for n in range(130)), failed(log=pytest_log()))
    old = repo.run(failed(), at=ago(9 * DAY))
    repo.files[".github/workflows/ci.yml"] = WORKFLOW
    found = user.status()
    assert {job["id"] for job in found["jobs"]} == {job.id for run in (*runs, wide) for job in run.jobs}
    assert (found["job_count"], found["missing"]) == (1181, [])

    assert user.status(refresh=False)["jobs"] == found["jobs"] and not user.calls()
    assert user.status()["jobs"] == found["jobs"]
    assert set(user.calls("/runs")) == {304} and len(user.calls("/runs")) > 11
    assert not any(map(user.calls, ("/jobs", "/annotations", "/logs", "ci.yml")))

    new = repo.run(Job("new"), Job("slow", None), at=ago(600))
    runs[3].attempt_with(Job(), at=ago(HOUR))
    old.attempt_with(Job(), at=ago(HOUR))
    found = user.status()
    assert (found["job_count"], user.calls("/jobs"), found["unfinished"][0]["name"]) == (1184, [200] * 3, "slow")
    new.jobs[1].conclusion = "success"
    found = user.status()
    assert (found["job_count"], user.calls("/jobs"), found["unfinished"]) == (1185, [200], [])


def test_a_longer_window_fetches_the_older_runs_only(user, repo):
    for days in (1, 20, 31):
        repo.run(Job(), at=ago(days * DAY))
    assert user.status()["job_count"] == 1
    assert (user.status(days=30, refresh=False)["job_count"], user.calls("/jobs")) == (2, [200])


def test_runs_that_arrive_while_the_pages_are_read_hide_none(user, hub, repo):
    start = ago(DAY) // DAY * DAY
    runs = [repo.run(Job(), at=start + n) for n in range(199)]

    def arrive(path):
        if path.endswith("/runs"):
            repo.run(Job("late"), at=start + 1000)

    hub.before_call = arrive
    assert {job["run"] for job in user.status()["jobs"]} >= {run.id for run in runs}


def test_a_secondary_limit_is_waited_out_and_a_long_one_is_told(user, hub, repo):
    for _ in range(20):
        repo.run(Job())
    limit = "You have exceeded a secondary rate limit."
    hub.before_call = refusing("/jobs", Refusal(403, limit, {"retry-after": "1"}), after=5, times=1)
    found = user.status()
    assert (found["job_count"], found["missing"], user.warnings) == (20, [], ["waiting 1 s for GitHub's rate limit"])
    assert user.calls("/jobs").count(200) == 20

    repo.run(Job())
    hub.before_call = refusing("/jobs", Refusal(429, limit, {"retry-after": "600"}))
    found = user.status()
    assert (found["job_count"], codes(found["missing"])) == (20, ["forge_rate_limited", "runs_not_read"])


def test_a_sync_leaves_part_of_the_hourly_limit_and_the_next_goes_on_with_the_rest(user, hub, repo):
    runs = [repo.run(Job(), at=ago(HOUR + 60 * n)) for n in range(60)]
    hub.allowance = 530
    found = user.status()
    read = found["job_count"]
    assert 0 < read < 60 and 480 < hub.allowance < 500
    assert {job["run"] for job in found["jobs"]} == {run.id for run in runs[:read]}, "the newest come first"
    assert only(found["missing"], "runs_not_read")["message"] == f"the jobs of {60 - read} runs have not been read yet"
    assert "Try again in 30 min" in only(found["missing"], "forge_rate_limited")["message"]
    hub.allowance = 5000
    found = user.status(refresh=False)
    assert (found["job_count"], found["missing"], len(user.calls("/jobs"))) == (60, [], 60 - read)


def test_with_the_limit_spent_what_is_stored_is_shown_and_with_nothing_stored_it_is_an_error(user, hub, repo):
    repo.run(Job())
    hub.with_actions("octo/other")
    user.status()
    hub.allowance = 0
    found = user.status()
    assert (found["job_count"], codes(found["missing"]), user.calls()) == (1, ["forge_rate_limited"], [403])
    with pytest.raises(KeyrunError) as raised:
        user.status("octo/other")
    assert (raised.value.code, raised.value.exit_status, user.calls()) == ("forge_rate_limited", 3, [])


@pytest.mark.parametrize(
    ("permission", "gap", "named"),
    [
        ("administration", "runners_not_listed", "Administration (read)"),
        ("organization_self_hosted_runners", "organization_runners_not_listed", "Self-hosted runners (read)"),
        ("contents", "workflows_not_read", "Contents (read)"),
        ("variables", "variables_not_read", "Variables (read)"),
        ("pull_requests", "pull_requests_not_listed", "Pull requests (read)"),
        ("checks", "annotations_not_read", "Checks (read)"),
        ("logs", "logs_not_read", "Actions (read)"),
    ],
)
def test_a_missing_permission_is_named_and_costs_only_its_own_part(user, repo, permission, gap, named):
    repo.organization, repo.files[".github/workflows/ci.yml"] = True, WORKFLOW
    repo.run(failed(runner="box"))
    repo.forbidden.add(permission)
    for found in (user.status(), user.compare()):
        assert codes(found["missing"]) == [gap] and found["missing"][0]["message"].endswith(named)
    assert [(runner["name"], runner["status"]) for runner in user.status()["runners"]] == [("box", "unknown")]
    assert user.status()["failures"]["code"] == 1
    repo.forbidden.clear()
    assert user.status()["missing"] == []


def test_with_no_right_to_the_runs_nothing_is_shown_as_if_there_were_none(user, hub, repo):
    repo.run(Job())
    user.status()
    repo.forbidden.add("actions")
    with pytest.raises(KeyrunError) as raised:
        user.status()
    assert "Actions (read)" in raised.value.hint
    hub.with_actions("octo/open").run(Job())
    hub.with_actions("octo/archived", archived=True).run(Job())
    hub.with_actions("else/where").run(Job())
    found = user.status(is_all=True)
    assert ([repo["repo"] for repo in found["repos"]], found["job_count"]) == (["octo/open"], 1)
    assert [(gap["code"], gap["repo"]) for gap in found["missing"]] == [("forge_refused", SLUG)]


def test_one_run_that_fails_to_load_or_is_deleted_holds_up_no_other(user, hub, repo):
    broken, deleted, _ = (repo.run(Job()) for _ in range(3))

    def before_call(path):
        if path.endswith(f"{broken.id}/jobs"):
            raise Refusal(502, "Server Error")
        if path.endswith("/jobs"):
            repo.runs.pop(deleted.id, None)

    hub.before_call = before_call
    found = user.status()
    assert (found["job_count"], codes(found["missing"])) == (1, ["forge_unavailable", "runs_not_read"])
    hub.before_call = lambda path: None
    found = user.status(refresh=False)
    assert (found["job_count"], found["missing"]) == (2, [])


def test_odd_names_stay_text_and_a_broken_workflow_is_named_with_its_line(user, repo):
    repo.files |= {".github/workflows/bad.yml": "on: push\njobs:\n  a: [", ".github/workflows/ci.yml": WORKFLOW}
    repo.run(failed("a\0\x1b[31m'; DROP TABLE --\n é %s", runner="never-picked-up"))
    found = user.compare()
    assert only(found["missing"], "bad_workflow")["message"].startswith(".github/workflows/bad.yml:")
    assert (found["places"][0]["place"], codes(found["advice"])) == ("never-picked-up (own)", ["unset_runner_variable"])
    assert user.status()["jobs"][0]["name"] == "a'; DROP TABLE -- é %s"


@pytest.mark.parametrize(("part", "gaps"), [("/pulls", ["pull_requests_not_listed"]), ("/git/trees/", [])])
def test_a_call_that_only_adds_to_a_report_may_keep_failing(user, hub, repo, part, gaps):
    def before_call(path):
        if part in path:
            raise Refusal(502, "Server Error")

    hub.before_call, run = before_call, repo.run(failed(log=pytest_log()))
    assert (codes(user.status()["missing"]), user.verdict(run=run)["jobs"][0]["first_error"]["line"]) == (gaps, 7)
