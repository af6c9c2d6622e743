"""A real server and the stand-in for GitHub. Nothing is polled, so each run here comes from a webhook."""

import json
import re
from html import unescape
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.github_site import BAD, OnGitHub, install_app
from tests.support.repo import wait_until
from tests.support.site import held

RECORDED = Path(__file__).resolve().parents[3] / "shared/corpora/github-webhooks"
BETTER = {"t.sh": "true # better\n"}


@pytest.fixture
def with_app(single, hub, tmp_path):
    return OnGitHub(single, hub, tmp_path, app_secret=install_app(single, hub))


@pytest.fixture
def with_token(single, hub, tmp_path):
    return OnGitHub(single, hub, tmp_path)


def test_one_click_makes_an_app_and_a_bots_pull_request_gets_annotations(single, hub, tmp_path):
    link = single.api("POST", "/github/app", body={"url": hub.url, "organization": "octo", "name": '"<ci>'})["url"]
    page = single.http.get(link)
    action, manifest = (unescape(re.search(f'{name}="([^"]*)"', page.text)[1]) for name in ("action", "value"))
    manifest, (state,) = json.loads(manifest), parse_qs(urlsplit(action).query)["state"]
    assert action.startswith(f"{hub.url}/organizations/octo/settings/apps/new?")
    assert (manifest["name"], manifest["hook_attributes"]["url"]) == ('"<ci>', f"{single.url}/api/v1/hooks/github")

    def come_back(state, code):
        return single.http.get(manifest["redirect_url"], params={"state": state, "code": code})

    assert come_back("guessed", hub.manifest_code()).status_code == 404
    assert come_back(state, "wrong").status_code == 424
    made = come_back(state, hub.manifest_code())
    assert (made.status_code, made.headers["location"]) == (303, f"{hub.url}/github-apps/keyrun/installations/new")
    secret = hub.webhook_secret
    assert (come_back(state, hub.manifest_code()).status_code, single.http.get(link).status_code) == (404, 404)
    with single.records() as db:
        stored = str(db.execute("SELECT * FROM settings")) + single.servers[0].log.read_text()
    assert not [each for each in (secret, state, "PRIVATE KEY") if each in stored]

    hosted = OnGitHub(single, hub, tmp_path, app_secret=secret)
    assert hosted.project.added["forge"] == "github"
    hosted.check_run(hosted.project.head, "keyrun/merged (push)", conclusion="success")
    commit, number = hosted.open("bump", BAD, author="renovate[bot]", bot=True)
    failed = hosted.check_run(commit, "keyrun/pr", conclusion="failure")
    assert [(note["path"], note["start_line"]) for note in failed["annotations"]] == [("t.sh", 2)]
    assert "missspelt: command not found" in failed["output"]["summary"]
    hosted.check_run(commit, "keyrun/verdict", conclusion="failure")
    run = hosted.project.verdict(commit, pull_request=number)
    assert (run["lane"], run["author"], run["tier"]) == ("agents", "renovate[bot]", "shared")
    assert failed["details_url"] == f"{single.url}/runs/{run['run']}"


def test_a_token_gets_a_webhook_and_statuses(with_token, hub):
    project = with_token.project
    (hook,) = hub.repositories[with_token.slug].hooks.values()
    assert (hook["config"]["url"], hook["config"]["secret"]) == (project.added["webhook_url"], with_token.secret)
    red, number = with_token.open("work", BAD)
    with_token.status(red, "keyrun/pr", "failure", "test failed")
    with_token.status(red, "keyrun/verdict", "failure")

    green = project.push("work", BETTER)
    with_token.announce_push("work", green)
    with_token.status(green, "keyrun/verdict", "success")
    assert [(run["pull_request"], run["lane"]) for run in project.runs(green)] == [(number, "people")]
    assert hub.token not in str(project.api("GET", "/repos")) + project.site.servers[0].log.read_text()


def test_a_merge_queue_gets_the_verdict_and_is_untrusted_once_it_holds_a_fork(with_app):
    project, base = with_app.project, with_app.project.head

    def enqueue(number, files, start):
        branch = f"gh-readonly-queue/main/pr-{number}-{base}"
        commit = project.push(branch, files, f"Merge {number}", start)
        group = {"head_ref": f"refs/heads/{branch}", "head_sha": commit}
        with_app.announce("merge_group", action="checks_requested", merge_group=group)
        return commit, project.reaches(commit, "QUEUED", "RUNNING", "PASSED", ref=group["head_ref"])

    own, fork, later = (
        with_app.open(name, {name: "x"}, fork=name == "fork", announce=False)[1] for name in ("own", "fork", "later")
    )
    first, run = enqueue(own, BETTER, base)
    assert (run["check"], run["tier"], run["lane"]) == ("pr", "shared", "main")
    with_app.check_run(first, "keyrun/verdict", conclusion="success")

    second, run = enqueue(fork, BAD, first)
    third, behind = enqueue(later, {"later": "x"}, second)
    assert (run["tier"], behind["tier"]) == ("untrusted", "untrusted")
    with_app.check_run(third, "keyrun/verdict")


def test_a_failed_check_is_run_again_on_request_but_not_one_that_passed_or_came_after_a_merge(with_app):
    project = with_app.project

    def ask(commit, name):
        with_app.announce("check_run", action="rerequested", check_run={"name": name, "head_sha": commit})
        return len(project.runs(commit))

    (red, _), (green, _) = with_app.open("red", BAD), with_app.open("green", BETTER)
    first = with_app.check_run(red, "keyrun/pr", conclusion="failure")
    project.verdict(red), project.verdict(green)
    assert (ask(green, "keyrun/pr"), ask(red, "another/check"), ask(red, "keyrun/pr")) == (1, 1, 2)
    assert project.verdict(red).ran == {"test"}
    wait_until(lambda: with_app.check_run(red, "keyrun/pr", conclusion="failure")["id"] != first["id"])
    with_app.announce("check_suite", action="rerequested", check_suite={"head_sha": red})
    assert len(project.runs(red)) == 3

    merged = project.push("main", BAD, "Merged", "main")
    with_app.announce_push("main", merged)
    assert project.verdict(merged)["status"] == "FAILED"
    assert ask(merged, "keyrun/merged (push)") == 1


def test_late_and_doubled_webhooks_change_nothing(with_token, hub):
    project, first = with_token.project, with_token.project.head
    old, number = with_token.open("work", BAD)
    project.verdict(old)
    new = project.push("work", BETTER)
    for action in ("synchronize", "synchronize", "opened", "closed"):
        with_token.announce_pull(number, action)
    with_token.status(new, "keyrun/verdict", "success")
    with_token.announce("pull_request", action="synchronize", pull_request={"number": number, "head": {"sha": old}})
    with_token.announce_pull(404)
    # Neither a commit that is not on main, nor one that it has left, may become its head.
    for commit in (old, first, "1" * 40):
        with_token.announce_push("main", commit)
    last = project.push("main", {"more": "x"}, start="main")
    with_token.announce_push("main", last)
    project.verdict(last)
    assert [run["commit"] for run in project.runs()] == [last, new, old, first]
    assert hub.statuses(with_token.slug, new)["keyrun/verdict"]["state"] == "success"


@pytest.mark.parametrize("mode", ["with_app", "with_token"])
def test_unsigned_and_malformed_webhooks_are_refused(request, single, mode):
    hosted = request.getfixturevalue(mode)
    origin = {"repository": {"full_name": hosted.slug}, "sender": {"login": "alice"}}
    push = origin | {"ref": "refs/heads/main", "after": hosted.project.head}
    assert hosted.deliver("push", push, "another secret") == 401
    for signature in ({}, {"x-hub-signature-256": b"sha256=\xff"}):
        assert (
            single.request("POST", hosted.hook, json=push, headers={"x-github-event": "push"} | signature).status_code
            == 401
        )
    broken = [b"", b"{", b"[]", b"\xff", b"[" * 100_000, {}, push | {"after": "--all"}, push | {"ref": "refs/\0"}]
    assert {hosted.deliver("push", each) for each in broken} == {400}
    assert hosted.deliver("pull_request", origin | {"action": "opened", "pull_request": {"number": 2**70}}) == 400
    assert (hosted.deliver("ping", {}), hosted.deliver("push", push)) == (200, 200)


@pytest.mark.skipif(not RECORDED.is_dir(), reason="the recorded webhooks are not beside this checkout")
def test_recorded_webhooks_are_taken_and_only_what_github_confirms_is_run(single, hub, tmp_path):
    hosted = OnGitHub(single, hub, tmp_path, app_secret=install_app(single, hub), slug="Codertocat/Hello-World")
    first = hosted.project.head
    hosted.open("unannounced", BAD, announce=False, fork=True)
    commit, number = hosted.open("changes", BETTER, announce=False, fork=True)
    assert number == json.loads((RECORDED / "pull_request/opened.payload.json").read_text())["number"]
    answers = {path: hosted.deliver(path.parent.name, path.read_bytes()) for path in sorted(RECORDED.glob("*/*.json"))}
    assert set(answers.values()) == {200}, answers
    hosted.check_run(commit, "keyrun/pr")
    assert [(run["commit"], run["pull_request"]) for run in hosted.project.runs()] == [(commit, number), (first, None)]


def test_a_rate_limit_delays_a_pull_request_and_its_verdict_and_loses_neither(single, hub, tmp_path):
    hosted = OnGitHub(single, hub, tmp_path, app_secret=install_app(single, hub))

    def refusals():
        return sum(status == 403 for *_, status in hub.requests)

    hosted.check_run(hosted.project.head, "keyrun/merged (push)", conclusion="success")
    hub.rate_limit = {"retry-after": "1"}
    commit, _ = hosted.open("work", {"t.sh": held(tmp_path)})
    wait_until(refusals)
    hub.rate_limit = None
    gate = hosted.project.gate()
    hosted.check_run(commit, "keyrun/verdict", status="in_progress")

    before, hub.rate_limit = refusals(), {"retry-after": "1"}
    gate.write_text("go")
    assert hosted.project.verdict(commit)["status"] == "PASSED"
    wait_until(lambda: refusals() > before)
    assert hub.check_runs(hosted.slug, commit)["keyrun/verdict"]["status"] == "in_progress"
    hub.rate_limit = None
    hosted.check_run(commit, "keyrun/verdict", conclusion="success")


def test_without_batches_two_pushes_to_main_that_are_seen_together_each_get_a_run(single, hub, tmp_path):
    with_token = OnGitHub(single, hub, tmp_path, batches=0, verified=False)
    project = with_token.project
    project.write({"note": "x"}).commit()
    red, green = project.push("main", BAD), project.push("main", BETTER)
    with_token.announce_push("main", red)
    with_token.announce_push("main", green)
    with_token.status(red, "keyrun/merged (push)", "failure")
    with_token.status(green, "keyrun/merged (push)", "success")
    assert len(project.runs()) == 3, "a commit that was never the head gets none"
    assert project.api("GET", "/status")["commit"] == green
