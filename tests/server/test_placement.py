"""Moving jobs on a server: request, approval, run and watch, and each way in which a change is refused."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import anyio
import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, chromium, person, serious_violations, sign_in, text_of, window
from tests.support.github_actions import HOUR, Job, ago
from tests.support.github_schemas import Refusal
from tests.support.insights import codes
from tests.support.mcp import called, served
from tests.support.placement import BOX, CI, READS, on_box, one_job, with_jobs, workflows
from tests.support.repo import Repo, clean_env

pytestmark = pytest.mark.machines

NAME = "LINUX_RUNNER"
MARKUP = "<img/src=x/onerror=alert(1)>"


class Placing:
    """One repository on a site, with an agent's token and an admin who is signed in."""

    def __init__(self, site, hub, admin):
        self.site, self.hub, self.admin, self.name = site, hub, admin, f"app-{hub.url[-5:]}"
        self.slug = f"octo/{self.name}"
        self.repo = with_jobs(hub, self.slug)
        self.add()
        self.agent = site.token("agent", repositories=[self.name])

    def add(self):
        body = {"name": self.name, "url": f"{self.hub.url}/{self.slug}", "token": self.hub.token}
        self.site.api("POST", "/repos", body=body | {"insights_only": True})

    def request(self, *to, token=None, status=200, **more):
        body = {"repo": self.name, "to": to, "remove": not to, **more}
        return self.site.api("POST", "/actions/placements", token or self.agent, status, body)

    def approve(self, number):
        assert self.admin.send_form(f"/ci/placements/{number}/approve").status_code == 303
        return number

    def approved(self, *to, **more):
        return self.approve(self.request(*to, **more)["id"])

    def step(self, verb, number, status=200, token=None):
        return self.site.api("POST", f"/actions/placements/{number}/{verb}", token or self.agent, status, {})

    def refused(self, number, status=409):
        return self.step("run", number, status)["error"]

    def shown(self, number):
        return self.site.api("GET", f"/actions/placements/{number}", self.agent)

    def sync(self):
        return self.site.api("GET", "/actions/overview", repo=self.name, refresh=True)

    def set_policy(self, token=None, status=200, **rules):
        version = self.site.api("GET", "/actions/policy")["version"]
        return self.site.api("PUT", "/actions/policy", token, status, {"version": version, **rules})

    def backdate(self, number, column, seconds):
        with self.site.records() as db:
            db.execute(f"UPDATE placements SET {column} = {column} - ? WHERE id = ?", (seconds, number))

    def audit(self):
        entries = reversed(self.site.api("GET", "/audit-log")["entries"])
        return [(e["action"], e["actor"].partition(" (")[0]) for e in entries if e["repo"] == self.name][1:]

    def alert_metric(self):
        text = self.site.http.get(f"{self.site.url}/metrics", headers={"authorization": f"Bearer {self.site.owner}"})
        return float(text.text.partition(f'keyrun_placement_alerts{{repo="{self.name}"}} ')[2].split()[0])


@pytest.fixture(scope="module")
def admins():
    """By site, since signing in starts a process."""
    with ExitStack() as stack:
        yield cache(lambda site: stack.enter_context(person(site, "admin", "Ada")))


@pytest.fixture
def at(single, hub, admins):
    yield (placing := Placing(single, hub, admins(single)))
    placing.set_policy()


def test_an_agent_moves_jobs_once_a_person_approves_and_a_revert_takes_the_same_path(site, hub, admins, tmp_path):
    at = Placing(site, hub, admins(site))
    shell = Repo(tmp_path, clean_env(tmp_path) | {"KEYRUN_SERVER": site.url, "KEYRUN_TOKEN": at.agent})
    at.repo.variables[NAME] = before = ' "ubuntu-24.04"\n'
    at.repo.files = workflows(ci=one_job("${{ fromJSON(vars.LINUX_RUNNER) }}", name="test"))
    at.sync()

    async def main():
        async with served(site, at.agent) as client:
            preview = await called(client, "ci_placement", to=[BOX])
            made = await called(client, "ci_request_placement", to=[BOX], reason="It is idle")
            assert (made["preview"], made["status"], preview["cost"]["jobs"]) == (preview, "requested", 3)
            assert at.request(BOX)["id"] == made["id"], "asking again makes no second request"
            assert await called(client, "ci_run_placement", True, request=made["id"]) == "NOT_APPROVED"
            assert not at.repo.variable_writes
            done = await called(client, "ci_run_placement", request=at.approve(made["id"]))
            assert done == await called(client, "ci_placement", request=made["id"])
            return done

    done = anyio.run(main)
    assert (done["status"], at.repo.variables) == ("watching", {NAME: f'["{BOX}"]'})
    back = shell.json("runner", "placement", "revert", done["id"])
    assert (back["reverts"], at.refused(back["id"])["code"]) == (done["id"], "NOT_APPROVED")
    assert "watching" in shell.keyrun("runner", "placement", "run", at.approve(back["id"])).text
    assert at.repo.variables == {NAME: before}
    listed = site.api("GET", "/actions/placements", at.agent)["requests"]
    assert [(each["id"], each["status"]) for each in listed] == [(back["id"], "watching"), (done["id"], "done")]
    path = [("placement.request", "agent"), ("placement.approve", "Ada"), ("placement.run", "agent")]
    assert at.audit() == 2 * path


def test_no_token_approves_and_no_viewer_requests(at, tmp_path):
    number, site = at.request(BOX)["id"], at.site
    address = f"/ci/placements/{number}/approve"
    for token in (site.owner, site.token("admin")):
        headers = {"authorization": f"Bearer {token}"}
        answer = site.http.post(site.url + address, headers=headers, data={"csrf": at.admin.csrf})
        assert answer.status_code == 403 and "may approve a placement, and no token" in text_of(answer)
        assert "Approve for" not in site.http.get(f"{site.url}/ci/placements/{number}", headers=headers).text
        site.api("POST", f"/actions/placements/{number}/approve", token, 404)
    shell = Repo(tmp_path, clean_env(tmp_path) | {"KEYRUN_SERVER": site.url, "KEYRUN_TOKEN": site.owner})
    assert shell.error("runner", "placement", "approve", number)["hint"].endswith(f"/ci/placements/{number}")
    with person(site, "member") as member:
        assert "That takes the role admin" in text_of(member.send_form(address))
    assert at.refused(number)["code"] == "NOT_APPROVED"
    viewer, stranger = site.token("viewer"), site.token("owner", repositories=["another"])
    assert site.api("POST", "/actions/placement/preview", viewer, body={"to": [BOX]})["change"]["after"] == BOX
    at.request(BOX, token=viewer, status=403)
    at.request(BOX, status=400, value="chosen by the caller")
    at.approve(number)
    at.step("run", number, 403, viewer)
    at.step("run", number, 404, stranger)
    assert not at.repo.variable_writes


def test_an_approval_is_for_one_request_and_one_hour(at):
    number, other = at.approved(BOX), at.request("self-hosted")["id"]
    assert at.refused(other)["code"] == "NOT_APPROVED"
    at.backdate(number, "approved_at", HOUR - 120)
    assert at.shown(number)["status"] == "approved"
    assert at.admin.send_form(f"/ci/placements/{number}/approve").status_code == 409, "it cannot be drawn out"
    at.backdate(number, "approved_at", 120)
    assert (at.refused(number)["code"], at.shown(number)["status"]) == ("APPROVAL_EXPIRED", "expired")
    assert not at.repo.variable_writes
    assert at.step("run", at.approve(number))["status"] == "watching"


def test_an_approval_that_expires_while_github_is_slow_writes_nothing(at):
    number = at.approved(BOX)
    at.hub.before_call = lambda path: path.endswith(f"/{NAME}") and at.backdate(number, "approved_at", HOUR)
    assert (at.refused(number)["code"], at.shown(number)["status"]) == ("APPROVAL_EXPIRED", "expired")
    assert not at.repo.variable_writes


def test_a_run_under_way_when_its_repository_is_removed_writes_nothing(at):
    number = at.approved(BOX)
    at.hub.before_call = lambda path: path.endswith(f"/{NAME}") and at.site.api("DELETE", "/repos", repo=at.name)
    assert "was removed" in at.refused(number)["message"]
    at.hub.before_call = lambda _: None
    at.add()
    assert (at.shown(number)["status"], at.repo.variable_writes) == ("canceled", [])


@pytest.mark.parametrize(("before", "meanwhile"), [(None, "other"), ("old", "other"), ("old", None), ("old", "old")])
def test_a_variable_that_somebody_has_touched_since_the_request_is_left_alone(at, before, meanwhile):
    at.repo.variables = {NAME: before} if before else {}
    number = at.approved(BOX)
    at.repo.set_variable(NAME, meanwhile) if meanwhile else at.repo.variables.clear()
    assert at.refused(number)["code"] == "VARIABLE_MOVED"
    at.repo.variables, at.repo.variables_updated = {NAME: before} if before else {}, {}
    assert (at.refused(number)["code"], at.shown(number)["status"]) == ("VARIABLE_MOVED", "refused")
    assert not at.repo.variable_writes and at.audit()[-1] == ("placement.refuse", "agent")


@pytest.mark.parametrize("rule", ["no_paid_minutes", "controlled", "standby"])
def test_the_policy_is_checked_at_the_request_and_again_at_the_run(at, rule):
    at.repo.variables[NAME] = "old"
    to, value = {"no_paid_minutes": ((), True), "controlled": ((BOX,), [at.slug]), "standby": ((BOX,), ["box"])}[rule]
    number = at.approved(*to)
    at.set_policy(**{rule: value})
    assert at.refused(number)["code"] == at.request(*to, status=409)["error"]["code"] == "POLICY_REFUSED"
    assert not at.repo.variable_writes


def test_a_run_is_refused_if_it_would_do_other_than_was_approved(at):
    def refused_after(change):
        number = at.approved(BOX)
        change()
        return at.refused(number)

    error = refused_after(lambda: at.repo.files.update(workflows(deploy=one_job(READS, name="deploy"))))
    assert (error["code"], '"deploy"' in error["message"]) == ("JOBS_CHANGED", True)
    assert '"test"' in refused_after(lambda: at.repo.set_variable("RUNNER_CI", "x"))["message"]
    assert "made public" in refused_after(lambda: setattr(at.repo, "private", False))["message"]
    assert not at.repo.variable_writes
    number = at.approved(BOX)
    at.repo.files |= workflows(ci=f"# a comment\n{CI}  new: {{runs-on: macos-latest}}\n")
    at.repo.runners.clear()
    assert at.step("run", number)["status"] == "watching"


def test_a_double_run_writes_once_also_at_the_same_moment(site, hub, admins):
    at, is_writing, may_answer = Placing(site, hub, admins(site)), threading.Event(), threading.Event()
    number, other = at.approved(BOX), at.approved(BOX, workflow="ci")
    at.repo.after_variable_write = lambda: (is_writing.set(), may_answer.wait(60))
    with ThreadPoolExecutor(6) as pool:
        runs = [pool.submit(site.request, "POST", f"/actions/placements/{number}/run") for _ in range(6)]
        try:
            assert is_writing.wait(60)
            assert at.refused(number)["code"] == "ALREADY_RUN"
            assert f"{number} is being run" in at.refused(other)["message"]
            at.step("cancel", number, 409)
        finally:
            may_answer.set()
    ends = sorted(run.result().json().get("status") or run.result().json()["error"]["code"] for run in runs)
    assert ends == [*5 * ["ALREADY_RUN"], "watching"]
    assert (at.refused(number)["code"], at.repo.variable_writes) == ("ALREADY_RUN", [(NAME, BOX)])


def fail(*_):
    raise Refusal(502, "Bad Gateway")


def test_a_write_that_github_refuses_keeps_the_approval_and_one_whose_answer_is_lost_is_read_back(at):
    number = at.approved(BOX)
    at.repo.forbidden = {"variables: write"}
    assert "Variables (read and write)" in at.refused(number, 424)["hint"]
    at.repo.forbidden = set()
    for failing in ("/contents/.github/workflows", "/variables"):
        at.hub.before_call = lambda path, failing=failing: path.endswith(failing) and fail()
        assert (at.refused(number, 424)["code"], at.shown(number)["status"]) == ("forge_unavailable", "approved")
    at.hub.before_call, at.repo.after_variable_write = lambda _: None, fail
    assert (at.step("run", number)["status"], at.repo.variable_writes) == ("watching", [(NAME, BOX)])
    at.repo.after_variable_write = lambda: at.repo.set_variable(NAME, "theirs")
    error = at.refused(at.approved())
    assert (error["code"], "it is theirs" in error["message"]) == ("VARIABLE_MOVED", True)
    assert at.step("revert", number, 409)["error"]["code"] == "VARIABLE_MOVED"


@pytest.mark.parametrize("was_written", [True, False])
def test_a_run_whose_end_is_not_known_is_settled_by_a_later_sync(at, was_written):
    number = at.approved(BOX)
    at.repo.after_variable_write = lambda: setattr(at.hub, "before_call", fail)
    assert "may have been changed" in at.refused(number, 424)["message"]
    at.hub.before_call, at.repo.variables = lambda _: None, at.repo.variables if was_written else {}
    at.sync()
    assert at.shown(number)["status"] == "running"
    at.backdate(number, "ran_at", 601)
    at.sync()
    assert at.shown(number)["status"] == ("watching" if was_written else "approved")


def test_only_its_requester_or_an_admin_cancels_and_removing_the_repository_cancels_all(at):
    number = at.approved(BOX)
    at.step("cancel", number, 403, at.site.token("member"))
    at.step("revert", number, 409)
    assert at.step("cancel", number)["status"] == "canceled"
    assert at.refused(number)["code"] == "NOT_APPROVED"
    assert at.admin.send_form(f"/ci/placements/{number}/approve").status_code == 409
    number = at.approved(BOX)
    at.site.api("DELETE", "/repos", repo=at.name)
    at.refused(number, 404)
    at.add()
    assert "was canceled" in at.refused(number)["message"]


def test_open_requests_are_bounded(at):
    for number in range(20):
        at.request(f"box-{number}")
    assert "20 open requests" in at.request(BOX, status=409)["error"]["message"]


def test_the_next_ten_jobs_that_moved_are_watched_and_no_others(at):
    number = at.step("run", at.approved(BOX))["id"]
    at.backdate(number, "ran_at", HOUR)
    at.repo.run(Job("test", after=600), at=ago(HOUR + 60))
    at.repo.run(Job("test"), fork=True, at=ago(3000))
    at.repo.run(Job("test", "skipped", runner=None), Job("lint"), at=ago(3000))
    at.repo.run(Job("test", "cancelled", runner=None, labels=(BOX,)), at=ago(3000))
    for minute in range(9):
        at.repo.run(on_box(wait=1800, seconds=1), at=ago(2900 - 60 * minute))
    tenth = at.repo.run(on_box(conclusion=None, runner=None), at=ago(120))
    at.repo.run(Job("test"), at=ago(100))
    at.sync()
    found = at.shown(number)
    assert (found["status"], [job["outcome"] for job in found["watched"]]) == ("watching", [*9 * ["landed"], "queued"])
    tenth.jobs[0].runner = f"{BOX}-1-00000001"
    advice, found = at.sync()["advice"], at.shown(number)
    assert (found["status"], len(found["watched"]), found["alerts"]) == ("done", 10, [])
    assert not [code for code in codes(advice) if code.startswith("placement")] and at.alert_metric() == 0


def test_a_job_that_lands_elsewhere_or_waits_over_30_minutes_raises_an_alert_once(at):
    number = at.step("run", at.approved(BOX))["id"]
    at.backdate(number, "ran_at", HOUR)
    at.repo.run(Job("test"), at=ago(3000))
    at.repo.run(on_box(wait=1801), at=ago(2900))
    at.repo.run(on_box(conclusion=None, runner=None), at=ago(1900))
    at.repo.run(Job("test", labels=(BOX,)), at=ago(1000))
    at.sync()
    advice, found = at.sync()["advice"], at.shown(number)
    assert [job["outcome"] for job in found["watched"]] == ["elsewhere", "waited", "waited", "elsewhere"]
    assert f"asked for ubuntu-latest, and was meant for {BOX}" in found["alerts"][0]["message"]
    assert [(each["code"], each["evidence"]["jobs"]) for each in advice[:2]] == [
        ("placement_landed_elsewhere", 2),
        ("placement_long_wait", 2),
    ]
    assert at.alert_metric() == at.audit().count(("placement.alert", "the placement watch")) == 4
    for page in ("/ci", "/ci/placement", f"/ci/placements/{number}"):
        assert "asked for ubuntu-latest" in text_of(at.admin.get(page))
    at.step("cancel", number, 403)
    assert at.step("cancel", number, token=at.site.owner)["status"] == "done"
    assert "placement_long_wait" not in codes(at.sync()["advice"]) and at.alert_metric() == 0


def test_a_job_that_only_might_have_moved_is_watched_once_it_asks_for_the_new_labels(at):
    at.repo.files = workflows(ci="on: push\njobs: {far: {uses: octo/tools/.github/workflows/x.yml@v1}}")
    number = at.step("run", at.approved(BOX))["id"]
    at.backdate(number, "ran_at", HOUR)
    assert at.step("run", at.approved("other", workflow="ci.yml"))["status"] == "watching"
    at.repo.run(on_box("far / build", conclusion=None, runner=None), Job("far / lint"), at=ago(1900))
    at.sync()
    found = at.shown(number)
    assert ([job["name"] for job in found["watched"]], codes(found["alerts"])) == (
        ["far / build"],
        ["placement_long_wait"],
    )


def test_a_draft_that_goes_where_its_workflow_sends_it_raises_no_alert(at):
    chosen = "${{ github.event.pull_request.draft && 'ubuntu-slim' || vars.LINUX_RUNNER || 'ubuntu-latest' }}"
    at.repo.files = workflows(ci=one_job(chosen, "pull_request", "test"))
    number = at.step("run", at.approved(BOX))["id"]
    at.backdate(number, "ran_at", HOUR)
    at.repo.run(Job("test", labels=("ubuntu-slim",)), pull=1, at=ago(3000))
    at.repo.run(Job("test"), pull=2, at=ago(2000))
    at.sync()
    assert [job["outcome"] for job in at.shown(number)["watched"]] == ["landed", "elsewhere"]


@pytest.mark.parametrize(("late", "stays"), [("deploy", True), ("ci", False)])
def test_a_later_change_takes_over_the_watch_and_the_alerts_of_only_the_jobs_that_it_moves(at, late, stays):
    at.repo.files |= workflows(deploy=one_job(READS, name="test"))
    number = at.step("run", at.approved(BOX))["id"]
    at.backdate(number, "ran_at", HOUR)
    at.repo.run(on_box(wait=1801), workflow=f"{late}.yml", at=ago(3000))
    at.sync()
    at.step("run", at.approved("ubuntu-latest", workflow="ci.yml"))
    at.repo.run(Job("test"), at=ago(-5))
    at.repo.run(on_box(), workflow="deploy.yml", at=ago(-5))
    at.sync()
    found = at.shown(number)
    assert (found["status"], found["is_alerting"]) == ("watching", stays)
    assert [job["outcome"] for job in found["watched"]] == ["waited", "landed"]


def test_only_an_owner_loosens_the_rule_on_paid_minutes(at, tmp_path):
    site, admin = at.site, at.site.token("admin")
    shell = Repo(tmp_path, clean_env(tmp_path) | {"KEYRUN_SERVER": site.url, "KEYRUN_TOKEN": admin})
    empty = {"no_paid_minutes": False, "paid_exceptions": [], "controlled": [], "standby": []}
    assert empty.items() <= site.api("GET", "/actions/policy").items()
    text = shell.keyrun("runner", "policy", "--no-paid-minutes", "--paid-exception", "octo/a", "--standby", "s-*").text
    assert "refused for private" in text and "octo/a" in text
    assert shell.error("runner", "policy", "--allow-paid-minutes")["code"] == "forbidden"
    assert shell.json("runner", "policy", "--remove", "--standby", "S-*")["standby"] == []
    at.set_policy(admin, 403, no_paid_minutes=True, paid_exceptions=["octo/a", "octo/b"])
    at.set_policy(admin, no_paid_minutes=True, paid_exceptions=["octo/a:ci.yml"])
    at.set_policy(admin, 403, no_paid_minutes=True, paid_exceptions=["octo/a"])
    at.set_policy(site.token("owner", repositories=[at.name]), 403)
    at.set_policy(status=400, paid_exceptions=["octo/*"])
    version = site.api("GET", "/actions/policy")["version"]
    at.set_policy(status=409, version=version - 1)
    form = {"version": version, "no_paid_minutes": "false"}
    assert "Only an owner" in text_of(at.admin.send_form("/ci/set-policy", **form))
    assert "write OWNER/NAME" in text_of(at.admin.send_form("/ci/set-policy", **form, controlled="app"))
    assert not at.set_policy()["no_paid_minutes"]
    assert site.api("GET", "/audit-log")["entries"][0]["action"] == "placement.policy"


@pytest.mark.console
@pytest.mark.slow_servers
def test_an_admin_previews_requests_approves_runs_and_reverts_in_a_browser(at):
    at.repo.files |= workflows(other=one_job("macos-latest") + f"    name: {MARKUP}\n")
    at.sync()
    with chromium() as browser, window(browser) as page:

        def click(name):
            page.get_by_role("button", name=name, exact=True).click()

        sign_in(page, at.site, "admin")
        page.get_by_role("link", name="Settings", exact=True).click()
        page.get_by_role("link", name="CI policy").click()
        page.get_by_label("Standby runners").fill("spare\r\n\r\nattic")
        click("Save")
        expect(page.get_by_text("Saved.")).to_be_visible()
        assert not serious_violations(page)

        page.get_by_role("link", name="Placement", exact=True).click()
        expect(page.get_by_role("group", name="Jobs")).to_contain_text(MARKUP)
        page.get_by_label("Move to the labels").fill("spare")
        click("Preview")
        expect(page.get_by_text("The CI policy refuses it")).to_be_visible()
        expect(page.get_by_role("button", name="Request this change")).to_have_count(0)
        page.get_by_label("Move to the labels").fill(BOX)
        click("Preview")
        expect(page.get_by_role("row", name="Moves")).to_contain_text(f"ubuntu-latest → {BOX}")
        assert not serious_violations(page)
        page.get_by_label("Reason").fill(MARKUP)
        click("Request this change")
        heading = page.get_by_role("heading", level=1)
        expect(heading).to_contain_text("Awaits approval")
        expect(page.locator("dd", has_text=MARKUP)).to_be_visible()
        click("Approve for one hour")
        expect(heading).to_contain_text("Approved")
        assert not at.repo.variable_writes
        click("Run it")
        expect(heading).to_contain_text("Watching")
        assert at.repo.variables == {NAME: BOX}

        at.repo.run(on_box(), at=ago(-5))
        at.sync()
        page.set_viewport_size(PHONE)
        page.reload()
        expect(page.get_by_role("group", name="Watched jobs")).to_contain_text("Landed")
        assert not serious_violations(page) and page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        for step in ("Request a revert", "Approve for one hour", "Run it"):
            click(step)
        expect(heading).to_contain_text("Watching")
        assert at.repo.variable_writes == [(NAME, BOX), (NAME, None)]
