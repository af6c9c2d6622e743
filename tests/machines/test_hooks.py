"""A runner's `.env`, the hooks that were there before, and reading cgroups."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from keyrun.machines.memory_group import MemoryGroup

pytestmark = pytest.mark.machines

STARTED, COMPLETED = "ACTIONS_RUNNER_HOOK_JOB_STARTED", "ACTIONS_RUNNER_HOOK_JOB_COMPLETED"


@pytest.fixture
def hooks(machine):
    machine.write({"it's$here/bin/Runner.Listener": ""})
    return lambda verb, status=0: machine.json("runner", "hooks", verb, "--dir", "it's$here", status=status)


@pytest.mark.parametrize("old", [b"", b"LANG=C", b"\xef\xbb\xbfA=caf\xe9\r\n\r\n# B=1\r\n", b"\xef\xbb\xbf"])
def test_the_env_files_other_bytes_are_kept_and_twice_is_once(hooks, tmp_path, old):
    env = tmp_path / "it's$here/.env"
    env.write_bytes(old)
    env.chmod(0o600)
    started, completed = hooks("install")["scripts"]
    newline = "\r\n" if b"\r" in old else "\n"
    kept = old + b"\n" * old.endswith(b"C")
    assert env.read_bytes() == kept + f"{STARTED}={started}{newline}{COMPLETED}={completed}{newline}".encode()
    assert not hooks("install")["is_changed"] and env.stat().st_mode & 0o777 == 0o600
    assert hooks("remove")["is_changed"] and env.read_bytes() == kept


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_earlier_hook_is_found_after_any_line_ending_that_the_runner_takes(hooks, machine, newline):
    machine.write({"it's$here/.env": newline.join(["A=1", f"{STARTED}=/a.sh", f"#{COMPLETED}=/b.sh", ""])})
    assert hooks("install")["earlier_hooks"] == ["/a.sh"]


def test_an_earlier_hook_still_runs_and_can_still_refuse_a_job(hooks, machine, tmp_path):
    line = f"\ufeff{STARTED}={tmp_path}/gate&keeper.sh\n"
    machine.write({"it's$here/.env": line, "gate&keeper.sh": "echo asked; false; echo not reached"})

    def run(script):
        done = subprocess.run(["bash", "-e", script], env={"PATH": os.defpath}, capture_output=True)
        return done.returncode, done.stdout

    hooks("install")
    started, completed = hooks("install")["scripts"]
    assert (run(started), run(completed)) == ((1, b"asked\n"), (0, b""))
    hooks("remove")
    assert (tmp_path / "it's$here/.env").read_text() == line
    assert (run(started), run(completed)) == ((1, b"asked\n"), (0, b""))  # until the runner is restarted


@pytest.mark.parametrize(
    ("content", "code"), [("A=1\n".encode("utf-16"), "bad_encoding"), (f"{COMPLETED}=/a.js".encode(), "bad_hook")]
)
def test_an_env_file_that_cannot_be_joined_is_left_alone(hooks, machine, tmp_path, content, code):
    machine.write({"it's$here/.env": content})
    assert hooks("install", 2)["error"]["code"] == code and (tmp_path / "it's$here/.env").read_bytes() == content
    assert machine.error("runner", "hooks", "install", "--dir", ".")["code"] == "no_runner"
    machine.write({"a runner/bin/Runner.Listener": ""})
    assert "has a space" in machine.error("runner", "hooks", "install", "--dir", "a runner")["message"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root could be misled so")
def test_root_writes_only_what_the_runners_user_could(machine):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        machine.write({folder / "runner/bin/Runner.Listener": "", folder / "roots": "A=1\n"})
        os.chown(folder / "runner", 1234, 1234)
        (folder / "runner/.env").symlink_to(folder / "roots")
        install = "runner", "hooks", "install", "--dir", folder / "runner"
        assert machine.error(*install, status=3)["code"] == "cannot_write"
        assert ((folder / "roots").read_text(), (folder / "roots").stat().st_uid) == ("A=1\n", 0)
        (folder / "runner/.env").unlink()
        assert Path(machine.json(*install)["env_file"]).stat().st_uid == 1234


V1 = {
    "memory.stat": "cache 900\nrss 1\ntotal_cache 900\ntotal_rss 70\ntotal_shmem 5\n",
    "memory.limit_in_bytes": "9223372036854771712\n",
    "memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n",
}
V2 = {"memory.stat": "anon 70\nfile 900\nshmem 5\n", "memory.max": "max\n", "memory.events": "oom 9\noom_kill 3\n"}


@pytest.mark.parametrize(
    ("membership", "top", "files", "limit"),
    [
        ("4:memory:/own.slice/r.service\n0::/other\n", "cg/memory", V1, "memory.limit_in_bytes"),
        ("0::/own.slice/r.service\n", "cg", V2, "memory.max"),
    ],
)
def test_a_cgroup_is_read_in_both_versions(machine, tmp_path, membership, top, files, limit):
    def read():
        group = MemoryGroup.of(7, f"{tmp_path}/proc", f"{tmp_path}/cg")
        return group and (group.used(), group.cap(), group.kills())

    machine.write({"proc/7/cgroup": membership})
    assert read() is None
    machine.write({f"{top}/{name}": text for name, text in files.items()})
    assert read() is None  # the whole machine's
    machine.write({f"{top}/{limit}": "4000\n"})
    assert read() == (75, 4000, 3)  # a container's
    machine.write({f"{top}/own.slice/r.service/{name}": text.replace("70", "20") for name, text in files.items()})
    machine.write({f"{top}/own.slice/{limit}": "1000\n"})
    assert read() == (25, 1000, 3)
