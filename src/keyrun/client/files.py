"""`outputs`, `repro` and `provenance verify`, for a run on a server."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from keyrun.ci.values import OutputTree, Provenance
from keyrun.local.outputs import Outputs, place_outputs
from keyrun.local.repro import Repro, enter
from keyrun.local.session import Session
from keyrun.model.files import EXECUTABLE, FILE, path_bytes
from keyrun.model.ids import canonical_json
from keyrun.model.plain import revive
from keyrun.remote.client import Client
from keyrun.remote.inputs import Inputs
from keyrun.remote.messages import Sandboxed
from keyrun.remote.transfer import Shelf
from keyrun.signing.dsse import verify
from keyrun.store.trees import read_tree


def write_outputs(session: Session, client: Client, which: Mapping[str, Any], task: str, to: str) -> Outputs:
    found = revive(OutputTree, client.get("/outputs", task=task, **which))
    Shelf(client, f"/runs/{found.run}").fetch_trees(session.store, [found.tree])
    return place_outputs(session, found.run, found.task, found.tree, to)


def repro(
    session: Session, client: Client, which: Mapping[str, Any], task: str, command: Sequence[str], stdout: int
) -> Repro:
    """On this machine, which needs no clone. It is given no secret."""
    found = revive(Sandboxed, client.get("/sandbox", task=task, **which))
    with closing(Inputs(session.store, found.spec.id_length)) as inputs:
        work = inputs.fetch(Shelf(client, "/sandbox", {"run": found.run, "task": task}), found.manifest, found.spec)
        return enter(session, inputs.sources, task, work, found.isolation, command, stdout)


def verify_provenance(
    session: Session, client: Client, which: Mapping[str, Any], task: str, tier: str | None, folder: str | None
) -> Provenance:
    """The signature is checked here too. With `folder`, so are the files there against the signed outputs."""
    found = revive(Provenance, client.get("/provenance", task=task, **which))
    problems = list(found.problems)
    try:
        claims = verify(canonical_json(found.envelope), bytes.fromhex(found.public_key))["predicate"]
    except ValueError:
        return replace(found, verified=False, problems=problems or ["its signature does not hold"])
    if claims["outputs"] is None:
        problems.append("it did not pass")
    if tier and claims["tier"] not in (tier, "protected"):
        problems.append(f"it ran on the {claims['tier']} tier")
    if folder and claims["outputs"]:
        Shelf(client, f"/runs/{found.run}").fetch(session.store, [claims["outputs"]])
        files = (file for file in read_tree(session.store.blobs, claims["outputs"]) if file.mode in (FILE, EXECUTABLE))
        root = os.fsencode(os.path.join(session.folder, folder))
        differing = (file.path for file in files if _digest(os.path.join(root, path_bytes(file.path))) != file.content)
        problems += [f"{path} is missing, or is not what was signed" for path in differing]
    return replace(found, verified=not problems, problems=problems)


def _digest(path: bytes) -> str | None:
    try:
        with open(path, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None
