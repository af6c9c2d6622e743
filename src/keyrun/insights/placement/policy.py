"""The CI policy: which changes of placement a server refuses."""

import fnmatch
import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import field
from typing import Annotated, Any

import pydantic
from pydantic import ConfigDict, Field, StringConstraints, TypeAdapter, ValidationError

from keyrun.db.protocol import Records
from keyrun.insights.placement.cautions import named
from keyrun.insights.placement.proposal import Proposal
from keyrun.insights.placement.runners import folded
from keyrun.insights.placement.values import KnownRunner, Objection, Target
from keyrun.insights.prices import is_rented
from keyrun.insights.runner_names import host_label, host_of, lasting_name, service_name
from keyrun.insights.settings import Name
from keyrun.model.errors import UsageError, did_you_mean
from keyrun.model.plain import plain

_PART = r"[A-Za-z0-9_.-]{1,100}"
_FORMS = {
    "paid_exceptions": "write OWNER/NAME or OWNER/NAME:WORKFLOW.yml, with no pattern",
    "controlled": "write OWNER/NAME, in which * stands for any text",
}
_ANY_JOB = "0" * 8
_DEFAULT_LABELS = frozenset({"self-hosted", "linux", "windows", "macos", "x64", "arm", "arm64"})
_CHANGE_IT = "`keyrun runner policy` shows the policy."

Exempt = Annotated[str, StringConstraints(strip_whitespace=True, pattern=rf"^{_PART}/{_PART}(:{_PART}\.ya?ml)?$")]
Controlled = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[\w.*-]{1,100}/[\w.*-]{1,100}$")]


@pydantic.dataclasses.dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class CiPolicy:
    no_paid_minutes: bool = False
    """No job of a private repository is moved to GitHub's runners, or a vendor's."""
    paid_exceptions: Annotated[list[Exempt], Field(max_length=200)] = field(default_factory=list)
    controlled: Annotated[list[Controlled], Field(max_length=200)] = field(default_factory=list)
    """Patterns of the repositories whose variables something else manages."""
    standby: Annotated[list[Name], Field(max_length=200)] = field(default_factory=list)
    """Patterns of runners' names, labels and machines."""
    version: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """It counts the changes. A change gives the one that it started from."""

    def is_looser_on_cost_than(self, old: "CiPolicy") -> bool:
        exempt = {each.lower() for each in old.paid_exceptions}
        added = (each for each in map(str.lower, self.paid_exceptions) if not {each, each.partition(":")[0]} & exempt)
        return old.no_paid_minutes and (not self.no_paid_minutes or any(added))


def checked(given: Mapping[str, Any]) -> CiPolicy:
    try:
        return TypeAdapter(CiPolicy).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        name, problem = str(first["loc"][0]), first["msg"]
        if first["type"] == "string_pattern_mismatch":
            problem = f'"{first["input"][:100]}" will not do: {_FORMS.get(name, "it holds a control character")}'
        raise UsageError("usage", f"{name.replace('_', ' ')}: {problem}", "Correct it, and try again.") from None


def edited(
    old: CiPolicy, no_paid_minutes: bool | None, entries: Mapping[str, Iterable[str]], *, is_removal: bool
) -> CiPolicy:
    new = plain(old) | ({} if no_paid_minutes is None else {"no_paid_minutes": no_paid_minutes})
    for name, given in entries.items():
        kept = {each.lower(): each for each in new[name]}
        for entry in map(str.strip, given):
            if not is_removal:
                kept.setdefault(entry.lower(), entry)
            elif not kept.pop(entry.lower(), None):
                message = f'{name.replace("_", " ")}: there is no entry "{entry[:100]}"'
                raise UsageError("usage", message, did_you_mean(entry, kept.values(), _CHANGE_IT))
        new[name] = list(kept.values())
    return checked(new)


def load(db: Records) -> CiPolicy:
    row = db.execute("SELECT value FROM actions_settings WHERE name = 'policy'").fetchone()
    return checked(json.loads(row[0])) if row else CiPolicy()


def save(db: Records, policy: CiPolicy) -> None:
    query = "INSERT INTO actions_settings VALUES ('policy', ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
    db.execute(query, (json.dumps(plain(policy)),))


def objections(policy: CiPolicy, proposal: Proposal) -> list[Objection]:
    """What cannot be shown to keep a rule is taken to break it."""
    ground = proposal.ground
    # A repository that was renamed is known by both names.
    slugs = {ground.facts.about.name.lower(), ground.repo.source.partition("/")[2]}
    found = *_controlled(policy, slugs), *_standby(policy, proposal), *_paid(policy, proposal, slugs)
    return [Objection("POLICY_REFUSED", f"the CI policy refuses it: {why}", hint) for why, hint in found]


def _controlled(policy: CiPolicy, slugs: set[str]) -> Iterator[tuple[str, str]]:
    if pattern := _first_match(policy.controlled, slugs):
        yield f"{pattern} is under an external controller, so it is read-only here", "Make the change there."


def _standby(policy: CiPolicy, proposal: Proposal) -> Iterator[tuple[str, str]]:
    # GitHub forgets a runner that stays switched off, as one on standby may.
    known = [name for runner in proposal.ground.own_runners.known for name in _names(runner)]
    unseen = next((pattern for pattern in policy.standby if not _first_match([pattern], known)), None)
    for target in proposal.targets if policy.standby else ():
        # A just-in-time runner may never have been listed, but its names follow from its label.
        hosts = [label.removeprefix(host_label("")) for label in folded(target.labels) if label.startswith("keyrun-")]
        unborn = [
            name for host in hosts for name in (host, service_name(host, 1), f"{service_name(host, 1)}-{_ANY_JOB}")
        ]
        able = proposal.ground.own_runners.matching([target])
        reached = [each.name for each in able if _first_match(policy.standby, _names(each))]
        if reached:
            yield (
                f"the standby runner {reached[0]} could take jobs that ask for {target}",
                "Name a label that it lacks.",
            )
        elif pattern := _first_match(policy.standby, [*target.labels, *unborn]):
            yield f"{target} asks for the standby runners {pattern}", f"Name other runners. {_CHANGE_IT}"
        elif target.side != "github" and not proposal.ground.survey.lists_every_runner:
            gap = next(gap for gap in proposal.ground.facts.gaps if gap.code.endswith("runners_not_listed"))
            loss, _, hint = gap.message.partition(". ")
            yield f"{loss}, so one with {target} may be on standby", hint
        elif unseen and target.labels and folded(target.labels) <= _DEFAULT_LABELS:
            why = f"the standby runners {unseen} are not registered now, and could take jobs that ask for {target}"
            yield why, "Name a label that only the runners that you mean have."


def _paid(policy: CiPolicy, proposal: Proposal, slugs: set[str]) -> Iterator[tuple[str, str]]:
    exempt = {each.lower() for each in policy.paid_exceptions}
    if not policy.no_paid_minutes or not proposal.ground.facts.about.is_private or slugs & exempt:
        return
    moving = proposal.having("moves", "may_move")
    bound = [j for j in moving if not {f"{slug}:{posixpath.basename(j.workflow).lower()}" for slug in slugs} & exempt]
    ask = "An owner can add an exception with `keyrun runner policy --paid-exception`."

    def paid(targets: Iterable[Target]) -> Target | None:
        return next((each for each in targets if each.side != "own" or is_rented(each.labels)), None)

    jobs = [job for job in bound if paid(proposal.targets_of(job))]
    if target := paid(proposal.targets_of(jobs[0]) if jobs else () if moving else proposal.named):
        subject = f"{named(jobs) or 'any job that reads it'} of this private repository"
        if target.side != "unknown":
            yield f"{subject} would use paid minutes on {target}", ask
        else:
            why = f"{subject} may use paid minutes, as no own runner is known to have {target}"
            yield why, "Start such a runner, or add the label self-hosted."
    elif lost := [job for job in bound if job.outcome == "may_move" and not proposal.named]:
        yield f"it is not known where {named(lost)} would run, which may be on paid minutes", ask


def _names(runner: KnownRunner) -> list[str]:
    """One that is between two jobs goes by its service's name, to which each job adds an ending."""
    next_name = [f"{runner.name}-{_ANY_JOB}"] if runner.status == "unlisted" else []
    return [runner.name, lasting_name(runner.name), *filter(host_of, next_name), runner.machine, *runner.labels]


def _first_match(patterns: Iterable[str], names: Iterable[str]) -> str | None:
    lowered = [name.lower() for name in names]
    return next((each for each in patterns if fnmatch.filter(lowered, each.lower().replace("[", "[[]"))), None)
