"""What a task runs on: a platform, a root file system and toolchains, all by digest."""

import json
from typing import Literal, NamedTuple

from keyrun.model.ids import Digest, canonical_json, digest_of

CONDA_SUBDIRS = {"linux/amd64": "linux-64", "linux/arm64": "linux-aarch64"}
"""By platform."""

GPU_KIND = r"[!-+\--~][ -+\--~]{0,100}, [0-9][0-9.]{0,20}"
"""A model and a driver's version."""
ANY_GPU = "any"
"""Where neither is known. A result with this in its key is never reused."""


class Package(NamedTuple):
    channel: str
    file: str
    """Such as linux-64/go-1.26.3-h282a287_0.conda."""
    sha256: Digest

    @property
    def name_version_build(self) -> list[str]:
        stem = self.file.partition("/")[2].removesuffix(".conda").removesuffix(".tar.bz2")
        return stem.rsplit("-", 2)


def packages_digest(packages: tuple[Package, ...]) -> Digest:
    return digest_of(canonical_json(sorted((package.file, package.sha256) for package in packages)))


class Root(NamedTuple):
    kind: Literal["base", "oci", "host"]
    digest: Digest
    packages: tuple[Package, ...] = ()
    image: str = ""
    host_paths: tuple[str, ...] = ()


class Environment(NamedTuple):
    platform: str
    root: Root
    toolchains: tuple[str, ...]
    """As declared, such as go@1.26."""
    packages: tuple[Package, ...]
    """What the toolchains resolved to, together."""

    def encode(self) -> bytes:
        return canonical_json(self)

    @staticmethod
    def decode(data: bytes) -> "Environment":
        platform, (kind, digest, root_packages, image, host_paths), toolchains, packages = json.loads(data)
        root = Root(kind, digest, tuple(Package(*p) for p in root_packages), image, tuple(host_paths))
        return Environment(platform, root, tuple(toolchains), tuple(Package(*p) for p in packages))
