"""`keyrun pool`."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, get_args
from urllib.parse import quote

import click

from keyrun.admission.budgets import ACCOUNT_KINDS, Account, Budget
from keyrun.admission.lanes import LANES
from keyrun.admission.prices import Rates, Size, nano
from keyrun.cli import pool_text
from keyrun.cli.admin_commands import pool, read_secret, seconds
from keyrun.cli.commands import json_option
from keyrun.cli.output import show
from keyrun.cli.place import ask, connect, pull_option, repo_option
from keyrun.forge.queues.protocol import System
from keyrun.model.errors import UsageError
from keyrun.model.plain import plain, revive
from keyrun.model.units import parse_size
from keyrun.pools import values
from keyrun.pools.labels import Machine, read_machine
from keyrun.pools.settings import Settings

T = TypeVar("T")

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
_MAX_HOSTS = 1000


def _lane_options(command: Callable[..., T]) -> Callable[..., T]:
    options = (
        click.option("--floor", multiple=True, metavar="LANE=VCPUS", help="A lane with less goes first."),
        click.option("--cap", multiple=True, metavar="LANE=VCPUS", help="The most that a lane gets: a number or none."),
        click.option(
            "--overcommit", type=click.FloatRange(0.1, 16), metavar="FACTOR", help="On each host's vCPUs and memory."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def _settings_options(command: Callable[..., T]) -> Callable[..., T]:
    options: tuple[Callable[[Any], Any], ...] = (
        *(
            click.option(f"--{flag}", name, multiple=True, metavar=metavar, help=text)
            for flag, (name, metavar, text) in _LISTS.items()
        ),
        click.option("--isolation", type=click.Choice(["microvm", "namespaces"]), help="Default: microvm."),
        click.option("--trusted/--untrusted", "is_trusted", default=None, help="Trusted, the default, refuses forks."),
        _lane_options,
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
    for option in reversed(options):
        command = option(command)
    return command


def _lanes(floor: Sequence[str], cap: Sequence[str]) -> dict[str, dict[str, int | None]]:
    lanes: dict[str, dict[str, int | None]] = {}
    for field, given in (("floor", floor), ("cap", cap)):
        for text in given:
            lane, _, amount = (part.strip() for part in text.lower().partition("="))
            lane = "agents" if lane == "agent" else lane
            if lane not in LANES or not re.fullmatch("[0-9]{1,6}" + "|none" * (field == "cap"), amount):
                raise UsageError(
                    "usage", f'--{field} cannot be "{text}"', f"Write agents=32. The lanes are {', '.join(LANES)}."
                )
            lanes.setdefault(lane, {})[field] = None if amount == "none" else int(amount)
    return lanes


def _machine(text: str) -> Machine:
    try:
        return read_machine(text)
    except ValueError as error:
        raise UsageError("usage", str(error), "Write 8c, big=32c,256GiB, gpu=8c,1gpu or vm=8c,kvm.") from None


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
    """An empty text clears a list."""
    body = {
        name: list(filter(None, value)) if isinstance(value, tuple) else value
        for name, value in given.items()
        if value not in ((), None)
    }
    if "sizes" in body:
        body["sizes"] = plain(list(map(_machine, body["sizes"])))
    if "allowed_hosts" in body:
        body["allowed_hosts"] = [host.strip().lower() for host in body["allowed_hosts"]]
        if wrong := next((host for host in body["allowed_hosts"] if "/" in host), None):
            raise UsageError("usage", f'"{wrong}" is not a host', "Leave out the scheme and the path.")
    body |= {"lanes": _lanes(floor, cap)} if floor or cap else {}
    body |= {"overflow_after_s": seconds("--overflow-after", overflow_after)} if overflow_after else {}
    body |= {"timeout_s": seconds("--timeout", timeout)} if timeout else {}
    return body | ({"warm_disk": _size("--warm-disk", warm_disk)} if warm_disk else {})


def _path(kind: str, name: str) -> str:
    return f"/{kind}/{quote(os.fsencode(name), '')}"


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
        lambda c: c.call("PATCH", _path("pools", name), json=_changes(**options)),
        as_json,
        pool_text.pool,
    )


@pool.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove a pool that has no runners, and revoke its hosts' tokens."""
    ask(
        values.PoolInfo, lambda c: c.call("DELETE", _path("pools", name)), as_json, lambda gone: f"Removed {gone.name}."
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
    ask(values.PoolInfo, lambda client: client.get(_path("pools", name)), as_json, pool_text.pool)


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
    ask(values.PoolJob, lambda client: client.get(_path("pool-jobs", job_id)), as_json, pool_text.job)


@pool.command()
@click.argument("incident")
@json_option
def resolve(incident: str, as_json: bool) -> None:
    """Close an incident. Jobs that were pausing after failures are tried at once."""
    path = f"{_path('pool-incidents', incident)}/resolve"
    ask(
        values.IncidentInfo,
        lambda client: client.call("POST", path),
        as_json,
        lambda done: f"Resolved {done.incident}.",
    )


@pool.command()
@click.argument("name", required=False, metavar="[POOL]")
@click.option("--days", type=click.IntRange(1, 30), default=1, show_default=True, help="Of POOL's recorded jobs.")
@click.option("--agent-prs", type=click.IntRange(0, 50_000), metavar="N", help="Make up a day with this many instead.")
@click.option("--people-prs", type=click.IntRange(0, 50_000), default=300, show_default=True, metavar="N")
@click.option("--seed", type=int, default=1, show_default=True)
@click.option("--shared-labels", is_flag=True, help="Made-up jobs have no suffix.")
@click.option("--hosts", metavar="COUNTxSIZE", help="Such as 8x64c. Default: those of POOL that are online.")
@_lane_options
@click.option("--budget", "budgets", multiple=True, metavar="KIND:NAME=USD", help="A daily one, such as 'agent:*=20'.")
@json_option
def simulate(
    name: str | None, days: int, agent_prs: int | None, people_prs: int, seed: int, shared_labels: bool,
    hosts: str | None, floor: Sequence[str], cap: Sequence[str], overcommit: float | None, budgets: Sequence[str],
    as_json: bool,
) -> None:  # fmt: skip
    """Replay recorded or made-up load against a policy. Nothing is changed, and with no POOL no server is needed."""
    from keyrun.pools.forecast import forecast, made_up

    if name is None and agent_prs is None:
        raise click.UsageError("Give a POOL, or --agent-prs and --hosts.")
    load, lanes = values.Load(Settings(), [], [], Rates(), []), _lanes(floor, cap)
    if name is not None:
        with connect() as client:
            load = revive(values.Load, client.get(f"{_path('pools', name)}/load", days=days * (agent_prs is None)))
    if agent_prs is not None:
        load = replace(load, arrivals=made_up(agent_prs, people_prs, seed, has_suffixes=not shared_labels))
    limits = tuple(each._replace(**lanes.get(each.lane, {})) for each in load.settings.lanes)  # type: ignore[arg-type]
    settings = load.settings._replace(lanes=limits, overcommit=overcommit or load.settings.overcommit)
    load = replace(
        load,
        settings=settings,
        hosts=_hosts(hosts) if hosts else load.hosts,
        budgets=[*load.budgets, *map(_budget, budgets)],
    )
    if not load.hosts:
        raise UsageError("usage", "there are no hosts to simulate", "Give some, as in --hosts 8x64c.")
    if not load.arrivals:
        raise UsageError("no_runs", f"{name} has had no jobs in that time", "Give more --days, or --agent-prs.")
    show(forecast(load), as_json, pool_text.forecast)


def _hosts(text: str) -> list[Size]:
    if (
        not (match := re.fullmatch(r"([1-9][0-9]*) ?[x×] ?(.+)", text.strip().lower()))
        or int(match[1][:9]) > _MAX_HOSTS
    ):
        raise UsageError(
            "usage", f'--hosts cannot be "{text}"', f"Write 8x64c or 8x64c,512GiB, with at most {_MAX_HOSTS:,} hosts."
        )
    return [_machine(f"host={match[2]}").size] * int(match[1])


def _budget(text: str) -> Budget:
    match = re.fullmatch(r"(\w+):(.+)=\$?([0-9]{1,9}(?:\.[0-9]*)?)", text.strip())
    if not match or not (kind := next((each for each in ACCOUNT_KINDS if each == match[1]), None)):
        raise UsageError(
            "usage", f'--budget cannot be "{text}"', f"Write agent:NAME=20. The kinds are {', '.join(ACCOUNT_KINDS)}."
        )
    return Budget(Account(kind, match[2]), "day", nano(float(match[3])))
