import hashlib
import os
import sqlite3
from contextlib import closing

TASKS = """
task(name = "steady", run = "mkdir out; echo steady >out/a", outputs = ["out"])
task(name = "clock", run = "mkdir out; echo same >out/same; date +%s >out/stamp", outputs = ["out"])
"""


def problems(report):
    return [(finding["task"], finding["problem"], finding["files"]) for finding in report["revoked"]]


def test_a_task_that_is_not_deterministic_is_named_and_revoked(repo):
    repo.define(TASKS).run()
    assert [repo.json("audit", "--sample", "0")[count] for count in ("checked", "rerun", "wrong")] == [2, 0, 0]
    report = repo.json("audit", status=1)
    assert (report["rerun"], report["wrong"], report["damaged"]) == (2, 1, 0)
    assert problems(report) == [("clock", "not_deterministic", ["out/stamp"])]
    run = repo.run()
    assert (run.ran, run.reasons("clock")) == ({"clock"}, [("trust", "clock")])


def test_a_damaged_store_is_told_from_a_task_that_is_not_deterministic(repo):
    repo.define(TASKS).run("steady")
    digest = hashlib.sha256(b"steady\n").hexdigest()
    blob = repo.home / "blobs" / digest[:2] / digest
    times = blob.stat()
    blob.write_text("stEady\n")
    os.utime(blob, (times.st_atime, times.st_mtime))
    report = repo.json("audit", status=3)
    assert (problems(report), report["wrong"], report["damaged"]) == ([("steady", "damaged", ["out/a"])], 0, 1)
    assert repo.run("steady").ran == {"steady"}
    assert repo.json("audit")["rerun"] == 1


def test_a_result_that_was_changed_in_the_records_is_revoked(repo):
    other = repo.define(TASKS).run().task("clock")["outputs"]
    with closing(sqlite3.connect(repo.home / "records.db")) as db, db:
        db.execute("UPDATE results SET outputs = ?", (other,))
        db.execute("UPDATE executions SET outputs = ?", (other,))
    assert problems(repo.json("audit", "--sample", "0", status=3)) == [("steady", "bad_signature", [])]


def test_an_audit_uses_no_cache_and_so_finds_a_poisoned_one(repo):
    entry = "${CCACHE_DIR:-/tmp}/a/b/" + "c" * 30
    repo.define(f"""
        task(name = "poison", run = "mkdir -p $(dirname {entry}); echo bad >{entry}", caches = ["ccache"])
        task(name = "t", run = "cat {entry} >out || echo good >out", outputs = ["out"],
             caches = ["ccache"], deps = ["poison"])
    """).run()
    assert repo.output("t", "out") == "bad\n"
    assert problems(repo.json("audit", status=1)) == [("t", "wrong_result", ["out"])]


def test_a_reproducible_task_passes_only_if_a_second_run_agrees(repo):
    cacheless = 'task(name = "cacheless", run = "test -z ${GOCACHE:-}", caches = ["go-build"])\n'
    run = repo.define(TASKS + cacheless + 'override("*", level = "reproducible")').run(status=1)
    assert run.each("status") == {"steady": "PASSED", "clock": "FAILED", "cacheless": "PASSED"}
    assert run.task("clock")["message"] == 'it is not reproducible: a second run wrote "out/stamp" differently'
    assert repo.json("failures")["failures"][0]["first_error"]["message"] == run.task("clock")["message"]
    assert repo.run(status=1).ran == {"clock"}


def test_a_record_that_cannot_be_read_is_revoked(repo):
    repo.define(TASKS).run("steady")
    with closing(sqlite3.connect(repo.home / "records.db")) as db, db:
        db.execute("UPDATE executions SET limits_enforced = '{'")
    assert problems(repo.json("audit", status=3)) == [("steady", "bad_signature", [])]
    assert repo.run("steady").ran == {"steady"}


def test_a_result_is_kept_if_it_cannot_be_run_as_it_was(repo, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "version").write_text("1")
    repo.define(f"""
        task(name = "host", run = "cp {tools}/version out", outputs = ["out"], toolchains = [host(paths = ["{tools}"])])
        task(name = "warm", run = '[ "${{GOCACHE:-}}" ] || sleep 60', caches = ["go-build"], timeout = "3s")
        task(name = "plain", run = "true")
    """).run()
    (tools / "version").write_text("2")
    report = repo.json("audit")
    assert (report["rerun"], report["revoked"]) == (1, [])
    assert sorted(skipped["task"] for skipped in report["skipped"]) == ["host", "warm"]
