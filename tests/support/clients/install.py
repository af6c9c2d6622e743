"""Gets the clients into .cache, and says where they are."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from keyrun.cli.progress import Progress
from keyrun.model.environment import Environment, Root, packages_digest
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.toolchains import lock
from keyrun.toolchains.install import Installer

CACHE = Path(__file__).resolve().parents[3] / ".cache"
FOLDER = CACHE / "clients"
NODE_MODULES = (FOLDER / "node_modules").resolve()
SYSTEM_PATH = "/usr/bin:/bin"

_NPM = ("turbo@2.11.14", "nx@24.1.1", "@actions/cache@6.3.0", "pnpm@12.31.0")
# The native programs themselves: their launchers would start node first.
_IN_NODE_MODULES = {"turbo": "@turbo/linux-*/bin/turbo", "pnpm": "@pnpm/exe.linux-*/pnpm", "nx": ".bin/nx"}
_HELPERS = {"sccache": "sccache@0.11.0", "ccache": "ccache@4.14", "uv": "uv", "skopeo": "skopeo"}
_SLOW_HELPERS = {"gradle": "gradle@9.3.1"}
# By how their requests begin in the tests' lock. conda-forge's `bazel` is a script that splits its arguments.
_TOOLCHAINS = {"go": "go@", "gcc": "gcc go@", "bazel-real": "bazel@", "buildah": "buildah"}


def download(installer):
    """What the default test run needs, apart from the toolchains that other tests use too."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    node = Path(installer.helper("nodejs@24", "node"))
    with ThreadPoolExecutor() as pool:
        from_npm = pool.submit(_install_from_npm, node)
        found = {name: installer.helper(package, name) for name, package in _HELPERS.items()}
        _record("default", found | from_npm.result() | {"node": node, "npm": node.with_name("npm")})


def find_toolchains(installer, lock_file):
    """Call it once they are installed."""
    locked = lock.parse(lock_file.read_bytes())
    pins = {request: packages for (platform, request), packages in locked.pins.items() if platform == locked.platform}
    root, found = Root("base", packages_digest(pins[lock.ROOT]), pins[lock.ROOT]), {}
    for name, start in _TOOLCHAINS.items():
        request = max(request for request in pins if request.startswith(start))  # the lock keeps older ones
        installed = installer.install(Environment(locked.platform, root, tuple(request.split()), pins[request]))
        found[name.removesuffix("-real")] = Path(installed.toolchain, "bin", name)
    _record("toolchains", found)


def download_slow():
    installer = Installer(str(CACHE / "keyrun"), sandbox_owner(), Progress(sys.stderr), threading.Event())
    _record("slow", {name: installer.helper(package, name) for name, package in _SLOW_HELPERS.items()})


def is_installed(name):
    return name in _programs()


def program(name):
    how = "python -m tests.support.clients" if name in _SLOW_HELPERS else "the tests with scripts/test"
    assert is_installed(name), f"there is no {name}: run {how}"
    return _programs()[name]


def launch(name):
    """For a toolchain built to be mounted elsewhere. Set like this, its libraries stay out of a prefix command."""
    return ["env", f"LD_LIBRARY_PATH={program(name).parents[1]}/lib", program(name)]


def java_home(name):
    return program(name).parents[1] / "lib/jvm"


def versions():
    """Of the programs that are installed."""
    library = json.loads((NODE_MODULES / "@actions/cache/package.json").read_text())["version"]
    found = {"actions-v1": library, "actions-v2": library}
    return found | {"gocacheprog" if name == "go" else name: _version(name) for name in sorted(_programs())}


def _version(name):
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": f"{program('node').parent}:{SYSTEM_PATH}", "HOME": home, "TMPDIR": home}
        if name == "gradle":
            env |= {"JAVA_HOME": java_home(name), "GRADLE_USER_HOME": home}
            env["JAVA_OPTS"] = "-Dorg.gradle.internal.launcher.welcomeMessageEnabled=false"
        command = [*launch(name), "version" if name == "go" else "--version"]
        text = subprocess.run(command, env=env, cwd=home, check=True, capture_output=True, text=True).stdout
    return next(line.removeprefix("- Global: ") for line in text.splitlines() if any(map(str.isdigit, line)))


def _install_from_npm(node):
    stamp = FOLDER / hashlib.sha256(repr(_NPM).encode()).hexdigest()
    if not stamp.exists():
        (FOLDER / "package.json").write_text("{}")
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"PATH": f"{node.parent}:{os.environ['PATH']}", "npm_config_cache": cache}
            install = ["npm", "install", "--loglevel=error", "--no-audit", "--no-fund", "--ignore-scripts", *_NPM]
            subprocess.run(install, cwd=FOLDER, env=env, check=True, stdout=subprocess.DEVNULL)
        stamp.touch()
    return {name: min(NODE_MODULES.glob(pattern)) for name, pattern in _IN_NODE_MODULES.items()}


def _record(group, programs):
    FOLDER.mkdir(parents=True, exist_ok=True)
    partial = FOLDER / f"{group}.{os.getpid()}.part"  # other test runs may be reading the record
    partial.write_text(json.dumps(programs, default=str))
    partial.rename(FOLDER / f"{group}.programs")


def _programs():
    records = (json.loads(record.read_text()) for record in FOLDER.glob("*.programs"))
    return {name: Path(path) for record in records for name, path in record.items() if os.path.exists(path)}
