"""`keyrun pool`."""

import os
from collections.abc import Sequence
from typing import Any, get_args

import click

from keyrun.cli import pool_text
from keyrun.cli.commands import pool
from keyrun.cli.options import changes_in, json_option, read_secret, seconds, stacked
from keyrun.cli.place import ask, connect, pull_option, repo_option, route
from keyrun.cli.pool_options import lane_options, read_lanes, read_size
from keyrun.forge.queues.protocol import System
from keyrun.model.errors import UsageError
from keyrun.model.plain import plain
from keyrun.model.units import parse_size
from keyrun.pools import values

_LISTS = {
    "repo": ("repositories", "NAME", "A repository of the server that it serves."),
    "size": ("sizes", "SIZE", "4c, or NAME=8c with any of ,64GiB ,1gpu ,kvm. Default: 4c, 8c and 16c."),
    "allow-host": (
        "allowed_hosts",
        "HOST",
        "That jobs may reach beside their forge: a name, *.NAME or *, and maybe :PORT.",
    ),
    "agent-account": ("agent_accounts", "NAME", "An account that is an agent's."),
    "agent-branch": ("agent_branches", "PATTERN", "Branches that are agents'."),
    "report": ("reports", "PATTERN", "Paths of JUnit files."),
    "env": ("env", "NAME=VALUE", "A variable for every job."),
}


_settings_options = stacked(
    *(
        click.option(f"--{flag}", name, multiple=True, metavar=metavar, help=text)
        for flag, (name, metavar, text) in _LISTS.items()
    ),
    click.option("--isolation", type=click.Choice(["microvm", "namespaces"]), help="Default: microvm."),
    click.option("--trusted/--untrusted", "is_trusted", default=None, help="Trusted, the default, refuses forks."),
    lane_options,
    click.option(
        "--spares", type=click.IntRange(0), metavar="N", help="The most runners that wait for a job. Default: 2."
    ),
    click.option("--overflow", metavar="POOL", help="Whose hosts take jobs that have waited long."),
    click.option("--overflow-after", metavar="DURATION", help="Default: 2m."),
    click.option("--timeout", metavar="DURATION", help="For one job. Default: 6h."),
    click.option("--warm-disk", metavar="SIZE", help="For each repository on each host, or 0. Default: 20GiB."),
    click.option("--alert", "alert_url", metavar="URL", help="Where incidents are posted, as JSON with `text`."),
    json_option,
)


def _size(option: str, text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise UsageError("usage", f"{option}: {error}", "Write a size such as 20GiB.") from None


def _changes(
    floor: Sequence[str],
    cap: Sequence[str],
    overflow_after: str | None,
    timeout: str | None,
    warm_disk: str | None,
    **given: Any,
) -> dict[str, Any]:
    body = changes_in(given)
    if "sizes" in body:
        body["sizes"] = plain(list(map(read_size, body["sizes"])))
    if "allowed_hosts" in body:
        body["allowed_hosts"] = [host.strip().lower() for host in body["allowed_hosts"]]
        if wrong := next((host for host in body["allowed_hosts"] if "/" in host), None):
            raise UsageError("usage", f'"{wrong}" is not a host', "Leave out the scheme and the path.")
    body |= {"lanes": read_lanes(floor, cap)} if floor or cap else {}
    body |= {"overflow_after_s": seconds("--overflow-after", overflow_after)} if overflow_after else {}
    body |= {"timeout_s": seconds("--timeout", timeout)} if timeout else {}
    return body | ({"warm_disk": _size("--warm-disk", warm_disk)} if warm_disk else {})


@pool.command()
@click.argument("name")
@_settings_options
def create(name: str, as_json: bool, **options: Any) -> None:
    """Make a pool. Its repositories' jobs can then ask for keyrun-4c, keyrun-8c or keyrun-16c.

    Options for lists may be repeated.
    """
    ask(
        values.PoolInfo, lambda client: client.post("/pools", name=name, **_changes(**options)), as_json, pool_text.pool
    )


@pool.command("set")
@click.argument("name")
@_settings_options
def set_pool(name: str, as_json: bool, **options: Any) -> None:
    """Change a pool. Each list that is given replaces the old one, and '' empties a setting."""
    ask(
        values.PoolInfo,
        lambda c: c.call("PATCH", route("pools", name), json=_changes(**options)),
        as_json,
        pool_text.pool,
    )


@pool.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove a pool that has no runners, and revoke its hosts' tokens."""
    ask(
        values.PoolInfo, lambda c: c.call("DELETE", route("pools", name)), as_json, lambda gone: f"Removed {gone.name}."
    )


@pool.command("list")
@json_option
def list_pools(as_json: bool) -> None:
    """List the pools, their incidents, and what budgets have left."""
    ask(values.Pools, lambda client: client.get("/pools"), as_json, pool_text.pools)


@pool.command("show")
@click.argument("name")
@json_option
def show_pool(name: str, as_json: bool) -> None:
    """Show a pool's settings, hosts and lanes."""
    ask(values.PoolInfo, lambda client: client.get(route("pools", name)), as_json, pool_text.pool)


@pool.command("connect")
@click.argument("repo")
@click.option("--system", type=click.Choice(get_args(System)), help="Default: the repository's forge.")
@click.option("--url", help="Default: from the repository's address. For Buildkite, its agent API.")
@click.option("--project", help="OWNER/NAME, or Buildkite's pipeline.")
@click.option("--queue", help="Of Buildkite. Default: keyrun.")
@click.option("--token-stdin", is_flag=True, help="Read a token for the system from standard input.")
@json_option
def connect_repo(repo: str, token_stdin: bool, as_json: bool, **body: Any) -> None:
    """Say which CI system runs REPO's jobs, or give pools a token of their own for it."""
    body["token"] = read_secret("Token").strip() if token_stdin else None
    ask(
        values.SourceInfo,
        lambda client: client.call("PUT", "/pool-sources", query={"repo": repo}, json=body),
        as_json,
        lambda source: f"Pools take the jobs of {source.repo} from {source.project} on {source.system}.",
    )


@pool.command()
@click.option("--name", help="Default: this machine's.")
@click.option("--cpus", type=click.IntRange(1), metavar="N", help="Default: all.")
@click.option("--memory", metavar="SIZE", help="Default: all.")
@click.option("--gpus", type=click.IntRange(0), metavar="N", help="Default: all.")
@click.option(
    "--mount",
    "mounts",
    multiple=True,
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    help="A folder that jobs can read, with its bin on PATH.",
)
def host(name: str | None, cpus: int | None, memory: str | None, gpus: int | None, mounts: Sequence[str]) -> int:
    """Run runners for KEYRUN_SERVER, in the pool of KEYRUN_TOKEN.

    SIGTERM lets the running jobs end. A second signal stops them, and they are run again.
    """
    from keyrun.pools.host.loop import Options, host
    from keyrun.store.settings import read_settings, size_setting

    options = Options(
        name, cpus, size_setting("--memory", memory) if memory else None, gpus, list(map(os.path.realpath, mounts))
    )
    with connect() as client:
        return host(client, read_settings(), options)


@pool.command()
@repo_option
@pull_option
@click.option("--pool", metavar="NAME")
@click.option("--status", type=click.Choice(get_args(values.JobStatus)))
@click.option("--limit", type=click.IntRange(1, 500), default=30, show_default=True)
@json_option
def jobs(as_json: bool, **query: Any) -> None:
    """List jobs, the newest first, with why each waits."""
    ask(values.PoolJobs, lambda client: client.get("/pool-jobs", **query), as_json, pool_text.jobs)


@pool.command()
@click.argument("job_id", metavar="ID")
@json_option
def job(job_id: str, as_json: bool) -> None:
    """Show a job's phases, why it was slower, its cache restores and its tests."""
    ask(values.PoolJob, lambda client: client.get(route("pool-jobs", job_id)), as_json, pool_text.job)


@pool.command()
@click.argument("incident")
@json_option
def resolve(incident: str, as_json: bool) -> None:
    """Close an incident. Jobs that were pausing after failures are tried at once."""
    path = f"{route('pool-incidents', incident)}/resolve"
    ask(
        values.IncidentInfo,
        lambda client: client.call("POST", path),
        as_json,
        lambda done: f"Resolved {done.incident}.",
    )
