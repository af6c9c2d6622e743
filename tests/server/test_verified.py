"""The verified branch, culprits and their reverts."""

import threading
from contextlib import contextmanager

import pytest

from tests.support.cases import CASES
from tests.support.gitea_site import Hosted
from tests.support.github_site import OnGitHub, install_app
from tests.support.hand_worker import HandWorker
from tests.support.listening import listener
from tests.support.repo import wait_until
from tests.support.site import held

SUITE = """
    task(name = "suite", kind = "test", run = "! grep -r bad parts", inputs = ["parts"])
    task(name = "docs", run = "cat docs.txt", inputs = ["docs.txt"])
    check("pr", tasks = ["docs"], required_on = ["main"])
    check("merged", tasks = affected(tasks()), post_merge = True)
"""
FILES = {"parts/first": "good\n", "docs.txt": "1"}


def gated(folder):
    """A task that ends as the test says."""
    return f"{held(folder)}; grep -q pass gate-*"


@contextmanager
def answering(project, answers):
    """Gives the tasks at the gate these answers in turn, and then `pass`."""
    given, stopping = [], threading.Event()

    def answer():
        while gate := project.gate(until=stopping):
            given.append(answers.pop(0) if answers else "pass")
            gate.write_text(given[-1])

    (thread := threading.Thread(target=answer)).start()
    try:
        yield given
    finally:
        stopping.set()
        thread.join()


def at_remote(project, branch="main@verified"):
    return project.git("ls-remote", "origin", f"refs/heads/{branch}").partition("\t")[0]


def culprit_is(state, count=1):
    return lambda branch: len(branch["culprits"]) == count and branch["culprits"][0]["state"] == state


@pytest.mark.slow_servers
def test_of_ten_merges_exactly_the_bad_one_is_reverted_and_only_its_author_is_told(single, gitea_server, tmp_path):
    wobbly = f'task(name = "wobbly", kind = "test", run = "if grep -q 2 w; then {gated(tmp_path)}; fi", inputs = ["w"])'
    hosted = Hosted(single, gitea_server, tmp_path, f"{SUITE}    {wobbly}", FILES | {"w": "1"}, reverts="automatic")
    project = hosted.project
    for user in ("bob", "carol"):
        gitea_server.user(user)
        gitea_server.api("PUT", f"{hosted.path}/collaborators/{user}", permission="write")
    changes = [{f"parts/{number}": "good\n"} for number in range(10)]
    changes[2], changes[5] = {"w": "2"}, {"parts/5": "bad\n"}
    heads = [project.push(f"work-{number}", files, start="origin/main") for number, files in enumerate(changes)]
    numbers = [hosted.open(f"work-{number}", user="bob" if number == 5 else "carol") for number in range(10)]
    for head in heads:
        hosted.status(head, "keyrun/verdict", "success")

    with listener(project) as team, answering(project, ["fail"]) as given:
        merges = [hosted.merge(number) for number in numbers]
        project.until_verified(culprit_is("reverted"), 120)
        project.git("fetch", "-q", "origin")
        branch = project.until_verified(head := project.git("rev-parse", "origin/main"))
    assert given[:2] == ["fail", "pass"] and at_remote(project) == head
    assert project.git("diff", "--name-status", merges[-1], head) == "D\tparts/5"

    # Gitea's own word on each push to that branch.
    with single.records() as db:
        query = "SELECT commit_id FROM pushes WHERE repository = ? AND ref = 'refs/heads/main@verified' ORDER BY at"
        wait_until(lambda: head in db.column(query, project.name), 0.1)
        moves = db.column(query, project.name)
    history = project.git("rev-list", "--first-parent", "--reverse", head).split()
    assert sorted(moves, key=history.index) == moves and not set(moves) & set(merges[5:])

    (culprit,) = branch["culprits"]
    assert (culprit["commit"], culprit["author"], culprit["pull_request"]["number"]) == (merges[5], "bob", numbers[5])
    assert {each["task"] for each in branch["breakages"] if each["culprit"]} == {"suite"}
    revert, again = hosted.pulls()[10:]
    assert (revert["title"], revert["merged"], again["title"], again["state"]) == (
        'Revert "work-5"',
        True,
        "Reland: work-5",
        "open",
    )
    assert "parts/5:bad" in again["body"] and "failed 2 times" in again["body"]
    checked = {(run["check"], run["status"], run["lane"]) for run in project.runs(pull_request=revert["number"])}
    assert checked == {("pr", "PASSED", "main"), ("mended", "PASSED", "main")}
    hosted.status(again["head"]["sha"], "keyrun/verdict", "failure", "mended: suite failed")
    wait_until(lambda: len(hosted.comments()) == 2, 0.1)
    assert [number for number, _ in hosted.comments()] == [numbers[5], again["number"]]
    assert all("@bob " in body for _, body in hosted.comments()) and f"#{revert['number']}" in hosted.comments()[0][1]
    assert {each["recipient"] for each in project.notices()} == {"bob"} and not team


def test_merges_are_verified_in_batches_and_a_red_one_is_never_skipped_past(site, tmp_path):
    slow = f'task(name = "slow", run = "if grep -q 2 s; then {held(tmp_path)}; fi", inputs = ["s"])'
    project = site.project(tmp_path, f"{SUITE}    {slow}", FILES | {"s": "1"}).watch(batches=1)
    project.until_verified(project.head)
    first, gate = project.push("main", {"s": "2"}), project.gate()
    batch = []
    for files in ({"parts/a": "good\n"}, {"parts/b": "bad\n"}, {"parts/c": "good\n"}, {"docs.txt": "2"}):
        batch.append(project.push("main", files))
        project.until_verified(lambda branch: branch["head"] == batch[-1] and "its batch" in branch["why"])
    bad, last = batch[1], batch[-1]
    assert project.api("GET", "/status")["commit"] == first
    gate.write_text("go")

    branch = project.until_verified(culprit_is("proposed"))
    assert [run["commit"] for run in project.runs(check="merged")][:2] == [last, first]
    assert (branch["state"], branch["verified"], at_remote(project)) == ("red", first, first)
    (culprit,), (search,) = branch["culprits"], project.runs(check="culprit")
    assert (culprit["commit"], search["tier"], search["lane"]) == (bad, "protected", "main")
    project.api("POST", "/rerun", status=409, run=search["run"])
    assert project.verdict(project.push("main", {"docs.txt": "only docs"}))["status"] == "FAILED"
    assert f"culprits  {bad[:12]}" in project.keyrun("verified", "show").text

    project.git("pull", "-q", "--no-rebase", "--no-edit", "origin", culprit["revert_branch"])
    project.git("push", "-q", "origin", "main")
    project.until_verified(project.head)
    assert len(project.until_verified(culprit_is("reverted"))["breakages"]) == 1 and at_remote(project) == project.head


def test_a_rewritten_branch_and_a_move_by_somebody_else_stop_it_until_an_admin_resumes(single, tmp_path):
    project = single.project(tmp_path, SUITE, FILES).watch()
    first = project.head
    with listener(project) as team:
        project.until_verified(second := project.push("main", {"docs.txt": "2"}))
        project.git("push", "-q", "origin", ":main@verified")
        wait_until(lambda: at_remote(project) == second, 0.1)

        rewritten = project.push("main", {"docs.txt": "3"}, start=first)
        assert project.verdict(rewritten)["status"] == "PASSED"
        assert "main was rewritten" in project.until_verified(lambda branch: branch["state"] == "stopped")["why"]
        assert wait_until(lambda: team)[0]["event"] == "verified_stopped" and at_remote(project) == second
        project.api("POST", "/verified/resume", token=single.token("member"), status=403)
        project.keyrun("verified", "resume")
        project.until_verified(rewritten)
        assert project.error("verified", "resume")["code"] == "conflict"

        foreign = project.push("main@verified", {"parts/x": "bad\n"})
        assert "keyrun did not put it" in project.until_verified(lambda branch: branch["state"] == "stopped")["why"]
        project.verdict(project.push("main", {"docs.txt": "4"}, start=rewritten))
        wait_until(lambda: len(team) == 2)
    assert at_remote(project) == foreign


def test_a_flake_at_the_head_is_run_again_and_nobody_is_blamed(single, tmp_path):
    starlark = f'task(name = "wobbly", kind = "test", run = "{gated(tmp_path)}", inputs = ["w"])'
    project = single.project(tmp_path, starlark, {"w": "1"}).watch(reverts="automatic")
    # It fails its verification and most of its search, and then passes once.
    with answering(project, ["pass", "fail", "fail", "fail"]) as given:
        project.until_verified(project.head)
        branch = project.until_verified(project.push("main", {"w": "2"}))
    assert given[:5] == ["pass", "fail", "fail", "fail", "pass"]
    assert ([each["state"] for each in branch["breakages"]], branch["culprits"], project.notices()) == (
        ["flaky"],
        [],
        [],
    )
    assert [run["status"] for run in project.runs(project.head)] == ["PASSED", "FAILED"]


def test_a_machine_failure_is_tried_three_times_and_then_the_team_is_told(bare, tmp_path):
    project = bare.project(tmp_path, 'task(name = "one", run = "true", inputs = ["a"])', {"a": "1"}).watch()
    worker = HandWorker(bare, "protected", project.name)
    worker.finish(worker.claim())
    project.until_verified(first := project.head)
    with listener(project) as team:
        project.push("main", {"a": "2"})
        for _ in range(3):
            worker.post(f"/leases/{worker.claim()['lease']}/failure", why="no disk", is_passing=False, lacks_blob=False)
        assert "has been tried 3 times" in wait_until(lambda: team)[0]["why"]
    assert (project.verified["verified"], project.verified["breakages"], len(project.runs(project.head))) == (
        first,
        [],
        3,
    )


def test_a_revoked_result_verifies_nothing(bare, tmp_path):
    project = bare.project(tmp_path, 'task(name = "one", run = "true", inputs = ["a"])', {"a": "1"}).watch(
        verified=False
    )
    worker = HandWorker(bare, "protected", project.name)
    worker.finish(worker.claim())
    assert (project.verdict()["status"], project.verified["state"]) == ("PASSED", "off")
    bare.api("DELETE", f"/tokens/{worker.token_id}")
    assert project.json("repo", "set", project.name, "--verified")["automation"]["verified"]
    wait_until(lambda: len(project.runs()) == 2)
    assert "has been revoked" in project.verified["why"] and not at_remote(project)
    (other := HandWorker(bare, "protected", project.name)).finish(other.claim())
    project.until_verified(project.head)


def test_an_open_task_is_not_run_to_find_a_culprit(single, tmp_path):
    starlark = """
        task(name = "deploy", run = "grep good a", inputs = ["a"], level = "open")
        check("merged", tasks = ["deploy"], post_merge = True)
    """
    project = single.project(tmp_path, starlark, {"a": "good"}).watch()
    project.until_verified(project.head)
    project.push("main", {"a": "bad"})
    (notice,), (breakage,) = wait_until(project.notices, 0.1), project.verified["breakages"]
    assert (notice["event"], breakage["state"]) == ("branch_red", "unexplained") and "is open" in breakage["why"]
    with single.records() as db:
        assert db.value("SELECT count(*) FROM executions WHERE repository = ?", project.name) == 2


def test_no_revert_is_reverted_and_none_is_made_past_the_cap_or_with_reverts_off(single, tmp_path):
    project = single.project(tmp_path, SUITE, FILES).watch(reverts_per_day=1)
    project.until_verified(project.head)
    cases = [
        ('Revert "Mend it"', "propose", "kept", "it is a revert itself"),
        ("Change", "off", "kept", "reverts are off"),
        ("Change", "propose", "proposed", ""),
        ("Change", "propose", "kept", "has had its 1 revert"),
    ]
    for count, (message, reverts, state, why) in enumerate(cases, 1):
        project.api("PATCH", "/repos", body={"reverts": reverts})
        bad = project.push("main", {"parts/first": f"bad {count}\n"}, message)
        culprit = project.until_verified(culprit_is(state, count))["culprits"][0]
        assert culprit["commit"] == bad and why in culprit["why"]
        project.until_verified(project.push("main", {"parts/first": "good\n"}))
    assert project.git("ls-remote", "origin", "keyrun/*").count("keyrun/revert-") == 1
    assert project.verified["culprits"][1]["state"] == "withdrawn" and len(project.notices(event="culprit")) == 4
    assert len(project.notices(event="branch_red")) == 2, "the team hears where keyrun was to revert, and may not"


@pytest.mark.parametrize("with_app", [True, False])
def test_on_github_a_revert_is_proposed_and_is_merged_by_a_person_or_withdrawn(single, hub, tmp_path, with_app):
    hub.is_read_only = True
    hosted = OnGitHub(single, hub, tmp_path, SUITE, FILES, app_secret=install_app(single, hub) if with_app else None)
    project, pulls = hosted.project, hub.repositories[hosted.slug].pulls
    project.until_verified(lambda branch: "must be allowed to push" in branch["why"])
    hub.is_read_only = False
    project.until_verified(project.head)

    _, number = hosted.open("agent/work", {"parts/new": "bad\n"}, author="helper[bot]", bot=True)
    hosted.announce_push("main", bad := hub.squash(hosted.slug, number))
    culprit = project.until_verified(culprit_is("proposed"))["culprits"][0]
    revert = pulls[culprit["revert"]["number"]]
    assert project.verdict(revert.head, check="mended")["lane"] == "main" and bad in revert.body
    project.until_verified(lambda branch: "a person to merge it" in branch["culprits"][0]["why"])
    assert revert.is_open and f"Its revert is #{revert.number}" in wait_until(lambda: pulls[number].comments)[0]
    if with_app:
        project.api("PATCH", "/repos", body={"reverts": "automatic"})
        again = pulls[project.until_verified(culprit_is("reverted"))["culprits"][0]["reopened"]["number"]]
        hosted.announce_push("main", revert.merged_as)
        project.until_verified(revert.merged_as)
        run = project.verdict(again.head, check="mended")
        assert (run["status"], run["author"], run["lane"]) == ("FAILED", "helper[bot]", "agents")
    else:
        project.git("fetch", "-q", "origin")
        hosted.announce_push("main", project.push("main", {"parts/new": "good\n"}, start="origin/main"))
        project.until_verified(culprit_is("withdrawn"))
        assert (revert.is_open, revert.merged_as, len(pulls)) == (False, None, 2)


def batch_of(project, *changes):
    """One push."""
    commits = [project.write(files).commit() for files in changes]
    project.git("push", "-q", "origin", "main")
    return commits


def test_a_commit_that_was_mended_within_its_batch_is_not_blamed_for_a_later_one(site, tmp_path):
    project = site.project(tmp_path, SUITE, FILES).watch()
    project.until_verified(project.head)
    changes = [{"parts/x": "good"}, {"parts/b": "bad"}, {"parts/b": "good"}, {"parts/d": "bad"}]
    commits = batch_of(project, *changes)
    assert project.until_verified(culprit_is("proposed"))["culprits"][0]["commit"] == commits[3]

    project.until_verified(project.push("main", {"parts/d": "good"}))
    commits = batch_of(project, {"parts/e": "bad"}, {"parts/f": "good"}, {"parts/g": "good"}, {"parts/e": "bad still"})
    culprit = project.until_verified(culprit_is("kept", 2))["culprits"][0]
    assert (culprit["commit"], culprit["why"]) == (commits[0], "its revert conflicts with the branch in parts/e")


def test_a_quarantined_test_that_fails_does_not_hide_who_broke_the_build(single, tmp_path):
    starlark = 'task("suite", kind = "test", run = "bash t.sh", inputs = ["t.sh", "cases"], reports = ["report.xml"])'
    files = {"t.sh": CASES, "cases/one": "bad", ".keyrun/quarantine": "junit://*one"}
    project = single.project(tmp_path, starlark, files).watch()
    project.until_verified(project.head)
    bad, _ = batch_of(project, {"t.sh": f"exit 2\n{CASES}"}, {"cases/two": "good"})
    assert project.until_verified(culprit_is("proposed"))["culprits"][0]["commit"] == bad


@pytest.mark.parametrize(("passed_before", "why"), [(True, "passed before that merge"), (False, "it fails before")])
def test_a_suspect_that_fresh_runs_do_not_bear_out_is_not_reverted(bare, tmp_path, passed_before, why):
    project = bare.project(tmp_path, 'task(name = "one", run = "true", inputs = ["a"])', {"a": "1"}).watch()
    worker = HandWorker(bare, "protected", project.name)
    worker.finish(worker.claim())
    project.until_verified(project.head)
    project.push("work" if passed_before else "main", {"a": "2"})
    if passed_before:
        (shared := HandWorker(bare, "shared", project.name)).finish(shared.claim())
        project.git("push", "-q", "origin", "work:main")

    def fail_all():
        if assignment := worker.try_claim():
            worker.finish(assignment, verdict="code", failure_kind="TEST", message="exit 1", exit_code=1, outputs=None)
        return project.notices()

    assert [each["event"] for each in wait_until(fail_all, 0.1)] == ["branch_red"]
    assert why in project.verified["breakages"][0]["why"] and not project.verified["culprits"]


def test_of_two_reverts_that_wait_for_each_other_a_person_merges_one_and_keyrun_the_other(single, hub, tmp_path):
    starlark = """
        [task(name = name, kind = "test", run = "! grep bad " + name, inputs = [name]) for name in ["a", "b"]]
        check("pr", tasks = tests(), required_on = ["main"])
        check("merged", tasks = tests(), post_merge = True)
    """
    hosted = OnGitHub(single, hub, tmp_path, starlark, {"a": "", "b": ""}, reverts="automatic")
    project = hosted.project
    project.until_verified(project.head)
    hosted.announce_push("main", batch_of(project, {"a": "bad"}, {"b": "bad"})[-1])
    wait_until(lambda: len(project.notices(event="branch_red")) == 2, 0.2)
    first, second = (each["revert"]["number"] for each in project.verified["culprits"])
    hosted.announce_push("main", hub.squash(hosted.slug, first))
    merge = wait_until(lambda: hub.repositories[hosted.slug].pulls[second].merged_as, 0.1)
    hosted.announce_push("main", merge)
    project.until_verified(merge)
