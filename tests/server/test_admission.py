"""Lanes and budgets, through a server."""

import time

from keyrun.admission.budgets import day_of
from keyrun.ci.rows import JOBS, RUNS, WANTS
from tests.support.github_site import OnGitHub
from tests.support.hand_worker import HandWorker
from tests.support.repo import wait_until
from tests.support.site import Site

TWO = """
    task(name = "a", run = "cat a", inputs = ["a"])
    task(name = "b", run = "cat b", inputs = ["b"])
"""
FILES = {"a": "0", "b": "0"}


def test_at_its_cap_a_session_is_held_while_hits_flow_and_others_run(site, tmp_path):
    project = site.project(tmp_path, TWO, FILES).watch()
    project.verdict()
    session = f"s-{project.name}"
    project.keyrun("budget", "set", "session", session, "0", "--per", "total")
    trailers = f"Work\n\nKeyrun-Session: {session}\nKeyrun-Campaign: {project.name}"
    commit = project.push("agent/one", {"a": "1"}, trailers)
    held = project.reaches(commit, "HELD")
    assert (held["lane"], held["held"]["reason"], held["held"]["remaining_usd"]) == ("agents", "budget", 0.0000125)
    assert (held.each("source"), [(t["task"], t["status"]) for t in held["active"]]) == ({"b": "hit"}, [("a", "HELD")])
    assert held["run"] in project.keyrun("budget", "show").text
    assert project.verdict(project.push("agent/docs", {"README": "x"}, trailers, "main"))["counts"]["hit"] == 2
    assert project.verdict(project.push("person", {"b": "1"}, start="main")).ran == {"b"}

    site.api("PUT", "/budgets", body={"kind": "session", "name": session, "period": "total", "usd": 1})
    assert project.verdict(commit).ran == {"a"}
    spent = {(b["kind"], b["period"]): b["spent_usd"] for b in site.api("GET", "/budgets", run=held["run"])["budgets"]}
    assert [spent[kind, "total"] for kind in ("session", "campaign", "project")] == [0.0000125, 0.0000125, 0.00005]


def test_a_tokens_budget_holds_its_run_until_the_next_day_unless_a_person_pays_for_the_key(single, tmp_path):
    project = single.project(tmp_path, TWO, FILES).watch()
    project.verdict()
    agent = project.using(KEYRUN_TOKEN=single.token("agent", name=project.name, session="from-the-token"))
    single.api("PUT", "/budgets", body={"kind": "agent", "name": project.name, "period": "day", "usd": 0.00002})
    assert agent.write({"a": "1"}).run("--remote").ran == {"a"}
    held = agent.write({"a": "2", "b": "2"}).run("--remote", status=4)
    assert (held["status"], held["held"]["remaining_usd"]) == ("HELD", 0.000025)
    assert "from-the-token" in [budget["name"] for budget in agent.json("budget", "show")["budgets"]]

    assert project.run("a", "--remote").ran == {"a"}
    wait_until(lambda: project.shown(held).each("source") == {"a": "joined"})
    with single.records() as db:
        db.execute("UPDATE spending SET day = ? WHERE name = ?", (day_of(time.time()) - 1, project.name))
    assert project.reaches(None, "PASSED", run=held["run"]).ran == {"b"}


def test_with_a_thousand_agents_changes_queued_and_their_floor_met_a_person_takes_the_next_slot(bare, tmp_path):
    project = bare.project(tmp_path, 'task(name = "t", run = "cat a", inputs = ["a"])', FILES).watch()
    worker = HandWorker(bare, "shared", project.name, cpus=2, memory=8 << 30)
    run = project.reaches(project.push("agent/0", {"a": "agent"}), "QUEUED")["run"]
    wait_until(lambda: project.shown({"run": run})["active"])
    with bare.records() as db, db.transaction():  # planning each of them would take minutes
        (want,) = WANTS.select(db, "run = ?", run)
        job, row = JOBS.get(db, want.job), RUNS.get(db, run)
        manifest = db.value("SELECT manifest FROM job_manifests WHERE job = ?", job.id)
        names = [f"{project.name}-{number}" for number in range(1000)]
        RUNS.insert(db, *(row._replace(id=name) for name in names))
        JOBS.insert(db, *(job._replace(id=name, key=name) for name in names))
        WANTS.insert(db, *(want._replace(run=name, job=name) for name in names))
        db.executemany("INSERT INTO job_manifests VALUES (?, ?)", [(name, manifest) for name in names])
    first, _ = worker.claim(), worker.claim()
    commit = project.push("person", {"a": "person"}, start="main")
    wait_until(lambda: project.reaches(commit, "QUEUED")["active"])
    assert worker.try_claim() is None
    worker.finish(first)
    worker.finish(worker.claim())
    assert project.verdict(commit).ran == {"t"}
    assert worker.claim(), "and then the agents go on"


def test_a_lanes_cap_and_the_prices_come_from_the_settings(tmp_path):
    settings = {"lanes": {"agents": {"cap": 1}}, "prices": {"vcpu_hour_usd": 3.6}, "worker": {"enabled": False}}
    with Site(tmp_path / "site", **settings) as site:
        project = site.project(tmp_path, TWO + '    task(name = "wide", run = "true", cpus = 2)', FILES).watch()
        worker = HandWorker(site, "shared", project.name, cpus=8, memory=64 << 30)
        commit = project.push("agent/x")
        for _ in range(2):
            assignment = worker.claim()
            assert worker.try_claim() is None
            worker.finish(assignment, seconds=0.001)
        run = project.verdict(commit)
        assert (run["usd"], run.ran) == (0.002, {"a", "b"})
        assert "larger than the cap of the agents lane" in run.task("wide")["message"]


def test_a_task_that_has_changed_itself_is_leased_before_one_that_only_follows(single, tmp_path):
    definitions = """
        task(name = "lib", run = "cp x lib", inputs = ["x"], outputs = ["lib"])
        task(name = "app", run = "sleep 0.2; cp lib app", deps = ["lib"], outputs = ["app"], cpus = 4)
        task(name = "app-test", run = "cat app", deps = ["app"])
        task(name = "lib-test", run = "cmp x lib", inputs = ["x"], deps = ["lib"], cpus = 4)
    """
    project = single.project(tmp_path, definitions, {"x": "1"}).watch()
    runs = project.verdict(), project.verdict(project.push("main", {"x": "2"}))
    with single.records() as db:
        orders = [db.column("SELECT task FROM leases WHERE run = ? ORDER BY granted_at", run["run"]) for run in runs]
    assert [order[1] for order in orders] == ["app", "lib-test"]


def test_an_agents_push_and_the_pull_request_that_follows_it_get_one_run(hub, tmp_path):
    with Site(tmp_path / "site", await_pull_request="1h") as site:
        hosted = OnGitHub(site, hub, tmp_path)
        project, main = hosted.project, hosted.project.head
        hosted.status(main, "keyrun/merged (push)", "success")
        project.git("push", "-q", "origin", "main:agent/a")
        hosted.announce_push("agent/a", main)
        with site.records() as db:
            wait_until(lambda: db.value("SELECT 1 FROM changes WHERE branch = 'agent/a'"))
        of_agent, of_person = (project.push(name, {"t.sh": f": {name}"}, start="main") for name in ("agent/a", "b"))
        hosted.announce_push("b", of_person)
        project.verdict(of_person)
        for branch, commit in (("agent/a", of_agent), ("b", of_person)):
            hosted.announce_pull(hub.open_pull(hosted.slug, branch))
            hosted.status(commit, "keyrun/verdict", "success")
        assert [len(project.runs(commit)) for commit in (of_agent, of_person)] == [1, 2]
        assert set(hub.statuses(hosted.slug, of_agent)) == {"keyrun/pr", "keyrun/verdict"}
        assert set(hub.statuses(hosted.slug, main)) == {"keyrun/merged (push)"}


def test_an_agents_push_that_no_pull_request_follows_gets_its_own_run(single, hub, tmp_path):
    hosted = OnGitHub(single, hub, tmp_path)
    hosted.announce_push("agent/a", commit := hosted.project.push("agent/a", {"t.sh": ": alone"}))
    hosted.status(commit, "keyrun/pr (push)", "success")
