"""Signing an artifact's provenance, and checking what a registry holds against the records."""

import json
from contextlib import suppress
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from keyrun.auth.roles import Caller
from keyrun.ci.delivery import environments
from keyrun.ci.delivery.registry import Registry, open_registry
from keyrun.ci.delivery.rows import DELIVERIES, Delivery
from keyrun.ci.delivery.values import Artifact, ImageProvenance, ProvenanceKey, Step
from keyrun.ci.hub import Hub
from keyrun.ci.provenance import made_by
from keyrun.ci.repositories import own_url_for
from keyrun.ci.rows import CHANGES, REPOS, RUNS
from keyrun.ci.verified import proof
from keyrun.model.errors import UsageError
from keyrun.model.results import Execution
from keyrun.model.times import timestamp
from keyrun.model.trust import Origin
from keyrun.signing import dsse, slsa
from keyrun.store.blobs import BadBlob
from keyrun.store.results import Results

_BUILDS: tuple[Step, ...] = ("build", "rebuild")


def signer_of(hub: Hub) -> dsse.Signer:
    return dsse.Signer(bytes.fromhex(hub.vault.derive("provenance")))


def public_key(hub: Hub) -> ProvenanceKey:
    signer = signer_of(hub)
    pem = Ed25519PublicKey.from_public_bytes(signer.public_key).public_bytes(
        Encoding.PEM, PublicFormat.SubjectPublicKeyInfo
    )
    return ProvenanceKey(signer.key_id, signer.public_key.hex(), pem.decode())


def page_of(hub: Hub, delivery: Delivery) -> str:
    return f"{own_url_for(hub, delivery.repository)}/deliveries/{delivery.id}"


def execution_of(hub: Hub, delivery: Delivery, step: Step, task: str) -> Execution:
    query = "SELECT execution FROM run_tasks JOIN runs ON run = number WHERE id = ? AND task = ?"
    execution = _results(hub, delivery).execution(hub.db.value(query, delivery.runs[step], task))
    assert execution, "its run has passed"
    return execution


def envelope_for(hub: Hub, delivery: Delivery, artifact: Artifact) -> bytes:
    """The same bytes each time."""
    built = {step: execution_of(hub, delivery, step, artifact.task) for step in _BUILDS}
    change, first, second = CHANGES.get(hub.db, delivery.change), *built.values()
    build = slsa.Build(
        REPOS.get(hub.db, delivery.repository).url, change.ref, str(change.commit_id), artifact.task, first.key,
        made_by(hub, first.id)[1].tier == "mixed", own_url_for(hub, delivery.repository), page_of(hub, delivery),
        timestamp(first.started_at), timestamp(second.started_at + second.duration_s),
        {step: str(execution.envelope) for step, execution in built.items()},
    )  # fmt: skip
    return signer_of(hub).sign(slsa.statement(artifact.image, artifact.digest, build))


def doubt_about(hub: Hub, delivery: Delivery) -> str | None:
    """Of its commit and its builds so far, which a revocation can bring at any time."""
    if lack := proof.lack_of(hub, CHANGES.get(hub.db, delivery.change)):
        return f"its commit is not verified: {lack}"
    for step in [step for step in _BUILDS if step in delivery.runs]:
        if lack := proof.lack_in(hub, RUNS.get(hub.db, delivery.runs[step])):
            return lack
        for artifact in delivery.artifacts:
            with suppress(BadBlob):
                if _results(hub, delivery).is_signed(execution_of(hub, delivery, step, artifact.task)):
                    continue
            return f'the result of "{artifact.task}" is not the one that a protected worker signed'
    return None


def in_registry(hub: Hub, registry: Registry, delivery: Delivery, artifact: Artifact) -> tuple[bytes, Any] | None:
    """The envelope and the statement that this server signed for this delivery of it."""
    subject = [{"name": artifact.image, "digest": {"sha256": artifact.digest.removeprefix("sha256:")}}]
    for envelope in registry.attestations(artifact):
        with suppress(ValueError):
            signed = dsse.verify(envelope, signer_of(hub).public_key)
            if signed["subject"] == subject and signed["predicate"]["runDetails"]["metadata"]["invocationId"].endswith(
                delivery.id
            ):
                return envelope, signed
    return None


def lack_in_registry(hub: Hub, registry: Registry, delivery: Delivery, artifact: Artifact) -> str | None:
    if not registry.has(artifact):
        return f"the registry does not have {artifact.reference}"
    return (
        None
        if in_registry(hub, registry, delivery, artifact)
        else f"the registry has no valid provenance for {artifact.reference}"
    )


def verify_image(hub: Hub, caller: Caller, reference: str) -> ImageProvenance:
    """It holds if any delivery of it does. Only the registry of that delivery's environment is asked."""
    name, _, digest = reference.partition("@")
    name = name.rpartition(":")[0] if ":" in name.rpartition("/")[2] else name
    pushed = (
        "is_dry = 0 AND step NOT IN ('build', 'rebuild', 'push') AND artifacts LIKE ? ORDER BY number DESC LIMIT 10"
    )
    found = [
        _verdict(hub, delivery, artifact)
        for delivery in DELIVERIES.select(hub.db, pushed, f"%{digest}%")
        for artifact in delivery.artifacts
        if caller.sees(delivery.repository) and artifact.reference == f"{name}@{digest}"
    ]
    if not found:
        raise UsageError("unknown_image", f"this server has not delivered {reference}", "See `keyrun deliver list`.")
    return max(found, key=lambda each: each.verified)


def _verdict(hub: Hub, delivery: Delivery, artifact: Artifact) -> ImageProvenance:
    signed, problems = None, [doubt_about(hub, delivery)]
    try:
        with open_registry(hub, environments.find(hub, delivery.repository, delivery.environment)) as registry:
            signed = in_registry(hub, registry, delivery, artifact)
            problems.append(lack_in_registry(hub, registry, delivery, artifact))
    except UsageError as error:
        problems.append(error.message)
    listed, commit = list(filter(None, problems)), CHANGES.get(hub.db, delivery.change).commit_id
    about = delivery.repository, commit, delivery.id, signer_of(hub).public_key.hex()
    return ImageProvenance(
        artifact.reference, not listed, listed, *about, signed and json.loads(signed[0]), signed and signed[1]
    )


def _results(hub: Hub, delivery: Delivery) -> Results:
    return Results(hub.db, hub.blobs, Origin(delivery.repository, "protected"))
