"""`migrate shadow` and the migration's pull requests, on the GitHub stand-in."""

import time

from tests.support.browser import person, text_of
from tests.support.github_actions import Actions, Job, failed
from tests.support.github_site import BAD, DEFINITIONS, GOOD, OnGitHub
from tests.support.insights import login, pytest_log
from tests.support.repo import Repo, clean_env

LOST = "The self-hosted runner lost communication with the server."
WORKFLOW = (
    "on: [push, pull_request]\r\njobs:\r\n  test:\r\n    runs-on: ubuntu-latest\r\n    steps: [run: bash t.sh]\r\n"
)


def test_planted_disagreements_are_found_and_it_is_not_ready_until_each_is_explained(site, hub, tmp_path):
    hosted = OnGitHub(site, hub, tmp_path)
    project, actions = hosted.project, Actions()
    hub.repositories[hosted.slug].actions = actions

    def shadow(*args):
        return project.json("migrate", "shadow", "--repo", project.name, *args)

    def change(name, files, *jobs):
        commit, number = hosted.open(name, files)
        run = actions.run(*jobs, at=int(time.time()) - 100, pull=number, branch=name, commit=commit)
        project.verdict(commit, pull_request=number)
        return commit, run

    project.verdict()
    assert project.error("migrate", "shadow", "--repo", project.name)["code"] == "no_shadow"
    started = shadow("--start", "--ignore", "scan*")
    assert (started["days_needed"], started["commits_needed"], started["ready"]) == (14, 500, False)

    on_windows = failed("test (windows)", pytest_log(), labels=("windows-latest",))
    change("both-pass", {"a": "1"}, Job(), on_windows, failed("scanner", pytest_log()))
    red, _ = change("both-fail", BAD, failed(log=pytest_log()))
    missed, _ = change("missed", {"a": "2"}, failed(log=pytest_log(), seconds=30), Job(seconds=40))
    alarm, _ = change("false-alarm", {"t.sh": "false\n"}, Job())
    lost, _ = change("lost", {"a": "3"}, Job("test", "failure", (LOST,), runner="box-1", steps=()))
    flaked, run = change("flaked", {"a": "4"}, failed(log=pytest_log(), seconds=10))
    run.attempt_with(Job(seconds=10), at=run.updated + 1)
    change("unfinished", {"a": "5"}, Job(), Job("slow", None))

    found = shadow("--refresh", "--commits", 5)
    told = {
        each["commit"]: (each["actions"]["verdict"], each["keyrun"]["verdict"], each["explained_by"])
        for each in found["differences"]
    }
    assert told == {
        missed: ("code", "passed", None),
        alarm: ("passed", "code", None),
        lost: ("machine", "passed", "machine"),
        flaked: ("flaky", "passed", "flaky"),
    }
    assert (found["commits"], found["not_compared"], found["unexplained"], found["switch"]) == (5, 1, 2, None)
    assert (found["actions"]["usd"], found["actions"]["p50_s"]) == (0.042, 65) and 0 < found["keyrun"]["usd"] < 0.001
    hosted.status(red, "keyrun/verdict (shadow)", "success", "Does not block. pr: test failed")
    assert "keyrun/verdict" not in hub.statuses(hosted.slug, red) and not project.notices()

    project.api("POST", "/shadow/notes", token=site.token("agent"), status=403, body={"commit": missed, "note": "fine"})
    assert (
        project.error("migrate", "shadow", "--repo", project.name, "--explain", red, "--note", "x")["code"]
        == "unknown_revision"
    )
    assert shadow("--explain", missed[:8], "--note", "A step <b>was</b> left out", "--days", 0)["waiting_for"] == [
        "an explanation of 1 difference"
    ]
    with person(site, "member") as member:
        page = member.get(f"/shadow?repo={project.name}")
        assert "Not ready." in text_of(page) and "A step &lt;b&gt;was" in page.text
        member.send_form("/explain-difference", {"repo": project.name}, commit=alarm, note="It lacked an input")
        assert "Ready to switch." in text_of(member.get(f"/shadow?repo={project.name}"))
    switch = shadow()["switch"]
    assert (switch["require"], switch["keep_requiring"]) == (["keyrun/verdict"], ["scanner", "test (windows)"])
    assert (
        switch["stop_requiring"] == ["test"]
        and "The way back:" in project.keyrun("migrate", "shadow", "--repo", project.name).text
    )
    assert shadow("--days", 1, "--commits", 6)["waiting_for"] == ["1 more commit", "commits over 1 day"]

    assert not shadow("--stop")["is_running"]
    hosted.status(red, "keyrun/verdict", "failure")
    assert shadow("--start")["commits"] == 0


def test_a_repository_that_was_added_for_pools_alone_starts_to_run_tasks(single, hub, tmp_path):
    project = single.project(tmp_path, DEFINITIONS, GOOD)
    project.watch(f"{hub.url}/octo/app.git", hub.new_repository("octo/app"), token=hub.token, pools_only=True)
    assert not project.runs()
    project.keyrun("migrate", "shadow", "--start")
    assert project.verdict()["status"] == "PASSED" and project.verified["state"] == "off"


def test_a_pull_request_has_only_the_change_and_is_opened_once(hub, tmp_path):
    repo = Repo.create(tmp_path / "repo", clean_env(tmp_path) | login(hub))
    repo.write({".github/workflows/ci.yml": WORKFLOW, "t.sh": "true\n"}).commit()
    path, address = hub.new_repository("octo/app"), f"{hub.url}/octo/app.git"
    repo.git("remote", "add", "origin", address)
    repo.git("config", f"url.{path}.insteadOf", address)
    repo.git("push", "-q", "origin", "main")
    head = repo.write({"not-pushed": "x"}).commit()
    repo.write({"not-committed": "x"})

    for step, changed in (("runners", ".github/workflows/ci.yml"), ("draft", ".keyrun/imported.star")):
        pull = repo.json("migrate", step, "--pull-request")["pull_request"]
        assert repo.json("migrate", step, "--pull-request")["pull_request"] == pull
        repo.git("fetch", "-q")
        assert repo.git("diff", "--name-only", "origin/main", f"origin/{pull['branch']}") == changed
    assert len(hub.repositories["octo/app"].pulls) == 2
    assert (repo.git("rev-parse", "HEAD"), repo.git("status", "--porcelain")) == (head, "?? not-committed")


def test_a_server_stamps_a_task_from_the_remotes_tags(single, tmp_path):
    project = single.project(tmp_path, 'task("v", run = "echo built $V", env = {"V": stamp()})')
    project.watch().verdict()
    commit = project.commit()
    project.git("tag", "v1.2.3")
    project.git("push", "-q", "--atomic", "origin", "main", "v1.2.3")
    run = project.verdict(commit)
    assert project.api("GET", "/log", run=run["run"], task="v")["text"] == "built v1.2.3\n"
