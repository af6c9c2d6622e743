"""The systemd units. None may hide a part of /proc or forbid namespaces, or no sandbox could start."""

import hashlib
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keyrun.machines import program
from keyrun.machines.key import KEY_FILE, Key
from keyrun.machines.wanted import Wanted

USER = "keyrun-runner"
HEARTBEAT = "keyrun-heartbeat.service"
STATE, SETTINGS = f"/var/lib/{USER}", "/etc/keyrun-runner"
HEALTH_FILE, KEY_COPY = f"{SETTINGS}/health", f"{SETTINGS}/{KEY_FILE}"
SYSUSERS = f'u {USER} - "keyrun runners" {STATE}\n'

_HARDENING = """User=keyrun-runner
NoNewPrivileges=yes
CapabilityBoundingSet=
ProtectSystem=strict
ProtectHome=tmpfs
PrivateTmp=yes
PrivateDevices=yes
ProtectClock=yes
ProtectControlGroups=yes
RestrictRealtime=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
SystemCallFilter=~@clock @cpu-emulation @keyring @module @obsolete @raw-io @reboot @swap
SystemCallErrorNumber=EPERM"""
_HIDDEN = ("/home/", "/root/", "/run/user/", "/tmp/", "/var/tmp/")


class Credential(NamedTuple):
    name: str
    path: str
    secret: str | None
    """What `add` writes there, if it does."""


HEALTH_KEY = Credential(KEY_FILE, KEY_COPY, None)


def runner_unit_name(wanted: Wanted) -> str:
    return f"{USER}-{wanted.instance}.service"


def state_of(wanted: Wanted) -> str:
    return f"{STATE}/{wanted.instance}"


def runner_unit(wanted: Wanted, memory: str, env: Mapping[str, str], credentials: Sequence[Credential]) -> str:
    own = {"KEYRUN_HOME": state_of(wanted), "XDG_CACHE_HOME": f"{state_of(wanted)}/cache"}
    service = f"""Type=notify
TimeoutStartSec=10min
StateDirectory={USER}/{wanted.instance}
StateDirectoryMode=0700
# A stop waits for the running job.
KillMode=mixed
TimeoutStopSec=30min
MemoryMax={memory}
MemorySwapMax=0
# When the kernel kills a job's process, the runner must live on to say so.
OOMPolicy=continue
TasksMax=16384
LimitNOFILE=65536"""
    about = f"keyrun runner {wanted.slot} for {wanted.repo}"
    return _unit(about, ["serve", *wanted.arguments], service, {**env, **own}, credentials, wanted.mounts)


def health_settings(key: Key) -> str:
    return f"{_digest(key.secret)}\nKEYRUN_SERVER={shlex.quote(key.server)}\n"


def heartbeat_unit(host: str) -> str:
    service = "MemoryMax=256M\nRestrictNamespaces=yes\nProtectKernelTunables=yes"
    return _unit("keyrun heartbeat", ["heartbeat", "--host", host], service, {}, [HEALTH_KEY], ())


def _unit(
    about: str,
    arguments: Sequence[str],
    service: str,
    env: Mapping[str, str],
    credentials: Sequence[Credential],
    mounts: Sequence[str],
) -> str:
    command = " ".join(_quoted(word).replace("$", "$$") for word in (*program.COMMAND, "runner", *arguments))
    variables = {**env, "PYTHONPATH": program.search_path()}
    lines = [f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items() if value]
    lines += [
        f"EnvironmentFile=-{SETTINGS}/environment",
        *[f"EnvironmentFile={HEALTH_FILE}"] * (HEALTH_KEY in credentials),
    ]
    for name, path, secret in credentials:
        lines += [_digest(secret)] if secret else []
        lines += [f"LoadCredential={name}:{path.replace('%', '%%')}"]
    shown = [path for path in (*program.folders(), *mounts) if f"{path}/".startswith(_HIDDEN)]
    lines += [_HARDENING, *(f"BindReadOnlyPaths={_quoted(path)}" for path in shown)]
    settings = "\n".join(lines)
    return f"""# Written by `keyrun runner add`. Make your own changes with `systemctl edit`.
[Unit]
Description={about}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
ExecStart={command}
Restart=always
RestartSec=60
{service}
{settings}

[Install]
WantedBy=multi-user.target
"""


def _digest(secret: str) -> str:
    """So that a file that anybody can compare changes with one that only root can."""
    return f"# SHA-256 {hashlib.sha256(secret.encode()).hexdigest()[:12]}"


def _quoted(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    return f'"{escaped}"' if any(letter in word for letter in " \t\n\"'\\;") else escaped
