"""The manifest: all that can change a task's result. Keys are made here and nowhere else."""

import json
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from keyrun.model import contract
from keyrun.model.environment import Environment, packages_digest
from keyrun.model.files import Selection
from keyrun.model.ids import Digest, Fingerprint, Key, canonical_json, digest_of
from keyrun.model.task import Recipe, Service

VERSION = 1


class EnvironmentId(NamedTuple):
    """An environment without the addresses that it is fetched from."""

    platform: str
    root: str
    toolchains: Digest | None
    tools: tuple[str, ...]
    """NAME@VERSION of the packages that were asked for, so that a change can be named."""
    gpu: str = ""
    """For a task with GPUs: their model and driver."""


@cache
def identify(environment: Environment) -> EnvironmentId:
    asked = {toolchain.partition("@")[0] for toolchain in environment.toolchains}
    versions = (package.name_version_build for package in environment.packages)
    return EnvironmentId(
        environment.platform,
        f"{environment.root.kind}:{environment.root.digest}",
        packages_digest(environment.packages) if environment.packages else None,
        tuple(sorted(f"{name}@{version}" for name, version, _ in versions if name in asked)),
    )


class Manifest(NamedTuple):
    recipe: Recipe
    environment: EnvironmentId
    inputs: Selection
    deps: tuple[Digest, ...]
    """The digests of the dependencies' outputs, sorted."""
    contract: int = contract.VERSION

    def encode(self) -> bytes:
        return _with_deps(b"deps", self.deps, encode_own(self))

    @property
    def key(self) -> Key:
        return Key(digest_of(self.encode()))

    @staticmethod
    def decode(data: bytes) -> "Manifest":
        document = json.loads(data)
        own = document["task"]
        fields = {name: _tuples(own[name]) for name in Recipe._fields if name in own}
        fields["services"] = tuple(Service(tuple(run), tuple(ready), ms) for run, ready, ms in own["services"])
        return Manifest(
            Recipe(**fields),  # type: ignore[arg-type]
            EnvironmentId(own["platform"], own["root"], own["toolchains"], tuple(own["tools"]), own.get("gpu", "")),
            {path: (mode, git_id) for path, (mode, git_id) in own["inputs"].items()},
            tuple(document["deps"]),
            own["contract"],
        )


def encode_own(manifest: Manifest) -> bytes:
    """All but the dependencies: the part that a task's key and fingerprint share."""
    own: dict[str, object] = dict(zip(_OWN_FIELDS, manifest.recipe + manifest.environment, strict=True))
    for name in _OPTIONAL:  # so that a new field leaves the keys of tasks that do not use it
        if not own[name]:
            del own[name]
    own["inputs"] = manifest.inputs
    own["contract"] = manifest.contract
    return canonical_json(own)


def sorted_deps(outputs: Iterable[Digest]) -> tuple[Digest, ...]:
    return tuple(sorted(set(outputs)))


def key_of(own: bytes, dep_outputs: Iterable[Digest]) -> Key:
    return Key(digest_of(_with_deps(b"deps", sorted_deps(dep_outputs), own)))


def fingerprint_of(own: bytes, deps: Iterable[Fingerprint]) -> Fingerprint:
    # Its own field name keeps a fingerprint from ever being equal to a key.
    return Fingerprint(digest_of(_with_deps(b"dep_fingerprints", sorted(set(deps)), own)))


_OWN_FIELDS = Recipe._fields + EnvironmentId._fields
_OPTIONAL = (*Recipe._field_defaults, *EnvironmentId._field_defaults)


def _with_deps(field: bytes, deps: Iterable[str], own: bytes) -> bytes:
    listed = ",".join([f'"{dep}"' for dep in deps]).encode()
    return b'{"%b":[%b],"task":%b,"version":%d}' % (field, listed, own, VERSION)


def _tuples(value: object) -> object:
    return tuple(_tuples(item) for item in value) if isinstance(value, list) else value
