"""The console over plain HTTP: who may do what, its forms, and the values that it shares with the API."""

import io
import re
import tarfile
from html import unescape

import pytest
from fastapi.routing import iter_route_contexts

from keyrun.console.pages import (
    access,
    actions,
    budgets,
    cache,
    fleet,
    lists,
    merges,
    placement,
    pools,
    repos,
    run,
    shadow,
    sign_in,
    task,
)
from tests.support.browser import person, text_of
from tests.support.hand_worker import HandWorker
from tests.support.repo import wait_until

ROLES = ("viewer", "member", "admin", "owner")
LEAST_ROLE = {
    None: ["GET /sign-in", "POST /sign-in", "GET /sign-in/{name}", "GET /sign-in/{name}/callback"],
    "viewer": [
        *("GET /", "GET /runs", "GET /runs/{run}", "GET /runs/{run}/task", "GET /runs/{run}/log", "GET /tests"),
        *("GET /runs/{run}/outputs", "GET /hit-rate", "GET /repos", "GET /repo", "GET /queue", "GET /workers"),
        *("GET /budgets", "POST /sign-out", "GET /ci", "GET /ci/verdict"),
        *("GET /ci/placement", "GET /ci/placements/{number}", "GET /cache", "GET /cache-writer"),
        *("GET /pools", "GET /pool-jobs", "GET /pool-jobs/{job}"),
        *("GET /shadow", "GET /verified", "GET /clusters", "GET /deliveries", "GET /deliveries/{number}"),
    ],
    "member": [
        *("POST /runs/{run}/cancel", "POST /runs/{run}/rerun", "POST /ci/sync", "POST /ci/rerun"),
        "POST /explain-difference",
        *("POST /ci/request-placement", *(f"POST /ci/placements/{{number}}/{s}" for s in ("run", "cancel", "revert"))),
    ],
    "admin": [
        *("POST /runs/{run}/approve", "POST /add-repo", "POST /set-repo", "POST /remove-repo", "POST /set-secret"),
        *("POST /delete-secret", "GET /budget", "POST /set-budget", "GET /tokens", "POST /create-token"),
        *("POST /revoke-token", "GET /people", "POST /invite", "POST /end-sign-in", "GET /settings", "GET /audit-log"),
        *("GET /ci/settings", "POST /ci/set-costs", "POST /ci/set-machine", "POST /ci/remove-machine"),
        *("POST /ci/placements/{number}/approve", "GET /ci/policy", "POST /ci/set-policy"),
        *("POST /purge-cache-writer", "POST /resolve-incident", "POST /resume-verified"),
        *("POST /deliveries/{number}/approve", "POST /deliveries/{number}/cancel"),
    ],
    "owner": ["POST /github-app"],
}
CHAIN = """
    task(name = "lib", run = "mkdir -p out/empty; cp src/* out; chmod +x out/lib; ln -s lib out/link; sleep 0.2",
         inputs = ["src"], outputs = ["out"])
    task(name = "app", run = "cat out/lib; seq 1000", deps = ["lib"], env = {"MODE": read_file("mode")})
    task(name = "docs", run = "cat docs", inputs = ["docs"])
"""
FILES = {"src/lib": "1\n", "src/é <x>.html": "<script></script>", "docs": "1", "mode": "fast"}


@pytest.fixture(scope="module")
def owner(single):
    with person(single, "owner") as client:
        yield client


def test_each_page_and_form_takes_its_role_and_a_form_also_a_person_on_this_site(single):
    modules = access, actions, budgets, cache, fleet, lists, merges, placement, pools, repos, run, shadow, sign_in, task
    routes = (each for module in modules for each in iter_route_contexts(module.pages.router.routes))
    found = {f"{verb} {each.path_format}" for each in routes for verb in each.methods - {"HEAD"}}
    assert found == {route for listed in LEAST_ROLE.values() for route in listed}
    guarded = [(*re.sub(r"\{\w+\}", "nothing", each).split(), least) for least in ROLES for each in LEAST_ROLE[least]]
    guarded.sort(key=lambda each: each[1] == "/sign-out")
    worker = single.token("worker", tier="shared")
    for method, path, _ in guarded:
        for token, allowed in ((None, {401}), (worker, {403}), (single.owner, {200, 303, 400, 404})):
            response = single.http.request(method, single.url + path, headers={"authorization": f"Bearer {token}"})
            assert response.status_code in ({403} if token and method == "POST" else allowed), (path, token)
            assert "default-src 'none'; script-src 'self';" in response.headers["content-security-policy"]
    for role in ROLES:
        with person(single, role) as client:
            assert client.get("/api/v1/runs").status_code == 401, "the API takes no cookie"
            for method, path, least in guarded:
                if method == "POST":
                    elsewhere = {"sec-fetch-site": "same-site"}, {"origin": "http://127.0.0.1:1"}, {"origin": "null"}
                    forged = [client.post(path, data={"csrf": client.csrf}, headers=each) for each in elsewhere]
                    forged += [client.post(path), client.post(path, data={"csrf": "é"})]
                    assert {each.status_code for each in forged} == {403}, path
                # An address that cannot be used, so that a form which is let in does nothing.
                response = client.send_form(path, url="?") if method == "POST" else client.get(path)
                may = ROLES.index(role) >= ROLES.index(least)
                assert response.status_code in ({200, 303, 400, 404} if may else {403}), (role, path, text_of(response))
            assert client.get("/runs").status_code == 401


def test_a_run_is_explained_by_the_same_values_in_the_api_and_on_its_pages(site, tmp_path):
    project = site.project(tmp_path, CHAIN, FILES).watch()
    first = project.verdict()["run"]
    second = project.verdict(project.push("work", {"src/lib": "2\n", "mode": "slow"}))
    runs = f"/runs/{second['run']}"

    def api(path, **query):
        return site.api("GET", runs + path, **query)

    whole = api("/overview")
    assert whole["counts"] == second["counts"] | {"running": 0, "waiting": 0}
    assert (whole["critical_path"], whole["usd"]) == (["lib", "app"], second["usd"])
    assert [(node["kind"], node["task"]) for node in whole["nodes"]] == [
        ("hits", None),
        ("task", "lib"),
        ("task", "app"),
    ]
    phases = {phase["name"]: phase["seconds"] for phase in whole["phases"]}
    assert list(phases)[:2] == ["fetching", "planning"] and phases["running"] >= 0.2
    assert sum(phases.values()) == pytest.approx(whole["elapsed_s"], abs=0.01)
    rows = {row["task"]: row for row in api("/tasks")["tasks"]}
    assert (whole["saved_s"], whole["saved_usd"] > 0) == (rows["docs"]["duration_s"], True)
    assert {name: row["tier"] for name, row in rows.items()} == {"lib": "shared", "app": "shared", "docs": "protected"}
    assert rows["lib"]["worker"] == project.api("GET", "/provenance", task="lib", run=second["run"])["worker"]
    for query, total, listed in (({"show": "hits"}, 1, ["docs"]), ({"name": "PP"}, 1, ["app"]), ({"name": "%"}, 0, [])):
        assert (api("/tasks", **query)["total"], list(api("/tasks", **query).each("source"))) == (total, listed)
    assert list(api("/tasks", offset=2, limit=1).each("source")) == ["docs"]

    change = api("/task/key-change", task="app")
    assert (change["previous"]["run"], [each["field"] for each in change["differences"]]) == (
        first,
        ["deps", "env MODE"],
    )
    assert change["differences"][1] == {"field": "env MODE", "before": "fast", "after": "slow"}
    assert [each["name"] for each in api("/task/key-change", task="lib")["files"]] == ["src/lib"]
    history = api("/task/history", task="docs")["runs"]
    assert [(each["ref"], each["source"]) for each in history] == [
        ("refs/heads/work", "hit"),
        ("refs/heads/main", "ran"),
    ]
    for query, numbers in (({}, (702, 1001)), ({"around": 500}, (460, 759)), ({"first": 1000}, (1000, 1001))):
        lines = api("/task/log", task="app", **query)["lines"]
        assert (lines[0]["number"], lines[-1]["number"], lines[0]["text"]) == (*numbers, str(numbers[0] - 1))
    found = api("/task/search", task="app", text="9")
    assert (found["matches"][0]["number"], len(found["matches"]), found["next_line"]) == (10, 100, 560)
    rate = project.api("GET", "/hit-rate", days=2)
    assert (rate["hit_rate"], [(each["name"], each["misses"]) for each in rate["inputs"]]) == (0.1667, [("src/lib", 2)])

    wanted = [({"branch": "work"}, 1), ({"author": second["author"].upper()}, 1), ({"status": "PASSED"}, 2)]
    wanted += [({"status": "FAILED"}, 0), ({"branch": "main", "author": second["author"]}, 0)]
    with person(site, "viewer") as viewer:
        for query, count in wanted:
            answer = site.request("GET", "/runs", params={"repo": project.name, **query}).json()
            listed = [each["run"] for each in answer["runs"]]
            page = viewer.get("/runs", params={"repo": project.name, "pull_request": "", **query})
            assert re.findall('<tr id="(.*?)"', page.text) == listed and len(listed) == count
        assert "3 tasks 1 hit, 2 ran" in text_of(page := viewer.get(runs)) and "input src/lib changed" in text_of(page)
        for path in (
            "/queue",
            "/budgets",
            "/workers",
            "/repos",
            "/tests",
            "/hit-rate",
            f"{runs}/task?task=app&tab=key",
        ):
            assert viewer.get(path).status_code == 200

        one = viewer.get(f"{runs}/outputs", params={"task": "lib", "path": "out/é <x>.html"})
        archive, log = (viewer.get(f"{runs}/{what}", params={"task": "lib"}) for what in ("outputs", "log"))
        assert viewer.get(f"{runs}/outputs", params={"task": "lib", "path": "../docs"}).status_code == 404
    assert (one.text, one.headers["content-disposition"]) == (
        "<script></script>",
        "attachment; filename*=UTF-8''%C3%A9%20_x_.html",
    )
    for response in (one, archive, log):
        assert response.headers["content-type"] == "application/octet-stream"
        assert response.headers["content-security-policy"].endswith("sandbox")
    with tarfile.open(fileobj=io.BytesIO(archive.content)) as files:
        assert files.getnames() == ["out", "out/empty", "out/lib", "out/link", "out/é <x>.html"]
        assert (files.extractfile("out/link").read(), files.getmember("out/lib").mode) == (b"2\n", 0o755)
    assert len(project.json("runs", "list", "--branch", "work", "--status", "passed")["runs"]) == 1


def test_a_miss_names_its_input_though_the_task_is_emitted_or_failed_on_main(single, owner, tmp_path):
    starlark = """
        task(name = "emitter", run = "cp more out.star", inputs = ["more"], emits = "out.star")
        task(name = "red", run = "cat a; false", inputs = ["a"])
        task(name = "push", run = "true", level = "open")
        task(name = "after", run = "true", deps = ["push"])
    """
    more = 'task(name = "emitted", run = "cat a", inputs = ["a"])'
    project = single.project(tmp_path, starlark, {"a": "1", "more": more}).watch()
    project.verdict()
    run = project.verdict(project.push("work", {"a": "2"}))
    assert run.reasons("emitted") == run.reasons("red") == [("input", "a")]

    def page(task):
        return owner.get(f"/runs/{run['run']}/task", params={"task": task}).text

    assert "whatever they do: push" in page("after") and "whatever they do" not in page("emitted")
    assert "Re-run" in page("red")
    project.verdict(project.push("work", {"a": "3"}))
    assert "Re-run" not in page("red")


def test_each_waiting_task_says_why(tmp_path, bare):
    starlark = "[task(name = n, run = 'cat ' + n, inputs = [n]) for n in 'ab'.elems()]"
    project = bare.project(tmp_path, starlark, {"a": "", "b": ""}).watch()

    def reasons(count):
        def listed():
            lanes = bare.api("GET", "/queue")["lanes"]
            found = [(lane["lane"], t["why"], t["other_runs"]) for lane in lanes for t in lane["tasks"] if t["task"]]
            return len(found) == count and set(found)

        return wait_until(listed)

    none = "waiting for a worker of the protected tier with linux/amd64, 1 cpus, 4 GiB; none is online"
    assert reasons(2) == {("main", none, 0)}
    worker = HandWorker(bare, "protected", project.name)
    assert reasons(2) == {("main", "waiting for its turn", 0)}
    worker.claim()
    assert reasons(1) == {("main", "waiting for its turn: hand is busy", 0)}
    bare.api("PUT", "/budgets", body={"kind": "project", "name": project.name, "period": "total", "usd": 0.001})
    short = f"waiting for the total budget of project {project.name}, which has too little left for it"
    assert reasons(1) == {("main", short, 0)}


def test_a_preview_counts_shared_work_once_and_names_the_budget_that_would_still_hold(site, tmp_path):
    project = site.project(tmp_path, "task(name = 'a', run = 'cat a', inputs = ['a'])", {"a": ""}).watch()
    project.verdict()
    budget = {"kind": "campaign", "name": project.name, "period": "day"}
    site.api("PUT", "/budgets", body=budget | {"usd": 0})
    site.api("PUT", "/budgets", body={"kind": "session", "name": project.name, "period": "total", "usd": 0})
    trailers = f"Work\n\nKeyrun-Campaign: {project.name}"
    for branch, more in (("one", ""), ("two", ""), ("own", f"\nKeyrun-Session: {project.name}")):
        project.reaches(project.push(f"agent/{branch}", {"a": branch}, trailers + more, "main"), "HELD")
    project.git("push", "-q", "origin", "agent/one:agent/twin")
    wait_until(lambda: len(project.runs(status="HELD")) == 4)
    each = project.runs(status="HELD")[0]["held"]["remaining_usd"]

    def outcomes(**usd):
        shown = site.api("GET", "/budgets/preview", **budget, **usd)
        assert shown["enough_usd"] == pytest.approx(3 * each)
        return {run["ref"].rpartition("/")[2]: run["held_by"] for run in shown["runs"]}

    campaign, session = (
        f"the {which} {project.name}" for which in ("daily budget of campaign", "total budget of session")
    )
    assert outcomes(usd=each) == {"one": None, "twin": None, "two": campaign, "own": campaign}
    assert outcomes() == {"one": None, "twin": None, "two": None, "own": session}
    site.api("PUT", "/budgets", body=budget | {"usd": None})
    wait_until(lambda: len(project.runs(status="PASSED")) == 4)
    assert [run["held"]["budget"]["kind"] for run in project.runs(status="HELD")] == ["session"]


def test_forms_take_text_as_people_type_it_and_lose_none_when_refused(single, owner, tmp_path):
    starlark = """
        task(name = "deploy", run = 'printf %s "$KEY" | wc -c | tee out', outputs = ["out"],
             level = "open", secrets = ["KEY"])
        check("merged", tasks = ["deploy"], post_merge = True)
    """
    project = single.project(tmp_path, starlark).watch()
    repo = {"repo": project.name}
    project.verdict()

    def send(path, query=None, status=303, **form):
        response = owner.send_form(path, query, **form)
        assert response.status_code == status, text_of(response)
        return response

    send(
        "/set-repo", repo, default_branch="main", protected="main\r\n", ignored=" wip/* \r\n\r\ntmp", agent_branches=""
    )
    policy = single.api("GET", "/repos")["repositories"][0]["policy"]
    assert (policy["protected"], policy["ignored"], policy["agent_branches"]) == (None, ["wip/*", "tmp"], [])
    refused = send("/set-repo", repo, 400, ignored="kept/<1>", submodules="nowhere", token="not-shown-again")
    assert "kept/&lt;1&gt;</textarea>" in refused.text and "not-shown-again" not in refused.text
    refused = send("/set-secret", repo, 400, name="lower", task="deploy", value="not-shown-again")
    assert 'value="lower"' in refused.text and "not-shown-again" not in refused.text
    send("/set-secret", repo, name="KEY", task="deploy", value=" one\r\ntwo\r\n")
    send(f"/runs/{project.verdict()['run']}/rerun")
    passed = project.verdict(status="PASSED")["run"]
    assert owner.get(f"/runs/{passed}/outputs", params={"task": "deploy", "path": "out"}).text == "8\n"
    with person(single, "member") as member:
        assert member.get(f"/runs/{passed}/outputs", params={"task": "deploy"}).status_code == 403
        assert "may not read outputs" in member.get(f"/runs/{passed}/task?task=deploy&tab=outputs").text
        assert member.send_form(f"/runs/{passed}/rerun").status_code == 403
        assert "Re-run" not in member.get(f"/runs/{passed}").text
    send("/delete-secret", repo | {"name": "KEY", "task": "deploy", "branch": "main"})
    assert project.api("GET", "/secrets")["secrets"] == []

    made = send("/create-token", None, 200, name=" bot ", role="agent", repositories=f"{project.name}, other", tier="")
    token = re.search(r"keyrun_[\w-]+", made.text)[0]
    info = single.api("GET", "/token", token)
    assert (info["name"], info["repositories"], info["expires_at"]) == ("bot", ["other", project.name], None)
    assert token not in owner.get("/tokens").text
    send("/revoke-token", {"token": info["id"]})
    single.api("GET", "/token", token, 401)

    refused = owner.get("/budget", params={"kind": "agent", "name": "x", "period": "day", "usd": "1,50"})
    assert refused.status_code == 400 and 'value="1,50"' in refused.text and "set-budget" not in refused.text
    send("/set-repo", repo, default_branch="main", agent_branches="agent/*")
    held = project.reaches(project.push("agent/lax", {".keyrun/more.star": ""}), "HELD")
    send(f"/runs/{held['run']}/approve")
    assert single.api("GET", "/audit-log")["entries"][0]["actor"].startswith("The owner (p-")
    setup = owner.get(send("/github-app", url="http://127.0.0.1:1").headers["location"].removeprefix("."))
    assert 'action="http://127.0.0.1:1/settings/apps/new?state=' in unescape(setup.text)
    send("/remove-repo", repo)
    assert owner.get("/repo", params=repo).status_code == 404


def test_no_address_makes_a_page_fail(single, owner, tmp_path):
    project = single.project(tmp_path, CHAIN, FILES).watch()
    runs = f"/runs/{project.verdict()['run']}"
    sound = {"task": "app", "repo": project.name, "kind": "agent", "name": "a", "period": "day"}
    sound["writer"] = single.api("POST", "/cache/tokens", body={"repo": "any", "token_class": "fork"})["writer"]
    for path, name in (("/cache", "repo"), ("/cache", "days"), ("/cache-writer", "writer")):
        for value in ("\x00", "9" * 30, "2147483647"):
            assert owner.get(path, params=sound | {name: value}).status_code in (200, 400, 404), (path, name, value)
    names = "task tab line first find find_from offset show name path repo branch author pull_request before days usd"
    for path in (runs, f"{runs}/task", f"{runs}/outputs", "/runs", "/tests", "/hit-rate", "/budget", "/audit-log"):
        for value in ("\x00", "9" * 30, "2147483647"):
            for name in names.split():
                response = owner.get(path, params=sound | {name: value})
                assert response.status_code in (200, 400, 404), (path, name, value)
    for path in ("/runs/%ff", "/runs/%00/task?task=%ff", "/static/..%2fapp.py", "/sign-in?link=%ff", "/runs/"):
        assert owner.get(path).status_code == 404
