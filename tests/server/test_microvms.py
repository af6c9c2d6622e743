"""MicroVMs on a server: who must use them, and how images reach workers."""

import signal
from textwrap import dedent

import psutil
import pytest

from keyrun.ci.rows import WORKERS
from keyrun.model.ids import canonical_json, digest_of
from keyrun.signing.dsse import Signer
from keyrun.store.folders import remove_tree
from tests.support import microvm
from tests.support.github_site import DEFINITIONS, OnGitHub
from tests.support.hand_worker import HandWorker
from tests.support.made_up_images import BUILDER, push_made_up
from tests.support.registries import Npm
from tests.support.repo import Repo, clean_env, wait_until
from tests.support.site import Site

L4, H100 = "NVIDIA L4, 580.1", "NVIDIA H100, 580.1"


@pytest.fixture
def strict(tmp_path):
    """For workers that are played by hand."""
    vm = {"required": ["protected"], "keys": [BUILDER.public_key.hex()], "promote_after": 2, "roll_back_after": 2}
    with Site(tmp_path / "site", worker={"enabled": False}, lease="10m", vm=vm) as site:
        yield site


def states(site):
    return {each["image"]: each["state"] for each in site.api("GET", "/vm/images")["images"]}


@pytest.mark.slow_guests
def test_a_tier_that_requires_microvms_waits_for_a_worker_with_an_image_and_believes_no_other_result(strict, tmp_path):
    starlark = """
        task(name = "plain", run = "x")
        task(name = "nested", run = "x", kvm = True)
        task(name = "gpu", run = "x", gpus = 2)
        task(name = "on host", run = "x", toolchains = [host()])
    """
    project = strict.project(tmp_path, starlark)
    project.json("lock", "--gpu", L4)
    project.commit()
    project.watch()
    waiting = wait_until(lambda: project.reaches(project.head, "QUEUED", "RUNNING")["active"])
    assert "`keyrun vm build` and `keyrun vm push`" in waiting[0]["detail"]
    push_made_up(strict, "a", Signer(b"x" * 32), 400)
    image = push_made_up(strict, "a")

    def worker(nests=False, **machine):
        made = HandWorker(strict, "protected", project.name, **{"cpus": 8, "memory": 64 << 30} | machine)
        assert made.try_claim() is None and made.beat() == {"wanted": image, "fallback": None}
        made.beat(image, nests=nests)
        return made

    first = worker(gpus=2, gpu=L4)
    assignment = first.claim()
    assert (assignment["task"], assignment["isolation"], first.try_claim()) == ("plain", "microvm", None)
    assert "had to run in a microVM" in first.finish(assignment, status=400)["error"]["message"]
    first.finish(assignment, status=400, isolation="microvm", vm_image="0" * 64)
    first.finish(assignment, isolation="microvm", vm_image=image)
    for wrong in ({"gpus": 2, "gpu": H100}, {"gpus": 1, "gpu": L4}):
        assert worker(passes_gpus=True, **wrong).try_claim() is None
    details = {each["task"]: each["detail"] for each in project.reaches(project.head, "RUNNING")["active"]}
    assert f"2 gpus ({L4}), microVMs" in details["gpu"] and "nested virtualization" in details["nested"]
    for task, able in (("gpu", worker(passes_gpus=True, gpus=2, gpu=L4)), ("nested", worker(nests=True))):
        assignment = able.claim()
        assert assignment["task"] == task
        able.finish(assignment, isolation="microvm", vm_image=image)
    assert "none of the host's tools" in project.verdict().task("on host")["message"]


def test_without_a_pin_a_gpu_tasks_key_names_the_workers_kind(bare, tmp_path):
    project = bare.project(tmp_path, 'task(name = "gpu", run = "x", gpus = 1)')
    worker = HandWorker(bare, "protected", project.name, gpus=1, gpu="AAA first by name, 1.0")
    project.watch()
    assert '"gpu":"AAA first by name, 1.0"' in worker.claim()["manifest"]
    bare.api("DELETE", f"/tokens/{worker.token_id}")


def test_an_image_goes_to_the_canary_then_to_all_and_back(strict, tmp_path):
    project = strict.project(tmp_path, '[task(name = n, run = n) for n in ["a", "b"]]').watch()
    canary, other = (HandWorker(strict, "protected", project.name, is_canary=is_one) for is_one in (True, False))
    old, new, on_arm = (
        push_made_up(strict, "1"),
        push_made_up(strict, "2"),
        push_made_up(strict, "3", platform="linux/arm64"),
    )
    assert states(strict) == {old: "current", new: "canary", on_arm: "current"}
    assert [canary.beat(new)["wanted"], other.beat(old, [new, new])["wanted"]] == [new, old]
    for _ in range(2):
        assert states(strict)[new] == "canary"
        canary.finish(canary.claim(), isolation="microvm", vm_image=new)
    assert other.beat(old) == other.beat(new, [new]) == {"wanted": new, "fallback": old}
    assert other.beat(new, [new]) == canary.beat(new) == {"wanted": old, "fallback": None}

    admin, newest = project, push_made_up(strict, "4")
    assert admin.error("vm", "rollback", old[:8])["code"] == admin.error("vm", "promote", new[:8])["code"] == "conflict"
    admin.json("vm", "promote", newest[:8])
    assert other.beat(old)["wanted"] == newest
    assert "rolled back by" in admin.keyrun("vm", "rollback", newest[:8]).text
    with strict.records() as db:
        db.execute("UPDATE blobs SET used_at = 0")
    strict.api("POST", "/expire")
    assert [strict.request("GET", f"/vm/images/{each}/parts/root").status_code for each in (old, new)] == [200, 404]
    assert "vm.rolled_back" in admin.keyrun("audit-log").text


def test_where_the_first_image_boots_nowhere_the_next_is_tried_at_once(strict):
    worker, first, second = HandWorker(strict, "shared", "any"), push_made_up(strict, "1"), push_made_up(strict, "2")
    assert worker.beat()["wanted"] == first
    assert (
        [worker.beat(problem="it panicked")["wanted"] for _ in range(2)][1] == second == worker.beat(second)["wanted"]
    )


def test_an_own_worker_from_before_it_took_forks_is_the_same_worker_afterwards(tmp_path):
    with Site(tmp_path / "site") as site:
        project = site.project(tmp_path, 'task(name = "t", run = "true")').watch()
        run = project.verdict()["run"]
        site.servers[0].stop()
        with site.records() as db:
            (worker,) = WORKERS.select(db)
            earlier = {tier: worker.keys[tier] for tier in ("shared", "protected")}
            assert worker.id == f"w-{digest_of(canonical_json([worker.token, earlier]))[:14]}"
            WORKERS.update(db, worker.id, keys=earlier)
            db.execute("DELETE FROM signers WHERE tier = 'untrusted'")
            site.servers[0].start().ready()
            wait_until(lambda: WORKERS.get(db, worker.id).keys == worker.keys)
        assert site.api("GET", "/provenance", run=run, task="t")["verified"]


@pytest.mark.microvm
@pytest.mark.slow_guests
def test_the_own_worker_takes_a_fork_only_in_a_microvm_and_bad_images_are_rolled_back(hub, tmp_path):
    def push(name):
        env = clean_env(tmp_path) | {"KEYRUN_SERVER": site.url, "KEYRUN_TOKEN": site.owner} | microvm.settings()
        Repo(tmp_path, env).json("vm", "push", microvm.image(name))
        return microvm.image(name).name

    def own_worker_boots(image):
        return wait_until(lambda: (site.api("GET", "/workers")["workers"][0]["vm"] or {}).get("image") == image, 0.2)

    def fork(name, script):
        run = hosted.project.verdict(hosted.open(name, {"t.sh": script}, fork=True)[0])
        return run, site.api("GET", "/provenance", run=run["run"], task="test")["statement"]["predicate"]

    vm, starlark = (
        {"keys": [microvm.key()], "roll_back_after": 1},
        DEFINITIONS.replace("kind =", 'level = "declared", kind ='),
    )
    with Npm() as private:
        private.authorization, published = "Bearer secret", private.publish("inner", "1.0.0")
        env = {"npm_config_registry": private.url, f"npm_config_//{private.host}/:_authToken": "secret"}
        get = (
            f"exec 3<>/dev/tcp/127.0.0.1/3128; printf 'GET /npm{published.path} HTTP/1.0\\r\\n\\r\\n' >&3; head -1 <&3"
        )
        with Site(tmp_path / "site", env=env | {"KEYRUN_VM_ACCELERATOR": "tcg"}, vm=vm, lease="20s") as site:
            hosted = OnGitHub(site, hub, tmp_path, starlark, {"t.sh": f"{get} | grep 200"})
            assert hosted.project.verdict()["status"] == "PASSED"
            own_worker_boots(good := push("plain"))
            run, signed = fork("first", f"{get} | grep -v 200")
            assert (run["status"], signed["tier"], signed["isolation"]) == ("PASSED", "untrusted", "microvm")
            assert signed["vm_image"] == good

            reaching = """
                task(name = "open", run = "true", level = "open")
                task(name = "listing", run = "true", level = "declared", hosts = ["a.invalid"])
                task(name = "pulling", run = "true", root = oci_root("a.invalid/x@sha256:" + "0" * 64))
                task(name = "last", run = "true")
                check("more", tasks = ["open", "listing", "pulling", "last"])
            """
            commit = hosted.open("reaching", {".keyrun/more.star": dedent(reaching)}, fork=True)[0]
            hosted.project.json("runs", "approve", hosted.project.reaches(commit, "HELD", check="more")["run"])
            wait_until(lambda: hosted.project.reaches(commit, "QUEUED", "RUNNING", check="more")["tasks"], 0.2)
            left = hosted.project.reaches(commit, "QUEUED", "RUNNING", check="more")["active"]
            assert sorted(each["task"] for each in left if "none is online" in each["detail"]) == [
                "listing",
                "open",
                "pulling",
            ]

            broken = push("broken")
            wait_until(lambda: states(site)[broken] == "rolled_back", 0.2)
            own_worker_boots(wedging := push("wedging"))
            run, signed = fork("second", "true")
            assert (run.task("test")["verdict"], signed["vm_image"]) == ("passed", good)
            own_worker_boots(good)
            assert states(site) == {good: "current", broken: "rolled_back", wedging: "rolled_back"}

            site.api("POST", f"/vm/images/{(newer := push('newer'))}/promote")
            with site.records() as db:
                unsigned = """replace(envelope, '"sig":"', '"sig":"AAAA')"""
                db.execute(f"UPDATE vm_images SET envelope = {unsigned} WHERE state = 'previous'")
            site.servers[0].stop()
            remove_tree(str(*site.servers[0].home.glob(f"server/workers/*/vm/{good}")))
            site.servers[0].start().ready()
            wait_until(lambda: (site.api("GET", "/workers")["workers"][0]["vm"] or {}).get("problem"), 0.2)
            own_worker_boots(newer)  # although the one before it can no longer be trusted

            laptop = hosted.project.using(KEYRUN_VM_ACCELERATOR="tcg")
            assert laptop.json("vm", "pull")["image"] == newer
            assert "Debian" in laptop.keyrun("repro", "test", "--run", run["run"], "--", "cat", "/proc/version").text

            waiting = list(map(psutil.Process, wait_until(lambda: microvm.guests_of(site.servers[0].process), 0.2)))
            site.servers[0].stop(signal.SIGKILL)
            wait_until(lambda: all(not each.is_running() or each.status() == "zombie" for each in waiting))


@pytest.mark.microvm
@pytest.mark.slow_guests
def test_a_worker_that_asks_for_microvms_runs_every_task_in_one_and_a_secret_reaches_it_masked(tmp_path):
    starlark = """
        task(name = "t", level = "open", secrets = ["KEY"], run = "echo $KEY ${#KEY}")
        check("merged", tasks = ["t"], post_merge = True)
    """
    settings = {"vm": {"required": [], "keys": [microvm.key()]}, "worker": {"enabled": False}, "lease": "20s"}
    with Site(tmp_path / "site", env={"KEYRUN_VM_ACCELERATOR": "tcg"}, **settings) as site:
        project = site.project(tmp_path, starlark).watch()
        project.keyrun("secret", "set", "KEY", "--task", "t", stdin=b"twelve-bytes")
        site.add_worker("protected", "--isolation", "microvm")
        project.using(**microvm.settings()).json("vm", "push", microvm.image())
        run = project.verdict()
        signed = site.api("GET", "/provenance", run=run["run"], task="t")["statement"]["predicate"]
        assert (run["status"], signed["isolation"], signed["vm_image"]) == ("PASSED", "microvm", microvm.image().name)
        log = site.api("GET", "/log", run=run["run"], task="t")["text"]
        assert log.endswith(" 12\n") and "twelve" not in log
