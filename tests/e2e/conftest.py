import fcntl
import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support import microvm
from tests.support.prepare import LOCK, PROGRAMS
from tests.support.repo import Repo, clean_env
from tests.support.servers import Channel, serve

GO_LIBRARY = """
    GO = {"caches": ["go-build"], "inputs": ["go.mod", "a_test.go"]}
    task(name = "cgo", run = "go test", toolchains = [toolchain("gcc"), toolchain("go@1.26")], **GO)
    task(name = "plain", run = "true", toolchains = [toolchain("go@1.26")], **GO)
"""


@pytest.fixture(scope="session", autouse=True)
def programs():
    """Paths of the helper programs that scripts/test fetched."""
    assert PROGRAMS.exists(), "run the tests with scripts/test"
    return json.loads(PROGRAMS.read_text())


@pytest.fixture
def repo(tmp_path, request):
    in_guests = getattr(request, "param", None) == "microvm"
    more = microvm.settings() | {"KEYRUN_ISOLATION": "microvm"} if in_guests else {}
    return Repo.create(tmp_path / "repo", clean_env(tmp_path) | more)


@pytest.fixture
def locked(repo):
    """With pins for the real git and PostgreSQL."""
    return repo.write({".keyrun/lock": LOCK.read_bytes()})


@pytest.fixture(scope="session")
def go_caches(tmp_path_factory, worker_id):
    """A store's `caches` after Go has compiled its runtime and `testing`. The first worker to ask makes it for all."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent
    with open(shared / "go-caches.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "go-caches").exists():
            folder = tmp_path_factory.mktemp("go")
            repo = Repo.create(folder / "repo", clean_env(folder))
            files = {"go.mod": "module m\n", "a_test.go": 'package a\nimport _ "runtime/cgo"\n'}
            repo.define(GO_LIBRARY, files | {".keyrun/lock": LOCK.read_bytes()}).run()
            # keyrun keeps one for each set of toolchains. Both have the same Go, which checks each entry itself.
            caches = filter(Path.is_dir, repo.home.glob("caches/*"))
            empty, full = sorted(caches, key=lambda cache: any(cache.iterdir()))
            subprocess.run(["cp", "-alT", full, empty], check=True)
            (repo.home / "caches").rename(shared / "go-caches")
    return shared / "go-caches"


@pytest.fixture
def compiled_go_library(repo, go_caches):
    """Spares a test the compiling of `testing` and all below it. To see the cache fill, import something else."""
    repo.home.mkdir(mode=0o700, exist_ok=True)
    subprocess.run(["cp", "-alT", go_caches, repo.home / "caches"], check=True)


@pytest.fixture
def channel(repo, tmp_path):
    with serve(tmp_path / "channel") as port:
        repo.env["CONDA_CHANNEL_ALIAS"] = f"http://127.0.0.1:{port}"
        yield Channel(tmp_path / "channel")


@pytest.fixture
def unique():
    """A word that no other test, process or cache has."""
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def unavailable():
    """Skips on a developer's machine, and fails in CI."""
    return pytest.fail if os.environ.get("CI") else pytest.skip
