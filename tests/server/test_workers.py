"""What a worker is given, what it is believed, and what it can reach."""

import os

from keyrun.model.ids import digest_of
from keyrun.model.trust import Origin
from keyrun.signing.dsse import Signer
from tests.support.hand_worker import HandWorker
from tests.support.repo import wait_until


def test_a_worker_claims_only_by_its_tier_platform_size_and_gpus(bare, tmp_path):
    starlark = """
        task(name = "small", run = "true")
        task(name = "large", run = "true", cpus = 8)
        task(name = "hungry", run = "true", memory = "64GiB")
        task(name = "gpu", run = "true", gpus = 1)
        task(name = "arm", run = "true", platform = "linux/arm64", root = oci_root("a.invalid/x@sha256:" + "0" * 64))
    """
    project = bare.project(tmp_path, starlark).watch()
    wait_until(lambda: len(project.reaches(project.head, "QUEUED")["active"]) == 5)
    huge = {"cpus": 64, "memory": 1 << 40, "gpus": 8}
    assert [HandWorker(bare, tier, project.name, **huge).try_claim() for tier in ("shared", "untrusted")] == [None] * 2
    assert HandWorker(bare, "protected", "another", **huge).try_claim() is None
    machines = {
        "small": {},
        "large": {"cpus": 8},
        "hungry": {"memory": 64 << 30},
        "gpu": {"gpus": 1, "gpu": "NVIDIA L4, 580.1"},
        "arm": {"platform": "linux/arm64"},
    }
    for task, machine in machines.items():
        worker = HandWorker(bare, "protected", project.name, **machine)
        assert (worker.claim()["task"], worker.try_claim()) == (task, None)
        assert HandWorker(bare, "protected", project.name).try_claim() is None


def test_a_worker_reaches_only_what_its_lease_needs_and_gives_one_signed_result(bare, tmp_path):
    starlark = """
        a = task(name = "a", run = "x", inputs = ["mine"], outputs = ["out"])
        task(name = "b", run = "x", outputs = ["other"], deps = [a])
    """
    project = bare.project(tmp_path, starlark, {"mine": "1", "not-mine": "2"}).watch()
    worker, stranger = (HandWorker(bare, "protected", project.name) for _ in range(2))
    first = worker.claim()
    path = f"/leases/{first['lease']}"
    mine, not_mine = (project.git("rev-parse", f"HEAD:{name}") for name in ("mine", "not-mine"))
    assert bare.api("GET", f"{path}/objects", worker.token)["digests"] == [mine]
    worker.post(f"{path}/pack", 403, digests=[not_mine])
    stranger.post(f"{path}/pack", 409, digests=[mine])

    def refusal(*args, **lies):
        return worker.finish(first, *args, status=400, **lies)["error"]["message"]

    content = os.urandom(8)
    file = ["out", "100644", digest_of(content), 8]
    assert "has not been sent" in refusal([file])
    worker.upload(first, content, b"unrelated")
    assert "signature" in refusal([file], signer=Signer(os.urandom(32)))
    assert "signature" in refusal([file], signer=stranger.signer)
    assert "something else" in refusal([file], origin=Origin("another", "protected"))
    assert "not for the leased task" in refusal([file], key="0" * 64)
    for path_written in ("../out", "out/../../x", "undeclared"):
        assert "could have written" in refusal([[path_written, *file[1:]]])
    worker.finish(first, [file], seconds=1e6)
    worker.post(f"{path}/result", 409, **worker.last)
    worker.post(f"{path}/blobs", 409, digests=[digest_of(content)])

    second = stranger.claim()
    path = f"/leases/{second['lease']}/blobs"
    assert bare.request("POST", path, stranger.token, json={"digests": [digest_of(content)]}).content.endswith(content)
    stranger.post(path, 403, digests=[digest_of(b"unrelated")])
    stranger.finish(second)
    assert project.verdict()["vcpu_seconds"] < 1000, "no more is billed than a lease has lasted"

    # Knowing a digest of another tier is no way to its bytes.
    project.push("work", {"mine": "3"})
    lower = HandWorker(bare, "shared", project.name)
    assert "has not been sent" in lower.finish(lower.claim(), [file], status=400)["error"]["message"]


def test_revoking_a_worker_revokes_its_results_everywhere_and_reruns_the_checks_on_them(scaled, tmp_path):
    project = scaled.project(tmp_path, 'task(name = "t", run = "cat x", inputs = ["x"])', {"x": "1"}).watch()
    project.verdict()
    suspect = scaled.worker_for("shared")
    commit = project.push("work", {"x": "2"})
    before = project.verdict(commit)
    assert project.run().task("t")["source"] == "hit"

    assert project.json("token", "revoke", suspect.token_id)["results_revoked"] >= 1
    assert suspect.process.wait(60) == 2
    assert project.plan().task("t")["state"] == "run"
    assert "revoked" in project.json("provenance", "verify", "t", "--run", before["run"], status=1)["problems"][0]
    assert project.reaches(commit, "QUEUED")["run"] != before["run"]
    scaled.add_worker("shared")
    again = project.verdict(commit)
    assert (again["status"], again.ran, again.reasons("t")[0]) == ("PASSED", {"t"}, ("trust", "t"))


def test_revoking_its_worker_does_not_deploy_twice(bare, tmp_path):
    starlark = """
        task(name = "deploy", level = "open", run = "x")
        task(name = "smoke", run = "x", deps = ["deploy"])
    """
    project = bare.project(tmp_path, starlark).watch()
    worker = HandWorker(bare, "protected", project.name)
    worker.finish(worker.claim())
    assert worker.claim()["task"] == "smoke"
    bare.api("DELETE", f"/tokens/{worker.token_id}")
    run = project.verdict()
    assert (run.each("verdict"), run["active"]) == ({"deploy": "machine", "smoke": "never_ran"}, [])
    assert "not run again unasked" in run.task("deploy")["message"]


def test_a_lease_is_not_renewed_for_ever_and_a_result_needs_an_id(bare, tmp_path):
    project = bare.project(tmp_path, 'task(name = "t", run = "x")').watch()
    worker = HandWorker(bare, "protected", project.name)
    assignment = worker.claim()
    worker.finish(assignment, id="", status=400)
    held = [assignment["lease"]]
    assert worker.post(f"/workers/{worker.id}/heartbeat", leases=held)["stop"] == []
    with bare.records() as db:
        db.execute("UPDATE leases SET granted_at = granted_at - 86400 WHERE id = ?", held)
    assert worker.post(f"/workers/{worker.id}/heartbeat", leases=held)["stop"] == held
