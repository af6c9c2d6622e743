"""Connecting a declared task to the dependency proxy. Only a run that executes one imports this."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from keyrun.egress.addresses import HOST, PORT
from keyrun.egress.clients import CA_BUNDLE
from keyrun.egress.messages import Unavailable
from keyrun.egress.proxy import Link, Proxy
from keyrun.execute.workspace import Part
from keyrun.model import contract
from keyrun.model.errors import MachineError
from keyrun.model.units import GIB
from keyrun.plan.manifest import Manifest
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.options import has_bundle, make_owned
from keyrun.sandbox.protocol import Job, Listener, Mount, Sandbox, Wanted, Workspace
from keyrun.store.folders import remove_tree, settle
from keyrun.store.store import Store

_ASKING_S = 60


class Network:
    """Safe to share between threads."""

    def __init__(self, store: Store, cancel: threading.Event, *, has_logins: bool) -> None:
        self._proxy = Proxy(store, has_logins=has_logins)
        self._scratch = store.scratch
        self._cancel = cancel

    def connect(
        self, sandbox: Sandbox, job: Job, manifest: Manifest, files: Sequence[Part], cleanup: ExitStack
    ) -> tuple[Job, Link]:
        """`job` does not have the task's own variables yet, so they cannot choose an upstream."""
        hosts = manifest.recipe.hosts
        link = self._proxy.link(hosts, files, manifest.environment, partial(self._run_sealed, sandbox, job))
        cleanup.callback(link.stop)
        mounts = []
        for number, (path, content) in enumerate(link.files.items()):
            source = f"{job.workspace.folder}/proxy-{number}"
            with open(source, "wb") as stream:
                stream.write(content)
            settle(source, sandbox_owner())
            mounts.append(Mount(path, source))
            if path == CA_BUNDLE and has_bundle(job):
                mounts.append(Mount(contract.CERTIFICATES, source))
        listener = Listener(HOST, PORT, link.serve)
        return replace(job, env={**job.env, **link.env}, mounts=mounts, listener=listener), link

    def close(self) -> None:
        self._proxy.close()

    def _run_sealed(self, sandbox: Sandbox, job: Job, script: str) -> bytes:
        workspace = Workspace(make_owned(f"{self._scratch}/ask-{os.urandom(6).hex()}"))
        said = bytearray()
        try:
            make_owned(workspace.files)
            asking = replace(job, argv=("/bin/sh", "-c", script), workdir="", workspace=workspace, wanted=Wanted())
            asking = replace(asking, timeout_s=_ASKING_S, memory=GIB, gpus=(), kvm=False, suspect_image=None)
            ending = sandbox.run(asking, said.extend, self._cancel).ending
        except MachineError as error:
            raise Unavailable(error.message) from None
        finally:
            remove_tree(workspace.folder)
        if ending != "exited":
            raise Unavailable(f"the task's clients did not say what their registries are ({ending})")
        return bytes(said)
