"""What is particular to microVMs, on real guests. The contract that they share with namespaces is marked BOTH."""

import json
import os
import shutil
import signal
import time
import zipfile
from base64 import b64decode
from pathlib import Path

import psutil
import pytest

from tests.support import microvm
from tests.support.prepare import CHECKOUT, WHEELS
from tests.support.registries import registries
from tests.support.repo import Repo, Report, finish, wait_until

pytestmark = [pytest.mark.microvm, pytest.mark.parametrize("repo", ["microvm"], indirect=True)]


def rogue(repo, trick, fields="", **env):
    repo = repo.using(**microvm.settings("rogue"), **env)
    return repo.define(
        f"task(name='t', run='echo ran; touch out', outputs=['out'], env={{'ROGUE': '{trick}'}}, {fields})"
    )


def test_each_task_has_a_new_kernel_a_right_clock_new_random_numbers_and_no_network_card(repo):
    script = """cd /proc; cat version sys/kernel/random/boot_id; od -An -N16 -tx8 /dev/urandom; date +%s
        cut -d: -f1 -s net/dev | xargs; grep -c virtio_net interrupts || true
        ls /tmp/left /dev/shm/left /workspace/left 2>/dev/null || true; touch /tmp/left /dev/shm/left /workspace/left"""
    seen = []
    for _ in range(2):
        before = time.time()
        repo.define(f"task(name='t', run={json.dumps(script)})").run("--rerun")
        version, boot, random, clock, *rest = repo.log("t").splitlines()
        assert version != Path("/proc/version").read_text().strip() and "Debian" in version
        assert before - 1 < int(clock) <= time.time() and rest == ["lo", "0"]
        seen += [boot, random]
    assert len(set(seen)) == 4


@pytest.mark.slow_guests
def test_a_python_suite_has_the_same_key_and_outputs_as_under_namespaces_and_its_result_names_the_image(locked):
    for name in ("pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        with zipfile.ZipFile(max(WHEELS.glob(f"{name}-*.whl"))) as wheel:
            wheel.extractall(locked.path / "lib")
    shutil.copytree(CHECKOUT / "src/keyrun", locked.path / "lib/keyrun", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(CHECKOUT / "tests/unit/test_manifest.py", locked.path)
    locked.define(
        """
        PYTHON = [toolchain("python@3.13")]
        task(name = "lib", inputs = ["lib"], outputs = ["lib"], toolchains = PYTHON,
             run = "python -m compileall -q -x lexers/[a-z] lib")
        task(name = "t", kind = "test", deps = ["lib"], inputs = ["test_*.py"], toolchains = PYTHON,
             run = "python -m pytest -v --junitxml=report.xml | grep -o 'test_.* PASSED' > passed",
             env = {"PYTHONPATH": "lib"}, reports = ["report.xml"], outputs = ["passed"])
        """
    )
    first = locked.using(KEYRUN_ISOLATION="namespaces").run().task("t")
    passed, signed = locked.output("t", "passed"), []
    assert locked.run().ran == set(), "a result from either back end serves the other"
    for options in ((), ("--rerun",)):
        again = locked.run("t", *options).task("t")
        execution = locked.json("explain", "t")["execution"]
        signed.append(json.loads(b64decode(execution["envelope"]["payload"]))["predicate"])
    assert (again["key"], again["source"], signed[0]["outputs"]) == (first["key"], "ran", signed[1]["outputs"])
    assert [(each["isolation"], each.get("vm_image")) for each in signed] == [
        ("namespaces", None),
        ("microvm", microvm.image().name),
    ]
    assert passed.count("PASSED") > 20 and signed[1]["reports"]
    where = locked.using(KEYRUN_ISOLATION="").keyrun("repro", "t", "--", "cat", "/proc/version").text
    assert where != Path("/proc/version").read_text(), "what ran in a microVM is entered in one"


def test_a_declared_task_reaches_the_proxy_with_no_network_card(locked):
    with registries(locked) as served:
        published = served.npm.publish("pad", "1.0.0", {"large": os.urandom(2 << 20)})
        script = f"""get() {{ exec 3<>/dev/tcp/127.0.0.1/3128
                printf 'GET /npm{published.path} HTTP/1.0\\r\\n\\r\\n' >&3
                tail -c {len(published.data)} <&3 | sha256sum; }}
            get & get & get; wait; cut -d: -f1 -s /proc/net/dev | xargs
            ! (exec 3<>/dev/tcp/10.0.2.2/{served.npm.host.rpartition(":")[2]}) 2>/dev/null"""
        assert locked.shell(script, "level = 'declared'").split() == [published.sha256, "-"] * 3 + ["lo"]
    assert published.sha256 in str(locked.json("explain", "probe")["execution"]["fetches"])


def test_a_compilers_cache_is_filled_from_a_guest_and_kept_from_tasks_on_the_hosts_kernel(repo):
    def found(repo, letter):
        entry = f"a/b/{letter * 64}"
        script = f"cd $SCCACHE_DIR; cat a/b/* 2>/dev/null || true; mkdir -p a/b; echo {letter} > {entry}"
        return repo.shell(script, "caches = ['sccache']").split()

    in_namespaces = repo.using(KEYRUN_ISOLATION="namespaces")
    assert [found(repo, "a"), found(repo, "b"), found(in_namespaces, "c")] == [[], ["a"], []]
    assert len(list(repo.home.glob("layers/erofs-*/image"))) == 1, "only a cache's latest image is kept"


def test_a_forgotten_input_is_found_by_what_a_guest_read(repo):
    repo.define("task(name='t', run='cat data/a')", {"data/a": "", "data/b": "", "other": ""}).run(status=1)
    assert repo.json("failures")["failures"][0]["undeclared_inputs"] == ["data/a"]


def test_a_task_that_waits_too_long_keeps_its_reports_and_one_that_computes_is_given_time_for_emulation(repo):
    repo.define(
        """
        task(name = "waits", run = "echo '<testsuite/>' > r.xml; sleep 999", reports = ["r.xml"], timeout = "2s")
        task(name = "busy", run = "while [ $SECONDS -lt 4 ]; do :; done", timeout = "3s")
        """
    )
    assert repo.run("-j1", "--no-diagnose", status=1).each("failure_kind") == {"waits": "TIMEOUT", "busy": None}
    assert repo.plan().reasons("busy") == [("uncached", "emulated")]
    assert json.loads(b64decode(repo.json("explain", "waits")["execution"]["envelope"]["payload"]))["predicate"][
        "reports"
    ]


@pytest.mark.parametrize(
    ("trick", "why"),
    [
        ("panic", "Kernel panic - not syncing: sysrq"),
        ("hang", "it has said nothing for 3 s"),
        pytest.param("lie", "no sound account", marks=pytest.mark.slow_guests),
        ("up", "it sent the path b'out/../"),
        ("link", "b'out/escaped', which was not asked for"),
        pytest.param("endless", "not of the size that it announced", marks=pytest.mark.slow_guests),
    ],
)
def test_a_guest_that_fails_or_breaks_the_protocol_is_tried_once_more_and_is_the_machines_fault(repo, trick, why):
    repo = rogue(repo, trick, **{"KEYRUN_VM_PATIENCE": "3s"} if trick == "hang" else {})
    task = repo.run(status=3).task("t")
    assert (task["verdict"], task["failure_kind"], why in task["message"]) == ("machine", "MACHINE", True), task
    assert repo.log("t").count("trying once more") == 1
    assert not list(repo.path.parent.parent.glob("*/**/escaped")) and os.listdir(repo.home / "sessions") == []


def test_an_open_task_whose_guest_fails_is_not_run_again(repo):
    repo = rogue(repo, "panic", "level='open'")
    assert repo.run("t", status=3).task("t")["verdict"] == "machine"
    assert "trying once more" not in repo.log("t")


@pytest.mark.slow_guests
def test_a_guest_that_floods_its_log_or_offers_a_huge_file_fills_nothing(repo):
    flooding = rogue(repo, "flood", "timeout='1s'", KEYRUN_MAX_LOG_SIZE="100KiB", KEYRUN_VM_PATIENCE="4s")
    assert "its microVM failed" in flooding.run(status=3).task("t")["message"]
    assert 50 << 10 < len(flooding.log("t")) < 101 << 10
    task = rogue(repo, "huge").run("--no-diagnose", status=1).task("t")
    assert (task["verdict"], "exceed 8 GiB" in task["message"]) == ("code", True)


@pytest.mark.slow_guests
def test_a_task_that_fills_its_disk_is_told_how_to_get_more(repo):
    repo = repo.using(KEYRUN_VM_DISK="2GiB").define("task(name='t', run='cat /dev/zero > big || { rm big; false; }')")
    assert "disk of 2 GiB. KEYRUN_VM_DISK" in repo.run(status=3).task("t")["message"]


def test_a_guest_that_is_killed_from_outside_is_replaced_and_does_not_make_the_task_flaky(repo):
    repo = repo.using(KEYRUN_VM_POOL="0:0")
    process = repo.define("task(name='t', run='echo begun; sleep 2', level='reproducible')").start("run", "--json")
    microvm.until_said(repo, "reproducible\nbegun")
    os.kill(microvm.guests_of(process)[0], signal.SIGKILL)
    task = Report(finish(process).json).task("t")
    assert (task["verdict"], task["flaky"], repo.log("t").count("begun")) == ("passed", False, 3)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_qemu_is_confined_and_neither_it_nor_its_disk_outlives_keyrun(repo, ending):
    process = repo.define("task(name='t', run='echo begun; sleep 999')").start("run")
    microvm.until_said(repo, "begun")
    (qemu,) = map(psutil.Process, microvm.guests_of(process))
    status = Path(f"/proc/{qemu.pid}/status").read_text()
    assert qemu.uids().real == (os.geteuid() or 65533) and "Seccomp:\t2" in status and f"CapEff:\t{0:016}" in status
    assert os.readlink(f"/proc/{qemu.pid}/ns/net") != os.readlink("/proc/self/ns/net")
    assert not {"proc", "sys", "home", "root", "tmp", "var"} & set(os.listdir(f"/proc/{qemu.pid}/root"))
    assert not [word for word in qemu.cmdline() if "netdev" in word]
    opened = [link for link in Path(f"/proc/{qemu.pid}/fd").iterdir() if link.is_file() and link.stat().st_size > 1]
    written = {link.stat().st_nlink for link in opened if link.lstat().st_mode & 0o200}
    assert written == {0}, "the one file that it can write has no name"
    process.send_signal(ending)
    finish(process, -9 if ending == signal.SIGKILL else 130)
    wait_until(lambda: not qemu.is_running() or qemu.status() == "zombie")


def test_a_task_with_kvm_gets_a_full_vm_with_a_hypervisor_of_its_own(locked):
    probe = "import fcntl, os; vm = fcntl.ioctl(os.open('/dev/kvm', os.O_RDWR), 0xAE01); print(vm > 0)"
    script = f'python -S -c "{probe}"; grep -qi 1af4 /proc/bus/pci/devices'
    assert (
        locked.using(KEYRUN_ISOLATION="").shell(script, "kvm = True, toolchains = [toolchain('python@3.13')]")
        == "True\n"
    )
    assert locked.shell("ls /dev/kvm 2>/dev/null || grep -cwE 'svm|vmx' /proc/cpuinfo || true") == "0\n"


def test_only_an_image_that_a_trusted_key_has_signed_boots(repo, tmp_path):
    repo.define("task(name='t', run='true')")
    assert "no trusted key" in repo.using(KEYRUN_VM_KEYS="0" * 64).run(status=3).task("t")["message"]
    changed = tmp_path / "changed"
    changed.mkdir()
    for part in ("envelope.json", "kernel", "root"):
        (changed / part).symlink_to(microvm.image() / part)
    (changed / "initramfs").symlink_to(microvm.image("rogue") / "initramfs")
    assert "its initramfs is not what" in repo.using(KEYRUN_VM_IMAGE=changed).run(status=3).task("t")["message"]
    assert "keyrun vm build" in repo.using(KEYRUN_VM_IMAGE="").run(status=3).task("t")["message"]
    on_host = repo.define("task(name='t', run='true', toolchains=[host()])").run(status=3).task("t")
    assert "a microVM has none of the host's tools" in on_host["message"]


def test_a_box_has_what_its_template_asks_for_and_a_copy_of_the_working_tree(repo, tmp_path):
    repo.write({"mine": "uncommitted\n", ".gitignore": "ignored", "ignored": ""})
    script = "hello; cat /opt/greeting mine -; ls; echo changed > mine; echo aside >&2; exit 4"
    done = repo.keyrun("box", "--", "sh", "-c", script, stdin=b"typed\n", status=4)
    assert (done.text, done.stderr) == ("Hello, world!\nfrom the template\nuncommitted\ntyped\nmine\n", "aside\n")
    assert (repo.path / "mine").read_text() == "uncommitted\n"
    outside = Repo(tmp_path, repo.env).keyrun("box", "--json", "--", "ls", "-A")
    assert (outside.json, outside.stderr) == ({"image": microvm.image().name, "exit_code": 0}, "")
    built = repo.using(KEYRUN_HOME=microvm.image().parents[1]).json("vm", "list")
    assert (built["key"], "hello" in built["images"][0]["packages"]) == (microvm.key(), True)


def test_the_accelerator_is_chosen_by_a_probe_and_doctor_says_which_and_why(repo):
    (found,) = (
        each for each in repo.using(KEYRUN_VM_ACCELERATOR="").json("doctor")["checks"] if each["name"] == "microvm"
    )
    assert found["detail"].startswith(f"a task ran on the image {microvm.image().name[:12]}, ")
    assert found["status"] == ("ok" if found["detail"].endswith("with KVM") else "warning")
    assert found["status"] == "ok" or "kvm" in found["detail"].lower()


@pytest.mark.hardware
def test_with_kvm_the_contract_is_the_same(repo):
    assert repo.using(KEYRUN_VM_ACCELERATOR="kvm").shell("id -un; cut -d: -f1 -s /proc/net/dev | xargs") == "task\nlo\n"
    assert repo.json("explain", "probe")["execution"]["limits_enforced"]["time"] == "timer"
