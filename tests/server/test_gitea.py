"""Pull requests on a real Gitea."""

import pytest

from tests.support.gitea_site import Hosted
from tests.support.repo import wait_until
from tests.support.services import free_port
from tests.support.site import Site


def test_red_cannot_merge_the_fix_reruns_what_changed_and_main_reruns_what_only_the_branch_ran(
    site, gitea_server, tmp_path
):
    hosted = Hosted(site, gitea_server, tmp_path)
    project = hosted.project
    assert (project.added["forge"], hosted.first["check"], hosted.first["tier"]) == ("gitea", "merged", "protected")
    assert hosted.first.ran == {"build", "test-a", "test-b", "test-c"}

    red = project.push("work", {"a.txt": "good\nbetter\n", "b.txt": "bad\n"})
    project.verdict(red)
    number = hosted.open("work")
    assert "test-b failed" in hosted.status(red, "keyrun/pr", "failure")["description"]
    hosted.status(red, "keyrun/verdict", "failure")
    refusal = hosted.try_merge(number)
    assert (refusal.status_code, "status checks" in refusal.text) == (405, True)
    project.verdict(red, pull_request=number)
    (failure,) = project.json("failures", "--pull-request", number)["failures"]
    assert (failure["task"], failure["verdict"]) == ("test-b", "code")
    assert failure["repro"]["command"] == f"keyrun repro test-b --repo {project.name} --pull-request {number}"

    green = project.push("work", {"b.txt": "good now\n"})
    fixed = project.verdict(green, pull_request=number)
    assert (fixed["status"], fixed["tier"], fixed["lane"], fixed.ran) == ("PASSED", "shared", "people", {"test-b"})
    assert fixed.reasons("test-b") == [("input", "b.txt")]
    assert len(project.runs(green)) == 1, "a branch with a pull request has no run of its own"
    linked = hosted.status(green, "keyrun/verdict", "success")["target_url"]
    assert linked in [f"{server.url}/runs/{fixed['run']}" for server in site.servers]

    on_main = project.verdict(hosted.merge(number), ref="refs/heads/main")
    assert (on_main["status"], on_main["tier"], on_main["lane"]) == ("PASSED", "protected", "main")
    assert on_main.ran == {"build", "test-a", "test-b"}
    assert ("trust", "test-b") in on_main.reasons("test-b")
    hosted.status(on_main["commit"], "keyrun/merged (push)", "success")
    listed = project.json("runs", "list", "--repo", project.name, "--pull-request", number)["runs"]
    assert [(run["check"], run["commit"], run["status"]) for run in listed] == [
        ("pr", green, "PASSED"),
        ("pr", red, "FAILED"),
    ]


def test_a_forks_result_is_read_by_no_other_pull_request_and_not_by_main(site, gitea_server, tmp_path):
    hosted, edit = Hosted(site, gitea_server, tmp_path), {"b.txt": "good, from afar\n"}
    project = hosted.project
    commit, number = hosted.open_from_fork("bob", edit)
    if not site.is_scaled:
        waiting = wait_until(lambda: project.reaches(commit, "QUEUED", "RUNNING", "PASSED")["active"])
        assert "a worker of the untrusted tier" in waiting[0]["detail"], (
            "without an image, the own worker takes no fork"
        )
    site.worker_for("untrusted")
    forked = project.verdict(commit)
    assert (forked["status"], forked["tier"], forked.ran) == ("PASSED", "untrusted", {"test-b"})
    key = forked.task("test-b")["key"]
    assert project.api("POST", "/plan", body={"repo": project.name, "pull_request": number})["counts"]["hit"] == 4
    assert project.api("POST", "/results/lookup", body={"digests": [key]})["results"] == []

    other_fork = project.verdict(hosted.open_from_fork("carol", edit)[0])
    by_member = project.push("same", edit, start="main")
    members = project.verdict(by_member)
    on_main = project.verdict(project.push("main", edit, "The same", start="main"), ref="refs/heads/main")
    for run in (other_fork, members, on_main):
        assert (run.task("test-b")["key"], run.ran) == (key, {"test-b"})
    assert len({run.task("test-b")["execution"] for run in (forked, other_fork, members, on_main)}) == 4


def test_an_agent_cannot_turn_itself_green(single, gitea_server, tmp_path):
    hosted = Hosted(single, gitea_server, tmp_path)
    project = hosted.project
    lax = {".keyrun/ci.star": 'task(name = "ok", run = "true")\ncheck("pr", tasks = tasks())\n', "b.txt": "bad\n"}
    commit = project.push("agent/cheat", lax)
    number = hosted.open("agent/cheat")
    run = project.reaches(commit, "HELD", pull_request=number)
    assert (run["definitions_changed"], run["held"]["reason"], run["lane"], run["tasks"]) == (
        True,
        "approval",
        "agents",
        [],
    )
    hosted.status(commit, "keyrun/verdict", "pending", "it changes .keyrun/ci.star")

    # Against a branch that has the lax definitions already, the same commit passes, under other names.
    project.git("push", "-q", "origin", "HEAD:refs/heads/lax")
    second = project.push("agent/cheat", {"more": "x"})
    hosted.open("agent/cheat", base="lax")
    hosted.status(second, "keyrun/verdict (unprotected)", "success")
    hosted.status(second, "keyrun/verdict", "pending", "Held for approval")
    assert hosted.try_merge(number).status_code == 405

    for role in ("agent", "member"):
        project.api("POST", "/approve", token=single.token(role), pull_request=number, status=403)
    assert "moved on" in single.api("POST", "/approve", run=run["run"], status=409)["error"]["message"]
    project.keyrun("runs", "approve", "--pull-request", number)
    hosted.status(second, "keyrun/verdict", "success")
    assert "run.approve" in [entry["action"] for entry in single.api("GET", "/audit-log")["entries"]]


def test_a_pull_request_is_tested_merged_onto_its_target_and_by_the_targets_checks(single, gitea_server, tmp_path):
    hosted = Hosted(single, gitea_server, tmp_path)
    project, start = hosted.project, hosted.project.head
    project.verdict(project.push("main", {"c.txt": "bad\n"}))
    renamed = (
        (project.path / ".keyrun/ci.star")
        .read_text()
        .replace('check("pr", tasks = tests()', 'check("mine", tasks = ["build"]')
    )
    behind = project.push("behind", {".keyrun/ci.star": renamed}, start=start)
    number = hosted.open("behind")
    required = project.verdict(behind, pull_request=number, check="pr")
    assert required["tested_commit"] != behind
    assert (required["status"], required.task("test-c")["verdict"]) == ("FAILED", "pre_existing")
    hosted.status(behind, "keyrun/mine", "success")
    hosted.status(behind, "keyrun/verdict", "failure", "fails alike at the base")

    clash = project.push("clash", {"c.txt": "good still\n"}, start=start)
    number = hosted.open("clash")
    assert project.verdict(clash, pull_request=number)["error"]["code"] == "merge_conflict"
    hosted.status(clash, "keyrun/verdict", "failure", "c.txt")
    assert "conflicts" in project.keyrun("failures", "--pull-request", number).text


@pytest.fixture
def unreachable_hook(tmp_path):
    with Site(tmp_path / "site", public_url=f"http://127.0.0.1:{free_port()}", poll_forge="300ms") as site:
        yield site


def test_with_no_webhook_polling_finds_pull_requests_and_their_closing(unreachable_hook, gitea_server, tmp_path):
    hosted = Hosted(unreachable_hook, gitea_server, tmp_path)
    project = hosted.project
    commit, number = hosted.open_from_fork("bob", {"b.txt": "good too\n"})
    hosted.status(commit, "keyrun/pr", "pending")
    gitea_server.api("PATCH", f"{hosted.path}/pulls/{number}", state="closed")
    assert project.verdict(commit)["status"] == "CANCELED"
    hosted.status(commit, "keyrun/verdict", "error")
    assert not [line for line in unreachable_hook.servers[0].lines if "hooks" in line.get("path", "")]


def test_where_the_target_has_no_check_a_pull_request_cannot_bring_a_laxer_one(single, gitea_server, tmp_path):
    starlark = 'task(name = "t", run = "grep good b.txt", inputs = ["b.txt"])\ntask(name = "ok", run = "true")\n'
    hosted = Hosted(single, gitea_server, tmp_path, starlark)
    none_before_merging = starlark + 'check("merged", tasks = tasks(), post_merge = True)'
    commit, _ = hosted.open_from_fork("bob", {".keyrun/ci.star": none_before_merging, "b.txt": "bad"})
    hosted.status(commit, "keyrun/verdict", "pending", "Held for approval")
    lax = {".keyrun/ci.star": starlark + 'check("all", tasks = ["ok"])', "b.txt": "bad"}
    commit = hosted.project.push("person", lax, start="main")
    hosted.open("person")
    hosted.status(commit, "keyrun/verdict", "failure", "t failed")
