"""`keyrun box`."""

import os
import sys

import click

from keyrun.cli.commands import keyrun
from keyrun.cli.options import json_option
from keyrun.cli.place import perform
from keyrun.model.units import MIB


@keyrun.command()
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--image", metavar="DIGEST", help="Default: the one that was built or pulled last.")
@click.option("--cpus", type=click.IntRange(1, 255), default=1, show_default=True, metavar="N")
@click.option("--memory", default="4GiB", show_default=True, metavar="SIZE")
@click.option("--network", is_flag=True, help="Give it this machine's network.")
@click.option("--empty", is_flag=True, help="Leave the working tree out.")
@json_option
def box(
    command: tuple[str, ...], image: str | None, cpus: int, memory: str, network: bool, empty: bool, as_json: bool
) -> int:
    """Open a shell, or run COMMAND, in a microVM.

    It has the image's own programs, and a copy of the working tree in /workspace. Nothing comes back.
    The exit status is the command's own. With --json, its output goes to stderr.
    """
    from keyrun.local.box import box
    from keyrun.plan.scheduler import Capacity
    from keyrun.store.settings import size_setting

    size, stdout = Capacity(cpus, size_setting("--memory", memory)), (sys.stderr if as_json else sys.stdout).fileno()
    if size.memory < 16 * MIB:
        raise click.UsageError("--memory must be 16MiB or more.")
    os.environ.update({"KEYRUN_VM_IMAGE": image} if image else {})
    return perform(
        lambda s: box(s, command, size, stdout, network=network, is_empty=empty), as_json, lambda _: ""
    ).exit_code
