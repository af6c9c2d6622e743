"""Which waiting task a worker gets next."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from keyrun.admission.budgets import Account, Ledger
from keyrun.admission.lanes import LANES, Lane, Limits
from keyrun.admission.prices import Size, billed_vcpus

Id = TypeVar("Id")

Turns = Mapping[Lane, int]
"""Higher for a lane that started a task more recently. Empty at first; keep what the last choice returned."""


class Request(NamedTuple, Generic[Id]):
    id: Id
    lane: Lane
    size: Size
    accounts: tuple[Account, ...]
    estimate: int
    order: tuple[Any, ...]
    """Lower goes first within the lane."""


class Choice(NamedTuple, Generic[Id]):
    request: Request[Id]
    turns: Turns


def choose(
    requests: Iterable[Request[Id]],
    *,
    room: Size,
    limits: Mapping[Lane, Limits],
    in_use: Mapping[Lane, int],
    turns: Turns,
    ledger: Ledger,
) -> Choice[Id] | None:
    """`requests` must each fit the asking worker when it is empty, and `room` is what it has free now.

    `in_use` is the billed vCPUs of each lane's running tasks, on all workers. A request whose time has come waits
    for room, on the worker or under its lane's cap. Smaller ones would otherwise take that room for ever.
    """
    queues: dict[Lane, list[Request[Id]]] = {lane: [] for lane in LANES}
    for request in requests:
        queues[request.lane].append(request)
    for lane in _precedence(limits, in_use, turns):
        cap, used = limits[lane].cap, in_use.get(lane, 0)
        if cap is not None and used >= cap:
            continue
        first = _first(queues[lane], limits[lane], ledger)
        if first is None or (cap is not None and used + billed_vcpus(first.size) > cap):
            continue
        return Choice(first, _after(turns, lane)) if first.size.fits_in(room) else None
    return None


def never_fits(size: Size, limits: Limits) -> bool:
    """Whether a task is too large for its lane even when that is empty. A paused lane is only paused."""
    return limits.cap is not None and 0 < limits.cap < billed_vcpus(size)


def _precedence(limits: Mapping[Lane, Limits], in_use: Mapping[Lane, int], turns: Turns) -> list[Lane]:
    """Lanes below their floors take turns. By rank, the lowest would starve where the floors cannot all be met."""
    below = [lane for lane in LANES if in_use.get(lane, 0) < limits[lane].floor]
    return sorted(below, key=lambda lane: turns.get(lane, 0)) + [lane for lane in LANES if lane not in below]


def _first(queue: list[Request[Id]], limits: Limits, ledger: Ledger) -> Request[Id] | None:
    """Skips the requests that no amount of room would start."""
    for request in sorted(queue, key=attrgetter("order")):
        if not never_fits(request.size, limits) and ledger.shortfall(request.accounts, request.estimate) is None:
            return request
    return None


def _after(turns: Turns, served: Lane) -> Turns:
    """Renumbered from 1, so the numbers never grow."""
    others = sorted((lane for lane in turns if lane != served), key=turns.__getitem__)
    return {lane: place for place, lane in enumerate([*others, served], 1)}
