"""`keyrun migrate`."""

import re
from typing import Any

import click

from keyrun.cli import migrate_text
from keyrun.cli.commands import migrate
from keyrun.cli.options import json_option
from keyrun.cli.place import Place, ask, perform, repo_option
from keyrun.migrate.shadow.values import COMMITS, DAYS, Shadow
from keyrun.model.errors import DefinitionError
from keyrun.remote.client import Client

_pull_option = click.option("--pull-request", is_flag=True, help="Open one on GitHub, and change nothing here.")
_slug_option = click.option(
    "--repo", "slug", metavar="OWNER/NAME", help="For --pull-request. Default: the remote origin."
)
_branch_option = click.option("--branch", metavar="NAME", help="The default branch, if git does not know it.")


@migrate.command()
@click.option("--size", default="8c", show_default=True, help="One of the pool's sizes.")
@click.option("--keep-forks", is_flag=True, help="Leave forks' pull requests on GitHub's runners.")
@click.option("--write", is_flag=True, help="Change the files.")
@_pull_option
@_slug_option
@_branch_option
@json_option
def runners(
    size: str, keep_forks: bool, write: bool, pull_request: bool, slug: str | None, branch: str | None, as_json: bool
) -> int:
    """Point the Linux jobs' runs-on at a pool, and print the diff.

    Exit status: 2 if a workflow cannot be read. The others are still changed.
    """
    from keyrun.migrate.runners import Wanted, move_runners, offer_runners

    if write and pull_request:
        raise click.UsageError("Give --write or --pull-request, not both.")
    if not re.fullmatch(r"[a-z0-9]+(?:[._-][a-z0-9]+)*", size := size.lower().removeprefix("keyrun-")):
        raise click.UsageError("Write --size as a pool names it, such as 8c.")
    wanted = Wanted(size, branch, keep_forks)
    found = perform(
        lambda s: offer_runners(s, wanted, slug) if pull_request else move_runners(s, wanted, writes=write),
        as_json,
        migrate_text.runners,
    )
    return DefinitionError.exit_status if found.problems else 0


@migrate.command()
@json_option
def inventory(as_json: bool) -> int:
    """List what the workflows and their scripts lean on, each with its replacement."""
    from keyrun.migrate.inventory import inventory

    return DefinitionError.exit_status if perform(inventory, as_json, migrate_text.inventory).problems else 0


@migrate.command()
@click.option("--dry-run", is_flag=True, help="Print it, and write nothing.")
@click.option("--force", is_flag=True, help="Replace a draft that differs.")
@_pull_option
@_slug_option
@_branch_option
@json_option
def draft(dry_run: bool, force: bool, pull_request: bool, slug: str | None, branch: str | None, as_json: bool) -> int:
    """Write the workflows as tasks in .keyrun/imported.star, and list the steps that are not converted.

    Exit status: 2 if a workflow cannot be read, or the draft does not plan.
    """
    from keyrun.migrate.draft import drafting

    if dry_run and pull_request:
        raise click.UsageError("Give --dry-run or --pull-request, not both.")
    if dry_run:
        found = perform(lambda s: drafting.draft(s, branch), as_json, lambda it: f"{it.text}\n{migrate_text.draft(it)}")
    elif pull_request:
        found = perform(lambda s: drafting.offer_draft(s, branch, slug, replaces=force), as_json, migrate_text.draft)
    else:
        found = perform(lambda s: drafting.write_draft(s, branch, replaces=force), as_json, migrate_text.draft)
    return DefinitionError.exit_status if found.problems else 0


@migrate.command()
@click.option("--start/--stop", "is_running", default=None, help="While it runs, keyrun's checks block nothing.")
@click.option("--days", type=click.IntRange(0, 89), metavar="N", help=f"How long it must run. Default: {DAYS}.")
@click.option("--commits", type=click.IntRange(1), metavar="N", help=f"How many it must compare. Default: {COMMITS}.")
@click.option(
    "--ignore", multiple=True, metavar="PATTERN", help="Jobs or workflow files that stay on Actions. May be repeated."
)
@click.option("--explain", "commit", metavar="COMMIT", help="Whose difference --note is about.")
@click.option("--note", metavar="TEXT", help="Why the verdicts differ.")
@click.option("--refresh", is_flag=True, help="Ask GitHub first.")
@repo_option
@json_option
def shadow(
    repo: str | None,
    ignore: tuple[str, ...],
    commit: str | None,
    note: str | None,
    refresh: bool,
    as_json: bool,
    **changes: Any,
) -> None:
    """Compare keyrun's verdicts with those of GitHub Actions, on a server. When they agree, print the switch."""
    if (commit is None) != (note is None):
        raise click.UsageError("--explain and --note go together.")
    changes["ignored"] = list(ignore) or None

    def asked(client: Client) -> Any:
        query = {"repo": Place(repo).name(client)}
        if any(value is not None for value in changes.values()):
            client.call("PUT", "/shadow", query=query, json=changes)
        if commit:
            client.call("POST", "/shadow/notes", query=query, json={"commit": commit, "note": note})
        return client.get("/shadow", **query, refresh=refresh)

    ask(Shadow, asked, as_json, migrate_text.shadow)
