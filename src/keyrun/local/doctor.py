"""`keyrun doctor`: whether this host can run tasks, found by running one."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

from keyrun.execute.host import open_host
from keyrun.execute.sandboxes import Sandboxes
from keyrun.local.session import Session
from keyrun.model import contract
from keyrun.model.environment import Environment, Root, packages_digest
from keyrun.model.errors import KeyrunError, MachineError
from keyrun.model.observer import Observer
from keyrun.model.units import GIB, format_size
from keyrun.sandbox.capacity import machine_capacity
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.options import make_owned
from keyrun.sandbox.probe import bwrap_version
from keyrun.sandbox.protocol import Job, Sandbox, Workspace
from keyrun.sandbox.vm.images import Images
from keyrun.sandbox.vm.settings import read_vm_settings
from keyrun.source.repository import git_environment, run_git
from keyrun.toolchains.host import host_platform
from keyrun.toolchains.install import Installer
from keyrun.toolchains.lock import ROOT
from keyrun.toolchains.resolve import first_resolution

_OLDEST_GIT = (2, 34)


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    ok: bool
    checks: list[Finding]


def doctor(session: Session) -> Diagnosis:
    findings = [_git(), _store(session), _machine(), *_sandbox(session), *_microvms(session), *_server()]
    return Diagnosis(all(finding.status != "failed" for finding in findings), findings)


def _git() -> Finding:
    try:
        said = run_git(["--version"], "/", git_environment()).decode().strip()
    except MachineError as error:
        return Finding("git", "failed", error.message, error.hint)
    if tuple(map(int, re.findall(r"\d+", said)[:2])) < _OLDEST_GIT:
        return Finding("git", "failed", said, "Install git 2.34 or later.")
    return Finding("git", "ok", said)


def _store(session: Session) -> Finding:
    settings = session.store.settings
    free = shutil.disk_usage(settings.home).free
    detail = f"{settings.home}, bounded at {format_size(settings.store_size)}, with {format_size(free)} free"
    if settings.home.startswith("/mnt/") and "microsoft" in os.uname().release:
        return Finding("store", "warning", detail, "On WSL2, set KEYRUN_HOME to a folder of the Linux disk.")
    if free < GIB:
        return Finding("store", "warning", detail, "Free some space, or set KEYRUN_HOME to a larger disk.")
    return Finding("store", "ok", detail)


def _server() -> list[Finding]:
    if not os.environ.get("KEYRUN_SERVER"):
        return []
    from keyrun.remote.client import Client

    try:
        with closing(Client.from_environment()) as client:
            token = client.get("/token")
    except KeyrunError as error:
        return [Finding("server", "warning", error.message, error.hint)]
    return [Finding("server", "ok", f"{client.url}, as {token['name']} with the role {token['role']}")]


def _machine() -> Finding:
    cpus, memory = machine_capacity()
    return Finding("machine", "ok", f"{host_platform()}, {cpus} cpus, {format_size(memory)} of memory")


def _sandbox(session: Session) -> Iterator[Finding]:
    try:
        installer, sandbox = open_host(session.store, session.observer, session.cancel)
    except MachineError as error:
        yield Finding("sandbox", "failed", error.message, error.hint)
        return
    with closing(sandbox):
        version = ".".join(map(str, bwrap_version(sandbox.bwrap)))
        user = f", started as user {owner}" if (owner := sandbox_owner()) else ""
        yield Finding("sandbox", "ok", f"bubblewrap {version} at {sandbox.bwrap}{user}")
        if sandbox.cgroups:
            yield Finding("limits", "ok", f"memory and processes are limited by cgroup v{sandbox.cgroups.version}")
        else:
            fix = "For exact limits, start keyrun where it may make cgroups, as with `systemd-run --user --scope`."
            yield Finding("limits", "warning", "no usable cgroup, so memory is limited by polling", fix)
        if sandbox.has_overlays():
            yield Finding("overlays", "ok", "large inputs are cached and mounted")
        else:
            fix = "Overlays need Linux 5.11, bubblewrap 0.11, and a KEYRUN_HOME that is not itself on an overlay."
            yield Finding("overlays", "warning", "large inputs are copied for each task, which is slower", fix)
        try:
            yield _trial(session, installer, sandbox)
        except MachineError as error:
            yield Finding("task", "failed", error.message, error.hint)


def _microvms(session: Session) -> list[Finding]:
    """Only where there is an image: most machines need none."""
    if not (Images(session.store.settings.home).digests() or read_vm_settings().image):
        return []
    try:
        with closing(Sandboxes(session.store, Observer(), session.cancel)) as sandboxes:
            trial, pool = _trial(session, sandboxes.installer, sandboxes.open("microvm")), sandboxes.pool
            assert pool.image
            detail, why = f"a task ran on the image {pool.image.digest[:12]}", pool.starter.why_emulated
    except MachineError as error:
        return [Finding("microvm", "failed", error.message, error.hint)]
    if trial.status != "ok":
        return [replace(trial, name="microvm")]
    fix = "Turn virtualization on in the firmware or the cloud's settings, and add this user to the group kvm."
    return [
        Finding("microvm", "warning", f"{detail}, emulated: {why}", fix)
        if why
        else Finding("microvm", "ok", f"{detail}, with KVM")
    ]


def _trial(session: Session, installer: Installer, sandbox: Sandbox) -> Finding:
    platform = host_platform()
    packages = first_resolution(session.store.results, session.solve, ROOT, platform)
    installed = installer.install(Environment(platform, Root("base", packages_digest(packages), packages), (), ()))
    workspace = Workspace(make_owned(f"{session.store.scratch}/trial-{os.urandom(4).hex()}"))
    make_owned(workspace.files)
    command = (*contract.SHELL, "echo sealed > file && cat file")
    job = Job(command, installed.env, "", workspace, installed.root, None, (), False, 60, GIB)
    said = bytearray()
    sandbox.run(job, said.extend, session.cancel)
    if said == b"sealed\n":
        return Finding("task", "ok", "a sealed task ran on the base root")
    fix = f"Delete {session.store.settings.cache}, and check that its disk is not mounted noexec."
    return Finding("task", "failed", f"a trial task printed: {said.decode(errors='replace').strip()}", fix)
