"""The console, in real Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import DESKTOP, PHONE, chromium, laptop_console, serious_violations, sign_in, window
from tests.support.repo import Repo, clean_env, finish, wait_until
from tests.support.services import free_port
from tests.support.site import Server, Site, held

pytestmark = pytest.mark.console

TWO = """
    task(name = "a", run = "cat a", inputs = ["a"])
    task(name = "b", run = "cat b", inputs = ["b"])
"""
FILES = {"a": "0", "b": "0"}
MARKUP = "<img/src=x/onerror=alert(1)>\"'&amp;"


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running, and other tests start their own."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with window(browser, permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page


def heading(page):
    return page.get_by_role("heading", level=1)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def press(page, target):
    """Reaches it with the Tab key, as somebody without a mouse must."""
    for _ in range(80):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            assert target.evaluate("element => getComputedStyle(element).outlineStyle") != "none"
            return page.keyboard.press("Enter")
    raise AssertionError(f"{target} cannot be reached by keyboard")


def test_first_use_leads_from_the_printed_link_to_a_first_run(page, tmp_path):
    with Site(tmp_path / "site") as site:
        server, project = site.servers[0], site.project(tmp_path, TWO, FILES)
        assert page.goto(site.url).status == 401
        page.goto(printed := wait_until(lambda: next((line["link"] for line in server.lines if "link" in line), None)))
        assert not serious_violations(page)
        page.get_by_label("Your name").fill("First")
        button(page, "Sign in").click()
        expect(heading(page)).to_have_text("Welcome to keyrun")
        assert not serious_violations(page)

        address = page.get_by_label("Address", exact=True)
        address.fill(f"{project.path}-misspelt")
        button(page, "Add the repository").click()
        expect(page.get_by_role("alert")).to_contain_text("Check the address")
        expect(address).to_have_value(f"{project.path}-misspelt")
        address.fill(f" {project.path}/ ")
        address.press("Enter")
        expect(heading(page)).to_have_text(project.name)
        expect(page.get_by_role("row", name="all on main")).to_contain_text("Passed")
        link(page, "all on main").click()
        expect(page.locator("#headline")).to_contain_text(re.compile(r"2 tasks\s*2 ran"))
        actors = {entry["action"]: entry["actor"] for entry in site.api("GET", "/audit-log")["entries"]}
        assert actors["repo.add"].startswith("First (p-")

        assert page.goto(printed).status == 404
        server.stop()
        server.start().ready()
        wait_until(lambda: sum("listening" in line["message"] for line in server.lines) == 2)
        page.goto(site.url)
        expect(heading(page)).to_have_text("Runs")
        assert sum("link" in line for line in server.lines) == 1


def test_a_run_goes_live_from_queued_to_failed_and_is_rerun(browser, page, single, tmp_path):
    gate = held(tmp_path)
    script = f"printf '\\033[32mcompiling\\033[0m\\n'; {gate}; echo 'main.c:3:1: error: no such thing'; exit 1"
    starlark = f"""
        task(name = "lib", run = "echo 1 > lib", outputs = ["lib"])
        task(name = "wide", run = "cat wide; {held(tmp_path, "wide")}", inputs = ["wide"], cpus = 4)
        task(name = "app", run = {json.dumps(script)}, inputs = ["main.c"], deps = ["lib"])
        check("pr", tasks = ["lib", "app"])
        check("merged", tasks = ["lib"], post_merge = True)
    """
    project = single.project(tmp_path, starlark, {"main.c": "1\n2\n3\n", "wide": ""}).watch()
    project.verdict()
    single.api("POST", "/runs", body={"repo": project.name, "targets": ["wide"]})
    wide = project.gate("wide")
    sign_in(page, single, "member")
    page.goto(f"{single.url}/runs?repo={project.name}")
    project.push("work", {"main.c": "1\n2\nthree\n"})
    link(page, "pr on work").click()
    expect(heading(page)).to_contain_text("Queued")
    expect(page.locator("#active")).to_contain_text("is busy")
    with window(browser, storage_state=page.context.storage_state()) as other:
        other.goto(f"{single.url}/queue")
        expect(other.locator("#lane-people").get_by_role("row", name="app")).to_contain_text("waiting for its turn")
        link(other, "app").click()
        expect(other.locator("#page")).to_contain_text("It has printed nothing yet")
        other.get_by_label("Search the log").fill("half typed")
        page.evaluate("window.isSamePage = true")

        wide.write_text("go")
        expect(heading(page)).to_contain_text("Running")
        expect(other.locator("#L1 .fg2")).to_have_text("compiling")
        project.gate().write_text("go")
        expect(other.locator("#log .marked", has_text="no such thing")).to_be_visible()
        expect(other.get_by_label("Search the log")).to_have_value("half typed")
        expect(other.get_by_label("Search the log")).to_be_focused()
    failure = page.locator("#failures article")
    expect(failure).to_contain_text("The code failed")
    expect(failure.locator(".first-error")).to_have_text("main.c:3 error: no such thing")
    while not heading(page).get_by_text("Failed").count():  # it is executed again to find whose fault it is
        for each in single.servers[0].home.glob(f"server/workers/*/sessions/*/task-*/files/gate-{project.unique}"):
            each.write_text("go")
        page.wait_for_timeout(100)
    assert page.evaluate("window.isSamePage") and page.title().startswith("Failed")
    expect(page.locator("#headline")).to_contain_text("1 hit, 1 ran; 1 failed")
    expect(page.locator("#graph .node")).to_contain_text(["1 hit", "critical"])
    expect(page.locator("#tasks").get_by_role("row", name="app")).to_contain_text("shared")
    run = page.url.rpartition("/")[2]
    press(page, failure.get_by_role("button"))
    expect(failure.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == f"keyrun repro app --run {run}"

    page.reload()
    press(page, button(page, "Re-run"))
    expect(heading(page)).to_contain_text("Running")
    assert page.url.rpartition("/")[2] == project.runs()[0]["run"] != run
    page.locator("#active").get_by_role("link", name="app").click()
    button(page, "Cancel the run").click()
    expect(heading(page)).to_contain_text("Canceled")


def test_a_held_budget_is_previewed_and_raised_and_a_viewer_is_refused(browser, page, single, tmp_path):
    project = single.project(tmp_path, TWO, FILES).watch()
    project.verdict()
    single.api("PUT", "/budgets", body={"kind": "session", "name": project.name, "period": "day", "usd": 0})
    commit = project.push("agent/one", {"a": "1", "b": "1"}, f"Work\n\nKeyrun-Session: {project.name}")
    run = f"{single.url}/runs/{project.reaches(commit, 'HELD')['run']}"
    sign_in(page, single, "admin")
    page.goto(run)
    press(page, link(page, "Raise the budget"))
    cap, outcome = page.get_by_label("New cap"), page.get_by_role("row", name="agent/one")
    expect(cap).to_have_value("0.01")
    for amount, said in (("0", "Stays held"), ("0.00002", "Starts, and is held again"), ("$0.50", "Released")):
        cap.fill(amount)
        cap.press("Enter")
        expect(outcome).to_contain_text(said)
    assert project.runs(commit)[0]["status"] == "HELD"

    with window(browser) as viewer:
        sign_in(viewer, single, "viewer")
        viewer.goto(run)
        expect(viewer.locator(".notice")).to_contain_text("Held for budget")
        assert viewer.locator("main form[method=post]").count() == 0
        assert link(viewer, "Raise the budget").count() == link(viewer, "Settings").count() == 0
        # With a form of their own making, which has their own valid CSRF token.
        viewer.evaluate("action => { document.forms[0].action = action; document.forms[0].submit() }", f"{run}/cancel")
        expect(heading(viewer)).to_have_text("Not allowed")
        expect(viewer.get_by_role("main")).to_contain_text("Your role is viewer, so you may not cancel a run")
        assert viewer.goto(page.url).status == viewer.goto(f"{single.url}/tokens").status == 403
    assert project.runs(commit)[0]["status"] == "HELD"

    button(page, "Set a cap of $0.50").click()
    expect(page.get_by_role("status").first).to_contain_text("Saved")
    page.goto(run)
    expect(heading(page)).to_contain_text("Passed")


def awkward_project(site, folder):
    report = '<testsuite><testcase name="slow" time="2"/><testcase name="&lt;img src=x onerror=alert(2)&gt;">'
    report += '<failure message="&lt;script&gt;alert(3)&lt;/script&gt;"/></testcase></testsuite>'
    log = "".join(f"\x1b[{code}mcolour\x1b[0m " for code in (1, 2, *range(30, 38), *range(40, 48), "31;44", "2;41"))
    log += (
        "\n</div><script>alert(4)</script> \x1b]8;;javascript:alert(5)\x07click\x1b]8;;\x07 \x1b[2J\x1b]0;title\x07\n"
    )
    log += "".join(f"line {n}\n" for n in range(3, 1000)) + "error: <img src=x onerror=alert(6)>\n" + "after\n" * 1000
    starlark = f"""
        task(name = "page", run = "mkdir out; cp in/* out", inputs = ["in"], outputs = ["out"])
        task(name = {json.dumps(MARKUP)}, run = "cat log; cp report report.xml; test ! -e in/bad", kind = "test",
             inputs = ["log", "report", "in"], deps = ["page"], reports = ["report.xml"])
        task(name = "{"long-name/" * 19}", run = "cat in/*", inputs = ["in"])
        task(name = "same", run = "true")
    """
    files = {"log": log, "report": "<testsuite/>", "in/x.html": "<script>alert(7)</script>"}
    project = site.project(folder, starlark, files).watch()
    project.verdict()
    return project, project.verdict(project.push(MARKUP, {"report": report, "in/bad": "", "in/\x1b[31m<b>": ""}))["run"]


def test_every_page_keeps_markup_as_text_and_is_accessible_in_both_themes_and_at_phone_width(page, single, tmp_path):
    project, run = awkward_project(single, tmp_path)
    single.api("PUT", "/budgets", body={"kind": "session", "name": MARKUP, "period": "day", "usd": 0})
    waiting = project.reaches(
        project.push("agent/x", {"in/y": ""}, f"Work\n\nKeyrun-Session: {MARKUP}", "main"), "HELD"
    )
    page.on("dialog", lambda dialog: pytest.fail(dialog.message))
    sign_in(page, single, "owner")

    page.goto(f"{single.url}/runs/{run}")
    expect(heading(page)).to_contain_text(f"all on {MARKUP}")
    expect(page.locator("#failures")).to_contain_text("<img src=x onerror=alert(2)>")
    expect(page.locator("#tasks")).to_contain_text("input in/\\x1b[31m<b> added")
    page.locator("#failures").get_by_role("link", name=MARKUP).click()
    expect(heading(page)).to_contain_text(MARKUP)
    task = page.url
    expect(page.locator("#log .marked", has_text="error: <img src=x onerror=alert(6)>")).to_be_attached()
    assert page.locator("#log > div").count() == 300 and page.evaluate("log.scrollTop") > 0
    page.get_by_label("Search the log").fill("<SCRIPT>")
    page.keyboard.press("Enter")
    expect(page.locator("#log .marked > span")).to_have_text("</div><script>alert(4)</script> click")
    page.locator("#L7 > a").click()
    page.reload()
    expect(page.locator("#log .marked > span")).to_have_text("line 7")
    outputs = f"{single.url}/runs/{run}/task?task=page&tab=outputs"
    page.goto(outputs)
    with page.expect_download() as download:
        link(page, "out/x.html").click()
    assert download.value.path().read_text() == "<script>alert(7)</script>" and page.url == outputs

    page.goto(f"{single.url}/runs/{waiting['run']}")
    budget = link(page, "Raise the budget").evaluate("link => link.href")
    about_it = (f"{path}repo={project.name}" for path in ("repo?", "runs?", "tests?show=slow&", "hit-rate?"))
    paths = [f"runs/{run}", f"runs/{waiting['run']}", *about_it, "repos", "queue", "budgets", "workers", "tokens"]
    addresses = [f"{single.url}/{path}" for path in (*paths, "people", "settings", "audit-log", "nowhere")]
    addresses += [f"{task}&{query}" for query in ("find=colour", "tab=tests", "tab=key", "tab=history")]
    for address in (*addresses, outputs, budget):
        assert page.goto(address).status == (404 if "nowhere" in address else 200)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.locator("main img, main script, main [href^='javascript']").count() == 0, address
        assert "\x1b" not in page.content(), address
        wordless = page.locator(".status").evaluate_all("all => all.filter(each => !each.textContent.trim())")
        assert len(wordless) == page.locator(".gantt .status + .unseen").count(), address
        for scheme, size in (("light", DESKTOP), ("dark", PHONE)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size(size)
            assert not serious_violations(page), (address, scheme)
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], address


def test_people_sign_in_through_gitea_and_get_the_role_of_their_team(page, gitea_server, tmp_path):
    org, port = f"org{free_port()}", free_port()
    gitea_server.user("bob")
    gitea_server.api("POST", "/orgs", username=org)
    team = gitea_server.api("POST", f"/orgs/{org}/teams", name="Platform", permission="read", units=["repo.code"])
    gitea_server.api("PUT", f"/teams/{team['id']}/members/bob")
    callback = f"http://127.0.0.1:{port}/sign-in/forge/callback"
    app = gitea_server.api(
        "POST", "/user/applications/oauth2", name=org, redirect_uris=[callback], confidential_client=True
    )
    (tmp_path / "secret").write_text(f"{app['client_secret']}\n")
    provider = {"kind": "gitea", "url": gitea_server.url, "client_id": app["client_id"]}
    provider |= {"client_secret_file": str(tmp_path / "secret")}
    provider["roles"] = {"admin": [f"group:{org}/Platform"], "viewer": [f"group:{org}"], "owner": ["user:alice"]}
    site = Site(tmp_path / "site", sign_in={"forge": provider}, worker={"enabled": False})
    site.servers = [Server(tmp_path / "site" / "server", site.env, site.settings, port)]
    with site:
        page.goto(f"{site.url}/runs?status=FAILED")
        assert not serious_violations(page)
        link(page, "Sign in with Gitea").click()
        page.locator("#user_name").fill("bob")
        page.locator("#password").fill(gitea_server.password)
        page.keyboard.press("Enter")
        page.locator("#authorize-app").click()
        expect(page.locator(".who")).to_contain_text("bob admin")
        assert page.url == f"{site.url}/runs?status=FAILED"
        button(page, "Sign out").click()
        expect(heading(page)).to_have_text("Sign in")


def test_a_laptops_runs_are_live_and_can_be_canceled_and_rerun(page, tmp_path):
    starlark = """
        task(name = "a", run = "cp a out", inputs = ["a"], outputs = ["out"])
        task(name = "b", run = "echo so far; while [ -s b ]; do sleep 0.1; done; cat out", inputs = ["b"], deps = ["a"])
    """
    repo = Repo.create(tmp_path / "repo", clean_env(tmp_path))
    repo.define(starlark, FILES).commit()
    with laptop_console(repo) as url:
        root = url.partition("sign-in")[0]
        assert [page.goto(address).status for address in (root, f"{root}runs", f"{url}x")] == [401] * 3
        page.goto(url)
        expect(page.locator("#page")).to_contain_text("No runs yet")
        running = repo.start("run")
        link(page, "All tasks").click()
        page.locator("#active").get_by_role("link", name="b", exact=True).click()
        expect(page.locator("#log")).to_contain_text("so far")
        button(page, "Cancel the run").click()
        finish(running, 130)
        expect(heading(page)).to_contain_text("Canceled")

        repo.write({"b": ""})
        button(page, "Re-run").click()
        expect(heading(page)).to_contain_text("Passed")
        expect(page.locator("#headline")).to_contain_text("1 hit, 1 ran")
        expect(page.locator("#tasks").get_by_role("row", name="Passed b")).to_contain_text("this machine")
        assert not serious_violations(page)
        page.goto(f"{page.url}/task?task=a")
        button(page, "Run it afresh").click()
        expect(page.locator("#tasks")).to_contain_text("--rerun was given")
        for title, said in (("Tests", "No test"), ("Hit rate", "The task was new")):
            link(page, title).click()
            expect(page.locator("#page")).to_contain_text(said)
