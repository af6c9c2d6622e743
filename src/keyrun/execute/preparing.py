"""From a manifest to a job that a sandbox can run: its files, variables, network, GPUs and caches."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from keyrun.execute.caches import TaskCaches
from keyrun.execute.sandboxes import Sandboxes
from keyrun.execute.services import with_services
from keyrun.execute.terms import Terms
from keyrun.execute.workspace import WorkspaceBuilder
from keyrun.model import contract
from keyrun.model.files import File
from keyrun.plan.manifest import Manifest
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.protocol import Job, Sandbox, Wanted
from keyrun.source.files import SourceFiles
from keyrun.store.store import Store
from keyrun.store.trees import read_tree
from keyrun.toolchains.install import Installed

if TYPE_CHECKING:
    from keyrun.egress.proxy import Link
    from keyrun.execute.network import Network


class Prepared(NamedTuple):
    sandbox: Sandbox
    job: Job
    caches: TaskCaches
    link: "Link | None"


class Preparer:
    """`prepare` may be called from several threads."""

    def __init__(
        self, store: Store, sources: SourceFiles, sandboxes: Sandboxes, cancel: threading.Event, *, has_logins: bool
    ) -> None:
        self._store, self._sources, self._sandboxes = store, sources, sandboxes
        self._cancel, self._has_logins = cancel, has_logins
        self._workspaces = WorkspaceBuilder(store.layers, sandbox_owner())
        self._network: Network | None = None
        self._opening = threading.Lock()

    def close(self) -> None:
        if self._network:
            self._network.close()
        self._workspaces.close()

    def prepare(
        self,
        manifest: Manifest,
        installed: Installed,
        inputs: list[File],
        command: Sequence[str],
        extra_env: dict[str, str],
        terms: Terms,
        cleanup: ExitStack,
        added: Sequence[File] = (),
        *,
        uses_caches: bool,
    ) -> Prepared:
        blobs, recipe = self._store.blobs, manifest.recipe
        isolation = self._sandboxes.isolation_for(manifest, terms.isolation)
        sandbox, own = self._sandboxes.open(isolation), (inputs, self._sources.contents)
        deps = [(read_tree(blobs, tree), blobs.contents) for tree in manifest.deps]
        folder = f"{self._store.scratch}/task-{os.urandom(6).hex()}"
        argv = with_services(recipe.services, command)
        if argv[0] == "bash" and "PATH" in dict(recipe.env):
            argv = ("/bin/bash", *argv[1:])
        job = Job(
            argv=argv,
            env=installed.env | contract.ENV | {"KEYRUN_CPUS": str(recipe.cpus)},
            workdir=recipe.workdir,
            workspace=self._workspaces.build(sandbox, folder, recipe, own, deps, cleanup, added),
            root=installed.root,
            toolchain=installed.toolchain,
            host_mounts=installed.host_mounts,
            network=recipe.level == "open",
            timeout_s=recipe.timeout_ms / 1000,
            memory=recipe.memory,
            cpus=recipe.cpus,
            wanted=Wanted(recipe.reports, recipe.outputs, [f.path for f in added], self._store.settings.output_size),
            kvm=recipe.kvm,
        )
        if recipe.gpus:
            job = self._sandboxes.with_gpus(job, manifest, isolation, terms.cancel or self._cancel, cleanup)
        parts, link = [*deps, own], None
        if recipe.level == "declared":
            job, link = self._open_network().connect(sandbox, job, manifest, parts, cleanup)
        wanted = uses_caches and recipe.level != "reproducible"
        how = {"wanted": wanted, "is_apart": isolation == "microvm" and terms.origin.tier == "local"}
        caches = TaskCaches(self._store, sandbox, manifest, folder, cleanup, terms.origin, **how)
        env = {**job.env, **extra_env, **dict(recipe.env)}
        env |= caches.env(dict(recipe.env), parts)
        job = replace(job, env=env, secrets=terms.secrets, mounts=[*job.mounts, *caches.mounts])
        return Prepared(sandbox, job, caches, link)

    def _open_network(self) -> "Network":
        with self._opening:
            if self._network is None:
                from keyrun.execute.network import Network

                self._network = Network(self._store, self._cancel, has_logins=self._has_logins)
            return self._network
