"""The decisions that the server and the simulation share. No I/O.

A job is *granted* a runner when its turn has come. A forge may give that runner any job with the same label, so what
really starts is judged again.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from keyrun.admission.budgets import Account, Ledger
from keyrun.admission.choice import Choice, Id, Request, Turns, choose
from keyrun.admission.lanes import Lane, Limits
from keyrun.admission.prices import Size
from keyrun.pools.labels import lane_named

Start = Literal["admit", "put_back", "refuse"]

UNKNOWN_S = 600
"""What is debited for a job that has never passed here."""
PAUSED = "Held: lane paused"


def next_job(
    firsts: Iterable[Request[Id]],
    whole: Size,
    limits: Mapping[Lane, Limits],
    in_use: Mapping[Lane, int],
    turns: Turns,
    ledger: Ledger,
) -> Choice[Id] | None:
    """For a host of this size, once it has the room. `firsts` has the oldest job of each lane, size and account."""
    fitting = (each for each in firsts if each.size.fits_in(whole))
    return choose(fitting, room=whole, limits=limits, in_use=in_use, turns=turns, ledger=ledger)


def hold_of(accounts: Sequence[Account], estimate: int, limits: Limits, ledger: Ledger) -> str:
    if short := ledger.shortfall(accounts, estimate):
        return f"Held: {short.account.kind} budget"
    return PAUSED if limits.cap == 0 else ""


def cap_hold(label: str, lane: Lane, vcpus: int, limits: Limits) -> str:
    """Spares wait on other lanes' labels, and naming one must be no way round a cap. `vcpus` is the lane's with it."""
    is_borrowed = lane_named(label) in ("main", "release") and lane_named(label) != lane
    return "Held: lane at its cap" if is_borrowed and limits.cap is not None and vcpus > limits.cap else ""


def out_of_turn(hold: str, *, overclaims: bool, has_displaced: bool) -> Start:
    """For a job that has taken a runner though it was granted none."""
    if overclaims and has_displaced:
        return "refuse"
    return "put_back" if hold else "admit"


def overcommitted(size: Size, factor: float) -> Size:
    return Size(int(size.cpus * factor), int(size.memory * factor), size.gpus)


def left_of(whole: Size, taken: Sequence[Size]) -> Size:
    return Size(*(amount - sum(size[n] for size in taken) for n, amount in enumerate(whole)))
