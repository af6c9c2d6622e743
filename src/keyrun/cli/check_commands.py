"""`keyrun check`."""

from typing import TYPE_CHECKING, Any

import click

from keyrun.cli.options import json_option
from keyrun.cli.place import Place, ask, repo_option

if TYPE_CHECKING:
    from keyrun.remote.client import Client
from keyrun.cli.commands import check


@check.command("add")
@click.argument("name")
@click.argument("url")
@click.option("--required", is_flag=True, help="Count it in keyrun/verdict.")
@click.option("--post-merge", is_flag=True, help="Ask on pushes to protected branches, and not before a merge.")
@repo_option
@json_option
def add_check(repo: str | None, as_json: bool, **body: Any) -> None:
    """Send URL a signed request for each new commit, and wait for its report."""
    from keyrun.ci.values import AddedCheck

    def add(client: "Client") -> Any:
        return client.call("PUT", "/checks", query={"repo": Place(repo).name(client)}, json=body)

    ask(AddedCheck, add, as_json, lambda made: f"Its requests are signed with this secret: {made.secret}")


@check.command("remove")
@click.argument("name")
@repo_option
@json_option
def remove_check(name: str, repo: str | None, as_json: bool) -> None:
    """Stop asking for it."""
    from keyrun.ci.values import Done

    ask(
        Done,
        lambda c: c.call("DELETE", "/checks", query={"repo": Place(repo).name(c), "name": name}),
        as_json,
        lambda _: f"Removed {name}.",
    )
