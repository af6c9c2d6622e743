"""Clusters, the agent loop and re-checks, on the GitHub stand-in."""

import anyio
import pytest

from tests.support.browser import person, text_of
from tests.support.cases import CASES
from tests.support.github_site import OnGitHub
from tests.support.listening import listener
from tests.support.mcp import called, served
from tests.support.repo import wait_until
from tests.support.site import Site

SUITE = """
    task(name = "suite", kind = "test", run = "bash run.sh", inputs = ["run.sh", "cases"], reports = ["report.xml"])
    task(name = "other", kind = "test", run = "! grep -r bad other", inputs = ["other"])
    check("pr", tasks = tests(), required_on = ["main"])
    check("merged", tasks = tasks(), post_merge = True)
"""
FILES = {"run.sh": CASES, "cases/one": "good", "cases/two": "good", "other/a": "good"}
BOT = {"author": "helper[bot]", "bot": True}


def on_main(hosted, files):
    hosted.announce_push("main", commit := hosted.project.push("main", files, start="origin/main"))
    return commit


def is_idle(site, project):
    """Nothing about this repository's pull requests is still to be looked at."""
    query = """SELECT 1 FROM wakes
               WHERE kind IN ('branches', 'pull', 'change', 'run', 'judged', 'notice', 'verify', 'recheck')"""
    with site.records() as db:
        wait_until(lambda: not db.value(query), 0.1)
    return True


@pytest.mark.slow_servers
def test_37_pull_requests_that_meet_one_broken_test_make_one_cluster_and_one_notice(single, hub, tmp_path):
    hosted = OnGitHub(single, hub, tmp_path, SUITE, FILES, reverts="off")
    project, pulls = hosted.project, hub.repositories[hosted.slug].pulls
    project.until_verified(project.head)
    _, breaking = hosted.open("breaking", {"cases/one": "bad value"}, author="bob", announce=False)
    hosted.announce_push("main", bad := hub.squash(hosted.slug, breaking))
    opened = [
        hosted.open(f"work-{n}", {f"notes/{n}": "x"}, **BOT if n % 2 else {"author": f"user{n}"}) for n in range(37)
    ]

    def whole():
        found = project.api("GET", "/clusters")["clusters"]
        return sum(each["pull_request_count"] for each in found) == 37 and found[0]["since"] and found

    (cluster,) = wait_until(whole, 0.3, 240)
    assert (cluster["verdict"], cluster["since"], cluster["culprit_pull_request"]) == ("pre_existing", bad, breaking)
    assert cluster["error"] == "bad value after <duration> at <address>" and cluster["test"].endswith("one")
    assert is_idle(single, project)
    (notice,) = project.notices()
    assert (notice["event"], notice["recipient"], notice["pull_request"]) == ("culprit", "bob", breaking)
    assert {number: len(pull.comments) for number, pull in pulls.items() if pull.comments} == {breaking: 1}
    hosted.status(opened[0][0], "keyrun/verdict", "failure", "not this change's fault")

    # One that breaks another test besides is told of that.
    _, own = hosted.open("own", {"cases/two": "bad too"}, author="carol")
    assert "@carol " in wait_until(lambda: pulls[own].comments, 0.1)[0]

    async def asked():
        async with served(single, single.token("agent")) as client:
            return await called(client, "ci_failures", repo=project.name, pull_request=own)

    met = [(each["verdict"], each["pull_request_count"], each["since"]) for each in anyio.run(asked)["clusters"]]
    assert met == [("code", 1, None), ("pre_existing", 38, bad)]
    assert (
        f"38 pull requests  {cluster['test']}  pre-existing since {bad[:12]}, by bob" in project.keyrun("clusters").text
    )
    with person(single, "viewer") as viewer:
        assert f"Pre-existing since {bad[:12]} , by bob" in text_of(viewer.get("/clusters"))
    hub.close_pull(hosted.slug, own)
    hosted.announce_pull(own, "closed")
    wait_until(whole, 0.1)


@pytest.fixture
def alone(tmp_path):
    """With a second worker about, one that has failed a task would wait long for the other to take it."""
    with Site(tmp_path / "site") as site:
        yield site


def test_an_agent_is_woken_three_times_for_its_own_failures_and_then_a_person_is_asked(alone, hub, tmp_path):
    starlark = (
        SUITE
        + '    task("shaky", kind = "test", run = "exit $(cat code)", inputs = ["code"], machine_exit_codes = [75])'
    )
    hosted = OnGitHub(alone, hub, tmp_path, starlark, FILES | {"code": "0"}, verified=False, rechecks=False)
    project, pulls = hosted.project, hub.repositories[hosted.slug].pulls

    def push(files):
        commit = project.push("agent/work", files, start="agent/work")
        hosted.announce_pull(number, "synchronize")
        assert project.verdict(commit, pull_request=number) and is_idle(alone, project)
        return commit

    with listener(project, "helper", agents=["Helper[bot]"]) as agent, listener(project) as team:
        agent.refusals = 2
        first, number = hosted.open("agent/work", {"cases/one": "bad 1"}, **BOT)
        (woken,) = wait_until(lambda: agent)
        assert (woken["event"], woken["commit"], woken["round"], woken["pull_request"]) == (
            "check_failed",
            first,
            1,
            number,
        )
        assert woken["result"]["failures"] == project.api("GET", "/failures", pull_request=number)["failures"]
        assert project.notices()[0]["sendings"] == [{"listener": "helper", "state": "sent", "tries": 3, "error": None}]

        project.api("POST", "/rerun", pull_request=number)
        assert project.verdict(first, pull_request=number) and is_idle(alone, project)
        push({"cases/one": "good", "code": "75"})
        project.verdict(on_main(hosted, {"other/a": "bad"}))
        push({"code": "0"})
        assert len(agent) == 1, "neither a rerun, nor the machine, nor the target's failure is a round"

        for attempt in range(2, 6):
            push({"cases/one": f"bad {attempt}"})
        assert [each["round"] for each in agent] == [1, 2, 3]
        assert [each["event"] for each in team] == ["needs_person"] and "needs a person" in pulls[number].comments[0]

        project.verdict(on_main(hosted, {"other/a": "good"}))
        push({"cases/one": "good"})
        project.keyrun("notify", "add", "helper", "--agent", "helper[bot]", "--mention", "@helper mend this:")
        push({"cases/one": "bad `@all`"})
    assert len(agent) == 3 and len(pulls[number].comments) == 2
    assert "@helper mend this: A check" in pulls[number].comments[1] and "round 1 of 3" in pulls[number].comments[1]
    assert "a-secret-path" not in (listed := project.keyrun("notify", "list").text) and "comment sent" in listed


def test_ci_status_waits_for_the_verdict_of_the_commit_that_was_pushed(single, hub, tmp_path):
    hosted = OnGitHub(single, hub, tmp_path, SUITE, FILES)
    project = hosted.project
    first, number = hosted.open("work", {"notes": "1"})
    project.verdict(first, pull_request=number)
    second = project.push("work", {"other/a": "bad"})

    async def main():
        about = {"repo": project.name, "pull_request": number, "commit": second}
        async with served(single, single.token("agent")) as client:
            assert await called(client, "ci_status", is_error=True, **about) == "no_runs"
            hosted.announce_pull(number, "synchronize")
            return await called(client, "ci_status", wait_s=60, **about)

    assert (anyio.run(main)["status"], project.runs()[0]["commit"]) == ("FAILED", second)


def test_a_failure_that_only_pull_requests_meet_is_traced_and_not_reverted(single, hub, tmp_path):
    hosted = OnGitHub(single, hub, tmp_path, SUITE.replace("tasks = tasks()", 'tasks = ["other"]'), FILES)
    project = hosted.project
    bad = on_main(hosted, {"cases/one": "bad"})
    project.until_verified(on_main(hosted, {"cases/two": "good still"}))
    with listener(project) as team:
        for name in "ab":
            hosted.open(name, {name: "x"})
        (told,) = wait_until(lambda: team, 0.1)
    assert (told["event"], told["commit"], told["not_reverted"]) == (
        "culprit",
        bad,
        "what it broke is in no post_merge check",
    )
    wait_until(
        lambda: (
            [(c["since"], c["pull_request_count"]) for c in project.api("GET", "/clusters")["clusters"]] == [(bad, 2)]
        ),
        0.1,
    )


def test_when_the_target_moves_only_pull_requests_that_overlap_get_a_new_run(scaled, hub, tmp_path):
    starlark = SUITE + '    task(name = "pair", kind = "test", run = "! [ -e pair/a -a -e pair/b ]", inputs = ["pair"])'
    hosted = OnGitHub(scaled, hub, tmp_path, starlark, FILES | {"pair/c": ""}, reverts="off")
    project = hosted.project
    apart, overlapping = (
        hosted.open(name, {path: "good"}) for name, path in (("apart", "other/b"), ("over", "pair/a"))
    )
    fork = hosted.open("fork", {"cases/three": "good", ".keyrun/more.star": ""}, fork=True)
    project.reaches(fork[0], "HELD")

    def statuses():
        assert is_idle(scaled, project)
        for commit, number in (apart, overlapping):
            project.verdict(commit, pull_request=number)
        assert is_idle(scaled, project)
        return [
            [run["status"][0] for run in reversed(project.runs(pull_request=n))] for _, n in (apart, overlapping, fork)
        ]

    project.until_verified(on_main(hosted, {"cases/two": "good still"}))
    assert statuses() == [["P"], ["P"], ["H"]]

    project.until_verified(on_main(hosted, {"pair/b": ""}))
    assert statuses() == [["P"], ["P", "F"], ["H"]]
    assert project.verdict(overlapping[0], pull_request=overlapping[1]).ran == {"pair"}
    hosted.status(overlapping[0], "keyrun/verdict", "failure", "pair failed")

    project.git("rm", "-q", "pair/b")
    project.until_verified(on_main(hosted, {}))
    assert statuses() == [["P"], ["P", "F", "P"], ["H"]]

    project.api("PATCH", "/repos", body={"rechecks": False})
    project.until_verified(on_main(hosted, {"pair/b": ""}))
    assert statuses() == [["P"], ["P", "F", "P"], ["H"]]
    assert [each["event"] for each in project.notices(recipient="alice")] == ["check_failed"]


def test_definitions_that_are_broken_on_the_target_wake_nobody(scaled, hub, tmp_path):
    hosted = OnGitHub(scaled, hub, tmp_path, SUITE, FILES)
    project = hosted.project
    project.push("base", {".keyrun/more.star": "task("})
    for branch, files, target in (("innocent", {"a": "1"}, "base"), ("own", {"run.sh": "false"}, "main")):
        commit, number = hosted.open(branch, files, target=target, **BOT)
        assert project.verdict(commit, pull_request=number)["status"] == "FAILED"
    conflicting = hosted.open("other", {".keyrun/more.star": "# mine\n"}, target="base")
    assert project.verdict(conflicting[0], pull_request=conflicting[1])["error"]["code"] == "merge_conflict"
    assert is_idle(scaled, project)
    assert sorted(each["pull_request"] for each in project.notices()) == [number, conflicting[1]]
    assert [each["pull_requests"] for each in project.api("GET", "/clusters")["clusters"]] == [[number]]
