"""The commands that look after a checkout's definitions and this machine."""

import re
from typing import TYPE_CHECKING

import click

from keyrun.cli import text
from keyrun.cli.place import ask
from keyrun.model.environment import CONDA_SUBDIRS, GPU_KIND

if TYPE_CHECKING:
    pass
from keyrun.cli.commands import keyrun
from keyrun.cli.options import (
    json_option,
)
from keyrun.cli.place import perform


@keyrun.command()
@click.option("--dry-run", is_flag=True, help="Print the Starlark, and write nothing.")
@json_option
def init(dry_run: bool, as_json: bool) -> None:
    """Write the discovered tasks to .keyrun/ci.star, to edit. Their keys stay the same."""
    from keyrun.local.init import init

    perform(lambda session: init(session, dry_run=dry_run), as_json, text.initialized)


@keyrun.command()
@click.option("--update", is_flag=True, help="Move every pin to the newest version that matches.")
@click.option("--timings", is_flag=True, help="Pin the latest timings of tasks with shards, and move no other pin.")
@click.option("--platform", type=click.Choice(list(CONDA_SUBDIRS)), help="The platform of tasks that name none.")
@click.option("--gpu", metavar="'MODEL, DRIVER'", help="The GPU of tasks that have gpus. Default: this machine's.")
@json_option
def lock(update: bool, timings: bool, platform: str | None, gpu: str | None, as_json: bool) -> None:
    """Pin the root, toolchains, rule libraries, platform, GPU and shards' timings in .keyrun/lock.

    Commit that file, and keys are the same on every machine. Existing pins are kept.
    """
    from keyrun.local.lock import write_lock

    if gpu is not None and not re.fullmatch(GPU_KIND, gpu := gpu.strip()):
        raise click.UsageError("--gpu is a line of `nvidia-smi --query-gpu=name,driver_version --format=csv,noheader`.")
    perform(lambda s: write_lock(s, update=update, timings=timings, platform=platform, gpu=gpu), as_json, text.locked)


@keyrun.command()
@json_option
def doctor(as_json: bool) -> int:
    """Check that this host can run tasks, and say how to mend it if not."""
    from keyrun.local.doctor import doctor

    return 0 if perform(doctor, as_json, text.diagnosis).ok else 3


@keyrun.command()
@click.option("--max-size", metavar="SIZE", help="Such as 5GiB. Default: KEYRUN_MAX_STORE_SIZE, or 20GiB.")
@click.option("--remote", is_flag=True, help="Have the server expire its old logs and outputs now.")
@json_option
def gc(max_size: str | None, remote: bool, as_json: bool) -> None:
    """Evict what was used longest ago, until the store fits its bound.

    What a run in progress has used is kept.
    """
    if remote:
        from keyrun.ci.values import Expired
        from keyrun.cli import server_text

        if max_size:
            raise click.UsageError("A server expires by age, so --remote cannot go with --max-size.")
        ask(Expired, lambda client: client.call("POST", "/expire"), as_json, server_text.expired)
        return
    from keyrun.local.gc import collect_garbage
    from keyrun.store.settings import size_setting

    bound = None if max_size is None else size_setting("--max-size", max_size)
    perform(lambda session: collect_garbage(session, bound), as_json, text.eviction)
