"""What `runner add` does and says on WSL2, on macOS and under SELinux."""

import os
import plistlib
import re
import shlex

from keyrun.forge.actions_values import About
from keyrun.forge.runners import Release
from keyrun.machines import program
from keyrun.machines.steps import Steps
from keyrun.machines.wanted import Wanted
from keyrun.model.errors import MachineError, UsageError

_WSL_CONF = "/etc/wsl.conf"
_MAC_USER = "runner"


def turn_on_systemd(steps: Steps) -> None:
    if os.uname().release.endswith("-Microsoft"):
        hint = "Convert it in PowerShell: `wsl --set-version DISTRIBUTION 2`."
        raise MachineError("wrong_platform", "this is WSL 1, which has neither systemd nor namespaces", hint)
    old = steps.read(_WSL_CONF) or ""
    if "\0" in old:
        raise UsageError("bad_encoding", f"{_WSL_CONF} looks like UTF-16", "Save it as UTF-8.")
    if (new := with_systemd(old)) != old and not steps.is_live:
        steps.write(_WSL_CONF, new)


def with_systemd(text: str) -> str:
    """configparser would drop the comments."""
    newline = "\r\n" if "\r\n" in text else "\n"
    section = re.search(r"(?ims)^\ufeff?[ \t]*\[boot\][^\r\n]*(.*?)(?=^[ \t]*\[|\Z)", text)
    if not section:
        return text + newline * (text[-1:] not in ("", "\n")) + f"[boot]{newline}systemd=true{newline}"
    body, found = re.subn(r"(?im)^([ \t]*systemd[ \t]*=[ \t]*)[^\s#]*", r"\1true", section[1])
    return text[: section.start(1)] + (body if found else f"{newline}systemd=true{body}") + text[section.end(1) :]


def wsl_steps(*, is_live: bool) -> list[str]:
    name = os.environ.get("WSL_DISTRO_NAME") or "DISTRIBUTION"
    task = f"""$keep = New-ScheduledTaskAction -Execute wsl.exe -Argument '-d {name} --exec sleep infinity'
$always = New-ScheduledTaskSettingsSet -ExecutionTimeLimit 0 -AllowStartIfOnBatteries -DontStopIfGoingOnBatteries
Register-ScheduledTask keyrun-{name} -Action $keep -Settings $always -Trigger (New-ScheduledTaskTrigger -AtLogOn)
Start-ScheduledTask keyrun-{name}
powercfg /change standby-timeout-ac 0"""
    return [
        *["systemd starts, and the runner with it, after `wsl --shutdown` in PowerShell."] * (not is_live),
        "WSL stops a distribution that has no window open, whatever services it runs. To keep it alive, and the PC "
        f"awake, run this in PowerShell as an administrator:\n{task}",
    ]


def selinux_warnings(steps: Steps) -> list[str]:
    in_a_home = any(folder.startswith(("/home/", "/root/")) for folder in program.folders())
    warning = (
        "SELinux is enforcing, and usually keeps a service from what is in a home folder. If it does not start, "
        "install keyrun under /opt, and give --token-file."
    )
    return [warning] * (in_a_home and steps.read("/sys/fs/selinux/enforce") == "1")


def macos_labels(wanted: Wanted) -> list[str]:
    return ["macOS" if label == "linux" else label for label in wanted.all_labels]


def macos_steps(wanted: Wanted, about: About, release: Release, host: str) -> list[str]:
    agent = "~/Library/LaunchAgents/keyrun.heartbeat.plist"
    command = [f"/Users/{_MAC_USER}/.local/bin/keyrun", "runner", "heartbeat", "--host", wanted.host]
    plist = plistlib.dumps({"Label": "keyrun.heartbeat", "ProgramArguments": command, "KeepAlive": True}).decode()
    labels = ",".join([wanted.all_labels[0], *wanted.labels])
    token = f"gh api --hostname {host} -X POST repos/{about.name}/actions/runners/registration-token -q .token"
    return [
        "macOS has no sandbox for jobs, so one job can leave things for the next. keyrun changes nothing here. Make a "
        f"standard user, who is no administrator:\nsudo sysadminctl -addUser {_MAC_USER} -password -",
        f"As yourself, get a registration token, which lasts an hour:\n{token}",
        f"""Log in as {_MAC_USER}. Fetch and check the runner, give it that token, and start its LaunchAgent:
mkdir ~/actions-runner && cd ~/actions-runner
curl -fLo runner.tar.gz {shlex.quote(release.url)}
echo '{release.sha256}  runner.tar.gz' | shasum -a 256 -c && tar xzf runner.tar.gz
./config.sh --url {shlex.quote(about.url)} --name {wanted.runner} --labels {labels}
./svc.sh install && ./svc.sh start""",
        "For health reports, install keyrun as that user, with `keyrun` in ~/.local/bin. Set KEYRUN_SERVER, and paste "
        f"""a key from `keyrun token create --role health`:
keyrun runner key --stdin
keyrun runner hooks install --dir ~/actions-runner --host {wanted.host} && ./svc.sh stop && ./svc.sh start
cat >{agent} <<'END'
{plist}END
launchctl bootstrap gui/$(id -u) {agent}""",
        "A LaunchAgent runs only while its user is logged in. Keep the Mac awake:\nsudo pmset -c sleep 0",
    ]
