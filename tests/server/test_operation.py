"""Looking after a server: settings, audits, expiry, backups and the schema."""

import asyncio
import os
import re
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
import sqlalchemy

from keyrun.cache.gateway.link import client_for
from keyrun.ci import run_totals
from keyrun.ci.backup import TABLES
from keyrun.db.schema import MIGRATIONS
from keyrun.egress.authority import Authority
from keyrun.remote.client import Client, Unreachable
from tests.released import state
from tests.support import registries
from tests.support.cache import Cached, Identity
from tests.support.cache_protocols import TURBO
from tests.support.prepare import CHECKOUT
from tests.support.repo import KEYRUN, Repo, clean_env, wait_until
from tests.support.site import Server, Site, held

BUILD = """
    task(name = "steady", run = "echo built; cp -r in out", inputs = ["in"], outputs = ["out"])
    task(name = "clock", run = "date +%N > now", outputs = ["now"])
"""


def test_the_daily_sample_of_hits_counts_and_revokes_a_wrong_one(site, tmp_path):
    project = site.project(tmp_path, BUILD, {"in": "1"}).watch()
    project.verdict()
    assert project.verdict(project.push("main"))["counts"]["hit"] == 2
    with site.records() as db:  # a day passes
        workflow = db.value("SELECT workflow FROM wakes WHERE kind = 'daily_audit' AND subject = ?", project.name)
        table = "workflow_status" if db.is_sqlite else "dbos.workflow_status"
        db.execute(f"UPDATE {table} SET delay_until_epoch_ms = 1 WHERE workflow_uuid = ?", (workflow,))
    found = project.reaches(None, "PASSED", "FAILED", check="audit")["answer"]
    assert (found["rerun"], found["wrong"], found["revoked"][0]["task"]) == (2, 1, "clock")
    assert "2 hits run again, 1 wrong" in project.keyrun("repo", "list").text
    metrics = site.http.get(f"{site.url}/metrics", headers={"Authorization": f"Bearer {site.token('monitor')}"}).text
    assert f'keyrun_wrong_hits_total{{repo="{project.name}"}} 1.0' in metrics
    # The head has lost a pass that it was verified by, so it runs again unasked.
    wait_until(
        lambda: [
            run for run in project.runs(project.head) if run["check"] != "audit" and project.shown(run).ran == {"clock"}
        ],
        0.2,
    )
    assert project.json("audit", "--remote", "--sample", "0")["checked"] == 2


def test_audits_that_wait_hold_up_no_culprit_search(tmp_path):
    with Site(tmp_path / "site") as site:
        (tmp_path / "other").mkdir()
        broke = site.project(tmp_path / "other", BUILD, {"in": "1"}).watch()
        broke.verdict()
        broke.keyrun("budget", "set", "project", broke.name, "0")
        audits = [broke.api("POST", "/audit") for _ in range(10)]
        project = site.project(tmp_path, 'task(name = "t", run = "grep good a", inputs = ["a"])', {"a": "good"}).watch()
        good, bad = project.head, project.push("main", {"a": "bad"})
        project.verdict(bad)
        project.api("POST", "/culprit", body={"task": "t", "good": good, "bad": bad})
        assert project.reaches(None, "PASSED", "FAILED", check="culprit")["answer"]["culprit"] == bad
        assert not {broke.shown(run)["status"] for run in audits} & {"PASSED", "FAILED"}


def test_logs_and_outputs_expire_and_verdicts_and_provenance_do_not(site, tmp_path):
    project = site.project(tmp_path, BUILD.replace("built", str(tmp_path)), {"in": f"old {tmp_path}"}).watch()
    old = project.verdict()
    new = project.verdict(project.push("main", {"in": f"new {tmp_path}"}))
    with site.records() as db:
        db.execute("UPDATE runs SET started_at = 1 WHERE id = ?", (old["run"],))
        db.execute("UPDATE executions SET used_at = 1, recorded_at = 1 WHERE repository = ?", (project.name,))
        db.execute("UPDATE blobs SET used_at = 1 WHERE repository = ?", (project.name,))
    assert project.json("gc", "--remote")["executions"] == 1
    server = {"KEYRUN_SERVER": site.servers[0].url}
    for cached in site.servers if site.is_scaled else ():
        shutil.rmtree(cached.home / "server/blobs")
    assert project.using(**server).error("logs", "steady", "--run", old["run"], status=3)["code"] == "evicted"
    assert project.error("outputs", "steady", "--run", old["run"], "--to", "x", status=3)["code"] == "evicted"
    assert project.shown(old)["tasks"] == old["tasks"]
    assert site.api("GET", "/provenance", run=old["run"], task="steady")["verified"]
    project.keyrun("outputs", "clock", "--run", new["run"], "--to", tmp_path / "kept")
    assert project.verdict(project.push("main", {"in": f"old {tmp_path}"})).each("source") == {
        "steady": "ran",
        "clock": "hit",
    }


def test_what_an_unfinished_run_stands_on_does_not_expire_however_old(site, tmp_path):
    definitions = f"""
        first = task(name = "first", run = "echo > out", outputs = ["out"])
        task(name = "second", run = "{held(tmp_path)}", deps = [first])
    """
    project = site.project(tmp_path, definitions).watch()
    gate = project.gate()
    with site.records() as db:
        db.execute("UPDATE runs SET started_at = 1 WHERE repository = ?", (project.name,))
        db.execute("UPDATE executions SET used_at = 1 WHERE repository = ?", (project.name,))
    assert site.api("POST", "/expire")["executions"] == 0
    gate.write_text("go")
    assert project.verdict()["status"] == "PASSED"
    assert site.api("POST", "/expire")["executions"] == 1


@pytest.mark.parametrize("backup", sorted(state.BACKUPS.iterdir()), ids=lambda path: path.name)
def test_each_releases_backup_restores_into_postgresql_and_is_migrated(backup, tmp_path, postgres, minio):
    state.unpack(state.STATES / backup.name, tmp_path / "old")
    new = Site(tmp_path / "new", database=postgres.new_database(), minio=minio)
    shutil.copy(tmp_path / "old/server-0/home/server/master.key", new.settings["master_key_file"])
    new.on_server("restore", backup)
    with new.records() as db:
        assert sorted(run_totals.by_status(db)) == [("app", "FAILED", 2), ("app", "PASSED", 1)]


def test_a_backup_of_sqlite_and_disk_restores_into_postgresql_and_a_bucket(tmp_path, postgres, minio):
    backup = tmp_path / "backup.tar"
    with Site(tmp_path / "old") as old:
        project = old.project(tmp_path, BUILD, {"in/a": "1"}).watch()
        project.verdict()
        run = project.verdict(project.push("main", {"in/a": "2"}))
        project.api("PUT", "/secrets", body={"name": "KEY", "value": "value", "task": "t"})
        TURBO.put(writer := Cached(old, tmp_path).token("protected"), "key", b"built")
        made = old.on_server("backup", backup)
        assert old.on_server("restore", backup, status=2)["error"]["code"] == "conflict"
        assert old.servers[0].stop(signal.SIGTERM) == 0
    new = Site(tmp_path / "new", database=postgres.new_database(), minio=minio)
    assert new.on_server("restore", backup, status=2)["error"]["code"] == "bad_master_key"
    os.unlink(new.settings["master_key_file"])
    assert "--master-key" in new.on_server("restore", backup, status=2)["error"]["message"]
    shutil.copy(made["master_key_file"], new.settings["master_key_file"])
    (tmp_path / "cut.tar").write_bytes(backup.read_bytes()[: backup.stat().st_size // 2])
    assert new.on_server("restore", tmp_path / "cut.tar", status=2)["error"]["code"] == "bad_backup"
    assert new.on_server("restore", backup)["rows"] == made["rows"]
    del new.servers[1:]
    new.tiers = ()
    with new:
        project.site, new.owner = new, old.owner
        assert project.shown(run) == run
        change = new.api("GET", f"/runs/{run['run']}/task/key-change", task="steady")
        assert [each["name"] for each in change["files"]] == ["in/a"], "this server has fetched nothing yet"
        assert project.api("GET", "/log", task="steady")["text"] == "built\n"
        assert project.api("GET", "/secrets")["secrets"][0]["name"] == "KEY"
        assert project.verdict(project.push("main"))["counts"]["hit"] == 2
        writer = Identity(new, writer.token)
        assert TURBO.get(writer, "key") is None
        TURBO.put(writer, "key", b"built again")
        assert TURBO.get(writer, "key") == b"built again"


def test_a_backup_from_the_wrong_home_is_refused_and_replaces_nothing(tmp_path):
    backup = tmp_path / "backup.tar"
    backup.write_text("yesterday's")
    assert Site(tmp_path / "unused").on_server("backup", backup, status=2)["error"]["code"] == "no_records"
    assert backup.read_text() == "yesterday's"


def test_there_is_one_schema_and_a_backup_leaves_out_no_table(site):
    with site.records() as db, db.snapshot(), closing(sqlite3.connect(":memory:")) as local:
        local.executescript(";".join(MIGRATIONS))
        inspector = sqlalchemy.inspect(db.connection)
        for (table,) in local.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = [name for (name,) in local.execute("SELECT name FROM pragma_table_info(?)", (table,))]
            assert [column["name"] for column in inspector.get_columns(table)][: len(columns)] == columns
        if not db.is_sqlite:  # there, the durable engine's tables are in a schema of their own
            left_out = {"alembic_version", "cache_entries", "cache_spaces", "live_logs", "servers", "usage"}
            assert set(inspector.get_table_names()) - set(TABLES) == left_out


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (b"\xef\xbb\xbflisen = 'x'\r\n", "lisen: there is no such setting"),
        (b"[lanes.agent]\ncap = 1", "lanes.agent"),
        (b"lease = 20", '"20" is not a duration'),
        (b"listen = \n", "line 1"),
        ("listen = 'x'".encode("utf-16"), "not UTF-8"),
        (b"database = 'postgresql://me:hunter2@127.0.0.1:1/x'", "the database failed"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, settings, said):
    machine = Repo(tmp_path, clean_env(tmp_path)).write({"home/keyrun.toml": settings})
    told = machine.keyrun("token", "list", status=None).stderr
    assert (said in told, "hunter2" in told) == (True, False)


def test_a_master_key_that_cannot_be_written_is_named(tmp_path):
    machine = Repo(tmp_path, clean_env(tmp_path)).write({"keyrun.toml": "master_key_file = 'absent/master.key'"})
    told = machine.keyrun("serve", "--listen", "127.0.0.1:0", "--config", "keyrun.toml", status=2).stderr
    assert "absent/master.key: No such file or directory" in told and "master_key_file" in told


def test_a_private_authority_is_trusted_on_loopback_too(tmp_path, monkeypatch):
    async def asked_by_a_gateway(url):
        async with client_for(url) as client:
            return (await client.get(url)).json()

    authority = Authority()
    (tmp_path / "ca.pem").write_bytes(authority.certificate)
    with registries.Site(authority.context("127.0.0.1")) as proxy:
        proxy.files["/api/v1/runs"] = b"[]"
        with closing(Client(proxy.url, "token")) as client, pytest.raises(Unreachable) as refusal:
            client.get("/runs")
        assert "SSL_CERT_FILE" in refusal.value.hint
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        with closing(Client(proxy.url, "token")) as client:
            assert client.get("/runs") == asyncio.run(asked_by_a_gateway(f"{proxy.url}/api/v1/runs")) == []


def test_a_second_server_in_one_home_is_refused(single):
    assert "is running" in Repo(single.folder, single.servers[0].env).keyrun("serve", status=2).stderr


def test_a_token_made_in_a_home_that_has_had_no_server_comes_with_a_warning(single, tmp_path):
    for env, is_warned in ((clean_env(tmp_path), True), (single.servers[0].env, False)):
        made = Repo(tmp_path, env).keyrun("token", "create", "--role", "viewer")
        assert ("KEYRUN_HOME" in made.stderr, len(made.text.split())) == (is_warned, 1)


def test_a_command_typed_right_after_serve_waits_for_it(tmp_path):
    server = Server(tmp_path / "server", clean_env(tmp_path), {"worker": {"enabled": False}}).start()
    try:
        machine = Repo(tmp_path, server.env)
        token = machine.json("token", "create", "--role", "owner")["token"]
        assert machine.using(KEYRUN_SERVER=server.url, KEYRUN_TOKEN=token).json("repo", "list")["repositories"] == []
    finally:
        server.stop()


def test_the_manuals_systemd_units_are_valid(tmp_path):
    units = re.findall(r"```ini\n(.*?)```", (CHECKOUT / "docs/operating.md").read_text(), re.DOTALL)
    assert len(units) == 2
    for number, unit in enumerate(units):
        (file := tmp_path / f"keyrun-{number}.service").write_text(unit.replace("/opt/keyrun/bin/keyrun", KEYRUN[0]))
        done = subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", file], capture_output=True)
        assert done.returncode == 0, done.stderr


def test_what_only_a_refs_next_run_would_read_goes_once_the_ref_is_gone(site, tmp_path):
    project = site.project(tmp_path, BUILD, {"in": "1"}).watch()
    project.verdict()
    project.verdict(project.push("work", {"in": "2"}))

    def remembered():
        site.api("POST", "/expire")
        with site.records() as db:
            names = db.column("SELECT checkout FROM latest_tasks WHERE checkout LIKE ?", f"{project.name} %")
        return {name.rpartition("/")[2] for name in names}

    assert remembered() == {"main", "work"}
    project.git("push", "-q", "origin", ":work")
    wait_until(lambda: remembered() == {"main"}, pause_s=0.3)
