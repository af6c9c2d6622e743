"""Environments on disk, in the cache folder. Anything there can be deleted and is fetched again."""

import json
import os
import shutil
import threading
from collections.abc import Callable
from typing import NamedTuple

from keyrun.model import contract
from keyrun.model.environment import Environment, Package, packages_digest
from keyrun.model.errors import MachineError
from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.observer import Observer
from keyrun.store.folders import Owner, make_state_folder, remove_tree
from keyrun.store.sealed import SealedFolders
from keyrun.toolchains import builtin, bytecode, host, oci, roots
from keyrun.toolchains.conda import Conda
from keyrun.toolchains.defaults import default_env


class Installed(NamedTuple):
    root: str
    toolchain: str | None
    host_mounts: tuple[str, ...]
    env: dict[str, str]
    """PATH, and what else the root sets."""
    names: tuple[str, ...]


class Installer:
    """Safe to share between threads. Each folder is checked once, when it is first needed."""

    def __init__(self, cache: str, owner: Owner, observer: Observer, cancel: threading.Event) -> None:
        make_state_folder(cache)
        self.folder = os.path.join(cache, "installed")
        os.makedirs(self.folder, exist_ok=True)
        self.folders = SealedFolders(self.folder, linked=True)
        self._conda = Conda(cache, observer, cancel)
        self._owner = owner
        self._observer = observer
        self._cancel = cancel
        self._ready: dict[Environment, Installed] = {}
        self._failed: dict[str, MachineError] = {}

    def install(self, environment: Environment) -> Installed:
        installed = self._ready.get(environment)
        if installed is None or not self.is_present(installed):
            installed = self._ready[environment] = self._install(environment)
        return installed

    def forget(self, environment: Environment) -> None:
        self._ready.pop(environment, None)

    def is_present(self, installed: Installed) -> bool:
        return all(map(self.folders.is_present, installed.names))

    def is_intact(self, installed: Installed) -> bool:
        return all(map(self.folders.is_intact, installed.names))

    def helper(self, package: str, program: str) -> str:
        """A program that keyrun itself runs, from its pinned package."""
        platform = host.host_platform()

        def build(folder: str) -> None:
            packages = pinned or self._conda.solve([package], platform)
            self._conda.install(package, packages, platform, folder, self.folders.path(name))

        pinned = builtin.pinned(package, platform)
        name = self._name(package, packages_digest(pinned or ()))
        return os.path.join(self._ensure(name, build), "bin", program)

    def _install(self, environment: Environment) -> Installed:
        if environment.platform != host.host_platform():
            message = f"the task is for {environment.platform}, and this machine is {host.host_platform()}"
            hint = "Run it on such a machine, or change the platform with `keyrun lock --platform`."
            raise MachineError("wrong_platform", message, hint)
        root = environment.root
        is_host = root.kind == "host"
        mounts = (*host.system_mounts(), *root.host_paths) if is_host else ()
        names = [
            self._name(root.kind, [mounts, host.system_links()] if is_host else [root.digest, environment.platform])
        ]
        folder = self._ensure(names[0], lambda folder: self._build_root(environment, folder))
        with open(f"{folder}/env.json", "rb") as stream:
            env: dict[str, str] = json.load(stream)
        search = [*(f"{path}/bin" for path in root.host_paths), env.get("PATH", contract.SYSTEM_PATH)]
        toolchain = None
        if environment.packages:
            names.append(self._name("toolchain", packages_digest(environment.packages)))
            label = ", ".join(environment.toolchains)
            toolchain = self._ensure(names[1], self._prefix_builder(label, environment.packages, environment.platform))
            search.insert(0, f"{contract.TOOLCHAIN}/bin")
            env |= default_env(environment)
        return Installed(f"{folder}/root", toolchain, mounts, env | {"PATH": ":".join(search)}, tuple(names))

    def _prefix_builder(self, label: str, packages: tuple[Package, ...], platform: str) -> Callable[[str], None]:
        def build(folder: str) -> None:
            self._conda.install(label, packages, platform, folder, contract.TOOLCHAIN)
            bytecode.redate(folder)

        return build

    def _build_root(self, environment: Environment, folder: str) -> None:
        root, fetched = f"{folder}/root", f"{folder}/fetched"
        os.mkdir(root)
        env = {}
        match environment.root.kind:
            case "base":
                self._conda.install("the base root", environment.root.packages, environment.platform, fetched, "/usr")
                roots.arrange_base(fetched, root)
                env = {"PATH": "/usr/bin:/bin", "SSL_CERT_FILE": contract.CERTIFICATES}
            case "host":
                roots.arrange_host(root, environment.root.host_paths)
            case "oci":
                self._pull(environment, fetched)
                env = oci.unpack(fetched, root)
        remove_tree(fetched)
        roots.apply_contract(root)
        with open(f"{folder}/env.json", "wb") as stream:
            stream.write(canonical_json(env))

    def _pull(self, environment: Environment, folder: str) -> None:
        skopeo = shutil.which("skopeo") or self.helper("skopeo", "skopeo")
        activity = f"fetching {environment.root.image.partition('@')[0]}"
        self._observer.preparing(activity)
        try:
            oci.pull(skopeo, environment.root.image, environment.platform, folder, self._cancel)
        finally:
            self._observer.prepared(activity)

    def _ensure(self, name: str, fill: Callable[[str], None]) -> str:
        def build(folder: str) -> None:
            # One outage should not be waited out again by each task that needs the folder.
            if name in self._failed:
                raise self._failed[name]
            try:
                fill(folder)
            except MachineError as error:
                self._failed[name] = error
                raise
            roots.hand_over(folder, self._owner)

        return self.folders.ensure(name, build)

    def _name(self, kind: str, identity: object) -> str:
        return f"{kind}-{digest_of(canonical_json([contract.VERSION, self._owner, identity]))[:32]}"
