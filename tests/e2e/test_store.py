"""Sharing, signing, bounding, and living through damage."""

import base64
import hashlib
import json
import os
import random
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

from tests.support.repo import GATE, Repo, Report, at_gate, finish, processes_with, wait_until

CHAIN = """
    task(name = "a", run = "mkdir a; tac in > a/out; seq 600 | split -l1 -a3 - a/", inputs = ["in"], outputs = ["a"])
    task(name = "b", run = "cat a/out extra > b", deps = ["a"], inputs = ["extra"], outputs = ["b"])
    task(name = "c", run = "cat b b > c", deps = ["b"], outputs = ["c"])
"""


@pytest.fixture
def chain(repo):
    return repo.define(CHAIN, {"in": "1\n2\n", "extra": "x\n"})


def blob(repo, data):
    digest = hashlib.sha256(data).hexdigest()
    return repo.home / "blobs" / digest[:2] / digest


def records(repo):
    return closing(sqlite3.connect(repo.home / "records.db", isolation_level=None))


@pytest.mark.parametrize(("command", "status"), [("true", 0), ("false", 1)])
def test_two_processes_share_one_execution(repo, command, status):
    first = repo.define(f"task(name='t', run='{GATE}; {command}')").start("run", "--json")
    release = at_gate(repo)
    assert repo.plan().each("state") == {"t": "joined"}
    second = repo.start("run", "--json")
    assert second.stderr.readline().startswith(b"wait")
    release()
    ran, joined = (Report(finish(process, status).json).task("t") for process in (first, second))
    assert (ran["source"], joined["source"], joined["execution"]) == ("ran", "joined", ran["execution"])


def test_a_waiting_process_takes_over_from_a_killed_one(repo):
    first = repo.define(f"task(name='t', run='{GATE}')").start("run")
    at_gate(repo)
    second = repo.start("run", "--json")
    assert second.stderr.readline().startswith(b"wait")
    first.kill()
    finish(first, -9)
    at_gate(repo, 2)()
    assert Report(finish(second).json).ran == {"t"}
    assert [run["status"] for run in repo.json("runs", "list")["runs"]] == ["PASSED", "CANCELED"]


def test_many_first_runs_at_once_execute_each_key_once(chain):
    processes = [chain.start("run", "--json") for _ in range(4)]
    assert sorted(name for process in processes for name in Report(finish(process).json).ran) == ["a", "b", "c"]


def test_two_tasks_with_one_key_share_one_execution(repo):
    report = repo.define("task(name='a', run='true')\ntask(name='b', run='true')").run()
    assert sorted(report.each("source").values()) == ["joined", "ran"]


def test_results_are_signed_as_another_dsse_library_expects(chain):
    task = chain.run().task("c")
    envelope = chain.json("explain", "c")["execution"]["envelope"]
    with records(chain) as db:
        key_id, public_key = db.execute("SELECT key_id, public_key FROM signers").fetchone()
    statement = json.loads(base64.b64decode(envelope["payload"]))
    Envelope.from_dict(envelope).verify([SSlibKey(key_id, "ed25519", "ed25519", {"public": public_key})], 1)
    subjects = {subject["name"]: subject["digest"]["sha256"] for subject in statement["subject"]}
    assert (subjects["manifest"], subjects["outputs"]) == (task["key"], task["outputs"])
    assert (chain.home / "signing.key").stat().st_mode & 0o077 == 0


def test_reports_are_stored_when_the_task_fails(repo):
    repo.define("task(name='t', run='echo red > a.xml; false', reports=['a.xml', 'never.xml'])").run(status=1)
    repo.keyrun("gc")
    statement = json.loads(base64.b64decode(repo.json("explain", "t")["execution"]["envelope"]["payload"]))
    (listing,) = repo.home.glob(f"blobs/*/{statement['predicate']['reports']}")
    assert json.loads(listing.read_text()) == [["a.xml", "100644", blob(repo, b"red\n").name, 4]]
    assert blob(repo, b"red\n").exists()


def test_a_store_of_a_newer_format_is_refused_and_left_alone(chain):
    chain.run()
    with records(chain) as db:
        (current,) = db.execute("PRAGMA user_version").fetchone()
        db.execute("PRAGMA user_version = 99")
    assert chain.error("run", status=3)["code"] == "store_too_new"
    with records(chain) as db:
        db.execute(f"PRAGMA user_version = {current}")
    assert chain.run().ran == set()


def test_a_copied_store_keeps_its_hits(chain, tmp_path):
    chain.run()
    shutil.copytree(chain.home, tmp_path / "copy", copy_function=shutil.copyfile)
    assert chain.using(KEYRUN_HOME=tmp_path / "copy").run().ran == set()


@pytest.mark.parametrize("damage", ["overwrite", "truncate", "delete"])
def test_trap_18_a_corrupt_entry_is_warned_of_and_replaced(chain, damage):
    # https://github.com/gradle/gradle/pull/33414
    chain.run()
    stored = blob(chain, b"2\n1\nx\n")
    stored.unlink() if damage == "delete" else stored.write_bytes(b"" if damage == "truncate" else b"evil!\n")
    assert chain.plan().reasons("b") == [("evicted", "b")]
    stored.write_bytes(b"evil!\n")
    assert chain.run().ran == {"b"}
    stored.write_bytes(b"evil!\n")
    assert 'the stored outputs of "b" are damaged' in chain.keyrun("run").stderr
    assert (chain.run().ran, chain.output("b", "b")) == (set(), "2\n1\nx\n")


def rot(path):
    """Damage that shows in neither size nor time."""
    before = path.stat()
    path.write_bytes(b"?" * before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_rot_is_caught_on_its_way_into_a_sandbox_and_mended_in_the_same_run(chain):
    chain.run()
    rot(blob(chain, b"2\n1\nx\n"))
    assert chain.run("--rerun", "c").each("source") == {"a": "hit", "b": "ran", "c": "ran"}
    assert chain.output("c", "c") == "2\n1\nx\n" * 2


def test_rot_never_reaches_the_user(chain):
    chain.run()
    rot(blob(chain, b"2\n1\nx\n"))
    chain.write({"b": "mine"})
    assert chain.error("outputs", "b", "--to", ".", status=3)["code"] == "damaged"
    assert (chain.path / "b").read_text() == "mine"
    assert chain.run().ran == {"b"}


def test_a_blob_that_cannot_be_read_is_a_miss(chain):
    chain.run()
    blob(chain, b"2\n1\nx\n").unlink()
    blob(chain, b"2\n1\nx\n").mkdir()
    assert (chain.run().ran, chain.output("b", "b")) == ({"b"}, "2\n1\nx\n")


def test_a_changed_layer_is_built_again(chain):
    chain.run()
    (cached,) = chain.home.glob("layers/*/a/out")
    rot(cached)
    chain.write({"extra": "y\n"}).run()
    assert chain.output("b", "b") == "2\n1\ny\n"


@pytest.mark.parametrize("seed", range(6))
def test_any_damage_to_the_store_ends_in_a_correct_run(chain, seed):
    dice = random.Random(seed)
    chain.run()
    for path in sorted(path for path in chain.home.rglob("*") if path.is_file()):
        if dice.random() < (1 if seed == 0 else 0.5 if path.parent == chain.home else 0.2):
            data = path.read_bytes()
            cut = dice.randrange(len(data) + 1)
            noise = dice.randbytes(min(len(data) - cut, 5000))
            path.write_bytes(dice.choice([b"junk" * 99, data[:cut], data[:cut] + noise + data[cut + len(noise) :]]))
    for extra in "xy":
        chain.write({"extra": f"{extra}\n"}).run()
        assert chain.output("c", "c") == f"2\n1\n{extra}\n" * 2
    assert chain.run().ran == set()


@pytest.mark.parametrize("seed", range(3))
def test_kill_9_at_random_points_ends_in_a_correct_run(chain, seed, unique):
    dice = random.Random(seed)
    chain.define(CHAIN.replace('run = "', f'run = ": {unique}; '))
    started = time.monotonic()
    chain.using(KEYRUN_HOME=chain.home.with_name("timing")).run()
    whole_run = time.monotonic() - started
    statuses = []
    for turn in range(5):
        chain.write({"in": f"{turn}\n"})
        for _ in range(2):
            process = chain.start("run")
            time.sleep(dice.uniform(0.1, 1) * whole_run)
            process.kill()
            statuses.append(finish(process, None).status)
            if statuses[-1] != -9:
                # The run that was timed may have met a busier machine than these do.
                whole_run *= 0.6
        wait_until(lambda: not processes_with(unique))
        chain.run()
        assert chain.output("c", "c") == f"{turn}\nx\n" * 2
    assert -9 in statuses
    chain.keyrun("gc")
    assert os.listdir(chain.home / "sessions") + os.listdir(chain.home / "claims") == []


@pytest.fixture
def small_disk(repo, tmp_path):
    """The repository with its home on a real 12 MiB file system, and the path of a file there."""
    disk = tmp_path / "disk"
    disk.mkdir()
    as_root = os.geteuid() == 0
    script = 'mount -t tmpfs -o size=12m disk "$0" && echo ready && read _'
    argv = ["unshare", "--mount", *([] if as_root else ["--map-root-user"]), "sh", "-c", script, disk]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        enter = ["nsenter", f"--target={holder.pid}", "--mount"]
        enter += [] if as_root else ["--user", "--preserve-credentials"]
        command = [*enter, *repo.command, "-C", repo.path]
        yield Repo(repo.path, repo.env | {"KEYRUN_HOME": str(disk / "home")}, command), f"/proc/{holder.pid}/root{disk}"


@pytest.mark.parametrize("free_kib", [0, 40, 300, 1500, 3500, 5000])
def test_a_full_disk_is_a_machine_failure_and_the_next_run_is_correct(small_disk, free_kib):
    repo, disk = small_disk
    # It hides its own failed write, as careless scripts do. The link makes the store need room for a copy.
    repo.define("task(name='t', run='head -c 3M /dev/zero > out || true; ln out twin', outputs=['out'])")
    if free_kib != 40:
        repo.plan()
    with open(f"{disk}/filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - free_kib * 1024)
    assert "is full" in repo.keyrun("run", "--json", status=3).text
    os.unlink(f"{disk}/filler")
    assert repo.run().ran == {"t"}
    assert len(repo.output("t", "out")) == 3 << 20


@pytest.mark.parametrize("then", ["exit 1", "echo fallback > out"])
def test_a_disk_that_was_full_for_a_moment_is_a_machine_failure_too(small_disk, then):
    repo, _ = small_disk
    repo.define(f"task(name='t', run='head -c 40M /dev/zero > out || {{ rm out; {then}; }}', outputs=['out'])")
    assert "is full" in repo.run(status=3).task("t")["message"]


def test_an_open_task_is_not_run_again_when_damage_shows_after_it(repo):
    repo.define("task(name='deploy', run='true', level='open')").run("deploy")
    with records(repo) as db:
        db.execute("DROP TABLE usage")
    assert repo.keyrun("run", "deploy", status=3).text.count("start") == 1
    assert repo.run("deploy").ran == {"deploy"}


SIZED = "[task(name = n, run = 'head -c 1M /dev/urandom > ' + n, outputs = [n]) for n in ['a', 'b', 'c']]"


def test_gc_evicts_by_last_use(repo):
    for name in "abca":
        repo.define(SIZED).run(name)
    report = repo.json("gc", "--max-size", "2.5MiB")
    assert (report["executions_evicted"], report["size_after"] <= 2.5 * 2**20 < report["size_before"]) == (1, True)
    plan = repo.plan()
    assert (plan.each("state"), plan.reasons("b")) == ({"a": "hit", "b": "run", "c": "hit"}, [("evicted", "b")])
    assert repo.error("outputs", "b", "--to", ".", status=3)["code"] == "evicted"


def test_a_run_keeps_the_store_within_its_bound(repo):
    repo = repo.define(SIZED).using(KEYRUN_MAX_STORE_SIZE="1.5MiB")
    for name in "abc":
        repo.run(name)
    assert repo.plan().each("state") == {"a": "run", "b": "run", "c": "hit"}
    assert sum(path.stat().st_size for path in repo.home.glob("blobs/*/*")) < 1.5 * 2**20


def test_gc_takes_nothing_from_under_a_run(chain):
    chain.define(CHAIN + "    task(name = 'old', run = 'seq 9 > old', outputs = ['old'])").run()
    chain.define(CHAIN.replace("cat a/out", f"{GATE}; cat a/out"))
    process = chain.start("run", "--json")
    release = at_gate(chain)
    assert chain.json("gc", "--max-size", "0")["executions_evicted"] == 3
    release()
    assert Report(finish(process).json).each("source") == {"a": "hit", "b": "ran", "c": "ran"}
    assert chain.output("a", "a/out") + chain.output("b", "b") == "2\n1\n2\n1\nx\n"
    chain.keyrun("gc", "--max-size", "0")
    assert os.listdir(chain.home / "layers") == []


@pytest.mark.parametrize(
    "damage", ["DROP TABLE results", "PRAGMA user_version = -7", "ALTER TABLE runs RENAME COLUMN tree TO trfe"]
)
def test_damaged_records_are_kept_aside(chain, damage):
    chain.run()
    with records(chain) as db:
        db.execute(damage)
    assert "the records were damaged" in chain.keyrun("run").stderr
    assert (len(list(chain.home.glob("records.db.damaged-??????"))), chain.run().ran) == (1, set())


@pytest.mark.parametrize("word", [b"CREATE TABLE runs", b"checkout TEXT NOT NULL"])
def test_a_schema_that_is_no_longer_text_is_damage_too(chain, word):
    chain.run()
    path = chain.home / "records.db"
    path.write_bytes(path.read_bytes().replace(word, word[:2] + b"\xcf" + word[3:]))
    assert "the records were damaged" in chain.keyrun("run").stderr


def test_an_error_in_sound_records_loses_nothing(chain):
    chain.run()
    with records(chain) as db:
        db.execute("CREATE TRIGGER refuse BEFORE INSERT ON runs BEGIN SELECT raise(ABORT, 'refused'); END")
    assert chain.error("run", status=3)["message"] == "refused"
    assert chain.plan()["counts"]["hit"] == 3
