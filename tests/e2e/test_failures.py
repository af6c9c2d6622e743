import json
import re
import sqlite3
from contextlib import closing

import pytest

from keyrun.db.schema import MIGRATIONS
from tests.support.browser import laptop_console, text_of
from tests.support.repo import finish, wait_until
from tests.support.servers import serve
from tests.support.services import loopback_client

UNITTEST = """
task(name = "t", kind = "test", run = "python -m unittest -v", inputs = ["*.py"],
     toolchains = [toolchain("python@3.13")])
"""
CASES = "import unittest\nclass T(unittest.TestCase):\n"
CHANCE = "[ $((RANDOM % 2)) = 0 ]"


def only(report, name="failures"):
    assert {field: len(entries) for field, entries in report.items()} == dict.fromkeys(report, 0) | {name: 1}
    return report[name][0]


def run_until(repo, status, *args):
    """A task that tosses a coin gets there in a few runs."""
    for _ in range(40):
        if (done := repo.keyrun("run", "--rerun", "--no-diagnose", "--json", *args, status=None)).status == status:
            return done.json["tasks"][-1]
    pytest.fail(f"no run exited with {status}")


def test_a_failure_is_typed_and_gives_the_same_bytes_again(locked):
    test = (
        "    def test_rows(self):\n        self.assertEqual(3, 4, f'{object()} {tempfile.mkdtemp()} {time.time()}')\n"
    )
    locked.define(UNITTEST, {"test_a.py": f"import tempfile, time\n{CASES}    def test_fine(self): pass\n{test}"})
    locked.run(status=1)
    said = locked.keyrun("failures", "--json")
    failure = only(said.json)
    message = "AssertionError: 3 != 4 : <object object at <address>> /tmp/<name> <time>"
    assert (failure["task"], failure["verdict"], failure["failure_kind"]) == ("t", "code", "TEST")
    assert failure["first_error"] == {"path": "test_a.py", "line": 6, "message": message}
    assert [(test["test_id"], test["flaky_score"], test["pre_existing"]) for test in failure["failing_tests"]] == [
        ("unittest://test_a.T#test_rows", 0.0, False)
    ]
    assert failure["repro"] == {"command": "keyrun repro t"}
    shown = locked.keyrun("logs", "t", "--lines", failure["excerpt"]["log_range"]).text.splitlines()
    assert (shown[0], len(shown)) == (
        failure["excerpt"]["text"].split("\n")[0],
        failure["excerpt"]["text"].count("\n") + 1,
    )
    assert locked.json("logs", "t", "--failed").items() >= failure.items()
    assert f"test_a.py:6: {message}" in locked.keyrun("failures").text

    first = locked.json("runs", "show")["run"]
    locked.run(status=1)
    assert locked.keyrun("failures", "--json").stdout == said.stdout
    locked.write({"test_a.py": f"{CASES}    def test_fine(self): pass\n"}).run()
    assert locked.json("failures") == {"failures": [], "pre_existing": [], "flaky": []}
    assert only(locked.json("failures", "--run", first))["repro"]["command"] == f"keyrun repro t --run {first}"


def keep_only_format(home, version):
    """The same rows, in the tables and columns that the records had then."""
    with closing(sqlite3.connect(home / "old.db")) as db, db:
        db.executescript(f"{';'.join(MIGRATIONS[:version])}; PRAGMA user_version = {version}")
        db.execute("ATTACH ? AS now", [str(home / "records.db")])
        for (table,) in db.execute("SELECT name FROM main.sqlite_master WHERE type = 'table'").fetchall():
            columns = ", ".join(f'"{row[1]}"' for row in db.execute(f"PRAGMA main.table_info({table})"))
            db.execute(f"INSERT INTO main.{table} SELECT {columns} FROM now.{table}")
    for path in home.glob("records.db*"):
        path.unlink()
    (home / "old.db").rename(home / "records.db")


def test_a_failure_that_an_earlier_release_stored_is_read_from_its_log(repo):
    repo.define("task(name = 't', run = 'bash a.sh', inputs = ['a.sh'])", {"a.sh": "\nnonsense\n"}).run(status=1)
    now = repo.json("failures")
    keep_only_format(repo.home, 2)
    assert repo.json("failures") == now
    assert only(now)["first_error"] == {"path": "a.sh", "line": 2, "message": "nonsense: command not found"}
    run = repo.json("runs", "show")["run"]
    with laptop_console(repo) as url, loopback_client(follow_redirects=True) as browser:
        page = browser.get(url).url.join(f"/runs/{run}")
        assert "1 task 1 ran; 1 failed" in text_of(browser.get(page))
        assert "nonsense: command not found" in text_of(browser.get(f"{page}/task?task=t"))


def test_an_error_in_the_middle_of_a_long_log_is_found(repo):
    noise = "seq -f 'step %.0f went well' 400000"
    repo.define(f"""task(name = "t", run = "{noise}; echo 'FATAL: no widget'; {noise}; exit 1")""").run(status=1)
    failure = only(repo.json("failures"))
    assert failure["first_error"]["message"] == "FATAL: no widget"
    first, last = map(int, failure["excerpt"]["log_range"].split(":"))
    assert first <= 400_001 <= last and failure["excerpt"]["token_count"] <= 1000


def test_failing_tests_are_named_while_the_task_runs(repo, tmp_path):
    repo.define("""task(name = "t", run = "echo '--- FAIL: TestEarly (0.00s)'; sleep 600")""")
    with open(tmp_path / "said", "w") as said:
        process = repo.start("run", stdout=said)
        try:
            wait_until(lambda: re.search(r"failing +t +TestEarly", (tmp_path / "said").read_text()))
        finally:
            process.terminate()
        finish(process, 130)
    assert "is canceled, so not every task" in repo.keyrun("failures").stderr


def test_the_host_names_a_timeout_whatever_the_log_says(repo):
    repo.define("""task(name = "t", run = "echo 'error: out of memory'; sleep 600", timeout = "300ms")""").run(status=1)
    failure = only(repo.json("failures"))
    assert (failure["failure_kind"], failure["first_error"]["message"]) == (
        "TIMEOUT",
        "it ran past its timeout of 300ms",
    )


def test_a_report_never_changes_the_verdict(repo):
    cut = '<testsuite><testcase classname=\\"a\\" name=\\"t\\"><failure message=\\"got 3\\">'
    clean = '<testsuite><testcase classname=\\"a\\" name=\\"t\\"/></testsuite>'
    repo.define(f"""
        task(name = "cut", run = "echo '{cut}' >r.xml; exit 1", reports = ["r.xml"])
        task(name = "clean", run = "echo '{clean}' >r.xml; exit 1", reports = ["r.xml"])
        task(name = "garbage", run = "echo garbage >r.xml", reports = ["r.xml"])
    """)
    assert repo.run(status=1).each("status") == {"cut": "FAILED", "clean": "FAILED", "garbage": "PASSED"}
    clean, cut = repo.json("failures")["failures"]
    assert (clean["failing_tests"], cut["failing_tests"][0]["test_id"]) == ([], "junit://a#t")
    assert "not well-formed" in cut["notes"][0]


def test_a_key_that_failed_and_passed_is_flaky_and_its_test_is_scored(repo):
    script = (
        f"echo 'test steady ... ok'; if {CHANCE}; then echo 'test coin ... FAILED'; exit 1; fi; echo 'test coin ... ok'"
    )
    repo.define(f'task(name = "t", kind = "test", run = "{script}")')
    run_until(repo, 0)
    failed = run_until(repo, 1)
    assert (failed["status"], failed["verdict"], failed["flaky"]) == ("FAILED", "flaky", True)
    (test,) = only(repo.json("failures"), "flaky")["failing_tests"]
    (listed,) = repo.json("tests", "list", "--flaky", "--sort", "score")["tests"]
    assert (listed["test_id"], listed["flakes"]) == ("cargo://#coin", listed["failures"])
    assert test["flaky_score"] == listed["flaky_score"] == pytest.approx(listed["flakes"] / listed["runs"], abs=0.15)
    assert [test["test_id"] for test in repo.json("tests", "list")["tests"]] == ["cargo://#coin", "cargo://#steady"]

    assert repo.run().task("t")["verdict"] == "flaky"
    assert only(repo.json("failures"), "flaky")["failing_tests"][0]["test_id"] == "cargo://#coin"


def test_a_test_that_was_broken_and_mended_is_not_flaky(repo):
    repo.define(
        "task(name = 't', run = 'cat said; grep -q ok said', inputs = ['said'])", {"said": "test a ... FAILED\n"}
    )
    repo.run(status=1)
    repo.write({"said": "test a ... ok\n"}).run()
    assert [(t["runs"], t["failures"], t["flaky_score"]) for t in repo.json("tests", "list")["tests"]] == [(2, 1, 0)]


def test_a_runners_own_retry_marks_the_pass_as_flaky(repo):
    report = '<testsuite><testcase classname="a" name="t"><flakyFailure message="once"/></testcase></testsuite>'
    repo.define("task(name = 't', run = 'cp in r.xml', inputs = ['in'], reports = ['r.xml'])", {"in": report})
    assert repo.run().task("t")["verdict"] == "flaky"
    assert only(repo.json("failures"), "flaky")["first_error"]["message"] == "once"


def test_what_fails_alike_at_the_base_is_pre_existing(locked):
    old, new = "    def test_old(self): self.fail('old')\n", "    def test_recent(self): self.fail('new')\n"
    base = locked.define(UNITTEST, {"test_a.py": CASES + old}).commit()
    locked.write({"test_a.py": "\n\n" + CASES + "    def test_added(self): pass\n" + old})
    assert locked.run(status=1).task("t")["verdict"] == "code"
    assert locked.run("--base", base, "--no-diagnose", status=1).task("t")["verdict"] == "code"
    done = locked.keyrun("run", "--base", base, status=1)
    assert "running it at the merge base" in done.text
    assert only(locked.json("failures"), "pre_existing")["failing_tests"][0]["pre_existing"]

    done = locked.write({"test_a.py": CASES + old + new}).keyrun("run", "--base", base, status=1)
    assert "merge base" not in done.text, "the store has the base's failure"
    failure = only(locked.json("failures"))
    assert {test["message"]: test["pre_existing"] for test in failure["failing_tests"]} == {
        "AssertionError: new": False,
        "AssertionError: old": True,
    }
    assert failure["first_error"]["message"] == "AssertionError: new"
    assert "test_recent" in failure["excerpt"]["text"] and "test_old" not in failure["excerpt"]["text"]
    locked.write({"test_a.py": CASES + old.replace("'old'", "'worse'")})
    assert locked.run("--base", base, status=1).task("t")["verdict"] == "code"
    assert len(locked.json("runs", "list")["runs"]) == 5


def test_an_old_failure_that_has_grown_is_new(repo):
    def said(*rows, line=7):
        errors = "".join(f"    a_test.go:{line}: row {row} is wrong\n" for row in rows)
        return {"said": f"=== RUN   TestTable\n{errors}--- FAIL: TestTable (0.00s)\nFAIL\tx\t0.1s\n"}

    base = repo.define("task(name = 't', run = 'cat said; false', inputs = ['said'])", said(1, 2)).commit()
    for files, verdict in (said(1, 2, line=9), "pre_existing"), (said(1), "pre_existing"), (said(1, 3), "code"):
        assert repo.write(files).run("--base", base, status=1).task("t")["verdict"] == verdict

    base = repo.write({"said": "ERROR: the snapshots differ\n< a\n"}).commit()
    for more, verdict in ("", "pre_existing"), ("< b\n", "code"):
        repo.write({"said": f"starting\nERROR: the snapshots differ\n< a\n{more}"})
        assert repo.run("--base", base, status=1).task("t")["verdict"] == verdict


def test_a_quarantined_dependency_does_not_hide_the_base(repo):
    repo.define(
        """task(name = "dep", run = ["grep", "-h", ".", "said", "nowhere", "-s"], inputs = ["said"])
task(name = "t", run = "echo 'ERROR: b is broken'; false", inputs = ["a"], deps = ["dep"])""",
        {"a": "1", ".keyrun/quarantine": "cargo://#old"},
    )
    base = repo.write({"said": "test old ... FAILED\ntest result: FAILED. 0 passed; 1 failed\n"}).commit()
    assert repo.write({"a": "2"}).run("--base", base, status=1).task("t")["verdict"] == "pre_existing"


def test_an_interrupted_diagnosis_is_an_interrupted_run(repo, tmp_path):
    repo.define("task(name = 't', run = 'cat a; sleep 600')", {"a": ""})
    with open(tmp_path / "said", "w") as said:
        process = repo.start("run", stdout=said)
        try:
            wait_until(lambda: "does not declare" in (tmp_path / "said").read_text())
        finally:
            process.terminate()
        finish(process, 130)
    assert only(repo.json("failures"))["verdict"] == "code"


def test_an_open_task_is_never_run_at_the_base(repo):
    base = repo.define("task(name = 't', run = 'exit 1', level = 'open', inputs = ['a'])", {"a": "1"}).commit()
    done = repo.write({"a": "2"}).keyrun("run", "t", "--base", base, status=1)
    assert ("check " not in done.text, only(repo.json("failures"))["verdict"]) == (True, "code")


def test_a_machine_failure_is_tried_again_and_never_counts_against_the_code(repo, tmp_path):
    with serve(tmp_path / "served") as port:
        pass
    fetch = "exec 3<>/dev/tcp/$(sed 's|.*//||; s|/$||; s|:|/|' <<<$HTTP_PROXY)"
    script = f"{fetch}; printf 'GET http://127.0.0.1:{port}/ HTTP/1.0\\r\\n\\r\\n' >&3; grep ' 200 ' <&3"
    repo.define(f"task(name = 't', run = {json.dumps(script)}, level = 'declared', hosts = ['127.0.0.1:{port}'])")
    done = repo.keyrun("run", status=3)
    assert '"t" will be tried again' in done.stderr
    failure = only(repo.json("failures"))
    assert (failure["verdict"], failure["failure_kind"]) == ("machine", "MACHINE")

    repo.define(f"task(name = 't', run = '{CHANCE} || exit 75', machine_exit_codes = [75])")
    for _ in range(40):
        if "tried again" in (done := repo.keyrun("run", "--rerun", "--json", status=None)).stderr and not done.status:
            break
    assert "tried again" in done.stderr and done.json["tasks"][0]["verdict"] == "passed"


def test_quarantined_tests_are_reported_and_do_not_block(locked):
    locked.define(UNITTEST + 'task(name = "next", run = "true", deps = ["t"])')
    locked.write({"test_a.py": CASES + "    def test_bad(self): self.fail()\n"})
    locked.write({".keyrun/quarantine": "\ufeff# Ours\r\n\r\n  unittest://test_a.T#test_b*  # times out\r\n"})
    assert locked.run().each("status") == {"t": "PASSED", "next": "PASSED"}
    assert only(locked.json("failures"), "flaky")["failing_tests"][0]["quarantined"]
    assert locked.run().reasons("t") == [("failed_before", "t")], "it is no stored pass"
    assert locked.json("tests", "list")["tests"][0]["quarantined"]

    locked.write({"test_b.py": CASES + "    def test_other(self): self.fail()\n"}).run(status=1)
    (locked.path / "test_b.py").unlink()
    locked.define(UNITTEST.replace("-v", "-v && python -m compileall ."))
    assert "did not run" in locked.run(status=1).task("t")["message"]
    error = locked.write({".keyrun/quarantine": "\ntest_bad\n"}).error("run")
    assert (error["code"], error["path"], error["line"]) == ("bad_quarantine", ".keyrun/quarantine", 2)


def test_what_has_often_failed_starts_first(repo):
    repo.define(
        "[task(name = n, run = 'sleep 0.2' if n != 'm' else 'grep -q 1 a', inputs = ['a']) for n in ['a', 'm', 'z']]"
    )
    repo.write({"a": "0"}).run(status=1)
    repo.write({"a": "1"}).run()
    assert repo.write({"a": "11"}).keyrun("run", "--jobs", "1").text.split()[:2] == ["start", "m"]
