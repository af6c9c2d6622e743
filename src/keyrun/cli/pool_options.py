"""What the commands that change a pool share with the one that simulates it."""

import re
from collections.abc import Sequence

import click

from keyrun.admission.lanes import LANES
from keyrun.cli.options import (
    stacked,
)
from keyrun.model.errors import UsageError
from keyrun.pools.labels import Machine, read_machine

lane_options = stacked(
    click.option("--floor", multiple=True, metavar="LANE=VCPUS", help="A lane with less goes first."),
    click.option("--cap", multiple=True, metavar="LANE=VCPUS", help="The most that a lane gets: a number or none."),
    click.option(
        "--overcommit", type=click.FloatRange(0.1, 16), metavar="FACTOR", help="On each host's vCPUs and memory."
    ),
)


def read_lanes(floor: Sequence[str], cap: Sequence[str]) -> dict[str, dict[str, int | None]]:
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


def read_size(text: str) -> Machine:
    try:
        return read_machine(text)
    except ValueError as error:
        raise UsageError("usage", str(error), "Write 8c, big=32c,256GiB, gpu=8c,1gpu or vm=8c,kvm.") from None
