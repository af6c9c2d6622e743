"""Secrets, slow readers and GPUs in the real sandbox. The driver is made of ordinary files, so no GPU is needed."""

import os
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest

from keyrun.model import contract
from keyrun.model.errors import MachineError
from keyrun.model.units import GIB
from keyrun.sandbox.gpus import DRIVER_FILES, find_driver, kinds_of
from keyrun.sandbox.launcher import Launcher, sandbox_owner
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.options import make_owned
from keyrun.sandbox.protocol import Job, Workspace
from keyrun.toolchains import host, roots
from tests.support.repo import processes_with

VERSION = "580.1.02"
SMI = "".join(
    f"GPU 00000000:0{minor}:00.0\n    Product Name      : NVIDIA {model}\n    Minor Number      : {minor}\n"
    for minor, model in ((2, "L4"), (0, "H100 80GB HBM3"))
)


class Box:
    """On the host's own tools."""

    def __init__(self, folder, bwrap):
        self.folder = folder
        self.bwrap = bwrap
        self.driver = None
        os.chmod(folder, 0o755)
        root = make_owned(f"{folder}/root")
        roots.arrange_host(root, ())
        roots.apply_contract(root)
        roots.hand_over(root, sandbox_owner())
        make_owned(f"{folder}/files")
        env = {"PATH": contract.SYSTEM_PATH}
        self.job = Job((), env, "", Workspace(str(folder)), root, None, host.system_mounts(), False, 120, GIB)

    def run(self, script, watch=lambda _: None, **fields):
        said = []
        job = replace(self.job, argv=(*contract.SHELL, script), **fields)
        launcher = Launcher([str(self.folder), os.path.dirname(os.path.dirname(self.bwrap))])
        with closing(Namespaces(launcher, self.bwrap, None, lambda: False, lambda: self.driver)) as sandbox:
            outcome = sandbox.run(job, lambda data: (said.append(data), watch(data)), threading.Event())
        assert outcome.exit_code == 0, said
        return b"".join(said).decode()


@pytest.fixture
def box(tmp_path, programs):
    return Box(tmp_path, programs["bwrap"])


def install_driver(folder):
    files = {f"dev/nvidia{name}": f"{name}\n" for name in ("ctl", "-uvm", "-modeset", "0", "2", "10")}
    files |= {f"lib/{name}.so.{VERSION}": f"{name}\n" for name in ("libcuda", "libnvidia-ml", "libother")}
    files |= {"stubs/libcuda.so.1": "stub\n", "bin/nvidia-smi": f'#!/bin/sh\necho "${{1:+{SMI}}}smi"\n'}
    files["version"] = f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {VERSION}  Release Build\n"
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).parent.chmod(0o755)
        (folder / name).write_text(text)
        (folder / name).chmod(0o777)
    (folder / "lib/libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{VERSION}")


def driver_in(folder):
    return find_driver(f"{folder}/dev", f"{folder}/version", [f"{folder}/stubs", f"{folder}/lib"])


def test_time_that_keyrun_spends_reading_the_log_is_not_the_tasks(box):
    said = box.run("head -c 600000 /dev/zero", lambda data: time.sleep(len(data) / 130_000), timeout_s=3)
    assert len(said) == 600_000


def test_a_secret_reaches_the_task_and_no_command_line(box, unique):
    value, marker, seen = f"{unique}-secret é\n'two' --bind", f"{unique}-script", []

    def look(data):
        if data and not seen:
            seen.extend([processes_with(marker), processes_with(f"{unique}-secret")])
            (box.folder / "files/go").touch()

    script = f'printf %s "$TOKEN"; until [ -e go ]; do sleep 0.02; done # {marker}'
    assert box.run(script, look, secrets={"TOKEN": value}, env={**box.job.env, "TOKEN": "plain"}) == value
    assert seen[0], "the search should find the sandbox's processes"
    assert not seen[1]
    assert unique not in repr(replace(box.job, secrets={"TOKEN": value}))


def test_large_secrets_arrive_whole_and_leave_no_file_open(box):
    secrets = {name: name * 48 * 1024 for name in "ABC"}
    said = box.run("echo ${#A} ${#B} ${#C}; ls -l /proc/[0-9]*/fd/ 2>&1 || true", secrets=secrets)
    assert said.startswith("49152 49152 49152\n")
    assert "memfd" not in said


def test_a_secret_cannot_hold_options(box):
    with pytest.raises(MachineError, match="'TOKEN' holds a NUL") as caught:
        box.run("true", secrets={"TOKEN": "a\0--setenv\0B\0b"})
    assert caught.value.code == "sandbox_failed"


def test_a_job_gets_exactly_its_gpus(box):
    look = "ls -A /dev /tmp; env"
    before = box.run(look)
    install_driver(box.folder)
    box.driver = driver_in(box.folder)
    assert box.run(look) == before
    script = "cd /dev; echo nvidia*; cat nvidia10; nvidia-smi; echo $LD_LIBRARY_PATH; cd ${LD_LIBRARY_PATH%:*}; echo *"
    said = box.run(f"{script}; cat libcuda.so.1", gpus=[2, 1], env={**box.job.env, "LD_LIBRARY_PATH": "/own"})
    assert said.splitlines() == [
        "nvidia-uvm nvidia10 nvidia2 nvidiactl",
        "10",
        "smi",
        f"{DRIVER_FILES}/lib:/own",
        f"libcuda.so libcuda.so.1 libcuda.so.{VERSION} libnvidia-ml.so.1 libnvidia-ml.so.{VERSION}",
        "libcuda",
    ]


def test_each_gpu_has_the_model_that_is_listed_for_its_device(tmp_path):
    install_driver(tmp_path)
    assert kinds_of(driver_in(tmp_path)) == [f"NVIDIA H100 80GB HBM3, {VERSION}", f"NVIDIA L4, {VERSION}", "any"]


@pytest.mark.parametrize("index", [-1, 3])
def test_a_gpu_that_is_not_there(box, index):
    install_driver(box.folder)
    for driver in (None, driver_in(box.folder)):
        box.driver = driver
        with pytest.raises(MachineError) as caught:
            box.run("true", gpus=[index])
        assert caught.value.code == "gpu_unavailable"


@pytest.mark.parametrize("missing", ["dev/nvidiactl", "dev/nvidia-uvm", f"lib/libcuda.so.{VERSION}", "version"])
def test_half_a_driver_gives_no_gpus(tmp_path, missing):
    install_driver(tmp_path)
    (tmp_path / missing).unlink()
    assert driver_in(tmp_path) is None
