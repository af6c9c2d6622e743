"""The real commands and `keyrun mcp`, with no server."""

import json
import os

import anyio
import pytest

from tests.support.github_actions import Job, failed
from tests.support.insights import HEAD, SLUG, login, pytest_log
from tests.support.mcp import called, on_stdio
from tests.support.prepare import PROGRAMS
from tests.support.repo import Repo, clean_env


@pytest.fixture
def shell(hub, repo, tmp_path):
    """In a folder that is no git repository."""
    repo.add_runner("box-1", "linux")
    pull = hub.pull_at(SLUG, HEAD)
    repo.run(failed(log=pytest_log()), Job("build \x1b]0;x\x07", runner="box-1", seconds=3600), pull=pull, commit=HEAD)
    return Repo(tmp_path, clean_env(tmp_path) | login(hub))


def test_each_command_prints_for_people_what_its_json_and_its_tool_hold(shell, repo):
    def text(*args, status=0):
        return shell.keyrun("runner", *args, "--repo", SLUG, status=status).text

    assert "example figures" in text("compare")
    status = shell.json("runner", "status", "--repo", SLUG)
    assert {job["name"]: job["verdict"] for job in status["jobs"]} == {"test": "code", "build": "passed"}
    assert all(part in text("status") for part in ("failures  1 code", "box-1   online", 'the step "Run tests" failed'))
    assert "tests/test_app.py:7: assert 3 == 4" in text("verdict", "--pull-request", 1, status=1)
    assert "nothing was run again" in text("rerun", "--pull-request", 1)

    async def main():
        async with on_stdio(shell) as client:
            listed = await called(client, "ci_overview", repo=SLUG, show="all")
            assert listed | {"since": None} == status | {"since": None}
            assert (await called(client, "ci_costs", repo=SLUG))["places"][1]["place"] == "box-1"
            assert (await called(client, "ci_verdict", repo=SLUG, pull_request=1))["verdict"] == "code"
            assert (await called(client, "ci_rerun", repo=SLUG, pull_request=1))["runs"] == []
            assert await called(client, "ci_verdict", True, repo=SLUG) == "usage"

    anyio.run(main)


def test_settings_are_examples_until_saved_and_a_wrong_one_changes_nothing(shell):
    assert "These are examples" in shell.keyrun("runner", "settings").text
    assert "one EUR is worth" in shell.error("runner", "settings", "--currency", "eur")["message"]
    assert "with a point" in shell.error("runner", "settings", "--kwh-price", "0,30")["message"]
    shell.keyrun(
        "runner", "settings", "--plan", "Team", "--currency", "eur", "--usd-rate", "1.1", "--price", "linux=0.01"
    )
    shell.keyrun("runner", "machine", "attic", "--runner", "BOX-*", "--on-demand", "--loaded-watts", 1000)
    found = shell.json("runner", "compare", "--repo", SLUG)
    assert (found["uses_examples"], found["currency"], found["included"][0]["minutes"]) == (False, "EUR", 3000)
    assert [(each["place"], each["list_usd"], each["own_cost"], each["estimated_usd"]) for each in found["places"]] == [
        ("github-hosted", 0.01, None, 0),
        ("attic", 0, 0.2, 0.22),
    ]


def test_the_login_of_gh_and_the_clone_s_remote_are_enough(shell, hub, tmp_path):
    clone = Repo.create(tmp_path / "clone", shell.env).using(GH_TOKEN="", GH_CONFIG_DIR=tmp_path / "gh", DO_NOT_TRACK=1)
    clone = clone.using(PATH=f"{os.path.dirname(json.loads(PROGRAMS.read_text())['gh'])}:{clone.env['PATH']}")
    clone.git("remote", "add", "origin", "https://elsewhere.invalid/not/this.git")
    assert clone.error("runner", "status")["hint"] == "Give --repo OWNER/NAME."
    clone.git("remote", "add", "upstream", f"git@127.0.0.1:{SLUG}.git")
    assert clone.error("runner", "status")["code"] == "no_token"
    host = {"oauth_token": hub.token, "user": "alice", "users": {"alice": {"oauth_token": hub.token}}}
    hosts = json.dumps({hub.url.removeprefix("http://"): host})
    Repo(tmp_path, {}).write({"gh/hosts.yml": hosts, "gh/config.yml": 'version: "1"\ntelemetry: disabled\n'})
    assert clone.json("runner", "status")["job_count"] == 2
    assert clone.using(GH_TOKEN="wrong").error("runner", "status", "--refresh", status=3)["code"] == "forge_refused"
    assert clone.error("runner", "status", "--repo", "octo/app/../x")["code"] == "unknown_repository"
