"""Why a host cannot start a sandbox, and the fix."""

import os
from contextlib import suppress
from typing import NamedTuple

from keyrun.model.errors import MachineError


class Host(NamedTuple):
    kernel: str
    in_container: bool = False
    apparmor_restricts: bool = False
    namespaces_off_by: str | None = None
    """The sysctl that forbids user namespaces."""


def read_host() -> Host:
    switches = ("user.max_user_namespaces", "kernel.unprivileged_userns_clone")
    return Host(
        kernel=os.uname().release,
        in_container=any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
        or "KUBERNETES_SERVICE_HOST" in os.environ,
        apparmor_restricts=_sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1",
        namespaces_off_by=next((name for name in switches if _sysctl(name) == "0"), None),
    )


def explain_failure(complaint: str, bwrap: str, host: Host) -> MachineError:
    if host.kernel.endswith("-Microsoft"):
        cause = "WSL1 has no user namespaces"
        fix = "In PowerShell, run `wsl --set-version DISTRIBUTION 2` to move to WSL2."
    elif host.namespaces_off_by:
        cause = f"user namespaces are turned off by {host.namespaces_off_by}"
        value = 15000 if host.namespaces_off_by.startswith("user.") else 1
        fix = f"Run `sudo sysctl -w {host.namespaces_off_by}={value}`, and keep it in /etc/sysctl.d."
    elif host.in_container:
        cause = "this container forbids user namespaces, or masks /proc"
        fix = (
            "Start the container as an ordinary user, with `--security-opt seccomp=unconfined "
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`, or with `--privileged`."
        )
    elif host.apparmor_restricts:
        cause = "AppArmor lets only programs with a profile use user namespaces, as on Ubuntu 24.04"
        profile = "abi <abi/4.0>, profile keyrun-bwrap /usr/bin/bwrap flags=(unconfined) { userns, }"
        fix = (
            f"Run `sudo apt-get install bubblewrap && echo '{profile}' | sudo tee /etc/apparmor.d/keyrun-bwrap "
            "&& sudo apparmor_parser -r /etc/apparmor.d/keyrun-bwrap`."
        )
    elif "microsoft" in host.kernel:
        cause = "this WSL2 kernel refused"
        fix = "In PowerShell, run `wsl --update`. Keep KEYRUN_HOME and the cache folder off /mnt/c."
    else:
        cause = f"{bwrap} cannot make its namespaces"
        fix = "Let ordinary users make user namespaces here, outside any chroot or seccomp filter that forbids them."
    return MachineError("sandbox_unavailable", f"no sandbox can start: {cause} ({complaint})", fix)


def _sysctl(name: str) -> str | None:
    with suppress(OSError), open("/proc/sys/" + name.replace(".", "/")) as stream:
        return stream.read().strip()
    return None
