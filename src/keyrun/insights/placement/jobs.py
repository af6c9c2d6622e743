"""Each job of the default branch's workflows in every situation, before and after a change of one variable."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from keyrun.insights.definitions import Definitions
from keyrun.insights.placement.history import Row, occasion
from keyrun.insights.placement.runners import OwnRunners, folded
from keyrun.insights.placement.values import Move, Outcome, PlacedJob, Target
from keyrun.model.errors import Location
from keyrun.workflows import situations
from keyrun.workflows.document import Node
from keyrun.workflows.expressions.values import Value
from keyrun.workflows.placement import Placement
from keyrun.workflows.runs_on import Runner
from keyrun.workflows.situations import Repository, Situation
from keyrun.workflows.triggers import Trigger
from keyrun.workflows.workflow import Job

_OUTCOMES = ("breaks", "moves", "may_move", "ends", "stays")


_ASSUMED = (
    "actor", "triggering_actor", "base_ref", "event.sender",
    "event.pull_request.user", "event.pull_request.draft", "event.pull_request.base.ref",
)  # fmt: skip


class _Unusual(Situation):
    """Like the usual one, but it may be a bot's, a draft, or for another branch."""

    def contexts(self, event: str, trigger: Trigger) -> dict[str, Value]:
        contexts = super().contexts(event, trigger)
        for *parents, name in (path.split(".") for path in _ASSUMED):
            table = contexts["github"]
            for parent in parents:
                table = table.get(parent) if isinstance(table, dict) else None
            if isinstance(table, dict):
                table.pop(name, None)
        return contexts


def _situations(repository: Repository) -> list[Situation]:
    usual = situations.main(repository), situations.pull_request(repository)
    unusual = (_Unusual(each.name, repository, each.events) for each in usual)
    return [*usual, situations.dependabot(repository), situations.other(repository), *unusual]


class _Slot(NamedTuple):
    """It names the legs of one job under both values of the variable."""

    workflow: str
    jobs: tuple[str, ...]
    situation: str
    event: str
    is_unusual: bool

    @property
    def occasion(self) -> str:
        return occasion(self.event, is_main=self.situation == "main", is_dependabot=self.situation == "dependabot")


class Layout:
    """Under one set of variables."""

    def __init__(self, definitions: Definitions) -> None:
        self.definitions = definitions
        self._legs: defaultdict[_Slot, list[Placement]] = defaultdict(list)
        for workflow in definitions.workflows.by_path.values():
            for situation in _situations(definitions.repository):
                for each in definitions.placements(workflow, situation):
                    slot = _Slot(each.workflow, each.jobs, situation.name, each.event, isinstance(situation, _Unusual))
                    self._legs[slot].append(each)
        self.placed = [each for slot, legs in self._legs.items() if not slot.is_unusual for each in legs]
        self._jobs = {job.node["uses" if job.uses else "runs-on"].at: job for _, job in definitions.jobs()}
        self.running = {(each.workflow, each.jobs) for each in self.placed if each.runs is not False}
        self._usual: defaultdict[object, set[Runner]] = defaultdict(set)
        for each in self.placed:
            if each.runs is not False or (each.workflow, each.jobs) not in self.running:
                self._usual[each.workflow, each.jobs, each.event].update(each.runners)

    def possible(self, running: set[tuple[str, tuple[str, ...]]]) -> dict[_Slot, list[Placement]]:
        """A job that is not among `running` may still run, as after a failure, so it counts in every situation."""
        return {
            slot: [each for each in legs if each.runs is not False or (each.workflow, each.jobs) not in running]
            for slot, legs in self._legs.items()
        }

    def is_telling(self, slot: _Slot, leg: Placement | None) -> bool:
        """An unusual situation is worth a row only if it sends the job where no other does."""
        usual = self._usual[slot.workflow, slot.jobs, slot.event]
        return leg is not None and not (slot.is_unusual and usual.issuperset(leg.runners))

    def job_at(self, at: Location) -> Job:
        return self._jobs[at]


def placed_jobs(layout: Layout, own_runners: OwnRunners) -> list[PlacedJob]:
    return _merged(
        PlacedJob(
            each.workflow, each.name, (slot.occasion,), _targets(each, own_runners), _why_there(each),
            each.variables, [], *each.at,
        )
        for slot, legs in layout.possible(layout.running).items()
        for each in legs
        if layout.is_telling(slot, each)
    )  # fmt: skip


def moves(before: Layout, after: Layout, variable: str, own_runners: OwnRunners) -> list[Move]:
    mentioning = {path for path, each in after.definitions.workflows.by_path.items() if mentions(each.node, variable)}

    def rows() -> Iterator[Move]:
        olds, news = (each.possible(before.running | after.running) for each in (before, after))
        pairs = ((slot, *pair) for slot in olds | news for pair in _paired(olds.get(slot, []), news.get(slot, [])))
        for slot, old, new in pairs:
            if (shown := new or old) and (before.is_telling(slot, old) or after.is_telling(slot, new)):
                is_followed = not after.job_at(shown.at).uses
                outcome, reason = _compared(
                    old, new, variable, is_followed, {slot.workflow, shown.at.path} & mentioning
                )
                where = _targets(old, own_runners), _targets(new, own_runners)
                old_name = old.name if old and old.name != shown.name else None
                yield Move(slot.workflow, shown.name, (slot.occasion,), outcome, *where, reason, *shown.at, old_name)

    return sorted(_merged(rows()), key=lambda move: _OUTCOMES.index(move.outcome))


def mentions(node: Node, variable: str) -> bool:
    """By its text, since not every string of a workflow holds expressions."""
    pattern = re.compile(rf"(?i)\bvars\s*(?:\.\s*{variable}(?![\w-])|\[(?!\s*'(?!{variable}')[^']*'\s*\])|\))")
    return any(pattern.search(str(each.content)) for each in node.strings())


def gained(move: Move) -> list[Target]:
    """Where it can go that it could not before. If it only loses a place, its work goes to the others."""
    return [each for each in move.after if _key(each) not in set(map(_key, move.before))] or list(move.after)


def _paired(olds: list[Placement], news: list[Placement]) -> list[tuple[Placement | None, Placement | None]]:
    """The value can rename a matrix's legs, and change which ones it includes, so their order does not tell."""
    keys: tuple[Callable[[Placement], object], ...] = lambda leg: (leg.name, leg.runners), _name_without_labels
    left, found = dict(enumerate(olds)), dict[int, Placement]()
    for key in keys:
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for position in reversed(left):
            alike[key(left[position])].append(position)
        for position, new in enumerate(news):
            if position not in found and (same := alike[key(new)]):
                found[position] = left.pop(same.pop())
    rest = iter(left.values())
    return [*((found.get(n) or next(rest, None), new) for n, new in enumerate(news)), *((old, None) for old in rest)]


def _name_without_labels(leg: Placement) -> str:
    name = leg.name
    for runner in leg.runners:
        name = name.replace(", ".join(runner.labels), "")
    return name


def _compared(
    old: Placement | None, new: Placement | None, variable: str, is_followed: bool, mentioned_in: set[str]
) -> tuple[Outcome, str]:
    if new is None:
        return "ends", f"with this value of {variable} it does not run"
    is_same = old is not None and set(map(_key, old.runners)) == set(map(_key, new.runners))
    if (fault := _fault(new)) and not (old and is_same and _fault(old)):
        return "breaks", f"it would have {fault}"
    depends = ", ".join(new.runners_depend_on)
    if not is_same:
        why = f"its runs-on reads {variable}" if old else f"it runs only with this value of {variable}"
        return "moves" if new.runners else "may_move", why + f", and its runner depends on {depends}" * bool(depends)
    if not new.runners and not fault:
        if not is_followed:
            return "may_move", f"it calls {depends}"
        if variable in new.variables or mentioned_in:
            return "may_move", f"its runner depends on {depends}, and its workflow reads {variable}"
    if variable not in new.variables or fault:
        return "stays", _why_there(new)
    if others := [name for name in new.variables if name != variable]:
        return "stays", f"it reads {variable}, but also {' and '.join(others)}, and asks for the same"
    return "stays", f"it reads {variable}, but asks for the same on these occasions"


def _why_there(placed: Placement) -> str:
    if fault := _fault(placed):
        return f"it cannot run: it has {fault}"
    facts = [f"reads {' and '.join(placed.variables)}"] if placed.variables else []
    facts += [f"depends on {', '.join(placed.runners_depend_on)}"] if placed.runners_depend_on else []
    said = f"its runs-on {', and '.join(facts)}" if facts else "the workflow names its runner"
    return f"{said}; its comment says: {placed.comment[:300]}" if placed.comment else said


def _fault(placed: Placement) -> str | None:
    """No runner has a label that is JSON, so such a job waits for a day and fails."""
    as_text = (label for runner in placed.runners for label in runner.labels if label[0] in "[{" or '"' in label)
    return placed.fault or next((f"the text {label} as one label, for lack of fromJSON()" for label in as_text), None)


def _targets(placed: Placement | None, own_runners: OwnRunners) -> tuple[Target, ...]:
    return tuple(map(own_runners.target, placed.runners)) if placed else ()


def _key(asked: Target | Runner) -> tuple[frozenset[str], str]:
    return folded(asked.labels), asked.group


def _merged(rows: Iterable[Row]) -> list[Row]:
    """Those that differ only in their occasions become one."""
    first: dict[str, Row] = {}
    occasions: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        first.setdefault(key := repr(row._replace(occasions=())), row)
        occasions[key] |= dict.fromkeys(row.occasions)
    return [row._replace(occasions=tuple(occasions[key])) for key, row in first.items()]
