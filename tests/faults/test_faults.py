"""A scaled site under a seeded schedule of faults. docs/faults.md says what is injected and what must hold."""

import copy
import io
import json
import os
import re
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy.exc import OperationalError

from keyrun.remote.frames import unframed
from tests.faults import invariants, oracle
from tests.faults.injection import KINDS, Injector, schedule
from tests.faults.invariants import Evidence, breaches
from tests.faults.machines import SETTINGS, FragileSite
from tests.faults.stream import Stream
from tests.support import services
from tests.support.github import github
from tests.support.repo import Repo, wait_until
from tests.support.site import UNFINISHED, Site

pytestmark = pytest.mark.faults

SEED = int(os.environ.get("KEYRUN_FAULTS_SEED", "1"))
COUNT = int(os.environ.get("KEYRUN_FAULTS", len(KINDS)))
ROUND = 200
"""The site must come to rest after so many faults. Otherwise a later restart could free what was stuck."""
PATIENCE_S = 150
"""Without progress. A chore that keeps failing pauses for up to a minute, and a skew of five must show."""


def test_no_fault_loses_a_run_or_a_charge_or_makes_a_result_wrong(tmp_path):
    faults, began, backup = schedule(SEED, COUNT), time.monotonic(), tmp_path / "backup.tar"
    with (
        services.postgres(tmp_path / "postgres") as postgres,
        services.minio(tmp_path / "minio") as minio,
        github(tmp_path / "github") as hub,
    ):
        with FragileSite(tmp_path / "site", postgres, minio) as site, ThreadPoolExecutor() as beside:
            stream, injector = Stream(site, hub, tmp_path, SEED), Injector(site, hub)
            for source in stream.sources:
                source.open_pull()
            at_rest(site, stream, found := set())
            for first in range(0, COUNT, ROUND):
                with stream.flowing():
                    these = faults[first : first + ROUND]
                    if first + ROUND >= COUNT:
                        backing_up = beside.submit(back_up, site, backup, sum(each.gap_s for each in these) * 0.7)
                    injector.inject(these)
                at_rest(site, stream, found)
                seen = healed(site, stream, found)
                print(f"{injector.injected.total()} faults, {len(seen.runs)} runs, {time.monotonic() - began:.0f} s")
            saved = backing_up.result()
            assert injector.injected == Counter(fault.kind for fault in faults) and injector.spoilt
            print(json.dumps(figures(site, injector, seen), indent=1))
            assert not found, f"with the seed {SEED}, in {site.folder}"
            print(assert_outputs_are_served_right(site, seen, injector.spoilt), "outputs downloaded")
            history = {run: site.api("GET", f"/runs/{run}") for run in saved}
        assert_each_check_can_fail(seen)

        fresh = Site(tmp_path / "restored", database=postgres.new_database(), minio=minio, **SETTINGS)
        shutil.copy(site.settings["master_key_file"], fresh.settings["master_key_file"])
        fresh.on_server("restore", backup)
        fresh.tiers = ("protected", "shared")
        del fresh.servers[1:]
        with fresh:
            fresh.may_log_errors = True
            assert_restored(fresh, stream, history, injector.spoilt)
        print(f"{len(history)} runs restored, {time.monotonic() - began:.0f} s")


def at_rest(site, stream, found, checks=invariants.CHECKS):
    """What does not come right is added to `found`, so that one breach does not end a long run."""
    for server in site.servers:
        wait_until(lambda server=server: services.answers(f"{server.url}/healthz"), 0.2, PATIENCE_S)
    first_seen = {}
    while new := {*breaches(seen := Evidence.of(site, stream), checks)} - found:
        # Each is timed from when a run last ended, since a busy machine may take long over many.
        ended = sum(run["status"] not in UNFINISHED for run in seen.runs)
        for breach in new:
            since = first_seen.setdefault((breach, ended), time.monotonic())
            if breach.startswith("wrong:") or time.monotonic() - since > PATIENCE_S:
                print(breach)
                found.add(breach)
        time.sleep(0.5 + len(seen.runs) / 200)
    return seen


def healed(site, stream, found):
    """A blob that has rotted is noticed only when it is read, so the first tries may still meet some."""
    for tries_left in reversed(range(3)):
        pushes = [(source, push) for source in stream.sources for push in source.push_calmly()]
        seen = at_rest(site, stream, found)
        if not tries_left or not any(source.is_machines_fault(push) for source, push in pushes):
            break
    for _, push in pushes:
        push.is_calm = True
    found.update(breaches(seen, [invariants.not_healed]))
    return seen


def back_up(site, path, after_s):
    """Returns the runs that had ended before it. It fails while the database is down, and is then taken again."""
    time.sleep(after_s)

    def taken():
        with suppress(OperationalError), site.records() as db:
            ended = db.column("SELECT id FROM runs WHERE status IN ('PASSED', 'FAILED')")
            return Repo(site.folder, site.servers[0].env).keyrun("backup", path, status=None).status == 0 and ended

    return wait_until(taken, 1, PATIENCE_S)


def assert_outputs_are_served_right(site, seen, spoilt):
    """Only what a fault has touched may be missing. Returns how many there were."""
    wanted = {
        oracle.sha256(data): (run["id"], data)
        for run, tasks, files in seen.ended()
        for task in tasks
        if task["verdict"] == "passed" and (data := oracle.output_bytes(files).get(task["task"]))
    }
    served = 0
    for digest, (run, data) in wanted.items():
        answer = site.request("POST", f"/runs/{run}/blobs", json={"digests": [digest]}).raise_for_status()
        found = [b"".join(chunks) for _, _, chunks in unframed(io.BytesIO(answer.content))]
        assert found == [data] or (not found and digest in spoilt), f"{digest} of {run}"
        served += len(found)
    assert served
    return served


def assert_restored(site, stream, history, spoilt):
    assert {run: site.api("GET", f"/runs/{run}") for run in history} == history
    with site.records() as db:
        envelopes = dict(db.execute("SELECT id, envelope FROM executions"))
    signed = {t["execution"]: (run, t["task"]) for run in history for t in history[run]["tasks"] if t["execution"]}
    proofs = {
        execution: site.api("GET", "/provenance", run=run, task=task)["problems"]
        for execution, (run, task) in signed.items()
        if envelopes[execution] not in spoilt
    }
    assert proofs and not any(proofs.values()), proofs

    # It finishes what was under way, and catches up with the forge. Then main goes back to what was built before.
    for push in stream.pushes:
        push.is_owed = push.is_tip
    checks = invariants.lost, invariants.stuck, invariants.charged_twice, invariants.miscounted, invariants.wrong
    at_rest(site, stream, found := set(), checks)
    for source in stream.sources:
        source.on.site = site
    again = [source.push_main(source.pushes[0].files["l"]) for source in stream.sources]
    seen = at_rest(site, stream, found, checks)
    assert not found
    with site.records() as db:
        standing = set(db.column("SELECT id FROM executions WHERE evicted = 0 AND tier = 'protected'")) & signed.keys()
    hits = 0
    for source, push in zip(stream.sources, again, strict=True):
        run = site.api("GET", f"/runs/{seen.counted()[push.commit][-1]['id']}")
        first = history[seen.counted()[source.pushes[0].commit][0]["id"]]
        kept = {task["task"]: task["execution"] for task in first["tasks"] if task["execution"] in standing}
        assert kept.items() <= {t["task"]: t["execution"] for t in run["tasks"] if t["source"] == "hit"}.items()
        assert wait_until(lambda source=source, push=push: source.check_of(push)) == "passed"
        hits += len(kept)
    assert hits


def assert_each_check_can_fail(seen):
    """The evidence of this very run, falsified in one place at a time."""

    def caught(check, falsify):
        falsify(false := copy.deepcopy(seen))
        return bool(list(check(false)))

    def first(rows, **fields):
        return next(row for row in rows if fields.items() <= row.items())

    def paid(false):
        return next(lease for lease in false.leases if lease["cost"] and lease["evicted"] == 0)

    def pay_again(false, **fields):
        false.leases.append(paid(false) | fields)
        false.spending[0]["amount"] += paid(false)["cost"]

    def judged(false, push):
        return false.counted()[push.commit][0]

    tip = next(push for push in seen.pushes.values() if push.is_tip and not push.pull)
    bad = next(push for push in seen.pushes.values() if push.is_owed and not oracle.is_good(push.files))
    falsehoods = [
        (invariants.lost, lambda false: false.runs.remove(judged(false, tip))),
        (invariants.lost, lambda false: judged(false, tip).update(status="CANCELED")),
        (invariants.stuck, lambda false: false.runs[0].update(status="RUNNING")),
        (invariants.stuck, lambda false: false.leases[0].update(ending=None)),
        (invariants.charged_twice, lambda false: pay_again(false, run="another")),
        (invariants.charged_twice, lambda false: pay_again(false, job="another")),
        (invariants.charged_twice, lambda false: paid(false).update(ending="lost")),
        (invariants.charged_twice, lambda false: false.spending[0].update(amount=false.spending[0]["amount"] + 1)),
        (invariants.miscounted, lambda false: false.totals.append(false.totals[0])),
        (invariants.wrong, lambda false: first(false.tasks, verdict="passed").update(verdict="code")),
        (invariants.wrong, lambda false: first(false.tasks, verdict="code").update(verdict="passed")),
        (invariants.wrong, lambda false: first(false.tasks, task="both", verdict="passed").update(outputs="0" * 64)),
        (invariants.wrong, lambda false: judged(false, bad).update(status="PASSED")),
        (invariants.wrong_on_the_forge, lambda false: false.checks.update({tip.commit: None})),
        (invariants.wrong_on_the_forge, lambda false: false.checks.update({bad.commit: "passed"})),
        (invariants.wrong_on_the_forge, lambda false: false.verified.update({tip.repo: bad.commit})),
        (invariants.wrong_on_the_forge, lambda false: false.ever_passed.add(bad.commit)),
        (invariants.not_healed, lambda false: judged(false, tip).update(status="FAILED", error="a disk is full")),
    ]
    assert [caught(*each) for each in falsehoods] == [True] * len(falsehoods)
    assert {check for check, _ in falsehoods} == set(invariants.CHECKS)


def figures(site, injector, seen):
    excused = seen.machine_failures()
    return {
        "faults": injector.injected,
        "pushes": len(seen.pushes),
        "runs": Counter("machine" if run["id"] in excused else run["status"] for run in seen.runs),
        "tasks": Counter(f"{task['verdict']} ({task['source']})" for task in seen.tasks),
        "leases": Counter(lease["ending"] for lease in seen.leases),
        "machine verdicts": Counter(re.sub(r"/\S+|[0-9a-f]{12,}|-\d", "", why)[:120] for why in excused.values()),
        "exits": {name: machine.exits for name, machine in site.machines.items()},
    }
