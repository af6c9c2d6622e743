"""`keyrun budget`."""

import re
from typing import TYPE_CHECKING, Any

import click

from keyrun.cli.options import json_option
from keyrun.cli.place import Place, ask, pull_option, repo_option
from keyrun.model.errors import UsageError

if TYPE_CHECKING:
    from keyrun.remote.client import Client
from keyrun.cli.commands import budget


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
