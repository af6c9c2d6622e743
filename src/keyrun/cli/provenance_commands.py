"""`keyrun provenance`."""

import re
from typing import TYPE_CHECKING

import click

from keyrun.cli.options import json_option, run_option
from keyrun.cli.place import Place, ask, connected, perform, pull_option, repo_option

if TYPE_CHECKING:
    pass
from keyrun.cli.commands import provenance


@provenance.command("key")
@json_option
def provenance_key(as_json: bool) -> None:
    """Print the public key that delivered images' provenance is signed with."""
    from keyrun.ci.delivery.values import ProvenanceKey

    ask(ProvenanceKey, lambda client: client.get("/provenance/key"), as_json, lambda key: key.pem.strip())


@provenance.command("verify")
@click.argument("task", metavar="TASK|IMAGE")
@click.option("--tier", type=click.Choice(["shared", "protected"]), help="It must have run on at least this tier.")
@click.option("--outputs", "folder", metavar="DIR", help="The files under DIR must be those that were signed.")
@run_option
@repo_option
@pull_option
@json_option
def verify_provenance(
    task: str,
    tier: str | None,
    folder: str | None,
    run_id: str | None,
    repo: str | None,
    pull_request: int | None,
    as_json: bool,
) -> int:
    """Check that TASK passed, that its worker signed the result, and that it has not been revoked.

    The default is the newest run of the default branch. For IMAGE@sha256:…, check what the registry holds for a
    delivered image. Exit status: 1 if it does not hold.
    """
    from keyrun.ci.delivery.values import ImageProvenance
    from keyrun.cli import delivery_text, server_text
    from keyrun.client.files import verify_provenance

    if re.fullmatch(r"\S+@sha256:[0-9a-f]{64}", task) and not (folder or run_id or pull_request):
        found = ask(
            ImageProvenance, lambda c: c.get("/provenance/image", image=task), as_json, delivery_text.provenance
        )
        return 0 if found.verified else 1
    place = Place(repo, pull_request, run=run_id)
    operation = connected(
        lambda session, client: verify_provenance(session, client, place.which(client), task, tier, folder)
    )
    return 0 if perform(operation, as_json, server_text.provenance).verified else 1
