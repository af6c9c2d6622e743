"""`keyrun environment` and `keyrun deliver`."""

import time
from typing import Any
from urllib.parse import quote

import click

from keyrun.ci.delivery.values import Deliveries, DeliveryInfo, EnvironmentInfo, Environments
from keyrun.ci.values import Done
from keyrun.cli import delivery_text
from keyrun.cli.commands import deliver, environment
from keyrun.cli.options import json_option, read_secret, seconds
from keyrun.cli.place import Place, ask, repo_option
from keyrun.forge.names import SOURCES
from keyrun.remote.client import Client

_POLL_S = 0.5
_EXIT_STATUSES = {"FAILED": 1, "CANCELED": 1, "HELD": 4}


@environment.command("set")
@click.argument("name")
@click.option("--registry", metavar="HOST/PREFIX", help="Each artifact goes to HOST/PREFIX/NAME.")
@click.option("--registry-login-stdin", is_flag=True, help="Read USER:PASSWORD from standard input.")
@click.option("--url", metavar="URL", help="Of the git repository that has the environment's files.")
@click.option("--forge", type=click.Choice(SOURCES), help="Default: found out from URL.")
@click.option("--token-stdin", is_flag=True, help="Read its token from standard input. Default: the source's own.")
@click.option("--file", metavar="PATH", help="The file there that names the images.")
@click.option("--branch", metavar="NAME", help="Of that repository. Default: its default branch.")
@click.option("--source", metavar="BRANCH", help="The protected branch that is delivered. Default: the default branch.")
@click.option(
    "--production/--no-production", "is_production", default=None, help="It must have approvals and a canary."
)
@click.option("--approvals", type=click.IntRange(0, 20), metavar="N", help="By different admins, signed in.")
@click.option(
    "--freeze", "freezes", multiple=True, metavar="FROM..TO", help="Days, times or weekdays. May be repeated."
)
@click.option("--canary-file", metavar="PATH", help="The file that gets the digests first.")
@click.option("--canary-task", metavar="TASK", help="It judges the canary.")
@click.option("--canary-query", metavar="PROMQL", help="Or this does, by staying at or below --canary-max.")
@click.option("--canary-max", type=float, metavar="NUMBER", help="Default: 0.")
@click.option("--canary-for", metavar="DURATION", help="How long the canary is given. Default: 10m.")
@click.option("--prometheus", metavar="URL", help="For --canary-query. It may hold a login.")
@click.option("--merge/--no-merge", "merges", default=None, help="Merge its pull requests, and not only open them.")
@repo_option
@json_option
def set_environment(
    repo: str | None, as_json: bool, token_stdin: bool, registry_login_stdin: bool, canary_for: str | None, **body: Any
) -> None:
    """Make or change an environment. What is not given stays, and '' clears a setting."""
    if token_stdin and registry_login_stdin:
        raise click.UsageError("Standard input has one secret. Give the other in a second command.")
    body["freezes"] = list(filter(None, body["freezes"])) if body["freezes"] else None
    body["canary_for_s"] = seconds("--canary-for", canary_for) if canary_for else None
    body["registry"] = body["registry"] and body["registry"].removeprefix("https://").rstrip("/")
    body["token"] = read_secret("Token").strip() if token_stdin else None
    body["registry_login"] = read_secret("USER:PASSWORD").strip() if registry_login_stdin else None
    ask(
        EnvironmentInfo,
        lambda c: c.call("PUT", "/environments", query={"repo": Place(repo).name(c)}, json=body),
        as_json,
        delivery_text.environment,
    )


@environment.command("list")
@repo_option
@json_option
def list_environments(repo: str | None, as_json: bool) -> None:
    """List the environments, with their gates."""
    ask(Environments, lambda client: client.get("/environments", repo=repo), as_json, delivery_text.environments)


@environment.command("remove")
@click.argument("name")
@repo_option
@json_option
def remove_environment(name: str, repo: str | None, as_json: bool) -> None:
    """Forget it and its logins. Deliveries to it end, and their pull requests are left as they are."""
    ask(
        Done,
        lambda c: c.call("DELETE", "/environments", query={"repo": Place(repo).name(c), "name": name}),
        as_json,
        lambda _: f"Removed {name}.",
    )


@deliver.command("run")
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="Build and compare, and show the rest. Nothing is pushed or proposed.")
@click.option("--rev", metavar="REV", help="An earlier verified commit. Default: the newest.")
@click.option("--branch", metavar="NAME", help="Whose verified commit. Default: the default branch.")
@repo_option
@json_option
def run_delivery(repo: str | None, as_json: bool, **body: Any) -> int:
    """Start the delivery NAME, and follow it until it ends or is held.

    Exit status: 1 if it was stopped, and 4 if it is held. It goes on without this command.
    """

    def followed(client: Client) -> Any:
        found = client.post("/deliveries", repo=Place(repo).name(client), **body)
        while found["status"] == "RUNNING":
            time.sleep(_POLL_S)
            found = client.get(_path(found["delivery"]))
        return found

    return _EXIT_STATUSES.get(ask(DeliveryInfo, followed, as_json, delivery_text.delivery).status, 0)


@deliver.command("list")
@click.option("--skipped", is_flag=True, help="Also those that had nothing new.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True)
@repo_option
@json_option
def list_deliveries(as_json: bool, **query: Any) -> None:
    """List deliveries, the newest first."""
    ask(Deliveries, lambda client: client.get("/deliveries", **query), as_json, delivery_text.deliveries)


@deliver.command("show")
@click.argument("delivery", metavar="ID")
@json_option
def show_delivery(delivery: str, as_json: bool) -> None:
    """Show one, from build to rollout."""
    ask(DeliveryInfo, lambda client: client.get(_path(delivery)), as_json, delivery_text.delivery)


@deliver.command("cancel")
@click.argument("delivery", metavar="ID")
@json_option
def cancel_delivery(delivery: str, as_json: bool) -> None:
    """Stop it. Its open pull request is closed, and a canary that has landed is rolled back."""
    ask(
        DeliveryInfo,
        lambda client: client.call("POST", f"{_path(delivery)}/cancel"),
        as_json,
        lambda _: "It is being canceled.",
    )


def _path(delivery: str) -> str:
    return f"/deliveries/{quote(delivery, '', errors='replace')}"
