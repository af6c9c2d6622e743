import base64
import json
import os
import sqlite3
from contextlib import closing

import pytest

from keyrun.db.schema import FORMAT_VERSION, MIGRATIONS
from keyrun.model.errors import MachineError
from keyrun.model.ids import digest_of
from keyrun.model.observer import Observer
from keyrun.model.results import Execution, TaskRun
from keyrun.model.trust import LOCAL
from keyrun.signing.dsse import Signer, verify
from keyrun.signing.statement import statement
from keyrun.store.blobs import BadBlob
from keyrun.store.history import RUNS_KEPT, History
from keyrun.store.settings import Settings
from keyrun.store.signer import local_signer
from keyrun.store.store import Store
from keyrun.store.trees import EMPTY_TREE

PASS = Execution("x-1", "k" * 64, "passed", None, None, 0, 1, 1.0, 1.0, 1.0, 1, {}, "e", "l", EMPTY_TREE, None)


@pytest.fixture
def store(tmp_path):
    with Store(Settings(str(tmp_path), str(tmp_path / "cache"), 0, 0, 0)) as opened:
        yield opened


@pytest.mark.parametrize("ending", ["short", "broken"])
def test_trap_17_a_write_that_stops_early_publishes_nothing(store, ending):
    # https://github.com/tuist/tuist/pull/10302
    def chunks():
        yield b"first half"
        if ending == "broken":
            raise ConnectionResetError

    with pytest.raises((BadBlob, ConnectionResetError)):
        store.blobs.put_chunks(chunks(), digest_of(b"first half, second half"))
    assert os.listdir(store.blobs.folder) + os.listdir(store.scratch) == []


def test_only_a_result_that_a_trusted_key_signed_as_it_stands_enters(store):
    def signed(signer):
        return PASS._replace(envelope=store.blobs.put(signer.sign(statement(PASS, LOCAL))))

    genuine = signed(local_signer(store, Observer()))
    for forged in (PASS, signed(Signer(b"s" * 32)), genuine._replace(outputs="o" * 64), genuine._replace(key="x")):
        with pytest.raises(MachineError, match="not signed"):
            store.results.record(forged, reusable=True)
    assert store.results.look_up([PASS.key, "x"]) == {}
    store.results.record(genuine, reusable=True)
    assert store.results.look_up([PASS.key])[PASS.key].execution == "x-1"


def test_history_keeps_the_newest_runs_of_each_checkout(store):
    other = store.history.begin("other", "gone", None, "tree", [])
    for _ in range(RUNS_KEPT + 5):
        run = store.history.begin("mine", "gone", None, "tree", [])
        store.history.add_tasks(run, [TaskRun("t", "test", "PASSED", "hit", "k", False, (), "passed")])
        store.history.end(run, "PASSED", {})
        store.history.forget_old("mine")
    kept = store.history.runs("mine", 1000)
    assert (len(kept), kept[0].id, store.history.run(other.id).id) == (RUNS_KEPT, run.id, other.id)
    assert store.db.execute("SELECT count(*) FROM run_tasks").fetchone() == (RUNS_KEPT,)


def test_a_run_that_ends_while_it_is_being_read_is_not_taken_for_a_killed_one(store):
    killed, ending = (store.history.begin("mine", session, None, "tree", []) for session in ("killed", "ending"))

    def is_alive(session):
        store.history.end(ending, "PASSED", {})
        return False

    assert [History(store.db, is_alive).run(run.id).status for run in (ending, killed)] == ["PASSED", "CANCELED"]


def test_a_store_of_the_first_format_keeps_its_results_and_signatures(tmp_path):
    fields = dict(zip(Execution._fields[:16], PASS[:16], strict=True))
    subjects = {"manifest": PASS.key, "outputs": PASS.outputs, "log": PASS.log}
    as_signed_then = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": name, "digest": {"sha256": digest}} for name, digest in subjects.items()],
        "predicateType": "urn:keyrun:result:v1",
        "predicate": fields | {"tier": "local", "isolation": "namespaces"},
    }
    signer = Signer(b"s" * 32)
    with closing(sqlite3.connect(tmp_path / "records.db")) as db, db:
        db.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version = 1")
        row = (*(fields | {"limits_enforced": "{}"}).values(), "envelope", "", "local", "", 1, 1, 0)
        db.execute(f"INSERT INTO executions VALUES ({','.join('?' * len(row))})", row)
        db.execute("INSERT INTO results VALUES (?, '', 'local', '', 'x-1', ?, 0)", (PASS.key, EMPTY_TREE))
    with Store(Settings(str(tmp_path), str(tmp_path / "cache"), 0, 0, 0)) as store:
        assert store.db.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)
        assert store.results.look_up([PASS.key])[PASS.key].execution == "x-1"
        assert verify(signer.sign(as_signed_then), signer.public_key) == statement(
            store.results.execution("x-1"), LOCAL
        )


def test_the_fetch_log_and_the_expiry_are_signed(store):
    declared = PASS._replace(fetches="f" * 64, expires_at=2.0)
    envelope = local_signer(store, Observer()).sign(statement(declared, LOCAL))
    assert "f" * 64 in json.dumps(json.loads(base64.b64decode(json.loads(envelope)["payload"]))["subject"])
    declared = declared._replace(envelope=store.blobs.put(envelope))
    for forged in (declared._replace(expires_at=None), declared._replace(fetches=None)):
        with pytest.raises(MachineError, match="not signed"):
            store.results.record(forged, reusable=True)
