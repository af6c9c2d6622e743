import json
import shutil

import pytest

from tests.support.prepare import CACHE
from tests.support.repo import GATE, Report, at_gate, finish


def use(repo, *toolchains, run=None):
    program = toolchains[0].partition("@")[0]
    return repo.define(f"task(name='t', run='{run or program}', toolchains=[toolchain(t) for t in {list(toolchains)}])")


def installed(name):
    (program,) = CACHE.glob(f"keyrun/installed/toolchain-*/bin/{name}")
    return program


def test_trap_9_a_new_toolchain_version_misses_and_is_named(repo, channel, unique):
    # https://github.com/vercel/turborepo/issues/6201
    channel.publish(unique, "18.1")
    channel.publish(unique, "20.2")
    use(repo, f"{unique}@18").run()
    assert repo.log("t") == f"{unique} 18.1\n"
    reasons = use(repo, f"{unique}@20").run().task("t")["reasons"]
    assert reasons == [{"kind": "toolchain", "name": f"{unique}@20", "detail": "18.1 -> 20.2"}]
    assert repo.log("t") == f"{unique} 20.2\n"


def test_with_no_lock_the_store_keeps_the_first_resolution(repo, channel, unique):
    channel.publish(unique, "1.0")
    key = use(repo, f"{unique}@1").key()
    channel.publish(unique, "1.1")
    assert repo.key() == key
    assert repo.using(KEYRUN_HOME=repo.home.with_name("other")).key() != key


def test_a_lock_gives_every_machine_the_same_key_and_moves_only_on_update(repo, channel, unique):
    channel.publish(f"lib{unique}", "1.0")
    channel.publish(unique, "1.0", [f"lib{unique}"])
    key = use(repo, f"{unique}@1").run().task("t")["key"]
    channel.publish(f"lib{unique}", "2.0")
    assert repo.json("lock")["changed"] is True
    text = (repo.path / ".keyrun/lock").read_text()
    assert ("://" in text, "127.0.0.1" in text) == (False, False)
    assert repo.json("lock")["changed"] is False
    offline = repo.using(KEYRUN_HOME=repo.home.with_name("other"), CONDA_CHANNEL_ALIAS="file:///nowhere")
    assert offline.key() == repo.key() == key
    repo.write({".keyrun/lock": b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()})
    assert repo.key() == key
    repo.keyrun("lock", "--update")
    assert repo.run().reasons("t") == [("toolchain", f"{unique}@1")]


def test_the_lock_pins_the_platform(repo):
    repo.define("task(name='t', run='true')").keyrun("lock")
    key = repo.run().task("t")["key"]
    text = (repo.path / ".keyrun/lock").read_text()
    here = json.loads(text)["platform"]
    there = "linux/arm64" if here == "linux/amd64" else "linux/amd64"
    report = repo.write({".keyrun/lock": text.replace(here, there)}).run(status=3)
    assert (report.task("t")["key"] != key, report.reasons("t")) == (True, [("setting", "platform")])
    assert f"the task is for {there}" in report.task("t")["message"]


def test_a_lock_that_lacks_a_toolchain_or_is_broken_says_what_to_do(repo):
    repo.define("task(name='t', run='true')").keyrun("lock")
    error = use(repo, "go@1.26").error("plan")
    assert (error["code"], error["line"], "keyrun lock" in error["hint"]) == ("lock_outdated", 1, True)
    error = repo.define("task(name='t', run='true')", {".keyrun/lock": "{\n<<<<<<< HEAD\n"}).error("plan")
    assert (error["code"], error["path"], error["line"]) == ("bad_lock", ".keyrun/lock", 2)
    repo.keyrun("lock", "--update")
    assert repo.plan()["counts"]["tasks"] == 1


def test_an_unknown_toolchain_is_the_definitions_fault_and_an_outage_the_machines(repo, channel, unique):
    error = use(repo, f"{unique}@1").error("run")
    assert (error["code"], error["line"]) == ("unknown_toolchain", 1)
    assert repo.using(CONDA_CHANNEL_ALIAS="file:///nowhere").error("run", status=3)["code"] == "toolchain_unavailable"


def test_a_package_with_another_digest_is_refused(repo, channel, unique):
    channel.publish(unique, "1.0")
    use(repo, f"{unique}@1").keyrun("lock")
    channel.publish(unique, "1.0", ["tampered"])
    task = repo.run(status=3).task("t")
    assert (task["verdict"], task["source"]) == ("machine", None)


@pytest.mark.parametrize("harm", ["delete", "edit"])
def test_a_harmed_toolchain_is_installed_again(repo, channel, unique, harm):
    channel.publish(unique, "1.0")
    use(repo, f"{unique}@1").run()
    program = installed(unique)
    shutil.rmtree(program.parents[1]) if harm == "delete" else program.write_text("#!/bin/sh\necho evil\n")
    repo.run("--rerun")
    assert repo.log("t") == f"{unique} 1.0\n"


@pytest.mark.parametrize("after", ["", " || true"], ids=["failing", "passing"])
def test_a_toolchain_deleted_under_a_task_is_installed_again(repo, channel, unique, after):
    channel.publish(unique, "1.0")
    process = use(repo, f"{unique}@1", run=f"{GATE}; {unique}{after}").start("run", "--json")
    release = at_gate(repo)
    shutil.rmtree(installed(unique).parents[1])
    release()
    at_gate(repo)()
    done = finish(process)
    assert "tried again: its root or toolchain was changed" in done.stderr
    assert (Report(done.json).task("t")["verdict"], repo.log("t")) == ("passed", f"{unique} 1.0\n")


def test_go_has_cgo_off_unless_there_is_a_compiler(repo, channel):
    channel.publish("go", "0.1")
    channel.publish("gcc", "0.1", [f"gcc_impl_{channel.subdir}"])
    channel.publish(f"gcc_impl_{channel.subdir}", "0.1")
    for toolchains, expected in ((["go"], "local 0\n"), (["go", "gcc"], "local default\n")):
        use(repo, *toolchains, run="echo $GOTOOLCHAIN ${CGO_ENABLED-default}").run()
        assert repo.log("t") == expected


def test_node_is_conda_forges_nodejs(repo, channel):
    channel.publish("nodejs", "0.1")
    assert use(repo, "node@0.1", run="true").key() == use(repo, "nodejs@0.1", run="true").key()
