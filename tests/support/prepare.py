"""Downloads all that the tests need into .cache, so that the tests themselves talk only to loopback."""

import hashlib
import json
import subprocess
import sys
import tarfile
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from keyrun.cli.progress import Progress
from keyrun.model.environment import Environment, Root, packages_digest
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.toolchains import builtin, lock
from keyrun.toolchains.conda import Conda
from keyrun.toolchains.host import host_platform
from keyrun.toolchains.install import Installer
from tests.support import clients, js, services

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = CHECKOUT / ".cache"
LOCK = CACHE / "lock"
PROGRAMS = CACHE / "programs.json"
WHEELS = CACHE / "wheels"
RUNNER = CACHE / "actions-runner.tar.gz"

TOOLCHAINS = ("git", "postgresql@18", "go@1.26", "rust@1.96", "nodejs@24", "python@3.13 uv")
"""Requests as the lock names them: the toolchains of one task, sorted, with spaces between."""
TOOLCHAINS += ("python@3.13", "buildah python@3.13", "skopeo", "bazel@9.0.0||9.0||9")
TOOLCHAINS += ("gcc go@1.26", "gcc python@3.13 uv")
HELPERS = {"bubblewrap": "bwrap", "skopeo": "skopeo", "crane": "crane", "git-lfs": "git-lfs", "uv": "uv"}
TOOLCHAINS += ("bun@1 nodejs@24",)
HELPERS |= {"nodejs@24": "node", "bun": "bun", "gh": "gh", "actionlint": "actionlint"}


def install_toolchains(installer):
    platform = host_platform()
    conda = Conda(str(CACHE / "keyrun"), Progress(sys.stderr), threading.Event())
    pins = lock.parse(LOCK.read_bytes()).pins if LOCK.exists() else {}
    for request in (lock.ROOT, *TOOLCHAINS):
        known = builtin.pinned(request, platform) or pins.get((platform, request))
        pins[platform, request] = known or conda.solve(builtin.toolchains_for(request, platform), platform)
    LOCK.write_text(lock.render(lock.Lock(platform, pins)))
    root = Root("base", packages_digest(pins[platform, lock.ROOT]), pins[platform, lock.ROOT])
    for toolchain in TOOLCHAINS:
        installer.install(Environment(platform, root, tuple(toolchain.split()), pins[platform, toolchain]))
    PROGRAMS.write_text(json.dumps({name: installer.helper(package, name) for package, name in HELPERS.items()}))


def pack_runner(installer):
    """conda-forge's build of GitHub's runner, as an archive like those that GitHub lists."""
    if not RUNNER.exists():
        folder = Path(installer.helper("actions-runner", "any")).parents[1] / "lib/actions-runner"
        with tarfile.open(partial := RUNNER.with_suffix(".part"), "w:gz", compresslevel=1) as archive:
            archive.add(folder, ".")
        partial.rename(RUNNER)


def download_wheels():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
    wanted += ["editables", "poetry-core", "pytest", "setuptools", "setuptools-scm"]  # for generated Python projects
    stamp = WHEELS / hashlib.sha256(repr((wanted, sys.version)).encode()).hexdigest()
    if not stamp.exists():
        # For any patch release: an ordinary user may have to use the system's older Python.
        python = f"--python-version={sys.version_info.major}.{sys.version_info.minor}"
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", python]
        subprocess.run([*download, "--dest", WHEELS, *wanted], check=True)
        stamp.touch()


def main():
    CACHE.mkdir(exist_ok=True)
    installer = Installer(str(CACHE / "keyrun"), sandbox_owner(), Progress(sys.stderr), threading.Event())
    with ThreadPoolExecutor() as pool:
        beside = [pool.submit(download_wheels), pool.submit(js.download, installer.helper("nodejs@24", "node"))]
        beside += [pool.submit(services.download), pool.submit(clients.download, installer)]
        install_toolchains(installer)
        clients.find_toolchains(installer, LOCK)
        pack_runner(installer)
        for download in beside:
            download.result()


if __name__ == "__main__":
    main()
