"""What a runner's sandbox is made of, in namespaces and in a microVM."""

import os
import shutil
import ssl
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import certifi

from keyrun.cache.gateway.wiring import Gateway
from keyrun.egress import addresses
from keyrun.egress.settings.common import read_text
from keyrun.execute.gpus import gpus_here, take_gpus
from keyrun.execute.sandboxes import Sandboxes
from keyrun.forge.queues.catalog import Program
from keyrun.forge.runners import Release
from keyrun.machines.job_sandbox import host_root, without_icu
from keyrun.machines.releases import unpack_release
from keyrun.model import contract
from keyrun.model.results import Isolation
from keyrun.pools.host import tools
from keyrun.pools.host.tools import HOME, OWN
from keyrun.pools.host.warm_disk import WarmDisk, remove_unused
from keyrun.pools.messages import Order
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.options import make_owned
from keyrun.sandbox.protocol import Job, Listener, Mount, Sandbox, Workspace
from keyrun.sandbox.vm.disks import Disks
from keyrun.sandbox.vm.microvms import MicroVms
from keyrun.sandbox.vm.order import IMAGE_ROOT
from keyrun.sandbox.vm.settings import VmSettings
from keyrun.store.store import Store
from keyrun.toolchains.roots import hand_over

_INSIDE = os.path.join(os.path.dirname(__file__), "inside")
_GATES: dict[Isolation, str] = {"namespaces": addresses.HOST, "microvm": "10.0.2.100"}
_IDLE_S = 3600
"""The most that a runner may wait for its job. The job's own time limit is kept apart."""


class Site(NamedTuple):
    """What all runners of a host share."""

    store: Store
    sandboxes: Sandboxes
    vm: VmSettings
    mounts: Sequence[str]
    warm_disks: str


class Outfit:
    def __init__(self, site: Site, order: Order, cleanup: ExitStack, folder: str) -> None:
        self._site, self._order, self._cleanup, self._folder = site, order, cleanup, folder
        self._is_vm, self._layers = order.isolation == "microvm", list[str]()
        self.gate = f"{_GATES[order.isolation]}:{addresses.PORT}"
        self.files = make_owned(f"{folder}/files")
        self.disk = WarmDisk(site.warm_disks, order.repository, order.warm_disk, site.sandboxes.namespaces)
        remove_unused(site.warm_disks)
        self._disks = Disks(site.sandboxes.namespaces, site.store.layers, [self.disk.versions])

    @property
    def sandbox(self) -> Sandbox:
        sandboxes = self._site.sandboxes
        return MicroVms(sandboxes.pool, self._disks) if self._is_vm else sandboxes.namespaces

    def add_release(self, release: Release) -> bool:
        """Returns whether it had to be fetched."""
        layers, name = self._site.store.layers, f"runner-{release.sha256}"
        self._cleanup.enter_context(layers.pin(name))
        is_new = not layers.is_present(name)
        self._layers.append(layers.ensure(name, lambda target: unpack_release(release, target)))
        return is_new

    def add_warm_disk(self) -> bool:
        """Returns whether there is one."""
        version = self.disk.open(self._cleanup)
        self._layers += [version] if version else []
        return bool(version)

    def ready_for_guests(self, version: str) -> None:
        """So that the next job need not wait for it to be packed."""
        if self._is_vm:
            with ExitStack() as cleanup:
                self._disks.image_of(version, cleanup)

    def job(self, program: Program, gateway: Gateway, listener: Listener, cancel: threading.Event) -> Job:
        order, site, machine = self._order, self._site, self._order.machine
        search = ":".join([f"{OWN}/bin", *(f"{path}/bin" for path in site.mounts), contract.SYSTEM_PATH])
        env = contract.ENV | {"HOME": HOME, "PATH": search} | tools.wire(gateway, _certificates()) | dict(program.env)
        env |= {name: value for name, _, value in (each.partition("=") for each in order.env)}
        workspace = self._workspace(program, gateway)
        present = gpus_here(site.vm.gpu) if machine.gpus else {}
        gpus = (
            take_gpus(machine.gpus, list(present), site.store.settings.cache, cancel, self._cleanup)
            if machine.gpus
            else []
        )
        if self._is_vm:
            root, shown = IMAGE_ROOT, list[str]()
            mounts = [Mount(path, make_owned(f"{self._folder}/mount-{n}"), path) for n, path in enumerate(site.mounts)]
        else:
            installed = host_root(site.sandboxes.installer, site.mounts)
            root, shown, env = installed.root, list(installed.host_mounts), without_icu() | env
            mounts = [Mount("/etc/passwd", f"{self.files}/_keyrun/passwd", is_read_only=True)]
            mounts.append(Mount("/tmp", make_owned(f"{self._folder}/tmp")))  # on disk, or it would count as memory
            mounts += [Mount(path, path, is_read_only=True) for path in site.mounts if path.startswith("/tmp/")]
        return Job(
            argv=["/bin/bash", f"{OWN}/{'boot' if self._is_vm else 'run'}.sh"], env=env, workdir="",
            workspace=workspace, root=root, toolchain=None, host_mounts=shown, network=False,
            timeout_s=order.timeout_s + 2 * _IDLE_S,
            memory=machine.memory, mounts=mounts, listener=listener, gpus=gpus, secrets=program.secrets,
            cpus=machine.cpus, kvm=machine.kvm, gpu_kind=present[gpus[0]] if gpus else "", owns_guest=self._is_vm,
        )  # fmt: skip

    def _workspace(self, program: Program, gateway: Gateway) -> Workspace:
        shutil.copytree(_INSIDE, own := f"{self.files}/_keyrun", dirs_exist_ok=True)
        os.mkdir(f"{own}/bin")
        os.rename(f"{own}/keyrun-secret", f"{own}/bin/keyrun-secret")
        os.chmod(f"{own}/bin/keyrun-secret", 0o755)
        texts = {
            "runner.sh": program.script + "\n",
            "report-patterns": "".join(f"{each}\n" for each in self._order.reports),
        }
        texts |= {
            "passwd": contract.ETC_FILES["/etc/passwd"].replace(contract.HOME, HOME),
            "certificates": _certificates(),
        }
        for name, text in (texts | dict(program.files)).items():
            gateway.write(f"_keyrun/{name}", text)
        layers = self._layers
        if layers and not self._is_vm and self.sandbox.max_layers(max(map(len, layers))) < len(layers):
            for layer in layers:
                shutil.copytree(layer, self.files, symlinks=True, dirs_exist_ok=True)
            layers = []
        os.makedirs(f"{self.files}/_work/_cache", exist_ok=True)
        hand_over(self.files, sandbox_owner())
        return Workspace(self._folder, layers)


@cache
def _certificates() -> str:
    """The authorities that this machine trusts."""
    return read_text(ssl.get_default_verify_paths().cafile or certifi.where())
