"""`keyrun pool simulate`."""

import re
from collections.abc import Sequence
from dataclasses import replace

import click

from keyrun.admission.budgets import ACCOUNT_KINDS, Account, Budget
from keyrun.admission.prices import Rates, Size, nano
from keyrun.cli import pool_text
from keyrun.cli.commands import pool
from keyrun.cli.options import json_option
from keyrun.cli.output import show
from keyrun.cli.place import connect, route
from keyrun.cli.pool_options import lane_options, read_lanes, read_size
from keyrun.model.errors import UsageError
from keyrun.model.plain import revive
from keyrun.pools import values
from keyrun.pools.settings import Settings

_MAX_HOSTS = 1000


@pool.command()
@click.argument("name", required=False, metavar="[POOL]")
@click.option("--days", type=click.IntRange(1, 30), default=1, show_default=True, help="Of POOL's recorded jobs.")
@click.option("--agent-prs", type=click.IntRange(0, 50_000), metavar="N", help="Make up a day with this many instead.")
@click.option("--people-prs", type=click.IntRange(0, 50_000), default=300, show_default=True, metavar="N")
@click.option("--seed", type=int, default=1, show_default=True)
@click.option("--shared-labels", is_flag=True, help="Made-up jobs have no suffix.")
@click.option("--hosts", metavar="COUNTxSIZE", help="Such as 8x64c. Default: those of POOL that are online.")
@lane_options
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
    load, lanes = values.Load(Settings(), [], [], Rates(), []), read_lanes(floor, cap)
    if name is not None:
        with connect() as client:
            load = revive(values.Load, client.get(f"{route('pools', name)}/load", days=days * (agent_prs is None)))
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
    return [read_size(f"host={match[2]}").size] * int(match[1])


def _budget(text: str) -> Budget:
    match = re.fullmatch(r"(\w+):(.+)=\$?([0-9]{1,9}(?:\.[0-9]*)?)", text.strip())
    if not match or not (kind := next((each for each in ACCOUNT_KINDS if each == match[1]), None)):
        raise UsageError(
            "usage", f'--budget cannot be "{text}"', f"Write agent:NAME=20. The kinds are {', '.join(ACCOUNT_KINDS)}."
        )
    return Budget(Account(kind, match[2]), "day", nano(float(match[3])))
