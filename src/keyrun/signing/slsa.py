"""SLSA provenance, version 1, for what a server delivers."""

from collections.abc import Mapping
from typing import NamedTuple

from keyrun.signing.in_toto import statement_about

PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
BUILD_TYPE = "urn:keyrun:delivery:v1"


class Build(NamedTuple):
    source: str
    ref: str
    commit: str
    task: str
    key: str
    is_mixed_host: bool
    builder: str
    invocation: str
    started_on: str
    finished_on: str
    results: Mapping[str, str]
    """By name: the SHA-256 of a worker's own signed statement."""


def statement(image: str, digest: str, build: Build) -> dict[str, object]:
    definition = {
        "buildType": BUILD_TYPE,
        "externalParameters": {"repository": build.source, "ref": build.ref, "task": build.task},
        "internalParameters": {"tier": "protected", "key": build.key, "mixed_host": build.is_mixed_host},
        "resolvedDependencies": [{"uri": f"git+{build.source}@{build.ref}", "digest": {"gitCommit": build.commit}}],
    }
    details = {
        "builder": {"id": build.builder},
        "metadata": {"invocationId": build.invocation, "startedOn": build.started_on, "finishedOn": build.finished_on},
        "byproducts": [{"name": name, "digest": {"sha256": signed}} for name, signed in build.results.items()],
    }
    predicate = {"buildDefinition": definition, "runDetails": details}
    return statement_about({image: digest.removeprefix("sha256:")}, PREDICATE_TYPE, predicate)
