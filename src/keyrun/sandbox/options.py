"""The options with which bubblewrap keeps the sandbox contract, on a host and in a guest alike."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from keyrun.model import contract
from keyrun.model.errors import MachineError
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.protocol import Job, Mount

_HOST_BUNDLES = (contract.CERTIFICATES, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")

ISOLATION = (
    *("--unshare-all", "--unshare-user", "--uid", str(contract.UID), "--gid", str(contract.UID)),
    *("--hostname", contract.HOSTNAME, "--cap-drop", "ALL", "--die-with-parent"),
)


def system_options(root: str, toolchain: str | None, memory: int | None) -> list[str]:
    options = ["--ro-bind", root, "/", *(("--ro-bind", toolchain, contract.TOOLCHAIN) if toolchain else ())]
    size = [] if memory is None else ["--size", str(memory)]
    options += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", *size, "--tmpfs", "/tmp"]
    return [*options, "--dir", contract.HOME]


def bind_options(mount: Mount, source: str) -> list[str]:
    return ["--ro-bind" if mount.is_read_only else "--bind", source, mount.target]


def variable_options(variables: Mapping[str, str]) -> list[str]:
    return [word for name, value in variables.items() for word in ("--setenv", name, value)]


def secret_options(secrets: Mapping[str, str]) -> list[str]:
    for name, value in secrets.items():
        if "\0" in name + value:  # what follows would be read as more options
            message = f"the secret {name!r} holds a NUL character, which no variable can"
            raise MachineError("sandbox_failed", message, "Store it in base64, and decode it in the task.")
    return variable_options(secrets)


def command_options(workdir: str, argv: Sequence[str]) -> list[str]:
    return ["--chdir", f"{contract.WORKSPACE}/{workdir}".rstrip("/"), "--", *argv]


def trust_options(job: Job, place: Callable[[str, bytes], str]) -> list[str]:
    """An open task knows the host's names and trusts its certificates. `place` makes a file, and says where it is."""
    hosts = contract.ETC_FILES["/etc/hosts"].encode()
    with suppress(FileNotFoundError), open("/etc/hosts", "rb") as own:
        hosts += own.read()
    options = ["--ro-bind", place("hosts", hosts), "/etc/hosts"]
    if (bundle := next(filter(os.path.isfile, _HOST_BUNDLES), None)) and has_bundle(job):
        with open(bundle, "rb") as own:
            options += ["--ro-bind", place("certificates", own.read()), contract.CERTIFICATES]
    return options


def has_bundle(job: Job) -> bool:
    """Whether the root has a file of certificates that another can be mounted over."""
    path = job.root + contract.CERTIFICATES
    return os.path.isfile(path) and not os.path.islink(path)


def make_owned(folder: str) -> str:
    os.mkdir(folder)
    if (owner := sandbox_owner()) is not None:
        os.chown(folder, owner, owner)
    return folder
