"""GitHub's current runner, checked against its published checksum. GitHub refuses one that is a month old."""

import hashlib
import os
import subprocess
import tempfile
from typing import IO

import httpx

from keyrun.egress.settings.trust import upstream_context
from keyrun.forge.runners import Release, Runners
from keyrun.model.errors import MachineError
from keyrun.model.observer import Observer
from keyrun.model.units import GIB
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.store.sealed import SealedFolders
from keyrun.toolchains.roots import hand_over

_PROCESSORS = {"x86_64": "x64", "aarch64": "arm64", "arm64": "arm64"}
_LARGEST = 2 * GIB


def processor() -> str:
    if name := _PROCESSORS.get(os.uname().machine):
        return name
    raise MachineError("wrong_platform", f"this machine is {os.uname().machine}", "Use an x64 or an arm64 one.")


def current_release(runners: Runners, system: str = "linux") -> Release:
    release = next((each for each in runners.releases() if each[:2] == (system, processor())), None)
    if not release or not release.sha256:
        message = f"GitHub lists no runner with a checksum for {system} on {processor()}"
        raise MachineError("runner_unavailable", message, "keyrun runs none that it cannot check. Try again later.")
    return release


def install_release(release: Release, folder: str, observer: Observer) -> str:
    """It replaces the older ones."""

    def build(target: str) -> None:
        observer.preparing(f"fetching {release.file}")
        unpack_release(release, target)

    releases, name = SealedFolders(folder), f"runner-{release.sha256}"
    installed = releases.ensure(name, build)
    for other in [other for other, _, _ in releases.entries() if other != name]:
        releases.evict(other)
    return installed


def unpack_release(release: Release, target: str) -> None:
    with tempfile.TemporaryFile(dir=os.path.dirname(target)) as archive:
        if _download(release, archive) != release.sha256:
            message = f"{release.file} does not have the checksum that GitHub lists"
            raise MachineError("checksum_mismatch", message, "Nothing of it was run. Check any proxy on the way.")
        archive.seek(0)
        done = subprocess.run(["tar", "-xzf", "-", "--no-same-owner", "-C", target], stdin=archive, check=False)
    if done.returncode:
        raise MachineError("runner_unavailable", f"{release.file} cannot be unpacked", "Check the free disk.")
    hand_over(target, sandbox_owner())


def _download(release: Release, sink: IO[bytes]) -> str:
    hasher = hashlib.sha256()
    headers = {"accept-encoding": "identity"} | ({"authorization": f"Bearer {release.token}"} if release.token else {})
    try:
        options = {"headers": headers, "follow_redirects": True, "timeout": 60, "verify": upstream_context()}
        with httpx.stream("GET", release.url, **options) as response:  # type: ignore[arg-type]
            problem = f"the answer was {response.status_code}"
            if response.is_success:
                for chunk in response.iter_bytes():
                    hasher.update(chunk)
                    if sink.write(chunk) and sink.tell() > _LARGEST:
                        break
                return hasher.hexdigest()
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        problem = str(error) or type(error).__name__
    raise MachineError("runner_unavailable", f"cannot fetch {release.file}: {problem}", "Check the network and disk.")
