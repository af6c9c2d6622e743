"""`keyrun github`."""

from typing import TYPE_CHECKING, Any

import click

from keyrun.cli.options import json_option
from keyrun.cli.place import ask

if TYPE_CHECKING:
    pass
from keyrun.cli.commands import github


@github.command("app")
@click.option("--url", default="https://github.com", help="Of GitHub Enterprise Server.")
@click.option("--org", "organization", metavar="NAME", help="The App's owner. Default: your account.")
@click.option("--name", help="The App's name.")
@click.option("--for-pools", is_flag=True, help="Let it register runners, which takes Administration (write).")
@json_option
def github_app(as_json: bool, **body: Any) -> None:
    """Print a link that makes a GitHub App for this server with one click."""
    from keyrun.ci.values import SetupLink

    ask(
        SetupLink,
        lambda client: client.post("/github/app", **body),
        as_json,
        lambda link: f"Open this within an hour: {link.url}",
    )
