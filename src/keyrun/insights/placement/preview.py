"""`runner placement show` and `preview`. Neither changes anything."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from keyrun.db.protocol import Records
from keyrun.forge.actions import Actions
from keyrun.forge.variables import one_line
from keyrun.insights.costs import costs
from keyrun.insights.fetching import Manners
from keyrun.insights.placement import policy, variable
from keyrun.insights.placement.cautions import cautions, named
from keyrun.insights.placement.forecast import Forecast
from keyrun.insights.placement.history import JobIndex
from keyrun.insights.placement.jobs import placed_jobs
from keyrun.insights.placement.proposal import Ground, Proposal
from keyrun.insights.placement.survey import survey
from keyrun.insights.placement.values import (
    Move,
    Objection,
    Outcome,
    Placements,
    PlacementVariable,
    Preview,
    RanOn,
    Target,
    VariableChange,
    Wanted,
)
from keyrun.insights.records import Watched
from keyrun.insights.values import COST_DAYS, Included
from keyrun.model.times import timestamp
from keyrun.model.wording import counted

_REST: dict[Outcome, str] = {"may_move": "that may", "breaks": "to fail", "ends": "to run no more", "stays": "to stay"}


def show(db: Records, actions: Actions, repo: Watched, manners: Manners) -> Placements:
    ground = Ground(db, repo, survey(db, actions, manners, needs_variables=False))
    jobs = placed_jobs(ground.layout, ground.own_runners)
    index, ran = JobIndex(jobs), defaultdict[int, Counter[str]](Counter)
    for series, times in ground.history.series.items():
        for job in index.find(series.workflow, series.occasion, series.name)[:1]:
            ran[id(job)][series.place.name] += len(times.runs)
    readers = Counter(name for *_, name in {(job.workflow, job.name, name) for job in jobs for name in job.variables})
    own, inherited = ground.facts.variables, ground.survey.inherited
    ours = (name for name in (*(own or ()), *inherited) if name.startswith(variable.ONE_WORKFLOW))
    variables = []
    for name in () if own is None else sorted({variable.EVERY_WORKFLOW, *readers, *ours}):
        if own and name in own:
            variables.append(PlacementVariable(name, one_line(own[name]), "repository", readers[name]))
        elif name in inherited:
            variables.append(PlacementVariable(name, one_line(inherited[name]), "organization", readers[name]))
        else:
            variables.append(PlacementVariable(name, None, None, readers[name]))
    jobs = [job._replace(ran_on=list(map(RanOn._make, ran[id(job)].most_common()))) for job in jobs]
    return Placements(repo.name, COST_DAYS, variables, ground.own_runners.known, ground.gaps, jobs)


class Previewer:
    """It looks at the repository once, when it is made."""

    def __init__(self, db: Records, actions: Actions, repo: Watched, manners: Manners) -> None:
        self._db, self._variables = db, actions.repository_variables
        self._ground = Ground(db, repo, survey(db, actions, manners, needs_variables=True))

    def wanted(self, wanted: Wanted, others: Sequence[Watched]) -> Preview:
        """`wanted` has been checked. `others` share the account's included minutes."""
        definitions = self._ground.layout.definitions
        name = variable.name_for(definitions, wanted.workflow)
        values = [None] if wanted.remove else variable.spellings(definitions, name, wanted.to)
        return self.setting(name, values, others)

    def setting(self, name: str, values: Sequence[str | None], others: Sequence[Watched]) -> Preview:
        """To the first of the values that breaks the fewest jobs."""
        ground, current = self._ground, self._variables.find(name)
        tried = (self.proposal(VariableChange(name, current.value if current else None, value)) for value in values)
        proposal = min(tried, key=lambda each: len(each.having("breaks")))
        forecast = Forecast(ground.history, proposal.jobs, proposal.targets, ground.own_runners)

        def included() -> Included:
            return costs(self._db, [ground.repo], others, COST_DAYS, ground.now).included[0]

        waits, cost = forecast.waits(), forecast.cost(ground.settings, ground.facts.about.is_private, included)
        return Preview(
            repo=ground.repo.name,
            is_private=ground.facts.about.is_private,
            change=proposal.change,
            variable_updated_at=timestamp(current.updated_at) if current else None,
            summary=_summary(proposal),
            refusals=[*policy.objections(policy.load(self._db), proposal), *_flaws(proposal)],
            warnings=cautions(proposal, waits, cost),
            runners=ground.own_runners.matching(proposal.targets),
            days=COST_DAYS,
            waits=waits,
            cost=cost,
            missing=ground.gaps,
            jobs=proposal.jobs,
        )

    def proposal(self, change: VariableChange) -> Proposal:
        return Proposal(self._ground, change)


def substance(jobs: Iterable[Move]) -> set[object]:
    """What an approval is for. It leaves out lines, comments, and which runners happen to be there."""

    def asked(targets: Iterable[Target]) -> frozenset[object]:
        return frozenset((each.labels, each.group) for each in targets)

    return {
        (job.workflow, job.name, occasion, job.outcome, asked(job.before), asked(job.after))
        for job in jobs
        if job.outcome != "stays"
        for occasion in job.occasions
    }


def _summary(proposal: Proposal) -> str:
    """A job counts once, by the most that happens to it on any occasion."""
    outcomes = {(job.workflow, job.name): job.outcome for job in reversed(proposal.jobs)}
    counts = Counter(outcomes.values())
    where = " or ".join(map(str, proposal.targets[:3])) + " and more" * (len(proposal.targets) > 3)
    parts = [f"{counted(counts['moves'], 'job')} to move" + f" to {where}" * bool(counts["moves"] and where)]
    return ", ".join([*parts, *(f"{counts[outcome]} {words}" for outcome, words in _REST.items() if counts[outcome])])


def _flaws(proposal: Proposal) -> Iterator[Objection]:
    name, before, after = proposal.change
    if before == after:
        message = f"the repository has no {name} of its own" if after is None else f"{name} is {after} already"
        yield Objection("NO_CHANGE", message, "`keyrun runner placement show` lists the variables.")
    elif broken := proposal.having("breaks"):
        hint = (
            f"Give its runs-on a fallback, such as `vars.{name} || 'ubuntu-latest'`, or name GitHub's runner instead."
            if after is None
            else f"Read {name} in one way everywhere. For several labels, that is with fromJSON()."
        )
        first = broken[0]
        message = f"{named(broken)} could not run any more: at {first.path}:{first.line}, {first.reason}"
        yield Objection("JOBS_WOULD_FAIL", message, hint)
