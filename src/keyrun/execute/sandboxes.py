"""This machine's two back ends, and which of them a task gets. Only a run that needs a microVM imports that one."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from keyrun.execute.host import open_host
from keyrun.model.errors import MachineError
from keyrun.model.observer import Observer
from keyrun.model.results import Isolation
from keyrun.plan.manifest import Manifest
from keyrun.sandbox.protocol import Job, Sandbox
from keyrun.sandbox.vm.settings import read_vm_settings
from keyrun.store.store import Store
from keyrun.toolchains.host import host_platform

if TYPE_CHECKING:
    from keyrun.sandbox.vm.disks import Disks
    from keyrun.sandbox.vm.pool import Pool

NO_HOST_IN_VM = "it uses host(), and a microVM has none of the host's tools"


class Sandboxes:
    """Safe to share between threads."""

    def __init__(
        self, store: Store, observer: Observer, cancel: threading.Event, pool: "Callable[[], Pool] | None" = None
    ) -> None:
        """With no `pool`, microVMs come from this machine's own image."""
        self._vm_settings = read_vm_settings()
        self.installer, self.namespaces = open_host(store, observer, cancel)
        self._store = store
        self._observer = observer
        self._given_pool = pool
        self._pool: Pool | None = None
        self._opening = threading.Lock()
        self._cleanup = ExitStack()
        self._cleanup.callback(self.namespaces.close)

    def close(self) -> None:
        self._cleanup.close()

    def isolation_for(self, manifest: Manifest, asked: Isolation | None) -> Isolation:
        recipe = manifest.recipe
        if recipe.kvm or (recipe.gpus and self._vm_settings.gpu):
            asked = "microvm"
        isolation = asked or self._store.settings.isolation or "namespaces"
        if isolation == "microvm" and manifest.environment.root.startswith("host:"):
            raise MachineError("vm_unavailable", NO_HOST_IN_VM, "Use toolchain() or oci_root(), or namespaces.")
        return isolation

    def open(self, isolation: Isolation) -> Sandbox:
        if isolation == "namespaces":
            return self.namespaces
        from keyrun.sandbox.vm.microvms import MicroVms

        return MicroVms(self.pool, self.disks)

    @property
    def disks(self) -> "Disks":
        from keyrun.sandbox.vm.disks import Disks

        return Disks(self.namespaces, self._store.layers, [self.installer.folders])

    @property
    def pool(self) -> "Pool":
        from keyrun.sandbox.vm.images import Images
        from keyrun.sandbox.vm.pool import Pool
        from keyrun.sandbox.vm.starter import Starter

        if self._given_pool:
            return self._given_pool()
        with self._opening:
            if self._pool is None:
                # One command keeps no guest waiting unless its own tasks have shown a demand.
                settings = self._vm_settings._replace(pool=(0, self._vm_settings.pool[1]))
                starter = Starter(self.namespaces, settings, self._store.settings.cache, self._observer)
                images = Images(self._store.settings.home, settings.keys)
                image = images.open(images.find(settings.image, host_platform()))
                self._pool = self._cleanup.enter_context(closing(Pool(starter, settings, self._observer)))
                self._pool.use(image)
            return self._pool

    def with_gpus(
        self, job: Job, manifest: Manifest, isolation: Isolation, cancel: threading.Event, cleanup: ExitStack
    ) -> Job:
        from keyrun.execute.gpus import gpus_here, gpus_of_kind, take_gpus

        if isolation == "microvm" and not self._vm_settings.gpu:
            hint = "Bind a GPU to vfio-pci and set KEYRUN_VM_GPU, or run the task in namespaces."
            raise MachineError("no_gpu", "the task has gpus, and this machine passes none through to a VM", hint)
        present = gpus_here(self._vm_settings.gpu)
        fitting = gpus_of_kind(manifest.environment.gpu, present)
        taken = take_gpus(manifest.recipe.gpus, fitting, self._store.settings.cache, cancel, cleanup)
        return replace(job, gpus=taken, gpu_kind=present[taken[0]])
