"""`keyrun verified` and `keyrun notify`."""

import click

from keyrun.ci.notices.values import AddedListener, Notices
from keyrun.ci.values import Done
from keyrun.ci.verified.values import VerifiedBranches
from keyrun.cli import merge_text
from keyrun.cli.commands import notify, verified
from keyrun.cli.options import json_option
from keyrun.cli.place import Place, ask, repo_option


@verified.command("show")
@repo_option
@json_option
def show_verified(repo: str | None, as_json: bool) -> None:
    """Show where each verified branch is, what keeps it back, and the latest culprits."""
    ask(VerifiedBranches, lambda client: client.get("/verified", repo=repo), as_json, merge_text.branches)


@verified.command("resume")
@click.option("--branch", metavar="NAME", help="Default: the default branch.")
@repo_option
@json_option
def resume_verified(branch: str | None, repo: str | None, as_json: bool) -> None:
    """After a rewrite: accept the branch as it is now. Its verified branch may then move back, this once."""
    ask(
        VerifiedBranches,
        lambda c: c.call("POST", "/verified/resume", query={"repo": Place(repo).name(c), "branch": branch}),
        as_json,
        lambda _: "Resumed. It moves to the newest verified commit.",
    )


@notify.command("add")
@click.argument("name")
@click.argument("url", required=False)
@click.option("--agent", "agents", multiple=True, metavar="ACCOUNT", help="Whose notices it gets. May be repeated.")
@click.option("--mention", metavar="TEXT", help="Wake that agent by a comment that begins so, such as @claude.")
@repo_option
@json_option
def add_listener(repo: str | None, as_json: bool, **body: object) -> None:
    """Send URL signed webhooks: an agent's own, or with no --agent, those for the team."""
    ask(
        AddedListener,
        lambda c: c.call("PUT", "/listeners", query={"repo": Place(repo).name(c)}, json=body),
        as_json,
        lambda made: f"Its webhooks are signed with this secret: {made.secret}" if made.secret else "Added.",
    )


@notify.command("remove")
@click.argument("name")
@repo_option
@json_option
def remove_listener(name: str, repo: str | None, as_json: bool) -> None:
    """Stop telling it."""
    ask(
        Done,
        lambda c: c.call("DELETE", "/listeners", query={"repo": Place(repo).name(c), "name": name}),
        as_json,
        lambda _: f"Removed {name}.",
    )


@notify.command("list")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True)
@repo_option
@json_option
def list_notices(limit: int, repo: str | None, as_json: bool) -> None:
    """List the listeners, and the latest notices with what became of them."""
    ask(Notices, lambda c: c.get("/notices", repo=Place(repo).name(c), limit=limit), as_json, merge_text.notices)
