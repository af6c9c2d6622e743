"""A GPU's model and driver in keys."""

import subprocess

import pytest

TASKS = "task(name='gpu', run='nvidia-smi -L', gpus=1)\ntask(name='other', run='true')"


def test_the_lock_pins_the_gpu_for_the_tasks_that_have_one(repo):
    repo.define(TASKS).json("lock", "--gpu", "NVIDIA L4, 580.1")
    before = repo.plan().each("key")
    assert repo.json("lock")["gpu"] == "NVIDIA L4, 580.1"
    for other in ("NVIDIA L4, 580.2", "NVIDIA L40, 580.1"):
        repo.json("lock", "--gpu", other)
        assert {name for name, key in repo.plan().each("key").items() if key != before[name]} == {"gpu"}
    assert "nvidia-smi" in repo.error("lock", "--gpu", "L4")["message"]


@pytest.mark.hardware
def test_a_task_gets_one_gpu_of_the_kind_that_its_key_names(repo):
    ask = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    kind = subprocess.run(ask, capture_output=True, text=True, check=True).stdout.splitlines()[0]
    repo.define(TASKS.replace("gpus=1", "gpus=1, toolchains=[host()]")).run("gpu")
    assert (repo.json("explain", "gpu")["manifest"]["task"]["gpu"], repo.log("gpu").count("GPU ")) == (kind, 1)
    assert repo.run("gpu").ran == set()
    repo.json("lock", "--gpu", "NVIDIA Other, 1.0")
    assert f"this machine has {kind}" in repo.run("gpu", status=3).task("gpu")["message"]
