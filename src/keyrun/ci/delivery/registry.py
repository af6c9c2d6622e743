"""An environment's registry, through skopeo. Provenance lies where cosign keeps attestations."""

import json
import re
import shutil
import tempfile
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager

from keyrun.ci.delivery.layouts import DSSE, Layout
from keyrun.ci.delivery.rows import Environment
from keyrun.ci.delivery.values import Artifact
from keyrun.ci.hub import Hub
from keyrun.model.errors import MachineError
from keyrun.model.ids import digest_of
from keyrun.model.observer import Observer
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.signing.slsa import PREDICATE_TYPE
from keyrun.store.folders import write_atomically
from keyrun.toolchains.helper import HelperFailed, run_helper
from keyrun.toolchains.install import Installer
from keyrun.toolchains.oci import is_on_loopback

_MISSING = re.compile(r"manifest unknown|name unknown|(?:repository|artifact|manifest)\b.* not found|: not found", re.I)
_DENIED = re.compile("denied|unauthorized", re.I)


class Registry:
    def __init__(self, hub: Hub, environment: Environment, folder: str) -> None:
        self._hub, self._folder, self._host = hub, folder, environment.settings.registry.partition("/")[0]
        self._options = ["--tls-verify=false"] * is_on_loopback(self._host)
        if environment.registry_login:
            login = hub.vault.open(environment.registry_login, "registry_login", environment.id)
            logins = {"auths": {self._host: {"auth": b64encode(login.encode()).decode()}}}
            write_atomically(f"{folder}/logins.json", json.dumps(logins).encode(), 0o600)
            self._options.append(f"--authfile={folder}/logins.json")
        installer = Installer(hub.home.settings.cache, sandbox_owner(), Observer(), hub.stopping)
        self._skopeo = shutil.which("skopeo") or installer.helper("skopeo", "skopeo")

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self._folder)

    def has(self, artifact: Artifact) -> bool:
        manifest = self._run("inspect", "--raw", *self._options, f"docker://{artifact.reference}", may_lack=True)
        return manifest is not None and f"sha256:{digest_of(manifest)}" == artifact.digest

    def push(self, artifact: Artifact, layout: Layout) -> None:
        """With a tag that is made from its digest, since registries collect what has none."""
        try:
            is_there = self.has(artifact)
        except MachineError as error:  # which is how Docker Hub and Quay answer for a repository that is new
            if not _DENIED.search(error.message):
                raise
            is_there = False
        if not is_there:
            self._push(layout, f"{artifact.image}:keyrun-{artifact.digest[7:19]}")
            if not self.has(artifact):
                message = f"{self._host} does not serve {artifact.reference} as it was pushed"
                raise MachineError("registry_failed", message, "Check that the login may pull, as well as push.")

    def attestations(self, artifact: Artifact) -> list[bytes]:
        layout = self._attested(artifact)
        return [layout.blob(each["digest"]) for each in layout.layers if each.get("mediaType") == DSSE]

    def attest(self, artifact: Artifact, envelope: bytes) -> None:
        """Those that it has already stay."""
        layout = self._attested(artifact)
        layers, own = layout.layers, layout.add(envelope, DSSE)
        if not any(each["digest"] == own["digest"] for each in layers):
            own["annotations"] = {"dev.cosignproject.cosign/signature": "", "predicateType": PREDICATE_TYPE}
            layout.make_image([*layers, own], {"os": "", "architecture": ""})
            self._push(layout, _attestations_of(artifact))

    def _attested(self, artifact: Artifact) -> Layout:
        layout, source = Layout(self.new_folder()), f"docker://{_attestations_of(artifact)}"
        self._copy("src", source, f"oci:{layout.folder}", may_lack=True)
        return layout

    def _push(self, layout: Layout, name: str) -> None:
        self._copy("dest", f"oci:{layout.folder}", f"docker://{name}")

    def _copy(self, side: str, source: str, destination: str, *, may_lack: bool = False) -> None:
        options = (f"--{side}-{option.removeprefix('--')}" for option in self._options)
        self._run("copy", "--quiet", "--all", "--preserve-digests", *options, source, destination, may_lack=may_lack)

    def _run(self, *args: str, may_lack: bool = False) -> bytes | None:
        lines: list[bytes] = []
        try:
            run_helper(
                [self._skopeo, "--insecure-policy", "--command-timeout=1h", *args], self._hub.stopping, lines.append
            )
        except HelperFailed as error:
            if may_lack and _MISSING.search(str(error)):
                return None
            said = str(error).rpartition("msg=")[2].strip('"').replace('\\"', '"')[-500:]
            hint = "Check the registry, and its login in `keyrun environment set`."
            raise MachineError("registry_failed", f"the registry {self._host} failed: {said}", hint) from None
        return b"".join(lines)


@contextmanager
def open_registry(hub: Hub, environment: Environment) -> Iterator[Registry]:
    with tempfile.TemporaryDirectory(dir=hub.scratch) as folder:
        yield Registry(hub, environment, folder)


def _attestations_of(artifact: Artifact) -> str:
    return f"{artifact.image}:{artifact.digest.replace(':', '-')}.att"
