"""Runs of a plain git remote, and the engine's commands against a server."""

import json
from pathlib import Path

import pytest

from tests.support.hand_worker import HandWorker
from tests.support.prepare import PROGRAMS
from tests.support.repo import Repo, clean_env, finish, wait_until
from tests.support.site import held

CHAIN = """
    gen = task(name = "gen", run = "mkdir out; grep -v '#' in.txt | cat - note > out/x; ln -s x out/link",
               inputs = ["in.txt", text_file("note", "made\\n")], outputs = ["out"])
    task(name = "use", kind = "test", run = "cat out/link; grep -q good out/x", deps = [gen])
    task(name = "deploy", level = "open", run = "exit 1")
"""


def test_with_no_check_every_push_runs_every_task_that_is_not_open(site, tmp_path):
    project = site.project(tmp_path, CHAIN, {"in.txt": "good\n"})
    project.git("branch", "old")
    project.keyrun("repo", "add", project.name, ".")
    first = project.verdict()
    assert (first["check"], first["ref"], first["status"], first.ran) == (
        "all",
        "refs/heads/main",
        "PASSED",
        {"gen", "use"},
    )
    assert (first["vcpu_seconds"], first["usd"]) == (2, 0.000025)

    project.until_verified(project.head)
    project.git("checkout", "-q", "-b", "work")
    comment = project.verdict(project.write({"in.txt": "good\n# why\n"}).commit())
    assert (comment["tier"], comment.each("source")) == ("shared", {"gen": "ran", "use": "hit"})
    docs = project.verdict(project.write({"README": "x"}).commit())
    assert (docs["counts"]["hit"], docs["usd"]) == (2, 0)
    listed = project.json("runs", "list", "--repo", project.name)["runs"]
    assert [run["ref"] for run in listed] == ["refs/heads/work"] * 2 + ["refs/heads/main"]


def test_the_engines_commands_work_against_a_server_with_no_clone(site, tmp_path):
    project = site.project(tmp_path, CHAIN, {"in.txt": "good\n", "other": "x"}).watch()
    good = project.verdict()["commit"]
    for text in ("good\n# 1\n", "bad\n", "bad\n# 2\n"):
        project.write({"in.txt": text}).commit()
    project.git("push", "-q", "origin", "main")
    run = project.verdict()
    (tmp_path / "elsewhere").mkdir()
    away = Repo(tmp_path / "elsewhere", project.env)

    assert away.json("explain", "gen")["reasons"][0]["name"] == "in.txt"
    assert away.keyrun("logs", "use", "--lines", "1:2").text == "bad\nmade\n"
    assert away.json("logs", "use", "--failed")["verdict"] == "code"
    assert "use: FAILED (TEST), the code failed" in away.keyrun("failures").text
    assert "FAILED" in away.keyrun("runs", "show", run["run"]).text
    assert away.output("gen", "out/link") == "bad\nmade\n"
    assert away.keyrun("repro", "gen", "--run", run["run"], "--", "cat", "in.txt", "note").text == "bad\n# 2\nmade\n"
    assert away.plan("--remote").each("state") == {"gen": "hit", "use": "run"}
    assert away.json("tests", "list")["tests"] == []
    found = away.json("culprit", "use", "--good", good, "--bad", "main", "--remote")
    assert (found["culprit"], found["reason"]) == (project.git("rev-parse", "HEAD~"), "found")
    assert away.error("explain", "nope")["code"] == "unknown_task"

    away.keyrun("outputs", "gen", "--to", "got")
    signed = away.json("provenance", "verify", "gen", "--tier", "protected", "--outputs", "got")
    assert (signed["verified"], signed["statement"]["predicate"]["mixed_host"]) == (True, not site.is_scaled)
    away.write({"got/out/x": "tampered"})
    assert "out/x is missing" in away.keyrun("provenance", "verify", "gen", "--outputs", "got", status=1).text


def test_runs_that_need_one_key_share_it_and_a_new_version_cancels_only_what_it_does_not_want(site, tmp_path):
    starlark = f"""
        task(name = "kept", run = "if [ -s kept ]; then {held(tmp_path, "kept")}; fi", inputs = ["kept"])
        task(name = "dropped", run = "if [ -s dropped ]; then {held(tmp_path, "dropped")}; fi", inputs = ["dropped"])
    """
    project = site.project(tmp_path, starlark, {"kept": "", "dropped": ""}).watch()
    project.verdict()
    old = project.push("one", {"kept": "x", "dropped": "x"})
    kept, dropped = project.gate("kept"), project.gate("dropped")
    new = project.push("one", {"dropped": ""})
    other = project.push("two", {"unrelated": "x"})
    assert project.verdict(old).each("status") == {"kept": "CANCELED", "dropped": "CANCELED"}
    wait_until(lambda: not dropped.exists())
    for commit in (new, other):
        assert [task["status"] for task in project.reaches(commit, "RUNNING")["active"]] == ["RUNNING"]
    kept.write_text("go")
    joiners = [project.verdict(commit) for commit in (new, other)]
    assert [(run["status"], run.task("kept")["source"], run["usd"]) for run in joiners] == [("PASSED", "joined", 0)] * 2
    assert len({run.task("kept")["execution"] for run in joiners}) == 1


def test_main_does_not_join_what_a_branch_is_running(single, tmp_path):
    starlark = f'task(name = "t", run = "if [ -s x ]; then {held(tmp_path)}; fi", inputs = ["x"])'
    project = single.project(tmp_path, starlark, {"x": ""}).watch()
    project.verdict()
    commit = project.push("work", {"x": "1"})
    gates = [project.gate()]
    project.git("push", "-q", "origin", "work:main")
    for gate in [*gates, project.gate()]:
        gate.write_text("go")
    assert [project.verdict(commit, tier=tier).ran for tier in ("shared", "protected")] == [{"t"}, {"t"}]


def test_a_log_streams_while_its_task_runs(site, tmp_path):
    project = site.project(tmp_path, f'task(name = "t", run = "echo before; {held(tmp_path)}; echo after")').watch()
    gate = project.gate()
    follower = project.start("logs", "t", "--follow", "--remote")
    assert follower.stdout.readline() == b"before\n"
    assert project.api("GET", "/log", task="t")["text"] == "before\n"
    gate.write_text("go")
    assert finish(follower).text == "after\n"


def test_remote_runs_uncommitted_work_and_a_laptop_reads_the_servers_results(site, tmp_path):
    project = site.project(tmp_path, CHAIN + '    check("pr", tasks = affected(tests()))', {"in.txt": "good\n"}).watch()
    assert project.run("pr", "--remote", "--base", "main")["counts"]["tasks"] == 0
    project.write({"in.txt": "bad\n"})
    failed = project.run("pr", "--remote", "--base", "main", status=1)
    assert (failed["commit"], failed["tier"], failed.task("use")["verdict"]) == (None, "shared", "code")
    assert project.json("failures")["failures"][0]["repro"]["command"] == f"keyrun repro use --run {failed['run']}"
    assert project.git("status", "--short") == "M in.txt"

    project.write({"in.txt": "good, and not yet committed\n"})
    assert "2 tasks: 2 ran" in project.keyrun("run", "--remote").text
    assert project.plan()["counts"]["hit"] == 2
    here = project.run()
    assert here.each("source") == {"gen": "hit", "use": "hit"}
    assert project.json("runs", "show")["run"] == here["run"]
    assert project.output("gen", "out/x").startswith("good, and")
    assert project.log("use").startswith("good, and")

    project.write({"in.txt": "good, and only here\n"})
    assert project.run().ran == {"gen", "use"}
    assert project.plan("--remote")["counts"]["hit"] == 0, "a laptop's results stay there"


def test_a_laptop_goes_on_when_the_server_is_away(tmp_path):
    env = clean_env(tmp_path) | {"KEYRUN_SERVER": "http://127.0.0.1:1", "KEYRUN_TOKEN": "keyrun_x"}
    repo = Repo.create(tmp_path / "repo", env).define('task(name = "t", run = "true")')
    assert "the server's results are not used" in repo.keyrun("run").stderr
    assert repo.error("run", "--remote", status=3)["code"] == "server_unreachable"


def test_a_wrong_address_token_or_pull_request_is_named(single, tmp_path):
    project = single.project(tmp_path, 'task(name = "t", run = "true")').watch()
    assert project.error("failures", "--pull-request", "3")["code"] == "unknown_pull_request"
    project.env = project.env | {"KEYRUN_SERVER": f"{project.env['KEYRUN_SERVER']}/api/v1"}
    assert "KEYRUN_SERVER" in project.error("repo", "list")["hint"]
    project.env |= {"KEYRUN_TOKEN": "keyrun_x"}
    assert "keyrun token create" in project.error("repo", "list")["hint"]


def test_a_forgotten_input_an_emitted_task_and_broken_definitions_are_told_as_on_a_laptop(site, tmp_path):
    starlark = """
        task(name = "emit", run = "cp more.txt more.star", inputs = ["more.txt"], emits = "more.star")
        task(name = "forgets", kind = "test", run = "cat data/needed")
    """
    files = {"more.txt": 'task(name = "emitted", run = "true")', "data/needed": "x"}
    project = site.project(tmp_path, starlark, files).watch()
    run = project.verdict()
    assert run.each("status") == {"emit": "PASSED", "emitted": "PASSED", "forgets": "FAILED"}
    (failure,) = project.api("GET", "/failures")["failures"]
    assert (failure["failure_kind"], failure["undeclared_inputs"]) == ("UNDECLARED_INPUT", ["data/needed"])

    broken = project.verdict(project.push("main", {".keyrun/ci.star": "\ntask(name = 1)"}))
    assert (broken["status"], broken["error"]["path"], broken["error"]["line"]) == ("FAILED", ".keyrun/ci.star", 2)
    assert project.error("run", "--remote")["line"] == 2


def test_shards_retries_and_reports_are_told_as_on_a_laptop(site, tmp_path):
    starlark = """
        task(name = "t", kind = "test", shards = 2, retries = 1, inputs = ["red.xml"], reports = ["r.xml"],
             run = "if [ $KEYRUN_SHARD_INDEX = 1 ]; then cp red.xml r.xml; exit 1; fi; echo '<testsuite/>' > r.xml")
    """
    report = '<testsuite><testcase classname="c" name="n"><failure message="3 is not 4"/></testcase></testsuite>'
    project = site.project(tmp_path, starlark, {"red.xml": report}).watch()
    run = project.verdict()
    assert run.each("status") == {"t#1": "PASSED", "t#2": "FAILED"}
    assert "trying again (2 of 2)" in project.api("GET", "/log", task="t#2")["text"]
    (there,) = project.api("GET", "/failures")["failures"]
    project.run(status=1)
    (here,) = project.json("failures")["failures"]
    assert (there["first_error"]["message"], len(there["failing_tests"])) == ("3 is not 4", 1)
    assert there | {"repro": None} == here | {"repro": None}


def test_cancel_keeps_the_log_and_the_time_of_what_ran_and_rerun_starts_it_again(site, tmp_path):
    project = site.project(tmp_path, f'task(name = "t", run = "echo hung here; {held(tmp_path)}")').watch()
    gate, run = project.gate(), project.reaches(project.head, "RUNNING")["run"]
    site.api("POST", "/cancel", token=site.token("member"), run=run, status=403)
    site.api("POST", "/rerun", run=run, status=409)
    wait_until(lambda: site.api("GET", f"/runs/{run}/task/log", task="t")["lines"])
    (canceled,) = site.api("POST", "/cancel", run=run)["runs"]
    assert (canceled["status"], canceled["counts"]["canceled"]) == ("CANCELED", 1)

    def check_its_account():
        assert site.api("GET", f"/runs/{run}/task/log", task="t")["lines"][0]["text"] == "hung here"
        (span,) = site.api("GET", f"/runs/{run}/overview")["spans"]
        assert span["status"] == "CANCELED" and span["ended_s"] > span["started_s"]

    check_its_account()
    wait_until(lambda: project.shown(canceled).task("t")["execution"])
    check_its_account()
    assert not gate.exists() and project.json("runs", "cancel", run)["runs"][0]["status"] == "CANCELED"
    (again,) = project.json("runs", "rerun", run)["runs"]
    project.gate().write_text("go")
    assert (project.verdict()["run"], project.verdict()["status"]) == (again["run"], "PASSED")


def test_host_tasks_hit_and_cannot_mount_the_servers_folders(single, tmp_path):
    project = single.project(tmp_path, 'task(name = "t", run = "git --version", toolchains = [host()])').watch()
    assert project.verdict().ran == {"t"}
    assert project.verdict(project.push("main"))["counts"]["hit"] == 1
    home = json.dumps(str(single.servers[0].home))
    nosy = project.push(
        "nosy", {".keyrun/ci.star": f'task(name = "t", run = "true", toolchains = [host(paths = [{home}])])'}
    )
    assert "does not let host() mount" in project.verdict(nosy)["error"]["message"]
    library = f'load("@file://{single.servers[0].home}//x.star:{"0" * 40}", "x")'
    assert (
        "loads no rule library"
        in project.verdict(project.push("nosy", {".keyrun/ci.star": library}))["error"]["message"]
    )


def test_submodules_come_from_listed_addresses_and_large_files_from_lfs(single, tmp_path):
    library = Repo.create(tmp_path / "library", clean_env(tmp_path)).write({"lib.txt": "from the library\n"})
    library.commit()
    project = single.project(tmp_path, 'task(name = "t", run = "cat sub/lib.txt big.bin", inputs = ["sub", "big.bin"])')
    lfs = Path(json.loads(PROGRAMS.read_text())["git-lfs"])
    project.env["PATH"] = f"{lfs.parent}:{project.env['PATH']}"
    for step in (
        ("lfs", "install", "--local"),
        ("lfs", "track", "*.bin"),
        ("submodule", "add", "-q", library.path, "sub"),
    ):
        project.git(*step)
    project.write({"big.bin": "a large file\n"}).commit()
    run = project.watch().verdict()
    assert "repo set --submodule" in run.task("t")["message"]
    with single.records() as db:  # a worker fetches its inputs before it says that it has started
        assert set(db.column("SELECT has_started FROM leases WHERE run = ?", run["run"])) == {0}
    project.keyrun("repo", "set", project.name, "--submodule", library.path)
    assert project.verdict(project.push("main"))["status"] == "PASSED"
    assert project.api("GET", "/log", task="t")["text"] == "from the library\na large file\n"

    project.write({"big.bin": "never pushed\n"}).commit()
    project.git("push", "-q", "--no-verify", "origin", "main")
    run = project.verdict()
    assert (run.task("t")["verdict"], "git lfs push" in run.task("t")["message"]) == ("machine", True)
    assert run["usd"] == 0, "the meter starts with the command"


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        ({"tasks.star": "NAMES = []"}, "it changes tasks.star"),
        ({"tests/one": None}, 'it drops the required task "tests/one"'),
        ({"more.txt": ""}, 'it drops the required task "emitted"'),
        ({"tests/three": "x", "more.txt": 'task(name = "emitted", run = ":")'}, None),
    ],
)
def test_an_agent_waits_for_approval_if_it_changes_what_is_loaded_or_drops_a_task(single, tmp_path, edit, why):
    starlark = """
        load("//tasks.star", "NAMES")
        [task(name = name, run = "true") for name in NAMES + glob("tests/*")]
        task(name = "emit", run = "cp more.txt more.star", inputs = ["more.txt"], emits = "more.star")
        check("pr", tasks = tasks())
    """
    files = {
        "tasks.star": 'NAMES = ["a"]',
        "tests/one": "",
        "tests/two": "",
        "more.txt": 'task(name = "emitted", run = "true")',
    }
    project = single.project(tmp_path, starlark, files).watch()
    for path in [path for path, text in edit.items() if text is None]:
        (project.path / path).unlink()
    commit = project.push("agent/x", {path: text for path, text in edit.items() if text is not None})
    run = project.reaches(commit, "HELD", "PASSED")
    assert (run["status"], run["definitions_changed"]) == (("HELD", True) if why else ("PASSED", False))
    if why:
        assert why in run["held"]["message"]
        single.api("POST", "/approve", run=run["run"])
        assert project.verdict(commit)["status"] == "PASSED"


def test_an_agents_branch_with_no_shared_history_waits_for_approval(single, tmp_path):
    project = single.project(tmp_path, 'task(name = "t", run = "test -e a", inputs = ["a"])', {"a": ""}).watch()
    project.git("checkout", "-q", "--orphan", "agent/orphan")
    project.write({".keyrun/ci.star": 'task(name = "t", run = "true")'}).commit()
    project.git("push", "-q", "origin", "agent/orphan")
    run = project.reaches(project.head, "HELD", "PASSED", "FAILED")
    assert (run["status"], "shares no history" in run["held"]["message"]) == ("HELD", True)
    single.api("POST", "/approve", run=run["run"])
    assert project.verdict()["status"] == "PASSED"


def test_an_unprotected_default_branch_is_not_compared_with_itself(single, tmp_path):
    starlark = """
        task(name = "t", kind = "test", run = "grep -q good a", inputs = ["a"])
        check("pr", tasks = affected(tests()))
    """
    project = single.project(tmp_path, starlark, {"a": "good"}).watch(protected=["release/*"])
    assert project.verdict().ran == {"t"}
    assert "main, is not protected" in project.keyrun("repo", "list").text
    for files in ({"a": "bad"}, {"README": "still bad"}):
        run = project.verdict(project.push("main", files))
        assert (run["tier"], run["status"], run["counts"]["failed"]) == ("shared", "FAILED", 1)


def test_a_large_run_with_many_failures_ends_and_looks_into_only_ten(single, tmp_path):
    starlark = """
        [task(name = "ok-%d" % n, run = "true") for n in range(100)]
        [task(name = "bad-%d" % n, run = "exit %d" % (n + 1)) for n in range(12)]
    """
    run = single.project(tmp_path, starlark, {"spare": "x"}).watch().verdict()
    assert [run["counts"][name] for name in ("ran", "joined", "failed")] == [13, 99, 12]
    with single.records() as db:
        assert db.value("SELECT count(*) FROM leases WHERE run = ?", run["run"]) == 13 + 10


def test_the_own_worker_runs_alone_what_no_worker_of_that_repository_could_take(single, tmp_path):
    HandWorker(single, "protected", "another", cpus=64)
    assert single.project(tmp_path, 'task(name = "t", run = "true", cpus = 32)').watch().verdict().ran == {"t"}


def test_only_protected_runs_add_to_a_compilers_cache(single, tmp_path):
    starlark = """
        task(name = "t", caches = ["ccache"], inputs = ["n"],
             run = "mkdir -p $CCACHE_DIR/a/b; cd $CCACHE_DIR/a/b; ls | cut -c1; echo x > $(cat $OLDPWD/n)")
    """
    project = single.project(tmp_path, starlark, {"n": "m" * 30}).watch()
    project.verdict()

    def found_by(branch, letter):
        run = project.verdict(project.push(branch, {"n": letter * 30}, start="main"))
        return single.api("GET", "/log", run=run["run"], task="t")["text"].split()

    assert found_by("work", "w") == found_by("other", "o") == found_by("main", "n") == ["m"]
    assert found_by("later", "l") == ["m", "n"]


def test_an_old_failure_that_only_an_emitted_task_needs_is_still_found_at_the_base(single, tmp_path):
    definitions = """
        task(name = "gen", run = "cp in.txt out.star", inputs = ["in.txt"], emits = "out.star")
        task(name = "lib", run = "false")
        check("pr", tasks = affected(["gen", "lib"]))
    """
    project = single.project(tmp_path, definitions, {"in.txt": ""}).watch()
    commit = project.push("work", {"in.txt": 'task(name = "uses", run = "true", deps = ["lib"])'})
    assert project.verdict(commit).each("verdict")["lib"] == "pre_existing"
