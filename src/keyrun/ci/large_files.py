"""Git LFS content, from a repository's own LFS server into the blob store."""

import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from functools import partial

from keyrun.ci import holdings
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import Repo
from keyrun.model.errors import MachineError
from keyrun.model.ids import Digest
from keyrun.model.observer import Observer
from keyrun.model.trust import Origin
from keyrun.model.units import MIB
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.source.repository import open_bare
from keyrun.store.blobs import BadBlob
from keyrun.toolchains.install import Installer

_FETCHING_S = 3600


def large_file(hub: Hub, repo: Repo, digest: str, pointer: bytes) -> Iterator[bytes]:
    """A pointer is anyone's to write, so it counts only if this repository's own server has given the content."""
    origin = Origin(repo.name, "local", "lfs")
    if holdings.missing(hub, origin, [digest]) or not hub.blobs.is_sound(digest):
        holdings.register(hub, origin, {Digest(digest): _fetch(hub, repo, Digest(digest), pointer)})
    return hub.blobs.chunks(digest)


def _fetch(hub: Hub, repo: Repo, digest: Digest, pointer: bytes) -> int:
    installer = Installer(hub.home.settings.cache, sandbox_owner(), Observer(), threading.Event())
    program = shutil.which("git-lfs") or installer.helper("git-lfs", "git-lfs")
    env = Mirror(hub, repo).remote_environment() | {"GIT_LFS_SKIP_SMUDGE": "0"}
    env["PATH"] = os.pathsep.join([os.path.dirname(program), *os.get_exec_path(env)])  # it calls itself for a path
    # In an empty repository, no commit's .lfsconfig can send it elsewhere.
    with tempfile.TemporaryDirectory(dir=hub.scratch) as folder, tempfile.TemporaryFile(dir=folder) as content:
        open_bare(folder, 40).git(
            "config", "remote.origin.url", f"file://{repo.url}" if repo.url[0] == "/" else repo.url
        )
        try:
            done = subprocess.run(
                [program, "smudge"],
                cwd=folder,
                env=env,
                timeout=_FETCHING_S,
                input=pointer,
                stdout=content,
                stderr=subprocess.PIPE,
            )
            content.seek(0)
            hub.blobs.put_chunks(iter(partial(content.read, MIB), b""), digest)
        except (BadBlob, subprocess.TimeoutExpired) as error:
            said = done.stderr.decode(errors="replace") if isinstance(error, BadBlob) else "it took too long"
            cause = next((line for line in said.splitlines() if "rror" in line), said)[:300]
            message = f"the Git LFS content {digest[:12]} could not be fetched: {cause}"
            raise MachineError(
                "lfs_missing", message, "Run `git lfs push`, or leave the file out of the inputs."
            ) from None
        return content.tell()
