"""Servers and workers that die or stop in the middle of a run."""

import hashlib
import os
import signal
import threading
from contextlib import ExitStack

import pytest

from keyrun.ci.rows import CHANGES
from keyrun.ci.wakes import Wakes
from keyrun.store.locks import FileLock
from tests.support.github_site import OnGitHub
from tests.support.repo import wait_until
from tests.support.site import Site, held

PRICE_OF_A_SECOND = 12_500
"""In nano-dollars, at $0.045 an hour."""


def chain(folder):
    return f"""
        first = task(name = "first", run = "mkdir out; date +%N > out/n; {held(folder)}", outputs = ["out"])
        task(name = "second", run = "cat out/n", deps = [first])
    """


def assert_charged_once(project, run, executions):
    """Each execution that gave a result has one charge, no other lease has any, and no estimate is left over."""
    with project.site.records() as db:
        leases = db.execute("SELECT ending, cost, vcpu_seconds FROM leases WHERE run = ?", (run["run"],))
    assert [ending for ending, cost, _ in leases if cost] == ["finished"] * executions
    total = sum(seconds for _, _, seconds in leases) * PRICE_OF_A_SECOND / 1e9
    spent = [each["spent_usd"] for each in project.api("GET", "/budgets")["budgets"]]
    assert [run["usd"], *spent] == [total] * 3
    return [ending for ending, _, _ in leases]


def test_a_killed_server_loses_no_run_and_doubles_no_charge(site, tmp_path):
    project = site.project(tmp_path, chain(tmp_path)).watch()
    gate = project.gate()
    for server in site.servers:
        server.stop()
    for server in site.servers:
        server.start()
    for server in site.servers:
        server.ready()
    # A server's own worker dies with it. Any other goes on, and its task is not run again.
    (gate if site.is_scaled else project.gate()).write_text("go")
    run = project.verdict()
    assert (run["status"], run.ran, len(project.runs())) == ("PASSED", {"first", "second"}, 1)
    assert assert_charged_once(project, run, 2).count("lost") == (0 if site.is_scaled else 1)


def test_the_other_server_takes_over_what_a_killed_one_was_doing(scaled, tmp_path):
    project = scaled.project(tmp_path, 'task(name = "t", run = "cat x", inputs = ["x"])', {"x": "0"}).watch()
    project.verdict()
    doomed, heir = scaled.servers
    slow = "[n for n in range(3000) for m in range(10000) if m < 0]\n"  # so that it is caught planning
    starlark = (project.path / ".keyrun/ci.star").read_text()
    project.write({".keyrun/ci.star": f"{starlark}\n{slow}", "x": "1"})
    project.env["KEYRUN_SERVER"] = doomed.url
    # Ended and not paused, as a paused server may hold the writers' turn.
    heir.stop()
    client = project.start("run", "--remote")
    try:
        with scaled.records() as db:
            query = """SELECT 1 FROM wakes JOIN dbos.workflow_status ON workflow_uuid = workflow
                       WHERE kind = 'run' AND status = 'PENDING' """
            wait_until(lambda: db.value(query))
    finally:
        doomed.stop()
        client.kill()
        client.communicate()
        earlier = len(heir.lines)
        heir.start().ready()
    try:
        run = project.reaches(None, "PASSED", "FAILED", check="remote")
        assert (run["status"], run.ran) == ("PASSED", {"t"})
        assert any("taking over" in line["message"] for line in heir.lines[earlier:])
    finally:
        doomed.start().ready()


def test_a_killed_workers_task_runs_again_elsewhere_and_is_charged_once(scaled, tmp_path):
    project = scaled.project(tmp_path, chain(tmp_path))
    doomed = scaled.worker_for("protected")
    project.watch().gate()
    doomed.stop()
    spare = scaled.add_worker("protected")
    gate = project.gate()
    assert spare.home in gate.parents
    gate.write_text("go")
    run = project.verdict()
    assert (run["status"], run.ran) == ("PASSED", {"first", "second"})
    assert assert_charged_once(project, run, 2).count("lost") == 1


def test_a_worker_that_comes_back_too_late_is_not_believed(scaled, tmp_path):
    project, late = scaled.project(tmp_path, chain(tmp_path)), scaled.worker_for("protected")
    stale = project.watch().gate()
    late.process.send_signal(signal.SIGSTOP)
    try:
        stale.write_text("go")
        spare = scaled.add_worker("protected")
        gate = project.gate()
    finally:
        late.process.send_signal(signal.SIGCONT)
    wait_until(lambda: any("holds no live lease" in line["message"] for line in late.lines))
    gate.write_text("go")
    run = project.verdict()
    assert project.api("GET", "/provenance", task="first")["worker"] == spare.name
    assert_charged_once(project, run, 2)
    assert spare.stop(signal.SIGTERM) == 0


def test_sigterm_drains_a_worker_and_a_second_one_hands_its_tasks_back(scaled, tmp_path):
    starlark = f"""
        task(name = "a", run = "{held(tmp_path, "a")}")
        task(name = "b", run = "{held(tmp_path, "b")}")
        task(name = "deploy", level = "open", run = "{held(tmp_path, "deploy")}")
        task(name = "later", run = "true", deps = ["a"])
        check("merged", tasks = tasks(), post_merge = True)
    """
    project, worker = scaled.project(tmp_path, starlark), scaled.worker_for("protected")
    project.watch()
    gate, *_ = [project.gate(name) for name in ("a", "b", "deploy")]
    worker.process.send_signal(signal.SIGTERM)
    wait_until(
        lambda: (worker.name, "draining") in [(w["name"], w["state"]) for w in scaled.api("GET", "/workers")["workers"]]
    )
    gate.write_text("go")

    def active():
        return {task["task"]: task["status"] for task in project.reaches(project.head, "RUNNING")["active"]}

    wait_until(lambda: active() == {"b": "RUNNING", "deploy": "RUNNING", "later": "QUEUED"})
    assert worker.stop(signal.SIGTERM) == 0
    scaled.add_worker("protected")
    project.gate("b").write_text("go")
    run = project.verdict()
    assert run.each("verdict") == {"a": "passed", "b": "passed", "later": "passed", "deploy": "machine"}


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("rot")])
def test_outputs_that_the_server_has_lost_are_made_again(single, tmp_path, damage):
    starlark = """
        gen = task(name = "gen", run = "cp seed out", inputs = ["seed"], outputs = ["out"])
        [task(name = n, run = "cmp out want #" + n, inputs = ["want", "n"], deps = [gen]) for n in ("a", "b", "c")]
    """
    project = single.project(tmp_path, starlark, {"seed": str(tmp_path), "want": str(tmp_path), "n": "1"}).watch()
    project.verdict()
    digest = hashlib.sha256(str(tmp_path).encode()).hexdigest()
    for copy in single.servers[0].home.glob(f"server/**/blobs/*/{digest}"):
        damage(copy)
    run = project.verdict(project.push("main", {"n": "2"}))
    assert (run["status"], run.ran) == ("PASSED", {"gen", "a", "b", "c"})


def test_a_lost_blob_that_a_task_makes_again_is_sent_again(single, tmp_path):
    starlark = f'task(name = "t", run = "echo {tmp_path} > out", inputs = ["n"], outputs = ["out"])'
    project = single.project(tmp_path, starlark, {"n": "1"}).watch()
    listing = project.verdict().task("t")["outputs"]
    (copy,) = single.servers[0].home.glob(f"server/blobs/*/{listing}")
    copy.unlink()
    assert project.verdict(project.push("main", {"n": "2"})).each("verdict") == {"t": "passed"}
    assert copy.exists()


def test_a_servers_damaged_copy_gives_way_to_the_buckets(scaled, tmp_path):
    starlark = f'task(name = "t", run = "printf {tmp_path} > out", outputs = ["out"])'
    run = scaled.project(tmp_path, starlark).watch().verdict()
    digest = hashlib.sha256(str(tmp_path).encode()).hexdigest()
    (copy,) = (copy for server in scaled.servers for copy in server.home.glob(f"server/blobs/*/{digest}"))
    copy.write_text("rot")
    for _ in scaled.servers:
        assert scaled.request("POST", f"/runs/{run['run']}/blobs", json={"digests": [digest]}).text.endswith(
            str(tmp_path)
        )


def test_a_post_that_is_overtaken_does_not_leave_the_forge_behind(single, hub, tmp_path):
    on, answer = OnGitHub(single, hub, tmp_path), hub.answer
    is_held, is_overtaken, has_landed = threading.Event(), threading.Event(), threading.Event()

    def late(method, target, headers, data):
        if b'"keyrun/verdict"' not in data or is_held.is_set():
            return answer(method, target, headers, data)
        is_held.set()
        is_overtaken.wait(60)
        try:
            return answer(method, target, headers, data)
        finally:
            has_landed.set()

    hub.answer = late
    commit, _ = on.open("work", {"t.sh": held(tmp_path)})
    gate = on.project.gate()
    assert is_held.wait(60)
    with single.records() as db:  # as when another server takes this one for dead
        db.execute("DELETE FROM wakes WHERE kind = 'report' AND subject = ?", (f"{on.project.name} {commit}",))
        gate.write_text("go")
        on.status(commit, "keyrun/verdict", "success")
        wait_until(lambda: not db.value("SELECT 1 FROM wakes WHERE subject = ?", f"{on.project.name} {commit}"))
    is_overtaken.set()
    assert has_landed.wait(60)
    on.status(commit, "keyrun/verdict", "success")


def test_the_lock_that_a_killed_git_left_in_a_mirror_is_cleared(single, tmp_path):
    project = single.project(tmp_path, f'task(name = "t", run = "true # {tmp_path}")').watch()
    project.verdict()
    refs = single.servers[0].home.glob("server/mirrors/*.git/refs/heads/main")
    (lock,) = (ref.with_suffix(".lock") for ref in refs if ref.read_text().strip() == project.head)
    lock.touch()
    os.utime(lock, (0, 0))
    assert project.verdict(project.push("main"))["status"] == "PASSED"


def test_a_pull_request_whose_git_objects_were_lost_is_fetched_and_merged_again(single, hub, tmp_path):
    on, home = OnGitHub(single, hub, tmp_path), single.servers[0].home
    commit, number = on.open("work", {"t.sh": f"true # {tmp_path}"}, announce=False)
    on.project.push("main", {"other": "1"}, start="main")
    on.announce_pull(number)
    run = on.project.verdict(commit, pull_request=number)
    with single.records() as db:
        (change,) = CHANGES.select(db, "tested = ?", run["tested_commit"])
    for file in (f"blobs/*/{change.pack}", f"mirrors/*/objects/{change.tested[:2]}/{change.tested[2:]}"):
        (copy,) = home.glob(f"server/{file}")
        copy.unlink()
    assert on.project.api("POST", "/plan", body={"repo": on.project.name, "pull_request": number})["counts"]["hit"] == 1


def test_one_repositorys_slow_fetch_holds_no_other_up(single, tmp_path):
    starlark = 'task(name = "t", run = "true")'
    slow = single.project(tmp_path, starlark).watch()
    slow.verdict()
    with single.records() as db, ExitStack() as fetching:
        for mirror in single.servers[0].home.glob("server/mirrors/*.git"):
            fetching.enter_context(FileLock.take(f"{mirror}.lock"))
        (change,) = CHANGES.select(db, "repository = ?", slow.name)
        for number in range(8):  # as many pull requests do, each of which has to fetch
            waiting = change._replace(id=f"{change.id}-{number}", kind="pull_request", target="main", is_prepared=False)
            CHANGES.insert(db, waiting._replace(ref=f"refs/pull/{number}/head", tier="shared"))
            Wakes(db).wake("change", waiting.id)
        wait_until(lambda: any("still being fetched" in line["message"] for line in single.servers[0].lines))
        assert single.project(tmp_path, starlark).watch().verdict()["status"] == "PASSED"


def test_a_run_outlives_a_database_that_was_away(tmp_path, postgres, minio):
    database = postgres.new_database()
    with Site(tmp_path / "site", database=database, minio=minio, lease="1m") as site:
        site.may_log_errors = True
        project = site.project(tmp_path, chain(tmp_path)).watch()
        gate = project.gate()
        with postgres.refusing(database):
            assert site.api("GET", "/runs", status=503)["error"]["code"] == "database_unavailable"
            assert site.http.get(f"{site.url}/healthz").status_code == 503
            gate.write_text("go")
            wait_until(
                lambda: any(
                    line.get("status") == 503 and "/leases/" in line["path"]
                    for each in site.servers
                    for line in each.lines
                )
            )
            pushed = project.push("work", {".keyrun/ci.star": 'task(name = "own", run = "true")'})
        for server in site.servers:
            server.ready()
        run = project.verdict(project.git("rev-parse", "main"))
        assert (run["status"], run.ran) == ("PASSED", {"first", "second"})
        assert project.verdict(pushed).ran == {"own"}
        with site.records() as db:
            assert db.column("SELECT ending FROM leases") == ["finished"] * 3
