"""`keyrun secret`."""

from typing import TYPE_CHECKING, Any

import click

from keyrun.cli.options import json_option
from keyrun.cli.place import Place, ask, repo_option

if TYPE_CHECKING:
    pass
from keyrun.cli.commands import secret
from keyrun.cli.options import (
    read_secret,
)


def _secrets(method: str, repo: str | None, as_json: bool, query: dict[str, Any], **body: Any) -> None:
    from keyrun.ci.values import SecretList
    from keyrun.cli import server_text

    ask(
        SecretList,
        lambda c: c.call(method, "/secrets", query=query | {"repo": Place(repo).name(c)}, **body),
        as_json,
        server_text.secrets,
    )


@secret.command("set")
@click.argument("name")
@click.option("--task", required=True, metavar="NAME", help="The one task that gets it.")
@click.option("--branch", metavar="PATTERN", help="On these protected branches. Default: the default branch.")
@click.option("--lane", type=click.Choice(["main", "release"]), help="Default: that of the branch.")
@repo_option
@json_option
def set_secret(repo: str | None, as_json: bool, **body: Any) -> None:
    """Set a secret to standard input, less one line ending."""
    _secrets(
        "PUT", repo, as_json, {}, json=body | {"value": read_secret("Value").removesuffix("\n").removesuffix("\r")}
    )


@secret.command("list")
@repo_option
@json_option
def list_secrets(repo: str | None, as_json: bool) -> None:
    """List the secrets' names and bindings. Values are never shown."""
    _secrets("GET", repo, as_json, {})


@secret.command("delete")
@click.argument("name")
@click.option("--task", metavar="NAME", help="Only its binding to this task.")
@click.option("--branch", metavar="PATTERN", help="Only its binding to this pattern.")
@repo_option
@json_option
def delete_secret(repo: str | None, as_json: bool, **query: Any) -> None:
    """Delete a secret."""
    _secrets("DELETE", repo, as_json, query)
