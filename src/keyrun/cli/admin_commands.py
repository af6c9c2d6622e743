"""The commands that administer a server."""

import os
import re
import sys
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import click

from keyrun.cli.commands import json_option, keyrun, perform, run_option, runs
from keyrun.cli.place import Place, ask, connected, here_or_there, pull_option, repo_option
from keyrun.model.errors import UsageError
from keyrun.model.units import parse_duration_ms

if TYPE_CHECKING:
    from keyrun.ci.hub import Hub
    from keyrun.remote.client import Client

T = TypeVar("T")

_ROLES = ("viewer", "member", "admin", "owner", "agent", "worker", "monitor", "health", "pool")


def read_secret(prompt: str) -> str:
    if sys.stdin.isatty():
        return str(click.prompt(prompt, hide_input=True, err=True))
    try:
        return sys.stdin.buffer.read(1 << 20).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("bad_secret", "standard input is not UTF-8 text", "Encode it with base64.") from None


def seconds(option: str, duration: str) -> float:
    try:
        return parse_duration_ms(duration) / 1000
    except ValueError as error:
        raise UsageError("usage", f"{option}: {error}", "Write a duration such as 10s, 30m or 720h.") from None


def _steering(verb: str, help_text: str) -> None:
    @runs.command(verb, help=help_text)
    @click.argument("run_id", metavar="[ID]", required=False)
    @repo_option
    @pull_option
    @json_option
    def steer(run_id: str | None, repo: str | None, pull_request: int | None, as_json: bool) -> None:
        from keyrun.ci.values import ServerRuns
        from keyrun.cli.server_text import runs

        if not (run_id or pull_request):
            raise click.UsageError("Give a run's ID, or --pull-request.")
        place = Place(repo, pull_request, run=run_id)
        ask(
            ServerRuns,
            lambda c: c.call("POST", f"/{verb}", query=place.which(c)),
            as_json,
            lambda v: runs(v) if v.runs else "It starts over.",
        )


_steering("cancel", "Cancel a run on the server. Tasks that another run wants go on.")
_steering("rerun", "Start a run on the server again. Stored passes are reused, so only what failed is executed.")
_steering("approve", "Let this version of an agent's or a fork's change run, though it changes the definitions.")


@keyrun.group()
def cache() -> None:
    """One cache for other tools' builds and downloads, which a pull request cannot poison."""


@keyrun.group()
def pool() -> None:
    """One fresh machine for each job of GitHub Actions, Gitea, Forgejo, GitLab or Buildkite."""


@keyrun.group()
def migrate() -> None:
    """Move from GitHub Actions, in small steps that can each be taken back."""


@keyrun.group()
def verified() -> None:
    """The branch that is always green, and who broke the one that it follows."""


@keyrun.group()
def notify() -> None:
    """Wake agents, and tell the team."""


@keyrun.group()
def environment() -> None:
    """Say where deliveries go, and what they must pass."""


@keyrun.group()
def deliver() -> None:
    """Take verified builds to a registry and an environment."""


@keyrun.command()
@repo_option
@json_option
def clusters(repo: str | None, as_json: bool) -> None:
    """Group the failures of the server's open pull requests by test and error."""
    from keyrun.ci.notices.values import Clusters
    from keyrun.cli import merge_text

    ask(Clusters, lambda client: client.get("/clusters", repo=repo), as_json, merge_text.clusters)


@keyrun.group()
def token() -> None:
    """Make, list and revoke the server's tokens. With no KEYRUN_TOKEN, this works on the server in KEYRUN_HOME."""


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
        return client.call(
            "DELETE", f"/tokens/{quote(os.fsencode(token_id), '')}", query={"keep_results": keep_results}
        )

    here_or_there(RevokedToken, here, there, as_json, server_text.revoked)


@keyrun.group()
def repo() -> None:
    """Add and set up the server's repositories."""


@keyrun.group()
def check() -> None:
    """Have another CI system carry out a check."""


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


@keyrun.group()
def github() -> None:
    """Connect the server to GitHub."""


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


@keyrun.group()
def secret() -> None:
    """Keep secrets for tasks on protected branches."""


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


@keyrun.group()
def budget() -> None:
    """Cap what sessions, agents, campaigns and projects spend."""


@budget.command("show")
@repo_option
@pull_option
@click.option("--run", metavar="ID", help="The budgets that this run spends from.")
@json_option
def show_budgets(as_json: bool, **query: Any) -> None:
    """Show caps, spending and held runs."""
    from keyrun.ci.values import Budgets
    from keyrun.cli import server_text

    def get(client: "Client") -> Any:
        return client.get("/budgets", **(Place(**query).which(client) if query["pull_request"] else query))

    ask(Budgets, get, as_json, server_text.budgets)


@budget.command("set")
@click.argument("kind", type=click.Choice(["session", "agent", "campaign", "project"]))
@click.argument("name")
@click.argument("usd")
@click.option("--per", "period", type=click.Choice(["day", "total"]), default="day", show_default=True)
@json_option
def set_budget(usd: str, as_json: bool, **body: Any) -> None:
    """Cap NAME at USD dollars, or at 'none'. The NAME '*' gives each one of its kind that cap.

    At the cap, tasks are held until it is raised or the day ends (UTC). Hits keep flowing.
    """
    from keyrun.ci.values import Budgets
    from keyrun.cli import server_text

    if usd != "none" and not re.fullmatch(r"\$?(\d+\.?\d*|\.\d+)", usd, re.ASCII):
        raise UsageError("usage", f'"{usd}" is no amount', "Write dollars, such as 2.50, or none.")
    body["usd"] = None if usd == "none" else float(usd.lstrip("$"))
    ask(Budgets, lambda client: client.call("PUT", "/budgets", json=body), as_json, server_text.budgets)


@keyrun.command("audit-log")
@click.option("--limit", type=click.IntRange(1, 10_000), default=100, show_default=True)
@click.option("--before", type=click.IntRange(1), metavar="N", help="Only entries with a lower number.")
@json_option
def audit_log(as_json: bool, **query: Any) -> None:
    """Show who changed what on the server, the newest first."""
    from keyrun.ci.values import AuditLog
    from keyrun.cli import server_text

    ask(AuditLog, lambda client: client.get("/audit-log", **query), as_json, server_text.audit_log)


@keyrun.group()
def provenance() -> None:
    """Check where a server's result came from."""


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
