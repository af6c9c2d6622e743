"""`keyrun repo`."""

import os
from typing import Any

import click

from keyrun.cli.commands import repo
from keyrun.cli.options import changes_in, json_option, read_secret, stacked
from keyrun.cli.place import ask
from keyrun.forge.names import SOURCES

_POLICY = {
    "protected": "A pattern of protected branches. Default: the default branch.",
    "release": "A pattern of protected branches that run in the release lane.",
    "ignored": "A pattern of branches whose pushes start no run.",
    "agent-account": "An account, name or email address that is an agent's.",
    "agent-branch": "A pattern of agents' branches. Default: agent/*, claude/*, codex/* and the like.",
    "submodule": "An address that submodules' commits are fetched from.",
}
_AUTOMATION = (
    click.option(
        "--verified/--no-verified", default=None, help="Keep BRANCH@verified, and find culprits. Default: on."
    ),
    click.option(
        "--batches",
        type=click.IntRange(0, 100),
        metavar="N",
        help="Verify N commits at once, or with 0 each push. Default: 2.",
    ),
    click.option(
        "--reverts", type=click.Choice(["off", "propose", "automatic"]), help="Of culprits. Default: propose."
    ),
    click.option("--reverts-per-day", type=click.IntRange(1, 1000), metavar="N", help="Default: 5."),
    click.option(
        "--rechecks/--no-rechecks",
        default=None,
        help="Check a pull request again when its target's changes overlap. Default: on.",
    ),
    click.option("--comments/--no-comments", default=None, help="Tell authors by comments. Default: on."),
    click.option(
        "--rounds", type=click.IntRange(1, 100), metavar="N", help="How often in a row an agent is woken. Default: 3."
    ),
)


_policy_options = stacked(
    click.option("--token-stdin", is_flag=True, help="Read the forge's token from standard input."),
    *(
        click.option(f"--{name}", multiple=True, metavar="TEXT", help=f"{text} May be repeated.")
        for name, text in _POLICY.items()
    ),
    *_AUTOMATION,
)


def _policy(token_stdin: bool, **given: Any) -> dict[str, Any]:
    fields = {"agent_account": "agent_accounts", "agent_branch": "agent_branches", "submodule": "submodules"}
    lists = {fields.get(name, name): value for name, value in changes_in(given).items()}
    return lists | ({"token": read_secret("Token").strip()} if token_stdin else {})


@repo.command("add")
@click.argument("name")
@click.argument("url")
@click.option("--forge", type=click.Choice(SOURCES), help="Default: found out from URL.")
@click.option("--insights-only", is_flag=True, help="Only read its GitHub Actions: fetch and run nothing.")
@click.option("--pools-only", is_flag=True, help="It stays on its own CI, and only gets runners from pools.")
@_policy_options
@json_option
@click.pass_obj
def add_repo(folder: str, /, name: str, url: str, forge: str | None, as_json: bool, **policy: Any) -> None:
    """Check every push to the repository at URL, starting with its head.

    URL is on GitHub, Gitea or Forgejo, or is any git remote or path, which is then polled.
    """
    from keyrun.ci.values import AddedRepository
    from keyrun.cli import server_text

    only = {option: True for option in ("insights_only", "pools_only") if policy.pop(option)}
    is_path = os.path.exists(os.path.join(folder, url)) and ":" not in url.partition("/")[0]
    body = {
        "name": name,
        "url": os.path.abspath(os.path.join(folder, url)) if is_path else url,
        "forge": forge,
    } | _policy(**policy)
    ask(AddedRepository, lambda client: client.post("/repos", **body | only), as_json, server_text.repository)


@repo.command("set")
@click.argument("name")
@click.option("--default-branch", metavar="NAME")
@_policy_options
@json_option
def set_repo(name: str, default_branch: str | None, as_json: bool, **policy: Any) -> None:
    """Change a repository's settings. Each list that is given replaces the old one, and '' empties it."""
    from keyrun.ci.values import RepositoryInfo
    from keyrun.cli import server_text

    body = {"default_branch": default_branch} | _policy(**policy)
    ask(
        RepositoryInfo,
        lambda c: c.call("PATCH", "/repos", query={"repo": name}, json=body),
        as_json,
        server_text.repository,
    )


@repo.command("list")
@json_option
def list_repos(as_json: bool) -> None:
    """List the repositories, with their settings, errors and wrong hits."""
    from keyrun.ci.values import Repositories
    from keyrun.cli import server_text

    ask(Repositories, lambda client: client.get("/repos"), as_json, server_text.repositories)


@repo.command("remove")
@click.argument("name")
@json_option
def remove_repo(name: str, as_json: bool) -> None:
    """Stop checking a repository, and forget its secrets and credential. Its runs and results are kept."""
    from keyrun.ci.values import RepositoryInfo

    ask(
        RepositoryInfo,
        lambda c: c.call("DELETE", "/repos", query={"repo": name}),
        as_json,
        lambda _: f"Removed {name}.",
    )
