"""Checks that another CI system carries out."""

import hmac
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.github import github
from tests.support.github_site import DEFINITIONS, GOOD, OnGitHub
from tests.support.repo import wait_until


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        self.send_response(status)
        self.end_headers()
        if status == 200:
            self.server.received.put((self.headers, body))

    def log_message(self, *_):
        pass


@pytest.fixture
def other_ci():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.received, server.status = f"http://127.0.0.1:{server.server_port}/s3cret", queue.Queue(), 200
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def hosted(single, tmp_path):
    with github(tmp_path / "github") as hub:
        yield OnGitHub(single, hub, tmp_path)


def next_request(other_ci):
    return json.loads(other_ci.received.get(timeout=60)[1])


def answer(site, asked, status, token=None, **fields):
    headers = {"Authorization": f"Bearer {token or asked['report_token']}"}
    return site.http.post(asked["report_url"], headers=headers, json={"status": status, **fields}).status_code


def test_a_required_check_gates_the_verdict_and_only_its_report_token_answers(single, hosted, other_ci):
    project = hosted.project
    secret = project.api("PUT", "/checks", body={"name": "e2e", "url": other_ci.url, "required": True})["secret"]
    assert not [each for each in (secret, "s3cret") if each in str(project.api("GET", "/repos"))]
    commit, number = hosted.open("work", {"more": "x"})
    headers, body = other_ci.received.get(timeout=60)
    assert headers["x-keyrun-signature-256"] == f"sha256={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"
    asked = json.loads(body)
    assert [asked[field] for field in ("check", "repo", "commit", "pull_request")] == [
        "e2e",
        project.name,
        commit,
        number,
    ]
    hosted.status(commit, "keyrun/pr", "success")
    hosted.status(commit, "keyrun/verdict", "pending", "e2e")

    own = project.verdict(commit, check="pr")["run"]
    assert {answer(single, asked, "PASSED", token) for token in (single.owner, secret, asked["report_token"][:-1])} == {
        401
    }
    assert single.http.post(asked["report_url"], json={"status": "PASSED"}).status_code == 401
    single.api("POST", f"/runs/{own}/report", asked["report_token"], 401, {"status": "PASSED"})
    single.api("GET", "/runs", asked["report_token"], 401)

    assert answer(single, asked, "RUNNING") == 200
    failure = {"title": "3 pages broke", "url": "https://ci.test/7"}
    assert [answer(single, asked, status, **failure) for status in ("FAILED", "FAILED", "PASSED")] == [200, 200, 409]
    assert hosted.status(commit, "keyrun/e2e", "failure", "3 pages broke")["target_url"] == "https://ci.test/7"
    hosted.status(commit, "keyrun/verdict", "failure", "e2e: 3 pages broke")
    assert project.api("GET", "/failures", pull_request=number)["failed_elsewhere"] == ["e2e"]

    project.api("POST", "/rerun", pull_request=number)
    again = next_request(other_ci)
    assert (answer(single, again, "PASSED", asked["report_token"]), answer(single, again, "PASSED")) == (401, 200)
    hosted.status(commit, "keyrun/verdict", "success")


def test_a_check_that_is_not_required_gates_nothing_and_is_asked_until_it_hears(single, hosted, other_ci):
    project, other_ci.status = hosted.project, 503
    project.api("PUT", "/checks", body={"name": "extra", "url": other_ci.url})
    commit, _ = hosted.open("work", {"more": "x"})
    assert "503" in wait_until(lambda: project.reaches(commit, "QUEUED", check="extra")["notes"])[0]
    other_ci.status = 200
    assert answer(single, next_request(other_ci), "FAILED") == 200
    hosted.status(commit, "keyrun/extra", "failure")
    hosted.status(commit, "keyrun/verdict", "success")


def test_a_replaced_request_cannot_be_answered_and_a_removed_check_is_not_waited_for(single, other_ci, tmp_path):
    project = single.project(tmp_path, DEFINITIONS, GOOD).watch()
    project.api("PUT", "/checks", body={"name": "e2e", "url": other_ci.url, "required": True})
    project.push("work")
    old = next_request(other_ci)
    commit = project.push("work")
    assert next_request(other_ci)["commit"] == commit
    assert answer(single, old, "PASSED") == 409
    project.api("DELETE", "/checks", name="e2e")
    assert project.verdict(commit, check="e2e")["error"]["code"] == "unknown_check"


def test_an_address_that_cannot_be_called_is_not_stored(single, tmp_path):
    project = single.project(tmp_path, DEFINITIONS, GOOD).watch()
    project.verdict()  # so that no run is left to ask it
    for url in ("http://[", "http://[x]/", "http:///path", "http://a.test:port", "http://a..test", "http://xn--.test"):
        project.api("PUT", "/checks", body={"name": "e2e", "url": url}, status=400)
        single.api("POST", "/github/app", body={"url": url}, status=400)
