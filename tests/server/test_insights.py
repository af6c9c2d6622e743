"""Insights on a server: its syncs, and the same values in the API, the commands, MCP and the console."""

import json
import re
from contextlib import closing

import anyio
import pytest
from playwright.sync_api import expect

from keyrun.db.server import Database
from keyrun.db.upgrade import upgrade
from tests.support.browser import PHONE, chromium, serious_violations, sign_in, window
from tests.support.github_actions import DAY, Job, ago, failed
from tests.support.insights import HEAD, SLUG, login, pytest_log
from tests.support.mcp import called, served
from tests.support.repo import Repo, clean_env, wait_until
from tests.support.site import Site

LOST = "The self-hosted runner lost communication with the server."
MARKUP = "<img/src=x/onerror=alert(1)>"


@pytest.fixture
def repo(hub):
    repo = hub.with_actions(SLUG, files={"tests/test_app.py": ""})
    repo.add_runner("box-1", "linux", busy=True)
    for day in range(1, 6):
        repo.run(Job(wait=10 * day, seconds=500 * 60), Job("build", wait=400, runner="box-1"), at=ago(day * DAY))
    lost = Job("e2e", "failure", (LOST,), runner="box-1", steps=())
    repo.run(lost, pull=hub.pull_at(SLUG, HEAD), commit=HEAD)
    repo.run(failed(MARKUP, pytest_log()))
    repo.run(lost, workflow="deploy.yml")
    return repo


def without_times(report):
    return report | {"since": None, "by_day": None}


def test_a_server_syncs_a_repository_that_it_does_not_run_and_every_front_shows_the_same(site, hub, repo, tmp_path):
    shell = Repo(tmp_path, clean_env(tmp_path) | {"KEYRUN_SERVER": site.url, "KEYRUN_TOKEN": site.owner})
    name, address = f"app-{hub.url[-5:]}", f"{hub.url}/{SLUG}"
    shell.keyrun("repo", "add", name, address, "--insights-only", "--token-stdin", stdin=hub.token.encode())
    wait_until(lambda: site.api("GET", "/repos")["repositories"][0]["synced_at"], pause_s=0.1)
    overview, costs = (site.api("GET", f"/actions/{what}", repo=name) for what in ("overview", "costs"))
    assert (overview["job_count"], overview["failures"]["machine"], overview["missing"]) == (13, 2, [])
    assert costs["places"][0]["billed_minutes"] == 2501
    assert not site.api("GET", "/runs", repo=name)["runs"] and not hub.repositories[SLUG].hooks
    assert without_times(shell.json("runner", "status", "--repo", SLUG)) == without_times(overview)
    assert without_times(shell.json("runner", "compare", "--all")) == without_times(costs)
    hub.with_actions("octo/unwatched").run(Job())
    assert shell.error("runner", "status", "--repo", "octo/unwatched")["code"] == "unknown_repository"
    assert shell.using(**login(hub)).json("runner", "status", "--repo", "octo/unwatched")["job_count"] == 1

    stranger, viewer = site.token("admin", repositories=["another"]), site.token("viewer")
    for asked in (name, SLUG):
        site.api("GET", "/actions/overview", stranger, 404, repo=asked)
    site.api("GET", "/actions/costs", stranger, 404, all=True)
    site.api("PUT", "/actions/settings", stranger, 403, body={})
    site.api("GET", "/actions/overview", viewer, 403, refresh=True)
    deployment, repo.protected = list(repo.runs)[-1], ("live",)
    release = hub.pull_at(SLUG, repo.run(failed(said=[LOST]), branch="live").commit, "live")

    async def main():
        async with served(site, site.token("agent", repositories=[name])) as client:
            assert without_times(await called(client, "ci_overview", show="all")) == without_times(overview)
            limited = await called(client, "ci_costs")
            assert (limited["places"], limited["missing"][0]["code"]) == (costs["places"], "account_not_synced")
            verdict = await called(client, "ci_verdict", pull_request=1)
            assert verdict == site.api("GET", "/actions/verdict", viewer, pull_request=1)
            assert verdict["verdict"] == "machine"
            for asked in ({"run": deployment}, {"pull_request": release}):
                assert (await called(client, "ci_rerun", **asked))["runs"][0]["outcome"] == "refused"
            assert (await called(client, "ci_rerun", pull_request=1))["runs"][0]["outcome"] == "started"

    anyio.run(main)
    assert site.api("POST", "/actions/rerun", body={"run": deployment})["runs"][0]["outcome"] == "started"
    assert [each["action"] for each in site.api("GET", "/audit-log")["entries"]].count("actions.rerun") >= 2
    assert len(site.api("GET", "/actions/overview", refresh=True)["unfinished"]) == 2


@pytest.mark.console
@pytest.mark.slow_servers
def test_an_upgraded_server_syncs_by_itself_and_its_pages_work_in_a_browser(hub, repo, tmp_path):
    site = Site(tmp_path / "site", sync_actions="1s", worker={"enabled": False})
    (folder := site.servers[0].home / "server").mkdir(mode=0o700)
    with closing(Database(f"sqlite:///{folder}/records.db")) as db:
        upgrade(db, "1")
        columns = "name, url, forge, hook_secret, policy, is_active, hits_rerun, wrong_hits"
        db.execute(
            f"INSERT INTO repositories ({columns}) VALUES ('old', '/old', 'git', '', ?, 0, 7, 0)", (json.dumps({}),)
        )
    with site, chromium() as browser, window(browser) as page:
        with site.records() as db:
            assert db.execute("SELECT name, hits_rerun, is_insights_only FROM repositories") == [("old", 7, 0)]
        sign_in(page, site, "admin")
        page.get_by_label("Address", exact=True).fill(f"{hub.url}/{SLUG}")
        page.get_by_label("Forge token").fill(hub.token)
        page.get_by_label("What keyrun does").select_option("Only read its GitHub Actions")
        page.get_by_role("button", name="Add the repository").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("CI on GitHub Actions")
        wait_until(lambda: site.api("GET", "/repos")["repositories"][0]["synced_at"], pause_s=0.1)
        repo.run(failed("later"), at=ago(3 * DAY))
        wait_until(lambda: site.api("GET", "/actions/overview")["failures"]["code"] == 2, pause_s=0.2)
        page.get_by_role("button", name="Sync now").click()

        def bars(title):
            return page.get_by_role("img", name=title).locator("rect")

        expect(page.locator(".stat", has_text="Machine failures").locator("dd").first).to_have_text("2")
        expect(bars("Failures")).to_have_count(3)
        expect(bars("Wait for a runner").filter(has_text="p95: 6m40s")).to_have_count(5)
        code, machine = (
            bars("Failures").filter(has_text=each).last.bounding_box() for each in ("Code: 1", "Machine: 2")
        )
        assert machine["height"] == pytest.approx(2 * code["height"], abs=1) and machine["y"] < code["y"]
        expect(bars("Estimated cost").filter(has_text="GitHub: $0.60")).to_have_count(5)
        expect(page.get_by_role("group", name="Runners")).to_contain_text("Busy")
        expect(page.get_by_text("example figures")).to_be_visible()
        assert not serious_violations(page)

        page.get_by_role("link", name="Cost settings").click()
        page.get_by_label("GitHub plan").select_option("team")
        page.get_by_label("Price of a kWh").fill("0,31")
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.get_by_role("alert")).to_contain_text("with a point")
        expect(page.get_by_label("GitHub plan")).to_have_value("team")
        page.get_by_label("Price of a kWh").fill("0.31")
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.get_by_text("Saved.")).to_be_visible()
        page.get_by_label("Machine's name").fill("attic")
        page.get_by_label("Its runners").fill("box-*\r\n\r\nspare")
        page.get_by_role("button", name="Save the machine").click()
        expect(page.get_by_role("group", name="Machines")).to_contain_text("box-*, spare")
        assert not serious_violations(page)

        page.set_viewport_size(PHONE)
        page.emulate_media(color_scheme="dark")
        page.get_by_role("link", name="CI", exact=True).click()
        expect(page.get_by_role("group", name="Places")).to_contain_text("attic")
        expect(page.locator(".stat", has_text="GitHub, estimated")).to_contain_text("$0.00")
        assert not serious_violations(page) and page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        page.get_by_role("link", name=MARKUP).click()
        expect(page.locator(".first-error")).to_have_text("tests/test_app.py:7 assert 3 == 4")
        assert not serious_violations(page)
        page.go_back()
        page.get_by_label("Pull request").fill("1")
        page.get_by_role("button", name="Whose fault?").click()
        expect(page.get_by_text(re.compile("the change was not tested"))).to_be_visible()
        page.get_by_role("button", name="Re-run 1 job").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Running Pull request #1")
        assert repo.reruns == [["e2e"]]
