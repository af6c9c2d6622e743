"""`runner add` and `runner remove`, into a scratch root, and what the service refuses."""

import json
import os
import plistlib
import shlex
import subprocess
import sys

import pytest

from keyrun.machines import program
from keyrun.machines.adding import plan_add
from keyrun.machines.platforms import with_systemd
from keyrun.machines.steps import Steps, carry_out
from keyrun.machines.wanted import Wanted
from tests.support.insights import SLUG
from tests.support.machine import UNIT, UNITS
from tests.support.repo import finish

pytestmark = pytest.mark.machines

TOKEN = "etc/keyrun-runner/octo.app-1.token"
TARGET = "on: [push, pull_request_target]\njobs: {t: {runs-on: self-hosted, steps: [{run: 'true'}]}}"


def commands(setup):
    return [each["command"] for each in setup["commands"]]


def test_it_prints_and_runs_the_dry_runs_plan_and_a_second_time_changes_nothing(machine, hub):
    arguments = "runner", "add", "--repo", SLUG, "--host", "Box.example", "--root", machine.root, "--memory", "8GiB"
    planned = machine.keyrun(*arguments, "--dry-run").text
    assert machine.files() == {} and "MemoryMax=8192M" in planned
    done = machine.keyrun(*arguments)
    assert done.text == planned.replace("Nothing was changed.\n\n", "") and "heartbeat and hooks are off" in done.stderr
    files = machine.files()
    assert files[TOKEN] == f"{hub.token}\n".encode() and (machine.root / TOKEN).stat().st_mode & 0o777 == 0o600
    assert hub.token not in done.text + done.stderr and hub.token.encode() not in files[f"{UNITS}/{UNIT}"]
    (user,) = (line.split(":") for line in files["etc/passwd"].decode().splitlines())
    assert [user[0]] == machine.settings("User") and user[2] != "0" and user[6].endswith("nologin")
    assert str(files[f"{UNITS}/multi-user.target.wants/{UNIT}"]) == f"/{UNITS}/{UNIT}"
    assert all(method == "GET" for method, _, _ in hub.requests)

    assert commands(machine.json(*arguments)) == [f"systemctl --root={machine.root} enable {UNIT}"]
    assert machine.files() == files
    hub.token = "ghp_renewed"
    machine.using(GH_TOKEN=hub.token).keyrun(*arguments)
    assert machine.files()[TOKEN] == b"ghp_renewed\n" and machine.files() != files | {TOKEN: b"ghp_renewed\n"}


def test_systemd_accepts_the_unit_and_rates_it_hardened(machine):
    odd = "/usr/share/doc"
    machine.add("--label", "gpu, big", "--mount", odd)
    unit = machine.root / UNITS / UNIT
    verified = subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", unit], capture_output=True)
    assert (verified.returncode, verified.stderr) == (0, b"")
    rated = subprocess.run(
        ["systemd-analyze", "security", "--offline=true", "--threshold=40", unit], capture_output=True
    )
    assert rated.returncode == 0, rated.stdout[-200:]
    assert shlex.split(*machine.settings("ExecStart"))[-6:] == ["--label", "gpu", "--label", "big", "--mount", odd]
    assert machine.settings("MemoryMax") == ["75%"]
    unit.write_text(unit.read_text().replace("OOMPolicy", "OomPolicy"))
    assert subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", unit], capture_output=True).returncode


def test_the_service_reads_ghs_own_file_or_a_root_only_one_where_there_is_one(machine, hub, tmp_path):
    machine.add()
    hosts = tmp_path / "50% gh/hosts.yml"
    machine.write({hosts: f"{hub.url[7:]}:\n    user: alice\n    oauth_token: {hub.token}\n"})
    machine.env["GH_CONFIG_DIR"] = str(hosts.parent)
    machine.add()
    assert machine.settings("LoadCredential") == [f"gh-hosts:{tmp_path}/50%% gh/hosts.yml"]
    assert TOKEN not in machine.files()
    hub.release_checksum = ""
    hosts.rename(hosts.with_name("gh-hosts"))
    service = machine.using(GH_TOKEN="wrong", CREDENTIALS_DIRECTORY=hosts.parent)
    assert "no runner with a checksum" in service.keyrun("runner", "serve", "--repo", SLUG, status=3).stderr

    hub.release_checksum, token = None, machine.write({"token": f"{hub.token}\r\n"}).path / "token"
    assert machine.add("--token-file", "token", status=2)["error"]["code"] == "exposed_token"
    token.chmod(0o600)
    del machine.env["GH_TOKEN"]
    if os.geteuid() == 0:
        machine.add("--token-file", "token")
        assert machine.settings("LoadCredential") == [f"github-token:{token}"]
    else:
        assert machine.add("--token-file", "token", status=2)["error"]["code"] == "exposed_token"


def test_a_public_repository_is_refused_and_what_exposes_the_machine_is_named(machine, hub, repo):
    assert len(machine.add("--dry-run")["warnings"]) == 1
    hub.private_forks = {"run_workflows_from_fork_pull_requests": True}
    assert "not all outside contributors need approval" in machine.add("--dry-run")["warnings"][0]
    repo.private, repo.files = False, {".github/workflows/label.yml": TARGET}
    assert machine.add(status=2)["error"]["code"] == "public_repository" and machine.files() == {}
    assert "is public" in machine.keyrun("runner", "serve", "--repo", SLUG, status=2).stderr and not hub.registrations
    lax, target, _ = machine.add("--allow-public")["warnings"]
    assert "first_time_contributors" in lax and target.startswith(".github/workflows/label.yml: pull_request_target")
    assert machine.settings("ExecStart")[0].endswith(" --allow-public")
    repo.fork_approval = "all_external_contributors"
    assert machine.add("--allow-public")["warnings"][0] == target


def test_a_runner_with_another_checksum_is_never_unpacked_or_registered(machine, hub):
    hub.release_checksum = "0" * 64
    assert "does not have the checksum" in machine.keyrun("runner", "serve", "--repo", SLUG, status=3).stderr
    assert not hub.registrations and not list(machine.home.glob("runners/*/releases/*"))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("--label", "a\nExecStartPre=x"), "is no label"),
        (("--memory", "8"), "512MiB or more"),
        (("--memory", "150%"), "is not a size"),
        (("--mount", "/"), "overlaps /etc"),
        (("--mount", "/nowhere"), "is not a folder"),
        (("--token-file", "nothing"), "No such file"),
        (("--repo", "octo/nothing"), "has no repository"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(machine, arguments, said):
    assert said in machine.add(*arguments, status=2)["error"]["message"] and machine.files() == {}


def test_remove_takes_one_runner_away_and_the_last_takes_the_rest(machine):
    machine.add()
    alone = machine.files()
    machine.add("--slot", "2")
    machine.write({machine.root / "var/lib/keyrun-runner/octo.app-2/cache/file": ""})
    assert machine.remove("--slot", "2", "--dry-run")["commands"] and machine.files() != alone
    assert "these are: keyrun-runner-octo.app-1" in machine.remove("--slot", "3")["warnings"][0]
    machine.remove("--slot", "2")
    assert machine.files() == alone
    machine.remove()
    assert not [path for path in machine.files() if "keyrun" in path] and machine.files()["etc/passwd"] == b""
    assert machine.remove()["commands"] == []


def test_sudo_is_used_only_where_the_user_may_not_write(tmp_path, monkeypatch):
    def begins(root):
        steps = Steps(root)
        steps.write("/etc/file", "text")
        return steps.listed[0].argv[0]

    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert (begins("/"), begins(str(tmp_path))) == ("sudo", "install")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert begins("/") == "install"


@pytest.fixture
def plan_for(machine, monkeypatch):
    for name in list(os.environ):
        monkeypatch.delenv(name)
    for name, value in (machine.env | {"WSL_DISTRO_NAME": "Debian"}).items():
        monkeypatch.setenv(name, value)
    return lambda platform: plan_add(Wanted(SLUG, "box"), "75%", str(machine.root), platform, is_dry=False)


def test_on_wsl2_it_turns_systemd_on_and_says_how_to_stay_alive(machine, plan_for):
    machine.write({machine.root / "etc/wsl.conf": "# mine\r\n[user]\r\ndefault=me"})
    setup, steps = plan_for("wsl2")
    carry_out(steps, lambda command: None)
    assert machine.files()["etc/wsl.conf"] == b"# mine\r\n[user]\r\ndefault=me\r\n[boot]\r\nsystemd=true\r\n"
    assert "wsl --shutdown" in str(setup.next_steps) and "-d Debian --exec sleep infinity" in str(setup.next_steps)
    assert len(plan_for("wsl2").steps) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "[boot]\nsystemd=true\n"),
        ("[boot]", "[boot]\nsystemd=true"),
        ("\ufeff[Boot]\nsystemd = false # no\n", "\ufeff[Boot]\nsystemd = true # no\n"),
        ("[boot]\n#systemd=true\n[x]\nsystemd=0\n", "[boot]\nsystemd=true\n#systemd=true\n[x]\nsystemd=0\n"),
    ],
)
def test_wsl_conf_keeps_all_else(old, new):
    assert with_systemd(old) == with_systemd(new) == new


def test_selinux_is_warned_of_when_keyrun_is_in_a_home(machine, plan_for, monkeypatch):
    machine.write({machine.root / "sys/fs/selinux/enforce": "1"})
    for folder, is_warned in (("/opt/keyrun", False), ("/home/me/.local", True)):
        monkeypatch.setattr(program, "folders", lambda folder=folder: [folder])
        assert ("SELinux" in str(plan_for("linux").setup.warnings)) == is_warned


def test_on_macos_it_only_prints_the_steps(machine, plan_for):
    setup, steps = plan_for("macos")
    said = "\n".join(setup.next_steps)
    assert steps == [] and "sysadminctl -addUser" in said and "actions-runner-osx-" in said and "shasum -a 256" in said
    agent = plistlib.loads(said[said.index("<?xml") : said.index("END\nlaunchctl")].encode())
    assert agent["ProgramArguments"][1:3] == ["runner", "heartbeat"]
    for step in setup.next_steps:
        subprocess.run(["bash", "-n"], input=step.partition("\n")[2], text=True, check=True)


def test_on_windows_it_points_to_wsl2_without_a_posix_module(machine):
    script = """import sys, click, subprocess, threading
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
from keyrun.cli.main import main
main()"""
    machine.command = [sys.executable, "-c", script]
    done = finish(machine.start("runner", "add", "--repo", SLUG, "--json"), 2)
    assert "wsl --install" in json.loads(done.stdout)["error"]["hint"]
