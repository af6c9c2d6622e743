"""OCI roots, from a real registry on loopback."""

import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support.prepare import CACHE
from tests.support.repo import wait_until
from tests.support.servers import serve, tar


class Registry:
    def __init__(self, crane, address, folder, env):
        self.address, self.folder = address, folder
        self.crane = lambda *args: subprocess.check_output([crane, *map(str, args)], env=env, text=True).strip()

    def push(self, name, *layers):
        files = []
        for number, layer in enumerate(layers):
            files += ["-f", self.folder / f"{number}.tar"]
            files[-1].write_bytes(tar(layer))
        image = self.crane("append", "--oci-empty-base", *files, "-t", f"{self.address}/{name}:1")
        return self.crane("mutate", "--env", "FROM_IMAGE=yes", image, "-t", f"{self.address}/{name}:2")


@pytest.fixture
def registry(repo, programs, tmp_path):
    (tmp_path / "registry/blobs").mkdir(parents=True)
    argv = [programs["crane"], "registry", "serve", "--address=127.0.0.1:0", f"--disk={tmp_path}/registry/blobs"]
    with open(tmp_path / "registry/log", "w") as log, subprocess.Popen(argv, stderr=log) as server:
        try:
            port = wait_until(lambda: re.search(r"port (\d+)", Path(log.name).read_text()))[1]
            yield Registry(programs["crane"], f"127.0.0.1:{port}", tmp_path / "registry", repo.env)
        finally:
            server.kill()


@pytest.fixture(scope="module")
def shell_layer():
    """bash and its libraries, taken from the base root."""
    root = next(CACHE.glob("keyrun/installed/base-*/root"))
    patterns = ["usr/bin/bash", "usr/lib/libreadline.so.?", "usr/lib/libtinfo*.so.?", "lib64/ld-linux*"]
    patterns += ["lib64/libc.so.6", "lib64/libdl.so.2"]
    files = {str(path.relative_to(root)): path.read_bytes() for glob in patterns for path in root.glob(glob)}
    return files | {"lib": {"type": tarfile.SYMTYPE, "linkname": "lib64"}}


def test_an_image_by_digest_is_the_root(repo, registry, shell_layer, unique, tmp_path):
    lower = {"data/gone": b"", "data/kept": b"old", "opaque/old": b"", "etc/passwd": b"root:x:0:0::/:/bin/sh\n"}
    lower["escape"] = {"type": tarfile.SYMTYPE, "linkname": str(tmp_path)}
    upper = {"data/.wh.gone": b"", "data/kept": unique.encode(), "opaque/new": b"", "opaque/.wh..wh..opq": b""}
    upper |= {"escape/planted": b"", "../../planted": b"", "dev/null": {"type": tarfile.CHRTYPE}}
    upper["data/same"] = {"type": tarfile.LNKTYPE, "linkname": "data/kept"}
    image = registry.push("app", shell_layer, lower, upper)
    script = "echo /data/* /opaque/* $(</data/same) $FROM_IMAGE $USER $PWD; type ls 2>/dev/null || echo no ls"
    said = repo.shell(script, f"root = oci_root('{image.replace('@', ':2@')}')")
    assert said == f"/data/kept /data/same /opaque/new {unique} yes task /workspace\nno ls\n"
    assert not (tmp_path / "planted").exists()
    moved = repo.define((repo.path / ".keyrun/ci.star").read_text().replace(registry.address, "mirror.invalid"))
    assert moved.run().ran == set()


def test_a_tampered_layer_is_refused(repo, registry, shell_layer, unique, tmp_path):
    """The real registry will not serve one, so its files are served as they are."""
    image = registry.push("app", shell_layer | {"id": unique.encode()})
    digest, served = image.partition("@")[2], tmp_path / "served/v2/app"
    for folder in ("manifests", "blobs"):
        (served / folder).mkdir(parents=True)
    (served / "manifests" / digest).write_text(registry.crane("manifest", image))
    for blob in (registry.folder / "blobs/sha256").iterdir():
        shutil.copy(blob, served / f"blobs/sha256:{blob.name}")
    layer = max((served / "blobs").iterdir(), key=lambda path: path.stat().st_size)
    genuine = layer.read_bytes()
    with serve(tmp_path / "served") as port:
        repo.define(f"task(name='t', run='true', root=oci_root('127.0.0.1:{port}/app@{digest}'))")
        layer.write_bytes(genuine[:4] + b"\1" + genuine[5:])  # gzip's time stamp: it still unpacks
        assert "igest did not match" in repo.run(status=3).task("t")["message"]
        layer.write_bytes(genuine)
        assert repo.run().ran == {"t"}


def test_an_image_with_no_bash_says_so(repo, registry, unique):
    image = registry.push("empty", {"id": unique.encode()})
    task = repo.define(f"task(name='t', run='true', root=oci_root('{image}'))").run(status=1).task("t")
    assert "list of arguments" in task["message"]
