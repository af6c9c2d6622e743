"""`keyrun token`."""

from typing import TYPE_CHECKING, Any

import click

from keyrun.cli.options import json_option
from keyrun.cli.place import here_or_there, route

if TYPE_CHECKING:
    from keyrun.ci.hub import Hub
    from keyrun.remote.client import Client
from keyrun.cli.commands import token
from keyrun.cli.options import (
    seconds,
)

_ROLES = ("viewer", "member", "admin", "owner", "agent", "worker", "monitor", "health", "pool")


@token.command("create")
@click.option("--role", required=True, type=click.Choice(_ROLES))
@click.option("--tier", type=click.Choice(["untrusted", "shared", "protected"]), help="Of a worker.")
@click.option("--pool", metavar="NAME", help="Of a pool's host.")
@click.option("--name", help="For the audit log. An agent's is also its budget's name.")
@click.option("--repo", "repositories", multiple=True, metavar="NAME", help="Only this repository. May be repeated.")
@click.option("--session", metavar="NAME", help="The session that its runs spend from.")
@click.option("--campaign", metavar="NAME", help="Likewise the campaign.")
@click.option("--expires", metavar="DURATION", help="Such as 8h.")
@json_option
def create_token(role: Any, repositories: tuple[str, ...], expires: str | None, as_json: bool, **options: Any) -> None:
    """Print a new token. It is shown this once."""
    from keyrun.auth.roles import OPERATOR
    from keyrun.ci.values import CreatedToken

    options |= {"repositories": list(repositories) or None, "expires_in_s": expires and seconds("--expires", expires)}

    def here(hub: "Hub") -> CreatedToken:
        from keyrun.ci.access import create_token

        return create_token(hub, OPERATOR, role, **options)

    here_or_there(
        CreatedToken, here, lambda c: c.post("/tokens", role=role, **options), as_json, lambda made: made.token
    )


@token.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens' IDs, roles and scopes."""
    from keyrun.auth.roles import OPERATOR
    from keyrun.ci.values import Tokens
    from keyrun.cli import server_text

    def here(hub: "Hub") -> Tokens:
        from keyrun.ci.access import list_tokens

        return list_tokens(hub, OPERATOR)

    here_or_there(Tokens, here, lambda client: client.get("/tokens"), as_json, server_text.tokens)


@token.command("revoke")
@click.argument("token_id", metavar="ID")
@click.option("--keep-results", is_flag=True, help="For a worker that is only being retired.")
@json_option
def revoke_token(token_id: str, keep_results: bool, as_json: bool) -> None:
    """Revoke a token, by its ID or its worker's. A worker's results are revoked with it."""
    from keyrun.auth.roles import OPERATOR
    from keyrun.ci.values import RevokedToken
    from keyrun.cli import server_text

    def here(hub: "Hub") -> RevokedToken:
        from keyrun.ci.revoking import revoke_token

        return revoke_token(hub, OPERATOR, token_id, keep_results=keep_results)

    def there(client: "Client") -> Any:
        return client.call("DELETE", route("tokens", token_id), query={"keep_results": keep_results})

    here_or_there(RevokedToken, here, there, as_json, server_text.revoked)
