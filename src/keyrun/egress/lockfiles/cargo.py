"""Cargo.lock."""

import tomllib
from collections.abc import Iterator

from keyrun.egress.checksums import from_hashes
from keyrun.egress.lockfiles.pin import Pin


def package_in(registry: str, crate: str) -> str:
    """Two registries may each have a crate of one name. `registry` is empty for the default one."""
    return registry + crate.lower()


def cargo_lock(text: str) -> Iterator[Pin]:
    document = tomllib.loads(text)
    for package in document.get("package", ()):
        name, version, source = package["name"], package["version"], package.get("source", "")
        in_first_format = document.get("metadata", {}).get(f"checksum {name} {version} ({source})", "")
        checksum = from_hashes({"sha256": package.get("checksum", in_first_format)})
        registry = source.removeprefix("sparse+") if source.startswith("sparse+") else ""
        yield Pin(package_in(registry, name), version, checksum)
